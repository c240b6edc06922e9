// Cutting a range into nearly equal pieces, and sampling it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>

namespace jax_fused::cpu {

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }

// A range of rows, channels or groups, cut into chunks that are multiples of `unit`.
struct Chunks {
  Chunks(int total, int unit, int64_t limit) : total(total), unit(unit) {
    const int64_t units = CeilDiv(total, unit);
    const int64_t chunks = CeilDiv(units, std::max<int64_t>(1, limit / unit));
    size = std::min<int64_t>(total, CeilDiv(units, chunks) * unit);
  }

  int count() const { return CeilDiv(total, size); }
  int First(int chunk) const { return chunk * size; }
  int Size(int chunk) const { return std::min(size, total - First(chunk)); }
  double Imbalance() const { return static_cast<double>(size) * count() / total; }
  bool CanHalve() const { return size > unit; }
  void Halve() { size = RoundUp(CeilDiv(size, 2), unit); }

  int total, unit, size;
};

// Every index below `count`, in steps of the golden ratio, which spread any number of them evenly.
class Scatter {
 public:
  explicit Scatter(int64_t count) : count_(count), stride_(0.618 * count) {
    while (std::gcd(stride_, count_) != 1) ++stride_;
  }

  int64_t operator[](int64_t nth) const { return (count_ / 2 + nth * stride_) % count_; }

 private:
  int64_t count_, stride_;
};

}  // namespace jax_fused::cpu
