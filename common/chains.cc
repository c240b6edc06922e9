#include "common/chains.h"

#include <algorithm>
#include <array>

#include "common/compiled.h"

namespace jax_fused {
namespace {

constexpr auto kTraits = []<typename... Kinds>(TypeList<Kinds...>) {
  return std::array{Kinds::kTraits...};
}(Steps{});

constexpr int kAdd = Steps::kIndexOf<steps::Add>, kAddAffine = Steps::kIndexOf<steps::AddAffine>;

int KindNamed(std::string_view name) {
  for (int kind = 0; kind < Steps::kSize; ++kind) {
    if (kTraits[kind].name == name) return kind;
  }
  Fail("there is no step named ", name);
}

Tie TieNamed(std::string_view name) {
  if (name == "below") return Tie::kBelow;
  if (name == "above") return Tie::kAbove;
  if (name == "zero") return Tie::kZero;
  if (name == "mean") return Tie::kMean;
  Fail("a tie must be zero, below, above or mean, not ", name);
}

constexpr std::string_view kLayerNorm = "layer_norm", kRmsNorm = "rms_norm";

PixelNorm::Kind PixelNormNamed(std::string_view name) {
  if (name == kLayerNorm) return PixelNorm::kLayer;
  return name == kRmsNorm ? PixelNorm::kRms : PixelNorm::kNone;
}

void DecodeOperand(const Buffer& operand, ffi::DataType type, Shape shape, Step& step) {
  step.per_pixel = shape.back() > 1 && !operand.shape.empty() && operand.shape.back() == 1;
  if (step.per_pixel) shape.back() = 1;
  step.operand = operand.As(type, shape);
}

// They take the place of the plain ones, which are then left in the frame and refused.
bool DecodeRoundedSums(Frame& frame, const std::string& prefix, const Buffer& tensor,
                       Segments& segments, Step& step) {
  const Buffer sum = frame.Result(prefix + "rounded_sum");
  const Buffer centred_sum = frame.Result(prefix + "rounded_centred_sum");
  if (!sum && !centred_sum) return false;
  Require(tensor.type != ffi::F32, "rounded sums need a 16-bit tensor");
  step.sum = segments.Rows(sum.Required(), tensor);
  step.centred_sum = segments.Rows(centred_sum.Required(), tensor);
  return true;
}

// `prefix` begins the names of its slots.
Step DecodeStep(Frame& frame, std::string_view word, const std::string& prefix,
                const Buffer& tensor, ChainUse use, Segments& segments) {
  const auto rows = [&](const Buffer& buffer) { return segments.Rows(buffer, tensor); };
  const auto required = [&](const char* part) {
    return rows(frame.Operand(prefix + part).Required());
  };
  Step step{};
  const size_t colon = word.find(':');
  step.kind = KindNamed(word.substr(0, colon));
  if (colon != word.npos) step.tie = TieNamed(word.substr(colon + 1));

  const bool adds = step.kind == kAdd;
  if (adds || kTraits[step.kind].affine) {
    const Buffer mean = frame.Operand(prefix + "mean"), scale = frame.Operand(prefix + "scale"),
                 offset = frame.Operand(prefix + "offset");
    if (!adds || mean || scale || offset) {
      step.affine = {rows(mean.Required()), rows(scale.Required()), rows(offset.Required())};
      if (adds) step.kind = kAddAffine;
    }
  }
  const StepTraits& traits = kTraits[step.kind];
  if (traits.alphas) step.alphas = required("alpha");
  if (traits.flags) {
    DecodeOperand(frame.Operand(prefix + "operand").Required(), ffi::PRED, tensor.shape, step);
  }
  if (traits.operand) {
    const Buffer operand = frame.Operand(prefix + "operand");
    const Buffer gradient =
        use == ChainUse::kForward ? Buffer{} : frame.Result(prefix + "gradient");
    if (!adds || use != ChainUse::kBackwardAlone) operand.Required();
    step.wide_operand = (operand ? operand : gradient).IsWiderThan(tensor);
    const ffi::DataType type = step.wide_operand ? ffi::F32 : tensor.type;
    DecodeOperand(operand, type, tensor.shape, step);
    step.gradient = gradient.As(type, tensor.shape);
  }
  if (use == ChainUse::kForward) return step;

  step.rounds_sums = traits.affine && DecodeRoundedSums(frame, prefix, tensor, segments, step);
  if (step.rounds_sums) return step;
  if (traits.affine || traits.alphas) step.sum = rows(frame.Result(prefix + "sum"));
  if (traits.affine) step.centred_sum = rows(frame.Result(prefix + "centred_sum"));
  return step;
}

}  // namespace

int Segments::CountFor(int kernels) const {
  Require(count_ % kernels == 0, "the number of kernels in a stack must divide the segments");
  return count_ ? static_cast<int>(count_) : kernels;
}

float* Segments::Rows(const Buffer& buffer, const Buffer& tensor) {
  if (!buffer) return nullptr;
  if (!count_) {
    Require(buffer.shape.size() == 2 && batch_ % buffer.shape[0] == 0,
            "per-channel arrays must be (segments, channels), with segments dividing the batch");
    count_ = buffer.shape[0];
  }
  return buffer.As<float>(ffi::F32, {count_, tensor.shape.back()});
}

Chain DecodeChain(Frame& frame, const std::string& name, const Buffer& tensor, ChainUse use,
                  Segments& segments) {
  Chain chain{};
  auto words = SplitAtSpaces(frame.attributes.OptionalText(name + "_steps"));
  if (words.empty()) return chain;
  if (words.size() > kMaxSteps) {
    Fail("chain ", name, " has ", words.size(), " steps but may have at most ", kMaxSteps);
  }
  const std::vector<float> alphas = frame.attributes.Floats(name + "_alphas", words.size());
  // A pixel norm is listed in place of the affine that follows it, with epsilon as its alpha.
  if (name == "x") chain.norm = {PixelNormNamed(words[0]), alphas[0]};
  if (chain.norm) words[0] = steps::Affine::kTraits.name;
  for (int& i = chain.count; i < std::ssize(words); ++i) {
    const std::string prefix = name + std::to_string(i) + '_';
    chain.steps[i] = DecodeStep(frame, words[i], prefix, tensor, use, segments);
    chain.steps[i].alpha = alphas[i];
    const bool is_stored = chain.steps[i].kind == kAddAffine || (i == 0 && !chain.norm);
    Require(is_stored || !chain.steps[i].rounds_sums,
            "only a chain's first affine, or an added one, has rounded sums");
  }
  Require(!chain.norm || AsInputNorm(chain), "only one activation may follow a layer or RMS norm");
  return chain;
}

std::vector<std::string> StepNames() {
  std::vector<std::string> names = {std::string(kLayerNorm), std::string(kRmsNorm)};
  for (const StepTraits& traits : kTraits) {
    if (std::ranges::count(names, traits.name) == 0) names.push_back(traits.name);
  }
  return names;
}

}  // namespace jax_fused
