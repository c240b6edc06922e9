"""Both bodies of each PTX wrapper, against NVIDIA's own definitions in CuTe."""

import os

import jax.numpy as jnp
import numpy as np
import pytest

from tests.emulator import build, toolkit
from tests.emulator.probes import run_probe

pytestmark = pytest.mark.backend("emulator")

SOURCES = build.SOURCE / "cute"


@pytest.fixture(scope="module")
def include_options():
    folders = build.package_folders("cutlass_library")
    assert folders, "CuTe is missing: pip install --no-deps nvidia-cutlass==4.2.0.0"
    cuda = build.cuda_include_folder()
    return [
        f"-I{path}" for path in (folders[0] / "source/include", cuda, cuda / "cccl", build.ROOT)
    ]


@pytest.fixture(scope="module")
def layouts(include_options, tmp_path_factory):
    """Indices, as (lane, value) arrays."""
    printer = tmp_path_factory.mktemp("cute") / "layouts"
    compiler = os.environ.get("CXX", "c++").split()
    toolkit.run(*compiler, "-std=c++17", *include_options, SOURCES / "layouts.cc", "-o", printer)
    lines = map(str.split, toolkit.run(printer).splitlines())
    return {name: np.array(indices, int).reshape(32, -1) for name, *indices in lines}


@pytest.mark.parametrize(
    ("probe", "dtype", "depth"),
    [
        ("MultiplyF16", np.float16, 16),
        ("MultiplyBF16", jnp.bfloat16, 16),
        ("MultiplyTF32", np.float32, 8),
    ],
)
def test_host_mma_has_cutes_layout(layouts, probe, dtype, depth):
    rng = np.random.default_rng(0)
    a, b, c = (rng.integers(-99, 99, shape) for shape in [(16, depth), (8, depth), (16, 8)])

    def fragments(matrix, operand, dtype):
        return matrix.ravel("F")[layouts[f"{probe}.{operand}"]].astype(dtype).view(np.uint32)

    operands = np.hstack([fragments(a, "a", dtype), fragments(b, "b", dtype)])
    if dtype == np.float32:
        operands |= 0x1FFF  # Bits that TF32 ignores.
    result = run_probe(probe, np.hstack([operands, fragments(c, "c", np.float32)]), 128)
    np.testing.assert_array_equal(result.reshape(32, 4), fragments(a @ b.T + c, "c", np.float32))


@pytest.mark.parametrize("probe", ["Matrices", "MatricesTransposed"])
def test_host_ldmatrix_has_cutes_layout(layouts, probe):
    source, target = (layouts[f"{probe}.{side}"][:, ::16] // 16 for side in ("source", "target"))
    # Rows are 12 words apart, with rubbish between them.
    memory = np.full(4096, 0xFFFF, np.uint16)
    memory[: 32 * 24].reshape(-1, 24)[:, :8] = source
    result = run_probe(probe, memory.view(np.uint32), 128, option=12)
    np.testing.assert_array_equal(result.view(np.uint16).reshape(32, -1), target)


def test_device_bodies_compile_to_the_same_code_as_cutes(include_options, tmp_path):
    binary = tmp_path / "twins.cubin"
    options = ["-std=c++20", "--expt-relaxed-constexpr", "-arch=sm_80", "-cubin", *include_options]
    toolkit.run(toolkit.program("nvcc"), *options, SOURCES / "twins.cu", "-o", binary)
    kernels = toolkit.disassemble(binary)
    names = [name.removeprefix("ours_") for name in kernels if name.startswith("ours_")]
    assert len(names) == 7
    for name in names:
        mnemonic = {"mma": "HMMA", "ldmatrix": "LDSM", "copy": "LDGSTS"}[name.split("_")[0]]
        assert any(mnemonic in instruction for instruction in kernels[f"ours_{name}"])
        assert kernels[f"ours_{name}"] == kernels[f"cute_{name}"], name
