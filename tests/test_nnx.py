"""The NNX layers and `nnx.fuse`, against Flax's own convolution and norm."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_fused.nnx
from tests.accuracy import assert_close, normal
from tests.compiled import compiled_text, has_xla_convolution, native_calls
from tests.test_flax import NATIVE, disturbed

pytestmark = pytest.mark.backend("cpu")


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
