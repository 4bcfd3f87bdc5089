// Decides which allocations need not ask the allocator, and packs them for it.
#include "notes.h"

#include "runtime.h"

namespace npu {
namespace {

constexpr int64_t kBeyondAnyDevice = int64_t{1} << 60;  // and safe to round up
constexpr size_t kMostChanges = 1 << 16;  // of one batch, with all its repeats
// A stretch that repeats is worth a batch of its own if it has this many changes and repeats.
constexpr size_t kLeastRepeatedChanges = 256;
constexpr size_t kLeastRepeats = 3;

struct Repetition {
  size_t start, period, repeats;
};

// Looks for a repeating stretch around the middle of the changes, and prefers a short period.
std::optional<Repetition> find_repetition(c10::ArrayRef<int64_t> changes) {
  if (changes.size() < kLeastRepeatedChanges) return std::nullopt;
  const size_t middle = changes.size() / 2;
  for (size_t period = 1; period * kLeastRepeats <= changes.size(); ++period) {
    size_t start = middle, end = middle + period;
    while (end < changes.size() && changes[end] == changes[end - period]) ++end;
    while (start > 0 && changes[start - 1] == changes[start - 1 + period]) --start;
    const size_t repeats = (end - start) / period;
    if (repeats >= kLeastRepeats && repeats * period >= kLeastRepeatedChanges) {
      return Repetition{start, period, repeats};
    }
  }
  return std::nullopt;
}

// Packs notes of one device whose allocations have consecutive ids.
class Packer {
 public:
  Packer(c10::ArrayRef<BlockNote> notes, std::vector<PackedBlocks>& batches)
      : notes_(notes), batches_(batches) {
    std::map<BlockRequest, int64_t> indices;
    changes_.reserve(notes.size());
    for (const BlockNote& note : notes) {
      if (note.is_free) {
        changes_.push_back(note.block - note.next_block);
      } else {
        changes_.push_back(indices.try_emplace(note.request, indices.size()).first->second);
      }
    }
  }

  // Adds batches for the notes from `start` up to `end`.
  void pack(size_t start, size_t end) {
    if (start == end) return;
    const auto found = find_repetition(c10::ArrayRef<int64_t>(changes_).slice(start, end - start));
    if (!found) return add_batch(start, end - start, 1);
    const size_t first = start + found->start;
    pack(start, first);
    add_batch(first, found->period, found->repeats);
    pack(first + found->period * found->repeats, end);
  }

 private:
  void add_batch(size_t start, size_t length, size_t repeats) {
    auto& batch = batches_.emplace_back();
    batch.device = notes_[start].device;
    batch.first_block = notes_[start].next_block;
    batch.repeats = static_cast<int64_t>(repeats);
    ska::flat_hash_map<int64_t, int64_t> indices;  // a batch lists only the requests that it has
    for (size_t at = start; at < start + length; ++at) {
      int64_t change = changes_[at];
      if (change >= 0) {
        const auto [entry, is_new] = indices.emplace(change, batch.requests.size());
        if (is_new) batch.requests.push_back(notes_[at].request);
        change = entry->second;
      }
      batch.changes.push_back(change);
    }
  }

  const c10::ArrayRef<BlockNote> notes_;
  std::vector<PackedBlocks>& batches_;
  Ints changes_;
};

bool can_follow(const BlockNote& last, const BlockNote& note) {
  const int64_t expected = last.is_free ? last.next_block : last.next_block + 1;
  const bool has_shared = last.is_shared || note.is_shared;
  return note.device == last.device && note.next_block == expected && !has_shared;
}

}  // namespace

Budget::Budget(const Allowance& allowance) : allowance_(allowance) {
  for (const auto& room : allowance.cached) {
    streams_.push_back({room.stream, {room.small}, {room.large}});
  }
}

Budget::Pool* Budget::pool_for(int64_t stream, int64_t size) {
  for (auto& entry : streams_) {
    if (entry.id == stream) return size <= allowance_.small_size ? &entry.small : &entry.large;
  }
  return nullptr;
}

bool Budget::spend(const BlockNote& note) {
  const int64_t size = rounded_size(std::min(note.request.nbytes, kBeyondAnyDevice));
  Pool* pool = pool_for(note.request.stream, size);
  if (!pool || (size > pool->cached && size > allowance_.new_bytes)) {
    streams_.clear();
    return false;
  }
  if (size > pool->cached) allowance_.new_bytes -= size;
  const int64_t taken = size > allowance_.small_size ? size + allowance_.slack : size;
  pool->last_block = note.block;
  pool->cached_before_last = pool->cached;
  pool->cached = std::max<int64_t>(0, pool->cached - taken);
  return true;
}

void Budget::refund(const BlockNote& note) {
  // The block may go into limbo, which the next request that the cache cannot serve has to sweep.
  if (note.is_shared) allowance_.new_bytes = 0;
  if (!note.is_reusable || !allowance_.counts_on_cache) return;
  const int64_t size = rounded_size(note.request.nbytes);
  if (Pool* pool = pool_for(note.request.stream, size)) {
    const int64_t restored = note.block == pool->last_block ? pool->cached_before_last : 0;
    pool->cached = std::max({pool->cached, size, restored});
  }
}

std::vector<PackedBlocks> pack(c10::ArrayRef<BlockNote> notes) {
  std::vector<PackedBlocks> batches;
  for (size_t start = 0, end = 1; start < notes.size(); start = end++) {
    const size_t limit = std::min(notes.size(), start + kMostChanges);
    while (end < limit && can_follow(notes[end - 1], notes[end])) ++end;
    Packer(notes.slice(start, end - start), batches).pack(0, end - start);
  }
  return batches;
}

}  // namespace npu
