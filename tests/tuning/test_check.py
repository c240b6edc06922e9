"""The check on the device passes every sound kernel, and no faulty one."""

import contextlib
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fused as jf
from jax_fused import _native
from jax_fused._bench import cases, programs
from jax_fused._check.checks import every_check
from jax_fused._dtypes import NATIVE_DTYPES
from jax_fused._primitives import lowering
from jax_fused._tuning import mode
from jax_fused._tuning.contest import hold_contest
from jax_fused._tuning.programs import Programs
from jax_fused._tuning.target import Target
from tests import sampling
from tests.accuracy import platform
from tests.tuning.programs import KERNEL, X, plant

not_emulated = pytest.mark.backend("cpu", "cuda")


def examine(layer, aim="check native"):
    return hold_contest(layer, Target.find(platform()), aim).measurement


@pytest.fixture
def optimised():
    """Unoptimised, XLA's reference for a large layer takes minutes."""
    option = "jax_disable_most_optimizations"
    was_disabled = jax.config.read(option)
    jax.config.update(option, False)
    yield
    jax.config.update(option, was_disabled)


@functools.cache
def layers_of_network(name, dtype, batch):
    workload = cases.NETWORKS[name].resized(batch).replace(dtype=jnp.dtype(dtype).name)
    return mode.layers_of(lambda: programs.lower(workload, "fuse"))


@pytest.mark.parametrize("check", list(every_check()), ids=lambda check: check.label)
@pytest.mark.sampled(8)
def test_every_case_of_the_command_passes(check):
    assert check.faults(functools.partial(examine, aim="check")) == []


@not_emulated
@pytest.mark.parametrize("dtype", NATIVE_DTYPES)
@pytest.mark.parametrize("network", ["resnet50", "unet3d", "efficientnet_b0"])
@pytest.mark.sampled(0)
def test_every_layer_of_a_network_passes(network, dtype, optimised):
    faults = [examine(layer, "check").faults for layer in layers_of_network(network, dtype, 2)]
    assert len(faults) > 15 and not any(faults)


