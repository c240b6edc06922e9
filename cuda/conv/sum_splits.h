// The second launch of a kernel gradient whose pixels were split between blocks.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace jax_fused::cuda::conv {

// result[i] is the sum of splits[:, i], for `splits` of shape (count, size).
void SumSplits(cudaStream_t stream, const float* splits, int count, int64_t size, float* result);

}  // namespace jax_fused::cuda::conv
