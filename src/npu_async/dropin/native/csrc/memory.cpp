// Device memory is host memory. Python's allocator hears of blocks later, from notes.
#include <ATen/SequenceNumber.h>
#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>

#include "notes.h"
#include "shapes.h"

namespace npu {
namespace {

constexpr size_t kMappedBytes = 1 << 20;
constexpr size_t kHugeBytes = 1 << 30;

// Holds the live blocks, and the notes that Python has yet to take.
struct Ledger {
  Budget budgets[kMaxDevices];
  std::vector<BlockNote> notes;
  ska::flat_hash_map<int64_t, Block*> blocks;
  ska::flat_hash_set<int64_t> watched;  // the blocks whose frees Python is told of at once
};

std::mutex ledger_mutex;
const bool ledger_fork_safe = guard_against_fork<ledger_mutex>();
Ledger& ledger = *new Ledger;  // never destroyed: storage is freed during exit too
thread_local Block* block_that_stays = nullptr;
BlockRounding block_rounding;  // set as the core starts, and so before the first block exists

BlockRequest request_of(const Block& block) {
  return {block.nbytes, block.itemsize, block.stream, block.padding};
}

// Has Python find where the program is, if the block is large enough to be worth that. A block
// with no bytes is an op's workspace, which is gone too soon to matter unless all are wanted.
void trace_origin(const Block& block, bool is_a_workspace) {
  thread_local uint64_t seen_nodes = 0;
  const uint64_t nodes = at::sequence_number::peek();  // that autograd has made on this thread
  const bool is_recorded = std::exchange(seen_nodes, nodes) != nodes;
  if ((is_a_workspace ? 0 : block.nbytes) < least_traced_bytes) return;
  core().note_block(block.id, block.nbytes, is_recorded, is_a_workspace);
}

// Frees a block and notes that for Python. It runs on any thread, so it takes the GIL only for a
// block that a graph has the address of.
void free_block(void* context) {
  if (context == block_that_stays) return;
  std::unique_ptr<Block> block(static_cast<Block*>(context));
  if (!block->id) return;
  keep_uses_of_freed(*block);
  std::unique_lock lock(ledger_mutex);
  ledger.blocks.erase(block->id);
  const bool is_reusable = block->recorded_on.empty() && !block->is_shared;
  ledger.notes.push_back({block->id, block->device, last_block + 1, request_of(*block),
                          /*is_free=*/true, block->is_shared, is_reusable});
  ledger.budgets[block->device].refund(ledger.notes.back());
  const bool is_watched = !ledger.watched.empty() && ledger.watched.erase(block->id);
  lock.unlock();
  if (is_watched) core().note_freed(block->id);
}

c10::Storage host_bytes(size_t nbytes) {
  return {c10::Storage::use_byte_size_t(), nbytes, c10::GetCPUAllocator(), true};
}

using npu::host_bytes;

void release_reference(void* kept) { delete static_cast<c10::Storage*>(kept); }

void unmap(void* context) {
  std::unique_ptr<std::pair<void*, size_t>> span(static_cast<std::pair<void*, size_t>*>(context));
  munmap(span->first, span->second);
}

// Copies one statistic of each pool from the allocator's flat dict into torch's struct.
void fill_stats(c10::CachingAllocator::StatArray& stats, const std::string& name, Stats& all) {
  const char* pools[] = {".all.", ".small_pool.", ".large_pool."};
  for (size_t pool = 0; pool < std::size(pools); ++pool) {
    const auto prefix = name + pools[pool];
    stats[pool].current = all[prefix + "current"];
    stats[pool].peak = all[prefix + "peak"];
    stats[pool].allocated = all[prefix + "allocated"];
    stats[pool].freed = all[prefix + "freed"];
  }
}

struct Allocator final : DeviceAllocator {
  c10::DataPtr allocate(size_t nbytes) override {
    const auto device = checked_index(-1);
    const auto make_bytes = [&] {
      return nbytes < kHugeBytes ? host_bytes(nbytes) : zeroed_bytes(nbytes);
    };
    return new_block(device, static_cast<int64_t>(nbytes), 1, 0, make_bytes, /*has_contents=*/false);
  }
  void copy_data(void* to, const void* from, size_t count) const override {
    default_copy_data(to, from, count);
  }
  bool initialized() NPU_OVERRIDE_IF_DECLARED { return early.is_initialized(); }
  void emptyCache(MempoolId) NPU_OVERRIDE_IF_DECLARED { core().empty_cache(); }
  void recordStream(const c10::DataPtr& data, c10::Stream stream) NPU_OVERRIDE_IF_DECLARED {
    record_on_stream(data, stream);
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device)
      NPU_OVERRIDE_IF_DECLARED {
    c10::CachingDeviceAllocator::DeviceStats stats;
    Stats all = core().stats(device);
#define POOLED(name) fill_stats(stats.name, #name, all);
    POOLED(allocation) POOLED(segment) POOLED(active) POOLED(inactive_split)
    POOLED(allocated_bytes) POOLED(reserved_bytes) POOLED(active_bytes)
    POOLED(inactive_split_bytes) POOLED(requested_bytes)
#undef POOLED
#define SCALAR(name) stats.name = all[#name];
    SCALAR(num_alloc_retries) SCALAR(num_ooms) SCALAR(num_sync_all_streams)
    SCALAR(num_device_alloc) SCALAR(num_device_free) SCALAR(max_split_size)
#undef SCALAR
    return stats;
  }
  void resetAccumulatedStats(c10::DeviceIndex device) NPU_OVERRIDE_IF_DECLARED {
    core().reset_accumulated_stats(device);
  }
  void resetPeakStats(c10::DeviceIndex device) NPU_OVERRIDE_IF_DECLARED {
    core().reset_peaks(device);
  }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) NPU_OVERRIDE_IF_DECLARED {
    return {core().free_memory(device), core().total_memory(device)};
  }
};

}  // namespace

