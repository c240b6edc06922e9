"""Telling the user, on standard error, why compiling is taking long."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator

from tqdm import tqdm

_SILENT_SECONDS = 3.0
_spent_seconds = 0.0
# Layers are met one by one while a program is lowered, so nobody knows how many are to come.
_numbers = itertools.count(1)


@contextlib.contextmanager
def doing(text: str, steps: int = 1, at_once: bool = False) -> Iterator[Callable[[], object]]:
    """Shows a piece of tuning, once this process has spent a noticeable time on such work.

    Yields a function to call after each of its `steps`.
    """
    global _spent_seconds
    start = time.monotonic()
    try:
        with tqdm(
            desc=f"jax_fused, task {next(_numbers)}: {text}",
            total=steps,
            delay=0 if at_once else max(_SILENT_SECONDS - _spent_seconds, 0),
            leave=False,
            bar_format="{bar:5}| {elapsed} {desc}",
        ) as bar:
            yield bar.update
    finally:
        _spent_seconds += time.monotonic() - start
