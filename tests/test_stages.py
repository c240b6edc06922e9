"""Every stage, with every kind of chain, on random geometry."""

import dataclasses
import re
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jax_fused import _native
from jax_fused import _primitives as stages
from jax_fused._dtypes import NATIVE_DTYPES
from jax_fused._geometry import NUMPY_MODES
from jax_fused._primitives import slices
from jax_fused._primitives.stage import Options
from jax_fused._steps import ACTIVATIONS
from tests.accuracy import in_float64, platform
from tests.stages import (
    ACTIVATION_WORDS,
    chain,
    check_conv,
    check_pointwise,
    check_pool,
    check_rounded_sums,
    geometries,
    geometry,
    random_call,
    run_stage,
)

# Half are the usual ones, which the kernels have compiled in.
ACTIVATION = st.sampled_from(["", "relu", "relu6", "leaky_relu", "silu", "relu:mean"]) | (
    st.sampled_from(ACTIVATION_WORDS)
)
WITH_OPERANDS = ["affine", "add", "add*", "add/pixel", "multiply", "multiply/pixel"]
WITH_OPERANDS += ["prelu:above", "prelu:zero", "keep", "keep/pixel"]
ANY_CHAIN = st.lists(st.sampled_from(WITH_OPERANDS) | ACTIVATION, min_size=1, max_size=4).map(
    " ".join
)


@st.composite
def batches(draw):
    segments = draw(st.sampled_from([1, 2, 3]))
    return {
        "batch": segments * draw(st.sampled_from([1, 2])),
        "segments": segments,
        "dtype": draw(st.sampled_from(NATIVE_DTYPES)),
        "seed": draw(st.integers(0, 1000)),
    }


def optional(data, *words):
    return " ".join(word for word in words if data.draw(st.booleans(), label=word))


def prologue(data):
    return optional(data, f"affine {data.draw(ACTIVATION)}")


def backward_results(text):
    """Every result of going backward through a chain that starts with an affine."""
    for index, link in enumerate(chain(text)):
        yield from [f"x{index}_sum"] * (link.has_affine or "alpha" in link.operands)
        yield from [f"x{index}_centred_sum"] * link.has_affine
        yield from [f"x{index}_gradient"] * (link.step.name in ("add", "multiply"))


@given(geometries(), batches(), st.data())
def test_conv_forward_with_moments(geometry, batch, data):
    check_conv(stages.conv_forward, ["y_mean"], geometry, x=prologue(data), **batch)


@given(geometries(), batches(), ACTIVATION, st.data())
def test_conv_forward_with_epilogue(geometry, batch, activation, data):
    out = f"{optional(data, 'affine', 'add')} {activation}"
    check_conv(stages.conv_forward, ["y"], geometry, x=prologue(data), out=out, **batch)


@given(geometries(), batches(), st.data())
def test_conv_input_grad(geometry, batch, data):
    chains = {"dy": optional(data, "add*"), "out": optional(data, "affine", "add", "relu")}
    check_conv(stages.conv_input_grad, ["dx"], geometry, **chains, **batch)


@given(geometries(), batches(), st.sampled_from(["x0_sum", "x0_sum", "dx"]), ACTIVATION, st.data())
def test_conv_input_grad_through_input_norm(geometry, batch, result, activation, data):
    chains = {"dy": optional(data, "add*"), "out": optional(data, "add")}
    x = f"affine {activation}"
    check_conv(stages.conv_input_grad, [result], geometry, x=x, **chains, **batch)


@given(geometries(), batches(), st.data())
def test_conv_kernel_grad(geometry, batch, data):
    chains = {"x": prologue(data), "dy": optional(data, "add*")}
    check_conv(stages.conv_kernel_grad, ["dkernel"], geometry, **chains, **batch)


@given(
    geometries(),
    batches(),
    st.sampled_from(["dx", "dkernel", "dx dkernel", "dx dkernel"]),
    st.data(),
)
def test_conv_gradients(geometry, batch, results, data):
    call = {"x": prologue(data), "dy": optional(data, "add*"), "extra": optional(data, "add")}
    check_conv(stages.conv_gradients, results.split(), geometry, **call, **batch)


