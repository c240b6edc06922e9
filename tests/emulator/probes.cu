// Each kernel reads `input` and writes `output`. Where the option is `planted`, it is right for 0
// and has one bug for 1.
#include <map>

#include "cuda/divisor.cuh"
#include "cuda/launch.cuh"
#include "cuda/ptx.cuh"
#include "cuda/vectors.cuh"
#include "tests/emulator/probes.h"

namespace probe {

using namespace jax_fused::cuda;
using In = const uint32_t*;
using Out = uint32_t*;

constexpr int kThreads = 64;

// Reverses the block's words.
__global__ void BarrierBeforeRead(In input, Out output, int planted) {
  uint32_t* shared = SharedMemory<uint32_t>();
  shared[threadIdx.x] = input[threadIdx.x];
  planted ? __syncwarp() : __syncthreads();
  output[threadIdx.x] = shared[kThreads - 1 - threadIdx.x];
}

// Reverses the block's words. Here the bug changes no value, in the emulator's order of warps.
__global__ void BarrierBeforeReuse(In input, Out output, int planted) {
  uint32_t* shared = SharedMemory<uint32_t>();
  shared[threadIdx.x] = input[threadIdx.x];
  __syncthreads();
  output[threadIdx.x] = shared[kThreads - 1 - threadIdx.x];
  if (!planted) __syncthreads();
  if (threadIdx.x >= kWarpSize) shared[threadIdx.x] = 0;
}

// Reverses each warp's words.
__global__ void WarpBarrier(In input, Out output, int planted) {
  uint32_t* shared = SharedMemory<uint32_t>();
  shared[threadIdx.x] = input[threadIdx.x];
  if (!planted) __syncwarp();
  output[threadIdx.x] = shared[threadIdx.x ^ 31];
}

// Sums reversed tiles through a pipeline of three stages. The option is 4 * tiles + bug: 1 waits
// for too little, 2 has its barrier before its wait, and 3 has no barrier before reusing the first
// stage.
__global__ void Pipeline(In input, Out output, int option) {
  constexpr int kStages = 3;
  const int tiles = option / 4, bug = option % 4;
  uint32_t* shared = SharedMemory<uint32_t>();
  const auto fetch = [&](int tile) {
    if (tile < tiles) {
      CopyAsync<4>(shared + tile % kStages * kThreads + threadIdx.x,
                   input + tile * kThreads + threadIdx.x);
    }
    CommitCopies();
  };
  for (int tile = 0; tile < kStages - 1; ++tile) fetch(tile);
  uint32_t sum = 0;
  for (int tile = 0; tile < tiles; ++tile) {
    if (bug == 2) __syncthreads();
    bug == 1 ? WaitForCopies<kStages - 1>() : WaitForCopies<kStages - 2>();
    if (bug != 2) __syncthreads();
    fetch(tile + kStages - 1);
    sum += shared[tile % kStages * kThreads + kThreads - 1 - threadIdx.x];
  }
  if (bug != 3) __syncthreads();
  shared[threadIdx.x] = sum;
  output[threadIdx.x] = shared[threadIdx.x];
}

// Copies, with zeros for odd threads, whose source is far out of bounds.
__global__ void ZeroFill(In input, Out output, int planted) {
  uint32_t* slot = SharedMemory<uint32_t>() + threadIdx.x;
  const bool odd = threadIdx.x % 2;
  CopyAsync<4>(slot, odd ? nullptr : input + threadIdx.x, !odd || planted);
  CommitCopies();
  WaitForCopies<0>();
  output[threadIdx.x] = *slot;
}

// The rest of the kernels with a `planted` option copy.
__global__ void Commit(In input, Out output, int planted) {
  uint32_t* slot = SharedMemory<uint32_t>() + threadIdx.x;
  CopyAsync<4>(slot, input + threadIdx.x);
  if (!planted) CommitCopies();
  WaitForCopies<0>();
  output[threadIdx.x] = *slot;
}

__global__ void GlobalRead(In input, Out output, int planted) {
  output[threadIdx.x] = input[static_cast<int>(threadIdx.x) - planted];
}

__global__ void GlobalWrite(In input, Out output, int planted) {
  output[threadIdx.x + planted] = input[threadIdx.x];
}

__global__ void ReadOnly(In input, Out output, int planted) {
  if (planted) output = const_cast<Out>(input);
  output[threadIdx.x] = input[threadIdx.x];
}

__global__ void SharedBounds(In input, Out output, int planted) {
  uint32_t* last = SharedMemory<uint32_t>() + kMaxSharedBytes / 4 - kThreads + planted;
  last[threadIdx.x] = input[threadIdx.x];
  output[threadIdx.x] = last[threadIdx.x];
}

__global__ void GlobalAlignment(In input, Out output, int planted) {
  if (threadIdx.x >= kThreads / 4) return;
  StoreVector(output + 4 * threadIdx.x, LoadVector<4>(input + 4 * threadIdx.x + planted));
}

__global__ void SharedAlignment(In input, Out output, int planted) {
  if (threadIdx.x >= kThreads / 2) return;
  auto* slot = reinterpret_cast<uint64_t*>(SharedMemory<uint32_t>() + planted) + threadIdx.x;
  *slot = reinterpret_cast<const uint64_t*>(input)[threadIdx.x];
  reinterpret_cast<uint64_t*>(output)[threadIdx.x] = *slot;
}

// Runs as two blocks.
__global__ void BlockOverlap(In input, Out output, int planted) {
  const int i = blockIdx.x * (kThreads / 2 - planted) + threadIdx.x;
  if (threadIdx.x < kThreads / 2) output[i] = input[i];
}

__global__ void DivergentShuffle(In input, Out output, int planted) {
  if (planted && threadIdx.x == 5) return;
  output[threadIdx.x] = __shfl_xor_sync(kAllLanes, input[threadIdx.x ^ 1], 1);
}

__global__ void DivergentBarrier(In input, Out output, int planted) {
  if (planted && threadIdx.x < kWarpSize) {
    __syncthreads();
  } else {
    __syncthreads();
  }
  output[threadIdx.x] = input[threadIdx.x];
}

__global__ void Division(In input, Out output, int planted) {
  output[threadIdx.x] = input[threadIdx.x] / (1 - planted);
}

// Runs as two blocks, of which the second reports what it finds.
__global__ void FreshShared(In input, Out output, int) {
  uint32_t* slot = SharedMemory<uint32_t>() + threadIdx.x;
  blockIdx.x ? output[threadIdx.x] = *slot : * slot = input[threadIdx.x];
}

// One warp reads N words a lane from both spaces, `stride` accesses apart.
template <int N>
__global__ void Strided(In input, Out output, int stride) {
  const int offset = threadIdx.x * stride * N;
  output[threadIdx.x] =
      LoadVector<N>(input + offset)[0] & LoadVector<N>(SharedMemory<uint32_t>() + offset)[0];
}

// Both warps read the same words.
__global__ void Reread(In input, Out output, int) {
  output[threadIdx.x] = input[threadIdx.x % kWarpSize];
}

// Loads from a copy of 2048 input words, lane l giving the row at word `l * stride`.
template <bool kTransposed>
__global__ void Matrices(In input, Out output, int stride) {
  uint32_t* shared = SharedMemory<uint32_t>();
  for (int i = 4 * threadIdx.x; i < 2048; i += 4 * kWarpSize) CopyAsync<16>(shared + i, input + i);
  CommitCopies();
  WaitForCopies<0>();
  __syncwarp();
  uint32_t fragment[4];
  LoadMatrices<kTransposed>(fragment, shared + threadIdx.x * stride);
  for (int i = 0; i < 4; ++i) output[threadIdx.x * 4 + i] = fragment[i];
}

// Each lane's input is its registers of a, b and c.
template <typename T>
__global__ void Multiply(In input, Out output, int) {
  input += 10 * threadIdx.x;
  const uint32_t a[4] = {input[0], input[1], input[2], input[3]}, b[2] = {input[4], input[5]};
  float c[4];
  for (int i = 0; i < 4; ++i) c[i] = __uint_as_float(input[6 + i]);
  Mma<T>(c, a, b);
  for (int i = 0; i < 4; ++i) output[4 * threadIdx.x + i] = __float_as_uint(c[i]);
}

__global__ void Tf32(In input, Out output, int) {
  output[threadIdx.x] = RoundToTf32(__uint_as_float(input[threadIdx.x]));
}

// Writes a row each for the four shuffles by 3, and one for a ballot of odd inputs.
__global__ void Shuffles(In input, Out output, int width) {
  const uint32_t value = input[threadIdx.x];
  output += threadIdx.x;
  output[0 * kWarpSize] = __shfl_sync(kAllLanes, value, 3, width);
  output[1 * kWarpSize] = __shfl_up_sync(kAllLanes, value, 3, width);
  output[2 * kWarpSize] = __shfl_down_sync(kAllLanes, value, 3, width);
  output[3 * kWarpSize] = __shfl_xor_sync(kAllLanes, value, 3, width);
  output[4 * kWarpSize] = __ballot_sync(kAllLanes, value % 2);
}

__global__ void Divide(In input, Out output, Divisor divisor) {
  output[threadIdx.x] = divisor.Divide(input[threadIdx.x]);
}

__global__ void Nothing() {}

using Probe = void (*)(cudaStream_t, In, Out, int);

template <auto Kernel, int kBlockThreads = kThreads, int kBlocks = 1>
void Run(cudaStream_t stream, In input, Out output, int option) {
  LaunchKernel<Kernel>(stream, {kBlocks, kBlockThreads, kMaxSharedBytes}, input, output, option);
}

void RunDivide(cudaStream_t stream, In input, Out output, int divisor) {
  LaunchKernel<Divide>(stream, {1, kThreads}, input, output, Divisor(divisor));
}

// The input is a grid, a block and a size of shared memory.
void RunShape(cudaStream_t stream, In input, Out, int) {
  LaunchKernel<Nothing>(
      stream, {dim3(input[0], input[1], input[2]), dim3(input[3], input[4], input[5]), input[6]});
}

}  // namespace probe

