// Serves the ops that make, move or relabel memory.
#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty_like_native.h>
#include <ATen/ops/_to_copy_native.h>
#include <ATen/ops/clone_native.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include "shapes.h"

namespace npu {
namespace {

using c10::MemoryFormat;
using std::optional;

constexpr c10::DispatchKeySet kNpuKeys(c10::DispatchKey::PrivateUse1);
constexpr c10::DispatchKeySet kCpuKeys(c10::DispatchKey::CPU);

// Throws if the storage's block is marked as unsafe.
void check_safe(const c10::Storage& storage) {
  if (!check_views || storage.device_type() != kNpu) return;
  if (const Block* block = block_of(storage)) core().check_safe(block->id);
}

// Makes a view by the CPU's kernel, which touches no data and so serves any device.
void view(const c10::OperatorHandle& op, Stack* stack) {
  for (const auto& argument : torch::jit::last(*stack, op.schema().arguments().size())) {
    if (argument.isTensor()) check_safe(argument.toTensor().storage());
  }
  op.redispatchBoxed(kCpuKeys, stack);
}

// Makes a view, of a copy in a base format if the tensor's own format cannot have it.
void as_strided(const c10::OperatorHandle& op, Stack* stack) {
  auto& self = torch::jit::peek(*stack, 0, 4);
  const at::Tensor tensor = self.toTensor();
  const Block* block = block_of(tensor.storage());
  if (block && block->descriptor.is_internal) {
    const auto dims = static_cast<int64_t>(torch::jit::peek(*stack, 1, 4).toListRef().size());
    if (early.view_needs_a_copy(block->descriptor.format, dims)) {
      self = over(copy_of(tensor.storage(), block->nbytes - block->padding), tensor);
      describe(self.toTensor());
    }
  }
  view(op, stack);
}

// Describes a new tensor. A large one is absent from the start, or a view of it as bytes would
// count as integers with values.
at::Tensor described(at::TensorBase tensor) {
  describe(tensor);
  if (is_large(tensor.storage().nbytes(), tensor.scalar_type())) {
    set_state(bytes_of(tensor.storage()), {Values::kAbsent});
  }
  return tensor;
}

c10::Device device_for(optional<c10::Device> device, optional<bool> pinned) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  return {kNpu, checked_index(device ? device->index() : -1)};
}

at::Tensor empty(c10::IntArrayRef size, optional<c10::ScalarType> dtype, optional<c10::Layout>,
                 optional<c10::Device> device, optional<bool> pinned,
                 optional<MemoryFormat> format) {
  c10::DeviceGuard guard(device_for(device, pinned));
  return described(at::detail::empty_generic(size, device_allocator(), kNpuKeys,
                                             c10::dtype_or_default(dtype), format));
}

at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride,
                         optional<c10::ScalarType> dtype, optional<c10::Layout>,
                         optional<c10::Device> device, optional<bool> pinned) {
  c10::DeviceGuard guard(device_for(device, pinned));
  return described(at::detail::empty_strided_generic(size, stride, device_allocator(),
                                                     kNpuKeys, c10::dtype_or_default(dtype)));
}

// Returns the tensor's block, if a tensor like it is to have that block's internal format.
const Block* format_source(const at::Tensor& self, optional<MemoryFormat> format) {
  const Block* block = format_to_keep(self);
  if (!block || format.value_or(MemoryFormat::Preserve) == MemoryFormat::Preserve) return block;
  return self.is_contiguous(*format) ? block : nullptr;
}

at::Tensor empty_like(const at::Tensor& self, optional<c10::ScalarType> dtype,
                      optional<c10::Layout> layout, optional<c10::Device> device,
                      optional<bool> pinned, optional<MemoryFormat> format) {
  check_safe(self.storage());
  const bool is_alike = dtype.value_or(self.scalar_type()) == self.scalar_type() &&
                        device.value_or(self.device()) == self.device();
  const Block* source = is_alike ? format_source(self, format) : nullptr;
  if (source) return empty_in_format_of(*source);
  return at::native::empty_like(self, dtype, layout, device, pinned, format);
}

at::Tensor clone(const at::Tensor& self, optional<MemoryFormat> format) {
  const Block* source = format_source(self, format);
  return source ? empty_in_format_of(*source).copy_(self) : at::native::clone(self, format);
}

at::Tensor to_copy(const at::Tensor& self, optional<c10::ScalarType> dtype,
                   optional<c10::Layout> layout, optional<c10::Device> device,
                   optional<bool> pinned, bool non_blocking, optional<MemoryFormat> format) {
  return at::native::_to_copy(self, dtype, layout, device, pinned, non_blocking, format);
}

// Describes a block by its first tensor. Flat bytes do not count, since torch itself puts those
// over a storage to copy it.
void describe_if_new(const at::Tensor& tensor) {
  const Block* block = block_of(tensor.storage());
  const bool is_flat_bytes = tensor.dim() == 1 && tensor.itemsize() == 1;
  if (block && block->descriptor.dtype == c10::ScalarType::Undefined && !is_flat_bytes) {
    describe(tensor);
  }
  if (!is_flat_bytes) claim_padding(tensor);
}

// Grows the storage first: the CPU kernel would copy data that the stream has yet to write.
void resize(const c10::OperatorHandle& op, Stack* stack) {
  const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  const at::Tensor self = arguments[0].toTensor();
  const auto size = arguments[1].toDimVector();
  // As upstream, a tensor that keeps its shape keeps its storage too, even one that was freed.
  const bool is_positive = std::ranges::all_of(size, [](int64_t length) { return length > 0; });
  if (is_positive && self.sizes() != c10::IntArrayRef(size)) {
    const size_t needed =
        at::detail::computeStorageNbytesContiguous(size, self.itemsize(), self.storage_offset());
    if (needed > self.storage().nbytes()) resize_storage(self.storage(), needed);
  }
  op.redispatchBoxed(kCpuKeys, stack);
  describe_if_new(self);
  claim_padding(self);
}