@given(
    st.sampled_from([(5, 7), (150,), (1,), (3, 4, 5)]),
    st.tuples(*[st.sampled_from([64, 8, 32, 136, 12, 3])] * 2),
    st.sampled_from(["add", "add*"]),
    batches(),
    st.data(),
)
def test_a_residual_blocks_end_in_the_next_convolution(size, channels, add, batch, data):
    layer, call = (
        geometry(size, 1, channels),
        {"x": f"affine {add} relu", "every_plan": True, **batch},
    )
    results = ["y", "x_chained", *optional(data, "y_mean", "mask").split()]
    check_conv(stages.conv_forward, results, layer, **call)
    check_conv(stages.conv_kernel_grad, ["dkernel"], layer, **call)
    possible = (name for name in backward_results(call["x"]) if name != "x1_sum")
    results = ["dx", *optional(data, "dy_chained", *possible).split()]
    dy = "add*" if "dy_chained" in results else optional(data, "add*")
    call |= {"dy": dy, "out": optional(data, "add"), "extra": optional(data, "mask")}
    check_conv(stages.conv_input_grad, results, layer, **call)


@pytest.mark.parametrize("dtype", NATIVE_DTYPES)
@pytest.mark.parametrize("shape", [(4, 32, 32, 1), (2, 35, 33, 3), (2, 1009, 2)], ids=str)
def test_many_rows_of_few_channels(shape, dtype):
    call = {"dtype": dtype, "segments": 2}
    check_pointwise(stages.moments, ["mean"], shape, **call)
    for x in ("affine add* relu", "affine prelu:above multiply", "affine multiply/pixel"):
        check_pointwise(stages.pointwise, ["y", "sum"], shape, x=x, **call)
        results = ["dx", *backward_results(x)]
        check_pointwise(stages.pointwise_backward, results, shape, x=x, extra="dy dsum", **call)
    sizes = (*shape[1:-2], 40 * shape[-2])
    check_pool(geometry(sizes, 3, (shape[-1],) * 2, strides=2, groups=shape[-1]), dtype=dtype)


@given(geometries(), batches(), ANY_CHAIN, ANY_CHAIN)
def test_convolutions_with_any_chains(geometry, batch, first, second):
    x = f"affine {first}"
    check_conv(stages.conv_forward, ["y"], geometry, x=x, out=second, **batch)
    check_conv(stages.conv_kernel_grad, ["dkernel"], geometry, x=x, dy=second, **batch)
    results = ["dx", *backward_results(x)]
    check_conv(stages.conv_input_grad, results, geometry, x=x, dy=second, out=second, **batch)


def check_three_directions(geometry, x, dy, adds="", **batch):
    check_conv(stages.conv_forward, ["y_mean"], geometry, x=x, **batch)
    check_conv(stages.conv_kernel_grad, ["dkernel"], geometry, x=x, dy=dy, **batch)
    results = ["dx", *backward_results(x)]
    check_conv(stages.conv_input_grad, results, geometry, x=x, dy=dy, extra=adds, **batch)


@given(geometries(), st.sampled_from(list(NUMPY_MODES)), batches(), st.data())
def test_convolutions_with_repeated_padding(geometry, mode, batch, data):
    geometry = dataclasses.replace(geometry, padding_mode=mode)
    extras = prologue(data), optional(data, "add*"), optional(data, "add")
    check_three_directions(geometry, *extras, **batch)


@pytest.mark.parametrize("mode", NUMPY_MODES)
@pytest.mark.parametrize("sizes", [(17, 22), (3, 12, 13)], ids=str)
@pytest.mark.sampled(2)
def test_repeated_padding_at_sizes_for_the_fast_paths(sizes, mode):
    padded = dataclasses.replace(geometry(sizes, 3, (32, 48)), padding_mode=mode)
    check_three_directions(padded, "affine silu", "add*", "add", segments=2)