@dataclasses.dataclass
class Site:
    """The arrays of one call, in NumPy, as seen from one direction. A fault changes them."""

    arrays: dict
    direction: str
    rng: np.random.Generator

    @property
    def streamed(self):
        return self.arrays["x" if self.direction == "y" else "dy"]

    @property
    def other_factor(self):
        return self.arrays["x" if self.direction == "dkernel" else "kernel"]

    def somewhere(self, array, count):
        """An aligned run of elements."""
        start = count * self.rng.integers(array.size // count)
        return array.reshape(-1)[start : start + count]

    def lose(self, forward, backward):
        self.arrays[forward if self.direction == "y" else backward][...] = 0

    def make_stale(self, array):
        count = 16 // array.itemsize
        self.somewhere(array, count)[...] = self.somewhere(array, count).copy()


def lost_tap(site):
    if site.direction != "dkernel":
        site.arrays["kernel"][-1, 0] = 0


def unwritten(site, result, is_poisoning):
    """Without poison, its memory still holds the right values of an earlier call."""
    if is_poisoning:
        site.somewhere(result, 64)[...] = np.nan


def varying(site, result, dtype):
    """By less than any tolerance."""
    site.somewhere(result, 64)[...] *= result.dtype.type(1 + jnp.finfo(dtype).eps)


OF_OPERANDS = {
    "the first term": lambda site: site.lose("x0_offset", "dy"),
    "the variance's term": lambda site: site.lose("x0_scale", "dy0_scale"),
    "the mean's term": lambda site: site.lose("x0_mean", "dy0_offset"),
    "a sample": lambda site: site.streamed[site.rng.integers(len(site.streamed))].fill(0),
    "an edge of one sample": lambda site: site.streamed[-1, :, -1].fill(0),
    "one pixel": lambda site: site.somewhere(site.streamed, site.streamed.shape[-1]).fill(0),
    "a tap": lost_tap,
    "a channel block": lambda site: site.streamed[..., -8:].fill(0),
    "stale bytes in the first factor": lambda site: site.make_stale(site.streamed),
    "stale bytes in the second": lambda site: site.make_stale(site.other_factor),
}
OF_RESULTS = {
    "a tap": lambda site, result, _: site.direction == "dkernel" and result[-1, 0].fill(0),
    "an unwritten tile": lambda site, result, world: unwritten(site, result, world.is_poisoning()),
    "a result that varies": lambda site, result, world: varying(site, result, world.dtype),
    "one wrong element": lambda site, result, _: site.somewhere(result, 1).fill(result.max() * 2),
}
DIRECTIONS = ("y", "dx", "dkernel")


@dataclasses.dataclass
class World:
    """Kernels whose fault can be changed without compiling anything again."""

    dtype: object
    fault: str = ""
    direction: str = ""
    calls: int = 0
    place: int = 0

    def is_poisoning(self):
        module = _native.backend_for(platform()).module
        module.set_poison(was := module.set_poison(True))
        return was

    def spoilt(self, table, direction, arrays):
        def on_host(arrays):
            arrays = {name: np.array(array) for name, array in arrays.items()}
            if direction == self.direction and self.fault in table:
                # Only this fault moves. Any other would be caught by its digest if it did.
                self.calls += self.fault == "a result that varies"
                site = Site(arrays, direction, np.random.default_rng([self.place, self.calls]))
                extra = (arrays[direction], self) if table is OF_RESULTS else ()
                table[self.fault](site, *extra)
            return arrays

        spoilt = jax.pure_callback(on_host, arrays, arrays)
        return {name: spoilt[name] for name in arrays}

    def custom_call(self, real, stage, target, axis, operands, results, *rest):
        values = {}
        for direction in (each for each in DIRECTIONS if each in results):
            given = self.spoilt(OF_OPERANDS, direction, operands)
            found = real(stage, target, axis, given, results, *rest)
            found |= self.spoilt(OF_RESULTS, direction, {direction: found[direction]})
            values = found | values | {direction: found[direction]}
        return values


def remembering(monkeypatch):
    """Contests share their programs and their probes, which are the same in each."""
    compiled, made = {}, {}
    real_compile, real_make = Programs._compile, Programs.make

    def compile_once(self, function, *rest):
        if function.__name__ not in compiled:
            compiled[function.__name__] = real_compile(self, function, *rest)
        return compiled[function.__name__]

    def make_once(self, probe):
        if probe not in made:
            made[probe] = real_make(self, probe)
        return made[probe]

    monkeypatch.setattr(Programs, "_compile", compile_once)
    monkeypatch.setattr(Programs, "make", make_once)


@contextlib.contextmanager
def unpoisoned():
    """As in a user's process. The suite's own poison must not do the check's work."""
    module = _native.backend_for(platform()).module
    module.set_poison(False)
    yield
    assert not module.set_poison(True)


@pytest.mark.backend("cpu")
@pytest.mark.parametrize("dtype", NATIVE_DTYPES)
@pytest.mark.parametrize(("channels", "size", "batch"), [(256, 14, 128), (512, 7, 32)])
def test_planted_faults_are_rejected(monkeypatch, optimised, dtype, channels, size, batch):
    if not sampling.is_exhaustive:
        channels, size, batch = 256, 14, 16
    wanted = f"3×3→{channels}+moments, {jnp.dtype(dtype).name} {batch}×{size}×"
    (layer,) = (each for each in layers_of_network("resnet50", dtype, batch) if wanted in each.name)
    world = World(dtype)
    faulty = functools.partial(world.custom_call, lowering.custom_call)
    monkeypatch.setattr(lowering, "custom_call", faulty)
    remembering(monkeypatch)
    native = {route for route in layer.routes(Target.find("cpu").backend) if "native" in route}

    missed, places = [], sampling.draws("JAX_FUSED_PLACES", 8)
    with unpoisoned():
        assert examine(layer).faults == {}
        for world.direction in DIRECTIONS:
            for world.fault in OF_OPERANDS | OF_RESULTS:
                tries = places if "stale" in world.fault else 1
                for world.place in range(tries):
                    faults = examine(layer).faults
                    assert not any("raised" in fault for fault in faults.values()), faults
                    missed += [(repr(world), route) for route in native - {*faults}]
    assert missed == []


def layer_of(function, *arguments):
    (layer,) = mode.layers_of(lambda: jax.jit(function).lower(*arguments))
    return layer


@pytest.mark.parametrize("stage", ["conv_forward", "conv_kernel_grad"])
def test_the_highest_precision_is_held_to_its_promise(monkeypatch, stage):
    def loss(kernel, precision):
        return jnp.sin(jf.conv(X, kernel, precision=precision)).sum()

    layers = [
        layer_of(jax.grad(functools.partial(loss, precision=p)), KERNEL) for p in (None, "highest")
    ]
    assert [examine(layer).faults for layer in layers] == [{}, {}]
    # No integer is changed by this, and nothing else by more than 3e-5.
    plant(monkeypatch, stage, lambda array: jax.lax.reduce_precision(array, 8, 13))
    assert ["native" in examine(layer).faults for layer in layers] == [False, True]


@pytest.mark.parametrize("dtype", NATIVE_DTYPES)
@pytest.mark.parametrize("stage", ["moments", "pointwise", "pointwise_backward", "max_pool_grad"])
def test_a_lost_pixel_is_seen_in_the_other_kernels(monkeypatch, stage, dtype):
    def loss(x):
        return jf.max_pool(jf.batch_norm(x, activation="relu")[0], 2).astype("f").var()

    def faulty(called, target, axis, operands, *rest, real=lowering.custom_call):
        first = next(iter(operands))
        lost = {first: operands[first].at[-1, -1, -1].set(0)} if called.name == stage else {}
        return real(called, target, axis, operands | lost, *rest)

    layers = mode.layers_of(lambda: jax.jit(jax.grad(loss)).lower(jnp.ones((4, 16, 16, 16), dtype)))
    monkeypatch.setattr(lowering, "custom_call", faulty)
    faults = [fault for layer in layers for fault in examine(layer).faults.values()]
    assert faults and all("is off by" in fault for fault in faults)
