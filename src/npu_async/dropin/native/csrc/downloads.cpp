// Downloads into pinned memory that have run, but that the host has not yet waited for.
#include <map>

#include "runtime.h"

namespace npu {
namespace {

struct Download {
  Position issued;
  at::Tensor destination, data;
};

struct Downloads {
  std::vector<Download> held;
  std::map<std::pair<int64_t, int64_t>, int64_t> last_waits;  // by device and stream
  ska::flat_hash_map<int64_t, Position> events;
  int64_t tick = 0;
};

std::mutex download_mutex;
const bool download_fork_safe = guard_against_fork<download_mutex>();
Downloads& downloads = *new Downloads;
std::atomic<bool> any_held{false};

// Under the lock, so that a second thread that waits cannot return before the first has written.
void land_if(c10::function_ref<bool(const Download&)> is_due) {
  if (!any_held) return;
  static const auto copy = c10::Dispatcher::singleton().findSchemaOrThrow("aten::copy_", "");
  c10::impl::ExcludeDispatchKeyGuard below(above_the_kernel());
  std::vector<Download> all;  // freed after the lock is released, as that can need the GIL
  std::lock_guard lock(download_mutex);
  all.swap(downloads.held);
  for (auto& download : all) {
    if (is_due(download)) {
      torch::jit::Stack stack{download.destination, download.data, false};
      copy.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
    } else {
      downloads.held.push_back(std::move(download));
    }
  }
  any_held = !downloads.held.empty();
}

}  // namespace

Position position_of(int64_t device, int64_t stream) {
  std::lock_guard lock(download_mutex);
  return {device, stream, ++downloads.tick, downloads.last_waits[{device, stream}]};
}

void note_wait(int64_t device, int64_t stream) {
  std::lock_guard lock(download_mutex);
  downloads.last_waits[{device, stream}] = ++downloads.tick;
}

void note_event(int64_t handle, std::optional<Position> position) {
  std::lock_guard lock(download_mutex);
  if (position) {
    downloads.events[handle] = *position;
  } else {
    downloads.events.erase(handle);
  }
}

void hold_download(Position issued, at::Tensor destination, at::Tensor data) {
  land_if([&](const Download& older) {  // or a loop that never waits would hold ever more
    return older.destination.const_data_ptr() == destination.const_data_ptr() ||
           older.destination.storage().use_count() == 1;
  });
  std::lock_guard lock(download_mutex);
  downloads.held.push_back({issued, std::move(destination), std::move(data)});
  any_held = true;
}

void land_before(Position reached) {
  land_if([&](const Download& download) {
    const auto& issued = download.issued;
    const bool same_stream = issued.device == reached.device && issued.stream == reached.stream;
    return issued.tick < (same_stream ? reached.tick : reached.last_wait);
  });
}

void land_before_event(int64_t handle) {
  std::unique_lock lock(download_mutex);
  const Position recorded = downloads.events[handle];
  lock.unlock();
  land_before(recorded);
}

void land_into(const c10::Storage& storage) {
  land_if([&](const Download& each) { return each.destination.storage().is_alias_of(storage); });
}

void land_all() {
  land_if([](const Download&) { return true; });
}

}  // namespace npu
