// The stages that every back end implements, as plain pointers and sizes.
//
// Tensors are dense and channels last, and have the call's `dtype` unless declared otherwise.
// Arithmetic is float32. A null pointer is an operand that is absent or a result nobody wants.
// No size is zero, and no result overlaps an operand except where stated.
//
// A call's batch is cut into `segments` equal runs of samples, and each per-channel array holds one
// row per segment: one segment is batch norm, and one per sample is instance norm.
#pragma once

#include <cstddef>
#include <cstdint>

namespace jax_fused {

enum class DType { kF32, kBF16, kF16 };

constexpr int ElementBytes(DType dtype) { return dtype == DType::kF32 ? 4 : 2; }

// These numbers are attribute values in stored exports. All activations propagate NaN.
enum class Activation {
  kNone = 0,
  kRelu = 1,       // Slope: z > 0 ? 1 : 0.
  kRelu6 = 2,      // Slope: 0 < z < 6 ? 1 : 0.
  kLeakyRelu = 3,  // Slope: z >= 0 ? 1 : kLeakySlope.
  kSilu = 4,       // z * sigmoid(z).
  kMaxZero = 5,    // `maximum(z, 0)`: ReLU, but with slope 1/2 at z == 0.
};

inline constexpr float kLeakySlope = 0.01f;

// Bounds that let kernels index pixels and taps with 32 bits. Element offsets need 64.
inline constexpr int64_t kMaxExtent = int64_t{1} << 29;       // Any axis, stride, pad or reach.
inline constexpr int64_t kMaxCount = (int64_t{1} << 31) - 1;  // Pixels, or a kernel's elements.

// A sliding window over three spatial axes; lower ranks have leading axes of size 1.
// Along an axis, tap t of output o reads input `o * stride + t * dilation - pad`, or nothing where
// that is out of range. `pad` may be negative or wider than the window, so some inputs may be read
// by no output, and some outputs may read no input.
struct Geometry {
  int batch, in_channels, out_channels, groups;
  int input[3], output[3], window[3], stride[3], dilation[3], pad[3];

  constexpr int input_pixels() const { return input[0] * input[1] * input[2]; }
  constexpr int output_pixels() const { return output[0] * output[1] * output[2]; }
  constexpr int taps() const { return window[0] * window[1] * window[2]; }
};

// A tensor seen as (segments, rows, channels).
struct Extent {
  int segments, rows, channels;
};

// `(v - mean) * scale + offset`, subtracting first, so that a constant channel gives `offset`.
// The three (segments, channels) arrays come together or not at all.
struct Affine {
  const float *mean, *scale, *offset;

  constexpr explicit operator bool() const { return mean != nullptr; }
};

// The mean and biased variance of values as stored, (segments, channels), together or not at all.
// A constant channel gives exactly that constant, and zero.
struct Moments {
  float *mean, *variance;

  constexpr explicit operator bool() const { return mean != nullptr; }
};

// Prologue that reads `x` as `activation(affine(x))`, rounded to `dtype`. Padding stays zero.
// Without `affine`, `activation` is kNone.
struct InputNorm {
  Affine affine;
  Activation activation;
};

// Prologue that reads `dy` as `dy + affine(y)`, rounded to `dtype`. Padding stays zero.
// This is the gradient that reaches `y` through its moments. `y` and `affine` come together.
struct NormGradient {
  const void* y;
  Affine affine;
};

// With `g` the gradient before the activation, the (segments, channels) sums of `g` and of
// `g * (v - mean)`, where `v` is the tensor that was normalised. Together or not at all.
struct BackwardSums {
  float *plain, *centred;

  constexpr explicit operator bool() const { return plain != nullptr; }
};

// Uninitialised scratch memory, 16-byte aligned. Any size must give the right result, 0 included:
// a stored export carries the size that an older release asked for.
struct Workspace {
  void* data;
  size_t bytes;
};

struct ConvCall {
  DType dtype;
  Geometry geometry;
  int segments;
  bool exact;  // Plain float32 products only: no TF32, no Winograd.
  Workspace workspace;
};

// y = activation(affine(conv(input_norm(x), kernel)) + residual), or with `moments`, y = conv(...).
// Each of `affine`, `residual` and `activation` may come alone; none comes with `moments`.
struct ConvForwardCall : ConvCall {
  const void* x;
  const void* kernel;  // (*window, in_channels / groups, out_channels)
  InputNorm input_norm;
  Affine affine;
  const void* residual;
  Activation activation;
  void* y;
  Moments moments;
};

// v = transposed_conv(norm_gradient(dy), kernel) + add, with `add` joining the finished sum.
// Without `input_norm`, dx = v. With it, g = v * activation'(affine(x)), dx = g * affine.scale, and
// `sums` are taken if wanted.
struct ConvInputGradCall : ConvCall {
  const void* dy;
  const void* kernel;
  NormGradient norm_gradient;
  const void* add;  // May be the same memory as `dx`.
  const void* x;    // Comes with `input_norm`.
  InputNorm input_norm;
  void* dx;
  BackwardSums sums;
};

// The gradient of conv(input_norm(x), kernel) for the cotangent norm_gradient(dy), summed over the
// whole batch.
struct ConvKernelGradCall : ConvCall {
  const void* x;
  const void* dy;
  InputNorm input_norm;
  NormGradient norm_gradient;
  float* dkernel;
};

struct MomentsCall {
  DType dtype;
  Extent extent;
  Workspace workspace;
  const void* x;
  Moments moments;
};

// z = affine(x) + residual_affine(residual). Only `x` and `affine` are always present.
//
// A mask stands in for z where recomputing it would mean reading `residual`. It has
// ceil(channels / 8) bytes a row; bit c % 8 of byte c / 8 is set where the activation's slope is 1,
// and spare bits are zero. Only kRelu, kRelu6 and kLeakyRelu have one.
struct NormaliseOperands {
  DType dtype;
  Extent extent;
  Workspace workspace;
  const void* x;
  Affine affine;
  const void* residual;
  Affine residual_affine;
  Activation activation;
};

// y = activation(z).
struct NormaliseCall : NormaliseOperands {
  void* y;
  uint8_t* mask;
};

// g = dy * activation'(z), where a zero slope gives zero even for an infinite `dy`. The slope comes
// from `mask` if there is one, else from z, computed exactly as the forward stage computes it.
// `residual` is absent where neither z nor `residual_centred` needs it. Every result is optional.
struct NormaliseBackwardCall : NormaliseOperands {
  const void* dy;
  const uint8_t* mask;
  void* dx;         // g * affine.scale
  void* dresidual;  // g, or g * residual_affine.scale
  BackwardSums sums;
  float* residual_centred;  // Sum of g * (residual - residual_affine.mean); comes with `sums`.
};

// Pooling has one group per channel and no dilation. `argmax` has the pooled shape and holds the
// winning tap, counted in row-major order: the first NaN, else the first of the maxima. A window
// that covers only padding gives -inf, and `taps()` as its `argmax`.
struct PoolCall {
  DType dtype;
  Geometry geometry;
  bool wide_argmax;  // int32_t rather than uint8_t: windows of over 255 taps.
};

struct MaxPoolCall : PoolCall {
  const void* x;
  void* y;  // At least one of the two results is wanted.
  void* argmax;
};

// Each input sums, in row-major order, the `dy` of the windows it won.
struct MaxPoolGradCall : PoolCall {
  const void* dy;
  const void* argmax;
  void* dx;
};

}  // namespace jax_fused
