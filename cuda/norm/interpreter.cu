// The pointwise stages for any chain, tiled as in row_tiling.cuh: one read of each operand and one
// write of each result. Per-channel arrays are read again for every two rows, from L1, and so are a
// step's operand and `add` when going backward.
//
// A thread takes a patch of two rows by N channels through the steps one at a time. Registers
// cannot be indexed by step, so the steps' inputs and the sums are in shared memory. The element
// type is a run-time choice too, which leaves two instances of each kernel.
#include "cuda/norm/norm.h"
#include "cuda/norm/reduction.cuh"
#include "cuda/number.cuh"
#include "cuda/rounded_sums.cuh"

namespace jax_fused::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kRows = 2;
constexpr int kWidestPatch = 4;

// Sums move to their totals this often, so that rounding stays small even when a lack of workspace
// leaves a thread a very long run.
constexpr int kRowsPerSubtotal = 256;

template <int N>
using Values = float[kRows][N];

// Moves values between a thread's patch and the arrays that it covers.
template <int N>
struct Patch {
  DType dtype;
  int channels, channel, segment;
  unsigned rows[kRows];
  int real_rows;  // Any others repeat the first.

  __device__ __forceinline__ int64_t Offset(unsigned row) const {
    return int64_t{row} * channels + channel;
  }

  // An absent tensor reads as zeros.
  __device__ __forceinline__ void Read(DType type, const void* tensor, Values<N>& values) const {
#pragma unroll
    for (int i = 0; i < kRows * N; ++i) values[i / N][i % N] = 0.0f;
    if (!tensor) return;
    WithElement(type, [&]<typename T>(T) JAX_FUSED_INLINE_LAMBDA {
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        Unpack(LoadVector<N>(static_cast<const T*>(tensor) + Offset(rows[r])), values[r]);
      }
    });
  }

  __device__ __forceinline__ void ReadPerPixel(DType type, const void* tensor,
                                               Values<N>& values) const {
    WithElement(type, [&]<typename T>(T) JAX_FUSED_INLINE_LAMBDA {
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const float value = ToFloat(LoadVector<1>(static_cast<const T*>(tensor) + rows[r])[0]);
#pragma unroll
        for (int i = 0; i < N; ++i) values[r][i] = value;
      }
    });
  }

  __device__ __forceinline__ void ReadFlags(const void* tensor, Values<N>& values,
                                            bool per_pixel) const {
    const uint8_t* const flags = static_cast<const uint8_t*>(tensor);
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      Vector<uint8_t, N> bytes{};
      if (per_pixel) {
        bytes[0] = LoadVector<1>(flags + rows[r])[0];
      } else {
        bytes = LoadVector<N>(flags + Offset(rows[r]));
      }
#pragma unroll
      for (int i = 0; i < N; ++i) values[r][i] = per_pixel ? bytes[0] : bytes[i];
    }
  }

  __device__ __forceinline__ void ReadChannels(const float* array, float (&values)[N]) const {
    LoadChannels(array + Offset(segment), values);
  }

  __device__ __forceinline__ void Write(DType type, void* tensor, const Values<N>& values) const {
    if (!tensor) return;
    WithElement(type, [&]<typename T>(T) JAX_FUSED_INLINE_LAMBDA {
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        if (r < real_rows)
          StoreVector(static_cast<T*>(tensor) + Offset(rows[r]), Pack<T>(values[r]));
      }
    });
  }

  __device__ __forceinline__ void AddToSubtotal(int plane, const Values<N>& terms) const {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      float sum = terms[0][i];
#pragma unroll
      for (int r = 1; r < kRows; ++r) sum += r < real_rows ? terms[r][i] : 0.0f;
      SharedSlot(threadIdx.x, plane * N + i) += sum;
    }
  }
};

// What a step of this kind reads, for a whole patch.
template <typename Kind, int N>
struct StepOperands {
  float mean[N] = {}, scale[N] = {}, offset[N] = {}, alpha[N];
  Values<N> operand = {};
  Tie tie;

