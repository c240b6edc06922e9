"""A process that knows nothing yet, and measures as it would on a GPU, by a clock that we set."""

import dataclasses

import jax
import pytest

from jax_fused import _native, _notices
from jax_fused._tuning import cache, crashes, device_time, policy, progress, race
from tests.accuracy import platform

REAL_DEVICE_STOPWATCH = device_time.stopwatch


def forget():
    """What a new process would not know."""
    cache._in_memory.clear()
    crashes._lost.clear()
    policy._tables.clear()
    _notices._given.clear()
    jax.clear_caches()


@pytest.fixture
def replace_backend(monkeypatch):
    def replace(**changes):
        backend = dataclasses.replace(_native.backend_for(platform()), **changes)
        monkeypatch.setitem(_native._backends, platform(), backend)

    return replace


@pytest.fixture(autouse=True)
def cache_folder(monkeypatch, tmp_path, replace_backend):
    monkeypatch.setenv("JAX_FUSED_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(progress, "_spent_seconds", 0.0)
    replace_backend(is_measured_by_default=True, python_command=())
    forget()
    yield tmp_path / "cache"
    forget()


@dataclasses.dataclass
class Clock:
    """Does the work once, and says that each call took `seconds[name]`, or else long."""

    seconds: dict
    readings: list

    def __call__(self, name, calls, work):
        work()
        self.readings.append(name)
        return self.seconds.get(name, 2 * max(self.seconds.values()))

    def on_device(self, name, calls, work, platform):
        return self(name, calls, work), {}


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    seconds = {"native": 0.1, "xla_convolution": 0.15, "xla": 0.19, "fused": 1.0, "plain": 1.5}
    clock = Clock(seconds, [])
    monkeypatch.setattr(race, "stopwatch", clock)
    monkeypatch.setattr(device_time, "stopwatch", clock.on_device)
    return clock
