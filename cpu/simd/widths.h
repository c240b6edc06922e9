// The widths from which Winograd's guards tell that plain products would be exact.
#pragma once

#include "cpu/simd/magnitudes.h"
#include "cpu/simd/windows.h"

namespace jax_fused::cpu {
namespace {

// The width of the values that each lane has seen.
class WidthMeter {
 public:
  void Add(Vec v) {
    const Vec magnitude = Magnitude(v);
    const Words bits = Words(magnitude);
    const Vec higher_bits = KeepWhere((bits << 9) != 0, Vec(bits & (bits - 1)));
    const Words below = Words(magnitude - higher_bits) - 1;  // A zero wraps round, and never wins.
    below_lowest_bit_ = below < below_lowest_bit_ ? below : below_lowest_bit_;
    peak_ = Larger(peak_, magnitude);
  }

  // A float's bits are its logarithm, up to a tenth too small.
  Vec widths() const {
    const Ints difference = Ints(Words(peak_) - (below_lowest_bit_ + 1));
    return Magnitude(__builtin_convertvector(difference, Vec) * 0x1p-23f);
  }

 private:
  Vec peak_ = {};
  Words below_lowest_bit_ = ~Words{};
};

// That of the widest of the first `channels`, or of any that is over `enough`.
inline float WidthOf(const WinogradPlane& plane, const Rectangle& pixels, int channels,
                     float enough) {
  Vec widths = {};
  for (int channel = 0; channel < channels && !ToBits(widths > enough); channel += kLanes) {
    WidthMeter meter;
    for (int row = pixels.top; row < pixels.bottom; ++row) {
      for (int column = pixels.left; column < pixels.right; ++column) {
        meter.Add(Load(PixelAt(plane, row, column) + channel));
      }
    }
    widths = Larger(widths, meter.widths());
  }
  return LargestLane(widths);
}

// A quick proof that some channel of a 2x2 square has a width of over `bits`, which is below 23.
// Adding 2^(23 - bits) times its peak rounds a value to that many bits.
inline bool HasLowerBits(const WinogradPlane& plane, const Rectangle& square, int bits) {
  const float* const first = PixelAt(plane, square.top, square.left);
  const Offsets<4> pixels = {
      {0, plane.pixel_pitch, plane.row_pitch, plane.row_pitch + plane.pixel_pitch}};
  const auto lost_bits = [&](int channel) {
    Strip<4> v = Map([&](int64_t at) { return Magnitude(Load(first + channel + at)); }, pixels);
    const Vec peak = Larger(Larger(v.row[0], v.row[1]), Larger(v.row[2], v.row[3]));
    const Vec large = Vec(Ints(peak) & 0x7f800000) * static_cast<float>(1 << (23 - bits));
    const auto lost = Map([&](Vec u) { return Ints(u + large - large) ^ Ints(u); }, v);
    return lost.row[0] | lost.row[1] | lost.row[2] | lost.row[3];
  };
  // A line of channels nearly always shows it, so the branch is well predicted.
  for (int channel = 0; channel < plane.channels; channel += kLineFloats) {
    Ints lost = {};
    JAX_FUSED_UNROLL
    for (int i = 0; i < kLineFloats; i += kLanes) {
      if (channel + i < plane.channels) lost |= lost_bits(channel + i);
    }
    if (ToBits(lost != 0)) return true;
  }
  return false;
}

[[gnu::flatten]] void MeasureWindowWidths(const WinogradPlane& plane_in, float enough,
                                          TileWidths* tiles) {
  const WinogradPlane plane = plane_in;
  const int bits = enough;
  const int count =
      ((plane.height - 1) / kWinogradTile + 1) * ((plane.width - 1) / kWinogradTile + 1);
  for (int tile = 0; tile < count; ++tile) {
    for (float& width : tiles[tile].windows) width = bits + 1;  // What the quick proof shows.
  }
  ForEachWindowGroup(plane, [&](const Rectangle& outputs, const Rectangle& shared) {
    const bool has_square = plane.window == 3;
    if (has_square && bits < 23 && HasLowerBits(plane, shared, bits)) return;
    const float width = has_square ? WidthOf(plane, shared, kLanes, enough) : 0;
    ForEachWindow(plane, outputs, [&](const Rectangle& window, int tile, int place) {
      tiles[tile].windows[place] =
          width > enough ? width : WidthOf(plane, window, plane.channels, enough);
    });
  });
}

[[gnu::flatten]] void MeasureWeightWidths(const WinogradWeights& weights_in, int columns,
                                          WeightMagnitudes* result) {
  const WinogradWeights weights = weights_in;
  for (int column = 0; column < columns; column += kLanes) {
    const Ints has_weights = Load(result->peak + column) != 0;
    Vec widths = {};
    for (int i = column; i < weights.count && ToBits(has_weights & (widths <= kExactWidth));
         i += columns) {
      WidthMeter meter;
      JAX_FUSED_UNROLL
      for (int tap = 0; tap < kPlaneTaps; ++tap) {
        meter.Add(Load(weights.taps + tap * weights.tap_pitch + i));
      }
      widths = Larger(widths, meter.widths());
    }
    Store(result->width + column, widths);
  }
}

[[gnu::flatten]] void MeasureChannelWidths(const float* values, const int* offsets, int pixels,
                                           int channels, float* widths, int* nonzeros) {
  for (int channel = 0; channel < channels; channel += kLanes) {
    WidthMeter meter;
    Ints count = {};
    for (int pixel = 0; pixel < pixels; ++pixel) {
      const Vec v = Load(values + offsets[pixel] + channel);
      meter.Add(v);
      count -= v != 0;
    }
    Store(widths + channel, meter.widths());
    WriteAs(nonzeros + channel, count);
  }
}

}  // namespace
}  // namespace jax_fused::cpu
