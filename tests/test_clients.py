"""No test is left out in silence where a client library cannot be imported."""

import pathlib
import subprocess
import sys

import pytest

pytestmark = pytest.mark.backend("cpu")
ROOT = pathlib.Path(__file__).parents[1]


def test_every_file_that_needs_an_absent_client_is_listed(tmp_path):
    files = ["tests/fuse/test_nnx_paths.py", "tests/test_nnx.py"]
    options = ["--numprocesses=1", "--without=flax.nnx", f"--left-out={tmp_path}"]
    subprocess.run([sys.executable, "-m", "pytest", *options, *files], cwd=ROOT, check=False)
    assert (tmp_path / "flax.nnx").read_text().split() == files
