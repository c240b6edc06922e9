// Winograd's F(4x4, 3x3), on the planes of a WinogradView: what its directions share.
//
// Height and width are transformed, which takes 36 products where 144 were needed. The depth of a
// 3D window joins the inputs as the depth of those products: transforming it too would cost more
// than it saved, and lose accuracy.
#pragma once

#include <vector>

#include "cpu/conv/patch.h"
#include "cpu/conv/winograd_view.h"

namespace jax_fused::cpu {

inline int PlaneTiles(const Sizes& size) {
  return CeilDiv(size[2], kWinogradTile) * CeilDiv(size[3], kWinogradTile);
}

inline int64_t Tiles(const Sizes& size) { return int64_t{size[0]} * size[1] * PlaneTiles(size); }

// At most, since some lattices may be a pixel shorter.
inline int64_t Tiles(const Gather& gather) { return gather.lattices() * Tiles(gather.positions()); }

// The transformed sources of a box: for each point, a row for each tile of each plane it reads.
class InputPoints {
 public:
  InputPoints(const Kernels& kernels, const WinogradView& view, const Sizes& size, int channels,
              const ChannelLayout& layout, int points = kWinogradPoints)
      : kernels_(kernels),
        points_(points),
        view_(view),
        depth_(view.planes.axes[0]),
        layout_(layout),
        tiles_(int64_t{size[0]} * (size[1] + depth_.taps - 1) * PlaneTiles(size)),
        plane_floats_(PlaneTiles(size) * layout.pixel_pitch),
        sample_floats_((size[1] + depth_.taps - 1) * plane_floats_),
        patch_(Planar(view.planes), {1, 1, size[2], size[3]},
               ChannelLayout::Rows(channels, kernels.lanes, true)) {}

  int64_t floats() const { return layout_.Floats(tiles_); }  // For each point.
  int64_t patch_floats() const { return patch_.floats(); }
  // Lists some channels of each depth tap.
  std::vector<int> TapOffsets(int first, int channels) const {
    std::vector<int> offsets;
    offsets.reserve(depth_.taps * channels);
    for (int tap = 0; tap < depth_.taps; ++tap) {
      const int plane = (depth_.Shift(tap) - depth_.lowest_shift()) * plane_floats_;
      for (int i = 0; i < channels; ++i)
        offsets.push_back(plane + layout_.Offset(tiles_, first + i));
    }
    return offsets;
  }
  void TileOffsets(const Sizes& size, int* offsets) const {
    ListLattice(0, {0, sample_floats_, plane_floats_, layout_.pixel_pitch},
                {1, size[0], size[1], PlaneTiles(size)}, offsets);
  }

  // Stages each plane that a box reads, and calls `transform(staged, box, index)` to turn it into
  // points. Planes are counted from the box's first sample. One of zero padding gets no call.
  template <typename Transform>
  void ForEachStagedPlane(const Source& source, const Box& box, int channel, int channels,
                          float* patch, float* points, int64_t point_pitch,
                          Transform transform) const {
    const Slabs slabs = layout_.SlabsFor(tiles_);
    Box plane = {box.first, {1, 1, box.size[2], box.size[3]}, box.residue};
    for (int n = 0, index = 0; n < box.size[0]; ++n) {
      for (int d = 0; d < box.size[1] + depth_.taps - 1; ++d, ++index) {
        plane.first[0] = box.first[0] + n;
        plane.first[1] = depth_.SourceAt(box.first[1] + depth_.lowest_shift() + d);
        if (view_.sums_lattices()) {
          plane.first[1] = 0;
          plane.residue = {0, 0, d / 2, d % 2};
        }
        float* to = points + n * sample_floats_ + d * plane_floats_;
        if (plane.first[1] < 0) {
          for (int p = 0; p < points_; ++p) {
            for (int slab = 0; slab < layout_.slabs; ++slab) {
              std::fill_n(to + p * point_pitch + slab * slabs.pitch, plane_floats_, 0.0f);
            }
          }
          continue;
        }
        patch_.Stage(kernels_, source, plane, channel, channels, patch, Packing::kFloats,
                     /*prefetches=*/true);
        transform(
            WinogradPlane{patch, box.size[2], box.size[3], patch_.row_pitch(), patch_.pixel_pitch(),
                          channels, to, point_pitch, layout_.pixel_pitch, slabs, 0, view_.window},
            plane, index);
      }
    }
  }

 private:
  static Gather Planar(Gather gather) {
    gather.axes[0] = Axis::Identity(gather.axes[0].source);
    return gather;
  }

  const Kernels& kernels_;
  const int points_;
  const WinogradView& view_;
  const Axis depth_;
  const ChannelLayout layout_;
  const int64_t tiles_;
  const int plane_floats_, sample_floats_;
  const Patch patch_;
};

// Calls `body(plane, first_tile)` for each plane of a box.
template <typename Body>
void ForEachPlane(const Box& box, Body body) {
  int64_t first_tile = 0;
  for (int n = 0; n < box.size[0]; ++n) {
    for (int d = 0; d < box.size[1]; ++d, first_tile += PlaneTiles(box.size)) {
      body(Box{{box.first[0] + n, box.first[1] + d, box.first[2], box.first[3]},
               {1, 1, box.size[2], box.size[3]},
               box.residue},
           first_tile);
    }
  }
}

template <typename Problem>
Problem WithGather(Problem problem, const Gather& gather) {
  problem.gather = gather;
  return problem;
}

inline double WinogradCycles(const Gather& gather) {
  return Tiles(gather) * 2.5 * gather.axes[0].taps * gather.inputs * gather.outputs;
}

}  // namespace jax_fused::cpu
