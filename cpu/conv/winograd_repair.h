// Replaces the doubtful outputs of a plane by zeros, or by direct products.
//
// The plane's sources are staged again, and each panel of outputs multiplies only the pixels that
// it doubts. A panel's plain weights are packed when first needed, so dense data never pays for it.
// A flat region is multiplied once, and copied.
#pragma once

#include <mutex>

#include "cpu/conv/patch.h"
#include "cpu/conv/problems.h"
#include "cpu/conv/winograd_doubts.h"

namespace jax_fused::cpu {

class Repair {
 public:
  // For planes of boxes of `size`. `weights` has room for WeightFloats, in panels of `columns`.
  Repair(const Kernels& kernels, const Convolution& problem, const WinogradView& view,
         const Sizes& size, int columns, float* weights);

  static int64_t WeightFloats(const Gather& gather, int columns) {
    return int64_t{gather.taps()} * gather.inputs * RoundUp(gather.outputs, columns);
  }

  int64_t scratch_floats() const { return patch_.floats() + int64_t{plane_pixels_} * columns_; }

  // Some outputs of a plane, with a row of `values` for each pixel.
  struct Plane {
    Box box;
    int output, outputs;
    float* values;
    int pitch;
    const Needs* needs;  // Of each of their panels.
  };
  void Apply(const Plane& plane, std::span<const Doubt> doubts, float* scratch);

 private:
  struct Panel {
    std::mutex packing;
    std::vector<int> depth_offsets;  // Empty until the weights are packed.
    float* weights;
  };

  const Panel& Packed(int variant, int output);

  const Kernels& kernels_;
  const Convolution& problem_;
  const WinogradView& view_;
  const int columns_, plane_pixels_, depth_;
  const Patch patch_;
  std::vector<Panel> panels_;
};

}  // namespace jax_fused::cpu
