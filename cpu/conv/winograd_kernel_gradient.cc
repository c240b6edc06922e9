// Kernel gradients by Winograd's algorithm.
//
// As in the direct kernel gradient, a task owns a chunk of the kernel and a split of the boxes. It
// sums over tiles at each of the 36 points, and transforms the sums back once, at the end. A 37th
// point sums the products of the tiles' squared peaks, for the audit that follows.
#include "cpu/conv/blocking.h"
#include "cpu/conv/splits.h"
#include "cpu/conv/winograd.h"
#include "cpu/conv/winograd_audit.h"
#include "cpu/conv/winograd_exact_rows.h"

namespace jax_fused::cpu {
namespace {

constexpr int kLeastSplitPixels = 4096;
constexpr int kPieceFloats = 1024;  // For each point, of the sums transformed back at a time.
constexpr int kMostTiles = 160, kMostTilesInOneBox = 128;
constexpr int kChunkChannels = 256;  // Smaller chunks would transform each tile more often.

constexpr int kPoints = kWinogradPoints + 1;
// The product of their squares is the least normal float32. Cotangents tend to be the smaller.
constexpr float kLeastInputPeak = 0x1p-20f, kLeastCotangentPeak = 0x1p-43f;

// The squared scales of the rounding are laid out as the gradient of a kernel with 1x1 planes.
KernelGradient RoundingOf(KernelGradient problem, SharedScratch& scratch) {
  Gather& gather = problem.gather;
  gather.axes[1].taps = gather.axes[2].taps = 1;
  problem.result = scratch.Take(int64_t{gather.taps()} * gather.inputs * gather.outputs);
  return problem;
}

class WinogradKernelGradient {
 public:
  WinogradKernelGradient(const Context& context, const KernelGradient& problem)
      : context_(context),
        kernels_(context.kernels),
        view_(*WinogradView::Of(problem.gather)),
        problem_(problem),
        gather_(view_.planes),
        outputs_(gather_.outputs, kernels_.panel, kChunkChannels),
        inputs_(gather_.inputs, kLineFloats, std::max(64, kChunkChannels / gather_.axes[0].taps)),
        blocking_(gather_, kWinogradTile, inputs_.size,
                  [&](const Sizes& size) { return Fits(size); }),
        scratch_(problem.workspace),
        splits_(problem, blocking_.count(), kLeastSplitPixels, scratch_),
        rounding_(RoundingOf(WithGather(problem, gather_), scratch_)),
        rounding_splits_(rounding_, splits_, scratch_) {
    Chunks one_group(1, 1, 1);
    HalveChunksForThreads(context, blocking_, splits_.count(), one_group, inputs_, outputs_,
                          outputs_);
  }

  size_t WorkspaceBytes() const { return scratch_.wanted_bytes(); }

  // Returns the rows of the result that are not to be trusted.
  KernelRows Run() {
    const InputPoints x_points(kernels_, view_, blocking_.size(), inputs_.size,
                               ChannelLayout::InSlabs(inputs_.size, kernels_.lanes, kLineFloats),
                               kPoints);
    ParallelFor(context_, tasks(),
                {WinogradCycles(gather_),
                 blocking_.Imbalance(splits_.count()) * inputs_.Imbalance() * outputs_.Imbalance()},
                [&](int64_t index, int64_t end) {
                  for (; index < end; ++index) RunTask(x_points, index);
                });
    splits_.Merge(context_);
    rounding_splits_.Merge(context_);
    return FindDoubtfulRows(context_, problem_, view_, rounding_.result,
                            blocking_.count() / splits_.count());
  }

 private:
  int64_t tasks() const { return int64_t{splits_.count()} * inputs_.count() * outputs_.count(); }

  // A panel of one point's cotangents must stay in half of L1, unless one box can have every tile.
  bool Fits(const Sizes& size) const {
    if (Tiles(gather_) <= kMostTilesInOneBox) return true;
    return Tiles(size) <= std::min<int64_t>(kMostTiles, CoreCaches().l1 / 2 / kernels_.panel);
  }

