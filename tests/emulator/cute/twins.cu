// Each kernel here is built twice, on cuda/ptx.cuh and on CuTe, to compare their machine code.
#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "cuda/launch.cuh"
#include "cuda/ptx.cuh"
#include "cuda/vectors.cuh"

using namespace jax_fused::cuda;

template <bool kOurs, typename T, typename Twin>
__device__ void Multiply(uint32_t* data) {
  data += 10 * threadIdx.x;
  const uint32_t a[4] = {data[0], data[1], data[2], data[3]}, b[2] = {data[4], data[5]};
  float c[4];
  for (int i = 0; i < 4; ++i) c[i] = __uint_as_float(data[6 + i]);
  if constexpr (kOurs) {
    Mma<T>(c, a, b);
  } else {
    Twin::fma(c[0], c[1], c[2], c[3], a[0], a[1], a[2], a[3], b[0], b[1], c[0], c[1], c[2], c[3]);
  }
  for (int i = 0; i < 4; ++i) data[i] = __float_as_uint(c[i]);
}

template <bool kOurs, bool kTransposed, typename Twin>
__device__ void Matrices(uint32_t* data) {
  const cute::uint128_t* row = SharedMemory<cute::uint128_t>() + threadIdx.x;
  uint32_t fragment[4];
  if constexpr (kOurs) {
    LoadMatrices<kTransposed>(fragment, row);
  } else {
    Twin::copy(*row, fragment[0], fragment[1], fragment[2], fragment[3]);
  }
  for (int i = 0; i < 4; ++i) data[4 * threadIdx.x + i] = fragment[i];
}

template <bool kOurs, int kBytes, template <typename, typename> typename Twin>
__device__ void Copy(uint32_t* data) {
  using Piece = Word<kBytes>;
  const Piece* source = reinterpret_cast<Piece*>(data) + threadIdx.x;
  Piece* target = SharedMemory<Piece>() + threadIdx.x;
  if constexpr (kOurs) {
    CopyAsync<kBytes>(target, source, threadIdx.y);
    CommitCopies();
    WaitForCopies<2>();
  } else {
    Twin<Piece, Piece>::copy(*source, *target, threadIdx.y);
    cute::cp_async_fence();
    cute::cp_async_wait<2>();
  }
}

#define TWINS(name, body, ...)                                                              \
  extern "C" __global__ void ours_##name(uint32_t* data) { body<true, __VA_ARGS__>(data); } \
  extern "C" __global__ void cute_##name(uint32_t* data) { body<false, __VA_ARGS__>(data); }

TWINS(mma_f16, Multiply, __half, cute::SM80_16x8x16_F32F16F16F32_TN)
TWINS(mma_bf16, Multiply, __nv_bfloat16, cute::SM80_16x8x16_F32BF16BF16F32_TN)
TWINS(mma_tf32, Multiply, float, cute::SM80_16x8x8_F32TF32TF32F32_TN)
TWINS(ldmatrix_x4, Matrices, false, cute::SM75_U32x4_LDSM_N)
TWINS(ldmatrix_x4_trans, Matrices, true, cute::SM75_U16x8_LDSM_T)
TWINS(copy_4, Copy, 4, cute::SM80_CP_ASYNC_CACHEALWAYS_ZFILL)
TWINS(copy_16, Copy, 16, cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL)
