// The input gradient's epilogue for the end of a residual block: it goes backward through
// relu(affine(x) + residual_affine(residual)), which would otherwise be a pass of its own.
#pragma once

#include <cstdint>

#include "cuda/conv/epilogue.cuh"

namespace jax_fused::cuda::conv {

inline constexpr int kMaskChannels = 8;

struct ResidualEpilogue : EpilogueOperands {
  static constexpr bool kTakesMoments = false;
  // Plain, centred, the residual's centred and, if they are rounded, the residual's plain.
  static constexpr int kSums = 4;
  using Totals = SumTotals<kSums>;

  const void* residual;  // Null where nothing needs it.
  Affine residual_affine;
  const uint8_t* mask;  // Without one, the slope is worked out again.
  void* dresidual;
};

template <typename T>
inline constexpr int kSumsTaken<ResidualEpilogue, T> = kMayRoundSums<T> ? 4 : 3;

template <typename T, typename Tile, int kSums, int kWidth>
__device__ __forceinline__ void WriteUnits(const ResidualEpilogue& epilogue, Tile tile,
                                           const TilePlace& place, float (&sums)[kSums][kWidth]) {
  using Mine = Share<Tile::kRows, Tile::kColumns, kWidth>;
  constexpr int kBatch = kEpilogueBatch<kWidth>;
  const int channels = epilogue.channels, channel = place.first_channel + Mine::Column();
  const int64_t index = int64_t{place.segment} * channels + channel;
  const auto affine = ChannelAffine<kWidth>::LoadPresent(epilogue.affine, index);
  const auto residual_affine = ChannelAffine<kWidth>::Load(epilogue.residual_affine, index);
  const auto column_of = [&](const void* tensor) { return Channel<T>(tensor, channels, channel); };
  const Channel<uint8_t> masks(epilogue.mask, channels / kMaskChannels, channel / kMaskChannels);
#pragma unroll 1
  for (int first = 0; first < Mine::kUnits; first += kBatch) {
    Location pixels[kBatch];
    Vector<T, kWidth> addends[kBatch], inputs[kBatch], residuals[kBatch];
    uint32_t slopes[kBatch];
#pragma unroll
    for (int unit = 0; unit < kBatch; ++unit) {
      const int target = place.targets[Mine::Row(first + unit)];
      pixels[unit] = {static_cast<uint32_t>(target), target != kNoTarget};
      const auto load = [&](const void* tensor) {
        const Location location = {pixels[unit].row, pixels[unit].valid && tensor};
        return column_of(tensor).template LoadOrZero<kWidth>(location);
      };
      addends[unit] = load(epilogue.addend);
      inputs[unit] = load(epilogue.x);
      residuals[unit] = load(epilogue.residual);
      slopes[unit] = pixels[unit].valid && epilogue.mask ? *masks.At(pixels[unit].row) : 0;
    }
#pragma unroll
    for (int unit = 0; unit < kBatch; ++unit) {
      if (!pixels[unit].valid) continue;
      float g[kWidth], x[kWidth], residual[kWidth];
      tile.Load(g, Mine::Row(first), Mine::Column(), unit * Mine::kRowStep);
      AddTo(g, addends[unit]);
      Unpack(inputs[unit], x);
      Unpack(residuals[unit], residual);
      uint32_t bits = slopes[unit] >> channel % kMaskChannels;
      if (!epilogue.mask) {
#pragma unroll
        for (int i = 0; i < kWidth; ++i) {
          const Number z = Number(affine.Apply(x[i], i)) + residual_affine.Apply(residual[i], i);
          bits |= static_cast<uint32_t>(TiedRelu::MaskBit(z)) << i;
        }
      }
#pragma unroll
      for (int i = 0; i < kWidth; ++i) g[i] = bits >> i & 1 ? g[i] : 0.0f;
      const auto store = [&](void* tensor, const float (&values)[kWidth]) {
        StoreVector(const_cast<T*>(column_of(tensor).At(pixels[unit].row)), Pack<T>(values));
      };
      float gradient[kWidth], summed[kWidth];
      BackwardThroughScale<T>(g, affine.scale, epilogue.rounds_sums, gradient, summed);
      store(epilogue.result, gradient);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        sums[0][i] += summed[i];
        sums[1][i] += summed[i] * (x[i] - affine.mean[i]);
      }
      BackwardThroughScale<T>(g, residual_affine.scale, epilogue.statistics[3], gradient, summed);
      if (epilogue.dresidual) store(epilogue.dresidual, gradient);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        sums[2][i] += summed[i] * (residual[i] - residual_affine.mean[i]);
        if constexpr (kMayRoundSums<T>) sums[3][i] += summed[i];
      }
    }
  }
}

}  // namespace jax_fused::cuda::conv
