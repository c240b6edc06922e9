#!/usr/bin/env bash
# Runs the CPU suite under AddressSanitizer and UBSan, and the threading tests under
# ThreadSanitizer. Needs GCC on Linux. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

venv=$PWD/build/venv-sanitize
"${PYTHON:-python3}" -m venv "$venv"
export PATH=$venv/bin:$PATH JAX_FUSED_CUDA=OFF
python -m pip install --quiet --constraint tools/locked.txt --upgrade pip
python -m pip install --quiet --constraint tools/locked.txt --group build --group test

# run SANITIZERS RUNTIME PYTEST_ARGUMENTS...
run() {
  local sanitizers=$1 runtime=$2
  shift 2
  CXXFLAGS="-fsanitize=$sanitizers -fno-sanitize-recover=all" \
    python -m pip install --quiet --no-build-isolation --no-deps --force-reinstall \
    --config-settings "build-dir=build/$runtime" --config-settings install.strip=false \
    --config-settings cmake.build-type=RelWithDebInfo \
    --config-settings "cmake.define.CMAKE_CXX_FLAGS_RELWITHDEBINFO=-O1 -g1" .
  # Python is not instrumented, so the runtime must be loaded first, and C++'s exceptions with it.
  # Sanitizers do not expect the address ranges that newer kernels randomise into.
  setarch "$(uname -m)" --addr-no-randomize \
    env LD_PRELOAD="$(g++ -print-file-name="lib$runtime.so") $(g++ -print-file-name=libstdc++.so)" \
    python -m pytest --capture=sys --exhaustive "$@"
}

# Python and XLA leak by design, and XLA's own synchronisation is invisible to ThreadSanitizer.
export ASAN_OPTIONS=detect_leaks=0:detect_container_overflow=0:alloc_dealloc_mismatch=0
export TSAN_OPTIONS=halt_on_error=1:ignore_noninstrumented_modules=1:suppressions=$PWD/tools/tsan.supp

# AddressSanitizer holds on to freed memory, which the memory test would take for a leak.
run address,undefined asan "$@" --ignore tests/test_memory.py
run thread tsan "$@" tests/test_concurrency.py
