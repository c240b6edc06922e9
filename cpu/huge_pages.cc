#include "cpu/huge_pages.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>

namespace jax_fused::cpu {

#ifdef MADV_HUGEPAGE
namespace {

constexpr size_t kLeastAdvisedBytes = 128 << 10;  // Smaller blocks are recycled, so already mapped.
constexpr int kLeastPageBytes = 4096;
constexpr int kRememberedPages = 1 << 15;  // A step may have 64 GB of temporaries.
constexpr int kMostMappings = 16 << 10;    // A quarter of Linux's default limit.
constexpr int kHintsPerCount = 1024;       // Counting takes about a millisecond.

// Here a page is a huge one, and is known by its number.
void* AddressOf(uintptr_t page) { return reinterpret_cast<void*>(page * kHugePageBytes); }

// Only then can a fault bring it in whole. The allocator writes a header beside each block, so a
// page that holds the edge of one is never untouched.
bool IsUntouched(uintptr_t page) {
  std::array<unsigned char, kHugePageBytes / kLeastPageBytes> residence = {};
  // Most are in use throughout, and one small page is much quicker to ask about.
  if (mincore(AddressOf(page), 1, residence.data()) != 0 || residence[0] & 1) return false;
  if (mincore(AddressOf(page), kHugePageBytes, residence.data()) != 0) return false;
  unsigned char any = 0;
  for (const unsigned char each : residence) any |= each;
  return !(any & 1);
}

// Returns whether it had been noted before.
bool NoteUntouched(uintptr_t page) {
  static std::atomic<uintptr_t> noted[kRememberedPages];
  return noted[page % kRememberedPages].exchange(page, std::memory_order_relaxed) == page;
}

// Zero if the system does not say.
int64_t CountMappings() {
  const int file = open("/proc/self/maps", O_RDONLY | O_CLOEXEC);
  if (file < 0) return 0;
  int64_t lines = 0;
  char text[4096];
  for (ssize_t size; (size = read(file, text, sizeof text)) > 0;) {
    lines += std::count(text, text + size, '\n');
  }
  close(file);
  return lines;
}

// A result that is kept can still land where temporaries have been, and be hinted.
bool HasMappingsToSpare() {
  static std::atomic<uint32_t> hints{0};
  static std::atomic<bool> has_spare{true};
  if (hints++ % kHintsPerCount == 0) has_spare = CountMappings() < kMostMappings;
  return has_spare;
}

}  // namespace

void AskForHugePages(void* data, size_t bytes) { madvise(data, bytes, MADV_HUGEPAGE); }

void AskForHugePagesIfRemapped(void* data, size_t bytes) {
  if (bytes < kLeastAdvisedBytes) return;
  // Whole huge pages, since one small page at a buffer's end would deny its neighbours theirs.
  const uintptr_t address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t end = (address + bytes - 1) / kHugePageBytes + 1;
  for (uintptr_t page = address / kHugePageBytes; page < end; ++page) {
    const uintptr_t first = page;
    while (page < end && IsUntouched(page) && NoteUntouched(page)) ++page;
    if (page > first && HasMappingsToSpare()) {
      AskForHugePages(AddressOf(first), (page - first) * kHugePageBytes);
    }
  }
}
#else
void AskForHugePages(void*, size_t) {}
void AskForHugePagesIfRemapped(void*, size_t) {}
#endif

}  // namespace jax_fused::cpu
