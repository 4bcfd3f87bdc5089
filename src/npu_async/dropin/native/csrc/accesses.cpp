// With --check-races: tells Python which bytes each op reads and writes.
#include <torch/library.h>

#include "boxed.h"

namespace npu {
namespace {

// No backend uses this key, and including it shows a thread's CPU ops too.
constexpr auto kWatching = c10::DispatchKey::TESTING_ONLY_GenericMode;

void add_view(Views& views, const at::Tensor& tensor, bool with_pinned) {
  if (!tensor.has_storage() || !tensor.numel()) return;
  int64_t id = 0, offset = 0;
  if (tensor.is_privateuseone()) {
    std::tie(id, offset) = place_of(tensor.storage());
  } else if (with_pinned && tensor.is_cpu()) {
    id = -pinned_id(tensor.storage().data());
  }
  const int64_t size = tensor.itemsize(), start = offset + tensor.storage_offset() * size;
  if (id) views.emplace_back(id, start, size, tensor.sizes().vec(), tensor.strides().vec());
}

void gather(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments, bool with_pinned,
            Views& reads, Views& writes) {
  for (size_t at = 0; at < arguments.size(); ++at) {
    auto& views = is_written(op.schema().arguments()[at]) ? writes : reads;
    each_tensor(arguments[at], [&](const at::Tensor& each) { add_view(views, each, with_pinned); });
  }
}

void watch_host(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const auto arguments = torch::jit::last(*stack, schema.arguments().size());
  const bool is_view = schema.hasAnyAliasInfo() && !schema.is_mutable();
  const bool is_kernel =
      schema.name() == "aten::copy_" || op.hasKernelForDispatchKey(c10::DispatchKey::CPU);
  if (is_kernel && !is_view && !keys.has(c10::DispatchKey::PrivateUse1)) {
    Views reads, writes;
    gather(op, arguments, /*with_pinned=*/true, reads, writes);
    if (reads.size() + writes.size()) core().note_access(schema.name(), -1, -1, false, reads, writes);
  }
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kWatching), stack);
}

}  // namespace

void note_accesses(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments,
                   c10::ArrayRef<c10::IValue> outputs, c10::DeviceIndex device, bool blocking,
                   bool with_pinned) {
  Views reads, writes;
  gather(op, arguments, with_pinned, reads, writes);
  for (const auto& output : outputs) {
    each_tensor(output, [&](const at::Tensor& each) { add_view(writes, each, false); });
  }
  core().note_access(op.schema().name(), device, current_stream(device), blocking, reads, writes);
  if (with_pinned) c10::impl::tls_set_dispatch_key_included(kWatching, true);
}

void note_download(const at::Tensor& destination, c10::DeviceIndex device) {
  Views writes;
  add_view(writes, destination, /*with_pinned=*/true);
  core().note_access("copy_", device, current_stream(device), false, {}, writes);
}

void note_host_read(const std::string& name, const at::Tensor& tensor) {
  Views reads;
  if (tensor.is_cpu()) add_view(reads, tensor, /*with_pinned=*/true);
  if (!reads.empty()) core().note_access(name, -1, -1, false, reads, {});
}

void start_checking_races() {
  static auto& library =
      *new torch::Library(torch::Library::IMPL, "_", kWatching, __FILE__, __LINE__);
  library.fallback(torch::CppFunction::makeFromBoxedFunction<watch_host>());
  check_races = true;
}

}  // namespace npu
