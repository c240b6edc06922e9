// Moments and the compiled pointwise chains, on one block of rows: a single pass over each operand
// and result.
#pragma once

#include "cpu/simd/activations.h"
#include "cpu/simd/reductions.h"

namespace jax_fused::cpu {
namespace {

// Calls `body(rows, mask_rows, channel, lanes)`, with offsets into the tensors and into a mask.
template <typename Body>
void ForEachBlockStrip(int channels, const RowBlock block, Body body) {
  const int mask_pitch = (channels + 7) / 8;
  ForEachStrip(block.rows, channels, [&](auto strip) {
    const auto rows = OffsetsOf(strip, block.row * channels + block.channel, channels);
    const auto mask_rows = OffsetsOf(strip, block.row * mask_pitch + block.channel / 8, mask_pitch);
    ForEachVector(block.channels,
                  [&](int64_t channel, auto lanes) { body(rows, mask_rows, channel, lanes); });
  });
}

// Vectors of four lanes share a byte, and the lower one is stored first.
template <typename Lanes>
void StoreMask(uint8_t* row, uint64_t channel, Ints condition, Lanes lanes) {
  const unsigned bits = ToBits(condition) & ((1u << lanes.count) - 1);
  uint8_t* to = row + channel / 8;
  to[0] = kLanes < 8 && channel % 8 ? to[0] | bits << 4 : bits;
  if (kLanes > 8 && lanes.count > 8) to[1] = bits >> 8;
}

template <typename Lanes>
Ints LoadMask(const uint8_t* row, uint64_t channel, Lanes lanes) {
  const uint8_t* from = row + channel / 8;
  if (kLanes < 8) return FromBits(from[0] >> channel % 8);
  return FromBits(kLanes > 8 && lanes.count > 8 ? from[0] | from[1] << 8 : from[0]);
}

// The operands of a normalise stage, from the first channel of a block on.
template <bool kGeneral>
struct BlockOperands {
  BlockOperands(const NormaliseOperands& call, const RowBlock& block)
      : dtype(call.dtype),
        y_dtype(kGeneral ? call.y_dtype : dtype),
        residual_dtype(kGeneral ? call.residual_dtype : dtype),
        x(call.x),
        residual(call.residual),
        affine(AffineFrom(call.affine, block.segment, call.extent.channels, block.channel)),
        residual_affine(
            AffineFrom(call.residual_affine, block.segment, call.extent.channels, block.channel)),
        activate(call.activation) {}

  // Both directions take z from here, so they agree on which side of a kink it lies.
  template <int N, typename Lanes>
  Strip<N> LoadZ(const Offsets<N>& rows, int64_t channel, Lanes lanes) const {
    Strip<N> z = Apply(affine, channel, lanes, Load(dtype, x, rows, channel, lanes));
    if (!residual) return z;
    Strip<N> branch = Load(residual_dtype, residual, rows, channel, lanes);
    return z + (residual_affine.mean ? Apply(residual_affine, channel, lanes, branch) : branch);
  }

