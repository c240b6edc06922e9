// The activations and their slopes, on which every kernel must agree.
#pragma once

#include <cuda_runtime.h>

#include "common/calls.h"
#include "cuda/ptx.cuh"

namespace jax_fused::cuda {

// The division is within 2 ulp, and has no out-of-line slow path to cost its caller registers.
__device__ __forceinline__ float Sigmoid(float z) { return __fdividef(1.0f, 1.0f + expf(-z)); }

// z = activation(z). Taking N values at once leaves one branch for all of them.
template <int N>
__device__ __forceinline__ void Activate(Activation activation, float (&z)[N]) {
  if (activation == Activation::kNone) return;
  if (activation == Activation::kSilu) {
#pragma unroll
    for (int i = 0; i < N; ++i) z[i] = __fmul_rn(z[i], Sigmoid(z[i]));
  } else if (activation == Activation::kLeakyRelu) {
#pragma unroll
    for (int i = 0; i < N; ++i) z[i] = z[i] >= 0.0f ? z[i] : __fmul_rn(z[i], kLeakySlope);
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) z[i] = MaxOrNan(z[i], 0.0f);
    if (activation != Activation::kRelu6) return;
#pragma unroll
    for (int i = 0; i < N; ++i) z[i] = MinOrNan(z[i], 6.0f);
  }
}

// The mask bit of kRelu, kRelu6 and kLeakyRelu.
__device__ __forceinline__ bool HasUnitSlope(Activation activation, float z) {
  // As bounds, which are the same for every element, so that none of them needs a branch.
  constexpr float kJustAboveZero = 0x1p-149f, kJustBelowSix = 0x1.7ffffep2f;
  const float lowest = activation == Activation::kLeakyRelu ? 0.0f : kJustAboveZero;
  const float highest = activation == Activation::kRelu6 ? kJustBelowSix : INFINITY;
  return (z >= lowest) & (z <= highest);
}

// dy * activation'(z), given z's mask bit.
__device__ __forceinline__ float MaskedGradient(Activation activation, bool unit_slope, float dy) {
  const float leaked = __fmul_rn(dy, kLeakySlope);
  const float shallow = activation == Activation::kLeakyRelu ? leaked : 0.0f;
  return unit_slope ? dy : shallow;
}

// dy *= activation'(z), where a zero slope gives zero even for an infinite `dy`.
template <int N>
__device__ __forceinline__ void ApplySlope(Activation activation, const float (&z)[N],
                                           float (&dy)[N]) {
  if (activation == Activation::kNone) return;
  if (activation == Activation::kSilu) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float sigmoid = Sigmoid(z[i]);
      const float slope = sigmoid * __fmaf_rn(z[i], 1.0f - sigmoid, 1.0f);
      dy[i] = slope == 0.0f ? 0.0f : __fmul_rn(dy[i], slope);
    }
  } else if (activation == Activation::kMaxZero) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float at_kink = z[i] == 0.0f ? 0.5f * dy[i] : 0.0f;
      dy[i] = z[i] > 0.0f ? dy[i] : at_kink;
    }
  } else if (activation == Activation::kRelu) {  // The commonest gets the shortest code.
#pragma unroll
    for (int i = 0; i < N; ++i) dy[i] = z[i] > 0.0f ? dy[i] : 0.0f;
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      dy[i] = MaskedGradient(activation, HasUnitSlope(activation, z[i]), dy[i]);
    }
  }
}

}  // namespace jax_fused::cuda
