"""One suite for every back end: `--backend` says which one `implementation="native"` means."""

import os

import hypothesis
import jax
import pytest

from jax_fused import _native

BACKENDS = ("cpu", "emulator", "cuda")
OPT_IN = ("large", "release")  # Markers of tests that run only with the option of that name.


def pytest_addoption(parser):
    parser.addoption("--backend", choices=BACKENDS, default="cpu", help="the kernels to test")
    parser.addoption("--large", action="store_true", help="also run tests that need about 9 GB")
    parser.addoption("--release", action="store_true", help="require every CUDA architecture")


def pytest_configure(config):
    backend = config.getoption("backend")
    platform = "cuda" if backend == "cuda" else "cpu"
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax.config.update("jax_platforms", "cuda,cpu" if backend == "cuda" else "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    # The suite's time goes into compiling small programs, not into running them.
    jax.config.update("jax_disable_most_optimizations", backend != "cuda")
    flags = ["--xla_cpu_parallel_codegen_split_count=1", os.environ.get("XLA_FLAGS", "")]
    if jax.__version_info__ < (0, 11):
        flags.insert(0, "--xla_cpu_use_fusion_emitters=false")
    os.environ["XLA_FLAGS"] = " ".join(flags)
    if backend == "emulator":
        from tests import emulator

        emulator.activate()
    if module := _native.backend_for(platform).module:
        module.set_poison(True)

    hypothesis.settings.register_profile(
        "seeded",
        max_examples=int(os.environ.get("JAX_FUSED_EXAMPLES", 15)),
        derandomize=True,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.explicit, hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    hypothesis.settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    def applies(item):
        marker = item.get_closest_marker("backend")
        if any(item.get_closest_marker(name) and not config.getoption(name) for name in OPT_IN):
            return False
        return marker is None or config.getoption("backend") in marker.args

    config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
    items[:] = filter(applies, items)


@pytest.fixture
def backend(request):
    return request.config.getoption("backend")


@pytest.fixture
def exact_products():
    """Keeps Winograd and TF32 from hiding a small change, or flipping an activation's mask."""
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_programs():
    yield
    jax.clear_caches()
