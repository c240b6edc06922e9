"""Comparing a route's results with the reference's. Only a few numbers leave the device."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_fused._tuning.contestant import Allowance, Arrays


class Difference(NamedTuple):
    """Of one result."""

    excess: Any  # The most by which an error passes its element's own allowance.
    mean_square_error: Any
    mean_square: Any  # Of the reference.
    digest: Any  # Of the result's bits. Any one changed element changes it.

    def fault(self, allowed: Allowance) -> str:
        """What is wrong, if anything is."""
        scale = max(math.sqrt(self.mean_square), allowed.least_scale)
        error, among = math.sqrt(self.mean_square_error), f"in values of about {scale:.3g}"
        if not error <= allowed.overall * scale:
            return f"is off by {error:.3g} on average, {among}"
        if not self.excess <= allowed.of_scale * scale:
            return f"is off by {self.excess:.3g} at one element, {among}"
        return ""


def differences(
    results: Arrays, expected: Arrays, shares: Mapping[str, Any]
) -> dict[str, Difference]:
    return {name: _difference(results[name], expected[name], shares[name]) for name in results}


def _difference(actual: Array, expected: Array, share: Array) -> Difference:
    expected = expected.astype(jnp.float32)
    error = abs(actual.astype(jnp.float32) - expected)
    bits = lax.bitcast_convert_type(actual, f"uint{8 * actual.dtype.itemsize}").astype(jnp.uint32)
    odd_weights = 2 * scrambled(actual.shape, jnp.uint32(0)) + 1
    return Difference(
        (error - share * abs(expected)).max(),
        jnp.square(error).mean(),
        jnp.square(expected).mean(),
        (bits * odd_weights).sum(dtype=jnp.uint32),
    )


def scrambled(shape: tuple[int, ...], seed: Array) -> Array:
    """32 random bits for each element: a hash of its place, which compiles faster than Threefry."""
    places = lax.iota(jnp.uint32, math.prod(shape)).reshape(shape)
    bits: Array = places + seed * jnp.uint32(0x9E3779B9)
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        bits = (bits ^ (bits >> 16)) * jnp.uint32(multiplier)
    return bits ^ (bits >> 16)
