// Allocates pinned host memory, and knows which of the host's bytes are pinned.
#include <map>

#include "shapes.h"

namespace npu {
namespace {

std::mutex pinned_mutex;
const bool pinned_fork_safe = guard_against_fork<pinned_mutex>();

struct PinnedBuffer {
  size_t nbytes;
  int64_t id;
};
auto& pinned_buffers = *new std::map<const char*, PinnedBuffer>;  // by their first bytes
int64_t last_pinned = 0;

void free_pinned(void* data) {
  count_pinned_free(data);
  unpin(data);
  free_on_host(data);
}

// A pointer's context, which a queued upload may share.
using SharedBuffer = std::shared_ptr<void>;

void release_buffer(void* context) { delete static_cast<SharedBuffer*>(context); }

struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t nbytes) override {
    if (nbytes == 0) return {nullptr, c10::kCPU};
    void* data = allocate_on_host(nbytes);
    count_pinned_allocation(data, nbytes);
    // It is filled so that reading a download early is never right by luck.
    if (!is_large(nbytes, c10::kFloat)) std::memset(data, 0xFF, nbytes);
    pin(data, nbytes);
    return {data, new SharedBuffer(data, free_pinned), release_buffer, c10::kCPU};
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

at::Tensor keeping_its_buffer(const at::Tensor& tensor) {
  const auto* buffer = tensor.storage().data_ptr().cast_context<SharedBuffer>(release_buffer);
  if (!buffer) return {};
  c10::DataPtr data(buffer->get(), new SharedBuffer(*buffer), release_buffer, c10::kCPU);
  return over(host_bytes(tensor.storage().nbytes(), std::move(data)), tensor);
}

void pin(const void* data, size_t nbytes) {
  std::lock_guard lock(pinned_mutex);
  pinned_buffers[static_cast<const char*>(data)] = {nbytes, ++last_pinned};
}

void unpin(const void* data) {
  std::unique_lock lock(pinned_mutex);
  const auto entry = pinned_buffers.extract(static_cast<const char*>(data));
  lock.unlock();
  if (entry) forget_pinned_uses(entry.mapped().id);
}

std::optional<PinnedPlace> pinned_place(const void* data) {
  const auto* byte = static_cast<const char*>(data);
  std::lock_guard lock(pinned_mutex);
  const auto next = pinned_buffers.upper_bound(byte);
  if (next == pinned_buffers.begin()) return std::nullopt;
  const auto& [first_byte, buffer] = *std::prev(next);
  if (byte >= first_byte + buffer.nbytes) return std::nullopt;
  return PinnedPlace{buffer.id, byte - first_byte};
}

}  // namespace npu
