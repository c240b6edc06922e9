// The parallel loop that every stage runs on its caller's threads.
#pragma once

#include <cstdint>
#include <functional>

#include "cpu/kernels.h"

namespace jax_fused::cpu {

struct Context {
  const Kernels& kernels;
  int threads;                                          // The caller's included.
  std::function<void(std::function<void()>)> schedule;  // May run the task late, or at once.
};

// Calls `body(begin, end)` on runs that together cover [0, count), and rethrows what it throws.
// `cycles` is a rough cost of the whole loop, which decides how many threads are worth waking.
//
// The caller claims runs too and waits only for runs already claimed, so a pool whose threads are
// all busy, or are all in here, cannot deadlock.
void ParallelFor(const Context& context, int64_t count, double cycles,
                 const std::function<void(int64_t, int64_t)>& body);

// Whether `tasks` of equal length would leave threads idle. Cutting channels finer changes no sum,
// so that may depend on the number of threads, as cutting pixels may not.
bool TooFewTasks(const Context& context, int64_t tasks);

// Totals over all loops since the last reading, which let tests see how work is shared out.
struct WorkCounters {
  int64_t cycles;          // As estimated for ParallelFor.
  int64_t elapsed_cycles;  // The same on the busiest thread, had every item cost the same.
};
WorkCounters TakeWorkCounters();

}  // namespace jax_fused::cpu
