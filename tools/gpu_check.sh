#!/usr/bin/env bash
# Checks and times the kernels on the GPU present, offline, within a time limit.
#
# Usage: gpu_check.sh FOLDER [STEP...]     (default: every step, the most valuable first)
#
# docs/development.md describes the steps and the variables. Run it again to carry on: progress is
# kept in build/gpu-check, and FOLDER gets a copy. It exits with 75 if it ran out of time.
set -uo pipefail
out=$(realpath -m "$1")
shift
cd "$(dirname "$0")/.." || exit
python=${PYTHON:-python3}
backend=${BACKEND:-cuda}
readonly LIMIT=${LIMIT:-540} UNFINISHED=75 STATE=$PWD/build/gpu-check
readonly SECTIONS=(check resnet50 unet3d resnet50-float32 resnet50-inference unet3d-float32)
readonly ALL_STEPS=("${SECTIONS[@]:0:3}" memcheck "${SECTIONS[@]:3}" suite buffers racecheck)

(($#)) || set -- "${ALL_STEPS[@]}"
for name; do
  if [[ " ${ALL_STEPS[*]} " != *" $name "* ]]; then
    echo "There is no step '$name'. Choose from: ${ALL_STEPS[*]}" >&2
    exit 2
  fi
done

if [[ $backend == emulator ]]; then
  export JAX_FUSED_CUDA=OFF
  run=("$python" -m tests.emulator)
  report_options=(--small)
  pytest_options=(--most-cases=2)
  suite=(tests/test_{keras,stages}.py)
elif nvidia-smi -L 2>/dev/null; then
  JAX_FUSED_CUDA_ARCHITECTURES=$(tools/gpu_architectures.sh)
  export JAX_FUSED_CUDA=ON JAX_FUSED_CUDA_ARCHITECTURES
  run=("$python")
  report_options=()
  pytest_options=(--exhaustive)
  suite=(tests)
else
  echo "gpu-check needs an NVIDIA GPU, and nvidia-smi finds none." >&2
  exit 1
fi

# Progress counts only for the sources that it was made with.
mkdir -p "$out" "$STATE"
sources="$backend $(find jax_fused common cpu cuda tests -type f ! -name '*.pyc' -print0 |
  LC_ALL=C sort -z | xargs -0 cat | sha256sum)"
if [[ $(head -n 1 "$STATE/passed.txt" 2>/dev/null) != "$sources" ]]; then
  rm -f "$STATE/report.json"
  echo "$sources" >"$STATE/passed.txt"
fi
rm -f "$out"/{report.json,failures.log}
cp "$STATE/passed.txt" "$out"
[[ ! -f $STATE/report.json ]] || cp "$STATE/report.json" "$out"
scratch=$(mktemp -d)
trap 'cp "$out"/{passed.txt,report.json} "$STATE" 2>/dev/null; rm -rf "$scratch"' EXIT
exec > >(tee "$out/gpu-check.log") 2>&1

# limited COMMAND...: stops it when the time is up.
limited() {
  ((LIMIT > SECONDS)) || return $UNFINISHED
  timeout --kill-after 10 $((LIMIT - SECONDS)) "$@"
  local status=$?
  return $((SECONDS >= LIMIT && (status == 124 || status == 137) ? UNFINISHED : status))
}

# tested STEP TOOL PYTEST_ARGUMENT...: runs the tests that have not passed yet, under any TOOL.
tested() {
  local name=$1 tool=$2 wrapper=() status
  if [[ -n $tool && $backend != emulator ]]; then # The emulator makes such checks itself.
    allocator=$("$python" -c 'from jax_fused._tuning import trial; print(trial.separating_allocator())')
    wrapper=(env "XLA_PYTHON_CLIENT_ALLOCATOR=$allocator" compute-sanitizer --tool "$tool"
      --error-exitcode 1 --report-api-errors no --kernel-name kns=jax_fused)
  fi
  : "${absent=$("$python" -m tests.clients)}"
  limited "${wrapper[@]}" "$python" -m pytest --quiet --tb=short "${pytest_options[@]}" \
    "--backend=$backend" "--without=$absent" "--failure-log=$out/failures.log" \
    "--passed-log=$out/passed.txt" "--passed-label=$name" "${@:3}" 2>&1 | tee "$scratch/output"
  status=$?
  # A test passes whatever the sanitizer sees, and a run that is stopped prints no summary.
  if grep -qE '^========= (Invalid|Error|Race|Program hit|Uninitialized|Barrier)' "$scratch/output"; then
    sed -i "/^$name /d" "$out/passed.txt"
    return 1
  fi
  return $status
}

step() {
  local checks=tests/tuning/test_check.py::test_every_case_of_the_command_passes
  case $1 in
    suite) tested suite "" --numprocesses "${JOBS:-16}" --dist worksteal "${suite[@]}" ;;
    memcheck) tested memcheck memcheck "$checks" ;;
    # In a program, XLA packs the temporaries into one allocation, inside which nothing is seen.
    buffers) tested buffers memcheck tests/test_{handlers,stages}.py ;;
    racecheck) tested racecheck racecheck "$checks" -k conv_bn ;;
    *)
      # With 0.6 of the time that is left, so that the whole step's compilation fits in the rest.
      limited "${run[@]}" -m jax_fused report --resume --output "$out/report.json" --sections "$1" \
        --minutes "$((LIMIT - SECONDS))e-2" "${report_options[@]}"
      ;;
  esac
}

site=$PWD/build/gpu-check-$backend/site
export PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 TQDM_DISABLE=1
export XLA_PYTHON_CLIENT_PREALLOCATE=false JAX_FUSED_CACHE_DIR=${site%/*}/cache
echo "== installing ${WHEEL:-a build of this checkout}"
limited "$python" -m pip install --quiet --no-index --no-deps --no-build-isolation --upgrade \
  --config-settings "build-dir=${site%/*}/cmake" --target "$site" "${WHEEL:-.}" || exit

failed=() unfinished=()
for name; do
  if grep -qx "$name done" "$out/passed.txt"; then
    echo "== $name: passed earlier"
    continue
  fi
  start=$SECONDS status=$UNFINISHED
  if ((SECONDS < LIMIT)); then
    echo "== $name"
    step "$name"
    status=$?
  fi
  case $status in
    0) verdict=passed && echo "$name done" >>"$out/passed.txt" ;;
    "$UNFINISHED") verdict="not finished" && unfinished+=("$name") ;;
    *) verdict=FAILED && failed+=("$name") ;;
  esac
  echo "== $name: $verdict, after $((SECONDS - start)) s"
done

[[ ! -f $out/failures.log ]] || grep '^FAILED' "$out/failures.log"
((${#unfinished[@]} == 0)) || echo "gpu-check is not finished: ${unfinished[*]}. Run it again to carry on."
((${#failed[@]} == 0)) || echo "gpu-check failed: ${failed[*]}. See $out."
((${#failed[@]} == 0)) || exit 1
((${#unfinished[@]} == 0)) || exit $UNFINISHED
echo "gpu-check passed on $backend: $*."