@given(
    geometries(),
    st.lists(st.sampled_from([16, 8, 1, 3, 20, 32, 40]), min_size=2, max_size=5),
    batches(),
    st.data(),
)
def test_convolutions_of_slices(geometry, widths, batch, data):
    geometry = dataclasses.replace(
        geometry, in_channels=sum(widths), groups=1, slices=tuple(widths)
    )
    x = prologue(data) or optional(data, "affine keep")
    adds = optional(data, *slices.slots("add", geometry))
    check_three_directions(geometry, x, optional(data, "add*"), adds, **batch)


@pytest.mark.parametrize("x", ["", "affine silu"])
@pytest.mark.parametrize(
    ("window", "widths"),
    [(3, (32, 16, 16)), (3, (19, 5, 21)), (1, (16, 32)), (1, (8,) * slices.MOST_SLICES)],
    ids=str,
)
def test_slices_at_sizes_for_the_fast_paths(window, widths, x):
    sliced = dataclasses.replace(geometry((16, 18), window, (sum(widths), 32)), slices=widths)
    check_three_directions(sliced, x, "", "add.1")


@pytest.mark.parametrize("mode", ["zeros", "reflect"])
@pytest.mark.parametrize(
    ("sizes", "window", "dilation"), [((20, 23), 7, 1), ((90,), 3, 4), ((5, 9, 8), 1, 1)], ids=str
)
def test_kernel_gradients_with_few_outputs(sizes, window, dilation, mode):
    narrow = dataclasses.replace(
        geometry(sizes, window, (40, 2), dilation=dilation), padding_mode=mode, slices=(24, 16)
    )
    check_conv(stages.conv_kernel_grad, ["dkernel"], narrow, x="affine relu", dy="add*", segments=2)


def test_an_infinity_reaches_only_the_taps_that_read_it():
    x, dy = np.ones((1, 20, 20, 32), np.float32), np.ones((1, 20, 20, 1), np.float32)
    x[0, 0, 0, 0] = np.inf
    options = Options(geometry=geometry((20, 20), 3, (32, 1)))
    dkernel = run_stage(stages.conv_kernel_grad, {"x": x, "dy": dy}, ["dkernel"], options)[
        "dkernel"
    ]
    np.testing.assert_array_equal(
        dkernel[:, :, 0, 0], [[np.inf, np.inf, 361], [np.inf, np.inf, 380], [361, 380, 361]]
    )


def test_python_and_the_kernels_allow_as_many_slices():
    header = (Path(__file__).parents[1] / "common/calls.h").read_text()
    assert re.search(r"kMaxSlices = (\d+)", header)[1] == str(slices.MOST_SLICES)


@given(geometries(), st.sampled_from(["layer_norm", "rms_norm"]), ACTIVATION, batches(), st.data())
def test_convolutions_after_a_pixel_norm(geometry, norm, activation, batch, data):
    extras = optional(data, "add*"), optional(data, "add")
    check_three_directions(geometry, f"{norm} {activation}", *extras, **batch)


@given(geometries(), batches(), st.sampled_from(["", "affine relu", "affine gelu"]))
def test_a_float32_result_of_a_16_bit_convolution(geometry, batch, out):
    batch["dtype"] = jnp.bfloat16 if batch["dtype"] == jnp.float32 else batch["dtype"]
    results = ["y" if out else "y_mean"]
    check_conv(stages.conv_forward, results, geometry, out=out, y_dtype=jnp.float32, **batch)


@st.composite
def norm_cases(draw):
    options = draw(batches())
    spatial = draw(st.sampled_from([(7, 5), (), (1,), (300,), (3, 4, 5), (33, 31)]))
    channels = draw(st.sampled_from([8, 1, 3, 20, 64, 13, 136, 520]))
    return {"shape": (options.pop("batch"), *spatial, channels), **options}


RESIDUALS = st.sampled_from(["", "add", "add*"])
MASKED = st.sampled_from(["relu", "relu6", "leaky_relu"])


