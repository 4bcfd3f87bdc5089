// The one kernel: runs an op's CPU kernel over the same bytes, now or when its stream is ready.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <torch/library.h>

#include "boxed.h"

namespace npu {
namespace {

using torch::jit::Stack;
using Arguments = c10::ArrayRef<c10::IValue>;

bool is_on_npu(const at::Tensor& tensor) { return tensor.is_privateuseone(); }

// Indices, and scalars that are only read, may stay on the host.
bool may_stay_on_host(const at::Tensor& tensor, const c10::Argument& argument) {
  if (!tensor.is_cpu() || is_written(argument)) return false;
  if (tensor.dim() == 0) return true;
  const auto list = argument.type()->cast<c10::ListType>();
  return list && list->getElementType()->kind() == c10::TypeKind::OptionalType;
}

class Call {
 public:
  Call(const c10::OperatorHandle& op, Arguments arguments, const Traits& traits)
      : op_(op), schema_(op.schema()), arguments_(arguments), traits_(traits) {
    find_device();
    const auto& formal = schema_.arguments();
    for (size_t at = 0; at < formal.size(); ++at) {
      if (traits.tanh_form && formal[at].name() == "approximate") approximate_at_ = at;
      if (formal[at].name() == "generator") generator_at_ = at;
    }
  }

  c10::DeviceIndex device = -1;
  int64_t deferred_bytes = 0;
  bool is_undefined = false;  // it reads what a racing op writes

  void draw_randomness() {
    if (generator_at_ == kNone) return;
    seed_ = draw_seed(arguments_[generator_at_].toOptional<at::Generator>(), device);
  }

  IssuedOp describe() const {
    const auto& name = schema_.name();
    std::vector<TensorMeta> tensors;
    for (const auto& argument : arguments_) {
      each_tensor(argument, [&](const at::Tensor& tensor) {
        if (!is_on_npu(tensor)) return;
        const Block* block = block_of(tensor.storage());
        const auto dtype = c10::getDtypeNames(tensor.scalar_type()).first;
        tensors.push_back({block ? block->id : 0, std::string(dtype), tensor.sizes().vec()});
      });
    }
    const bool copies = traits_.copies && is_on_npu(arguments_[0].toTensor());
    return {name.substr(name.rfind(':') + 1), device, current_stream(device), tensors, copies};
  }

  Writing writing() const {
    const bool downloads = traits_.copies && !is_on_npu(arguments_[0].toTensor());
    return downloads ? Writing::kHostFromDevice : Writing::kDevice;
  }

  Stack run_now() {
    const Launching launching(writing());
    Stack stack = on_cpu([](const at::Tensor& tensor) { return on_host(tensor); });
    run_on_cpu(op_, stack);
    if (is_undefined) make_undefined(stack);
    for (const auto& [alias, tensor] : aliases_) follow(alias, tensor);
    return results(stack);
  }

  // Runs the op on stand-in data, to learn exactly what its outputs look like. A meta kernel
  // would be cheaper, but describes some outputs as CUDA has them, and checks less.
  std::optional<Stack> rehearse() {
    std::string complaint;
    for (const int filling : {0, 1}) {
      ska::flat_hash_map<const void*, c10::Storage> stand_ins;
      Stack stack = on_cpu([&](const at::Tensor& tensor) {
        auto& bytes = stand_ins[tensor.storage().unsafeGetStorageImpl()];
        if (!bytes) bytes = zeroed_bytes(tensor.storage().nbytes());
        return over(bytes, tensor);
      }, /*copy_host_tensors=*/true);
      try {
        c10::impl::ExcludeDispatchKeyGuard below(above_the_kernel());
        for (const auto& each : aliases_) {
          if (filling) each.first.fill_(filling);
        }
        run_on_cpu(op_, stack);
      } catch (const c10::Error& error) {  // it may be the data that it objects to
        const auto earlier = std::exchange(complaint, error.what_without_backtrace());
        if (earlier == complaint && meta_kernel_objects()) throw;
        continue;
      } catch (const std::exception&) {
        continue;
      }
      for (const auto& [alias, tensor] : aliases_) {
        const bool grows = alias.storage().nbytes() > tensor.storage().nbytes();
        if (grows) resize_storage(tensor.storage(), alias.storage().nbytes());
        follow_shape(alias, tensor);
        if (grows) npu::describe(tensor);
      }
      return results(stack);
    }
    return std::nullopt;
  }

