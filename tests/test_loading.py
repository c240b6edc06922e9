"""Kernels that cannot run: the import survives, the default warns once, and "native" raises."""

import dataclasses
import os
import subprocess
import sys
import types
import warnings

import jax
import pytest

import jax_fused as jf
from jax_fused import _native
from tests.accuracy import assert_close, normal

pytestmark = pytest.mark.backend("cpu")
X, KERNEL = normal(0, (2, 5, 4)), normal(1, (3, 4, 4))


def run_python(script, **environment):
    command = [sys.executable, "-c", script]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


@pytest.fixture
def replace_backend(monkeypatch):
    def replace(platform, **changes):
        backend = dataclasses.replace(_native.backend_for(platform), **changes)
        monkeypatch.setitem(_native._backends, platform, backend)
        jax.clear_caches()

    yield replace
    jax.clear_caches()


def gradient(**options):
    return jax.jit(jax.grad(lambda x: jf.conv_bn_relu(x, KERNEL, **options)[0].var()))


def test_a_missing_module_falls_back_with_one_warning(replace_backend):
    replace_backend("cpu", module=None, load_failure="it was left out; reinstall")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_close(gradient()(X), gradient(implementation="xla")(X), 1e-5)
        jf.max_pool(X, 2)
    assert [str(warning.message) for warning in caught] == [
        "jax_fused is falling back to XLA: it was left out; reinstall"
    ]
    with pytest.raises(ValueError, match="'native': it was left out; reinstall"):
        gradient(implementation="native")(X)


def test_an_unusable_gpu_falls_back_with_its_reason(replace_backend):
    module = types.SimpleNamespace(unusable_reason=lambda: "the GPU is too old")
    replace_backend("cuda", module=module, load_failure=None)
    with pytest.warns(RuntimeWarning, match="the GPU is too old"):
        lowered = gradient().trace(X).lower(lowering_platforms=("cuda",))
    assert "custom_call" not in lowered.as_text()
    with pytest.raises(ValueError, match="the GPU is too old"):
        gradient(implementation="native").trace(X).lower(lowering_platforms=("cuda",))


def test_a_module_that_fails_to_load_does_not_break_the_import():
    script = """
import jax_fused, numpy as np
from jax_fused.__main__ import main
print(jax_fused.conv(np.ones((1, 1, 1)), np.full((1, 1, 1), 3.0)).item())
main(["info"])
raise SystemExit(main(["check", "--only", "conv1d"]))
"""
    result = run_python(script, JAX_FUSED_CPU_ISA="mmx", JAX_PLATFORMS="cpu")
    assert result.returncode == 1 and result.stdout.startswith("3.0\n")
    assert "JAX_FUSED_CPU_ISA" in result.stderr
    assert result.stdout.count("JAX_FUSED_CPU_ISA") == 2


def test_kernels_of_another_version_are_refused():
    script = """
import jax_fused_kernels, numpy as np
jax_fused_kernels.__version__ = "0.0.1"
import jax_fused
jax_fused.conv(np.ones((1, 1, 1)), np.ones((1, 1, 1)), implementation="native")
"""
    error = run_python(script, JAX_PLATFORMS="cpu").stderr
    assert f"jax_fused {jf.__version__} in " in error
    assert "cannot use the kernels of version 0.0.1" in error and "pip install ." in error


def test_importing_starts_no_back_end_and_needs_no_optional_package():
    script = """
import sys, jax, jax_fused, jax_fused.__main__
assert not {"flax", "torch", "equinox"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)
assert len(jax.devices("cpu")) == 3
"""
    result = run_python(script)
    assert result.returncode == 0, result.stderr


def test_the_reference_binds_no_primitive_of_this_package():
    step = jax.grad(lambda x: jf.reference.max_pool(jf.reference.conv_bn(x, KERNEL)[0], 2).sum())
    assert "jax_fused_" not in str(jax.make_jaxpr(step)(X))
    assert "jax_fused_" in str(jax.make_jaxpr(lambda x: jf.conv(x, KERNEL))(X))


@pytest.mark.parametrize("module", ["linen", "nnx"])
def test_a_flax_that_is_broken_is_not_called_absent(module, tmp_path):
    script = f"import jax_fused.{module}"
    absent = run_python(f"import sys; sys.modules['flax'] = None; {script}").stderr
    assert absent.endswith("install the `flax` extra\n")
    (tmp_path / "flax.py").write_text("import jax; jax.a_name_that_has_gone")
    last_line = run_python(script, PYTHONPATH=str(tmp_path)).stderr.splitlines()[-1]
    assert f"cannot itself be imported with jax {jax.__version__}" in last_line
    assert "a_name_that_has_gone" in last_line and "extra" not in last_line
