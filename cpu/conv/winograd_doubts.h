// Which outputs of a forward convolution or an input gradient Winograd cannot be trusted with.
//
// The mass of some values is the sum of their magnitudes, and their peak is the largest of those.
// Winograd's rounding grows with the mass of a whole tile, so an output is trusted only if
//
//   - its window has a fair share of the tile's mass, which bounds the error by the window's own;
//   - the window's fill, its mass over the tile's peak, is more than the output's negligible
//     weights could all be meeting. So some of its terms are far from zero;
//   - nothing is so large or so small that a transform could leave float32's range;
//   - the widths of its window and its weights add up to more than kExactWidth. Otherwise plain
//     products might be exact, which the transforms' sixths never are;
//   - its window is not flat. Rounding depends on the place in the tile and on the tile's other
//     pixels, and a norm would magnify that into a pattern.
//
// A verdict follows from the output's tile and its panel of weights, and so not from the threads.
#pragma once

#include <limits>
#include <span>
#include <vector>

#include "cpu/conv/winograd_view.h"
#include "cpu/kernels.h"

namespace jax_fused::cpu {

// The fill asked for by weights that Winograd must not be used with at all.
inline constexpr float kNoFillIsEnough = std::numeric_limits<float>::infinity();

// What a panel of outputs asks of a window.
struct Needs {
  float fill;
  float width;  // To be exceeded. It is negative if the weights are wide enough by themselves.
};

// For a panel of `columns` outputs. `pieces` cover its weights, with an equal number for each depth
// tap in turn.
Needs NeedsOf(const WinogradView& view, std::span<const WeightMagnitudes> pieces, int columns);

struct Doubt {
  bool Fails(const Needs& needs) const { return fill < needs.fill || width <= needs.width; }

  int row, column;  // In a plane of a box.
  float fill;       // Zero if the window fails whatever the weights are.
  float width;
  bool blank;  // Whether the window holds only zeros.
  // Whether it is flat, with no padding along that axis. Two such neighbours hold the same values.
  bool flat_across, flat_down;
};

// Lists the outputs of a plane of `size` that fail `needs`. `tiles` and `widths` describe the
// planes of sources that it reads, one after the other. `widths` is read only if some width is
// needed.
void FindDoubts(const TileMagnitudes* tiles, const TileWidths* widths, const WinogradView& view,
                const Sizes& size, const Needs& needs, std::vector<Doubt>& doubts);

}  // namespace jax_fused::cpu