  std::function<void()> deferred(const Stack& outputs, std::function<void()> afterwards) {
    std::vector<at::Tensor> targets;
    for (const auto& output : outputs) {
      each_tensor(output, [&](const at::Tensor& tensor) {
        const bool is_new = is_on_npu(tensor) && !is_argument_storage(tensor);
        if (is_new) deferred_bytes += tensor.storage().nbytes();
        targets.push_back(is_new ? poisoned(on_host(tensor)) : at::Tensor());
      });
    }
    Stack stack = on_cpu([](const at::Tensor& tensor) { return on_host(tensor); },
                         /*copy_host_tensors=*/!traits_.reads_pinned_late);
    return [op = op_, stack, targets, afterwards, is_undefined = is_undefined,
            place = writing()]() mutable {
      const Launching launching(place);
      run_on_cpu(op, stack);
      if (is_undefined) make_undefined(stack);
      c10::impl::ExcludeDispatchKeyGuard below(above_the_kernel());
      size_t next = 0;
      for (const auto& result : stack) {
        each_tensor(result, [&](const at::Tensor& tensor) {
          const auto& target = targets.at(next++);
          if (!target.defined()) return;
          TORCH_CHECK(target.sizes() == tensor.sizes(), "npu_async cannot queue ",
                      op.schema().name(), ": the shape of its result depends on data");
          std::shared_lock bytes_stay(bytes_mutex);
          target.copy_(tensor);
        });
      }
      if (afterwards) afterwards();
    };
  }

 private:
  static constexpr size_t kNone = SIZE_MAX;

  bool meta_kernel_objects() {
    Stack stack = on_cpu([](const at::Tensor& tensor) {
      return at::Tensor(
          at::detail::empty_strided_meta(tensor.sizes(), tensor.strides(), tensor.scalar_type()));
    });
    c10::impl::ExcludeDispatchKeyGuard below(above_the_kernel());
    try {
      op_.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::Meta), &stack);
    } catch (const c10::NotImplementedError&) {
    } catch (const std::exception&) {
      return true;
    }
    return false;
  }

  // Only floats: a wild index could crash the kernel that reads it.
  static at::Tensor poisoned(at::Tensor tensor) {
    const auto& bytes = tensor.storage();
    if (bytes.nbytes() && tensor.is_floating_point()) {
      std::memset(bytes.mutable_data(), 0xFF, bytes.nbytes());
    }
    return tensor;
  }

  void find_device() {
    for (const auto& argument : arguments_) {
      each_tensor(argument, [&](const at::Tensor& tensor) {
        if (is_on_npu(tensor) && (device < 0 || traits_.copies)) device = tensor.device().index();
      });
      if (device < 0 && argument.isDevice()) device = checked_index(argument.toDevice().index());
    }
    device = checked_index(device);
    for (size_t at = 0; !traits_.copies && at < arguments_.size(); ++at) {
      each_tensor(arguments_[at], [&](const at::Tensor& tensor) {
        const auto& formal = schema_.arguments()[at];
        if (is_on_npu(tensor) ? tensor.device().index() == device
                              : may_stay_on_host(tensor, formal)) {
          return;
        }
        early.refuse_mixed_devices(schema_.name(), schema_.overload_name(), formal.name(),
                                   tensor.device().str(), device, op_.hasTag(at::Tag::pointwise));
      });
    }
  }

