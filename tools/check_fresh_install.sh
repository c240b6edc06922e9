#!/usr/bin/env bash
# Installs a wheel or a URL in an empty environment, and runs `make check-installed` from there.
# Usage: check_fresh_install.sh PYTHON WHEEL_OR_URL
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)

venv=$(mktemp -d)
trap 'rm -rf "$venv"' EXIT
"$1" -m venv "$venv"
"$venv/bin/python" -m pip install --quiet --constraint "$checkout/tools/locked.txt" \
  "$2" flax mlxtend optax
make --directory "$venv" --file "$checkout/Makefile" check-installed PYTHON="$venv/bin/python"
