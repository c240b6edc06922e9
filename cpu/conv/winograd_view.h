// A convolution, seen as the dense stride-1 planes that Winograd's transforms take.
//
// Taking every second pixel, or every dth, gives a lattice, which is an image of its own.
//
//   - A 3x3 window with dilation d is a plain 3x3 window on each of the d x d lattices.
//   - A 4x4 window with stride 2 is a 2x2 window on each of the four lattices of its input. Those
//     are summed, just as the planes of a 3D window are.
//   - Transposed, each of the four lattices of its targets has a 2x2 window with taps of its own.
//
// A 2x2 window is a 3x3 one whose last taps are zero, so the last row and column of points drop
// out.
#pragma once

#include <optional>

#include "cpu/conv/gather.h"
#include "cpu/kernels.h"

namespace jax_fused::cpu {

struct WinogradView {
  // Empty if the algorithm does not apply.
  static std::optional<WinogradView> Of(const Gather& gather);

  int span() const { return kWinogradTile + window - 1; }
  bool Uses(int point) const {
    return point / kWinogradSpan < span() && point % kWinogradSpan < span();
  }
  // The point that is used after this one, or the first after the last.
  int Next(int point) const;
  bool sums_lattices() const { return window == 2 && !direct.axes[1].transposed; }

  // A variant is a set of taps, and each box uses one.
  int variants() const { return window == 2 && direct.axes[1].transposed ? 4 : 1; }
  int VariantOf(const Box& box) const {
    return variants() > 1 ? 2 * box.residue[2] + box.residue[3] : 0;
  }
  // The kernel's tap for one of a plane's 3x3, or -1 where that is zero.
  int KernelTap(int variant, int depth_tap, int plane_tap) const;
  int DepthTapOf(int kernel_tap) const;

  // The pixels of a staged plane that are not zero padding.
  Rectangle ImageIn(const Box& plane) const;
  // Whether several outputs of a sample hold the padding of one corner, and use the same taps.
  bool repeats_corners() const {
    return window == 3 && (planes.lattices() > 1 || planes.axes[0].target > 1);
  }

  Gather planes;  // What is staged, transformed and cut into boxes.
  Gather direct;  // What direct products take, for the same boxes.
  int window;     // Along the height and the width of a plane.
};

}  // namespace jax_fused::cpu