void emulator::RunProbe(cudaStream_t stream, std::string_view name, const uint32_t* input,
                        uint32_t* output, int option) {
  using namespace probe;
  const std::map<std::string_view, Probe> probes = {
      {"BarrierBeforeRead", Run<BarrierBeforeRead>},
      {"BarrierBeforeReuse", Run<BarrierBeforeReuse>},
      {"WarpBarrier", Run<WarpBarrier>},
      {"Pipeline", Run<Pipeline>},
      {"ZeroFill", Run<ZeroFill>},
      {"Commit", Run<Commit>},
      {"GlobalRead", Run<GlobalRead>},
      {"GlobalWrite", Run<GlobalWrite>},
      {"ReadOnly", Run<ReadOnly>},
      {"SharedBounds", Run<SharedBounds>},
      {"GlobalAlignment", Run<GlobalAlignment>},
      {"SharedAlignment", Run<SharedAlignment>},
      {"BlockOverlap", Run<BlockOverlap, kThreads, 2>},
      {"DivergentShuffle", Run<DivergentShuffle>},
      {"DivergentBarrier", Run<DivergentBarrier>},
      {"Division", Run<Division>},
      {"FreshShared", Run<FreshShared, kThreads, 2>},
      {"Reread", Run<Reread>},
      {"Strided1", Run<Strided<1>, kWarpSize>},
      {"Strided2", Run<Strided<2>, kWarpSize>},
      {"Strided4", Run<Strided<4>, kWarpSize>},
      {"Matrices", Run<Matrices<false>, kWarpSize>},
      {"MatricesTransposed", Run<Matrices<true>, kWarpSize>},
      {"MultiplyF16", Run<Multiply<__half>, kWarpSize>},
      {"MultiplyBF16", Run<Multiply<__nv_bfloat16>, kWarpSize>},
      {"MultiplyTF32", Run<Multiply<float>, kWarpSize>},
      {"Tf32", Run<Tf32>},
      {"Shuffles", Run<Shuffles, kWarpSize>},
      {"Divide", RunDivide},
      {"Shape", RunShape},
  };
  probes.at(name)(stream, input, output, option);
}
