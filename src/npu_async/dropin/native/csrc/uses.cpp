// Remembers the latest uses of each block, and finds those that a new one is not ordered after.
#include "runtime.h"

namespace npu {
namespace {

constexpr size_t kMaxUses = 256;  // of one block

const bool uses_fork_safe = guard_against_fork<uses_mutex>();
// Holds the uses of freed blocks that the next tensor there may race with, by `reuse_key`.
auto& uses_of_freed = *new std::map<std::pair<Lane, int64_t>, std::vector<Use>>;
std::atomic<bool> has_uses_of_freed{false};

Lane lane_of(const Block& block) { return {block.device, block.stream}; }

// A freed block goes to the next request with the same key, as device/block_sizes.py says.
std::pair<Lane, int64_t> reuse_key(const Block& block) {
  return {lane_of(block), rounded_size(block.nbytes)};
}

// Returns whether whatever races with the old use also races with the new one.
bool supersedes(const Use& use, const Use& old) {
  if (old.writes && !use.writes) return false;
  if (use.steps.empty()) return use.start <= old.start && old.end <= use.end;
  return use.start == old.start && use.steps == old.steps;
}

// Drops the oldest use. One on another lane is the last to go, since only such a use can race with
// this lane's next op.
void make_room(Uses& uses, Lane lane) {
  const auto on_lane = [&](const Use& use) { return use.at.lane == lane; };
  const auto oldest = std::find_if(uses.begin(), uses.end(), on_lane);
  uses.erase(oldest == uses.end() ? uses.begin() : oldest);
}

}  // namespace

void add_use(Uses& uses, Use&& use, bool outlasts_the_call, Suspects& suspects) {
  for (auto old = uses.begin(); old != uses.end();) {
    bool is_spent = false;
    if (old->start < use.end && use.start < old->end) {
      if (old->at.lane == use.at.lane || is_before(old->at, use.at.lane)) {
        is_spent = outlasts_the_call && supersedes(use, *old);
      } else if (old->writes || use.writes) {
        suspects.emplace_back(*old, use);
        is_spent = old->was_freed;  // or else each later use of the new tensor would be reported
      }
    }
    old = is_spent ? uses.erase(old) : old + 1;
  }
  if (!outlasts_the_call) return;
  if (uses.size() == kMaxUses) make_room(uses, use.at.lane);
  uses.push_back(std::move(use));
}

void note_recorded(Block& block, Lane lane) {
  auto& lanes = block.recorded_on;
  if (std::find(lanes.begin(), lanes.end(), lane) == lanes.end()) lanes.push_back(lane);
}

void keep_uses_of_freed(Block& block) {
  for (auto& use : block.uses) {
    if (use.at.lane == lane_of(block)) continue;
    const auto waits = [&](Lane lane) { return is_before(use.at, lane); };
    const auto& recorded = block.recorded_on;
    if (waits(lane_of(block)) || std::any_of(recorded.begin(), recorded.end(), waits)) continue;
    use.was_freed = true;
    std::lock_guard lock(uses_mutex);
    uses_of_freed[reuse_key(block)].push_back(std::move(use));
    has_uses_of_freed = true;
  }
}

void inherit_uses(Block& block) {
  if (!has_uses_of_freed) return;
  std::lock_guard lock(uses_mutex);
  auto freed = uses_of_freed.extract(reuse_key(block));
  if (!freed) return;
  for (auto& use : freed.mapped()) {
    // It may copy the next tensor's bytes, but nothing can see that.
    if (is_abandoned_download(use.at)) continue;
    if (block.uses.size() < kMaxUses) block.uses.push_back(std::move(use));
  }
  has_uses_of_freed = !uses_of_freed.empty();
}

}  // namespace npu
