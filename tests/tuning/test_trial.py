"""The child process that meets a memory fault in the user's place."""

import sys

import pytest

from jax_fused._tuning import crashes, mode, trial
from jax_fused._tuning.target import Target
from tests.accuracy import platform
from tests.tuning.conftest import forget
from tests.tuning.programs import ALL_NATIVE, KERNEL, X, kernels, new_step, plant

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
on_emulator = pytest.mark.backend("emulator")


def broken_families(target):
    crashes._try_families(target)
    return crashes.known(target)


@pytest.fixture
def children_with(replace_backend, tmp_path):
    """Plants a fault in the children, and returns a function that lists those started."""
    log = tmp_path / "children"

    def plant_in_children(fault):
        command = sys.executable, "-m", "tests.tuning.faulty_python", fault, str(log)
        replace_backend(python_command=command)
        return lambda: log.read_text().splitlines()

    return plant_in_children


@pytest.mark.backend("emulator", "cuda")
def test_the_real_kernels_pass_their_trial(replace_backend, backend, cache_folder):
    python = (sys.executable, "-m", "tests.emulator")[: 3 if backend == "emulator" else 1]
    replace_backend(python_command=python)
    assert broken_families(Target.find(platform())) == {}
    assert list(cache_folder.rglob("*.json")), "the child did not get the device"


@on_emulator
def test_a_crash_drops_that_family_and_is_remembered(children_with, monkeypatch):
    started = children_with("convolution")
    plant(monkeypatch, "conv_forward", lambda array: pytest.exit("the parent used the kernel"))
    for _ in ("tried", "from the cache"):
        with pytest.warns(RuntimeWarning, match="convolution kernels ended with status -11"):
            assert kernels() == {"moments", "pointwise", "pointwise_backward"}
        forget()
    # After a crash, what is left of each of the two layers is tried in a child as well.
    families = ["norm pool convolution", "norm", "pool", "convolution", "norm", "norm"]
    assert started() == [f"{each} false" for each in families]


@on_emulator
@pytest.mark.sampled(0)
def test_a_crash_in_the_norms_leaves_plain_jax(children_with):
    children_with("norm")
    with pytest.warns(RuntimeWarning, match="kernels ended with status -11"):
        assert kernels() == set()


@on_emulator
@pytest.mark.parametrize("fault", ["no device", "out of memory"])
@pytest.mark.sampled(0)
def test_a_child_that_cannot_get_the_device_is_done_without(children_with, fault):
    started = children_with(fault)
    assert kernels() == ALL_NATIVE and len(started()) == 1
    forget()
    assert broken_families(Target.find("cpu")) == {} and len(started()) == 2


@pytest.mark.backend("cpu")
def test_a_child_that_hangs_is_a_fault(replace_backend, monkeypatch):
    script = f"echo '{trial.HAS_DEVICE}'; exec sleep 600"
    replace_backend(python_command=("sh", "-c", script))
    monkeypatch.setattr(trial, "_TIMEOUT_SECONDS", 1)
    assert "hung" in broken_families(Target.find("cpu"))["pool"]


@on_emulator
def test_a_child_launches_a_given_layer(children_with):
    layer = mode.layers_of(lambda: new_step().lower(KERNEL, X))[0]
    children_with("convolution")
    assert trial.run(Target.find("cpu"), ["norm"], layer) == ""
    fault = trial.run(Target.find("cpu"), ["convolution", "norm"], layer)
    assert f"in the layer {layer.name} ended with status -11" in fault


@pytest.mark.backend("cpu")
def test_the_childs_allocator_is_one_that_this_jax_has(monkeypatch):
    from jaxlib import xla_client

    monkeypatch.setenv("XLA_PYTHON_CLIENT_ALLOCATOR", trial.separating_allocator())
    assert xla_client.generate_pjrt_gpu_plugin_options()["allocator"] in ("address", "cuda_async")
