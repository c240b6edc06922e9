"""Measurements outlive their process, and a bad cache costs only a new measurement."""

import json
import subprocess
import sys

import pytest

from jax_fused._tuning import cache, target
from tests.tuning.conftest import forget
from tests.tuning.programs import ALL_NATIVE, KERNEL, X, kernels, new_step

pytestmark = [pytest.mark.backend("cpu"), pytest.mark.filterwarnings("error::RuntimeWarning")]


def measures(clock):
    """Whether a new process would measure the step."""
    forget()
    clock.readings.clear()
    new_step().lower(KERNEL, X)
    return bool(clock.readings)


def test_a_later_process_follows_the_cache(clock):
    assert measures(clock)
    clock.seconds["native"] = 9.0
    assert not measures(clock) and kernels() == ALL_NATIVE


def test_other_software_is_measured_anew(clock, monkeypatch):
    assert measures(clock)
    changes = {
        "processor_name": lambda: "another",
        "_package_versions": lambda: {"jaxlib": "99"},
        "_build_digest": lambda file: "another",
    }
    for name, change in changes.items():
        monkeypatch.setattr(target, name, change)
        assert measures(clock), name
    monkeypatch.setattr(cache, "FORMAT_VERSION", 2)
    assert measures(clock)


def test_a_gpus_driver_is_in_the_key(replace_backend):
    def identity(driver):
        replace_backend(module=type("Module", (), {"driver_version": lambda: driver}))
        return target.Target.find("cpu").identity()

    assert identity(13000) != identity(13010)


def test_cudnns_version_is_in_the_key(monkeypatch):
    def identity(version):
        library = type("Library", (), {"cudnn_get_version": lambda: version})
        monkeypatch.setattr("jax._src.lib.cuda_versions", library)
        return target.Target("cuda", "a GPU").identity()

    assert identity(91000) == identity(91000) != identity(91200)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda data: b"\xff\x00",
        lambda data: b"[]",
        lambda data: data.replace(b'"route": "native"', b'"route": "xla"'),
    ],
    ids=["cut", "binary", "other json", "altered"],
)
@pytest.mark.sampled(1)
def test_a_damaged_cache_is_measured_again_and_mended(clock, cache_folder, damage):
    assert measures(clock)
    for path in cache_folder.rglob("*.json"):
        path.write_bytes(damage(path.read_bytes()))
    assert measures(clock) and kernels() == ALL_NATIVE
    assert not measures(clock)


def test_a_cache_that_cannot_be_written_serves_one_process(clock, cache_folder):
    cache_folder.write_text("A file, which even the superuser cannot make a folder in.")
    assert measures(clock)
    clock.readings.clear()
    assert kernels() == ALL_NATIVE and not clock.readings
    assert measures(clock)


def test_the_default_folder_is_the_users(clock, monkeypatch, tmp_path):
    monkeypatch.delenv("JAX_FUSED_CACHE_DIR")
    monkeypatch.setattr("platformdirs.user_cache_dir", lambda name: str(tmp_path / name))
    assert measures(clock) and list((tmp_path / "jax_fused" / "v1").rglob("*.json"))


def test_a_reader_never_sees_half_of_a_write(tmp_path):
    path = tmp_path / "shared" / "entry.json"
    path.parent.mkdir()
    path.write_text("[0]")
    script = """
import pathlib, sys
from jax_fused._tuning.table import write_json
for _ in range(100):
    write_json(pathlib.Path(sys.argv[1]), [int(sys.argv[2])] * 5000)
"""
    writers = [subprocess.Popen([sys.executable, "-c", script, path, name]) for name in "12"]
    while any(writer.poll() is None for writer in writers):
        assert len(set(json.loads(path.read_text()))) == 1
    assert [writer.returncode for writer in writers] == [0, 0]
    assert list(path.parent.iterdir()) == [path] and len(json.loads(path.read_text())) == 5000
