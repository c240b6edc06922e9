#include "cpu/conv/winograd_weights.h"

namespace jax_fused::cpu {
namespace {

// Enough to show that bfloat16 weights are wide. Too small a width only costs plain products.
constexpr int kRowsForWidths = 128;

}  // namespace

WeightPieces::WeightPieces(const Kernels& kernels, const WinogradView& view, const Weights& weights,
                           int piece_floats)
    : kernels_(kernels),
      view_(view),
      gather_(view.planes),
      weights_(weights),
      columns_(std::min<int64_t>(kernels.panel, RoundUp(gather_.outputs, kernels.lanes))),
      inputs_(gather_.inputs, kLineFloats, piece_floats / columns_) {}

int WeightPieces::FirstRow(int piece) const {
  return piece / inputs_.count() * gather_.inputs + inputs_.First(piece % inputs_.count());
}

Weights::Part WeightPieces::PartOf(int panel, int piece, int tap) const {
  const int output = panel % variant_panels() * columns_;
  return {0,
          view_.KernelTap(panel / variant_panels(), piece / inputs_.count(), tap),
          inputs_.First(piece % inputs_.count()),
          Rows(piece),
          output,
          std::min(columns_, gather_.outputs - output)};
}

void WeightPieces::Transform(int panel, int piece, float* taps, float* points, int64_t point_pitch,
                             WeightMagnitudes& magnitudes) const {
  for (int tap = 0; tap < kPlaneTaps; ++tap) {
    const Weights::Part part = PartOf(panel, piece, tap);
    if (part.tap < 0 || part.outputs < columns_) std::fill_n(taps + tap * pitch(), pitch(), 0.0f);
    if (part.tap >= 0) weights_.Copy(kernels_, part, true, taps + tap * pitch(), columns_);
  }
  const WinogradWeights copied = {taps, pitch(), points, point_pitch, Rows(piece) * columns_};
  kernels_.measure_weights(copied, columns_, &magnitudes);
  if (FirstRow(piece) < kRowsForWidths) {
    kernels_.measure_weight_widths(copied, columns_, &magnitudes);
  } else {
    std::ranges::fill(magnitudes.width, 0.0f);
  }
  kernels_.winograd_weights(copied);
}

void WeightPieces::Prefetch(int panel, int piece, int nth) const {
  const int window = view_.window, shares = view_.span() * view_.span() / (window * window),
            tap = nth / shares;
  if (tap >= window * window) return;
  weights_.Prefetch(PartOf(panel, piece, tap / window * 3 + tap % window), nth % shares, shares);
}

Needs WeightPieces::NeedsOfPanel(int panel, std::span<const WeightMagnitudes> magnitudes) const {
  return NeedsOf(view_, magnitudes, PartOf(panel, 0, 0).outputs);
}

}  // namespace jax_fused::cpu