@given(norm_cases())
def test_moments(case):
    check_pointwise(stages.moments, ["mean"], **case)


@given(norm_cases(), RESIDUALS, ACTIVATION, st.sampled_from([["y"], ["y", "sum"], ["sum"]]))
def test_pointwise(case, residual, activation, results):
    check_pointwise(stages.pointwise, results, x=f"affine {residual} {activation}", **case)


@given(norm_cases(), RESIDUALS, ACTIVATION, st.sampled_from(["dy", "dy", "dy dsum"]), st.data())
def test_pointwise_backward(case, residual, activation, extra, data):
    x = f"affine {residual} {activation}"
    possible = ["dx", *(name for name in backward_results(x) if name != "x1_sum")]
    results = optional(data, *possible).split() or possible
    check_pointwise(stages.pointwise_backward, results, x=x, extra=extra, **case)


@given(norm_cases(), st.sampled_from(["add", "add*"]), MASKED)
def test_masks(case, residual, activation):
    x = f"affine {residual} {activation}"
    check_pointwise(stages.pointwise, ["mask"], x=x, **case)
    results = ["dx", *(name for name in backward_results(x) if name != "x1_sum")]
    check_pointwise(stages.pointwise_backward, results, x=x, extra="dy mask", **case)


def rounded_results(x):
    return ["dx", "x0_rounded_sum", *["x1_gradient", "x1_rounded_sum"] * ("add*" in x)]


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("channels", [3, 40])
@pytest.mark.parametrize("extra", ["dy", "dy dsum", "dy add"])
@pytest.mark.parametrize("x", ["relu", "add relu", "add* relu", "add* keep relu"])
def test_rounded_sums_of_a_pointwise_stage(x, extra, channels, dtype):
    stage, shapes = stages.pointwise_backward, [(4, 150, channels)] * 2
    call = {"x": f"affine {x}", "extra": extra}
    operands, options = random_call(stage, shapes, Options(segments=2), dtype, **call)
    if "add" in operands:  # The sums do not follow the rounding of a far larger addend.
        operands |= {name: np.abs(operands[name]) + 2 for name in ("dy", "x0_scale")}
        operands["dy"] = operands["dy"].astype(dtype)
    check_rounded_sums(stage, operands, rounded_results(x), options)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize(
    ("layer", "x", "stage"),
    [
        (geometry((9, 11), 3, (72, 32)), "silu", stages.conv_input_grad),
        (geometry((9, 11), 3, (5, 7), strides=2), "relu", stages.conv_input_grad),
        (geometry((9, 11), 3, (24, 24), groups=24), "relu", stages.conv_input_grad),
        (geometry((9, 11), 3, (8, 8)), "multiply tanh", stages.conv_input_grad),
        (geometry((9, 11), 1, (72, 32)), "add relu", stages.conv_input_grad),
        (geometry((9, 11), 1, (72, 32)), "add* relu", stages.conv_input_grad),
        (geometry((9, 11), 1, (32, 64)), "relu", stages.conv_gradients),
        (
            dataclasses.replace(geometry((9, 11), 3, (24, 8)), slices=(16, 8)),
            "relu",
            stages.conv_input_grad,
        ),
    ],
    ids=["halo", "odd", "depthwise", "any chain", "residual", "projected", "both", "slices"],
)
def test_rounded_sums_of_an_input_gradient(layer, x, stage, dtype):
    shapes, options = (layer.input_shape(4), layer.output_shape(4)), Options(None, layer, 2)
    operands, options = random_call(stage, shapes, options, dtype, x=f"affine {x}", dy="add*")
    results = rounded_results(x) + ["dkernel"] * (stage is stages.conv_gradients)
    check_rounded_sums(stage, operands, results, options)


