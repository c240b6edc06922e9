"""Starting a trial: a child process that launches kernels, to see whether it survives them.

The child is `jax_fused._check.trial`.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Sequence

import jax

from jax_fused._routes import Family
from jax_fused._tuning.contestant import Contestant
from jax_fused._tuning.target import Target

# The child prints this once it has the device, and exits with this status if it cannot go on.
HAS_DEVICE = "jax_fused: the trial has the device"
OUT_OF_MEMORY = 75
_TIMEOUT_SECONDS = 300


class NoDevice(Exception):
    """The child could not use the device, as when the parent holds it exclusively."""


def run(target: Target, families: Sequence[Family], layer: Contestant | None = None) -> str:
    """Launches those families on small cases, or on `layer`. Returns what went wrong, if any."""
    device = str(target.device.local_hardware_id)
    command = [*target.backend.python_command, "-m", "jax_fused._check.trial"]
    environment = os.environ | {
        # By default JAX takes most of a GPU's memory at once, and the parent already has.
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "XLA_PYTHON_CLIENT_ALLOCATOR": separating_allocator(),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "PYTHONSAFEPATH": "1",
    }
    try:
        child = subprocess.run(
            [*command, target.platform, device, *families],
            env=environment,
            input=pickle.dumps(layer),
            capture_output=True,
            timeout=_TIMEOUT_SECONDS,
        )
        output, status = child.stdout, child.returncode
        last_line = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        ending = f"ended with status {status}" + (f" ({last_line[:300]})" if last_line else "")
    except subprocess.TimeoutExpired as expired:
        output, status, ending = expired.stdout or b"", 1, f"hung for {_TIMEOUT_SECONDS} s"
    except OSError as error:
        raise NoDevice from error
    if HAS_DEVICE.encode() not in output or status == OUT_OF_MEMORY:
        raise NoDevice
    subject = f"{' and '.join(families)} kernels" + (f" in the layer {layer.name}" if layer else "")
    return f"a trial of the {subject} {ending}" if status else ""


def separating_allocator() -> str:
    """JAX's name for an allocator in which CUDA knows each buffer's bounds.

    An overrun is then likelier to fault, and compute-sanitizer can see it. "platform" is no such
    allocator: it cuts buffers from a pool of XLA's own.
    """
    return "address" if jax.__version_info__ >= (0, 11) else "cuda_async"
