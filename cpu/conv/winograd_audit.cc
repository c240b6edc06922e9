#include "cpu/conv/winograd_audit.h"

#include <cmath>
#include <span>

#include "cpu/conv/blocking.h"
#include "cpu/conv/patch.h"

namespace jax_fused::cpu {
namespace {

// Looking further would cost a good part of what the direct product does.
constexpr int kTilesPerSample = 16, kLeastSamples = 6;
constexpr int kChunkInputs = 128, kChunkOutputs = 256;

// The share of its scale of rounding that an element's terms must come to.
float LeastShare(int64_t tiles, int64_t blocks_per_split) {
  // The roundings of unlike tiles mostly cancel, and come to about 2^-20 of the scale.
  constexpr float kUnlike = 0x1p-7f;
  // Those of a repeating pattern add up, and so do those of a long sum of equal blocks.
  constexpr float kRepeating = 0x1p-11f, kBlocksThatDoubleIt = 256;
  return std::max(kUnlike, kRepeating * std::sqrt(static_cast<float>(tiles)) *
                               (1 + blocks_per_split / kBlocksThatDoubleIt));
}

class Audit {
 public:
  Audit(const Context& context, const KernelGradient& problem, const WinogradView& view,
        const float* squared_scales, int64_t blocks_per_split)
      : context_(context),
        kernels_(context.kernels),
        problem_(problem),
        view_(view),
        gather_(view.direct),
        squared_scales_(squared_scales),
        tiles_(gather_, kWinogradTile, 1, [](const Sizes&) { return false; }),
        scatter_(tiles_.count()),
        share_(LeastShare(tiles_.count(), blocks_per_split)),
        inputs_(gather_.inputs, kLineFloats, kChunkInputs),
        outputs_(gather_.outputs, kernels_.panel, kChunkOutputs),
        taps_(gather_.taps(), 1, gather_.taps()),
        doubtful_(gather_, kernels_.panel) {
    for (Chunks* chunks : {&inputs_, &outputs_, &taps_}) {
      while (2 * tasks() <= context.threads && chunks->CanHalve()) chunks->Halve();
    }
  }

  KernelRows Run() {
    // A pass over the result, and on dense data a few samples for a part of its rows.
    const double elements = static_cast<double>(gather_.taps()) * gather_.inputs * gather_.outputs;
    ParallelFor(context_, tasks(), elements * (1 + share_ * std::sqrt(tiles_.count())),
                [&](int64_t index, int64_t end) {
                  for (; index < end; ++index) RunTask(index);
                });
    return std::move(doubtful_);
  }

 private:
  // A row of the kernel within a panel, and the columns whose terms have yet to suffice.
  struct Suspect {
    int tap, input;
    uint64_t columns;
  };

  struct Panel {
    std::vector<Suspect> suspects;
    std::vector<int> row_offsets;  // In the patch of x, for each suspect.
    float* sums;
  };

  struct Task {
    int input, inputs, output, outputs;
    std::vector<Panel> panels;
    std::vector<uint64_t> marks;  // Of one tap: for each input, a word for each panel.
  };

  int64_t tasks() const { return int64_t{inputs_.count()} * outputs_.count() * taps_.count(); }

  void RunTask(int64_t index) {
    const int tap_chunk = index % taps_.count(), rest = index / taps_.count();
    const int input_chunk = rest % inputs_.count(), output_chunk = rest / inputs_.count();
    Task task = {inputs_.First(input_chunk),
                 inputs_.Size(input_chunk),
                 outputs_.First(output_chunk),
                 outputs_.Size(output_chunk),
                 {},
                 {}};
    task.panels.resize(CeilDiv(task.outputs, kernels_.panel));
    task.marks.resize(task.inputs * task.panels.size());
    const Patch x_patch(gather_, tiles_.size(),
                        ChannelLayout::Rows(task.inputs, kernels_.lanes, true));
    const auto dy_layout = ChannelLayout::Rows(task.outputs, kernels_.lanes, true);
    const int64_t panel_floats = int64_t{taps_.size} * task.inputs * kernels_.panel;
    const ThreadScratch scratch({x_patch.floats(), dy_layout.Floats(Volume(tiles_.size())),
                                 std::ssize(task.panels) * panel_floats});
    const auto [x, dy, sums, unused] = scratch.buffers;
    for (size_t i = 0; i < task.panels.size(); ++i) task.panels[i].sums = sums + i * panel_floats;
    for (int i = 0; i < taps_.Size(tap_chunk); ++i) {
      ListSuspects(task, taps_.First(tap_chunk) + i, x_patch);
    }

    const auto has_suspects = [](const Panel& panel) { return !panel.suspects.empty(); };
    const int64_t samples = std::min(
        tiles_.count(), std::max<int64_t>(kLeastSamples, tiles_.count() / kTilesPerSample));
    for (int64_t sample = 0; sample < samples && std::ranges::any_of(task.panels, has_suspects);) {
      for (const int64_t end = std::min(samples, sample + sample / 2 + 1); sample < end; ++sample) {
        AddSample(task, sample, x_patch, dy_layout, x, dy);
      }
      ClearSuspects(task);
    }
    for (size_t i = 0; i < task.panels.size(); ++i) {
      for (const Suspect& suspect : task.panels[i].suspects) {
        Doubt(task, suspect.tap, suspect.input, i);
      }
    }
  }

