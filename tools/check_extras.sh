#!/usr/bin/env bash
# Installs each extra alone in an empty environment, on the oldest jax and the newest, and imports
# what it is for. Those that take gigabytes are only resolved.
#
# Usage: check_extras.sh PYTHON WHEEL NEWEST_JAX      (PYTHON needs uv)
set -euo pipefail
python=$1 wheel=$2
checkout=$(cd "$(dirname "$0")/.." && pwd)
oldest=$(sed -n 's/^jax==//p' "$checkout/tools/locked.txt")
# In the checkout, Python would import the package there.
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
export KERAS_BACKEND=jax JAX_PLATFORMS=cpu PYTHONPATH=$checkout/examples

declare -A modules=(
  [flax]="jax_fused.linen jax_fused.nnx"
  [keras]=jax_fused.keras
  [examples]=$(basename --suffix=.py "$checkout"/examples/*.py)
)
for release in "$oldest" "$3"; do
  for extra in flax keras examples bench cuda12 cuda13; do
    "$python" -m uv venv --quiet --clear --python "$python" venv
    wanted="jax==$release"
    # JAX's CUDA plugins can lag behind it.
    [[ $extra != cuda* ]] || wanted="jax<=$release"
    install=("$python" -m uv pip install --python venv "$wheel[$extra]" "$wanted")
    if [[ ! -v modules[$extra] ]]; then
      plan=$("${install[@]}" --dry-run 2>&1) || { echo "$plan" >&2 && exit 1; }
      echo "$extra on jax $release: resolves with $(grep -o 'jax==.*' <<<"$plan")"
      continue
    fi
    "${install[@]}" --quiet
    for module in ${modules[$extra]}; do
      if error=$(venv/bin/python -c "import $module" 2>&1); then
        echo "$extra on jax $release: $module imports"
      elif [[ $release != "$oldest" && $error == *"cannot itself be imported with jax"* ]]; then
        echo "$extra on jax $release: ${error##*$'\n'}"
      else
        echo "$error" >&2
        exit 1
      fi
    done
  done
done