  __device__ __forceinline__ StepOperands(const Step& step, const Patch<N>& patch) : tie(step.tie) {
#pragma unroll
    for (int i = 0; i < N; ++i) alpha[i] = step.alpha;
    if constexpr (Kind::kTraits.alphas) patch.ReadChannels(step.alphas, alpha);
    if constexpr (Kind::kTraits.affine) {
      patch.ReadChannels(step.affine.mean, mean);
      patch.ReadChannels(step.affine.scale, scale);
      patch.ReadChannels(step.affine.offset, offset);
    }
    if constexpr (Kind::kTraits.operand) {
      const DType type = Widened(patch.dtype, step.wide_operand);
      step.per_pixel ? patch.ReadPerPixel(type, step.operand, operand)
                     : patch.Read(type, step.operand, operand);
    }
    if constexpr (Kind::kTraits.flags) patch.ReadFlags(step.operand, operand, step.per_pixel);
  }

  __device__ __forceinline__ StepInputs<Number> At(int r, int i) const {
    return {mean[i], scale[i], offset[i], operand[r][i], alpha[i], tie};
  }
};

template <int N>
__device__ __forceinline__ void StepForward(const Step& step, const Patch<N>& patch, Values<N>& v) {
  Visit(Steps{}, step.kind, [&]<typename Kind>(Kind) JAX_FUSED_INLINE_LAMBDA {
    const StepOperands<Kind, N> operands(step, patch);
#pragma unroll
    for (int e = 0; e < kRows * N; ++e) {
      v[e / N][e % N] = Kind::Value(Number(v[e / N][e % N]), operands.At(e / N, e % N)).v;
    }
  });
}

// Adds an affine's rounded sums to `plane` and the next. `g` is the gradient of the step's output,
// and `add` is what joins the gradient of its input before that is stored.
template <int N>
__device__ __forceinline__ void AddRoundedSums(const Step& step, const Patch<N>& patch,
                                               const Values<N>& input, const Values<N>& g,
                                               const void* add, int plane) {
  const bool is_added = step.kind == Steps::kIndexOf<steps::AddAffine>;
  const StepOperands<steps::AddAffine, N> operands(step, patch);
  Values<N> unrounded, terms, centred_terms;
  patch.Read(patch.dtype, is_added ? nullptr : add, unrounded);
#pragma unroll
  for (int e = 0; e < kRows * N; ++e) {
    const int r = e / N, i = e % N;
    terms[r][i] = g[r][i];
    unrounded[r][i] = (Number(g[r][i]) * operands.scale[i] + unrounded[r][i]).v;
  }
  WithElement(Widened(patch.dtype, step.wide_operand), [&]<typename T>(T) JAX_FUSED_INLINE_LAMBDA {
#pragma unroll
    for (int r = 0; r < kRows; ++r) MatchStored<T>(terms[r], operands.scale, unrounded[r]);
  });
#pragma unroll
  for (int e = 0; e < kRows * N; ++e) {
    const int r = e / N, i = e % N;
    const Number v = is_added ? operands.operand[r][i] : input[r][i];
    centred_terms[r][i] =
        steps::Affine::Reverse(v, Number(terms[r][i]), operands.At(r, i)).centred_sum.v;
  }
  patch.AddToSubtotal(plane, terms);
  patch.AddToSubtotal(plane + 1, centred_terms);
}