  void Doubt(const Task& task, int tap, int input, int panel) {
    doubtful_.Insert(tap, task.input + input, task.output + panel * kernels_.panel);
  }

  // Marks which of `count` values from a task's `column` on are too small for that row's rounding.
  // Returns whether all are finite.
  bool MarkSmall(const Task& task, int tap, int input, int column, int count, const float* values,
                 uint64_t* marks) const {
    const int64_t row = int64_t{view_.DepthTapOf(tap)} * gather_.inputs + task.input + input;
    return kernels_.mark_small(values, 1 / share_,
                               squared_scales_ + row * gather_.outputs + task.output + column,
                               count, marks);
  }

  void ListSuspects(Task& task, int tap, const Patch& x_patch) {
    const int tap_offset = x_patch.TapOffset(tap), panels = task.panels.size();
    for (int i = 0; i < task.inputs; ++i) {
      const int64_t row = int64_t{tap} * gather_.inputs + task.input + i;
      const float* const values = problem_.result + row * gather_.outputs + task.output;
      uint64_t* const marks = &task.marks[i * panels];
      if (MarkSmall(task, tap, i, 0, task.outputs, values, marks)) continue;
      // Each panel is judged by itself, since a task's share of them depends on the threads.
      for (int p = 0, first = 0; p < panels; ++p, first += kernels_.panel) {
        const int columns = std::min(kernels_.panel, task.outputs - first);
        if (MarkSmall(task, tap, i, first, columns, values + first, &marks[p])) continue;
        Doubt(task, tap, i, p);
        marks[p] = 0;
      }
    }
    for (int p = 0; p < panels; ++p) {
      // Marks fall at random, so a branch on them would often be mispredicted.
      std::array<int, kChunkInputs> marked;
      int count = 0;
      for (int i = 0; i < task.inputs; ++i) {
        marked[count] = i;
        count += task.marks[i * panels + p] != 0;
      }
      Panel& panel = task.panels[p];
      for (const int i : std::span(marked.data(), count)) {
        panel.suspects.push_back({tap, i, task.marks[i * panels + p]});
        panel.row_offsets.push_back(tap_offset + i);
      }
    }
  }

  // Adds the magnitudes of one tile's terms to the sums of every suspect.
  void AddSample(Task& task, int64_t sample, const Patch& x_patch, const ChannelLayout& dy_layout,
                 float* x, float* dy) const {
    const Box box = tiles_[scatter_[sample]];
    const Patch dy_patch(gather_.Pointwise(), box.size, dy_layout);
    x_patch.Stage(kernels_, problem_.x, box, task.input, task.inputs, x);
    dy_patch.Stage(kernels_, problem_.dy, box, task.output, task.outputs, dy);
    for (const auto& [values, count] : {std::pair(x, x_patch.floats()), {dy, dy_patch.floats()}}) {
      std::transform(values, values + count, values, [](float v) { return std::abs(v); });
    }
    std::array<int, kWinogradTile * kWinogradTile> pixel_offsets;
    x_patch.PositionOffsets(box.size, pixel_offsets.data());
    for (int first = 0; first < task.outputs; first += kernels_.panel) {
      const Panel& panel = task.panels[first / kernels_.panel];
      if (panel.suspects.empty()) continue;
      kernels_.multiply({.rows = static_cast<int>(panel.suspects.size()),
                         .columns = std::min(kernels_.panel, task.outputs - first),
                         .depth = static_cast<int>(Volume(box.size)),
                         .depth_block = DepthBlock(kernels_),
                         .a = x,
                         .row_offsets = panel.row_offsets.data(),
                         .depth_offsets = pixel_offsets.data(),
                         .b = dy + first,
                         .b_step = dy_patch.pixel_pitch(),
                         .c = panel.sums,
                         .c_pitch = kernels_.panel,
                         .accumulate = sample > 0});
    }
  }

  // Drops the suspects whose terms now suffice.
  void ClearSuspects(Task& task) const {
    for (int first = 0; first < task.outputs; first += kernels_.panel) {
      Panel& panel = task.panels[first / kernels_.panel];
      const int columns = std::min(kernels_.panel, task.outputs - first);
      size_t kept = 0;
      for (size_t i = 0; i < panel.suspects.size(); ++i) {
        const Suspect suspect = panel.suspects[i];
        const float* const sums = panel.sums + i * kernels_.panel;
        uint64_t small;
        const bool finite =
            MarkSmall(task, suspect.tap, suspect.input, first, columns, sums, &small);
        if (finite && !(small & suspect.columns)) continue;
        if (kept < i) std::copy_n(sums, kernels_.panel, panel.sums + kept * kernels_.panel);
        panel.row_offsets[kept] = panel.row_offsets[i];
        panel.suspects[kept++] = suspect;
      }
      panel.suspects.resize(kept);
    }
  }

  const Context& context_;
  const Kernels& kernels_;
  const KernelGradient& problem_;
  const WinogradView& view_;
  const Gather& gather_;
  const float* const squared_scales_;
  const Blocking tiles_;
  const Scatter scatter_;
  const float share_;
  Chunks inputs_, outputs_, taps_;
  KernelRows doubtful_;
};

}  // namespace

KernelRows FindDoubtfulRows(const Context& context, const KernelGradient& problem,
                            const WinogradView& view, const float* squared_scales,
                            int64_t blocks_per_split) {
  return Audit(context, problem, view, squared_scales, blocks_per_split).Run();
}

}  // namespace jax_fused::cpu
