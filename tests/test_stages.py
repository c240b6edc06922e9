"""Every stage, with every combination of slots, on random geometry."""

import jax.numpy as jnp
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jax_fused import _primitives as stages
from jax_fused._activation import Activation
from jax_fused._dtypes import NATIVE_DTYPES
from tests.stages import (
    check_conv,
    check_norm,
    check_pool,
    geometries,
    geometry,
)

ACTIVATIONS = tuple(Activation)


@st.composite
def batches(draw):
    segments = draw(st.sampled_from([1, 2, 3]))
    return {
        "batch": segments * draw(st.sampled_from([1, 2])),
        "segments": segments,
        "dtype": draw(st.sampled_from(NATIVE_DTYPES)),
        "seed": draw(st.integers(0, 1000)),
    }


def optional(data, *slots):
    return " ".join(slot for slot in slots if data.draw(st.booleans(), slot))


def input_activation(data, slots):
    return {"input_activation": data.draw(st.sampled_from(ACTIVATIONS))} if "x_*" in slots else {}


@given(geometries(), batches(), st.data())
def test_conv_forward_with_moments(geometry, batch, data):
    slots = "x kernel " + optional(data, "x_*")
    options = input_activation(data, slots)
    check_conv(stages.conv_forward, slots, ["y_mean"], geometry, **batch, **options)


@given(geometries(), batches(), st.sampled_from(ACTIVATIONS), st.data())
def test_conv_forward_with_epilogue(geometry, batch, activation, data):
    slots = "x kernel " + optional(data, "x_*", "*", "residual")
    options = input_activation(data, slots)
    check_conv(
        stages.conv_forward, slots, ["y"], geometry, activation=activation, **batch, **options
    )


@given(geometries(), batches(), st.data())
def test_conv_input_grad(geometry, batch, data):
    slots = "dy kernel " + optional(data, "y y_*", "add")
    check_conv(stages.conv_input_grad, slots, ["dx"], geometry, **batch)


@given(geometries(), batches(), st.sampled_from(["sum", "sum", "dx"]), st.data())
def test_conv_input_grad_through_input_norm(geometry, batch, result, data):
    slots = "dy kernel x x_* " + optional(data, "y y_*", "add")
    options = input_activation(data, slots)
    check_conv(stages.conv_input_grad, slots, [result], geometry, **batch, **options)


@given(geometries(), batches(), st.data())
def test_conv_kernel_grad(geometry, batch, data):
    slots = "x dy " + optional(data, "x_*", "y y_*")
    options = input_activation(data, slots)
    check_conv(stages.conv_kernel_grad, slots, ["dkernel"], geometry, **batch, **options)


@st.composite
def norm_cases(draw):
    options = draw(batches())
    spatial = draw(st.sampled_from([(7, 5), (), (1,), (300,), (3, 4, 5), (33, 31)]))
    channels = draw(st.sampled_from([8, 1, 3, 20, 64, 13, 136, 520]))
    return {"shape": (options.pop("batch"), *spatial, channels), **options}


RESIDUALS = st.sampled_from(["", "residual", "residual residual_*"])


@given(norm_cases())
def test_moments(case):
    check_norm(stages.moments, "x", ["mean"], **case)


@given(norm_cases(), st.sampled_from(ACTIVATIONS), RESIDUALS, st.booleans())
def test_normalise(case, activation, residual, masked):
    result = "mask" if masked and activation.has_two_slopes else "y"
    check_norm(stages.normalise, f"x * {residual}", [result], activation=activation, **case)


@given(norm_cases(), st.sampled_from(ACTIVATIONS), RESIDUALS, st.booleans(), st.data())
def test_normalise_backward(case, activation, residual, masked, data):
    slots = f"x * {residual} dy" + " mask" * (masked and activation.has_two_slopes)
    possible = ["dx", "dresidual", "sum"] + ["residual_centred_sum"] * ("*" in residual)
    results = optional(data, *possible).split() or possible
    check_norm(stages.normalise_backward, slots, results, activation=activation, **case)


@given(geometries(pool=True), st.integers(1, 3), st.sampled_from(NATIVE_DTYPES))
def test_max_pool(geometry, batch, dtype):
    check_pool(geometry, batch=batch, dtype=dtype)


@pytest.mark.parametrize("window", [(15, 17), (16, 16)])
def test_max_pool_either_side_of_a_one_byte_argmax(window):
    check_pool(
        geometry((18, 19), window, (9, 9), strides=2, padding=1, groups=9), dtype=jnp.float16
    )
