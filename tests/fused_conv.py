"""The convolution stages with every prologue and statistic in use."""

import jax.numpy as jnp
import pytest

from jax_fused import _primitives as stages
from jax_fused._activation import Activation
from jax_fused._primitives.stage import Options
from tests.stages import check_stage, random_operands, run_stage

# Each stage's operand slots, with the gathered tensor first, and its results.
FUSED = {
    stages.conv_forward: ("x kernel x_*", ["y_mean"]),
    stages.conv_input_grad: ("dy kernel y y_* add x x_*", ["sum"]),
    stages.conv_kernel_grad: ("x dy x_* y y_*", ["dkernel"]),
}
STAGES = list(FUSED)
every_stage = pytest.mark.parametrize("stage", STAGES, ids=str)


def fused_options(layer, segments=1):
    return Options(geometry=layer, segments=segments, input_activation=Activation.RELU)


def fused_operands(stage, layer, batch=2, dtype=jnp.bfloat16, segments=1):
    shapes = layer.input_shape(batch), layer.output_shape(batch)
    return random_operands(stage, FUSED[stage][0], shapes, fused_options(layer, segments), dtype)


def run_fused(stage, layer, operands, segments=1):
    return run_stage(stage, operands, FUSED[stage][1], fused_options(layer, segments))


def check_fused(stage, layer, *, batch=2, dtype=jnp.bfloat16, segments=1):
    operands = fused_operands(stage, layer, batch, dtype, segments)
    return check_stage(stage, operands, FUSED[stage][1], fused_options(layer, segments))
