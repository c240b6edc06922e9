"""A fault that ruins the device costs one run at most, and the user is told the truth."""

import contextlib

import jax
import pytest

import jax_fused as jf
from jax_fused._primitives import lowering
from jax_fused._tuning import contest, crashes, policy, trial
from jax_fused._tuning.cache import Cache
from jax_fused._tuning.programs import Programs
from jax_fused._tuning.target import Target
from tests.tuning.conftest import forget
from tests.tuning.programs import KERNEL, OUR_NORMS, X, kernels, new_step

pytestmark = [pytest.mark.backend("cpu"), pytest.mark.filterwarnings("error::RuntimeWarning")]


class Device:
    """Once a kernel of a `faulty` family has run, nothing runs until `restart`."""

    def __init__(self, monkeypatch):
        self.faulty, self.message, self.is_dead, self.deaths = set(), "it broke", False, 0
        real_call, real_make = lowering.custom_call, Programs.make

        def custom_call(stage, *arguments):
            results = real_call(stage, *arguments)
            if stage.family in self.faulty:
                return jax.pure_callback(self._die, results, results)
            return results

        def make(programs, probe):
            if self.is_dead:
                raise RuntimeError(self.message)
            return real_make(programs, probe)

        monkeypatch.setattr(lowering, "custom_call", custom_call)
        monkeypatch.setattr(Programs, "make", make)

    def _die(self, results):
        self.is_dead, self.deaths = True, self.deaths + 1
        raise RuntimeError(self.message)

    def restart(self):
        self.is_dead = False
        forget()


@pytest.fixture
def device(monkeypatch):
    return Device(monkeypatch)


@pytest.fixture
def children(device, replace_backend, monkeypatch):
    """Trials that pass on their small cases, and crash in a real layer."""
    started = []

    def run(target, families, layer=None):
        started.append((tuple(families), bool(layer)))
        return "a child crashed" if layer and device.faulty & {*families} else ""

    replace_backend(python_command=("python",))
    monkeypatch.setattr(trial, "run", run)
    return started


def three_layers(kernel, x):
    for size in (6, 5, 4):
        x = jf.conv_bn(x[:, :size], kernel)[0]
    return x.var()


@pytest.mark.parametrize("family", ["convolution", "norm"])
def test_the_right_family_is_blamed_and_measuring_stops(device, family):
    device.faulty = {family}
    for step in (new_step(), jax.jit(jax.grad(three_layers))):
        with pytest.raises(crashes.KernelCrash, match=f"the {family} kernels crashed") as caught:
            step(KERNEL, X)
    assert "no longer use that device" in str(caught.value) and "again" in str(caught.value)

    device.restart()
    with pytest.warns(RuntimeWarning, match=f"the {family} kernels crashed"):
        assert kernels() == (OUR_NORMS if family == "convolution" else set())
        jax.jit(jax.grad(three_layers))(KERNEL, X)
    assert device.deaths == 1


def test_cudas_own_words_need_no_second_try(device, monkeypatch):
    device.faulty, device.message = {"convolution"}, "CUDA_ERROR_ILLEGAL_ADDRESS"
    monkeypatch.setattr(Device, "is_dead", property(lambda _: False, lambda *_: None), False)
    with pytest.raises(crashes.KernelCrash, match="convolution kernels crashed"):
        kernels()


def test_two_faulty_families_cost_one_run(device, children):
    device.faulty = {"convolution", "pool"}

    def model(kernel):
        return jf.max_pool(jf.conv(X, kernel), 2).var()

    with pytest.raises(crashes.KernelCrash):
        jax.jit(jax.grad(model))(KERNEL)
    device.restart()
    with pytest.warns(RuntimeWarning, match="found a fault"):
        jax.jit(jax.grad(model))(KERNEL)
    assert device.deaths == 1 and crashes.known(Target.find("cpu")).keys() == device.faulty


def test_layers_that_passed_earlier_give_up_a_family_that_crashed(device):
    tuning = jf.tune(new_step(), KERNEL, X)
    device.faulty = {"convolution"}
    with pytest.raises(crashes.KernelCrash):
        new_step().lower(KERNEL, X[:2])
    device.restart()
    with pytest.warns(RuntimeWarning, match="crashed"):
        assert kernels() == OUR_NORMS
    policy.put_in_force(tuning)
    assert kernels() == OUR_NORMS and device.deaths == 1


@pytest.mark.parametrize("faulty", [set(), {"convolution"}], ids=["killed", "crashed"])
def test_a_layer_in_which_a_process_died_is_first_tried_apart(
    device, children, monkeypatch, faulty
):
    def die(*arguments):
        raise SystemExit

    with monkeypatch.context() as dying, pytest.raises(SystemExit):
        dying.setattr(contest, "hold_contest", die)
        dying.setattr(Cache, "delete", lambda *arguments: None)  # A dead process tidies nothing.
        kernels()
    device.restart()
    device.faulty = faulty
    children.clear()
    with pytest.warns(RuntimeWarning) if faulty else contextlib.nullcontext():
        assert ("conv_forward" in kernels()) != bool(faulty)
    assert children[:2] == [(("norm",), True), (("convolution", "norm"), True)]
    assert device.deaths == 0 and len(children) == 2 + bool(faulty)


def test_a_crash_that_cannot_be_noted_gets_another_remedy(device, cache_folder):
    cache_folder.write_text("A file, in which no folder can be made.")
    device.faulty = {"convolution"}
    with pytest.raises(crashes.KernelCrash, match="set JAX_FUSED_TUNE=off"):
        kernels()
