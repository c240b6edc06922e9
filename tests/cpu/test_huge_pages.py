"""The huge-page hint helps a step's temporaries, and leaves the process its memory mappings."""

import subprocess
import sys
from pathlib import Path

import pytest

_SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")
pytestmark = [
    pytest.mark.backend("cpu"),
    pytest.mark.skipif(not _SETTING.exists(), reason="the system has no transparent huge pages"),
]

# A process of its own, since what the allocator does depends on all that it has freed before.
_PRELUDE = """
import resource, jax, numpy as np, jax_fused as jf

def conv(x, kernel):
    return jf.conv(x, kernel, implementation="native")

def mappings():
    return len(open("/proc/self/maps").readlines())
"""
_KEEP = """
x, kernel = np.ones((1, {side}, {side}, 1), "f"), np.ones((1, 1, 1, 16), "f")
layer = jax.jit(conv)
kept = [layer(x, kernel).block_until_ready()]
before = mappings()
kept += [layer(x, kernel).block_until_ready() for _ in range({count})]
print(mappings() - before)
"""
_STEPS = """
x, kernel = np.ones((1, 1024, 1024, 1), "f"), np.ones((1, 1, 1, 32), "f")
step = jax.jit(lambda x, kernel: conv(x, kernel)[0, 0, 0])
faults = []
for _ in range(8):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    step(x, kernel).block_until_ready()
    faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
print(min(faults))
"""


def number_printed_by(script):
    return int(subprocess.check_output([sys.executable, "-c", _PRELUDE + script]))


@pytest.mark.parametrize(("side", "count"), [(48, 2000), (280, 150)], ids=["147 kB", "5 MB"])
def test_results_that_are_kept_add_few_mappings(side, count):
    assert number_printed_by(_KEEP.format(side=side, count=count)) < 40


def test_a_repeated_step_faults_its_temporaries_in_as_huge_pages():
    if "[never]" in _SETTING.read_text():
        pytest.skip("transparent huge pages are turned off")
    small_pages = 1024 * 1024 * 32 * 4 // 4096
    assert number_printed_by(_STEPS) < small_pages / 2