  void RunTask(const InputPoints& x_points, int64_t index) {
    const int output_chunk = index % outputs_.count();
    const int input_chunk = index / outputs_.count() % inputs_.count();
    const int split = index / outputs_.count() / inputs_.count();
    const int output = outputs_.First(output_chunk), outputs = outputs_.Size(output_chunk);
    const int input = inputs_.First(input_chunk), inputs = inputs_.Size(input_chunk);

    const Sizes& size = blocking_.size();
    const int64_t begin = splits_.FirstBlock(split), end = splits_.FirstBlock(split + 1);
    // The sums of a single box are finished at once, so they are made in parts that stay in L2.
    const bool in_parts = end - begin == 1;
    const Chunks part_inputs(inputs, kLineFloats, in_parts ? kLineFloats : kChunkChannels);
    const int depth_taps = gather_.axes[0].taps;
    const int pitch = SpreadPitch(outputs, kernels_.lanes),
              sums_pitch = RoundUp(outputs, kernels_.lanes);
    const auto dy_layout = ChannelLayout::InSlabs(outputs, kernels_.lanes, kernels_.panel);
    const int64_t x_pitch = OddLines(x_points.floats()),
                  dy_pitch = OddLines(dy_layout.Floats(Tiles(size)));
    const int64_t point_sums = OddLines(int64_t{depth_taps} * part_inputs.size * sums_pitch);
    const int64_t plane_floats =
        std::max({x_points.patch_floats(), int64_t{size[2]} * size[3] * pitch,
                  kPlaneTaps * OddLines(kPieceFloats)});
    const ThreadScratch scratch(
        {plane_floats, kPoints * x_pitch, kPoints * dy_pitch, kPoints * point_sums});
    float *const plane = scratch.buffers[0], *const x = scratch.buffers[1];
    float *const dy = scratch.buffers[2], *const sums = scratch.buffers[3];
    std::vector<int> tile_offsets(Tiles(size));

    for (int64_t block = begin; block < end; ++block) {
      const Box box = blocking_[block];
      x_points.ForEachStagedPlane(problem_.x, box, input, inputs, plane, x, x_pitch,
                                  [&](WinogradPlane staged, const Box&, int) {
                                    staged.least_peak = kLeastInputPeak;
                                    kernels_.winograd_input(staged);
                                  });
      x_points.TileOffsets(box.size, tile_offsets.data());
      const Patch dy_patch(gather_.Pointwise(), {1, 1, box.size[2], box.size[3]}, {pitch, 1});
      ForEachPlane(box, [&](const Box& part, int64_t first_tile) {
        dy_patch.Stage(kernels_, problem_.dy, part, output, outputs, plane, Packing::kFloats,
                       /*prefetches=*/true);
        kernels_.winograd_output_adjoint({plane, box.size[2], box.size[3], dy_patch.row_pitch(),
                                          pitch, outputs, dy + first_tile * dy_layout.pixel_pitch,
                                          dy_pitch, dy_layout.pixel_pitch,
                                          dy_layout.SlabsFor(Tiles(size)), kLeastCotangentPeak});
      });
      for (int i = 0; i < part_inputs.count(); ++i) {
        const std::vector<int> row_offsets =
            x_points.TapOffsets(part_inputs.First(i), part_inputs.Size(i));
        const Product product = {.rows = static_cast<int>(row_offsets.size()),
                                 .columns = outputs,
                                 .depth = static_cast<int>(Tiles(box.size)),
                                 .depth_block = DepthBlock(kernels_),
                                 .a = x,
                                 .row_offsets = row_offsets.data(),
                                 .depth_offsets = tile_offsets.data(),
                                 .b = dy,
                                 .b_step = dy_layout.pixel_pitch,
                                 .b_panel = dy_layout.Offset(Tiles(size), kernels_.panel),
                                 .c = sums,
                                 .c_pitch = sums_pitch,
                                 .accumulate = block > begin};
        MultiplyPoints(product, x_pitch, dy_pitch, point_sums, in_parts);
        if (block + 1 < end) continue;
        StoreSums(split, {0, 0, input + part_inputs.First(i), part_inputs.Size(i), output, outputs},
                  sums, sums_pitch, point_sums, plane);
      }
    }
  }

