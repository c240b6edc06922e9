// Divides by a number fixed at launch with a multiplication and a shift (Granlund and Montgomery).
// The divisor is from 1, and dividends from 0, to 2^31 - 1.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace jax_fused::cuda {

class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int value) : value_(value) {
    while ((int64_t{1} << shift_) < value) ++shift_;
    multiplier_ = static_cast<uint32_t>((uint64_t{1} << (32 + shift_)) / value + 1);
  }

  __host__ __device__ __forceinline__ int value() const { return value_; }

  __device__ __forceinline__ int Divide(int dividend) const {
    const uint32_t n = dividend;
    return static_cast<int>((__umulhi(n, multiplier_) + n) >> shift_);
  }

  struct Result {
    int quotient, remainder;
  };

  __device__ __forceinline__ Result DivMod(int dividend) const {
    const int quotient = Divide(dividend);
    return {quotient, dividend - quotient * value_};
  }

 private:
  int value_ = 1;
  uint32_t multiplier_ = 1;  // The low 32 of its 33 bits.
  int shift_ = 0;
};

}  // namespace jax_fused::cuda
