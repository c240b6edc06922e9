// Moments of parts of a channel, and merging them without cancellation.
#pragma once

#include <cuda_runtime.h>

namespace jax_fused::cuda {

// The moments of some values: `m2` is the sum of their squared distances from `mean`.
struct PartialMoments {
  float count, mean, m2;
};

// From the sums of `value - centre` and of its square. `centre` should be one of the values: then
// little cancels, and a constant gives exactly itself and zero.
__device__ __forceinline__ PartialMoments MomentsAbout(float centre, float count, float sum,
                                                       float sum_of_squares) {
  if (count == 0.0f) return {};
  const float shift = __fdividef(sum, count);
  const float m2 = sum_of_squares - sum * shift;
  return {count, centre + shift, m2 < 0.0f ? 0.0f : m2};
}

// Chan's update. Either side may be empty, whatever its other fields hold.
__device__ __forceinline__ PartialMoments Merge(const PartialMoments& a, const PartialMoments& b) {
  if (b.count == 0.0f) return a;
  if (a.count == 0.0f) return b;
  const float count = a.count + b.count;
  const float delta = b.mean - a.mean;
  const float shift = delta * __fdividef(b.count, count);
  return {count, a.mean + shift, a.m2 + b.m2 + delta * shift * a.count};
}

}  // namespace jax_fused::cuda