void set(const c10::OperatorHandle& op, Stack* stack) {
  const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  const at::Tensor self = arguments[0].toTensor();
  c10::DeviceGuard guard(self.device());
  view(op, stack);
  describe_if_new(self);
}

at::Tensor& set_empty(at::Tensor& self) {
  c10::DeviceGuard guard(self.device());
  return self.set_({c10::Storage::use_byte_size_t(), 0, device_allocator(), true}, 0, {0}, {});
}

c10::Stream stream_of(const at::Tensor& tensor) {
  return c10::Stream(c10::Stream::UNSAFE, tensor.device(), current_stream(tensor.device().index()));
}

// Makes one stream wait for what has been queued on another.
void order(c10::Stream first, c10::Stream then) {
  c10::Event event(kNpu);
  event.record(first);
  event.block(then);
}

// Launches a copy within a device, between two, to one or from one.
void copy(const c10::OperatorHandle& op, Stack* stack, const Ruling&) {
  const auto arguments = torch::jit::last(*stack, 3);
  const at::Tensor to = arguments[0].toTensor(), from = arguments[1].toTensor();
  const bool non_blocking = arguments[2].toBool();
  if (overruns_its_storage(to) || overruns_its_storage(from)) {
    c10::impl::ExcludeDispatchKeyGuard below(above_the_kernel());
    core().copy_past_the_end(to, from, non_blocking);
    return torch::jit::drop(*stack, 2);
  }
  if (to.is_privateuseone() && from.is_privateuseone()) {
    const bool crosses = to.device() != from.device();
    if (crosses) order(stream_of(to), stream_of(from));
    launch(op, stack, {.copies = true});
    if (crosses) order(stream_of(from), stream_of(to));
    return;
  }
  const at::Tensor& host_side = to.is_cpu() ? to : from;
  const bool overlaps =
      non_blocking && host_side.has_storage() && is_pinned(host_side.storage().data());
  if (!to.is_cpu()) {
    const bool blocking = !non_blocking && from.dim() > 0;
    launch(op, stack, {.blocking = blocking, .copies = true, .reads_pinned_late = overlaps});
  } else if (!overlaps) {
    launch(op, stack, {.blocking = true, .copies = true});
  } else {
    torch::jit::peek(*stack, 0, 3) = at::Tensor(at::detail::empty_cpu(to.sizes(), to.scalar_type()));
    launch(op, stack,
           {.copies = true, .reads_pinned_late = true, .download = over(to.storage(), to)});
    stack->back() = to;
  }
}

void record_stream(at::Tensor& self, c10::Stream stream) {
  check_safe(self.storage());
  record_on_stream(self.storage().data_ptr(), stream);
}

// Lets Module.to keep its parameter objects, so that tied weights and optimizers still hold.
bool can_take_data_of(const at::Tensor& self, const at::Tensor& from) {
  const auto is_plain = [](const at::Tensor& tensor) {
    return (tensor.is_cpu() || tensor.is_privateuseone()) && tensor.layout() == c10::kStrided &&
           !tensor.is_quantized() && !tensor.is_nested();
  };
  return (is_plain(self) && is_plain(from)) ||
         self.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(from.key_set());
}

// Returns a kernel for a function that allocates. The ops which that calls count as nested.
template <class Function>
torch::CppFunction memory_op(Function* function) {
  const auto kernel = c10::KernelFunction::makeFromUnboxedRuntimeFunction(function);
  return ruled([kernel](const c10::OperatorHandle& op, Stack* stack, const Ruling&) {
    const bool was_within = std::exchange(is_within_a_memory_op, true);
    const auto restore = c10::make_scope_exit([=] { is_within_a_memory_op = was_within; });
    kernel.callBoxed(op, kNpuKeys, stack);
  });
}

}  // namespace

// Returns a new library for torch's own ops. It is never destroyed, which would drop its kernels.
torch::Library& library_for(c10::DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
}

void register_view(const std::string& name) {
  static auto& library = library_for(c10::DispatchKey::PrivateUse1);
  library.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<view>());
}

void register_structural() {
  using torch::CppFunction;
  auto& library = library_for(c10::DispatchKey::PrivateUse1);
  library.impl("empty.memory_format", memory_op(empty));
  library.impl("empty_strided", memory_op(empty_strided));
  library.impl("empty_like", memory_op(empty_like));
  library.impl("_to_copy", memory_op(to_copy));
  library.impl("clone", memory_op(clone));
  library.impl("as_strided", CppFunction::makeFromBoxedFunction<as_strided>());
  library.impl("resize_", CppFunction::makeFromBoxedFunction<resize>());
  library.impl("set_", set_empty);
  for (const char* name :
       {"set_.source_Storage", "set_.source_Storage_storage_offset", "set_.source_Tensor"}) {
    library.impl(name, CppFunction::makeFromBoxedFunction<set>());
  }
  library.impl("copy_", ruled(copy));
  library.impl("record_stream", record_stream);
  // This one is composite, and so has to run above autograd too.
  library.impl("_has_compatible_shallow_copy_type", can_take_data_of);
  library_for(c10::DispatchKey::AutogradPrivateUse1)
      .impl("_has_compatible_shallow_copy_type", can_take_data_of);
}

}  // namespace npu
