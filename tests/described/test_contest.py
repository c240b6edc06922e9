"""XLA compiles a contest's programs for a GPU, as they are meant."""

import re

import jax
import jax.numpy as jnp
import pytest

import jax_fused as jf
from benchmarks import hlo
from jax_fused._tuning import mode
from jax_fused._tuning.programs import Programs
from jax_fused._tuning.target import Target

pytestmark = pytest.mark.described


@pytest.mark.parametrize("rank", [2, 3])
def test_a_contests_programs_compile(gpu, rank):
    x, kernel = jnp.ones((2, *[8] * rank, 32), "bfloat16"), jnp.ones((*[3] * rank, 32, 32), "f")
    step = jax.jit(jax.grad(lambda x, kernel: jf.conv_bn(x, kernel)[0].astype("f").var(), (0, 1)))
    layer = mode.layers_of(lambda: step.lower(x, kernel))[0]
    programs = Programs(layer, Target("cuda", gpu.device_kind, gpu))
    programs.compile_plain()
    programs.compile_shared(["xla_convolution", "native"])
    programs.compile_maker()

    plain, shared = programs._plain.as_text(), programs._shared["native"][0].as_text()
    in_cudnn = [each.name[1:] for each in hlo.instructions(plain) if each.convolves]
    assert len(in_cudnn) == 3 and {*in_cudnn} <= programs.convolutions("xla")
    # Were either merged into its caller, its work would be timed with every route.
    assert shared.count(" conditional(") == 2
    assert len(re.findall(r'custom_call_target="__cudnn\$conv| convolution\(', shared)) == 3
    (taken,), _ = programs._plain.input_formats
    made = programs._maker.output_formats
    layouts = [{n: f.layout for n, f in each.items()} for each in (taken, made[0] | made[1])]
    assert layouts[0] == layouts[1]
