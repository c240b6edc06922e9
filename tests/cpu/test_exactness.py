"""Where plain products and sums are exact, so is a layer that is planned with Winograd."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_fused import _native
from jax_fused import _primitives as stages
from jax_fused._primitives.stage import Options
from tests.cpu.test_locality import BATCH, LAYERS, conv, draw, every_gather, every_rank, fused, run
from tests.cpu.windows import FACTORS, PRODUCTS, RESULTS
from tests.fused_conv import every_stage
from tests.stages import geometry, random_call, run_stage

pytestmark = pytest.mark.backend("cpu")

every_type = pytest.mark.parametrize(
    "dtype", [np.float32, jnp.bfloat16, np.float16], ids=lambda t: t.__name__
)


def integers(layer, largest, dtype=np.float32):
    rng = np.random.default_rng(0)
    shapes = {name: array.shape for name, array in draw(layer).items()}
    return {
        name: rng.integers(-largest, largest + 1, shape).astype(dtype)
        for name, shape in shapes.items()
    }


def assert_exact(stage, layer, factors, part=...):
    actual = run(stage, layer, factors)
    expected = PRODUCTS[stage](layer, *(np.float64(factors[name]) for name in FACTORS[stage]))
    np.testing.assert_array_equal(np.float32(actual[part]), expected.astype(actual.dtype)[part])


def test_a_binarised_network_keeps_every_sign():
    rng, layer = np.random.default_rng(0), geometry((32, 32), 3, (64, 64))
    x = rng.choice(np.float32([-1, 1]), layer.input_shape(4))
    kernels = rng.choice(np.float32([-1, 1]), (4, *layer.kernel_shape))

    def network(x, kernels):
        for kernel in kernels:
            x = jnp.where(conv(x, kernel) >= 0, 1.0, -1.0)
        return x

    np.testing.assert_array_equal(fused(network)(x, kernels), network(x, kernels))


@every_stage
@every_rank
@every_type
def test_small_integers(stage, layer, dtype):
    assert_exact(stage, layer, integers(layer, 2, dtype))


@every_stage
@every_rank
def test_eight_bits_with_a_power_of_two_for_each_channel(stage, layer):
    """The scales are too far apart for one sum, but cancel in each term."""
    rng, factors = np.random.default_rng(0), integers(layer, 127)
    inputs, outputs = (np.float32(2.0 ** rng.integers(-12, 13, n)) for n in layer.kernel_shape[-2:])
    factors["x"] *= inputs
    factors["dy"] /= outputs
    factors["kernel"] *= outputs / inputs[:, None]
    assert_exact(stage, layer, factors)


@every_stage
@every_rank
def test_one_hot_pixels_against_long_integers(stage, layer):
    factors, name = integers(layer, 2**16), FACTORS[stage][0]
    factors[name] = np.eye(factors[name].shape[-1], dtype="f")[factors[name].argmax(-1)]
    assert_exact(stage, layer, factors)


@every_gather
@every_rank
def test_integers_in_one_sample_or_region(stage, layer):
    factors, name = integers(layer, 3), FACTORS[stage][0]
    reals, width = draw(layer)[name], factors[name].shape[-2]
    factors[name][0] = reals[0]
    factors[name][2:, ..., width * 2 // 3 :, :] = reals[2:, ..., width * 2 // 3 :, :]
    is_real = (factors[name] % 1).any(-1, keepdims=True)
    reached = PRODUCTS[stage](layer, is_real, np.ones((*layer.window, 1, 1)))
    assert_exact(stage, layer, factors, reached[..., 0] == 0)

    module, results = _native.backend_for("cpu").module, set()
    try:
        for threads in (1, 3, 64):
            module.set_thread_count(threads)
            results.add(run(stage, layer, factors).tobytes())
    finally:
        module.set_thread_count(0)
    assert len(results) == 1


@every_gather
@every_rank
def test_integer_weights_for_one_channel(stage, layer):
    factors, kernel = integers(layer, 3), draw(layer)["kernel"]
    own = np.s_[..., 17] if stage is stages.conv_forward else np.s_[..., 17, :]
    kernel[own] = factors["kernel"][own]
    assert_exact(stage, layer, factors | {"kernel": kernel}, np.s_[..., 17])


@every_rank
def test_a_kernel_gradient_of_some_integer_channels(layer):
    factors, reals = integers(layer, 3), draw(layer)
    for name in "x", "dy":
        factors[name][..., 5:] = reals[name][..., 5:]
    assert_exact(stages.conv_kernel_grad, layer, factors, np.s_[..., :5, :5])


@every_rank
@pytest.mark.parametrize(("mixed", "sparse"), [("x", "dy"), ("dy", "x")])
def test_a_kernel_gradient_whose_real_numbers_meet_only_zeros(layer, mixed, sparse):
    factors = integers(layer, 3)
    factors[mixed][1:] = draw(layer)[mixed][1:]
    factors[sparse][1:] = 0
    assert_exact(stages.conv_kernel_grad, layer, factors)


@every_rank
def test_a_one_hot_cotangent_picks_real_numbers(layer):
    factors = draw(layer)
    factors["dy"][:] = 0
    factors["dy"][2, ..., 5, 6, 3].flat[0] = 1
    assert_exact(stages.conv_kernel_grad, layer, factors)


@every_stage
def test_integers_that_only_a_prologue_makes(stage):
    layer, name = LAYERS["2d"], FACTORS[stage][0]
    shapes = layer.input_shape(BATCH), layer.output_shape(BATCH)
    options = Options(geometry=layer, plan="winograd")
    operands, options = random_call(stage, shapes, options, "f", **{name: "relu6"})
    factors = integers(layer, 3)
    operands |= {each: factors[each] for each in FACTORS[stage]}
    reals = draw(layer)[name]
    operands[name] = reals + 6 * (reals > 0)
    factors[name] = np.clip(operands[name], 0, 6)
    expected = PRODUCTS[stage](layer, *(np.float64(factors[each]) for each in FACTORS[stage]))
    actual = run_stage(stage, operands, [RESULTS[stage]], options)[RESULTS[stage]]
    np.testing.assert_array_equal(actual, expected)


def test_integers_in_one_member_of_a_stack():
    layer = LAYERS["2d"]
    exact, reals = integers(layer, 3), draw(layer)

    def products(convolve, x, kernel, dy):
        y, transpose = jax.vjp(convolve, x, kernel)
        return y, *transpose(dy)

    names = "x", "kernel", "dy"
    stacks = [np.stack([reals[name], exact[name]]) for name in names]
    native = jax.vmap(lambda *each: products(fused(conv), *each))(*stacks)
    for actual, expected in zip(native, products(conv, *map(exact.get, names)), strict=True):
        np.testing.assert_array_equal(actual[1], expected)


@every_stage
@every_rank
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16], ids=lambda t: t.__name__)
def test_ordinary_16_bit_values_stay_with_winograd(stage, layer, dtype):
    """They are held in float32 here, so that the result shows Winograd's rounding."""
    factors = {name: np.float32(array) for name, array in draw(layer, dtype=dtype).items()}
    factors["x"] = np.maximum(factors["x"], 0)
    factors["x"][..., 3] = factors["dy"][..., 5] = 0
    operands = {name: factors[name] for name in FACTORS[stage]}
    options = Options(geometry=layer, plan="direct")
    direct = run_stage(stage, operands, [RESULTS[stage]], options)[RESULTS[stage]]
    differs = (run(stage, layer, factors) != direct).any(-1)
    assert differs[np.asarray(direct).any(-1)].mean() > 0.95
