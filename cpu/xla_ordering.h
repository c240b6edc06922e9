// Tells ThreadSanitizer of the orderings that XLA provides. XLA is not instrumented, so without
// this every task and every buffer that it passes between threads would look like a race.
#pragma once

#include <functional>
#include <utility>

#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#endif

namespace jax_fused::cpu {

#ifdef __SANITIZE_THREAD__

// Runs after it was moved into the pool's queue.
class PoolTask {
 public:
  explicit PoolTask(std::function<void()> task) : task_(std::move(task)) {}
  PoolTask(PoolTask&& other) : task_(std::move(other.task_)) { __tsan_release(this); }

  void operator()() {
    __tsan_acquire(this);
    task_();
  }

 private:
  std::function<void()> task_;
};

// A call follows those that ended before it began. Calls that overlap stay unordered.
class CallScope {
 public:
  CallScope() { __tsan_acquire(&ended_calls_); }
  ~CallScope() { __tsan_release(&ended_calls_); }

 private:
  static inline char ended_calls_;
};

#else

using PoolTask = std::function<void()>;
struct [[maybe_unused]] CallScope {};

#endif

}  // namespace jax_fused::cpu
