#include "cpu/conv/winograd_view.h"

#include <utility>

namespace jax_fused::cpu {
namespace {

// Cropping and wide padding are rare, and leave whole rows with nothing to compute.
bool HasPlainPadding(const Axis& axis) {
  const auto [input, output] =
      axis.transposed ? std::pair(axis.target, axis.source) : std::pair(axis.source, axis.target);
  const int reach = (axis.taps - 1) * axis.dilation;
  const int high = (output - 1) * axis.stride + reach + 1 - input - axis.pad;
  return axis.pad >= 0 && high > -axis.stride && std::max(axis.pad, high) <= reach;
}

// The later of the two taps of a transposed phase, which reads the earlier source.
int LastTapOf(const Axis& axis, int phase) { return axis.Phase(3) == phase ? 3 : 2; }

Axis OnLattices(Axis axis) {
  axis.lattice = axis.source_lattice = std::exchange(axis.dilation, 1);
  axis.skew = 1;
  axis.origin = std::exchange(axis.pad, 0) * (axis.transposed ? 1 : -1);
  return axis;
}

Axis OnHalves(const Axis& axis) {
  Axis half = {axis.source, axis.target, 3, 1, 1, 0, false};
  (axis.transposed ? half.lattice : half.source_lattice) = 2;
  half.origin = axis.transposed ? axis.Shift(LastTapOf(axis, 0)) : -axis.pad;
  half.skew = axis.transposed ? axis.Shift(LastTapOf(axis, 1)) - half.origin : 1;
  return half;
}

// The places of a staged plane, from the first to the one after the last, that hold the source.
std::pair<int, int> PlacesInside(const Axis& axis, int first, int size, int residue) {
  const int places = size + axis.taps - 1;
  if (axis.padding_mode != PaddingMode::kZeros) return {0, places};
  const int64_t source = int64_t{first + axis.lowest_shift()} * axis.source_lattice +
                         residue * axis.skew + axis.origin;
  const auto places_below = [&](int64_t limit) {
    return static_cast<int>(
        std::clamp<int64_t>(CeilDiv(limit - source, axis.source_lattice), 0, places));
  };
  return {places_below(0), places_below(axis.source)};
}

}  // namespace

std::optional<WinogradView> WinogradView::Of(const Gather& gather) {
  constexpr int kMostDepthTaps = 7, kMostChannels = 4096;  // These bound a thread's scratch.
  const auto& [depth, height, width] = gather.axes;
  const auto both = [&](auto holds) { return holds(gather.axes[1]) && holds(gather.axes[2]); };
  if (gather.groups > 1 || std::max(gather.inputs, gather.outputs) > kMostChannels ||
      depth.taps > kMostDepthTaps || depth.stride != 1 || (depth.dilation != 1 && depth.taps > 1) ||
      !both(HasPlainPadding)) {
    return {};
  }
  Gather planes = gather;
  if (both([](const Axis& axis) {
        return axis.taps == 3 && axis.stride == 1 && axis.dilation <= axis.target;
      })) {
    planes.axes = {depth, OnLattices(height), OnLattices(width)};
    return WinogradView{planes, planes, 3};
  }
  // A plane is staged a pixel beyond what a 2x2 window reads, which only zeros can always fill.
  const auto halves = [](const Axis& axis) {
    return axis.taps == 4 && axis.stride == 2 && axis.dilation == 1 && axis.target > 1 &&
           axis.padding_mode == PaddingMode::kZeros;
  };
  if (!both(halves) || std::max({depth.taps, depth.source, depth.target}) > 1 || depth.pad != 0)
    return {};
  planes.axes = {Axis::Identity(1), OnHalves(height), OnHalves(width)};
  if (!height.transposed) planes.axes[0].taps = 4;
  return WinogradView{planes, gather, 2};
}

int WinogradView::Next(int point) const {
  do point = (point + 1) % kWinogradPoints;
  while (!Uses(point));
  return point;
}

int WinogradView::KernelTap(int variant, int depth_tap, int plane_tap) const {
  const bool transposed = direct.axes[1].transposed;
  if (window == 3)
    return depth_tap * kPlaneTaps + (transposed ? kPlaneTaps - 1 - plane_tap : plane_tap);
  const int row = plane_tap / 3, column = plane_tap % 3;
  if (row == 2 || column == 2) return -1;
  if (!transposed) return 4 * (2 * row + depth_tap / 2) + 2 * column + depth_tap % 2;
  return 4 * (LastTapOf(direct.axes[1], variant / 2) - 2 * row) +
         LastTapOf(direct.axes[2], variant % 2) - 2 * column;
}

int WinogradView::DepthTapOf(int kernel_tap) const {
  return window == 3 ? kernel_tap / kPlaneTaps : 2 * (kernel_tap / 4 % 2) + kernel_tap % 2;
}

Rectangle WinogradView::ImageIn(const Box& plane) const {
  const auto inside = [&](int i) {
    return PlacesInside(planes.axes[i - 1], plane.first[i], plane.size[i], plane.residue[i]);
  };
  const auto [top, bottom] = inside(2);
  const auto [left, right] = inside(3);
  return {top, bottom, left, right};
}

}  // namespace jax_fused::cpu
