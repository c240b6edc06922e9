"""A small training step, what it was compiled to, and faults to plant in its kernels."""

import jax
import jax.numpy as jnp
from jax import lax

import jax_fused as jf
from jax_fused._primitives import lowering
from tests.accuracy import assert_close, normal, tolerance
from tests.compiled import has_xla_convolution, native_calls

X, KERNEL = normal(0, (4, 6, 6, 8)), normal(1, (3, 3, 8, 8), scale=0.1)
ALL_NATIVE = {"conv_forward", "conv_kernel_grad", "pointwise", "pointwise_backward"}
OUR_NORMS = {"moments", "pointwise", "pointwise_backward"}


def loss(kernel, x):
    y = lax.conv_general_dilated(
        x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    y = (y - y.mean((0, 1, 2))) * lax.rsqrt(y.var((0, 1, 2)) + 1e-5)
    return jnp.sin(jax.nn.silu(y)).sum()


def new_step():
    return jax.jit(jax.grad(jf.fuse(loss)))


def kernels(step=None, arguments=(KERNEL, X)):
    """The stages that a step runs on our kernels, once its gradient is seen to be right."""
    compiled = (step or new_step()).lower(*arguments).compile()
    assert_close(compiled(*arguments), jax.jit(jax.grad(loss))(KERNEL, X), tolerance(jnp.float32))
    stages = set(native_calls(compiled.as_text()))
    assert has_xla_convolution(compiled.as_text()) != ("conv_forward" in stages)
    return stages


def plant(monkeypatch, stage_name, spoil):
    """Passes each result of one stage's kernel through `spoil`."""
    real = lowering.custom_call

    def spoilt(stage, *arguments):
        results = real(stage, *arguments)
        return jax.tree.map(spoil, results) if stage.name == stage_name else results

    monkeypatch.setattr(lowering, "custom_call", spoilt)


def one_wrong_element(array):
    return array.at[(-1,) * array.ndim].add(0.1 * abs(array).max())


def raising(message):
    """An error while the program runs."""

    def fail(array):
        raise RuntimeError(message)

    return lambda array: jax.pure_callback(fail, array, array)
