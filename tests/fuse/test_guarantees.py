"""The guarantees of docs/numerics.md, each on the programs that are hardest for it."""

import functools
import sys
import tracemalloc

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_fused as jf
from tests.accuracy import assert_close, in_float64, normal, relative_error
from tests.fuse.bodies import BODIES, inside
from tests.fuse.checks import (
    OFFSET,
    SCALE,
    SQUARE,
    WIDE,
    batch_norm,
    check,
    conv,
    fuse,
    not_emulated,
    patterns,
)

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32


@pytest.fixture(autouse=True)
def products():
    """These run at the default precision, as users' programs do."""


def up(x):
    return x.repeat(2, 1).repeat(2, 2)


def reflected(x):
    return jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)), "reflect")


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_weights_that_cancel_after_upsampling_still_do(dtype):
    def layer(x, kernel):
        return conv(up(x), kernel, padding="VALID")

    x, half = (100 + normal(0, (1, 16, 16, 8))).astype(dtype), SQUARE.astype(dtype)
    kernel = half - half[::-1, ::-1]
    error = relative_error(fuse(layer)(x, kernel), in_float64(layer, x, kernel))
    assert error < jnp.finfo(dtype).eps / 2


def test_no_part_of_a_sum_is_stored_in_16_bits():
    a, b = np.full((1, 4, 4, 8), 2000, F16), np.full((1, 8, 8, 8), 2002, F16)
    kernel = np.ones((3, 3, 16, 8), F16) * np.repeat([-1, 1], 8)[:, None].astype(F16)
    y = fuse(lambda a, b: conv(jnp.concatenate([up(a), b], -1), kernel, padding="VALID"))(a, b)
    np.testing.assert_array_equal(y, 144)


@not_emulated
@pytest.mark.parametrize("precision", ["highest", "default"])
def test_a_flat_image_stays_flat_through_a_generator(precision):
    def generator(x, kernels, offsets):
        for kernel, offset in zip(kernels, offsets, strict=True):
            y = conv(reflected(up(x)), kernel, padding="VALID", precision=precision)
            y = (y - y.mean((1, 2), keepdims=True)) * lax.rsqrt(y.var((1, 2), keepdims=True) + 1e-5)
            x = jax.nn.relu(y + offset)
        return x

    x, offsets = np.broadcast_to(normal(0, 32), (1, 4, 4, 32)), normal(2, (3, 32))
    y = fuse(generator)(x, normal(1, (3, 3, 3, 32, 32)), offsets)
    assert_close(y, np.broadcast_to(np.maximum(offsets[-1], 0), y.shape), 2e-5)


@not_emulated
def test_a_binarised_network_gets_every_sign_right():
    def network(x, kernels):
        for kernel in kernels:
            x = jnp.where(conv(x, kernel) >= 0, 1.0, -1.0)
        return x

    x, kernels = np.sign(normal(0, (4, 32, 32, 64))), np.sign(normal(1, (4, 3, 3, 64, 64)))
    np.testing.assert_array_equal(fuse(network)(x, kernels), jax.jit(network)(x, kernels))


@pytest.mark.parametrize("epsilon", [float(jnp.finfo(F32).tiny), 1e-37, 1e-30, 1e-12])
@pytest.mark.parametrize("total", [jnp.sum, jnp.mean])
@pytest.mark.parametrize("size", [0, 1e-18])
def test_a_tiny_epsilon_is_kept(epsilon, total, size):
    def layer(x):
        y = conv(x, SQUARE)
        return y * lax.rsqrt(total(y * y, -1, keepdims=True) + epsilon)

    x = size * WIDE
    assert_close(fuse(layer)(x), jax.jit(layer)(x), 5e-3, floor=1e-20)
    assert epsilon < 1e-12 or patterns(layer, x) == ["conv+rms_norm"]


def test_a_huge_epsilon_is_kept():
    def layer(x):
        y = conv(x, SQUARE)
        return y * lax.rsqrt((y * y).mean(-1, keepdims=True) * 1e-4 + 3e38)

    assert_close(fuse(layer)(WIDE), jax.jit(layer)(WIDE), 5e-3)


def there_and_back(y, dtype):
    return y.astype(dtype).astype(F32)


def standardised(y):
    return (y - y.mean(-1, keepdims=True)) * lax.rsqrt(y.var(-1, keepdims=True) + 1e-5)


# Each has `y` in float32, and a cast to its own type and back. What follows is exact in float32.
ROUND_TRIPS = {
    "alone": lambda y, back: back(y * SCALE + SCALE),
    "after a norm": lambda y, back: back(batch_norm(y)),
    "after a layer norm": lambda y, back: back(standardised(y) * SCALE),
    "through a view": lambda y, back: back((y * SCALE).reshape(4, 30, 8)),
    "before a factor": lambda y, back: back(y * SCALE + OFFSET) * 4,
    "before an activation": lambda y, back: jax.nn.relu(back(y * SCALE + OFFSET)),
    "before a layer norm's factor": lambda y, back: back(standardised(y)) * 4,
}


