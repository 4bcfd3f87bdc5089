// Makes the host storages through which a private pool's blocks lie at their addresses.
#include <sys/mman.h>

#include "runtime.h"

namespace npu {
namespace {

// Unlike that of `reference_to`, this lets a block's bytes count as a storage of their own.
void release_slice(void* slice) { delete static_cast<Slice*>(slice); }

}  // namespace

c10::Storage bytes_at(uintptr_t address, size_t nbytes) {
  return host_bytes(nbytes, {reinterpret_cast<void*>(address), c10::kCPU});
}

c10::Storage Segment::slice(int64_t offset, int64_t nbytes, bool is_captured) {
  TORCH_CHECK(offset + nbytes <= bytes.nbytes(), "npu_async: a block lies outside its segment");
  auto* place = new Slice{shared_from_this(), offset, is_captured, offset >= used_bytes};
  used_bytes = std::max<int64_t>(used_bytes, offset + nbytes);
  void* data = static_cast<char*>(bytes.mutable_data()) + offset;
  return host_bytes(nbytes, {data, place, release_slice, c10::kCPU});
}

void Segment::discard_pages() {
  // The first is for a shared mapping, which `zeroed_bytes` makes under `ulimit -d`.
  if (madvise(bytes.mutable_data(), bytes.nbytes(), MADV_REMOVE) == 0) return;
  madvise(bytes.mutable_data(), bytes.nbytes(), MADV_DONTNEED);
}

const Slice* slice_of(const c10::Storage& bytes) {
  return bytes ? bytes.data_ptr().cast_context<Slice>(release_slice) : nullptr;
}

}  // namespace npu
