// Prints NVIDIA's fragment layouts as CuTe defines them, one to a line: a name, then the index of
// every value of every lane.
#include <cstdio>
#include <cute/tensor.hpp>

template <typename Layout>
void Print(const char* instruction, const char* operand) {
  std::printf("%s.%s", instruction, operand);
  for (int lane = 0; lane < cute::size<0>(Layout{}); ++lane) {
    for (int value = 0; value < cute::size<1>(Layout{}); ++value) {
      std::printf(" %d", int{Layout{}(lane, value)});
    }
  }
  std::printf("\n");
}

// Indices are column-major, in matrices of M x K, N x K and M x N.
template <typename Instruction>
void PrintMma(const char* name) {
  using Traits = cute::MMA_Traits<Instruction>;
  Print<typename Traits::ALayout>(name, "a");
  Print<typename Traits::BLayout>(name, "b");
  Print<typename Traits::CLayout>(name, "c");
}

// Indices count bits.
template <typename Instruction>
void PrintCopy(const char* name) {
  using Traits = cute::Copy_Traits<Instruction>;
  Print<typename Traits::SrcLayout>(name, "source");
  Print<typename Traits::DstLayout>(name, "target");
}

int main() {
  PrintMma<cute::SM80_16x8x16_F32F16F16F32_TN>("MultiplyF16");
  PrintMma<cute::SM80_16x8x16_F32BF16BF16F32_TN>("MultiplyBF16");
  PrintMma<cute::SM80_16x8x8_F32TF32TF32F32_TN>("MultiplyTF32");
  PrintCopy<cute::SM75_U32x4_LDSM_N>("Matrices");
  PrintCopy<cute::SM75_U16x8_LDSM_T>("MatricesTransposed");
}
