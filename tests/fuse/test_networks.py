"""Whole networks from Flax and Equinox."""

import collections

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fused as jf
from tests.accuracy import assert_close, in_float64, normal
from tests.compiled import compiled_text, has_xla_convolution, native_calls
from tests.fuse import models
from tests.fuse.checks import (
    LIMIT,
    assert_agree,
    check,
    fuse,
    not_emulated,
    patterns,
    report,
    with_gradients,
)


def prepared(model, x, train=True):
    variables = models.variables_of(model, x, train)
    return models.loss_of(model, train), (variables["params"], variables["batch_stats"], x)


def test_a_training_step_of_a_small_resnet():
    loss, arguments = prepared(models.ResNet((2, 1), 8), normal(0, (2, 16, 16, 3)))
    step = jax.jit(jax.value_and_grad(fuse(loss), has_aux=True)).lower(*arguments).compile()
    assert native_calls(step.as_text()).count("conv_forward") == 12
    assert not has_xla_convolution(step.as_text())
    assert_agree(step(*arguments), jax.jit(jax.value_and_grad(loss, has_aux=True))(*arguments))


@not_emulated
@pytest.mark.parametrize("train", [True, False])
@pytest.mark.sampled(1)
def test_resnet_50(train):
    """At an eighth of the usual width, since only the structure matters."""
    loss, (params, stats, x) = prepared(models.ResNet(width=8), normal(0, (4, 48, 48, 3)), train)
    found = report(loss, params, stats, x)
    assert collections.Counter(entry.pattern for entry in found.fused) == {
        "conv+batch_norm+relu": 33,
        "conv+batch_norm+add+relu": 16,
        "conv+batch_norm": 4,
        "max_pool": 1,
    }
    assert not found.skipped
    assert all(entry.source.startswith(models.__file__) for entry in found.fused)
    # Among millions of elements, rounding flips some ReLU unless each channel is far from the kink.
    for path, vector in jax.tree.leaves_with_path(params):
        if path[-2].key.startswith("BatchNorm"):
            vector *= 0.2
            vector += (path[-1].key == "bias") * np.resize(np.float32([1, 1, 1, -1]), vector.shape)
    steps = [jax.jit(jax.value_and_grad(f, has_aux=True)) for f in (fuse(loss), loss)]
    assert_agree(*(step(params, stats, x) for step in steps))


@not_emulated
@pytest.mark.parametrize("norm_dtype", [jnp.bfloat16, jnp.float32])
def test_mixed_precision(norm_dtype):
    model = models.ResNet((1,), 8, jnp.bfloat16, norm_dtype)
    loss, arguments = prepared(model, normal(0, (4, 16, 16, 3)))
    found = patterns(loss, *arguments)
    assert sum(pattern.startswith("conv+batch_norm") for pattern in found) == 5
    assert sum(pattern.endswith("relu") for pattern in found) == 4
    exact = in_float64(models.loss_of(models.ResNet((1,), 8, jnp.float64)), *arguments)
    assert_close(fuse(loss)(*arguments), exact, 2e-2)


def unchained_resnet_50(params, x):
    """`models.ResNet`, with each unit fused on its own."""

    def weights(scope, index):
        norm = scope[f"BatchNorm_{index}"]
        return jf.ConvBNParams(scope[f"Conv_{index}"]["kernel"], norm["scale"], norm["bias"])

    x = jf.conv_bn_relu(x, *weights(params, 0), strides=2, padding=3)[0]
    x = jf.max_pool(x, 3, strides=2, padding="SAME")
    for index in range(16):
        block, strides = params[f"Bottleneck_{index}"], 2 if index in (3, 7, 13) else 1
        y = jf.conv_bn_relu(x, *weights(block, 0))[0]
        y = jf.conv_bn_relu(y, *weights(block, 1), strides=strides)[0]
        projection = (
            {"z_params": weights(block, 3), "z_strides": strides} if "Conv_3" in block else {}
        )
        x = jf.resnet_unit(y, weights(block, 2), z=x, **projection)[0]
    return x.mean((1, 2)) @ params["Dense_0"]["kernel"] + params["Dense_0"]["bias"]


@pytest.mark.backend("cpu")
@pytest.mark.sampled(0)
def test_chaining_shrinks_what_resnet_50_keeps_for_its_backward_pass():
    model, x = models.ResNet(), jax.ShapeDtypeStruct((128, 224, 224, 3), jnp.float32)
    variables = jax.eval_shape(lambda x: model.init(jax.random.key(0), x, True), x)

    def flax_resnet_50(params, x):
        return model.apply({"params": params}, x, True, mutable=["batch_stats"])[0]

    def kept_bytes(network):
        def linearised(params, x):
            return jax.vjp(lambda params: network(params, x), params)[1]

        kept = set(jax.make_jaxpr(linearised)(variables["params"], x).jaxpr.outvars)
        return sum(variable.aval.size * variable.aval.dtype.itemsize for variable in kept)

    unchained = kept_bytes(unchained_resnet_50)
    for network in (flax_resnet_50, unchained_resnet_50):
        assert kept_bytes(jf.fuse(network)) <= 0.86 * unchained


@not_emulated
def test_an_equinox_unet():
    model, x = models.UNet3D(jax.random.key(0)), normal(0, (2, 1, 4, 6, 4))
    weights, rest = eqx.partition(model, eqx.is_array)
    pair = ["conv+group_norm+relu", "conv+instance_norm+leaky_relu"]
    expected = [*pair, "max_pool", *pair, "conv_transpose+bias", *pair, "conv+bias"]
    assert patterns(model, x[0]) == patterns(jax.vmap(model), x) == expected

    def step(wrap):
        return jax.jit(with_gradients(lambda weights, x: wrap(eqx.combine(weights, rest))(x)))

    plain = step(jax.vmap)(weights, x)
    for wrap in (lambda m: fuse(jax.vmap(m)), lambda m: jax.vmap(fuse(m))):
        compiled = step(wrap).lower(weights, x).compile()
        assert not has_xla_convolution(compiled.as_text())
        assert_agree(compiled(weights, x), plain)


@not_emulated
def test_equinox_batch_norm():
    conv = eqx.nn.Conv2d(3, 8, 3, key=jax.random.key(0))
    norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(8, "batch", mode="batch")

    def layer(x, state):
        y, state = norm(conv(x), state)
        return jax.nn.relu(y), state

    def batched(layer):
        return jax.vmap(layer, (0, None), (0, None), axis_name="batch")

    x = normal(0, (4, 3, 6, 5))
    assert patterns(batched(layer), x, state) == ["conv+batch_norm+relu"]
    expected = jax.jit(batched(layer))(x, state)
    for fused in (fuse(batched(layer)), batched(fuse(layer))):
        assert "pointwise" in native_calls(compiled_text(fused, x, state))
        assert_close(fused(x, state), expected, LIMIT)


@not_emulated
def test_other_flax_layers():
    layers = [nn.Conv(8, (3,), padding="CIRCULAR"), nn.GroupNorm(2), nn.silu]
    layers += [nn.Conv(8, (3,), feature_group_count=8), nn.InstanceNorm(), nn.relu6]
    layers += [nn.ConvTranspose(4, (3,), (2,)), nn.GroupNorm(1, use_fast_variance=False)]
    model, x = nn.Sequential(layers), normal(0, (2, 9, 3))
    fused = [
        "circular_pad+conv+group_norm+silu",
        "conv+instance_norm+relu6",
        "conv_transpose+group_norm",
    ]
    check(model.apply, models.variables_of(model, x), x, fused=fused)
