"""Assertions about accuracy, on the back end under test."""

import jax

from jax_fused import _dtypes, _native
from jax_fused._check.cases import normal
from tests import errors
from tests.errors import float64, relative_error

__all__ = ["float64", "in_float64", "normal", "relative_error"]

# Above this, XLA's unoptimised float64 convolutions take longer than optimising them does.
_ELEMENTS_WORTH_OPTIMISING = 30_000


def in_float64(function, *arguments):
    """`function` of the same rounded inputs, computed in float64."""
    option = "jax_disable_most_optimizations"
    was_disabled = jax.config.read(option)
    is_small = sum(array.size for array in jax.tree.leaves(arguments)) < _ELEMENTS_WORTH_OPTIMISING
    jax.config.update(option, was_disabled and is_small)
    try:
        return errors.in_float64(function, *arguments)
    finally:
        jax.config.update(option, was_disabled)


def platform():
    return "cuda" if jax.default_backend() == "gpu" else "cpu"


def tolerance(dtype, exact=False):
    """The relative L2 error allowed for one operation on the back end under test."""
    uses_tf32 = _native.backend_for(platform()).uses_tf32
    return _dtypes.tolerance(dtype, exact=exact, uses_tf32=uses_tf32)


def assert_close(actual, expected, limit, floor=0.0):
    """Compares two pytrees, leaf by leaf."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    pairs = zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True)
    for (path, got), wanted in pairs:
        error = relative_error(got, wanted, floor)
        assert error <= limit, f"{jax.tree_util.keystr(path)}: error {error:.3g} is over {limit}"


def assert_matches_reference(function, arrays, activation=None, exact=False):
    """Native values and gradients against the float64 reference."""
    limit = tolerance(arrays[0].dtype, exact)
    found = errors.native_errors(function, arrays, activation)
    assert max(found.values()) <= limit, found
