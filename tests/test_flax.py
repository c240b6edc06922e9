"""The Flax layers, against Flax's own convolution and norm holding the same variables."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, serialization

import jax_fused.linen
import jax_fused.nnx
from tests.accuracy import assert_close, normal
from tests.compiled import compiled_text, has_xla_convolution, native_calls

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


class PlainUnit(nnx.Module):
    def __init__(self, rngs, norm_class=nnx.BatchNorm, projects=False):
        self.conv, self.norm = nnx.Conv(4, 8, (3, 3), 2, rngs=rngs), norm_class(8, rngs=rngs)
        if projects:
            self.shortcut_conv = nnx.Conv(4, 8, (1, 1), 2, rngs=rngs)
            self.shortcut_norm = norm_class(8, rngs=rngs)

    def __call__(self, x, residual=None):
        y = self.norm(self.conv(x))
        if residual is not None:
            y += self.shortcut_norm(self.shortcut_conv(residual))
        return nnx.silu(y)


def loss(model, *inputs):
    return jnp.sin(model(*inputs)).sum()


def nnx_step(model, inputs, loss=loss):
    results = nnx.jit(nnx.value_and_grad(loss))(model, *inputs)
    return jax.tree.leaves((results, nnx.state(model)))


@pytest.mark.parametrize("name", ["ConvBN", "ConvInstanceNorm", "ResNetUnit"])
def test_nnx_layers(name):
    projects = name == "ResNetUnit"
    options = {"activation": "silu", **NATIVE} | ({"shortcut_features": 4} if projects else {})
    fused = getattr(jax_fused.nnx, name)(4, 8, (3, 3), 2, rngs=nnx.Rngs(0), **options)
    plain = PlainUnit(
        nnx.Rngs(0), nnx.InstanceNorm if "Instance" in name else nnx.BatchNorm, projects
    )
    assert_close(nnx.to_pure_dict(nnx.state(fused)), nnx.to_pure_dict(nnx.state(plain)), 0)
    inputs = [normal(0, (2, 7, 6, 4))] * (1 + projects)
    for model in (fused, plain):
        nnx.update(model, disturbed(nnx.state(model)))
    for mode in ("train", "eval"):
        for model in (fused, plain):
            getattr(model, mode)()
        assert_close(nnx_step(fused, inputs), nnx_step(plain, inputs), 1e-4, floor=1)


def test_nnx_names_an_unknown_argument():
    with pytest.raises(TypeError, match="ConvInstanceNorm takes no argument momentum"):
        jax_fused.nnx.ConvInstanceNorm(4, 8, 3, momentum=0.9, rngs=nnx.Rngs(0))


def test_nnx_metadata_reaches_its_variable():
    tags = {f"{name}_metadata": {"tag": name} for name in ("kernel", "bias", "scale", "norm_bias")}
    layer = jax_fused.nnx.ConvBN(4, 8, 3, rngs=nnx.Rngs(0), **tags)
    variables = layer.conv.kernel, layer.conv.bias, layer.norm.scale, layer.norm.bias
    assert [variable.tag for variable in variables] == ["kernel", "bias", "scale", "norm_bias"]


def test_nnx_fuse_keeps_updates_under_jit_and_grad():
    fused, plain = (PlainUnit(nnx.Rngs(0), projects=True) for _ in range(2))
    inputs, fused_loss = [normal(0, (2, 7, 6, 4))] * 2, jax_fused.nnx.fuse(loss, **NATIVE)
    assert_close(nnx_step(fused, inputs, fused_loss), nnx_step(plain, inputs), 1e-4, floor=1)
    assert np.any(fused.norm.mean[...])
    graph, state = nnx.split(fused)
    text = compiled_text(lambda s, *a: fused_loss(nnx.merge(graph, s), *a), state, *inputs)
    assert native_calls(text) and not has_xla_convolution(text)


@pytest.mark.parametrize("form", ["function", "module", "method"])
def test_nnx_fuse_eagerly(form):
    fused, plain, x = PlainUnit(nnx.Rngs(0)), PlainUnit(nnx.Rngs(0)), normal(0, (2, 7, 6, 4))
    if form == "function":
        call, args = (
            jax_fused.nnx.fuse(lambda x, *, models: models[0](x)),
            {"models": [fused, None]},
        )
    else:
        call, args = jax_fused.nnx.fuse(fused if form == "module" else fused.__call__), {}
    for mode in ("train", "train", "eval"):
        for model in (fused, plain):
            getattr(model, mode)()
        assert_close(call(x, **args), plain(x), 1e-4)
        assert_close(jax.tree.leaves(nnx.state(fused)), jax.tree.leaves(nnx.state(plain)), 1e-4)
