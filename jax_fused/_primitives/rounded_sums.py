"""The sums of a norm's backward pass in 16 bits, which follow the rounding of what it stores.

common/rounded_sums.h gives the reason, and has the kernels' copy of this arithmetic.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

_ROUNDINGS = 4
_LEAST_SCALE = 2.0**-4
_SUBNORMAL_STEP = 2.0**-24  # Of float16.


def is_16_bit(dtype: Any) -> bool:
    return dtype in (jnp.bfloat16, jnp.float16)


def as_stored(g: Array, scale: Array, unrounded: Array, dtype: Any) -> tuple[Array, Array]:
    """`unrounded`, which holds `g * scale`, rounded to `dtype`; and the `g` that matches that.

    Both keep their type, and their derivatives.
    """
    if not is_16_bit(dtype):
        return unrounded, g
    exact, scale = lax.stop_gradient((unrounded, scale))
    error = jnp.where(jnp.isfinite(exact), _rounded(exact, dtype) - exact, 0)
    shift = error * (1 / jnp.where(scale == 0, jnp.inf, scale))
    limit = jnp.abs(lax.stop_gradient(g)) * (_ROUNDINGS * float(jnp.finfo(dtype).eps) / 2)  # type: ignore[no-untyped-call]
    if dtype == jnp.float16:
        limit += jnp.where(jnp.abs(scale) >= _LEAST_SCALE, _SUBNORMAL_STEP / 2 / _LEAST_SCALE, 0)
    return unrounded + error, g + jnp.where(jnp.abs(shift) < limit, shift, 0)


def _rounded(values: Array, dtype: Any) -> Array:
    """XLA may drop a cast there and back. It keeps `reduce_precision`, which has no subnormals."""
    info = jnp.finfo(dtype)  # type: ignore[no-untyped-call]
    normal: Array = lax.reduce_precision(values, info.nexp, info.nmant)
    if dtype != jnp.float16:
        return normal
    subnormal = jnp.round(values / _SUBNORMAL_STEP) * _SUBNORMAL_STEP
    return jnp.where(jnp.abs(values) < float(info.tiny), subnormal, normal)
