"""The device that a program is for, and whether this process can measure on it."""

import dataclasses
import functools
import hashlib
import importlib.metadata
import os
import platform as host
import re
import sys
from pathlib import Path
from typing import Any

import jax

from jax_fused import _jax_internals, _native
from jax_fused._version import __version__

EXPORT = "this program is being exported"
ABSENT = "the device is not on this machine"
SYMBOLIC = "a size is symbolic"
MIXED = "this machine's devices are of several kinds"
PROCESSES = "processes that each measured could choose differently, and hang"


@dataclasses.dataclass(frozen=True)
class Target:
    platform: str  # As lowering names it: "cuda", not "gpu".
    kind: str | None = None  # The device's model, if that is known.
    device: Any = None  # A local device of that kind, if there is one.
    obstacle: str = ""  # Why a program's layers cannot be measured as it is compiled.

    @classmethod
    def find(cls, platform: str, kind: str | None = None) -> "Target":
        """The target of a program for this platform's devices, or for those of one `kind`."""
        try:
            local = jax.local_devices(backend=platform)
        except RuntimeError:
            local = []
        devices = [device for device in local if kind in (None, device.device_kind)]
        if not devices:
            return cls(platform, kind, obstacle=ABSENT)
        # Every process must name the same kind, so it comes from the devices of them all.
        kinds = {device.device_kind for device in jax.devices(platform)}
        if len(kinds) > 1:
            return cls(platform, min(kinds), obstacle=MIXED)
        preferred = jax.config.jax_default_device  # type: ignore[attr-defined]
        device = preferred if preferred in devices else devices[0]
        return cls(platform, kinds.pop(), device, PROCESSES if jax.process_count() > 1 else "")

    @classmethod
    def of_lowering(cls, platform: str, module: Any) -> "Target":
        """`module` is JAX's context for the module that is being lowered."""
        if module.lowering_parameters.for_export:
            return cls(platform, obstacle=EXPORT)
        found, client = cls.find(platform), module.backend
        is_local = client is None or (found.device and found.device.client is client)
        if is_local or found.obstacle == MIXED:
            return found
        is_described = lowering_name(client.platform) == platform
        return cls(
            platform, client.devices()[0].device_kind if is_described else None, None, ABSENT
        )

    @classmethod
    def of_trace(cls, types: Any) -> "Target":
        """The likely target of a program with arguments of these types. Only lowering is sure."""
        meshes = [getattr(getattr(each, "sharding", None), "mesh", None) for each in types]
        for mesh in (jax.sharding.get_abstract_mesh(), *meshes):
            if device := mesh and mesh.abstract_device:
                return cls.find(lowering_name(device.platform), device.device_kind)
        found = cls.find(lowering_name(jax.default_backend()))
        return OTHER_PLATFORM if found.obstacle == ABSENT else found  # A GPU, but not NVIDIA's.

    @property
    def backend(self) -> _native.Backend:
        backend = _native.backend_for(self.platform)
        assert backend is not None
        return backend

    def with_symbolic_sizes(self) -> "Target":
        return dataclasses.replace(self, device=None, obstacle=SYMBOLIC)

    def identity(self) -> dict[str, str]:
        """All that a measurement depends on, besides its layer."""
        module: Any = self.backend.module
        facts = {"device": str(self.kind), "XLA_FLAGS": os.environ.get("XLA_FLAGS", "")}
        if self.platform == "cpu":
            facts["device"] = f"{processor_name()}, {core_count()} cores"
        for name in ("driver_version", "instruction_set"):
            if hasattr(module, name):
                facts[name] = str(getattr(module, name)())
        if self.platform == "cuda":
            facts["cudnn"] = str(_jax_internals.cudnn_version())
        return facts | versions(self.backend)


OTHER_PLATFORM = Target("other")  # One with no kernels.


def lowering_name(platform: str) -> str:
    return "cuda" if platform == "gpu" else platform


def versions(backend: _native.Backend) -> dict[str, str]:
    return _package_versions() | {"build": _build_digest(getattr(backend.module, "__file__", None))}


def processor_name() -> str:
    facts = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    name = re.search(r"model name\s*: (.*)", facts)
    return name[1] if name else host.machine()


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


@functools.cache
def _package_versions() -> dict[str, str]:
    installed = {name: importlib.metadata.version(name) for name in ("jax", "jaxlib")}
    return {"jax_fused": __version__, **installed}


@functools.cache
def _build_digest(module_file: str | None) -> str:
    """Of the kernels, and of the Python that plans their calls and spells the other routes."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    files += [Path(module_file)] if module_file else []
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]
