// A call's tensors and chains, as the operands and epilogues that the kernels take.
#pragma once

#include <algorithm>
#include <optional>

#include "common/compiled.h"
#include "cuda/conv/choice.cuh"
#include "cuda/conv/problem.cuh"

namespace jax_fused::cuda::conv {

// Whether 16-byte units suit these tensors and per-channel arrays.
template <typename... Pointees>
bool SuitVectors(const ConvCall& call, int channels, const Affine& affine,
                 const Pointees*... tensors) {
  const int groups = IsDepthwise(call.geometry) ? 1 : call.geometry.groups;
  return channels / groups % (kVectorBytes / ElementBytes(call.dtype)) == 0 &&
         AreAligned(kVectorBytes, affine.mean, affine.scale, affine.offset, tensors...);
}

inline bool SlicesSuitVectors(const ConvCall& call) {
  return std::ranges::all_of(call.slices, [&](const Slice& slice) {
    return slice.channels * ElementBytes(call.dtype) % kVectorBytes == 0 &&
           AreAligned(kVectorBytes, slice.x, slice.add, slice.dx);
  });
}

template <typename Chained>
std::optional<Chained> IfListed(std::optional<Chained> chained) {
  return chained && IsListedOrNone(chained->activation) ? chained : std::nullopt;
}

inline std::optional<InputNorm> CompiledInputNorm(const Chain& chain) {
  return chain.norm ? std::nullopt : IfListed(AsInputNorm(chain));
}

inline std::optional<ResidualInput> CompiledResidual(const ConvCall& call, const Chain& chain) {
  const Geometry& g = call.geometry;
  const bool suits = IsPointwise(g) && call.slices.count == 0 && g.in_channels % kMaskChannels == 0;
  return suits ? AsResidualInput(chain) : std::nullopt;
}

inline Operand BareOperand(const ConvCall& call, const void* data, int channels) {
  Operand operand{};
  operand.data = data;
  operand.channels = channels;
  operand.row_bytes = uint32_t{1} * channels * ElementBytes(call.dtype);
  operand.aligned = SuitVectors(call, channels, {}, data);
  return operand;
}

inline Operand KernelOperand(const ConvCall& call, const void* kernel) {
  return BareOperand(call, kernel, call.geometry.out_channels);
}

// Each of the rest is empty if the kernels are not compiled with its chains.

inline std::optional<Operand> InputOperand(const ConvCall& call, const void* x,
                                           const Chain& chain) {
  const int channels = call.geometry.in_channels;
  Operand operand = BareOperand(call, x, channels);
  if (const auto norm = CompiledInputNorm(chain)) {
    const bool is_relu =
        TiedRelu::Matches(norm->activation) || TiedMaximum::Matches(norm->activation);
    operand.form = !norm->affine ? Form::kBare : is_relu ? Form::kRelu : Form::kListed;
    operand.affine = norm->affine;
    operand.activation = Listed(norm->activation);
  } else if (const auto sum = CompiledResidual(call, chain); sum && sum->residual) {
    operand.form = sum->residual_affine ? Form::kProjectedResidual : Form::kResidual;
    operand.affine = sum->affine;
    operand.y = sum->residual;
    operand.residual_affine = sum->residual_affine;
  } else {
    return {};
  }
  operand.aligned &= SlicesSuitVectors(call) && SuitVectors(call, channels, operand.affine) &&
                     SuitVectors(call, channels, operand.residual_affine, operand.y);
  return call.geometry.has_near_padding() ? std::optional(operand) : std::nullopt;
}

inline std::optional<Operand> GradientOperand(const ConvCall& call, const void* dy,
                                              const Chain& chain) {
  const auto norm = AsNormGradient(chain);
  if (!norm) return {};
  Operand operand = BareOperand(call, dy, call.geometry.out_channels);
  operand.form = norm->affine ? Form::kNormGradient : Form::kBare;
  operand.affine = norm->affine;
  operand.y = norm->y;
  operand.aligned &= SuitVectors(call, operand.channels, norm->affine, norm->y);
  return operand;
}

inline void SetStatistics(EpilogueOperands& epilogue, const Sums& sums) {
  std::copy_n(sums.planes, sums.count, epilogue.statistics);
  epilogue.statistic_count = sums.count;
}

inline std::optional<ForwardEpilogue> EpilogueOf(const ConvForwardCall& call) {
  const auto out = IfListed(AsOutputNorm(call.out_chain));
  if (!out || call.wide) return {};
  ForwardEpilogue epilogue{};
  epilogue.result = call.y;
  epilogue.channels = call.geometry.out_channels;
  epilogue.aligned = SuitVectors(call, epilogue.channels, out->affine, call.y, out->addend);
  epilogue.addend = out->addend;
  epilogue.affine = out->affine;
  epilogue.activation = Listed(out->activation);
  if (call.moments) SetStatistics(epilogue, {{call.moments.mean, call.moments.variance}, 2});
  return epilogue;
}

// All but what goes backward through the chain on x.
template <typename Epilogue>
std::optional<Epilogue> GradientEpilogue(const ConvInputGradCall& call, const Affine& affine) {
  const auto out = AsOutputNorm(call.out_chain);
  if (!out || !out->only_adds() || call.geometry.padding_mode != PaddingMode::kZeros) return {};
  Epilogue epilogue{};
  epilogue.result = call.dx;
  epilogue.channels = call.geometry.in_channels;
  epilogue.addend = call.add ? call.add : out->addend;
  epilogue.aligned =
      SuitVectors(call, epilogue.channels, affine, call.dx, epilogue.addend, call.x) &&
      SlicesSuitVectors(call);
  epilogue.x = call.x;
  epilogue.adds_last = call.add && call.x;
  epilogue.affine = affine;
  epilogue.rounds_sums = call.x_chain.steps[0].rounds_sums;
  return epilogue;
}

inline std::optional<InputGradEpilogue> EpilogueOf(const ConvInputGradCall& call) {
  const auto norm = CompiledInputNorm(call.x_chain);
  auto epilogue = norm ? GradientEpilogue<InputGradEpilogue>(call, norm->affine) : std::nullopt;
  if (!epilogue) return {};
  epilogue->activation = Listed(norm->activation);
  SetStatistics(*epilogue, SumsOf(call.x_chain));
  return epilogue;
}

inline std::optional<ResidualEpilogue> ResidualEpilogueOf(const ConvInputGradCall& call) {
  const auto sum = CompiledResidual(call, call.x_chain);
  if (!sum || call.add) return {};
  auto epilogue = GradientEpilogue<ResidualEpilogue>(call, sum->affine);
  if (!epilogue) return {};
  SetStatistics(*epilogue, ResidualSums(sum->sums, sum->residual_centred, sum->residual_plain));
  if (call.mask && !sum->sums) epilogue->x = nullptr;
  epilogue->residual = !call.mask || sum->residual_centred ? sum->residual : nullptr;
  epilogue->residual_affine = sum->residual_affine;
  epilogue->mask = call.mask;
  epilogue->dresidual = sum->dresidual;
  epilogue->aligned &=
      SuitVectors(call, epilogue->channels, sum->residual_affine, sum->residual, sum->dresidual);
  return epilogue;
}

}  // namespace jax_fused::cuda::conv
