// Which rows of a kernel gradient plain products might give exactly, where Winograd would round.
//
// An element's terms come from one channel of x and one of dy. They may all be exact if the widths
// of those two add up to no more than kExactWidth. Scattered boxes are measured until no such pair
// is left, which on real numbers takes one box, or a few in bfloat16.
#pragma once

#include <vector>

#include "cpu/conv/problems.h"
#include "cpu/conv/winograd_view.h"

namespace jax_fused::cpu {

class ExactRows {
 public:
  ExactRows(const Kernels& kernels, const KernelGradient& problem, const WinogradView& view);

  bool all() const;
  void AddTo(KernelRows& rows) const;

 private:
  bool any() const;
  float NarrowestOfPanel(int output) const;

  const Kernels& kernels_;
  const Gather& gather_;
  std::vector<float> x_widths_, dy_widths_;  // Of each channel, in the box where it is widest.
  int measured_boxes_ = 0;
};

}  // namespace jax_fused::cpu
