#include "cpu/conv/winograd_doubts.h"

#include "cpu/conv/winograd.h"

namespace jax_fused::cpu {
namespace {

// A quarter of what a 3x3 window has on even data, and of what a 2x2 one has.
constexpr float kLeastShareOfTile = 1.0f / 16, kLeastShareOfSmallTile = 1.0f / 25;
constexpr float kSpareFill = 2;  // One term alone may be small by chance.
// The products of these leave room for the transforms' factors and for a sum over all the inputs.
constexpr float kLeastPeak = 0x1p-56f, kMostPeak = 0x1p60f;
constexpr float kLeastWeightPeak = 0x1p-40f, kMostWeightPeak = 0x1p30f;
// In peaks. With less, a few weights set the rounding of outputs in which they meet only zeros.
constexpr float kLeastWeightMass = 8;
// A piece counts its significant weights by its own peak, which must be near the output's.
constexpr float kLeastShareOfPeak = 1.0f / 32;
constexpr float kNoWidthNeeded = -1;

float FillNeededBy(const WinogradView& view, std::span<const WeightMagnitudes> pieces, int column) {
  const int depth_taps = view.planes.axes[0].taps;
  float mass = 0, peak = 0;
  for (const WeightMagnitudes& piece : pieces) {
    mass += piece.mass[column];
    peak = std::max(peak, piece.peak[column]);
  }
  if (mass == 0) return kSpareFill;
  if (!(mass >= kLeastWeightMass * peak) || peak < kLeastWeightPeak || peak > kMostWeightPeak) {
    return kNoFillIsEnough;
  }
  // What lies under a tap of zeros, as in a causal mask, must not change even the rounding.
  const size_t per_depth_tap = pieces.size() / depth_taps;
  for (size_t first = 0; first < pieces.size(); first += per_depth_tap) {
    for (int tap = 0; tap < kPlaneTaps; ++tap) {
      if (view.KernelTap(0, 0, tap) < 0) continue;
      const auto is_zero = [&](const auto& piece) { return piece.tap_peaks[tap][column] == 0; };
      if (std::ranges::all_of(pieces.subspan(first, per_depth_tap), is_zero)) {
        return kNoFillIsEnough;
      }
    }
  }
  const int weights = depth_taps * view.window * view.window * view.planes.inputs;
  int negligible = weights;
  for (const WeightMagnitudes& piece : pieces) {
    if (piece.peak[column] >= kLeastShareOfPeak * peak) negligible -= piece.significant[column];
  }
  // Even dense normal data fills only about a quarter of a window.
  return 4 * negligible > weights ? kNoFillIsEnough : negligible + kSpareFill;
}

float WidthNeededBy(std::span<const WeightMagnitudes> pieces, int column) {
  float width = 0, mass = 0;
  for (const WeightMagnitudes& piece : pieces) {
    width = std::max(width, piece.width[column]);
    mass += piece.mass[column];
  }
  return mass == 0 ? kNoWidthNeeded : kExactWidth - width;
}

}  // namespace

Needs NeedsOf(const WinogradView& view, std::span<const WeightMagnitudes> pieces, int columns) {
  Needs needs = {0, kNoWidthNeeded};
  for (int i = 0; i < columns; ++i) {
    needs.fill = std::max(needs.fill, FillNeededBy(view, pieces, i));
    needs.width = std::max(needs.width, WidthNeededBy(pieces, i));
  }
  return needs;
}

void FindDoubts(const TileMagnitudes* tiles, const TileWidths* widths, const WinogradView& view,
                const Sizes& size, const Needs& needs, std::vector<Doubt>& doubts) {
  constexpr int kWindows = kWinogradTile * kWinogradTile;
  const int depth_taps = view.planes.axes[0].taps;
  const float least_share = view.window == 3 ? kLeastShareOfTile : kLeastShareOfSmallTile;
  const int plane_tiles = PlaneTiles(size);
  doubts.clear();
  for (int top = 0; top < size[2]; top += kWinogradTile) {
    for (int left = 0; left < size[3]; left += kWinogradTile, ++tiles) {
      TileMagnitudes tile = *tiles;
      float* const masses = tile.window_masses;
      for (int tap = 1; tap < depth_taps; ++tap) {
        const TileMagnitudes& deeper = tiles[tap * plane_tiles];
        for (int i = 0; i < kWindows; ++i) masses[i] += deeper.window_masses[i];
        tile.mass += deeper.mass;
        tile.peak = std::max(tile.peak, deeper.peak);
        tile.varied |= deeper.varied;
        tile.padded_rows |= deeper.padded_rows;
        tile.padded_columns |= deeper.padded_columns;
      }
      float window_widths[kWindows] = {};
      int narrow_windows = 0;
      if (needs.width >= 0) {
        for (int tap = 0; tap < depth_taps; ++tap) {
          const float* const own = widths[tap * plane_tiles].windows;
          for (int i = 0; i < kWindows; ++i) window_widths[i] = std::max(window_widths[i], own[i]);
        }
        for (int i = 0; i < kWindows; ++i) narrow_windows += window_widths[i] <= needs.width;
        ++widths;
      }
      const float least_mass = least_share * tile.mass;  // A NaN fails every comparison.
      const bool in_range = tile.peak >= kLeastPeak && tile.peak <= kMostPeak;
      // This shortcut asks for a little more than the rule, so that rounding cannot overrule it.
      const float ample = std::max(least_mass, (needs.fill + 1) * tile.peak);
      int ample_windows = 0;
      for (int i = 0; i < kWindows; ++i) ample_windows += masses[i] >= ample;
      const bool all_varied = tile.varied == (1 << kWindows) - 1;
      if (in_range && ample_windows == kWindows && !narrow_windows && all_varied) continue;

      for (int row = top; row < std::min(top + kWinogradTile, size[2]); ++row) {
        for (int column = left; column < std::min(left + kWinogradTile, size[3]); ++column) {
          const int place = (row - top) * kWinogradTile + column - left;
          const float mass = masses[place];
          const bool flat = !(tile.varied >> place & 1);
          const Doubt doubt = {
              .row = row,
              .column = column,
              .fill = in_range && mass >= least_mass && !flat ? mass / tile.peak : 0,
              .width = window_widths[place],
              .blank = mass == 0,
              .flat_across = flat && !(tile.padded_columns >> place & 1),
              .flat_down = flat && !(tile.padded_rows >> place & 1)};
          if (doubt.Fails(needs)) doubts.push_back(doubt);
        }
      }
    }
  }
}

}  // namespace jax_fused::cpu
