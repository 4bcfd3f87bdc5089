// Counts pinned memory as torch's caching allocator would hold it: in blocks whose sizes are powers
// of two, each of which is kept for the next request of its size. Only the counts are kept here.
#include <c10/util/llvmMathExtras.h>

#include "runtime.h"

namespace npu {
namespace {

std::mutex counts_mutex;
const bool counts_fork_safe = guard_against_fork<counts_mutex>();

struct Counter {
  int64_t current = 0, peak = 0, allocated = 0, freed = 0;

  void change(int64_t amount) {
    current += amount;
    peak = std::max(peak, current);
    (amount > 0 ? allocated : freed) += std::abs(amount);
  }
};
Counter held_blocks, held_bytes, active_blocks, active_bytes;
const std::pair<const char*, Counter*> kCounters[] = {{"allocations", &held_blocks},
                                                      {"allocated_bytes", &held_bytes},
                                                      {"active_requests", &active_blocks},
                                                      {"active_bytes", &active_bytes}};
auto& active_sizes = *new std::map<const void*, int64_t>;  // by their first bytes
auto& cached_blocks = *new std::map<int64_t, int64_t>;     // how many there are of each size

}  // namespace

void count_pinned_allocation(const void* data, size_t nbytes) {
  std::lock_guard lock(counts_mutex);
  const int64_t size = active_sizes[data] = c10::llvm::PowerOf2Ceil(nbytes);
  active_blocks.change(1);
  active_bytes.change(size);
  if (cached_blocks[size] > 0) {
    --cached_blocks[size];
  } else {
    held_blocks.change(1);
    held_bytes.change(size);
  }
}

void count_pinned_free(const void* data) {
  std::lock_guard lock(counts_mutex);
  const int64_t size = active_sizes.extract(data).mapped();
  active_blocks.change(-1);
  active_bytes.change(-size);
  ++cached_blocks[size];
}

void empty_pinned_cache() {
  std::lock_guard lock(counts_mutex);
  for (const auto& [size, count] : std::exchange(cached_blocks, {})) {
    held_blocks.change(-count);
    held_bytes.change(-count * size);
  }
}

PinnedCounts pinned_counts() {
  std::lock_guard lock(counts_mutex);
  PinnedCounts counts;
  for (const auto& [name, counter] : kCounters) {
    counts[name] = {{"current", counter->current},
                    {"peak", counter->peak},
                    {"allocated", counter->allocated},
                    {"freed", counter->freed}};
  }
  return counts;
}

void reset_pinned_peaks() {
  std::lock_guard lock(counts_mutex);
  for (const auto& [name, counter] : kCounters) counter->peak = counter->current;
}

void reset_pinned_totals() {
  std::lock_guard lock(counts_mutex);
  for (const auto& [name, counter] : kCounters) counter->allocated = counter->freed = 0;
}

}  // namespace npu