  // The host may change its own tensors once the call has returned, so a queued op takes copies.
  template <class Alias>
  Stack on_cpu(Alias&& alias, bool copy_host_tensors = false) {
    aliases_.clear();
    const auto convert = [&](const at::Tensor& tensor) -> at::Tensor {
      if (!is_on_npu(tensor)) {
        if (!copy_host_tensors || tensor.unsafeGetTensorImpl()->is_wrapped_number()) return tensor;
        c10::impl::ExcludeDispatchKeyGuard below(above_the_kernel());
        return tensor.clone();
      }
      for (const auto& [made, original] : aliases_) {  // kernels compare tensors by identity
        if (original.is_same(tensor)) return made;
      }
      return aliases_.emplace_back(alias(tensor), tensor).first;
    };
    Stack stack;
    stack.reserve(arguments_.size());
    for (const auto& argument : arguments_) stack.push_back(converted(argument, convert));
    if (generator_at_ != kNone) stack[generator_at_] = at::detail::createCPUGenerator(seed_);
    if (approximate_at_ != kNone && gelu_is_tanh) stack[approximate_at_] = "tanh";
    return stack;
  }

  static void follow_shape(const at::Tensor& alias, const at::Tensor& tensor) {
    if (alias.sizes() == tensor.sizes() && alias.strides() == tensor.strides()) return;
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(alias.sizes(), alias.strides(),
                                                        alias.storage_offset());
    claim_padding(tensor);
  }

  // The kernel may have resized an `out=` argument.
  void follow(const at::Tensor& alias, const at::Tensor& tensor) const {
    const auto &bytes = alias.storage(), &storage = tensor.storage();
    // Not by address, which another thread may be changing as it shares the block.
    const Block* block = block_of(storage);
    const bool is_same = bytes.nbytes() == storage.nbytes() &&
                         (block ? bytes.is_alias_of(block->bytes) : bytes.data() == storage.data());
    if (!is_same) {
      storage.set_data_ptr_noswap(own(bytes, tensor.device().index(), alias.itemsize()));
      storage.set_nbytes(bytes.nbytes());
    }
    follow_shape(alias, tensor);
    if (!is_same) npu::describe(tensor);
  }

  bool is_argument_storage(const at::Tensor& result) const {
    return std::any_of(aliases_.begin(), aliases_.end(),
                       [&](const auto& each) { return each.second.is_alias_of(result); });
  }

  at::Tensor on_device(const at::Tensor& result) const {
    for (const auto& [alias, tensor] : aliases_) {
      if (result.is_same(alias)) return tensor;
    }
    if (traits_.copies) return arguments_[0].toTensor();
    if (result.layout() != c10::kStrided || result.is_quantized() || result.is_nested()) {
      early.refuse_layout(schema_.name());
    }
    for (const auto& [alias, tensor] : aliases_) {
      if (result.is_alias_of(alias)) return over(tensor.storage(), result);
    }
    at::Tensor fresh = result;
    const bool repack = (traits_.contiguous || result.dim() > 3) && !result.is_contiguous();
    if (repack || result.storage().use_count() > 1) {
      c10::impl::ExcludeDispatchKeyGuard below(above_the_kernel());
      fresh = result.clone(c10::MemoryFormat::Contiguous);
    }
    auto bytes = fresh.storage();
    if (const Block* source = format_for(fresh)) {
      auto padded = empty_in_format_of(*source);
      std::memcpy(padded.mutable_data_ptr(), fresh.const_data_ptr(), fresh.nbytes());
      follow_copy(on_host(padded), fresh);
      return padded;
    }
    auto made = over({c10::Storage::use_byte_size_t(), bytes.nbytes(),
                      own(bytes, device, fresh.itemsize()), device_allocator(), true},
                     fresh);
    npu::describe(made);
    return made;
  }

  const Block* format_for(const at::Tensor& result) const {
    if (!traits_.keeps_format || !internal_formats_allowed) return nullptr;
    const auto& input = arguments_[0].toTensor();
    const bool is_alike = input.sizes() == result.sizes() && input.dtype() == result.dtype() &&
                          input.is_contiguous() && result.is_contiguous();
    return is_alike ? format_to_keep(input) : nullptr;
  }

  Stack results(Stack& stack) const {
    for (auto& result : stack) {
      result = converted(result, [&](const at::Tensor& tensor) { return on_device(tensor); });
    }
    return std::move(stack);
  }

