#include "cpu/conv/blocking.h"

#include <limits>

#include "cpu/conv/patch.h"

namespace jax_fused::cpu {
namespace {

// Each row of a patch restarts the hardware's prefetcher, which costs about as much as copying this
// many floats.
constexpr double kRowOverheadFloats = 2048;

}  // namespace

Blocking::Blocking(const Gather& gather, int unit, int channels,
                   const std::function<bool(const Sizes&)>& small_enough)
    : gather_(gather), channels_(channels), units_{1, 1, unit, unit}, extent_(gather.positions()) {
  for (int axis = 0; axis < 4; ++axis) size_[axis] = RoundUp(extent_[axis], units_[axis]);
  while (!small_enough(size_) && Halve()) {
  }
}

bool Blocking::Halve() {
  int best = -1;
  double least_staging = std::numeric_limits<double>::infinity();
  const auto halved = [&](int axis) {
    Sizes size = size_;
    size[axis] = RoundUp(CeilDiv(size[axis], 2), units_[axis]);
    return size;
  };
  // Samples go first: they share nothing, and a block of several must hold them whole.
  for (int axis = 0; axis < 4 && best != 0; ++axis) {
    if (size_[axis] == units_[axis]) continue;
    const Sizes size = halved(axis);
    const double row_floats =
        static_cast<double>(PatchLength(gather_.axes[2], size[3])) * channels_;
    const double staging =
        PatchPixels(gather_, size) * (1 + kRowOverheadFloats / row_floats) / Volume(size);
    // An inner axis must do clearly better, because cutting it breaks up runs of memory.
    if (staging < 0.99 * least_staging) {
      best = axis;
      least_staging = staging;
    }
  }
  if (best < 0) return false;
  size_ = halved(best);
  counts_[best] = CeilDiv(extent_[best], size_[best]);
  return true;
}

Box Blocking::operator[](int64_t index) const {
  Box box;
  for (int axis = 3; axis >= 0; index /= counts_[axis--]) {
    box.first[axis] = index % counts_[axis] * size_[axis];
    box.size[axis] = std::min(size_[axis], extent_[axis] - box.first[axis]);
  }
  return box;
}

void HalveForThreads(const Context& context, const Convolution& problem, int64_t tasks_per_block,
                     Blocking& blocking) {
  if (problem.reduction) return;
  while (blocking.count() * tasks_per_block < context.threads && blocking.Halve()) {
  }
}

void HalveChunksForThreads(const Context& context, const std::function<int64_t()>& tasks,
                           Chunks& inputs, Chunks& outputs, Chunks& columns) {
  while (TooFewTasks(context, tasks()) && (inputs.CanHalve() || outputs.CanHalve())) {
    const bool inputs_first = inputs.CanHalve() && inputs.size >= outputs.size;
    (inputs_first || !outputs.CanHalve() ? inputs : outputs).Halve();
  }
  // Less than a panel leaves registers empty, which pays only if every new task has a thread.
  while (2 * tasks() <= context.threads && columns.size > kLineFloats) {
    columns.unit = kLineFloats;
    columns.Halve();
  }
}

// Half is left for weights and for what is being prefetched, of which kLanewise has neither.
int64_t BlockBudget(Pairing pairing) {
  return CoreCaches().l2 * (pairing == Pairing::kLanewise ? 7 : 4) / 8;
}

int DepthBlock(const Kernels& kernels) {
  return std::max<int>(128, CoreCaches().l1 / 2 / kernels.panel);
}

}  // namespace jax_fused::cpu
