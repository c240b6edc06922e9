// The sums of the compiled chains going backward, rounded as in common/rounded_sums.h.
#pragma once

#include <type_traits>

#include "common/compiled.h"
#include "common/rounded_sums.h"
#include "cuda/number.cuh"
#include "cuda/vectors.cuh"

namespace jax_fused::cuda {

template <typename T>
inline constexpr bool kMayRoundSums = sizeof(T) == 2;

// The sums of a compiled chain in the kernels' order, in which the wanted ones come first.
inline Sums ResidualSums(const BackwardSums& sums, float* residual_centred, float* residual_plain) {
  const int count = residual_plain ? 4 : residual_centred ? 3 : sums ? 2 : 0;
  return {{sums.plain, sums.centred, residual_centred, residual_plain}, count};
}

// Makes `g` that of rounded sums, where `unrounded` is stored as T and holds `g * scale`.
template <typename T, int N>
__device__ __forceinline__ void MatchStored(float (&g)[N], const float (&scale)[N],
                                            const float (&unrounded)[N]) {
  if constexpr (kMayRoundSums<T>) {
    constexpr DType kDType = std::is_same_v<T, __half> ? DType::kF16 : DType::kBF16;
    float stored[N];
    Unpack(Pack<T>(unrounded), stored);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      g[i] = StoredGradient<Number>(kDType, scale[i])(g[i], Number(stored[i]) - unrounded[i]).v;
    }
  }
}

// Gives `g * scale`, to be stored as T, and the `g` that the sums are taken from.
template <typename T, int N>
__device__ __forceinline__ void BackwardThroughScale(const float (&g)[N], const float (&scale)[N],
                                                     bool rounds_sums, float (&gradient)[N],
                                                     float (&summed)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) gradient[i] = g[i] * scale[i], summed[i] = g[i];
  if (rounds_sums) MatchStored<T>(summed, scale, gradient);
}

}  // namespace jax_fused::cuda
