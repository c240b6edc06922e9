"""Every use of a name that is private to JAX, so that a new release can break only this file."""

from typing import Any

from jax._src import custom_partitioning, lib


def cudnn_version() -> int:
    """Of the library that XLA has loaded, as in 91200. It is 0 without JAX's CUDA plugin."""
    return int(lib.cuda_versions.cudnn_get_version()) if lib.cuda_versions else 0


def partitioning_callbacks() -> dict[bytes, Any]:
    """JAX's table of `custom_partitioning` callbacks, by name. Empty if it has moved."""
    return getattr(custom_partitioning, "_sharding_callbacks", {})


def hlo_sharding(array: Any) -> Any:
    return array.sharding._to_xla_hlo_sharding(array.ndim)


def trace_of(tracer: Any) -> Any:
    return tracer._trace
