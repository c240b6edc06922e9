// Reading the parts of a kernel, in the order that a product wants them.
#pragma once

#include "cpu/kernels.h"

namespace jax_fused::cpu {

// A kernel as a matrix from a gather's inputs to its outputs, for each group and tap.
struct Weights {
  struct Part {
    int group, tap, input, inputs, output, outputs;
  };

  // Writes float32 rows, one for each input or else one for each output, padded with zeros to whole
  // vectors.
  void Copy(const Kernels& kernels, const Part& part, bool row_per_input, float* to,
            int64_t pitch) const;

  // The same with a row for each input, cut into panels of outputs that start `panel_pitch` apart.
  void CopyPanels(const Kernels& kernels, const Part& part, float* to, int64_t pitch,
                  int64_t panel_pitch) const;
  void LookAt(Lookahead& lookahead, const Part& part) const;
  // Where a part lies in the kernel.
  RowCopy Locate(const Part& part) const;

  Source kernel;  // (taps * in_channels / groups, out_channels)
  int group_in_channels, group_out_channels;
  bool transposed;
};

}  // namespace jax_fused::cpu
