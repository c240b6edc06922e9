#include "cpu/parallel.h"

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <exception>
#include <memory>
#include <new>

#include "cpu/chunks.h"

namespace jax_fused::cpu {
namespace {

constexpr double kCyclesWorthAThread = 30e3;
constexpr int kRunsPerThread = 4;  // A claim takes this share of a thread's part of what is left.
constexpr auto kSpinTime = std::chrono::microseconds(100);  // Sleeping and waking cost about this.

std::atomic<int64_t> total_cycles{0}, elapsed_cycles{0};

// Helpers hold this by shared pointer, since one may start after the loop has returned.
class Loop {
 public:
  Loop(int64_t count, int threads, const std::function<void(int64_t, int64_t)>& body)
      : count_(count), threads_(threads), body_(body) {
    std::fegetenv(&caller_environment_);
  }

  // Takes on the caller's handling of subnormals, so that bits do not depend on the thread.
  void Help() {
    std::fenv_t own;
    std::fegetenv(&own);
    std::fesetenv(&caller_environment_);
    Work();
    std::fesetenv(&own);
  }

  void Work() {
    int64_t begin = claimed_;
    while (begin < count_) {
      const int64_t end = begin + CeilDiv(count_ - begin, kRunsPerThread * threads_);
      if (!claimed_.compare_exchange_weak(begin, end)) continue;
      try {
        if (!failed_) body_(begin, end);
      } catch (...) {
        if (!failed_.exchange(true)) error_ = std::current_exception();
      }
      if ((finished_ += end - begin) == count_) finished_.notify_one();
      begin = claimed_;
    }
  }

  void Wait() {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    for (int64_t finished; (finished = finished_) < count_;) {
      if (std::chrono::steady_clock::now() > deadline) finished_.wait(finished);
    }
    if (error_) std::rethrow_exception(error_);
  }

 private:
  const int64_t count_;
  const int threads_;
  const std::function<void(int64_t, int64_t)>& body_;
  std::fenv_t caller_environment_;
  std::atomic<int64_t> claimed_{0}, finished_{0};
  std::atomic<bool> failed_{false};
  std::exception_ptr error_;
};

}  // namespace

void ParallelFor(const Context& context, int64_t count, double cycles,
                 const std::function<void(int64_t, int64_t)>& body) {
  const double most_threads = std::min<int64_t>(context.threads, count);
  const int threads = std::clamp(cycles / kCyclesWorthAThread, 1.0, most_threads);
  total_cycles += cycles;
  elapsed_cycles += cycles * CeilDiv(count, threads) / count;
  if (threads == 1) return body(0, count);
  const auto loop = std::make_shared<Loop>(count, threads, body);
  try {
    for (int helper = 1; helper < threads; ++helper) context.schedule([loop] { loop->Help(); });
  } catch (const std::bad_alloc&) {
    // Helpers already scheduled may be using `body`, so finish the loop with those.
  }
  loop->Work();
  loop->Wait();
}

bool TooFewTasks(const Context& context, int64_t tasks) {
  // With many threads, a near-perfect balance would take chunks too small to be efficient.
  return tasks < (context.threads <= 8 ? 0.93 : 0.8) * RoundUp(tasks, context.threads);
}

WorkCounters TakeWorkCounters() { return {total_cycles.exchange(0), elapsed_cycles.exchange(0)}; }

}  // namespace jax_fused::cpu
