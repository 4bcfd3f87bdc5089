// Lets ops run without a call into Python while their streams are free, and counts them.
#include "runtime.h"

namespace npu {
namespace {

std::mutex gate_mutex;
const bool gate_fork_safe = guard_against_fork<gate_mutex>();
auto& free_streams = *new std::vector<StreamCount>;  // never destroyed: ops run during exit too
int64_t ops_left = 0;

}  // namespace

void open_gate(const std::vector<Lane>& streams, int64_t ops) {
  std::lock_guard lock(gate_mutex);
  for (const auto& [device, stream] : streams) free_streams.push_back({device, stream, 0});
  ops_left = ops;
}

bool pass_gate(int64_t device, int64_t stream) {
  std::lock_guard lock(gate_mutex);
  if (ops_left <= 0) return false;
  for (auto& count : free_streams) {
    if (count.device == device && count.stream == stream) {
      --ops_left;
      ++count.ops;
      return true;
    }
  }
  return false;
}

std::vector<StreamCount> close_gate() {
  std::lock_guard lock(gate_mutex);
  ops_left = 0;
  std::erase_if(free_streams, [](const StreamCount& count) { return count.ops == 0; });
  return std::exchange(free_streams, {});
}

}  // namespace npu
