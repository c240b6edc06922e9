#!/usr/bin/env bash
# Builds offline for the GPU present, then runs the suite, compute-sanitizer and the benchmark on it.
# Usage: gpu_check.sh FOLDER, which gets a log for each step. Every step runs even if one fails.
# $PYTHON needs jax with CUDA, scikit-build-core, nanobind, pytest, pytest-xdist and hypothesis.
set -uo pipefail
logs=$(realpath -m "$1")
cd "$(dirname "$0")/.." || exit
python=${PYTHON:-python3}

if ! nvidia-smi -L 2>/dev/null; then
  echo "gpu-check needs an NVIDIA GPU, and nvidia-smi finds none." >&2
  exit 1
fi
mkdir -p "$logs"
failed=()

# step NAME SECONDS COMMAND...
step() {
  local name=$1 limit=$2 start=$SECONDS
  shift 2
  timeout "$limit" "$@" >>"$logs/$name.log" 2>&1
  local status=$?
  echo "$name: exit status $status after $((SECONDS - start)) s"
  tail -n "$((status ? 25 : 3))" "$logs/$name.log"
  return $status
}

site=$PWD/build/gpu/site
JAX_FUSED_CUDA_ARCHITECTURES=$(tools/gpu_architectures.sh)
export JAX_FUSED_CUDA=ON JAX_FUSED_CUDA_ARCHITECTURES
export PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
export XLA_PYTHON_CLIENT_PREALLOCATE=false
rm -f "$logs"/{setup,suite,memcheck,racecheck,benchmark}.log

step setup 120 "$python" -m pip install --no-index --no-deps --no-build-isolation --upgrade \
  --config-settings build-dir=build/gpu/cmake --target "$site" . || exit 1
step setup 30 "$python" -m jax_fused info || exit 1

# A pooling allocator would hide overruns from the sanitizer.
sanitize() {
  XLA_PYTHON_CLIENT_ALLOCATOR=platform step "$1" 270 compute-sanitizer --tool "$1" \
    --error-exitcode 1 --report-api-errors no --kernel-name kns=jax_fused \
    "$python" -m jax_fused check --device cuda --only "$2"
}
sanitize memcheck "" &
memcheck=$!
sanitize racecheck "conv_bn " &
racecheck=$!
step suite 270 "$python" -m pytest --quiet --backend=cuda --tb=short --dist worksteal \
  --numprocesses "$((${JOBS:-16} > 4 ? ${JOBS:-16} - 3 : 2))" || failed+=(suite)
wait $memcheck || failed+=(memcheck)
wait $racecheck || failed+=(racecheck)

# Alone on the GPU, in whatever is left of nine and a half minutes.
left=$((570 - SECONDS))
step benchmark "$left" "$python" -m benchmarks --output "$logs" --time-limit "$((left - 60))" ||
  failed+=(benchmark)

if ((${#failed[@]})); then
  echo "gpu-check failed: ${failed[*]}. The logs are in $logs." >&2
  exit 1
fi
echo "gpu-check passed. The logs are in $logs."
