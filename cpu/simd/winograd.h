// The transforms of Winograd's F(4x4, 3x3), on vectors of channels.
//
// In one dimension y = A'((G w) * (B' x)), interpolating at 0, 1, -1, 2, -2 and infinity. Its
// adjoint in w is the kernel gradient, dw = G'((A dy) * (B' x)). Two dimensions apply each matrix
// down the columns and then along the rows.
#pragma once

#include <type_traits>

#include "cpu/simd/magnitudes.h"

namespace jax_fused::cpu {
namespace {

// B'. Differences come first, so an image's offset reaches one point alone.
inline Strip<6> InputLine(const Strip<6>& line) {
  const auto& x = line.row;
  const Vec outer_even = x[4] - x[2], outer_odd = x[3] - x[1];
  const Vec inner_even = Fma(-4, x[2], x[4]), inner_odd = Fma(-4, x[1], x[3]);
  return {{Fma(4, x[0] - x[2], outer_even), inner_even + inner_odd, inner_even - inner_odd,
           Fma(2, outer_odd, outer_even), Fma(-2, outer_odd, outer_even),
           Fma(-4, outer_odd, x[5] - x[3])}};
}

// A'.
inline Strip<4> OutputLine(const Strip<6>& line) {
  const auto& m = line.row;
  const Vec near_sum = m[1] + m[2], near_difference = m[1] - m[2];
  const Vec far_sum = m[3] + m[4], far_difference = m[3] - m[4];
  return {{m[0] + near_sum + far_sum, Fma(2, far_difference, near_difference),
           Fma(4, far_sum, near_sum), Fma(8, far_difference, near_difference) + m[5]}};
}

// A.
inline Strip<6> OutputAdjointLine(const Strip<4>& line) {
  const auto& y = line.row;
  const Vec near_even = y[0] + y[2], near_odd = y[1] + y[3];
  const Vec far_even = Fma(4, y[2], y[0]), far_odd = Fma(4, y[3], y[1]);
  return {{y[0], near_even + near_odd, near_even - near_odd, Fma(2, far_odd, far_even),
           Fma(-2, far_odd, far_even), y[3]}};
}

// G.
inline Strip<6> WeightsLine(const Strip<3>& line) {
  const auto& w = line.row;
  const Vec near = (w[0] + w[2]) * (-1.0f / 6), far = Fma(4, w[2], w[0]) * (1.0f / 24);
  return {{w[0] * 0.25f, Fma(-1.0f / 6, w[1], near), Fma(1.0f / 6, w[1], near),
           Fma(1.0f / 12, w[1], far), Fma(-1.0f / 12, w[1], far), w[2]}};
}

// G'.
inline Strip<3> WeightsAdjointLine(const Strip<6>& line) {
  const auto& u = line.row;
  const Vec near_sum = u[1] + u[2], far_sum = u[3] + u[4];
  return {{Fma(0.25f, u[0], Fma(-4, near_sum, far_sum) * (1.0f / 24)),
           Fma(2, u[2] - u[1], u[3] - u[4]) * (1.0f / 12),
           Fma(1.0f / 6, far_sum - near_sum, u[5])}};
}

// Transforms a square of vectors, which `load(row, column)` gives and `store(row, column, v)`
// takes.
template <int kIn, int kOut, Strip<kOut> (*kLine)(const Strip<kIn>&), typename Loader,
          typename Storer>
void TransformSquare(Loader load, Storer store) {
  Strip<kOut> columns[kIn];
  JAX_FUSED_UNROLL
  for (int column = 0; column < kIn; ++column) {
    columns[column] = kLine(Generate(Count<kIn>{}, [&](int row) { return load(row, column); }));
  }
  JAX_FUSED_UNROLL
  for (int row = 0; row < kOut; ++row) {
    const auto line = kLine(Generate(Count<kIn>{}, [&](int i) { return columns[i].row[row]; }));
    JAX_FUSED_UNROLL
    for (int column = 0; column < kOut; ++column) store(row, column, line.row[column]);
  }
}

// Calls `body(pixel, point, height, width)` for each vector of channels of each tile. The first two
// give addresses by row and column; the last two say how much of the plane is left.
template <typename Body>
void ForEachWinogradTile(const WinogradPlane plane, Body body) {
  float* points = plane.points;
  for (int top = 0; top < plane.height; top += kWinogradTile) {
    for (int left = 0; left < plane.width; left += kWinogradTile, points += plane.tile_pitch) {
      float* pixels = plane.pixels + top * plane.row_pitch + int64_t{left} * plane.pixel_pitch;
      for (int channel = 0; channel < plane.channels; channel += kLanes) {
        float* const first_point = points + ChannelOffset(plane.slabs, channel);
        const auto pixel = [&](int64_t row, int64_t column) {
          return pixels + channel + row * plane.row_pitch + column * plane.pixel_pitch;
        };
        const auto point = [&](int64_t row, int64_t column) {
          return first_point + (row * kWinogradSpan + column) * plane.point_pitch;
        };
        body(pixel, point, plane.height - top, plane.width - left);
      }
    }
  }
}

// Transforms the squares that `load(pixel, row, column, height, width)` gives into points.
template <int kIn, Strip<kWinogradSpan> (*kLine)(const Strip<kIn>&), typename Loader>
void TransformToPoints(const WinogradPlane& plane, Loader load) {
  // The points are more streams than the hardware's prefetcher follows.
  const int64_t ahead = plane.slabs.pitch ? plane.tile_pitch : 2 * kLineFloats;
  const Vec least_peak = Splat(plane.least_peak);
  const auto transform = [&](auto with_peaks) {
    ForEachWinogradTile(plane, [&](auto pixel, auto point, int height, int width) {
      Vec peak = {};
      TransformSquare<kIn, kWinogradSpan, kLine>(
          [&](int i, int j) {
            const Vec v = load(pixel, i, j, height, width);
            if (with_peaks) peak = Larger(peak, Magnitude(v));
            return v;
          },
          [&](int i, int j, Vec v) {
            Store(point(i, j), v);
            __builtin_prefetch(point(i, j) + ahead);
          });
      if (!with_peaks) return;
      peak = KeepWhere(peak != 0, Larger(peak, least_peak));
      Store(point(kWinogradSpan, 0), peak * peak);
    });
  };
  plane.least_peak > 0 ? transform(std::true_type{}) : transform(std::false_type{});
}

// A tile that overhangs the plane repeats its last inputs. Any values would do in exact arithmetic,
// but these keep a constant image constant.
[[gnu::flatten]] void WinogradInput(const WinogradPlane& plane) {
  TransformToPoints<6, InputLine>(plane, [](auto pixel, int i, int j, int height, int width) {
    return Load(pixel(i < 3 ? i : Least(i, height + 1), Least(j, width + 1)));
  });
}

[[gnu::flatten]] void WinogradOutput(const WinogradPlane& plane) {
  const int span = kWinogradTile + plane.window - 1;
  ForEachWinogradTile(plane, [=](auto pixel, auto point, int height, int width) {
    TransformSquare<6, 4, OutputLine>(
        [&](int i, int j) { return (i < 5 && j < 5) || span > 5 ? Load(point(i, j)) : Vec{}; },
        [&](int i, int j, Vec v) {
          if (i < height && j < width) Store(pixel(i, j), v);
        });
  });
}

[[gnu::flatten]] void WinogradOutputAdjoint(const WinogradPlane& plane) {
  TransformToPoints<4, OutputAdjointLine>(
      plane, [](auto pixel, int i, int j, int height, int width) {
        return i < height && j < width ? Load(pixel(i, j)) : Vec{};
      });
}

// Calls `body(tap, point)` for each vector; both give addresses by row and column.
template <typename Body>
void ForEachWeightVector(const WinogradWeights weights, Body body) {
  for (int i = 0; i < weights.count; i += kLanes) {
    // The points are more streams than the hardware's prefetcher follows.
    if (i % kLineFloats == 0) {
      const float* ahead = weights.points + i + 4 * kLineFloats;
      for (int p = 0; p < kWinogradPoints; ++p) __builtin_prefetch(ahead + p * weights.point_pitch);
    }
    body([&](int row,
             int column) { return weights.taps + i + (row * 3 + column) * weights.tap_pitch; },
         [&](int row, int column) {
           return weights.points + i + (row * kWinogradSpan + column) * weights.point_pitch;
         });
  }
}

[[gnu::flatten]] void WinogradWeightsForward(const WinogradWeights& weights) {
  ForEachWeightVector(weights, [](auto tap, auto point) {
    TransformSquare<3, 6, WeightsLine>([&](int i, int j) { return Load(tap(i, j)); },
                                       [&](int i, int j, Vec v) { Store(point(i, j), v); });
  });
}

[[gnu::flatten]] void WinogradWeightsAdjoint(const WinogradWeights& weights) {
  ForEachWeightVector(weights, [](auto tap, auto point) {
    TransformSquare<6, 3, WeightsAdjointLine>([&](int i, int j) { return Load(point(i, j)); },
                                              [&](int i, int j, Vec v) { Store(tap(i, j), v); });
  });
}

}  // namespace
}  // namespace jax_fused::cpu