// Takes `g` from the step's output to its input. Its sums, unless they are rounded, go to the
// planes just before `plane`, which moves back over them.
template <int N>
__device__ __forceinline__ void StepBackward(const Step& step, const Patch<N>& patch,
                                             const Values<N>& input, Values<N>& g, int& plane) {
  Visit(Steps{}, step.kind, [&]<typename Kind>(Kind) JAX_FUSED_INLINE_LAMBDA {
    const StepOperands<Kind, N> operands(step, patch);
    Values<N> gradient, terms, centred_terms;
#pragma unroll
    for (int e = 0; e < kRows * N; ++e) {
      const int r = e / N, i = e % N;
      const auto out = Kind::Reverse(Number(input[r][i]), Number(g[r][i]), operands.At(r, i));
      g[r][i] = out.input.v;
      gradient[r][i] = out.operand.v;
      terms[r][i] = out.sum.v;
      centred_terms[r][i] = out.centred_sum.v;
    }
    if constexpr (Kind::kTraits.operand)
      patch.Write(Widened(patch.dtype, step.wide_operand), step.gradient, gradient);
    if constexpr (Kind::kTraits.affine || Kind::kTraits.alphas) {
      if (step.rounds_sums) return;
      if (step.centred_sum) patch.AddToSubtotal(--plane, centred_terms);
      if (step.sum) patch.AddToSubtotal(--plane, terms);
    }
  });
}

// A thread's floats in shared memory are the subtotals, the totals, and each step's input.
constexpr int SharedFloats(int n, int planes, int saved_steps) {
  return (2 * planes + saved_steps * kRows) * n;
}

template <int N>
__device__ __forceinline__ void RunPatch(const PointwiseCall& call, const Patch<N>& patch, int) {
  Values<N> values;
  patch.Read(call.dtype, call.x, values);
#pragma unroll 1
  for (int s = 0; s < call.chain.count; ++s) StepForward(call.chain.steps[s], patch, values);
  patch.Write(call.y_dtype, call.y, values);
  if (call.sum) patch.AddToSubtotal(0, values);
}

template <int N>
__device__ __forceinline__ void RunPatch(const PointwiseBackwardCall& call, const Patch<N>& patch,
                                         int planes) {
  const Chain& chain = call.chain;
  Values<N> values, g;
  patch.Read(call.dtype, chain.count > 0 ? call.x : nullptr, values);
  patch.Read(call.y_dtype, call.dy, g);
  if (call.dsum) {
    float dsum[N];
    patch.ReadChannels(call.dsum, dsum);
#pragma unroll
    for (int e = 0; e < kRows * N; ++e) g[e / N][e % N] += dsum[e % N];
  }
#pragma unroll 1
  for (int s = 0; s < chain.count; ++s) {
#pragma unroll
    for (int e = 0; e < kRows * N; ++e) {
      SharedSlot(threadIdx.x, SharedFloats(N, planes, s) + e) = values[e / N][e % N];
    }
    if (s + 1 < chain.count) StepForward(chain.steps[s], patch, values);
  }
#pragma unroll 1
  for (int s = chain.count - 1, plane = planes; s >= 0; --s) {
#pragma unroll
    for (int e = 0; e < kRows * N; ++e) {
      values[e / N][e % N] = SharedSlot(threadIdx.x, SharedFloats(N, planes, s) + e);
    }
    const Step& step = chain.steps[s];
    if (step.rounds_sums) AddRoundedSums(step, patch, values, g, call.add, plane -= 2);
    StepBackward(step, patch, values, g, plane);
  }
  if (call.dx && call.add) {
    patch.Read(call.dtype, call.add, values);
#pragma unroll
    for (int e = 0; e < kRows * N; ++e) g[e / N][e % N] += values[e / N][e % N];
  }
  patch.Write(call.dtype, call.dx, g);
}

