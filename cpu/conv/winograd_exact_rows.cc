#include "cpu/conv/winograd_exact_rows.h"

#include <limits>

#include "cpu/conv/blocking.h"
#include "cpu/conv/patch.h"

namespace jax_fused::cpu {
namespace {

constexpr int kMostBoxes = 32;  // Stopping early only leaves more rows to plain products.
// It takes more 16-bit values to show that they are wide.
constexpr int kBoxPixels = 16, kBoxPixelsOf16Bits = 64;
// That of a single power of two among zeros, whose product with anything is exact.
constexpr float kOneHotWidth = -std::numeric_limits<float>::infinity();
// A blank channel is taken to be like the others, up to this. Otherwise two dead channels of an
// ordinary network would send their rows to plain products.
constexpr float kMostBlankWidth = kExactWidth / 2 + 0.5f;

// One factor's part of a box.
class StagedFactor {
 public:
  StagedFactor(const Patch& patch, const float* values, int channels)
      : values_(values),
        channels_(channels),
        pitch_(patch.pixel_pitch()),
        is_chosen_(CeilDiv(patch.floats(), pitch_)) {}

  bool IsBlank(int offset) const {
    return std::all_of(values_ + offset, values_ + offset + channels_,
                       [](float v) { return v == 0; });
  }

  // Returns false, and leaves the pixel out, if it is blank.
  bool Choose(int offset) {
    uint8_t& is_chosen = is_chosen_[offset / pitch_];
    if (is_chosen || IsBlank(offset)) return is_chosen;
    chosen_.push_back(offset);
    is_chosen = true;
    return true;
  }
  bool has_chosen() const { return !chosen_.empty(); }

  // Raises each channel's width to that of the chosen pixels.
  void Widen(const Kernels& kernels, std::vector<float>& widths) const {
    std::vector<float> own(pitch_);
    std::vector<int> nonzeros(pitch_);
    kernels.measure_channel_widths(values_, chosen_.data(), chosen_.size(), channels_, own.data(),
                                   nonzeros.data());
    float widest = kOneHotWidth;
    for (int i = 0; i < channels_; ++i) {
      if (nonzeros[i] <= 1 && own[i] == 0) own[i] = kOneHotWidth;
      widest = std::max(widest, own[i]);
    }
    for (int i = 0; i < channels_; ++i) {
      widths[i] = std::max(widths[i], nonzeros[i] ? own[i] : std::min(widest, kMostBlankWidth));
    }
  }

 private:
  const float* values_;
  int channels_, pitch_;
  std::vector<uint8_t> is_chosen_;
  std::vector<int> chosen_;
};

}  // namespace

ExactRows::ExactRows(const Kernels& kernels, const KernelGradient& problem,
                     const WinogradView& view)
    : kernels_(kernels),
      gather_(view.direct),
      x_widths_(gather_.inputs, kOneHotWidth),
      dy_widths_(gather_.outputs, kOneHotWidth) {
  const int box_pixels = problem.x.dtype == DType::kF32 ? kBoxPixels : kBoxPixelsOf16Bits;
  const Blocking boxes(gather_, kWinogradTile, 1,
                       [&](const Sizes& size) { return Volume(size) <= box_pixels; });
  const Patch x_patch(gather_, boxes.size(),
                      ChannelLayout::Rows(gather_.inputs, kernels.lanes, true));
  const Patch dy_patch(gather_.Pointwise(), boxes.size(),
                       ChannelLayout::Rows(gather_.outputs, kernels.lanes, true));
  const ThreadScratch scratch({x_patch.floats(), dy_patch.floats()});
  std::vector<int> tap_offsets(gather_.taps());
  for (int tap = 0; tap < gather_.taps(); ++tap) tap_offsets[tap] = x_patch.TapOffset(tap);
  std::vector<int> x_offsets(Volume(boxes.size())), dy_offsets(x_offsets.size());

  const Scatter scatter(boxes.count());
  for (int64_t i = 0; i < boxes.count() && measured_boxes_ < kMostBoxes; ++i) {
    const Box box = boxes[scatter[i]];
    StagedFactor x(x_patch, scratch.buffers[0], gather_.inputs);
    StagedFactor dy(dy_patch, scratch.buffers[1], gather_.outputs);
    dy_patch.Stage(kernels, problem.dy, box, 0, gather_.outputs, scratch.buffers[1]);
    x_patch.PositionOffsets(box.size, x_offsets.data());
    dy_patch.PositionOffsets(box.size, dy_offsets.data());
    // A pixel that meets only blank ones is in no term, whatever it holds.
    bool has_x = false;
    for (int pixel = 0; pixel < Volume(box.size); ++pixel) {
      if (dy.IsBlank(dy_offsets[pixel])) continue;
      if (!has_x) x_patch.Stage(kernels, problem.x, box, 0, gather_.inputs, scratch.buffers[0]);
      has_x = true;
      bool meets_x = false;
      for (const int tap_offset : tap_offsets) meets_x |= x.Choose(x_offsets[pixel] + tap_offset);
      if (meets_x) dy.Choose(dy_offsets[pixel]);
    }
    if (!dy.has_chosen()) continue;
    x.Widen(kernels, x_widths_);
    dy.Widen(kernels, dy_widths_);
    ++measured_boxes_;
    if (!any()) break;
  }
}

bool ExactRows::any() const {
  return measured_boxes_ > 0 &&
         std::ranges::min(x_widths_) + std::ranges::min(dy_widths_) <= kExactWidth;
}

bool ExactRows::all() const {
  if (!any()) return false;
  const float widest = std::ranges::max(x_widths_);
  for (int output = 0; output < gather_.outputs; output += kernels_.panel) {
    if (widest + NarrowestOfPanel(output) > kExactWidth) return false;
  }
  return true;
}

void ExactRows::AddTo(KernelRows& rows) const {
  if (!any()) return;
  for (int output = 0; output < gather_.outputs; output += kernels_.panel) {
    const float narrowest = NarrowestOfPanel(output);
    for (int input = 0; input < gather_.inputs; ++input) {
      if (x_widths_[input] + narrowest > kExactWidth) continue;
      for (int tap = 0; tap < gather_.taps(); ++tap) rows.Insert(tap, input, output);
    }
  }
}

float ExactRows::NarrowestOfPanel(int output) const {
  const int end = std::min(output + kernels_.panel, gather_.outputs);
  return *std::min_element(dy_widths_.begin() + output, dy_widths_.begin() + end);
}

}  // namespace jax_fused::cpu
