#!/usr/bin/env bash
# Prints this machine's GPUs as a value for JAX_FUSED_CUDA_ARCHITECTURES. Those too old for the
# kernels are left out, and where that leaves none, an H100 stands in.
found=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | tr -d '. ' |
  sort -u | awk '/^[0-9]+$/ && $1 >= 80 { print $1 "-real" }' | paste -sd ';' -)
echo "${found:-90-real}"
