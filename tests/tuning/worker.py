"""One of two processes whose clocks disagree, and which tune one step: ADDRESS RANK FOLDER."""

import dataclasses
import os
import sys
import warnings

import jax

import jax_fused as jf
from jax_fused import _native
from jax_fused._tuning import device_time, race
from tests.accuracy import assert_close
from tests.compiled import native_calls
from tests.processes import join_cluster
from tests.tuning.conftest import Clock
from tests.tuning.programs import ALL_NATIVE, KERNEL, X, loss


def main(address, rank, folder):
    os.environ |= {"JAX_FUSED_TUNE": "on", "JAX_FUSED_CACHE_DIR": f"{folder}/cache-{rank}"}
    _native.install("cpu", dataclasses.replace(_native.backend_for("cpu"), python_command=()))
    ours = 1.0 if rank == "0" else 3.0
    seconds = {"native": ours, "fused": ours, "xla_convolution": 2.0, "xla": 1.9, "plain": 1.9}
    race.stopwatch = clock = Clock(seconds, [])
    device_time.stopwatch = clock.on_device
    mesh, x = join_cluster(address, rank, X)
    step = jax.jit(jax.grad(jf.fuse(loss)), out_shardings=jax.NamedSharding(mesh, jax.P()))

    def kernels():
        assert_close(step(KERNEL, x), jax.grad(loss)(KERNEL, X), 2e-3)
        return set(native_calls(step.lower(KERNEL, x).compile().as_text()))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        assert kernels() == set() and not clock.readings
    assert ["choose differently" in str(warning.message) for warning in caught] == [True]

    jf.tune(step, KERNEL, x).save(f"{folder}/table-{rank}.json")
    assert kernels() == ALL_NATIVE
    assert ("native" in clock.readings) == (rank == "0")


if __name__ == "__main__":
    main(*sys.argv[1:])
