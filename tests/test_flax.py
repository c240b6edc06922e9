"""The linen layers, against Flax's own convolution and norm holding the same variables."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization

import jax_fused.linen
from tests.accuracy import assert_close, normal

pytestmark = pytest.mark.backend("cpu")
NATIVE = {"implementation": "native"}
KEY = jax.random.key(0)


class Plain(nn.Module):
    conv: dict
    norm: dict
    norm_class: type = nn.BatchNorm
    shortcut_strides: int | None = None

    @nn.compact
    def __call__(self, x, residual=None):
        y = self.norm_class(name="norm", **self.norm)(nn.Conv(name="conv", **self.conv)(x))
        if self.shortcut_strides:
            residual = nn.Conv(8, (1, 1), self.shortcut_strides, name="shortcut_conv")(residual)
            residual = nn.BatchNorm(name="shortcut_norm", **self.norm)(residual)
        return nn.silu(y if residual is None else y + residual)


def disturbed(variables):
    return jax.tree.map(lambda leaf: leaf + abs(normal(0, leaf.shape, leaf.dtype, 0.2)), variables)


def assert_same_linen(fused, plain, *inputs, limit=1e-4):
    initial = jax.jit(plain.init)(KEY, *inputs)
    assert_close(jax.jit(fused.init)(KEY, *inputs), initial, 0)
    checkpoint = serialization.to_bytes(disturbed(initial))
    variables = serialization.from_bytes(initial, checkpoint)

    def step(model):
        def loss(params):
            y, new = model.apply(variables | {"params": params}, *inputs, mutable=["batch_stats"])
            return jnp.sin(y.astype(jnp.float32)).sum(), (y, new)

        return jax.jit(jax.grad(loss, has_aux=True))(variables["params"])

    actual, expected = step(fused), step(plain)
    assert jax.tree.map(jnp.result_type, actual) == jax.tree.map(jnp.result_type, expected)
    assert_close(actual, expected, limit, floor=5)


@pytest.mark.parametrize(
    ("shape", "conv", "frozen"),
    [
        ((2, 7, 6, 4), {"kernel_size": (3, 3)}, False),
        ((2, 7, 6, 4), {"kernel_size": (3, 2), "strides": 2, "use_bias": False}, True),
        ((2, 3, 9, 4), {"kernel_size": 3, "padding": "CAUSAL", "kernel_dilation": 2}, True),
        (
            (7, 6, 4),
            {"kernel_size": (2, 3), "padding": "CIRCULAR", "feature_group_count": 2},
            False,
        ),
        ((2, 5, 4), {"kernel_size": 3, "padding": 1, "input_dilation": 2}, False),
        (
            (2, 7, 4),
            {"kernel_size": 2, "padding": "REFLECT", "mask": np.tri(8).reshape(2, 4, 8)},
            False,
        ),
    ],
)
def test_linen_conv_bn(shape, conv, frozen):
    conv, norm = {"features": 8, **conv}, {"use_running_average": frozen, "momentum": 0.7}
    fused = jax_fused.linen.ConvBN(**conv, **norm, activation="silu", **NATIVE)
    assert_same_linen(fused, Plain(conv, norm), normal(0, shape))


def test_linen_mixed_precision():
    conv = {"features": 8, "kernel_size": (3, 3), "dtype": jnp.bfloat16, "use_bias": False}
    norm = {"use_running_average": False}
    fused = jax_fused.linen.ConvBN(**conv, **norm, activation=nn.silu, **NATIVE)
    plain = Plain(conv, norm | {"dtype": jnp.bfloat16})
    assert_same_linen(fused, plain, normal(0, (2, 7, 6, 4)), limit=2e-2)


def test_linen_conv_instance_norm():
    conv = {"features": 8, "kernel_size": (3, 3, 3)}
    fused = jax_fused.linen.ConvInstanceNorm(
        **conv, use_norm_bias=False, activation="silu", **NATIVE
    )
    plain = Plain(conv, {"use_bias": False}, nn.InstanceNorm)
    assert_same_linen(fused, plain, normal(0, (2, 4, 3, 3, 4)), normal(1, (2, 4, 3, 3, 8)))


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(("residual", "strides"), [((2, 4, 3, 8), None), ((2, 7, 6, 5), 2)])
def test_linen_resnet_unit(residual, strides, frozen):
    conv, norm = {"features": 8, "kernel_size": (3, 3)}, {"use_running_average": frozen}
    fused = jax_fused.linen.ResNetUnit(**conv, **norm, activation="silu", **NATIVE)
    plain = Plain(conv, norm, shortcut_strides=strides)
    assert_same_linen(fused, plain, normal(0, (2, 4, 3, 4)), normal(1, residual))


def test_a_projection_takes_the_convolutions_strides_where_they_fit():
    """A stride of 3 would give the right shape too, from other pixels."""
    conv, norm = {"features": 8, "kernel_size": (3, 3), "strides": 4}, {"use_running_average": True}
    fused = jax_fused.linen.ResNetUnit(**conv, **norm, activation="silu", **NATIVE)
    assert_same_linen(fused, Plain(conv, norm, shortcut_strides=4), *[normal(0, (1, 9, 5, 4))] * 2)


@pytest.mark.parametrize(
    ("options", "residual", "error", "message"),
    [
        ({}, np.ones((3, 2, 5, 8)), ValueError, r"batch axes of x, \(2, 3\).*\(3, 2, 5, 8\)"),
        ({}, np.ones(8), ValueError, r"residual needs .* 1 spatial axes"),
        ({}, True, TypeError, "residual must be an array, but got bool"),
        ({"feature_group_count": 8}, None, ValueError, "must divide the 4 channels of x"),
        ({"padding": "WRAP"}, None, ValueError, "padding must be one of .*'CIRCULAR'"),
    ],
)
def test_bad_input(options, residual, error, message):
    model = jax_fused.linen.ResNetUnit(8, np.array([3]), use_running_average=False, **options)
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: model.init(KEY, np.ones((2, 3, 5, 4)), residual))


def test_linen_needs_mutable_statistics_to_train():
    model, x = jax_fused.linen.ConvBN(8, 3), normal(0, (2, 5, 4))
    variables = model.init(KEY, x, use_running_average=False)
    with pytest.raises(Exception, match="batch_stats"):
        model.apply(variables, x, use_running_average=False)
