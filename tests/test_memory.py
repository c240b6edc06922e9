"""A long run must not leak."""

import pathlib
import resource

import jax
import jax.numpy as jnp
import pytest

import jax_fused as jf
from tests.accuracy import normal

STATM = pathlib.Path("/proc/self/statm")


def resident_bytes():
    return int(STATM.read_text().split()[1]) * resource.getpagesize()


@pytest.mark.backend("cpu")
@pytest.mark.skipif(not STATM.exists(), reason="needs /proc")
def test_ten_thousand_training_steps_keep_memory_flat():
    x, native = jnp.asarray(normal(0, (4, 16, 16, 16))), {"implementation": "native"}

    def loss(kernel):
        y, _ = jf.conv_bn_relu(x, kernel, residual=x, **native)
        y = jf.group_norm(jf.max_pool(y, 2, **native), num_groups=2, **native)
        return jnp.sin(jf.conv(y, kernel, **native)).mean()

    step = jax.jit(lambda kernel: kernel - 1e-3 * jax.grad(loss)(kernel))

    def train(kernel, steps):
        for _ in range(steps):
            kernel = step(kernel).block_until_ready()
        return kernel

    kernel = train(normal(1, (3, 3, 16, 16), scale=0.1), 500)
    before = resident_bytes()
    assert jnp.isfinite(train(kernel, 10_000)).all()
    assert resident_bytes() - before < 4 << 20
