"""Which convolutions keep cuDNN, and that both routes give the right result."""

import jax
import jax.numpy as jnp
import pytest

from jax_fused import _primitives as stages
from jax_fused._native.cuda_routing import keeps_xla_convolution
from jax_fused._primitives.routing import describe_call
from tests.accuracy import assert_close, tolerance
from tests.compiled import compiled_text, has_xla_convolution, native_calls
from tests.fused_conv import FUSED, STAGES, check_fused, every_stage, fused_operands, fused_options
from tests.stages import geometry

OURS, CUDNN = False, True


def route(stage, layer, batch, *, fused=True, dtype=jnp.bfloat16):
    """Only shapes are made, so full-size layers cost nothing."""
    x, y = layer.input_shape(batch), layer.output_shape(batch)
    shapes, results = {
        stages.conv_forward: ({"x": x, "kernel": layer.kernel_shape}, ("y",)),
        stages.conv_input_grad: ({"dy": y, "kernel": layer.kernel_shape}, ("dx",)),
        stages.conv_kernel_grad: ({"x": x, "dy": y}, ("dkernel",)),
    }[stage]
    operands = {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in shapes.items()}
    if fused:
        rows = jax.ShapeDtypeStruct((1, x[-1]), jnp.float32)
        operands |= {"x": jax.ShapeDtypeStruct(x, dtype)}
        operands |= dict.fromkeys(["x_mean", "x_scale", "x_offset"], rows)
    return keeps_xla_convolution(describe_call(stage, operands, results, fused_options(layer)))


@every_stage
@pytest.mark.parametrize(
    "layer, batch, fused, bare",
    [
        (geometry((56, 56), 1, (64, 256)), 128, OURS, OURS),
        (geometry((14, 14), 1, (1024, 256)), 128, OURS, CUDNN),
        (geometry((56, 56), 3, (64, 64)), 128, OURS, CUDNN),
        (geometry((28, 28), 3, (128, 128)), 128, CUDNN, CUDNN),
        (geometry((56, 56), 5, (32, 32)), 128, CUDNN, CUDNN),
        (geometry((128,) * 3, 3, (32, 32)), 2, OURS, CUDNN),
        (geometry((32,) * 3, 3, (128, 128)), 2, CUDNN, CUDNN),
        (geometry((56, 56), 3, (144, 144), groups=144), 128, OURS, CUDNN),
        (geometry((56, 56), 7, (96, 96), groups=96), 128, CUDNN, CUDNN),
        (geometry((56, 56), 3, (128, 128), groups=32), 128, CUDNN, CUDNN),
        (geometry((56, 56), 1, (58, 58)), 128, CUDNN, CUDNN),
    ],
)
def test_routes(stage, layer, batch, fused, bare):
    assert route(stage, layer, batch) == fused
    assert route(stage, layer, batch, fused=False) == bare


def test_a_stem_is_ours_except_for_its_three_channel_input_gradient():
    stem = geometry((224, 224), 7, (3, 64), strides=2)
    assert [route(stage, stem, 128) for stage in STAGES] == [OURS, CUDNN, OURS]


def test_highest_precision_matters_only_in_float32():
    layer = geometry((56, 56), 1, (64, 256), exact=True)
    assert route(stages.conv_forward, layer, 128, dtype=jnp.float32) == CUDNN
    assert route(stages.conv_forward, layer, 128, dtype=jnp.bfloat16) == OURS


@pytest.mark.backend("emulator", "cuda")
@every_stage
@pytest.mark.parametrize("channels, expected", [(16, OURS), (10, CUDNN)])
def test_both_routes_give_the_right_result(stage, channels, expected):
    layer = geometry((6, 7), 3, (channels, channels))
    operands = fused_operands(stage, layer, dtype=jnp.float16)

    def by_default(operands):
        return stage(operands, FUSED[stage][1], fused_options(layer))

    text = compiled_text(by_default, operands)
    assert has_xla_convolution(text) == expected
    assert (stage.name in native_calls(text)) != expected
    assert ("normalise" in native_calls(text)) == expected
    checked = check_fused(stage, layer, dtype=jnp.float16)
    assert_close(jax.jit(by_default)(operands), checked, tolerance(jnp.float16))
