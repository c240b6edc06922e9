// The magnitudes from which Winograd's guards tell an accurate result from a doubtful one.
//
// Inputs and weights are measured in scratch that has just been staged, which adds no memory
// traffic.
#pragma once

#include "cpu/simd/strips.h"

namespace jax_fused::cpu {
namespace {

using Quad = float __attribute__((vector_size(16)));

inline Vec Magnitude(Vec v) { return Vec(Ints(v) & 0x7fffffff); }

// Of two magnitudes. Their bits have the same order, with NaN above infinity.
template <typename Floats>
Floats Larger(Floats a, Floats b) {
  using Bits = decltype(a < b);
  return Floats(Bits(a) < Bits(b) ? Bits(b) : Bits(a));
}

// Combines every fourth lane.
template <typename Combine>
Quad FoldToQuad(Vec v, Combine combine) {
#if JAX_FUSED_LANES == 16
  return combine(
      combine(__builtin_shufflevector(v, v, 0, 1, 2, 3), __builtin_shufflevector(v, v, 4, 5, 6, 7)),
      combine(__builtin_shufflevector(v, v, 8, 9, 10, 11),
              __builtin_shufflevector(v, v, 12, 13, 14, 15)));
#elif JAX_FUSED_LANES == 8
  return combine(__builtin_shufflevector(v, v, 0, 1, 2, 3),
                 __builtin_shufflevector(v, v, 4, 5, 6, 7));
#else
  static_cast<void>(combine);
  return v;
#endif
}

inline Quad SumsOfLanes(const Strip<4>& vectors) {
  const auto add = [](Quad a, Quad b) { return a + b; };
  const auto add_pairs = [](Quad a, Quad b) {
    return __builtin_shufflevector(a, b, 0, 2, 4, 6) + __builtin_shufflevector(a, b, 1, 3, 5, 7);
  };
  const auto quads = Map([&](Vec v) { return FoldToQuad(v, add); }, vectors);
  return add_pairs(add_pairs(quads.row[0], quads.row[1]), add_pairs(quads.row[2], quads.row[3]));
}

inline float LargestLane(Vec v) {
  Quad quad = FoldToQuad(v, [](Quad a, Quad b) { return Larger(a, b); });
  quad = Larger(quad, __builtin_shufflevector(quad, quad, 2, 3, 0, 1));
  return Larger(quad, __builtin_shufflevector(quad, quad, 1, 0, 3, 2))[0];
}

// A square of 2x2 pixels. Neighbouring tiles overlap by whole squares, so each is measured once.
struct Square {
  Vec peaks;    // Its peak is the largest lane.
  Quad masses;  // Of each pixel, in row-major order.
};
static_assert(sizeof(Square) <= kSquareFloats * sizeof(float));

// Pixels beyond the plane repeat its last ones, as they do in the input transform.
inline void MeasureSquares(const WinogradPlane& plane, int top, int count, Square* squares) {
  const int64_t upper = Least(top, plane.height + 1) * plane.row_pitch;
  const int64_t lower = Least(top + 1, plane.height + 1) * plane.row_pitch;
  for (int i = 0; i < count; ++i) {
    const int64_t left = int64_t{Least(2 * i, plane.width + 1)} * plane.pixel_pitch;
    const int64_t right = int64_t{Least(2 * i + 1, plane.width + 1)} * plane.pixel_pitch;
    const Offsets<4> pixels = {{upper + left, upper + right, lower + left, lower + right}};
    const auto magnitudes = [&](int64_t channel) {
      return Map(Magnitude, Load(DType::kF32, plane.pixels, pixels, channel, AllLanes{}));
    };
    const auto largest = [](const Strip<4>& v) {
      return Larger(Larger(v.row[0], v.row[1]), Larger(v.row[2], v.row[3]));
    };
    Strip<4> masses = magnitudes(0);
    Vec peaks = largest(masses);
    for (int64_t channel = kLanes; channel < plane.channels; channel += kLanes) {
      const Strip<4> next = magnitudes(channel);
      masses = masses + next;
      peaks = Larger(peaks, largest(next));
    }
    squares[i].peaks = peaks;
    squares[i].masses = SumsOfLanes(masses);
  }
}

[[gnu::flatten]] void MeasureTiles(const WinogradPlane& plane_in, float* scratch,
                                   TileMagnitudes* tiles) {
  const WinogradPlane plane = plane_in;
  const int across = (plane.width - 1) / kWinogradTile + 1, count = 2 * across + 1;
  const bool is_wide = plane.window == 3;
  Square* const first = reinterpret_cast<Square*>(scratch);
  Square* rows[3] = {first, first + count, first + 2 * count};
  MeasureSquares(plane, 0, count, rows[2]);
  for (int top = 0; top < plane.height; top += kWinogradTile) {
    Square* const spare = rows[0];
    rows[0] = rows[2];
    rows[2] = spare;
    MeasureSquares(plane, top + 2, count, rows[1]);
    MeasureSquares(plane, top + 4, count, rows[2]);
    for (int tile = 0; tile < across; ++tile, ++tiles) {
      Vec peaks = {};
      Quad
          runs[kWinogradSpan];  // For each row, the masses of a window's width from each column on.
      float row_masses[kWinogradSpan];
      JAX_FUSED_UNROLL
      for (int i = 0; i < 3; ++i) {
        const Square* squares = rows[i] + 2 * tile;
        peaks = Larger(Larger(peaks, squares[0].peaks), Larger(squares[1].peaks, squares[2].peaks));
        const auto add_up = [&](int row, Quad from_first, Quad from_third) {
          const Quad twos =
              from_first + __builtin_shufflevector(from_first, from_third, 1, 2, 5, 6);
          runs[row] = is_wide ? twos + from_third : twos;
          row_masses[row] = runs[row][0] + runs[row][3] + (is_wide ? 0 : from_third[0]);
        };
        const Quad a = squares[0].masses, b = squares[1].masses, c = squares[2].masses;
        add_up(2 * i, __builtin_shufflevector(a, b, 0, 1, 4, 5),
               __builtin_shufflevector(b, c, 0, 1, 4, 5));
        add_up(2 * i + 1, __builtin_shufflevector(a, b, 2, 3, 6, 7),
               __builtin_shufflevector(b, c, 2, 3, 6, 7));
      }
      tiles->mass = row_masses[4] + (is_wide ? row_masses[5] : 0);
      JAX_FUSED_UNROLL
      for (int i = 0; i < kWinogradTile; ++i) {
        WriteAs(tiles->window_masses + i * kWinogradTile,
                runs[i] + runs[i + 1] + (is_wide ? runs[i + 2] : Quad{}));
        tiles->mass += row_masses[i];
      }
      tiles->peak = LargestLane(peaks);
      tiles->varied = 0xffff;  // Until found flat.
    }
  }
}

[[gnu::flatten]] void MeasureWeights(const WinogradWeights& weights_in, int columns,
                                     WeightMagnitudes* result) {
  const WinogradWeights weights = weights_in;
  for (int column = 0; column < columns; column += kLanes) {
    const auto taps_at = [&](int i) {
      return Generate(Count<kPlaneTaps>{}, [&](int tap) {
        return Magnitude(Load(weights.taps + tap * weights.tap_pitch + i));
      });
    };
    Strip<kPlaneTaps> tap_peaks = {};
    Vec mass = {}, peak = {};
    for (int i = column; i < weights.count; i += columns) {
      const auto taps = taps_at(i);
      tap_peaks = Map(Larger<Vec>, tap_peaks, taps);
      mass += Sum(taps);
    }
    JAX_FUSED_UNROLL
    for (int tap = 0; tap < kPlaneTaps; ++tap) {
      Store(result->tap_peaks[tap] + column, tap_peaks.row[tap]);
      peak = Larger(peak, tap_peaks.row[tap]);
    }
    const Ints limit = Ints(peak * kNegligibleWeight);
    Ints others = {};
    for (int i = column; i < weights.count; i += columns) {
      const auto taps = taps_at(i);
      JAX_FUSED_UNROLL
      for (int tap = 0; tap < kPlaneTaps; ++tap) others -= Ints(taps.row[tap]) > limit;
    }
    Store(result->peak + column, peak);
    Store(result->mass + column, mass);
    WriteAs(result->significant + column, others);
  }
}

[[gnu::flatten]] bool MarkSmall(const float* values, float scale, const float* limits, int count,
                                uint64_t* marks) {
  constexpr int kPanel = kLanes * kTileVectors, kFloatsAhead = 32 * kLineFloats;
  Vec peak = {};
  for (int first = 0; first < count; first += kPanel) {
    uint64_t small = 0;
    const auto mark = [&](int64_t i, auto lanes) {
      if (i % kLineFloats == 0) __builtin_prefetch(values + first + i + kFloatsAhead);
      const Vec magnitude = Magnitude(Load(values + first + i, lanes));
      const Vec scaled = magnitude * scale, limit = Load(limits + first + i, lanes);
      small |= uint64_t{ToBits(~(scaled * scaled > limit) & (limit != 0))} << i;
      peak = Larger(peak, magnitude);
    };
    if (count - first >= kPanel) {
      JAX_FUSED_UNROLL
      for (int i = 0; i < kPanel; i += kLanes) mark(i, AllLanes{});
    } else {
      ForEachVector(count - first, mark);
    }
    *marks++ = small;
  }
  return ToBits(peak < __builtin_inff()) == (1u << kLanes) - 1;
}

}  // namespace
}  // namespace jax_fused::cpu
