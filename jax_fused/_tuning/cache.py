"""Keeping what was measured, in this process and for later ones.

Each finding is a small file of its own, named by digests of what it depends on and replaced
atomically, so processes need no lock. A file that cannot be read or written is measured again.
"""

import contextlib
import hashlib
import json
import os
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from jax_fused._tuning.table import DAMAGE, FORMAT_VERSION, canonical_json, write_json
from jax_fused._tuning.target import Target

Finding = TypeVar("Finding")

_in_memory: dict[Path, Any] = {}


class Cache:
    """The findings about one subject, such as a layer, on one device with one set of software."""

    def __init__(self, target: Target, *subject: Any) -> None:
        root = os.environ.get("JAX_FUSED_CACHE_DIR") or _users_cache_folder()
        device = digest(target.identity())
        self._folder = Path(root, f"v{FORMAT_VERSION}", device, digest(subject)).expanduser()

    def read(self, variant: Any, parse: Callable[[Any], Finding]) -> Finding | None:
        return next(self._parsed([self._path(variant)], parse), None)

    def read_all(self, parse: Callable[[Any], Finding]) -> list[Finding]:
        paths = {path for path in list(_in_memory) if path.parent == self._folder}
        with contextlib.suppress(OSError):
            paths.update(self._folder.glob("*.json"))
        return list(self._parsed(sorted(paths), parse))

    def write(self, variant: Any, data: Any, lasts: bool = True) -> bool:
        """Returns whether it was stored. Unless it `lasts`, it is kept for this process alone."""
        path = self._path(variant)
        _in_memory[path] = data
        if lasts:
            with contextlib.suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                write_json(path, {"data": data, "checksum": self._checksum(path, data)})
                return True
        return False

    def delete(self, variant: Any) -> None:
        _in_memory.pop(self._path(variant), None)
        with contextlib.suppress(OSError):
            self._path(variant).unlink()

    def _path(self, variant: Any) -> Path:
        return self._folder / f"{digest(variant)}.json"

    def _checksum(self, path: Path, data: Any) -> str:
        return digest([path.parts[-3:], data])

    def _parsed(self, paths: list[Path], parse: Callable[[Any], Finding]) -> Iterator[Finding]:
        for path in paths:
            with contextlib.suppress(OSError, *DAMAGE):
                if path not in _in_memory:
                    stored = json.loads(path.read_bytes())
                    if stored["checksum"] != self._checksum(path, stored["data"]):
                        continue
                    _in_memory[path] = stored["data"]
                yield parse(_in_memory[path])


def epoch(target: Target) -> str:
    """A name that lasts for as long as the findings about a device can be relied on.

    A sharded program's routes are chosen inside XLA, after JAX has made the key under which it
    caches the result. With this in that key, no later process is handed makeshift routes.
    """
    epochs = Cache(target, "epoch")
    if not (name := epochs.read(None, str)):
        epochs.write(None, name := uuid.uuid4().hex)
    return name


def end_epoch(target: Target) -> None:
    """From now on this process has an epoch to itself, and later ones start another."""
    epochs = Cache(target, "epoch")
    epochs.delete(None)
    epochs.write(None, uuid.uuid4().hex, lasts=False)


def _users_cache_folder() -> str:
    # Imported here, so that `make gpu-check` can run on an offline machine that lacks it.
    import platformdirs

    return platformdirs.user_cache_dir("jax_fused")


def digest(data: Any) -> str:
    return hashlib.sha256(canonical_json(data).encode()).hexdigest()[:24]
