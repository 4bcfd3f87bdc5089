// Makes blocks whose bytes lie in a file that other processes map too.
#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>
#include <unistd.h>

#include "shapes.h"

namespace npu {
namespace {

struct Mapping {
  void* base;
  size_t length;
  pid_t owner = getpid();  // a forked child must leave the file alone
  bool discards = false;
  c10::Storage counter;
};

// Unmaps the bytes and counts their share down, on any thread, once the last queued op has let go.
void close_mapping(void* context) {
  std::unique_ptr<Mapping> mapping(static_cast<Mapping*>(context));
  const bool is_own = mapping->owner == getpid();
  if (is_own && mapping->discards) madvise(mapping->base, mapping->length, MADV_REMOVE);
  munmap(mapping->base, mapping->length);
  if (is_own && mapping->counter) {
    __atomic_sub_fetch(static_cast<int64_t*>(mapping->counter.mutable_data()), 1, __ATOMIC_SEQ_CST);
  }
}

Mapping& mapping_of(const c10::Storage& bytes) {
  auto* mapping = bytes.data_ptr().cast_context<Mapping>(close_mapping);
  TORCH_CHECK(mapping, "npu_async: this storage is not shared");
  return *mapping;
}

}  // namespace

c10::Storage map_bytes(int file, int64_t offset, int64_t nbytes) {
  const int64_t before = offset % sysconf(_SC_PAGESIZE);
  const size_t length = before + nbytes;
  void* base = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_SHARED, file, offset - before);
  TORCH_CHECK(base != MAP_FAILED, "npu_async: the host cannot map ", nbytes,
              " bytes of shared memory: ", strerror(errno), " (see vm.max_map_count)");
  c10::DataPtr data(static_cast<char*>(base) + before, new Mapping{base, length}, close_mapping,
                    c10::kCPU);
  return {c10::Storage::use_byte_size_t(), nbytes, std::move(data), c10::GetCPUAllocator(), false};
}

void discard_when_unmapped(const c10::Storage& bytes) { mapping_of(bytes).discards = true; }

c10::Storage move_to_file(const c10::Storage& storage, int file, int64_t offset) {
  Block* block = block_of(storage);
  const auto mapped = map_bytes(file, offset, block->nbytes);
  std::unique_lock no_op_runs(bytes_mutex);  // a queue pickles on a thread of its own
  void* data = mapped.mutable_data();
  if (state_of(block->bytes).values != Values::kAbsent) {
    std::memcpy(data, block->bytes.data(), block->nbytes);
  }
  // The block gets only a reference, or a kernel that grows it would end the mapping.
  auto former = block->bytes.set_data_ptr(reference_to(mapped));
  if (block->bytes.use_count() > 1) block->former = std::move(former);  // gloo may be reading it
  block->is_shared = true;
  point_at(storage, data);
  return mapped;
}

c10::Storage open_shared(int file, int64_t offset, int64_t nbytes, int64_t counter_offset,
                         c10::DeviceIndex device) {
  auto bytes = map_bytes(file, offset, nbytes);
  mapping_of(bytes).counter = map_bytes(file, counter_offset, sizeof(int64_t));
  return {c10::Storage::use_byte_size_t(), nbytes, foreign_block(std::move(bytes), device),
          device_allocator(), false};
}

}  // namespace npu
