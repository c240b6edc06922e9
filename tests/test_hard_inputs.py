"""Inputs that have broken other libraries, through every norm, with and without a convolution."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fused as jf
from jax_fused._dtypes import NATIVE_DTYPES
from tests.accuracy import assert_close, in_float64, normal

X = np.arange(1, 5, dtype=np.float32).reshape(4, 1, 1, 1)
Y = np.array([-1.341635, -0.447212, 0.447212, 1.341635], np.float32).reshape(X.shape)


@pytest.fixture(params=["native", "native jit", "xla jit"])
def call(request):
    """Calls a function that takes `implementation`. The reference must be right here too."""

    def call(function, *arrays):
        function = functools.partial(function, implementation=request.param.split()[0])
        return (jax.jit(function) if "jit" in request.param else function)(*arrays)

    with jax.default_matmul_precision("highest"):
        yield call


def identity(x):
    return jnp.eye(x.shape[-1], dtype=x.dtype)[None, None]


def conv_bn(x, *args, **options):
    return jf.conv_bn(x, identity(x), *args, **options)


def over_one_sample(norm, convolves=False):
    """A per-sample norm, made to cover the whole batch as batch norm does."""

    def whole(x, *args, **options):
        sample = x.reshape(1, -1, *x.shape[2:])
        return norm(sample, *[identity(x)] * convolves, *args, **options).reshape(x.shape), None

    return whole


def group_norm(x, *args, **options):
    return jf.group_norm(x, *args, num_groups=x.shape[-1], **options)


batch_norms = pytest.mark.parametrize("norm", [jf.batch_norm, conv_bn], ids=["alone", "conv"])
all_norms = pytest.mark.parametrize(
    "norm",
    [
        jf.batch_norm,
        conv_bn,
        over_one_sample(group_norm),
        over_one_sample(jf.conv_instance_norm, True),
    ],
    ids=["batch", "conv batch", "group", "conv instance"],
)


def with_gradients(norm, dy, **fixed):
    def run(*arrays, **options):
        y, pull_back, stats = jax.vjp(
            lambda *a: norm(*a, **fixed, **options), *arrays, has_aux=True
        )
        return y, stats, pull_back(dy)

    return run


@all_norms
def test_a_large_mean(call, norm):
    y, stats = call(norm, X + 10000)
    np.testing.assert_allclose(y, Y, atol=1e-5)
    assert stats is None or stats.var == 1.25


@all_norms
def test_a_large_mean_over_many_tiles(call, norm):
    x = normal(0, (6, 40, 40, 8)) + 10000
    expected = (x - x.mean((0, 1, 2), np.float64)) / x.std((0, 1, 2), np.float64)
    # Float32 can hold this mean only to 5e-4.
    assert_close(call(norm, x)[0], expected, 1e-3)


@all_norms
@pytest.mark.parametrize("shape", [(1, 10, 10, 1), (3, 37, 41, 16)])
def test_a_huge_constant(call, norm, shape):
    y, stats = call(norm, jnp.full(shape, 1e10))
    assert not np.any(y)
    assert stats is None or not np.any(stats.var)


def test_a_huge_constant_over_a_group(call):
    norm = functools.partial(jf.group_norm, num_groups=2)
    assert not np.any(call(norm, jnp.full((2, 10, 10, 14), 1e10)))


def test_a_constant_with_a_bias_over_a_group(call):
    x = jnp.full((2, 3, 3, 4), 0.1)
    norm = functools.partial(jf.conv_group_norm, num_groups=2, bias=jnp.full(4, 30.0))
    assert not np.any(call(norm, x, identity(x)))


@all_norms
def test_float16_whose_squares_overflow(call, norm):
    signs = np.resize(np.array([1, -1], np.float16), (2, 32, 32, 1))
    y, stats = call(norm, 300 * signs)
    np.testing.assert_array_equal(y, signs)
    assert stats is None or np.allclose(stats.var, 90000, rtol=1e-6)


@all_norms
@pytest.mark.parametrize("dtype", NATIVE_DTYPES)
def test_one_element_per_channel(call, norm, dtype):
    x, dy = normal(0, (2, 1, 1, 1, 8), dtype)
    scale, offset = normal(1, (2, 8))
    options = {"unbiased_running_var": True} if norm in (jf.batch_norm, conv_bn) else {}
    y, stats, (dx, dscale, doffset) = call(with_gradients(norm, dy, **options), x, scale, offset)
    np.testing.assert_array_equal(y.ravel(), offset.astype(dtype))
    assert not np.any(dx) and not np.any(dscale)
    np.testing.assert_array_equal(doffset, dy.ravel().astype(np.float32))
    assert stats is None or (np.all(stats.mean == x.ravel()) and not np.any(stats.var))


@batch_norms
def test_an_empty_batch_leaves_the_statistics(call, norm):
    x, old = np.zeros((0, 3, 3, 2), np.float32), jf.RunningStats(jnp.arange(2.0), jnp.full(2, 5.0))
    y, stats, gradients = call(with_gradients(norm, x, stats=old), x, *normal(0, (2, 2)))
    assert y.shape == x.shape
    assert_close(stats, old, 0)
    assert not any(np.any(gradient) for gradient in gradients)
    assert_close(call(norm, x)[1], jf.RunningStats.init(2), 0)


@batch_norms
def test_nan_stays_in_its_channel_or_element(call, norm):
    x = np.concatenate([X, X], -1)
    x[1, ..., 0] = np.nan
    if norm is conv_bn:
        # Multiplying by an identity matrix would spread the NaN itself.
        def norm(x, **options):
            return jf.conv_bn(x, jnp.ones((1, 1, 1, 2)), groups=2, **options)

    y, _ = call(functools.partial(norm, activation="relu"), x)
    assert np.isnan(y[..., 0]).all()
    np.testing.assert_allclose(y[..., 1:], np.maximum(Y, 0), atol=1e-5)
    frozen = {"stats": jf.RunningStats.init(2), "training": False, "epsilon": 0}
    np.testing.assert_array_equal(
        call(functools.partial(norm, activation="relu", **frozen), x)[0], x
    )


@all_norms
def test_a_zero_scale(call, norm):
    dy = np.float32([1, 0, 0, 0]).reshape(X.shape)
    run = with_gradients(norm, dy, activation="relu")
    _, _, (dx, dscale, doffset) = call(run, X, jnp.zeros(1), jnp.ones(1))
    assert not np.any(dx)
    np.testing.assert_allclose([dscale, doffset], [[-1.341635], [1]], atol=1e-5)


@pytest.mark.parametrize("activation", ["relu", "relu6", "leaky_relu", "silu"])
@pytest.mark.parametrize("route", ["epilogue", "recomputed", "mask"])
def test_activations_at_kinks_and_nan(call, activation, route):
    z = np.float32([-7, -0.0, 0, 1, 6, 7, np.nan, -200, 200]).reshape(1, -1, 1)

    def apply(z, **options):
        if route == "epilogue":
            return jf.conv(z, jnp.ones((1, 1, 1)), activation=activation, **options), None
        options |= {"training": False, "epsilon": 0, "activation": activation}
        residual = jnp.zeros_like(z) if route == "mask" else None
        return jf.batch_norm(z, stats=jf.RunningStats.init(1), residual=residual, **options)

    y, _, (dz,) = call(with_gradients(apply, np.ones_like(z)), z)
    expected, pull_back = jax.vjp(getattr(jax.nn, activation), z)
    np.testing.assert_allclose([y, dz], [expected, pull_back(np.ones_like(z))[0]], 1e-5, 1e-30)


@pytest.mark.parametrize(
    ("x", "padding", "y", "dx"),
    [
        ([5, 3, 1, 2, 5], 0, [5, 3, 2, 5], [1, 1, 0, 1, 1]),
        ([2, 2, 2], 0, [2, 2], [1, 1, 0]),
        ([1, np.nan, np.nan, 9], 0, [np.nan] * 3, [0, 2, 1, 0]),
        ([-np.inf, -3], 1, [-np.inf, -3, -3], [1, 2]),
        ([-4], 2, [-np.inf, -4, -4, -np.inf], [2]),
    ],
)
def test_max_pool_winners(call, x, padding, y, dx):
    def pool(x, **options):
        options |= {"window": 2, "strides": 1, "padding": padding}
        pooled, pull_back = jax.vjp(functools.partial(jf.max_pool, **options), x)
        dy = jnp.ones_like(pooled)
        return pooled, pull_back(dy)[0], jf.max_pool_grad(x, dy, **options)

    results = call(pool, np.float32(x).reshape(1, -1, 1))
    for actual, expected in zip(results, (y, dx, dx), strict=True):
        np.testing.assert_array_equal(actual.ravel(), expected)


def test_jacrev_batches_only_the_cotangent(call):
    def jacobian(x, **options):
        return jax.jacrev(lambda x: jf.conv(x, jnp.full((1, 1, 1, 1), 2.0), **options))(x)

    np.testing.assert_array_equal(call(jacobian, X).reshape(4, 4), 2 * np.eye(4))


def test_thousands_of_tiny_instances():
    x, kernel = normal(0, (3000, 2, 4, 4)), normal(1, (1, 1, 4, 8))
    y = jf.conv_instance_norm(x, kernel, precision="highest", implementation="native")
    assert_close(y, in_float64(jf.reference.conv_instance_norm, x, kernel), 1e-5)


@pytest.mark.large
def test_over_two_to_the_31_elements():
    x = jax.jit(
        lambda: jnp.zeros((1, 1025, 512, 512, 8), jnp.bfloat16).at[0, -1, -1, -1, -1].set(7)
    )()
    y = jf.conv3d(x, jnp.eye(8).reshape(1, 1, 1, 8, 8), implementation="native")
    del x
    host = np.asarray(y).view(np.uint16).ravel()
    assert np.asarray(y)[0, -1, -1, -1, -1] == 7
    assert np.count_nonzero(host) == 1