c10::Storage host_bytes(size_t nbytes, c10::DataPtr data) {
  return {c10::Storage::use_byte_size_t(), nbytes, std::move(data), c10::GetCPUAllocator(), true};
}

// Allocates a block. Unless it is sure to fit, the allocator is asked first, and may refuse.
c10::DataPtr new_block(c10::DeviceIndex device, int64_t nbytes, int64_t itemsize, int64_t padding,
                       c10::function_ref<c10::Storage()> make_bytes, bool has_contents) {
  if (nbytes == 0) return {nullptr, c10::Device(kNpu, device)};
  note_allocation_on(device);
  const int64_t stream = current_stream(device);
  std::unique_lock lock(ledger_mutex);
  const int64_t id = ++last_block;
  const BlockNote note{id, device, id, {nbytes, itemsize, stream, padding}};
  std::optional<c10::Storage> in_pool;
  if (ledger.budgets[device].spend(note)) {
    ledger.notes.push_back(note);
  } else {
    lock.unlock();
    in_pool = core().allocate(id, device, stream, nbytes, itemsize, padding);
    lock.lock();
  }
  auto* block = ledger.blocks[id] = new Block{id, device, stream, nbytes, itemsize, padding};
  lock.unlock();
  std::unique_ptr<void, c10::DeleterFnPtr> owner(block, free_block);
  inherit_uses(*block);
  c10::Storage bytes = make_bytes();
  const bool is_a_workspace = bytes.nbytes() == 0;
  trace_origin(*block, is_a_workspace);
  if (in_pool && !is_a_workspace) {
    if (has_contents) {
      std::memcpy(in_pool->mutable_data(), bytes.data(), nbytes);
      follow_copy(leading_bytes(*in_pool, nbytes), leading_bytes(bytes, nbytes));
    }
    bytes = std::move(*in_pool);
  }
  void* data = bytes.mutable_data();
  lock.lock();
  block->bytes = std::move(bytes);
  return {data, owner.release(), free_block, c10::Device(kNpu, device)};
}

void watch_frees(const std::optional<Ints>& blocks) {
  std::lock_guard lock(ledger_mutex);
  if (!blocks) return ledger.watched.clear();
  ledger.watched.insert(blocks->begin(), blocks->end());
}

