"""Gathering the report, while a program is rewritten."""

import functools
import pathlib
import sys
import sysconfig
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from jax_fused import _native
from jax_fused._fuse.evaluation import missing_rows, used_results
from jax_fused._fuse.graph import Call, Origin, Value
from jax_fused._fuse.layers import Layer
from jax_fused._fuse.report import Entry, Report, Skip
from jax_fused._fuse.windows import WINDOW_PATTERNS
from jax_fused._primitives import conv_forward, conv_kernel_grad, normalise, routing

_LIBRARIES = {"jax", "jaxlib", "jax_fused", "flax", "equinox", "haiku", "keras", "jaxtyping"}
_BACKWARD_ADVICE = (
    "This program holds a backward pass, in which only convolution and pool gradients can be "
    "found. Applying fuse inside grad, as in jax.grad(fuse(loss)), gains more."
)


class Reporter:
    def __init__(self, platform: str, is_this_machine: bool) -> None:
        """For another machine's platform, supposes that its kernels load."""
        self._platform = platform
        backend = _native.backend_for(platform)
        self._failure = backend.failure if backend and is_this_machine else None
        self._fused: list[tuple[Origin, Entry]] = []
        self._skipped: list[tuple[Origin, Entry]] = []

    def add(
        self,
        layers: Iterable[Layer],
        hosts: Mapping[Call, Call],
        used: Container[Value],
        skips: Iterable[Skip],
    ) -> None:
        for layer in layers:
            first, last = layer.calls[0], layer.calls[-1]
            route = self._route(next((c for c in layer.calls if c not in hosts), first), used)
            host = hosts.get(last)
            note = ""
            if host and host is not first and last.stage is normalise:
                is_chained = host.stage in (conv_forward, conv_kernel_grad)
                note = f"applied by the next {'convolution' if is_chained else 'sum'}"
            source, pattern = _source(first.origin), "+".join(layer.parts)
            entry = Entry(pattern, source, str(route.implementation), route.reason or note)
            self._fused.append((first.origin, entry))
        self.add_skips(skips)

    def add_skips(self, skips: Iterable[Skip]) -> None:
        for skip in skips:
            entry = Entry(skip.pattern, _source(skip.origin), "xla", skip.reason)
            self._skipped.append((skip.origin, entry))

    def report(self) -> Report:
        is_backward = any(
            origin.is_backward and origin.equation.primitive.name in WINDOW_PATTERNS
            for origin, _ in (*self._fused, *self._skipped)
        )
        fused, skipped = map(_in_program_order, (self._fused, self._skipped))
        return Report(fused, skipped, self._platform, _BACKWARD_ADVICE if is_backward else "")

    def _route(self, call: Call, used: Container[Value]) -> routing.Route:
        operands = {**call.operands, **missing_rows(call)}
        results = tuple(n for n in used_results(call, used) if n not in call.stage.forwarded)
        described = routing.describe_call(call.stage, operands, results, call.options)
        route = routing.choose_route(described, call.options, self._platform)
        if self._failure and route.implementation != "xla":
            return routing.Route("xla", self._failure)
        return route


def _in_program_order(found: Sequence[tuple[Origin, Entry]]) -> list[Entry]:
    def place(pair: tuple[Origin, Entry]) -> list[int]:
        return [origin.position for origin in pair[0].callers()][::-1]

    return [entry for _, entry in sorted(found, key=place)]


def _source(origin: Origin) -> str:
    """The innermost line that is not in JAX, a layer library or Python itself."""
    for caller in origin.callers():
        traceback: Any = caller.equation.source_info.traceback
        for frame in traceback.frames if traceback else ():
            if not _is_library(frame.file_name):
                return f"{frame.file_name}:{frame.line_num}"
    return "unknown"


@functools.cache
def _is_library(file_name: str) -> bool:
    path = pathlib.Path(file_name)
    folders = (f for name in _LIBRARIES for f in getattr(sys.modules.get(name), "__path__", ()))
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    is_standard = path.is_relative_to(sysconfig.get_path("stdlib")) and not is_installed
    return is_standard or any(map(path.is_relative_to, folders))
