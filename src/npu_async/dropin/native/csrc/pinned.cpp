// Pinned host memory.
#include <c10/core/impl/alloc_cpu.h>

#include <map>

#include "runtime.h"

namespace npu {
namespace {

std::mutex pinned_mutex;
const bool pinned_fork_safe = guard_against_fork<pinned_mutex>();
auto& pinned_spans = *new std::map<const char*, std::pair<size_t, int64_t>>;  // size and id
int64_t last_pinned = 0;

void unpin(const void* data) {
  std::unique_lock lock(pinned_mutex);
  const auto span = pinned_spans.extract(static_cast<const char*>(data));
  lock.unlock();
  if (span) forget_pinned_uses(span.mapped().second);
}

void free_pinned(void* data) {
  unpin(data);
  c10::free_cpu(data);
}

struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t nbytes) override {
    if (nbytes == 0) return {nullptr, c10::kCPU};
    void* data = c10::alloc_cpu(nbytes);
    std::memset(data, 0xFF, nbytes);  // so that reading a download early is never right by luck
    std::lock_guard lock(pinned_mutex);
    pinned_spans[static_cast<const char*>(data)] = {nbytes, ++last_pinned};
    return {data, data, free_pinned, c10::kCPU};
  }
  void copy_data(void* to, const void* from, size_t count) const override {
    default_copy_data(to, from, count);
  }
};

}  // namespace

c10::Allocator* pinned_allocator() {
  static auto* allocator = new PinnedAllocator;
  return allocator;
}

void set_pinned(uintptr_t address, size_t nbytes) {
  const auto* data = reinterpret_cast<const char*>(address);
  if (!nbytes) return unpin(data);
  std::lock_guard lock(pinned_mutex);
  pinned_spans[data] = {nbytes, ++last_pinned};
}

std::pair<int64_t, int64_t> pinned_place(const void* data) {
  const auto* byte = static_cast<const char*>(data);
  std::lock_guard lock(pinned_mutex);
  auto span = pinned_spans.upper_bound(byte);
  if (span == pinned_spans.begin()) return {0, 0};
  --span;
  const auto& [nbytes, id] = span->second;
  if (byte >= span->first + nbytes) return {0, 0};
  return {id, byte - span->first};
}

}  // namespace npu
