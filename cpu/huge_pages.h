// Asking Linux for huge pages, which spare page faults and the TLB.
//
// A hint splits the mapping that it falls in, and a process may have only some 65,000 of those. So
// memory that the caller may keep for long is hinted sparingly.
#pragma once

#include <cstddef>
#include <cstdint>

namespace jax_fused::cpu {

inline constexpr int64_t kHugePageBytes = 2 << 20;

// For our own scratch, in whole huge pages.
void AskForHugePages(void* data, size_t bytes);

// For a result that is about to be written. XLA maps a step's temporaries afresh each time, and
// faulting them in 4 KB at a time can take longer than the step's own work. So this hints the huge
// pages that are untouched now and were once before, which a result that is kept never is again.
void AskForHugePagesIfRemapped(void* data, size_t bytes);

}  // namespace jax_fused::cpu