@pytest.mark.parametrize(
    ("x", "result", "dtype", "message"),
    [
        ("affine", "x0_rounded_sum", jnp.float32, "16-bit tensor"),
        ("affine relu affine", "x2_rounded_sum", jnp.bfloat16, "first affine"),
        ("layer_norm", "x0_rounded_sum", jnp.bfloat16, "first affine"),
    ],
)
def test_only_a_stored_16_bit_gradient_has_rounded_sums(x, result, dtype, message):
    with pytest.raises(Exception, match=message):
        check_pointwise(stages.pointwise_backward, [result], (2, 8), x=x, dtype=dtype)


@given(norm_cases(), ANY_CHAIN, st.sampled_from(["dy", "dy dsum", "dsum add"]))
def test_any_pointwise_chain(case, steps, extra):
    x = f"affine {steps}"
    check_pointwise(stages.pointwise, ["y", "sum"], x=x, **case)
    check_pointwise(
        stages.pointwise_backward, ["dx", *backward_results(x)], x=x, extra=extra, **case
    )


@given(
    norm_cases(),
    ANY_CHAIN | st.sampled_from(["relu", "add relu", "add* silu"]),
    st.booleans(),
    st.sampled_from(NATIVE_DTYPES),
)
def test_chains_of_mixed_types(case, steps, wide, y_dtype):
    case |= {"x": f"affine {steps}", "wide": wide, "y_dtype": y_dtype}
    check_pointwise(stages.pointwise, ["y"], **case)
    check_pointwise(stages.pointwise_backward, ["dx", *backward_results(case["x"])], **case)


@given(
    norm_cases(),
    st.sampled_from(["layer_norm", "rms_norm"]),
    ACTIVATION,
    st.sampled_from([None, jnp.float32]),
    st.data(),
)
def test_pixel_norms(case, norm, activation, y_dtype, data):
    case |= {"x": f"{norm} {activation}", "y_dtype": y_dtype}
    check_pointwise(stages.pointwise, ["y"], **case)
    results = optional(data, "dx", "x0_sum").split() or ["dx", "x0_sum"]
    check_pointwise(stages.pointwise_backward, results, extra=f"dy {optional(data, 'add')}", **case)


@pytest.mark.parametrize("word", ACTIVATION_WORDS)
def test_each_activation_element_by_element(word):
    """At its kinks, in its tails, and for NaN."""
    sizes = [0, 3, 6, *np.logspace(-20, 30, 51), *np.linspace(0.01, 12, 200)]
    z = np.float32([*sizes, *np.negative(sizes), np.nan]).reshape(1, -1, 1)
    operands, options = Options().chained({"x": z}, {"x": chain(word)})

    def both(run):
        y = run(stages.pointwise, operands, ["y"])["y"]
        return y, run(stages.pointwise_backward, operands | {"dy": np.ones_like(z)}, ["dx"])["dx"]

    def exactly(stage, operands, results):
        return in_float64(
            lambda a: stage(a, results, options.replace(implementation="xla")), operands
        )

    (y, slope), expected = both(lambda *call: run_stage(*call, options)), both(exactly)
    # The tails of the reference lose every digit to `1 + tanh`, and so only its scale counts there.
    np.testing.assert_allclose(y, expected[0], rtol=2e-6, atol=1e-7 * ("gelu" in word) + 1e-30)
    np.testing.assert_allclose(slope[0, :-1], expected[1][0, :-1], rtol=1e-6, atol=3e-6)


def test_python_and_the_kernels_have_the_same_steps():
    names = _native.backend_for(platform()).module.step_names()
    others = ["affine", "add", "multiply", "keep", "prelu", "layer_norm", "rms_norm"]
    assert sorted(names) == sorted([*ACTIVATIONS, *others])


@given(geometries(pool=True), st.integers(1, 3), st.sampled_from(NATIVE_DTYPES))
def test_max_pool(geometry, batch, dtype):
    check_pool(geometry, batch=batch, dtype=dtype)


@pytest.mark.parametrize("window", [(15, 17), (16, 16)])
def test_max_pool_either_side_of_a_one_byte_argmax(window):
    check_pool(
        geometry((18, 19), window, (9, 9), strides=2, padding=1, groups=9), dtype=jnp.float16
    )