template <typename Call, int N>
__global__ void __launch_bounds__(kThreads, 4)
    InterpreterKernel(const RowTiling tiling, const __grid_constant__ Call call,
                      const __grid_constant__ Planes planes) {
  const RowCursor cursor = tiling.Cursor();
  const int lanes = tiling.row_lanes.value(), sums = planes.count * N;
  for (int i = 0; i < 2 * sums; ++i) SharedSlot(threadIdx.x, i) = 0.0f;
  for (unsigned row = cursor.first_row; row < cursor.end_row;) {
#pragma unroll 1
    for (int done = 0; done < kRowsPerSubtotal && row < cursor.end_row; done += kRows) {
      Patch<N> patch{call.dtype, tiling.extent.channels, cursor.channel, cursor.segment, {}, 0};
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const bool real = row + r * lanes < cursor.end_row;
        patch.rows[r] = real ? row + r * lanes : row;
        patch.real_rows += real;
      }
      RunPatch(call, patch, planes.count);
      row += kRows * lanes;
    }
    for (int i = 0; i < sums; ++i) {
      SharedSlot(threadIdx.x, sums + i) += SharedSlot(threadIdx.x, i);
      SharedSlot(threadIdx.x, i) = 0.0f;
    }
  }
  for (int plane = 0; plane < planes.count; ++plane) {
    float totals[1][N];
#pragma unroll
    for (int i = 0; i < N; ++i) totals[0][i] = SharedSlot(threadIdx.x, sums + plane * N + i);
    SumRowLanes(tiling, cursor, totals);
    if (cursor.active && cursor.row_lane == 0) planes.Store(plane, cursor, totals[0]);
    __syncthreads();  // The next plane hands over through the same slots.
  }
}

// Whether the buffers suit the widest patch.
template <typename... Pointees>
bool SuitVectors(const PointwiseOperands& call, const Pointees*... others) {
  bool suit =
      call.extent.channels % kWidestPatch == 0 && AreAligned(kVectorBytes, call.x, others...);
  for (int s = 0; s < call.chain.count; ++s) {
    const Step& step = call.chain.steps[s];
    suit &= AreAligned(kVectorBytes, step.per_pixel ? nullptr : step.operand, step.affine.mean,
                       step.affine.scale, step.affine.offset, step.alphas, step.sum,
                       step.centred_sum, step.gradient);
  }
  return suit;
}

Reduction PlanReduction(const PointwiseOperands& call, bool vectors, const Sums& sums,
                        int multiprocessors) {
  return Reduction(call.extent,
                   {.vector_size = vectors ? kWidestPatch : 1, .max_threads = kThreads}, sums,
                   call.workspace, multiprocessors);
}

Reduction PlanReduction(const PointwiseCall& call, int multiprocessors) {
  return PlanReduction(call, SuitVectors(call, call.y, call.sum), {{call.sum}, call.sum ? 1 : 0},
                       multiprocessors);
}

Reduction PlanReduction(const PointwiseBackwardCall& call, int multiprocessors) {
  return PlanReduction(call, SuitVectors(call, call.dy, call.dsum, call.add, call.dx),
                       SumsOf(call.chain), multiprocessors);
}

template <typename Call>
void LaunchInterpreter(cudaStream_t stream, const Call& call, int saved_steps) {
  const Reduction reduction = PlanReduction(call, MultiprocessorCount());
  const RowTiling& tiling = reduction.tiling;
  const Planes planes = reduction.Targets();
  const LaunchShape shape =
      tiling.Shape(SharedFloats(tiling.vector_size, planes.count, saved_steps));
  if (tiling.vector_size == 1) {
    LaunchKernel<InterpreterKernel<Call, 1>>(stream, shape, tiling, call, planes);
  } else {
    LaunchKernel<InterpreterKernel<Call, kWidestPatch>>(stream, shape, tiling, call, planes);
  }
  reduction.FinishSums(stream);
}

}  // namespace

void Interpret(cudaStream_t stream, const PointwiseCall& call) {
  LaunchInterpreter(stream, call, 0);
}

void Interpret(cudaStream_t stream, const PointwiseBackwardCall& call) {
  LaunchInterpreter(stream, call, call.chain.count);
}

size_t WorkspaceBytes(const PointwiseCall& call) {
  return PlanReduction(call, kPlannedMultiprocessors).WorkspaceBytes();
}

size_t WorkspaceBytes(const PointwiseBackwardCall& call) {
  return PlanReduction(call, kPlannedMultiprocessors).WorkspaceBytes();
}

}  // namespace jax_fused::cuda