  DType dtype, y_dtype, residual_dtype;
  const void *x, *residual;
  Affine affine, residual_affine;
  Activator<kGeneral> activate;
};

[[gnu::flatten]] void BlockMoments(const MomentsCall& call, const RowBlock& block) {
  const DType dtype = call.dtype;
  const void* x = call.x;
  const int channels = call.extent.channels;
  const Partial partial(block.partial, block.channel);
  partial.StartMoments(block.rows, block.channels, [&](auto rows, int64_t channel, auto lanes) {
    const auto from = OffsetsOf(rows, block.row * channels, channels);
    return Load(dtype, x, from, block.channel + channel, lanes);
  });
  ForEachBlockStrip(channels, block, [&](auto rows, auto, int64_t channel, auto lanes) {
    partial.AddMoments(channel, lanes, Load(dtype, x, rows, channel, lanes));
  });
}

// Each direction has two loops, so that the commonest calls pay for neither an activation out of
// line, mixed types, nor `sum`, `dsum` and `add`. Those need the one that is `kGeneral`.
template <bool kGeneral>
[[gnu::flatten, gnu::noinline]] void NormaliseBlock(const NormaliseCall& call,
                                                    const RowBlock& block) {
  const BlockOperands<kGeneral> in(call, block);
  void* const y = call.y;
  uint8_t* const mask = call.mask;
  const Partial partial(block.partial, block.channel);
  if (kGeneral && partial) partial.Clear(block.channels);
  const auto body = [&]<int N>(Offsets<N> rows, Offsets<N> mask_rows, int64_t channel, auto lanes) {
    Strip<N> z = in.LoadZ(rows, channel, lanes);
    Strip<N> values = in.activate(z);
    if (!kGeneral || y) Store(in.y_dtype, y, rows, channel, values, lanes);
    if (kGeneral && partial) partial.Add(0, channel, lanes, Sum(values));
    if (kGeneral || !mask) return;
    Strip<N, Ints> unit = in.activate.MaskBits(z);
    JAX_FUSED_UNROLL
    for (int i = 0; i < N; ++i) StoreMask(mask + mask_rows.row[i], channel, unit.row[i], lanes);
  };
  ForEachBlockStrip(call.extent.channels, block, body);
}

void Normalise(const NormaliseCall& call, const RowBlock& block) {
  call.has_extras() || !IsInline(call.activation) ? NormaliseBlock<true>(call, block)
                                                  : NormaliseBlock<false>(call, block);
}

template <bool kGeneral, bool kRoundsSums>
[[gnu::flatten, gnu::noinline]] void NormaliseBackwardBlock(const NormaliseBackwardCall& call,
                                                            const RowBlock& block) {
  const BlockOperands<kGeneral> in(call, block);
  const void *const dy = call.dy, *const add = call.add;
  const float* const dsum =
      call.dsum ? call.dsum + int64_t{block.segment} * call.extent.channels + block.channel
                : nullptr;
  const uint8_t* const mask = call.mask;
  void *const dx = call.dx, *const dresidual = call.dresidual;
  const bool sums_residual = call.residual_centred != nullptr;
  const bool rounds_residual = call.residual_plain != nullptr;
  const Partial partial(block.partial, block.channel);
  if (partial) partial.Clear(block.channels);

  const auto body = [&](auto rows, auto mask_rows, int64_t channel, auto lanes) {
    const auto per_channel = [&](const float* array) { return Load(array + channel, lanes); };
    const auto load = [&](DType dtype, const void* data) {
      return Load(dtype, data, rows, channel, lanes);
    };
    auto g = !kGeneral || dy ? load(in.y_dtype, dy) : Map([](int64_t) { return Vec{}; }, rows);
    if (kGeneral && dsum) g = g + per_channel(dsum);
    if (mask) {
      const auto load_mask = [&](int64_t row) { return LoadMask(mask + row, channel, lanes); };
      g = in.activate.TimesSlope(Map(load_mask, mask_rows), g);
    } else if (in.activate) {
      g = in.activate.TimesSlope(in.LoadZ(rows, channel, lanes), g);
    }
    if (dx || partial) {
      const Vec scale = per_channel(in.affine.scale);
      auto gradient = g * scale;
      if (kGeneral && add) gradient = gradient + load(in.dtype, add);
      if (partial) {
        auto summed = kRoundsSums ? AsStored(in.dtype, g, scale, gradient) : g;
        partial.Add(0, channel, lanes, Sum(summed));
        partial.Add(1, channel, lanes,
                    SumOfProducts(summed, load(in.dtype, in.x) - per_channel(in.affine.mean)));
      }
      if (dx) Store(in.dtype, dx, rows, channel, gradient, lanes);
    }
    if (sums_residual) {
      auto summed = g;
      if (kRoundsSums && rounds_residual) {
        const Vec scale = per_channel(in.residual_affine.scale);
        summed = AsStored(in.residual_dtype, g, scale, g * scale);
        partial.Add(2, channel, lanes, Sum(summed));
      }
      const auto centred =
          load(in.residual_dtype, in.residual) - per_channel(in.residual_affine.mean);
      partial.Add(kRoundsSums && rounds_residual ? 3 : 2, channel, lanes,
                  SumOfProducts(summed, centred));
    }
    if (dresidual) {
      if (in.residual_affine.mean) g = g * per_channel(in.residual_affine.scale);
      Store(in.residual_dtype, dresidual, rows, channel, g, lanes);
    }
  };
  ForEachBlockStrip(call.extent.channels, block, body);
}

void NormaliseBackward(const NormaliseBackwardCall& call, const RowBlock& block) {
  if (call.has_extras() || !IsInline(call.activation)) {
    call.sums.rounded ? NormaliseBackwardBlock<true, true>(call, block)
                      : NormaliseBackwardBlock<true, false>(call, block);
  } else {
    call.sums.rounded ? NormaliseBackwardBlock<false, true>(call, block)
                      : NormaliseBackwardBlock<false, false>(call, block);
  }
}

}  // namespace
}  // namespace jax_fused::cpu
