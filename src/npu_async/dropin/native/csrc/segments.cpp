// Makes the host storages through which a private pool's blocks lie at their addresses.
#include <sys/mman.h>

#include "runtime.h"

namespace npu {
namespace {

// Unlike that of `reference_to`, this lets a block's bytes count as a storage of their own.
void release_segment(void* segment) { delete static_cast<c10::Storage*>(segment); }

}  // namespace

c10::Storage bytes_at(uintptr_t address, size_t nbytes) {
  return host_bytes(nbytes, {reinterpret_cast<void*>(address), c10::kCPU});
}

c10::Storage slice_of(const c10::Storage& segment, size_t offset, size_t nbytes) {
  TORCH_CHECK(offset + nbytes <= segment.nbytes(), "npu_async: a block lies outside its segment");
  void* data = static_cast<char*>(segment.mutable_data()) + offset;
  return host_bytes(nbytes, {data, new c10::Storage(segment), release_segment, c10::kCPU});
}

void discard_pages(const c10::Storage& segment) {
  // The first is for a shared mapping, which `zeroed_bytes` makes under `ulimit -d`.
  if (madvise(segment.mutable_data(), segment.nbytes(), MADV_REMOVE) == 0) return;
  madvise(segment.mutable_data(), segment.nbytes(), MADV_DONTNEED);
}

}  // namespace npu
