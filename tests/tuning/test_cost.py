"""What a contest compiles and runs, and where its times come from."""

import collections
import tracemalloc

import jax
import jax.numpy as jnp
import pytest

import jax_fused as jf
from jax_fused._tuning import device_time, mode
from jax_fused._tuning.contest import hold_contest
from jax_fused._tuning.target import Target
from tests.accuracy import platform
from tests.tuning.conftest import REAL_DEVICE_STOPWATCH, forget
from tests.tuning.programs import ALL_NATIVE, KERNEL, X, kernels, loss, new_step

pytestmark = [
    pytest.mark.backend("cpu", "cuda"),
    pytest.mark.filterwarnings("error::RuntimeWarning"),
]


@pytest.fixture
def compilations():
    """The interval of each."""
    found = []

    def listener(name, start, end, **_):
        if name.endswith("backend_compile_duration"):
            found.append((start, end))

    jax.monitoring.register_event_time_span_listener(listener)
    yield found
    jax.monitoring.unregister_event_time_span_listener(listener)


@pytest.fixture
def real_profiler(monkeypatch):
    monkeypatch.setattr(device_time, "stopwatch", REAL_DEVICE_STOPWATCH)


def test_a_layer_takes_few_compilations_one_at_a_time(compilations, backend):
    new_step().lower(KERNEL, X)
    assert len(compilations) == (5 if backend == "cuda" else 4)  # For two layers.
    starts, ends = zip(*sorted(compilations), strict=True)
    assert all(end <= start for end, start in zip(ends, starts[1:], strict=False))


def test_no_tensor_is_made_on_the_host():
    x, kernel = (jax.ShapeDtypeStruct(s, jnp.float32) for s in ((8, 256, 256, 8), (1, 1, 8, 8)))
    tracemalloc.start()
    jax.jit(jf.conv).lower(x, kernel)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert jf.explain(jf.conv)(x, kernel).fused[0].measured and peak < 4 * x.size / 4


@pytest.mark.parametrize(("native", "is_timed"), [(0.05, False), (0.15, True)])
def test_xlas_convolution_is_timed_only_where_it_could_win(monkeypatch, native, is_timed):
    readings = collections.Counter()

    def stopwatch(name, *arguments):
        readings[name] += 1
        _, operations = REAL_DEVICE_STOPWATCH(name, *arguments)
        # The plain route has two convolutions, which take 0.1 s together.
        return {"native": native}.get(name, 0.3), dict.fromkeys(operations, 0.05)

    monkeypatch.setattr(device_time, "stopwatch", stopwatch)
    layer = mode.layers_of(lambda: new_step().lower(KERNEL, X))[0]
    found = hold_contest(layer, Target.find(platform()), "choose").measurement
    assert ("xla_convolution" in readings) == ("xla_convolution" in found.seconds) == is_timed
    found = hold_contest(layer, Target.find(platform()), "time all").measurement
    assert "xla_convolution" in found.seconds and found.operations.keys() == found.seconds.keys()


def test_times_come_from_the_profilers_operations(real_profiler, monkeypatch, clock):
    profiles = []
    monkeypatch.setattr(device_time, "busy_seconds", lambda found: profiles.append(found) or 1.0)
    assert kernels() == set() and not clock.readings  # No route beats another.
    assert any("jax_fused_conv_forward" in each.name for found in profiles for each in found)


def test_under_the_users_profiler_the_hosts_clock_serves_for_one_process(
    real_profiler, clock, tmp_path
):
    with jax.profiler.trace(tmp_path), pytest.warns(RuntimeWarning, match="cannot use JAX's prof"):
        assert kernels() == ALL_NATIVE
    assert list(tmp_path.rglob("*.xplane.pb"))
    forget()
    assert not jf.explain(loss)(KERNEL, X).fused[0].measured


def test_a_gpus_profile_is_read_from_its_streams():
    def plane(name, lines):
        names = ["kernel", "MemcpyD2H", "Memset"]
        text = "".join(
            f'event_metadata {{ key: {key} value {{ id: {key} name: "{each}" }} }}'
            for key, each in enumerate(names, 1)
        )
        for line, events in lines.items():
            text += f'lines {{ name: "{line}" '
            for kind, start, length in events:
                text += (
                    f"events {{ metadata_id: {names.index(kind) + 1} offset_ps: {start * 10**6} "
                    f'duration_ps: {length * 10**6} stats {{ metadata_id: 1 str_value: "op" }} }}'
                )
            text += "}"
        stat = 'stat_metadata { key: 1 value { id: 1 name: "hlo_op" } }'
        return f'planes {{ name: "{name}" {text} {stat} }}'

    streams = {
        "Stream #13(Compute)": [("MemcpyD2H", 0, 2), ("kernel", 40, 30), ("Memset", 100, 5)],
        "Stream #14(Compute)": [("kernel", 60, 20)],
        "XLA Modules": [("kernel", 0, 105)],
    }
    text = plane("/device:GPU:0", streams) + plane("/host:CPU", {"python": [("kernel", 0, 500)]})
    found = list(device_time.read_profile(jax.profiler.ProfileData.from_text_proto(text), "cuda"))
    assert device_time.busy_seconds(found) == pytest.approx(45e-6)
    assert [operation.name for operation in found] == ["op"] * 3