at::Tensor weak_alias(const at::Tensor& tensor) {
  const Block* owner = block_of(tensor.storage());
  if (!owner) return over(tensor.storage(), tensor);
  auto* block = new Block{0, owner->device, owner->stream, owner->nbytes, owner->itemsize,
                          owner->padding, owner->bytes, owner->descriptor};
  c10::DataPtr data(owner->bytes.mutable_data(), block, free_block, tensor.device());
  return over({c10::Storage::use_byte_size_t(), tensor.storage().nbytes(), std::move(data)}, tensor);
}

// Makes a block of another process's memory. The allocator hears only of its end.
c10::DataPtr foreign_block(c10::Storage bytes, c10::DeviceIndex device) {
  const auto nbytes = static_cast<int64_t>(bytes.nbytes());
  void* data = bytes.mutable_data();
  auto* block = new Block{++last_block, device, current_stream(device), nbytes, 1, 0, bytes};
  block->is_shared = true;
  std::lock_guard lock(ledger_mutex);
  ledger.blocks[block->id] = block;
  return {data, block, free_block, c10::Device(kNpu, device)};
}

// This takes one step, so that no other thread ever finds the storage without its block.
void point_at(const c10::Storage& storage, void* data) {
  block_that_stays = block_of(storage);
  storage.set_data_ptr_noswap({data, block_that_stays, free_block, storage.device()});
  block_that_stays = nullptr;
}

void point_into(const c10::Storage& storage, const c10::Storage& lender, int64_t offset) {
  Block *outer = block_of(lender), *former = block_of(storage);
  const auto nbytes = static_cast<int64_t>(storage.nbytes());
  if (!nbytes) return;
  TORCH_CHECK(outer && former, "Expected NPU tensors, to change a data pointer");
  TORCH_CHECK(offset >= 0, "Expect offset equal or greater than zero, got: ", offset);
  TORCH_CHECK(offset + nbytes <= outer->nbytes, "Offsets overflow, got: offset ", offset,
              ", des storage size ", nbytes, ", src storage size ", outer->nbytes);
  auto kept = reference_to(outer->bytes);
  void* data = static_cast<char*>(kept.get()) + offset;
  const auto release = kept.get_deleter();
  auto bytes = host_bytes(nbytes, {data, kept.release_context(), release, c10::kCPU});
  auto* block = new Block{0, outer->device, outer->stream, nbytes, former->itemsize,
                          former->padding, std::move(bytes), former->descriptor};
  outer->is_lent = true;
  block->lender = outer->lender ? outer->lender : lender;
  block->lender_id = outer->lender ? outer->lender_id : outer->id;
  block->lender_offset = outer->lender_offset + offset;
  storage.set_data_ptr_noswap({data, block, free_block, lender.device()});
}

BlockPlace place_of(const c10::Storage& storage) {
  const Block* block = block_of(storage);
  if (!block) return {0, 0};
  return {block->lender ? block->lender_id : block->id, block->lender_offset};
}

c10::DataPtr reference_to(const c10::Storage& storage) {
  return {storage.mutable_data(), new c10::Storage(storage), release_reference, c10::kCPU};
}

at::Tensor in_owner(const at::Tensor& on_host) {
  const bool is_wrapper = on_host.key_set().has_any(c10::functorch_transforms_ks);
  if (is_wrapper || !on_host.has_storage() || !on_host.is_cpu()) return on_host;
  const auto* owner = on_host.storage().data_ptr().cast_context<c10::Storage>(release_reference);
  if (!owner || owner->device_type() != c10::kCPU) return on_host;
  const auto offset =
      static_cast<const char*>(on_host.const_data_ptr()) - static_cast<const char*>(owner->data());
  const auto alias = over(*owner, on_host);
  alias.unsafeGetTensorImpl()->set_storage_offset(offset / on_host.itemsize());
  return in_owner(alias);
}

c10::Allocator* device_allocator() {
  static auto* allocator = new Allocator;
  return allocator;
}