  // `product` is the first point's. Its matrices overflow L2, so each fetches those of the next.
  void MultiplyPoints(Product product, int64_t a_pitch, int64_t b_pitch, int64_t c_pitch,
                      bool is_part) const {
    const std::pair<const float*, int64_t> matrices[] = {
        {product.a, a_pitch}, {product.b, b_pitch}, {product.c, c_pitch}};
    for (int p = 0; p < kPoints;
         ++p, product.a += a_pitch, product.b += b_pitch, product.c += c_pitch) {
      if (p < kWinogradPoints && !view_.Uses(p)) continue;
      Lookahead lookahead;
      const int next = p == kWinogradPoints ? 0 : view_.Next(p) ? view_.Next(p) : kWinogradPoints;
      if (is_part) {  // A part's x and sums are small.
        product.stream_b = true;
        product.next_b = matrices[1].first + next * b_pitch;
      } else {
        for (const auto& [matrix, floats] : matrices) {
          const auto first = reinterpret_cast<uintptr_t>(matrix + next * floats);
          lookahead.ranges[lookahead.count++] = {first, first + floats * sizeof(float)};
        }
      }
      product.lookahead = &lookahead;
      kernels_.multiply(product);
    }
  }

  // Transforms the sums for `part` back, for all of its taps. `taps` is scratch.
  void StoreSums(int split, Weights::Part part, float* sums, int pitch, int64_t point_pitch,
                 float* taps) const {
    const Chunks pieces(part.inputs, 1, kPieceFloats / pitch);
    const int64_t tap_pitch = OddLines(pieces.size * pitch);
    for (; part.tap < gather_.axes[0].taps; ++part.tap, sums += part.inputs * pitch) {
      rounding_splits_.Store(kernels_, split, part, sums + kWinogradPoints * point_pitch, pitch);
      for (int piece = 0; piece < pieces.count(); ++piece) {
        const int first = pieces.First(piece), count = pieces.Size(piece);
        kernels_.winograd_weights_adjoint(
            {taps, tap_pitch, sums + first * pitch, point_pitch, count * pitch});
        for (int tap = 0; tap < kPlaneTaps; ++tap) {
          // The points that were left out reach only the taps that the kernel lacks.
          const int kernel_tap = view_.KernelTap(0, part.tap, tap);
          if (kernel_tap < 0) continue;
          splits_.Store(kernels_, split,
                        {0, kernel_tap, part.input + first, count, part.output, part.outputs},
                        taps + tap * tap_pitch, pitch);
        }
      }
    }
  }

  const Context& context_;
  const Kernels& kernels_;
  const WinogradView view_;
  const KernelGradient& problem_;
  const Gather& gather_;
  Chunks outputs_, inputs_;
  const Blocking blocking_;
  SharedScratch scratch_;
  const Splits splits_;
  const KernelGradient rounding_;
  const Splits rounding_splits_;
};

}  // namespace

void KernelGradientWinograd(const Context& context, const KernelGradient& problem) {
  const WinogradView view = *WinogradView::Of(problem.gather);
  const ExactRows exact(context.kernels, problem, view);
  if (exact.all()) return KernelGradientDirect(context, problem);
  KernelRows doubtful = WinogradKernelGradient(context, problem).Run();
  exact.AddTo(doubtful);
  if (!doubtful.empty()) KernelRowsDirect(context, problem, doubtful);
}

size_t WinogradWorkspace(const Context& context, const KernelGradient& problem) {
  return std::max(WinogradKernelGradient(context, problem).WorkspaceBytes(),
                  DirectWorkspace(context, problem));
}

}  // namespace jax_fused::cpu
