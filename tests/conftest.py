"""One suite for every back end: `--backend` says which one `implementation="native"` means."""

import dataclasses
import os
import pathlib
import tempfile

import hypothesis
import jax
import pytest

from jax_fused import _native
from tests import clients, sampling

BACKENDS = ("cpu", "emulator", "cuda")
# Markers of tests that run only with the option of that name.
OPT_IN = ("large", "release", "described")


@dataclasses.dataclass(frozen=True)
class FailureLog:
    """pytest prints its reports at the end, so a run that is killed for its time loses them."""

    path: str

    def pytest_runtest_logreport(self, report):
        if report.failed:
            with open(self.path, "a", encoding="utf-8") as log:
                print(f"FAILED {report.nodeid}\n{report.longreprtext}\n", file=log)


@dataclasses.dataclass(frozen=True)
class PassedLog:
    """Notes each test that needs no second run, so that a run that is stopped can carry on."""

    path: str
    label: str
    is_writer: bool

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, items):
        yield  # So that any sample is the same as in the first run.
        passed = set(pathlib.Path(self.path).read_text(encoding="utf-8").splitlines())
        for item in items:
            if f"{self.label} {item.nodeid}" in passed:
                item.add_marker(pytest.mark.skip(reason="passed earlier"))

    def pytest_runtest_logreport(self, report):
        if self.is_writer and report.when == "call" and report.passed:
            with open(self.path, "a", encoding="utf-8") as log:
                print(self.label, report.nodeid, file=log)


def pytest_addoption(parser):
    parser.addoption("--backend", choices=BACKENDS, default="cpu", help="the kernels to test")
    parser.addoption("--exhaustive", action="store_true", help="every case, not a sample")
    parser.addoption("--most-cases", type=int, help="for each test not marked `sampled`")
    parser.addoption("--large", action="store_true", help="also run tests that need about 9 GB")
    parser.addoption("--release", action="store_true", help="require every CUDA architecture")
    parser.addoption("--described", action="store_true", help="compile for GPUs; needs jax[cuda13]")
    parser.addoption("--failure-log", help="a file that gets each failure's report at once")
    parser.addoption("--passed-log", help="a file of tests that have passed, to skip and add to")
    parser.addoption("--passed-label", help="what this run's lines in that file start with")
    parser.addoption("--without", default="", help="client libraries whose tests are left out")
    parser.addoption("--left-out", help="a folder that gets a list of each one's tests")


def pytest_configure(config):
    backend = config.getoption("backend")
    platform = "cuda" if backend == "cuda" else "cpu"
    sampling.is_exhaustive = config.getoption("exhaustive")
    # Neither the user's setting nor their cache may decide a test, and no test writes to it.
    os.environ.pop("JAX_FUSED_TUNE", None)
    cache = tempfile.TemporaryDirectory(prefix="jax_fused-tests-")
    config.add_cleanup(cache.cleanup)
    os.environ["JAX_FUSED_CACHE_DIR"] = cache.name
    # For the workers that start next. NumPy's spinning threads would slow each other severalfold.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax.config.update("jax_platforms", "cuda,cpu" if backend == "cuda" else "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    # The suite's time goes into compiling small programs, not into running them.
    is_for_gpu = backend == "cuda" or config.getoption("described")
    jax.config.update("jax_disable_most_optimizations", not is_for_gpu)
    flags = ["--xla_cpu_parallel_codegen_split_count=1", os.environ.get("XLA_FLAGS", "")]
    if jax.__version_info__ < (0, 11):
        flags.insert(0, "--xla_cpu_use_fusion_emitters=false")
    os.environ["XLA_FLAGS"] = " ".join(flags)
    if backend == "emulator":
        from tests import emulator

        emulator.activate()
    if backend == "cuda":
        # The suite is there to test the kernels, faster or not. tests/tuning turns this back on.
        unmeasured = dataclasses.replace(_native.backend_for("cuda"), is_measured_by_default=False)
        _native.install("cuda", unmeasured)
    is_main = not hasattr(config, "workerinput")
    if (path := config.getoption("failure_log")) and is_main:
        config.pluginmanager.register(FailureLog(path))
    if path := config.getoption("passed_log"):
        config.pluginmanager.register(PassedLog(path, config.getoption("passed_label"), is_main))
    if absent := config.getoption("without").split():
        config.pluginmanager.register(clients.Without(absent, config.getoption("left_out")))
    if module := _native.backend_for(platform).module:
        module.set_poison(True)

    hypothesis.settings.register_profile(
        "seeded",
        max_examples=sampling.draws("JAX_FUSED_EXAMPLES", 16),
        derandomize=True,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.explicit, hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    hypothesis.settings.load_profile("seeded")


# Last, so that the sample is taken from what `-k` leaves.
@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    def applies(item):
        marker = item.get_closest_marker("backend")
        if any(item.get_closest_marker(name) and not config.getoption(name) for name in OPT_IN):
            return False
        return marker is None or config.getoption("backend") in marker.args

    applicable, most_cases = [*filter(applies, items)], config.getoption("most_cases")
    kept = {*applicable} if sampling.is_exhaustive else sampling.sample(applicable, most_cases)
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


@pytest.fixture
def backend(request):
    return request.config.getoption("backend")


@pytest.fixture
def nnx():
    """Imported late, so that the rest of a file is still tested on a jax that breaks NNX."""
    import jax_fused.nnx

    return jax_fused.nnx.nnx


@pytest.fixture
def exact_products():
    """Keeps Winograd and TF32 from hiding a small change, or flipping an activation's mask."""
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_programs():
    yield
    jax.clear_caches()
