"""The route that a layer gets as its program is compiled."""

import math
import re
import threading
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fused as jf
from jax_fused import _native
from jax_fused._tuning import contest, progress
from tests.accuracy import platform
from tests.compiled import compiled_text, native_calls
from tests.tuning.conftest import forget
from tests.tuning.programs import (
    ALL_NATIVE,
    KERNEL,
    OUR_NORMS,
    X,
    kernels,
    loss,
    new_step,
    one_wrong_element,
    plant,
    raising,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.mark.parametrize(
    ("native", "xla_convolution", "route", "stages"),
    [
        (0.94, 2.0, "native", ALL_NATIVE),
        (0.96, 2.0, "xla", set()),
        (0.9, 0.8, "xla_convolution", OUR_NORMS),
        (1.1, 0.94, "xla_convolution", {"moments", "pointwise"}),
        (1.1, 0.96, "xla", set()),
    ],
)
def test_the_fastest_route_wins_if_it_beats_lax_by_five_percent(
    clock, native, xla_convolution, route, stages
):
    clock.seconds |= {"native": native, "xla_convolution": xla_convolution, "xla": 1.0}
    assert kernels() == stages
    (entry,) = jf.explain(loss)(KERNEL, X).fused
    assert (entry.route, entry.measured) == (route, True)


def test_explain_measures_nothing_and_says_so(clock):
    (entry,) = jf.explain(loss)(KERNEL, X).fused
    assert (entry.route, entry.measured) == ("xla", False) and "not measured yet" in entry.reason
    assert not clock.readings


def test_explain_finds_a_layer_that_differentiation_took_apart():
    def model(kernel):
        return jf.conv(X, kernel, jnp.ones(8), activation="silu").sum()

    jax.jit(jax.grad(model)).lower(KERNEL)
    (entry,) = jf.explain(model)(KERNEL).fused
    assert (entry.route, entry.measured) == ("native", True)


@pytest.mark.parametrize("in_axes", [(0, None), (None, 0)], ids=["kernels", "examples"])
def test_a_stack_of_kernels_is_a_layer_of_its_own(in_axes, monkeypatch):
    layers, real = [], contest._Contest.run
    monkeypatch.setattr(contest._Contest, "run", lambda c: layers.append(c._layer) or real(c))
    step = jax.grad(lambda kernel, x: jnp.sin(jf.conv(x, kernel)).sum(), (0, 1))
    arrays = [
        a if axis is None else np.stack([a] * 3)
        for a, axis in zip((KERNEL, X), in_axes, strict=True)
    ]

    assert native_calls(compiled_text(jax.vmap(step, in_axes), *arrays))
    # The forward pass of per-example gradients is an ordinary one.
    assert [layer.kernels for layer in layers] == ([3] if in_axes[0] == 0 else [1, 3])
    assert "by 3 kernels" in layers[-1].name
    assert ['"kernels"' in layer.key.call for layer in layers] == [e.kernels > 1 for e in layers]


def test_a_layer_is_timed_once_with_its_gradients(monkeypatch):
    layers, real = [], contest._Contest.run
    monkeypatch.setattr(contest._Contest, "run", lambda c: layers.append(c._layer) or real(c))

    def three_layers(kernel, x):
        for _ in range(3):
            x = jf.conv(x, kernel, activation="relu")
        return x.sum()

    jax.jit(jax.grad(three_layers, (0, 1))).lower(KERNEL, X)
    assert [layer.key.gradients for layer in layers] == [("x", "kernel")]
    jax.jit(three_layers).lower(KERNEL, X)
    assert [layer.key.gradients for layer in layers[1:]] == [()]


def in_scan(function):
    return lambda kernel, x: jax.lax.map(lambda x: function(kernel, x), x[None]).sum()


def in_shard_map(function):
    mesh = jax.make_mesh((1,), ("data",), (jax.sharding.AxisType.Auto,))
    specs = {"mesh": mesh, "in_specs": (jax.P(), jax.P("data")), "out_specs": jax.P()}
    return jax.shard_map(lambda *arrays: jax.lax.psum(function(*arrays), "data"), **specs)


@pytest.mark.parametrize("transform", [in_scan, in_shard_map, jax.checkpoint])
def test_layers_are_measured_inside_transformations(transform):
    assert kernels(jax.jit(jax.grad(transform(jf.fuse(loss))))) == ALL_NATIVE


def test_eager_calls_are_measured(clock):
    assert jnp.allclose(jf.max_pool(X, 2), jf.reference.max_pool(X, 2))
    assert set(clock.readings) == {"native", "xla"}


@pytest.mark.backend("cpu", "emulator")
def test_a_sharded_layer_is_measured_at_one_devices_shape():
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
    x = jax.device_put(X, jax.NamedSharding(mesh, jax.P("data")))
    assert kernels(arguments=(KERNEL, x)) == ALL_NATIVE
    for same_share, is_measured in ((x, True), (X[:2], True), (X, False)):
        assert jf.explain(loss)(KERNEL, same_share).fused[0].measured == is_measured


def test_threads_that_compile_at_once_share_their_measurements(clock):
    new_step().lower(KERNEL, X[:2])
    alone, clock.readings = len(clock.readings), []
    threads = [threading.Thread(target=new_step().lower, args=(KERNEL, X)) for _ in range(3)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert len(clock.readings) == alone


def the_one_warning(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = action()
    (warning,) = [each for each in caught if each.category is RuntimeWarning]
    return result, str(warning.message)


@pytest.mark.parametrize(
    ("stage", "spoil", "stages", "symptom"),
    [
        ("conv_forward", one_wrong_element, OUR_NORMS, "native was dropped: .* is off by"),
        ("conv_kernel_grad", one_wrong_element, OUR_NORMS, "gradient of kernel is off by"),
        ("conv_forward", lambda array: array * math.nan, OUR_NORMS, "is off by nan"),
        ("conv_kernel_grad", raising("launch failed"), OUR_NORMS, "it raised"),
        ("conv_forward", lambda array: 1 / 0, OUR_NORMS, "it raised ZeroDivisionError"),
        ("pointwise_backward", one_wrong_element, {"conv_forward", "conv_kernel_grad"}, "off by"),
    ],
    ids=["value", "gradient", "nan", "running", "lowering", "norm"],
)
@pytest.mark.sampled(2)
def test_a_faulty_route_is_dropped_with_one_warning(monkeypatch, stage, spoil, stages, symptom):
    plant(monkeypatch, stage, spoil)
    for _ in ("measured", "from the cache"):
        found, warning = the_one_warning(lambda: [kernels(), kernels()][-1])
        assert found == stages
        assert re.search(symptom, warning) and "jax_fused report" in warning
        forget()


def test_a_fault_that_shows_only_on_a_later_call_is_caught(monkeypatch):
    calls = []

    def sometimes(array):
        calls.append(None)
        return array + (len(calls) > 1)

    plant(monkeypatch, "conv_kernel_grad", lambda array: jax.pure_callback(sometimes, array, array))
    assert the_one_warning(kernels)[0] == OUR_NORMS


def test_native_always_means_our_kernels(clock, monkeypatch):
    monkeypatch.setenv("JAX_FUSED_TUNE", "off")
    with jf.disabled():
        assert kernels(jax.jit(jax.grad(jf.fuse(loss, implementation="native")))) == ALL_NATIVE
    assert not clock.readings


def test_xla_convolution_can_be_asked_for(clock):
    assert kernels(jax.jit(jax.grad(jf.fuse(loss, implementation="xla_convolution")))) == OUR_NORMS
    assert not clock.readings


def operations(text):
    return sorted(
        line.split(" = ")[1].split()[0] for line in text.splitlines() if "= stablehlo" in line
    )


def test_with_tuning_off_a_gpu_runs_the_function_as_written(clock, monkeypatch):
    monkeypatch.setenv("JAX_FUSED_TUNE", "off")
    fused, plain = (jax.jit(f).lower(KERNEL, X).as_text() for f in (jf.fuse(loss), loss))
    assert operations(fused) == operations(plain)
    assert not native_calls(compiled_text(lambda x: jf.conv_bn(x, KERNEL), X))
    assert not clock.readings


def test_a_gpu_without_kernels_runs_the_function_as_written(replace_backend):
    replace_backend(load_failure="they were left out")
    fused, warning = the_one_warning(lambda: jax.jit(jf.fuse(loss)).lower(KERNEL, X).as_text())
    assert operations(fused) == operations(jax.jit(loss).lower(KERNEL, X).as_text())
    assert warning == "jax_fused is falling back to XLA: they were left out"


@pytest.mark.backend("cpu")
@pytest.mark.parametrize(("setting", "measures"), [("", 0), ("auto", 0), ("off", 0), ("ON", 1)])
@pytest.mark.sampled(2)
def test_the_cpu_measures_only_when_told(clock, monkeypatch, replace_backend, setting, measures):
    clock.seconds["xla"] = 0.01
    assert kernels() == set()  # Even a cache that knows better does not move the fixed rule.
    forget()
    replace_backend(is_measured_by_default=False)
    monkeypatch.setenv("JAX_FUSED_TUNE", setting)
    assert kernels() == (set() if measures else ALL_NATIVE)


def test_an_unknown_setting_is_refused(monkeypatch):
    monkeypatch.setenv("JAX_FUSED_TUNE", "1")
    with pytest.raises(ValueError, match=r"JAX_FUSED_TUNE must be 'auto', 'on' or 'off'.*'1'"):
        kernels()


def export(x):
    exporter = jax.export.export(new_step(), disabled_checks=jf.export_checks())
    return exporter(KERNEL, x).mlir_module()


@pytest.mark.parametrize(
    ("shape", "reason"), [("4, 6, 6, 8", "being exported"), ("b, 6, 6, 8", "a size is symbolic")]
)
def test_an_export_is_plain_jax_and_says_so_once(clock, shape, reason):
    kernels()  # What this machine measured says nothing of where an export will run.
    clock.readings.clear()
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), jnp.float32)
    module, warning = the_one_warning(lambda: export(x) + export(x))
    assert "@jax_fused_" not in module and "stablehlo.convolution" in module
    assert reason in warning and not clock.readings


@pytest.mark.backend("cpu", "emulator")
def test_an_absent_device_is_plain_jax_and_the_cpu_is_not_timed_for_it(clock, monkeypatch):
    monkeypatch.setitem(_native._backends, "cuda", _native.backend_for(platform()))
    traced = new_step().trace(KERNEL, X)
    lowered, warning = the_one_warning(lambda: traced.lower(lowering_platforms=("cuda",)))
    assert "@jax_fused_" not in lowered.as_text() and "not on this machine" in warning
    assert not clock.readings


@pytest.mark.parametrize("is_foreseen", [True, False])
def test_too_little_memory_is_plain_jax_and_is_not_remembered(monkeypatch, is_foreseen):
    with monkeypatch.context() as short:
        if is_foreseen:
            short.setattr(contest, "free_bytes", lambda device: 1000)
        else:
            for stage in ("conv_forward", "pointwise"):
                plant(short, stage, raising("RESOURCE_EXHAUSTED: Out of memory"))
        found, warning = the_one_warning(kernels)
    assert found == set() and "too little free memory" in warning
    forget()
    assert kernels() == ALL_NATIVE


def test_long_tuning_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_SILENT_SECONDS", math.inf)
    new_step().lower(KERNEL, X[:2])
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(progress, "_SILENT_SECONDS", progress._spent_seconds)
    new_step().lower(KERNEL, X)
    assert "timing conv 3×3→8+moments, float32 4×6×6×8, training" in capsys.readouterr().err


@pytest.mark.backend("cpu", "emulator")
def test_another_plan_is_a_route_of_its_own(clock, backend):
    x, kernel = np.ones((2, 16, 16, 32), "f"), np.ones((3, 3, 32, 32), "f")
    plan = "direct" if backend == "cpu" else "narrow"
    clock.seconds[f"native:{plan}"] = 0.05
    assert f'plan = "{plan}"' in jax.jit(jf.conv).lower(x, kernel).as_text()
    (entry,) = jf.explain(jf.conv)(x, kernel).fused
    assert (entry.route, entry.algorithm, entry.measured) == ("native", plan, True)


@pytest.mark.backend("cpu")
@pytest.mark.parametrize("folder", ["kept", "unwritable"])
def test_jaxs_cache_does_not_freeze_the_routes_of_a_run_that_could_not_measure(
    monkeypatch, cache_folder, folder
):
    """That cache goes by the lowered text, which a sharded step's routes are not in."""
    if folder == "unwritable":
        cache_folder.write_text("A file.")
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
    x = jax.device_put(X, jax.NamedSharding(mesh, jax.P("data")))

    def key_of_a_new_process():
        forget()
        lowered = new_step().lower(KERNEL, x)
        text = lowered.as_text()
        return text, bool(native_calls(lowered.compile().as_text()))

    with monkeypatch.context() as short, pytest.warns(RuntimeWarning, match="too little"):
        short.setattr(contest, "free_bytes", lambda device: 1000)
        makeshift, is_native = key_of_a_new_process()
        jax.clear_caches()
        later_in_that_process = new_step().lower(KERNEL, x).as_text()
    second, third = key_of_a_new_process(), key_of_a_new_process()
    assert not is_native and second[1] and second[0] not in (makeshift, later_in_that_process)
    assert (second == third) == (folder == "kept")


@pytest.mark.parametrize(
    ("option", "value"),
    [("enable_x64", True), ("numpy_dtype_promotion", "strict"), ("debug_nans", True)],
)
def test_the_users_global_settings_do_not_stop_a_measurement(option, value, request):
    before = getattr(jax.config, f"jax_{option}")
    request.addfinalizer(lambda: jax.config.update(f"jax_{option}", before))
    jax.config.update(f"jax_{option}", value)
    step = jax.jit(jax.grad(lambda x: jf.max_pool(jf.layer_norm(jf.conv(x, KERNEL)), 2).sum()))
    assert "conv_forward" in step.lower(X).as_text()
