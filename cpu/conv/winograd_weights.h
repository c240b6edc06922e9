// Transforming and measuring the weights of a Winograd convolution, a piece at a time.
//
// A piece is a chunk of the inputs, at one depth tap, for one panel of outputs.
#pragma once

#include <span>

#include "cpu/conv/problems.h"
#include "cpu/conv/winograd_doubts.h"

namespace jax_fused::cpu {

class WeightPieces {
 public:
  // A piece has about `piece_floats` for each tap.
  WeightPieces(const Kernels& kernels, const WinogradView& view, const Weights& weights,
               int piece_floats);

  int columns() const { return columns_; }  // Of a panel, in whole vectors.
  // Each variant of the taps has panels of its own.
  int panels() const { return view_.variants() * variant_panels(); }
  int PanelOf(const Box& box, int output) const {
    return view_.VariantOf(box) * variant_panels() + output / columns_;
  }
  int count() const { return gather_.axes[0].taps * inputs_.count(); }  // In each panel.
  // Where a piece lies in the depth of the products.
  int FirstRow(int piece) const;
  int Rows(int piece) const { return inputs_.Size(piece % inputs_.count()); }
  // Enough for one tap or one point of any piece.
  int64_t pitch() const { return OddLines(inputs_.size * columns_); }

  // `taps` is scratch, of a pitch for each tap in a plane.
  void Transform(int panel, int piece, float* taps, float* points, int64_t point_pitch,
                 WeightMagnitudes& magnitudes) const;
  // Fetches a share of a piece: that which goes with the nth point in use.
  void Prefetch(int panel, int piece, int nth) const;
  Needs NeedsOfPanel(int panel, std::span<const WeightMagnitudes> magnitudes) const;

 private:
  int variant_panels() const { return CeilDiv(gather_.outputs, columns_); }
  // Its tap is negative where the plane's is zero.
  Weights::Part PartOf(int panel, int piece, int tap) const;

  const Kernels& kernels_;
  const WinogradView& view_;
  const Gather& gather_;
  const Weights& weights_;
  const int columns_;
  const Chunks inputs_;
};

}  // namespace jax_fused::cpu
