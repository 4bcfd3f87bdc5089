// With --check-races: tells Python which bytes each op reads and writes.
#include <ATen/EmptyTensor.h>
#include <torch/library.h>

#include "boxed.h"

namespace npu {
namespace {

// No backend uses this key, and including it shows a thread's CPU ops too.
constexpr auto kWatching = c10::DispatchKey::TESTING_ONLY_GenericMode;

void add_span(Ints& spans, const at::Tensor& tensor, bool with_pinned) {
  if (!tensor.has_storage() || !tensor.numel()) return;
  int64_t id = 0, offset = 0;
  if (tensor.is_privateuseone()) {
    std::tie(id, offset) = place_of(tensor.storage());
  } else if (with_pinned && tensor.is_cpu()) {
    id = -pinned_id(tensor.storage().data());
  }
  if (!id) return;
  const int64_t start = offset + tensor.storage_offset() * tensor.itemsize();
  const int64_t length =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
  const bool has_gaps = length > (int64_t)tensor.nbytes();
  spans.insert(spans.end(), {id, start, start + length, has_gaps ? 2 * tensor.dim() + 2 : 0});
  if (!has_gaps) return;
  const int64_t size = tensor.itemsize();
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    spans.insert(spans.end(), {tensor.size(dim), tensor.stride(dim) * size});
  }
  spans.insert(spans.end(), {size, 1});
}

void tell(const std::string& name, Ints where, const Ints& reads, const Ints& writes) {
  where.push_back(reads.size());
  where.insert(where.end(), reads.begin(), reads.end());
  where.insert(where.end(), writes.begin(), writes.end());
  host->call("note_access", name.substr(name.rfind(':') + 1), where);
}

void gather(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments, bool with_pinned,
            Ints& reads, Ints& writes) {
  for (size_t at = 0; at < arguments.size(); ++at) {
    auto& spans = is_written(op.schema().arguments()[at]) ? writes : reads;
    each_tensor(arguments[at], [&](const at::Tensor& each) { add_span(spans, each, with_pinned); });
  }
}

void watch_host(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const auto arguments = torch::jit::last(*stack, schema.arguments().size());
  const bool is_view = schema.hasAnyAliasInfo() && !schema.is_mutable();
  const bool touches_data = schema.name() == "aten::copy_" ||
                            (op.hasKernelForDispatchKey(c10::DispatchKey::CPU) && !is_view &&
                             schema.name() != "aten::set_" && schema.name() != "aten::resize_");
  if (touches_data && !keys.has(c10::DispatchKey::PrivateUse1)) {
    Ints reads, writes;
    gather(op, arguments, /*with_pinned=*/true, reads, writes);
    if (!reads.empty() || !writes.empty()) tell(schema.name(), {-1, -1, false}, reads, writes);
  }
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kWatching), stack);
}

}  // namespace

void note_accesses(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments,
                   c10::ArrayRef<c10::IValue> outputs, c10::DeviceIndex device, bool blocking,
                   bool with_pinned) {
  Ints reads, writes;
  gather(op, arguments, with_pinned, reads, writes);
  for (const auto& output : outputs) {
    each_tensor(output, [&](const at::Tensor& each) { add_span(writes, each, false); });
  }
  tell(op.schema().name(), {device, current_stream(device), blocking}, reads, writes);
  if (with_pinned) c10::impl::tls_set_dispatch_key_included(kWatching, true);
}

void note_download(const at::Tensor& destination, c10::DeviceIndex device) {
  Ints writes;
  add_span(writes, destination, /*with_pinned=*/true);
  tell("copy_", {device, current_stream(device), false}, {}, writes);
}

void note_host_read(const std::string& name, const at::Tensor& tensor) {
  Ints reads;
  if (tensor.is_cpu()) add_span(reads, tensor, /*with_pinned=*/true);
  if (!reads.empty()) tell(name, {-1, -1, false}, reads, {});
}

void start_checking_races() {
  static auto& library =
      *new torch::Library(torch::Library::IMPL, "_", kWatching, __FILE__, __LINE__);
  library.fallback(torch::CppFunction::makeFromBoxedFunction<watch_host>());
  check_races = true;
}

}  // namespace npu