@pytest.mark.parametrize("name", ROUND_TRIPS)
@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("conv_dtype", ["own", F32])
def test_a_cast_to_16_bits_and_back_rounds(name, dtype, conv_dtype):
    def layer(x, kernel):
        back = functools.partial(there_and_back, dtype=dtype)
        return ROUND_TRIPS[name](conv(x, kernel).astype(F32), back)

    arrays = [a.astype(dtype if conv_dtype == "own" else F32) for a in (WIDE, SQUARE)]
    y = np.asarray(fuse(layer)(*arrays))
    assert y.dtype == F32 and np.array_equal(y, there_and_back(y, dtype))
    assert_close(y, jax.jit(layer)(*arrays), 2 * float(jnp.finfo(dtype).eps))


@pytest.mark.parametrize(
    "after",
    [
        lambda y: y.astype(F32) * 1e-4,
        lambda y: (y.astype(F32) * 1e-4).astype(F16),
        lambda y: jax.nn.relu(y).astype(F32) * 1e-4,
        lambda y: y.astype(F32).sum((1, 2)),
        lambda y: y.astype(F32) * 1e-4 + conv(y * 0 + 1, SQUARE.astype(F16))[0, 0, 0],
    ],
)
@pytest.mark.parametrize("dtype", [F16, F32])
def test_a_cast_to_float16_overflows(after, dtype):
    def layer(x, kernel):
        return after((conv(x, kernel).astype(F32) * 1e4).astype(F16))

    y = fuse(layer)(np.ones((1, 4, 4, 8), dtype), np.ones((3, 3, 8, 8), dtype))
    assert not np.isfinite(y).any()


@not_emulated
@pytest.mark.parametrize("kind", BODIES)
def test_constants_and_upsampling_in_every_body(kind):
    @jax.jit
    def layer(x, kernel):
        return conv(up(x) * np.linspace(0, 1, 8, dtype="f"), kernel) + OFFSET

    def model(x, kernel):
        return inside(kind, lambda x: layer(x, kernel), x)

    with jax.default_matmul_precision("highest"):
        check(model, WIDE, SQUARE, fused=["conv+bias"])


@not_emulated
def test_upsampling_under_flaxs_remat():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Conv(4, (3, 3), precision="highest")(up(x))

    model = nn.remat(Block)()
    check(model.apply, model.init(jax.random.key(0), WIDE), WIDE, fused=["conv+bias"])


@not_emulated
@pytest.mark.parametrize("name", ["F32_F32_F32", "BF16_BF16_F32", "tensorfloat32", "bfloat16"])
@pytest.mark.parametrize("around_grad", [False, True])
@pytest.mark.filterwarnings("ignore:jax_fused.fuse")
def test_any_default_precision_is_accepted(name, around_grad):
    def loss(x, kernel):
        return jnp.sin(lax.conv_transpose(conv(x, kernel), kernel, (2, 2), "SAME")).sum()

    gradient = functools.partial(jax.grad, argnums=(0, 1))
    with jax.default_matmul_precision(name):
        fused = fuse(gradient(loss)) if around_grad else gradient(fuse(loss))
        assert_close(fused(WIDE, SQUARE), jax.jit(gradient(loss))(WIDE, SQUARE), 5e-3)


def shaped(*shapes):
    return [jax.ShapeDtypeStruct(shape, F32) for shape in shapes]


@pytest.mark.backend("cpu")
def test_a_huge_window_is_traced_in_little_memory():
    tracemalloc.start()
    jax.eval_shape(fuse(lambda x, w: conv(up(x), w)), *shaped((1, 64, 64, 1), (101, 101, 1, 1)))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 10e6


def norm_then_conv(x, kernel):
    return conv(jax.nn.relu(batch_norm(x, 1, 0)), kernel)


DEEP = {
    "concatenations": lambda y, x: jnp.concatenate([y, x], -1),
    "views": lambda y, x: y.transpose(0, 2, 1, 3),
    "casts": lambda y, x: y.astype(BF16).astype(F32),
    "steps": lambda y, x: jnp.tanh(y) + x,
    "factors": lambda y, x: y * 1.0001,
    "slices": lambda y, x: jnp.concatenate([y, x], -1)[..., 1:],
}


@pytest.mark.backend("cpu")
@pytest.mark.parametrize("name", DEEP)
@pytest.mark.parametrize("last", [conv, norm_then_conv])
def test_depth_needs_no_recursion(name, last):
    def model(x):
        y = x = conv(x, jnp.ones((1, 1, 1, 1)))
        for _ in range(sys.getrecursionlimit() + 100):
            y = DEEP[name](y, x)
        return last(y, jnp.ones((1, 1, y.shape[-1], 2)))

    assert "jax_fused_conv_forward" in str(jax.make_jaxpr(fuse(model))(*shaped((2, 3, 3, 1))))


@pytest.mark.backend("cpu")
@pytest.mark.parametrize("mode", ["edge", "reflect", "wrap"])
def test_wide_padding_is_compared_a_few_times(mode, monkeypatch):
    comparisons, real = [], np.array_equal
    monkeypatch.setattr(np, "array_equal", lambda *pair: comparisons.append(1) or real(*pair))

    def layer(x, kernel):
        padded = jnp.pad(x, ((0, 0), (40_000, 40_000), (0, 0)), mode)
        return jf.reference.conv(padded, kernel, padding="VALID")

    (pattern,) = patterns(layer, *shaped((1, 50_000, 2), (3, 2, 2)))
    assert pattern.endswith("_pad+conv") and len(comparisons) < 100
