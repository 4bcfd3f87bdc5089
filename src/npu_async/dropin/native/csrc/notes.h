// The allocations and frees that are made without asking the allocator: how many may be, and how
// they are packed for it. The ledger's lock guards all of this.
#pragma once

#include "values.h"

namespace npu {

// One allocation or free.
struct BlockNote {
  int64_t block, device;
  int64_t next_block;  // the id that the next allocation was to get, which is an allocation's own
  BlockRequest request;
  bool is_free = false;
  bool is_shared = false;    // with another process
  bool is_reusable = false;  // no other stream or process can hold its block back
};

// Counts allocations against one device's allowance, as device/allowance.py describes it.
class Budget {
 public:
  Budget() = default;
  explicit Budget(const Allowance& allowance);
  // Counts an allocation, and returns whether it is sure to fit. If not, no later one is either.
  bool spend(const BlockNote& note);
  void refund(const BlockNote& note);

 private:
  struct Pool {
    int64_t cached;  // a free block has at least this size
    int64_t last_block = 0, cached_before_last = 0;
  };
  struct Stream {
    int64_t id;
    Pool small, large;
  };
  Pool* pool_for(int64_t stream, int64_t size);

  Allowance allowance_;
  std::vector<Stream> streams_;
};

// Packs the notes, in their order. The free of a shared block is a batch of its own.
std::vector<PackedBlocks> pack(c10::ArrayRef<BlockNote> notes);

}  // namespace npu
