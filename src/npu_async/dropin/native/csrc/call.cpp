// Turns a call's device tensors into host tensors, and a kernel's results back.
#include "call.h"

#include <ATen/CPUGeneratorImpl.h>

#include "shapes.h"

namespace npu {
namespace {

std::optional<size_t> position_of_generator(const c10::OperatorHandle& op) {
  const auto& formals = op.schema().arguments();
  for (size_t position = 0; position < formals.size(); ++position) {
    if (formals[position].name() == "generator") return position;
  }
  return std::nullopt;
}

}  // namespace

void set_seed(const c10::OperatorHandle& op, Stack& arguments, uint64_t seed) {
  if (const auto position = position_of_generator(op)) {
    arguments[*position] = at::detail::createCPUGenerator(seed);
  }
}

c10::DeviceIndex device_of_call(Arguments arguments, bool takes_the_last) {
  c10::DeviceIndex device = -1;
  for (const auto& argument : arguments) {
    each_tensor(argument, [&](const at::Tensor& tensor) {
      if (is_on_npu(tensor) && (device < 0 || takes_the_last)) device = tensor.device().index();
    });
    if (device < 0 && argument.isDevice() && argument.toDevice().type() == kNpu) {
      device = argument.toDevice().index();
    }
  }
  return device;
}

// A copy between devices runs on its source's, which is its last tensor.
Call::Call(const c10::OperatorHandle& op, Arguments arguments, const LaunchOptions& options)
    : op(op),
      arguments(arguments),
      options(options),
      device(checked_index(device_of_call(arguments, options.copies))) {
  if (const auto position = position_of_generator(op)) {
    seed_ = draw_seed(arguments[*position].toOptional<at::Generator>(), device);
  }
}

IssuedOp Call::as_issued_op() const {
  const auto& name = op.schema().name();
  std::vector<TensorMeta> tensors;
  for (const auto& argument : arguments) {
    each_tensor(argument, [&](const at::Tensor& tensor) {
      if (!is_on_npu(tensor)) return;
      const Block* block = block_of(tensor.storage());
      const auto dtype = c10::getDtypeNames(tensor.scalar_type()).first;
      tensors.push_back({block ? block->id : 0, std::string(dtype), tensor.sizes().vec()});
    });
  }
  const int64_t destinations = options.copies && is_on_npu(arguments[0].toTensor()) ? 1 : 0;
  return {name.substr(name.rfind(':') + 1), device, current_stream(device), tensors, destinations};
}

Writing Call::writing() const {
  const bool downloads = options.copies && !is_on_npu(arguments[0].toTensor());
  return downloads ? Writing::kHostFromDevice : Writing::kDevice;
}

Stack Call::host_arguments(MakeAlias make_alias, bool copy_host_tensors) {
  aliases_.clear();
  const auto convert = [&](const at::Tensor& tensor) -> at::Tensor {
    if (!is_on_npu(tensor)) {
      if (!copy_host_tensors || tensor.unsafeGetTensorImpl()->is_wrapped_number()) return tensor;
      c10::impl::ExcludeDispatchKeyGuard below(above_the_kernel());
      return tensor.clone();
    }
    // A tensor that is given twice gets one alias, since kernels compare tensors by identity.
    for (const auto& alias : aliases_) {
      if (alias.on_device.is_same(tensor)) return alias.on_host;
    }
    aliases_.push_back({make_alias(tensor), tensor});
    return aliases_.back().on_host;
  };
  Stack stack;
  stack.reserve(arguments.size());
  for (const auto& argument : arguments) stack.push_back(converted(argument, convert));
  if (seed_) set_seed(op, stack, seed_());
  return stack;
}

Stack Call::device_results(Stack host_results, bool have_values) const {
  for (auto& result : host_results) {
    result = converted(result, [&](const at::Tensor& made) { return to_device(made, have_values); });
  }
  return host_results;
}

bool Call::shares_storage_with_an_argument(const at::Tensor& result) const {
  return std::any_of(aliases_.begin(), aliases_.end(),
                     [&](const Alias& alias) { return alias.on_device.is_alias_of(result); });
}

// Returns the argument that a result is, a view of one, or a tensor on a new block.
at::Tensor Call::to_device(const at::Tensor& result, bool has_values) const {
  for (const auto& alias : aliases_) {
    if (result.is_same(alias.on_host)) return alias.on_device;
  }
  if (options.copies) return arguments[0].toTensor();
  if (result.layout() != c10::kStrided || result.is_quantized() || result.is_nested()) {
    early.refuse_layout(op.schema().name());
  }
  for (const auto& alias : aliases_) {
    if (result.is_alias_of(alias.on_host)) return over(alias.on_device.storage(), result);
  }
  at::Tensor fresh = result;
  const bool needs_packing = result.dim() > options.packs_above && !result.is_contiguous();
  if (needs_packing || result.storage().use_count() > 1) {
    c10::impl::ExcludeDispatchKeyGuard below(above_the_kernel());
    fresh = result.clone(c10::MemoryFormat::Contiguous);
  }
  auto bytes = fresh.storage();
  if (const Block* source = format_for(fresh)) {
    auto padded = empty_in_format_of(*source);
    if (runs_by_shapes) set_state(bytes_of(padded.storage()), state_of(fresh));
    if (has_values && !is_absent(fresh)) {
      std::memcpy(padded.mutable_data_ptr(), fresh.const_data_ptr(), fresh.nbytes());
    }
    follow_copy(on_host(padded), fresh);
    return padded;
  }
  auto made = over({c10::Storage::use_byte_size_t(), bytes.nbytes(),
                    own(bytes, device, fresh.itemsize(), has_values), device_allocator(), true},
                   fresh);
  describe(made);
  return made;
}

// Returns the block of the first input, if the result is to have that block's internal format.
const Block* Call::format_for(const at::Tensor& result) const {
  if (!options.keeps_format || !internal_formats_allowed) return nullptr;
  const auto& input = arguments[0].toTensor();
  const bool is_alike = input.sizes() == result.sizes() && input.dtype() == result.dtype() &&
                        input.is_contiguous() && result.is_contiguous();
  return is_alike ? format_to_keep(input) : nullptr;
}

}  // namespace npu
