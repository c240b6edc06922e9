"""Layers bear the user's names, in reports and in profiles."""

import functools
import re

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fused as jf
from tests.compiled import compiled_text
from tests.fuse import models
from tests.fuse.checks import KERNEL, SCALE, SQUARE, X, batch_norm, conv, fuse, report, unit

pytestmark = pytest.mark.backend("cpu")


def paths(found):
    return [entry.path for entry in found.fused]


def test_linen():
    model = models.ResNet((1,), 4)
    found = report(model.apply, models.variables_of(model, X, False), X, False)
    convolutions = [f"ResNet/Bottleneck_0/Conv_{index}" for index in range(4)]
    assert paths(found) == ["ResNet/Conv_0", "ResNet", *convolutions]
    assert [entry.shape for entry in found.fused[:3]] == [(4, 3, 3, 4), (4, 2, 2, 4), (4, 2, 2, 4)]


@pytest.mark.parametrize("train", [True, False])
def test_a_model_of_library_layers_alone_gets_the_line_that_asked(train):
    model = nn.Sequential([nn.BatchNorm(not train), nn.relu, nn.Conv(8, (3, 3))])
    found = jf.explain(model.apply)(models.variables_of(model, X), X, mutable=True)
    assert paths(found) == ["Sequential/layers_0", "Sequential/layers_2"]
    assert all(entry.source.startswith(f"{__file__}:") for entry in found.fused)


def test_equinox():
    model, x = models.UNet3D(jax.random.key(0)), np.ones((2, 1, 4, 6, 4), np.float32)
    names = ["down/0", "down/3", "bottom/0", "bottom/3", "upsample", "up/0", "up/3", "head"]
    for root, found in (
        ("UNet3D", report(jax.vmap(model), x)),
        ("net", report(lambda net, x: jax.vmap(net)(x), model, x)),
        ("model", report(eqx.filter_jit(lambda model, x: jax.vmap(model)(x)), model, x)),
        ("model", report(lambda x: jax.vmap(model)(x), x)),
    ):
        expected = [f"{root}/{name}" for name in names]
        assert paths(found) == [*expected[:2], f"after {expected[1]}", *expected[2:]]
        assert found.fused[-1].shape == (2, 3, 4, 6, 4)


def test_plain_functions():
    def model(params, x):
        x = jax.nn.relu(conv(x, params["stem"]["w"]))
        x, _ = jax.lax.scan(lambda x, kernel: (unit(x, kernel), None), x, params["trunk"])
        x = jax.checkpoint(batch_norm)(jnp.sin(x), params["last"]["scale"])
        with jax.named_scope("head"):
            return conv(x, params["others"][0]) + conv(x, jnp.ones((1, 1, 8, 8)))

    params = {"stem": {"w": KERNEL}, "trunk": np.stack([SQUARE] * 2), "others": [SQUARE + 1]}
    params["last"] = {"scale": SCALE}
    expected = ["params/stem", "params/trunk", "params/last", "head/others/0", "head"]
    assert paths(report(model, params, X)) == expected
    assert paths(report(functools.partial(model, params), X)) == expected


def test_a_layer_with_no_other_name_takes_its_functions():
    def stem(x):
        return conv(x, jnp.ones((3, 3, 3, 8)))

    unsortable = {1: None, "one": None}
    (path,) = paths(report(lambda x: unsortable and stem(x), X))
    assert path.endswith("stem/conv")


def test_the_compiled_calls_bear_linen_layers_names_both_ways():
    model = nn.Sequential([nn.Conv(8, (3, 3)), nn.GroupNorm(2), nn.relu, nn.Conv(8, (1, 1))])
    loss = fuse(lambda variables: jnp.sin(batch_norm(model.apply(variables, X))).sum())
    text = compiled_text(jax.grad(loss), models.variables_of(model, X))
    names = re.findall(r'custom_call_target="jax_fused.*op_name="(.*?)"', text)
    layers = [(re.search(r"/Sequential/layers_(\d)/", n)[1], "transpose(" in n) for n in names]
    assert set(layers) == {("0", False), ("3", False), ("0", True), ("3", True)}