  const c10::OperatorHandle& op_;
  const c10::FunctionSchema& schema_;
  Arguments arguments_;
  const Traits& traits_;
  size_t generator_at_ = kNone, approximate_at_ = kNone;
  uint64_t seed_ = 0;
  c10::SmallVector<std::pair<at::Tensor, at::Tensor>, 4> aliases_;  // with their originals
};

// Indexing waits for the stream only to count a mask.
bool needs_the_host(const c10::OperatorHandle& op, Arguments arguments, const Traits& traits) {
  if (!traits.blocking || op.schema().name() != "aten::index") return traits.blocking;
  bool has_mask = false;
  each_tensor(arguments[1], [&](const at::Tensor& index) {
    has_mask |= index.scalar_type() == c10::kBool || index.scalar_type() == c10::kByte;
  });
  return has_mask;
}

struct Kernel final : c10::OperatorKernel {
  explicit Kernel(Traits traits) : traits(traits) {}
  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, Stack* stack) {
    check_and_launch(op, stack, traits);
  }
  const Traits traits;
};

void fall_back(const c10::OperatorHandle& op, Stack* stack) {
  early.fall_back(toString(op.operator_name()), op.hasKernelForDispatchKey(c10::DispatchKey::CPU));
  launch(op, stack, {.blocking = true});
}

}  // namespace

void launch(const c10::OperatorHandle& op, Stack* stack, const Traits& traits,
            std::function<void()> afterwards) {
  const size_t count = op.schema().arguments().size();
  const Arguments arguments = torch::jit::last(*stack, count);
  Call call(op, arguments, traits);
  call.draw_randomness();
  const bool blocking = needs_the_host(op, arguments, traits);
  if (blocking && reports_syncs) early.report_sync();
  const Lane lane{call.device, current_stream(call.device)};
  Accesses accesses(op.operator_name().name, lane, blocking, traits.reads_pinned_late);
  call.is_undefined = accesses.add_arguments(op.schema(), arguments);
  std::optional<Stack> outputs;
  const auto queue = [&] {
    if (!(outputs = call.rehearse())) return false;
    auto body = call.deferred(*outputs, std::exchange(afterwards, nullptr));
    core().queue(call.describe(), {std::move(body)}, call.deferred_bytes);
    return true;
  };
  if (!pass_gate(call.device, current_stream(call.device))) {
    const IssuedOp described = call.describe();
    if (!core().admit(described, blocking) && !queue()) core().admit(described, /*blocking=*/true);
  }
  if (!outputs) {
    const int64_t stream = current_stream(call.device);
    if (blocking) note_host_waited(lane);
    try {
      outputs = call.run_now();
    } catch (const c10::Error& error) {
      const std::string text = error.what_without_backtrace();
      core().explain_cpu_error(text, call.device, stream);
      // Queued, it meets the bad index again, and then that is an error of the device.
      if (!traits.indexes || !early.is_bad_index(op.schema().name(), text) || !queue()) throw;
    }
    if (afterwards) afterwards();
  }
  accesses.add_results(*outputs);
  accesses.finish();
  torch::jit::drop(*stack, count);
  for (auto& output : *outputs) stack->push_back(std::move(output));
}

void register_launch(const std::string& name, Traits traits) {
  static auto& libraries = *new std::map<std::string, torch::Library>;
  const auto colon = name.find(':');
  const auto space = colon == std::string::npos ? "aten" : name.substr(0, colon);
  auto& library = libraries.try_emplace(space, torch::Library::IMPL, space,
                                        c10::DispatchKey::PrivateUse1, __FILE__, __LINE__)
                      .first->second;
  library.impl(name.c_str(),
               torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(traits)));
}

void register_fallback() {
  static auto& library = *new torch::Library(torch::Library::IMPL, "_",
                                             c10::DispatchKey::PrivateUse1, __FILE__, __LINE__);
  library.fallback(torch::CppFunction::makeFromBoxedFunction<fall_back>());
}

}  // namespace npu
