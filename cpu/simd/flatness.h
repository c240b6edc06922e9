// Finding the windows whose pixels, zero padding aside, are all the same.
#pragma once

#include "cpu/simd/windows.h"

namespace jax_fused::cpu {
namespace {

// The last pixel goes first, as the least likely to equal the first.
inline bool IsFlat(const WinogradPlane& plane, const Rectangle& pixels) {
  for (int row = pixels.bottom - 1; row >= pixels.top; --row) {
    for (int column = pixels.right - 1; column >= pixels.left; --column) {
      const float* const first = PixelAt(plane, pixels.top, pixels.left);
      const float* const other = PixelAt(plane, row, column);
      for (int channel = 0; other != first && channel < plane.channels; channel += kLanes) {
        if (ToBits(Load(first + channel) != Load(other + channel))) return false;
      }
    }
  }
  return true;
}

[[gnu::flatten]] void FindFlatWindows(const WinogradPlane& plane_in, const Rectangle& image_in,
                                      bool with_corners, TileMagnitudes* tiles) {
  const WinogradPlane plane = plane_in;
  const Rectangle image = image_in;
  ForEachWindowGroup(plane, [&](const Rectangle& outputs, const Rectangle& shared) {
    const Rectangle held = Overlap(shared, image);
    if (held.top < held.bottom && held.left < held.right &&
        ToBits(Load(PixelAt(plane, held.top, held.left)) !=
               Load(PixelAt(plane, held.bottom - 1, held.right - 1)))) {
      return;
    }
    ForEachWindow(plane, outputs, [&](const Rectangle& window, int tile, int place) {
      const bool padded_rows = window.top < image.top || window.bottom > image.bottom;
      const bool padded_columns = window.left < image.left || window.right > image.right;
      const bool blank = tiles[tile].window_masses[place] == 0;
      if (!blank && padded_rows && padded_columns && !with_corners) return;
      if (!blank && !IsFlat(plane, Overlap(window, image))) return;
      tiles[tile].varied &= ~(1 << place);
      tiles[tile].padded_rows |= padded_rows << place;
      tiles[tile].padded_columns |= padded_columns << place;
    });
  });
}

}  // namespace
}  // namespace jax_fused::cpu
