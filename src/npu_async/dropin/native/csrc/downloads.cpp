// Holds back a non-blocking copy to the host until the host has waited for it.
#include "shapes.h"

namespace npu {
namespace {

constexpr size_t kMaxUnseen = 1024;
// The destinations of the latest downloads that the program has not been shown, by their ticks.
auto& unseen = *new std::map<int64_t, c10::weak_intrusive_ptr<c10::StorageImpl>>;

}  // namespace

bool is_abandoned_download(Moment issued) {
  const auto found = unseen.find(issued.tick);
  return found != unseen.end() && found->second.use_count() <= 1;  // the download's own
}

Download::Download(at::Tensor destination, at::Tensor data, Moment issued)
    : destination(std::move(destination)), issued(issued), data_(std::move(data)) {
  ++held_downloads;
  std::lock_guard lock(uses_mutex);
  if (unseen.size() == kMaxUnseen) unseen.erase(unseen.begin());
  unseen.emplace(issued.tick, this->destination.storage().getWeakStorageImpl());
}

Download::~Download() { held_downloads -= data_.defined(); }

// Writes the bytes to the host's tensor, once. It runs under the GIL, so that a second thread that
// waits cannot return before the first has written.
void Download::deliver() {
  if (!data_.defined()) return;
  if (!destination.storage().unique()) {
    std::lock_guard lock(uses_mutex);
    unseen.erase(issued.tick);
  }
  // The program has freed the buffer, which on hardware is kept until the copy is over.
  if (overruns_its_storage(destination)) {
    data_.reset();
    --held_downloads;
    return;
  }
  static const auto copy = c10::Dispatcher::singleton().findSchemaOrThrow("aten::copy_", "");
  // By shapes, the first key has the kernel that leaves large tensors alone.
  const auto keys = runs_by_shapes ? c10::DispatchKeySet(c10::DispatchKey::BackendSelect)
                                   : c10::DispatchKeySet();
  c10::impl::ExcludeDispatchKeyGuard below(above_the_kernel());
  const at::Tensor data = std::move(data_);
  torch::jit::Stack stack{destination, data, false};
  const auto write = [&] {
    copy.redispatchBoxed(keys | c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
    --held_downloads;
  };
  const auto use = use_of_pinned(destination);
  use ? write_past_uploads(*use, write) : write();
  const Launching launching(Writing::kHostFromDevice);
  follow_copy(destination, data);
}

}  // namespace npu