void record_on_stream(const c10::DataPtr& data, c10::Stream stream) {
  auto* block = data.cast_context<Block>(free_block);
  if (!block) return;
  if (Block* owner = block->lender ? block_of(block->lender) : block) {
    std::lock_guard lock(uses_mutex);
    note_recorded(*owner, {stream.device_index(), stream.id()});
  }
  if (block->device == stream.device_index() && block->stream != stream.id()) {
    core().record_stream(block->id, block->device, stream.id());
  }
}

Block* block_of(const c10::Storage& storage) {
  return storage.data_ptr().cast_context<Block>(free_block);
}

c10::DataPtr own(c10::Storage bytes, c10::DeviceIndex device, int64_t itemsize, bool has_contents) {
  const auto nbytes = static_cast<int64_t>(bytes.nbytes());
  return new_block(device, nbytes, itemsize, 0, [&] { return std::move(bytes); }, has_contents);
}

// A large storage costs no real memory until it is written.
c10::Storage zeroed_bytes(size_t nbytes) {
  if (is_large(nbytes, c10::kFloat)) {
    auto bytes = host_bytes(nbytes);
    clear_pages(bytes.mutable_data());
    return bytes;
  }
  if (nbytes < kMappedBytes) {
    auto bytes = host_bytes(nbytes);
    if (nbytes) std::memset(bytes.mutable_data(), 0, nbytes);
    return bytes;
  }
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* data = mmap(nullptr, nbytes, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (data == MAP_FAILED) {  // `ulimit -d` counts only private mappings
    data = mmap(nullptr, nbytes, PROT_READ | PROT_WRITE, flags ^ (MAP_PRIVATE | MAP_SHARED), -1, 0);
  }
  TORCH_CHECK(data != MAP_FAILED, "npu_async: the host cannot map ", nbytes, " bytes");
  return host_bytes(nbytes, {data, new std::pair(data, nbytes), unmap, c10::kCPU});
}

c10::Storage bytes_of(const c10::Storage& storage) {
  if (const Block* block = block_of(storage)) return block->bytes;
  if (storage.nbytes() == 0) return host_bytes(0);
  return host_bytes(storage.nbytes(), reference_to(storage));  // as after a lazy clone
}

std::optional<c10::Storage> bytes_of_block(int64_t id) {
  std::lock_guard lock(ledger_mutex);
  const auto found = ledger.blocks.find(id);
  if (found == ledger.blocks.end() || !found->second->bytes) return std::nullopt;
  return found->second->bytes;
}

std::vector<std::pair<uintptr_t, size_t>> live_spans() {
  std::vector<std::pair<uintptr_t, size_t>> spans;
  std::lock_guard lock(ledger_mutex);
  for (const auto& [id, block] : ledger.blocks) {
    if (block->bytes) spans.emplace_back(uintptr_t(block->bytes.data()), block->bytes.nbytes());
  }
  return spans;
}

std::vector<PackedBlocks> take_notes() {
  std::vector<BlockNote> notes;
  std::unique_lock lock(ledger_mutex);
  notes.swap(ledger.notes);
  // A tensor tells its block of its dtype only after the allocation.
  for (auto& note : notes) {
    if (note.is_free) continue;
    const auto block = ledger.blocks.find(note.block);
    if (block != ledger.blocks.end()) note.request.itemsize = block->second->itemsize;
  }
  lock.unlock();
  return pack(notes);
}

void set_allowance(int device, const Allowance& allowance) {
  std::lock_guard lock(ledger_mutex);
  Budget& budget = ledger.budgets[device] = Budget(allowance);
  for (const auto& note : ledger.notes) {
    if (note.device != device) continue;
    if (note.is_free) {
      budget.refund(note);
    } else {
      budget.spend(note);
    }
  }
}

void set_block_rounding(BlockRounding rounding) { block_rounding = rounding; }

int64_t rounded_size(int64_t nbytes) {
  const auto [padding, step] = block_rounding;
  return (nbytes + padding + step - 1) / step * step;
}

}  // namespace npu
