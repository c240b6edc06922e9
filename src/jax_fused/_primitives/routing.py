"""Deciding, for one platform, whether a call runs on this package's kernels or on XLA."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Mapping
from typing import Any

import jax

from jax_fused import _native
from jax_fused._dtypes import NATIVE_DTYPES, not_native
from jax_fused._native.call import Call
from jax_fused._primitives.stage import Implementation, Names, Options, Stage

# As in common/calls.h.
MAX_EXTENT = 2**29
MAX_COUNT = 2**31 - 1
# Stands in for a symbolic size when choosing a route and a workspace; any choice is correct.
_TYPICAL_SIZE = 32


@dataclasses.dataclass(frozen=True)
class Route:
    implementation: Implementation  # Never None.
    reason: str = ""  # Why the kernels cannot be used, where they cannot.
    is_surprising: bool = False  # Whether a user who chose no implementation should hear of it.


def describe_call(
    stage: Stage, operands: Mapping[str, Any], results: Names, options: Options
) -> Call:
    def concrete(size: Any) -> int:
        return _TYPICAL_SIZE if jax.export.is_symbolic_dim(size) else size

    def typed(shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(tuple(map(concrete, shape)), dtype)

    types = stage.result_types(operands, options)
    return Call(
        stage.name,
        {name: typed(array.shape, array.dtype) for name, array in operands.items()},
        {name: typed(*types[name]) for name in results},
        stage.attributes(options),
        concrete(options.segments),
    )


def choose_route(call: Call, options: Options, platform: str | None) -> Route:
    """The route of a call, supposing that the platform's kernels load."""
    backend = _native.backend_for(platform)
    dtype = next(iter(call.operands.values())).dtype
    if options.implementation == "xla":
        return Route("xla")
    if backend is None:
        return Route("xla", "there are kernels only for the cpu and cuda platforms")
    if dtype not in NATIVE_DTYPES:
        return Route("xla", not_native(dtype))
    if excess := _beyond_limits(call, options):
        return Route("xla", excess, is_surprising=True)
    if not call.stage.startswith("conv") or options.implementation == "native":
        return Route("native")
    keeps = options.implementation == "xla_convolution" or backend.keeps_xla_convolution(call)
    return Route("xla_convolution" if keeps else "native")


def commit_to_route(call: Call, options: Options, platform: str | None) -> Implementation:
    """The route that a lowering takes, after raising or warning about a missing kernel."""
    route = choose_route(call, options, platform)
    backend = _native.backend_for(platform)
    if route.implementation != "xla" and backend is not None and backend.failure:
        route = Route("xla", backend.failure, is_surprising=True)
    if route.reason and options.implementation == "native":
        raise ValueError(f"jax_fused cannot use implementation='native': {route.reason}")
    if route.is_surprising:
        _warn_once(f"jax_fused is falling back to XLA: {route.reason}")
    return route.implementation


def _beyond_limits(call: Call, options: Options) -> str | None:
    arrays = {**call.operands, **call.results}
    sizes = [array.shape[-1] for array in arrays.values()]
    counts = [math.prod(array.shape[:-1]) for array in arrays.values()]
    if geometry := options.geometry:
        pads = (abs(pad) for pair in geometry.padding for pad in pair)
        sizes += [*geometry.input, *geometry.padded, *geometry.strides, *geometry.dilation, *pads]
        counts += [geometry.taps]
        counts += [arrays[name].size for name in ("kernel", "dkernel") if name in arrays]
    if any(isinstance(size, int) and size > MAX_EXTENT for size in sizes):
        return "an axis, stride, dilation or padding is over the kernels' limit of 2**29"
    if max(counts) > MAX_COUNT:
        return "a tensor has 2**31 pixels or more, or a window or kernel that many elements"
    return None


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)
