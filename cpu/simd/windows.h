// Walking over the windows of a staged Winograd plane.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/vec.h"

namespace jax_fused::cpu {
namespace {

inline const float* PixelAt(const WinogradPlane& plane, int row, int column) {
  return plane.pixels + row * plane.row_pitch + int64_t{column} * plane.pixel_pitch;
}

inline Rectangle Overlap(const Rectangle& a, const Rectangle& b) {
  return {a.top > b.top ? a.top : b.top, Least(a.bottom, b.bottom),
          a.left > b.left ? a.left : b.left, Least(a.right, b.right)};
}

// Calls `body(outputs, shared)` for each 2x2 outputs, with the pixels that all their windows hold.
// One look at those usually settles all four. Groups start at odd outputs, since behind a pixel of
// padding the others would share four copies of one pixel of an upsampled image.
template <typename Body>
void ForEachWindowGroup(const WinogradPlane& plane, Body body) {
  for (int row = 0; row <= plane.height; row += 2) {
    for (int column = 0; column <= plane.width; column += 2) {
      body(Rectangle{row - 1, row + 1, column - 1, column + 1},
           Rectangle{row, row + plane.window - 1, column, column + plane.window - 1});
    }
  }
}

// Calls `body(window, tile, place)` for those of `outputs` that the plane has.
template <typename Body>
void ForEachWindow(const WinogradPlane& plane, Rectangle outputs, Body body) {
  constexpr unsigned kTile = kWinogradTile;
  const int across = (plane.width - 1) / kTile + 1;
  outputs = Overlap(outputs, {0, plane.height, 0, plane.width});
  for (int row = outputs.top; row < outputs.bottom; ++row) {
    for (int column = outputs.left; column < outputs.right; ++column) {
      body(Rectangle{row, row + plane.window, column, column + plane.window},
           row / kTile * across + column / kTile, row % kTile * kTile + column % kTile);
    }
  }
}

}  // namespace
}  // namespace jax_fused::cpu
