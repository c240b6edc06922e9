"""`python -m jax_fused info` and `check`."""

import re

import jax
import pytest

import jax_fused as jf
from jax_fused.__main__ import main
from tests.accuracy import platform
from tests.tuning.programs import plant, raising

pytestmark = pytest.mark.backend("cpu", "cuda")


def test_info(capsys):
    assert main(["info"]) == 0
    text = capsys.readouterr().out
    assert all(fact in text for fact in (jf.__version__, jax.__version__, str(jax.devices()[0])))
    assert "loaded; instruction set" in text


def test_check_passes(capsys):
    assert main(["check", "--only", "depthwise", "--device", "cpu"]) == 0
    assert capsys.readouterr().out.endswith("4 passed, 0 failed\n")


def test_check_fails_on_a_wrong_gradient(capsys, monkeypatch):
    plant(monkeypatch, "conv_kernel_grad", lambda array: array * 1.001)
    plant(monkeypatch, "conv_gradients", lambda array: array * 1.001)
    assert main(["check", "--only", "conv3d"]) == 1
    assert re.search(r"FAIL .* conv3d.*\n.*native: gradient of \w+ is off", capsys.readouterr().out)


def test_check_stops_at_a_crash(capsys, monkeypatch):
    plant(monkeypatch, "conv_forward", raising("CUDA_ERROR_ILLEGAL_ADDRESS"))
    assert main(["check", "--only", "depthwise", "--device", platform()]) == 1
    text = capsys.readouterr().out
    assert "the convolution kernels crashed" in text and text.endswith("0 passed, 1 failed\n")


def test_check_refuses_to_pass_on_nothing():
    with pytest.raises(SystemExit, match="no case has 'conv4d'"):
        main(["check", "--only", "conv4d"])
