"""The chains of a masked norm, which run unrolled."""

import jax.numpy as jnp
import numpy as np
import pytest

from jax_fused import _native
from jax_fused import _primitives as stages
from jax_fused._primitives.stage import Options
from tests.stages import check_pointwise, random_call, run_stage

pytestmark = pytest.mark.backend("cpu")


@pytest.mark.parametrize(
    ("shape", "keep", "options"),
    [
        ((2, 1031, 45), "keep/pixel", {"segments": 2}),
        ((2, 35, 1100), "keep", {"dtype": jnp.bfloat16, "segments": 2}),
        ((3, 64, 3), "keep", {"dtype": jnp.float16, "y_dtype": jnp.float32}),
    ],
    ids=["blocks of rows", "chunks of channels", "folded rows"],
)
def test_every_result_and_any_number_of_threads(shape, keep, options, request):
    def run():
        sums = ["dx", "x0_sum", "x2_sum", "x2_centred_sum"]
        twice = {"x": f"affine {keep} affine {keep}", "extra": "dy dsum add"}
        return [
            check_pointwise(stages.pointwise, ["y", "sum"], shape, x=f"affine {keep}", **options),
            check_pointwise(stages.pointwise, ["y"], shape, x=f"affine {keep} add", **options),
            check_pointwise(stages.pointwise_backward, sums, shape, **twice, **options),
        ]

    module, expected = _native.backend_for("cpu").module, run()
    request.addfinalizer(lambda: module.set_thread_count(0))
    module.set_thread_count(64)
    for actual, wanted in zip(run(), expected, strict=True):
        for name, value in wanted.items():
            np.testing.assert_array_equal(np.float32(actual[name]), np.float32(value), name)


@pytest.mark.parametrize(
    ("stage", "steps", "total", "is_unrolled"),
    [
        (stages.pointwise, "affine keep", "sum", True),
        (stages.pointwise, "affine keep add", "sum", True),
        (stages.pointwise_backward, "affine keep affine keep", "x2_sum", True),
        (stages.pointwise, "affine keep keep", "sum", False),
    ],
)
def test_the_unrolled_path_is_taken(stage, steps, total, is_unrolled):
    """Its order of sums shows it: a fifth row comes last, where the interpreter adds it third."""
    shape = 1, 5, 48
    operands, options = random_call(stage, [shape] * 2, Options(), "f", x=steps)
    for name, array in operands.items():
        operands[name] = np.full_like(array, name.endswith("scale") or array.dtype == bool)
    rows = np.float32([2**30, -(2**30), 0, 0, 1])[:, None]
    operands["dy" if "dy" in operands else "x"][:] = rows
    np.testing.assert_array_equal(run_stage(stage, operands, [total], options)[total], is_unrolled)
