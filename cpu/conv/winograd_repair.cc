#include "cpu/conv/winograd_repair.h"

#include <utility>

#include "cpu/conv/blocking.h"

namespace jax_fused::cpu {

Repair::Repair(const Kernels& kernels, const Convolution& problem, const WinogradView& view,
               const Sizes& size, int columns, float* weights)
    : kernels_(kernels),
      problem_(problem),
      view_(view),
      columns_(columns),
      plane_pixels_(size[2] * size[3]),
      depth_(view.direct.taps() / view.variants() * view.direct.inputs),
      patch_(view.direct, {1, 1, size[2], size[3]},
             ChannelLayout::Rows(view.direct.inputs, kernels.lanes, true)),
      panels_(CeilDiv(view.direct.outputs, columns) * view.variants()) {
  for (Panel& panel : panels_)
    panel.weights = std::exchange(weights, weights + int64_t{depth_} * columns);
}

const Repair::Panel& Repair::Packed(int variant, int output) {
  const Gather& gather = view_.direct;
  Panel& panel = panels_[output / columns_ * view_.variants() + variant];
  const std::lock_guard lock(panel.packing);
  if (!panel.depth_offsets.empty()) return panel;
  panel.depth_offsets.reserve(depth_);
  const int outputs = std::min(columns_, gather.outputs - output);
  for (int i = 0; i < view_.planes.taps(); ++i) {
    const int tap = view_.KernelTap(variant, i / kPlaneTaps, i % kPlaneTaps);
    if (tap < 0) continue;
    problem_.weights.Copy(kernels_, {0, tap, 0, gather.inputs, output, outputs}, true,
                          panel.weights + panel.depth_offsets.size() * columns_, columns_);
    const int offset = patch_.TapOffset(tap);
    for (int input = 0; input < gather.inputs; ++input)
      panel.depth_offsets.push_back(offset + input);
  }
  return panel;
}

void Repair::Apply(const Plane& plane, std::span<const Doubt> doubts, float* scratch) {
  if (doubts.empty()) return;
  float *const patch = scratch, *const sums = scratch + patch_.floats();
  bool staged = false;
  std::vector<int> row_offsets;
  std::vector<std::pair<float*, int>> targets;  // Each with its row of the sums.
  const int width = plane.box.size[3];
  // The last flat window in each row of the plane, and in each column. Doubts are in the order of
  // their tiles, so that is the neighbour if any is.
  struct Flat {
    int place = -2, sums_row = 0;
  };
  std::vector<Flat> in_row, in_column;
  for (int first = 0; first < plane.outputs; first += columns_) {
    const int outputs = std::min(columns_, plane.outputs - first);
    const Needs& needs = plane.needs[first / columns_];
    row_offsets.clear();
    targets.clear();
    in_row.assign(plane.box.size[2], {});
    in_column.assign(width, {});
    for (const Doubt& doubt : doubts) {
      if (!doubt.Fails(needs)) continue;
      float* const target =
          plane.values + int64_t{doubt.row * width + doubt.column} * plane.pitch + first;
      // Weights that no fill suits may be infinite, and turn zeros into NaN.
      if (doubt.blank && needs.fill != kNoFillIsEnough) {
        std::fill_n(target, RoundUp(outputs, kernels_.lanes), 0.0f);
        continue;
      }
      Flat &left = in_row[doubt.row], &above = in_column[doubt.column];
      int sums_row = row_offsets.size();
      if (doubt.flat_across && left.place == doubt.column - 1) {
        sums_row = left.sums_row;
      } else if (doubt.flat_down && above.place == doubt.row - 1) {
        sums_row = above.sums_row;
      } else {
        row_offsets.push_back(patch_.PositionOffset(doubt.row, doubt.column));
      }
      if (doubt.flat_across) left = {doubt.column, sums_row};
      if (doubt.flat_down) above = {doubt.row, sums_row};
      targets.emplace_back(target, sums_row);
    }
    if (targets.empty()) continue;
    if (!std::exchange(staged, true)) {
      patch_.Stage(kernels_, problem_.source, plane.box, 0, problem_.gather.inputs, patch);
    }
    const Panel& panel = Packed(view_.VariantOf(plane.box), plane.output + first);
    kernels_.multiply({.rows = static_cast<int>(row_offsets.size()),
                       .columns = outputs,
                       .depth = depth_,
                       .depth_block = DepthBlock(kernels_),
                       .a = patch,
                       .row_offsets = row_offsets.data(),
                       .depth_offsets = panel.depth_offsets.data(),
                       .b = panel.weights,
                       .b_step = columns_,
                       .c = sums,
                       .c_pitch = columns_,
                       .stream_b = true});
    for (const auto& [target, row] : targets) {
      std::copy_n(sums + int64_t{row} * columns_, RoundUp(outputs, kernels_.lanes), target);
    }
  }
}

}  // namespace jax_fused::cpu
