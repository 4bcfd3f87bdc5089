// The executor, which runs an op through a kernel of the host over the device's own bytes.
#include <ATen/EmptyTensor.h>

#include "executor.h"
#include "shapes.h"

namespace npu {
namespace {

// Runs the kernel on host tensors, and tells a bad index from any other error.
void compute(HostKernel kernel, const c10::OperatorHandle& op, Stack& stack,
             bool checks_indices_late) {
  if (!checks_indices_late) return run_on_host(kernel, op, stack);
  const Stack arguments = stack;
  try {
    run_on_host(kernel, op, stack);
  } catch (const c10::Error& error) {
    c10::impl::ExcludeDispatchKeyGuard below(above_the_kernel());
    if (!early.has_bad_index(op.schema().name(), op.schema().overload_name(), {arguments})) throw;
    throw BadIndex(error.what_without_backtrace());
  }
}

// Holds what a run of an op needs of its call, which a queued op outlives.
struct Computation {
  Computation(HostKernel kernel, const Call& call)
      : kernel(kernel),
        op(call.op),
        device(call.device),
        checks_indices_late(call.options.checks_indices_late),
        is_host_copy(npu::is_host_copy(call)) {}

  void operator()(Stack& stack) const {
    if (!saturates) return compute(kernel, op, stack, checks_indices_late);
    const auto& schema = op.schema();
    const Stack arguments = stack;
    c10::impl::ExcludeDispatchKeyGuard below(above_the_kernel());
    {
      std::shared_lock bytes_stay(bytes_mutex);
      if (core().replace_kernel(schema.name(), {arguments}, device)) return stack.clear();
    }
    compute(kernel, op, stack, checks_indices_late);
    std::shared_lock bytes_stay(bytes_mutex);
    core().saturate(schema.name(), schema.overload_name(), {arguments}, {stack}, device,
                    is_host_copy);
  }

  HostKernel kernel;
  c10::OperatorHandle op;
  int device;
  bool checks_indices_late, is_host_copy;
};

// Has an upload read the pinned buffer that it was given, if the tensor has moved from it since.
void restore_source(c10::IValue& source, const at::Tensor& kept) {
  if (kept.defined() && source.toTensor().storage().data() != kept.storage().data()) source = kept;
  TORCH_CHECK(!overruns_its_storage(source.toTensor()),
              "the host tensor's storage was freed or shrunk before its upload had run");
}

// Gives a device tensor the shape to which a kernel has resized its alias.
void take_shape(const Call::Alias& alias) {
  const auto& [on_host, on_device] = alias;
  if (on_host.sizes() == on_device.sizes() && on_host.strides() == on_device.strides()) return;
  on_device.unsafeGetTensorImpl()->set_sizes_and_strides(on_host.sizes(), on_host.strides(),
                                                         on_host.storage_offset());
  claim_padding(on_device);
}

// Gives a device tensor its alias's bytes and shape, since a kernel may resize an `out=` argument.
void take_bytes_and_shape(const Call::Alias& alias) {
  const auto &bytes = alias.on_host.storage(), &storage = alias.on_device.storage();
  // A block is not compared by address, which another thread may be changing as it shares it.
  const Block* block = block_of(storage);
  const bool is_same = bytes.nbytes() == storage.nbytes() &&
                       (block ? bytes.is_alias_of(block->bytes) : bytes.data() == storage.data());
  if (!is_same) {
    const auto device = alias.on_device.device().index();
    storage.set_data_ptr_noswap(own(bytes, device, alias.on_host.itemsize()));
    storage.set_nbytes(bytes.nbytes());
  }
  take_shape(alias);
  if (!is_same) describe(alias.on_device);
}

// Gives a device tensor the size and shape to which a kernel has resized its stand-in.
void take_size_and_shape(const Call::Alias& stand_in) {
  const size_t nbytes = stand_in.on_host.storage().nbytes();
  const bool grows = nbytes > stand_in.on_device.storage().nbytes();
  if (grows) resize_storage(stand_in.on_device.storage(), nbytes);
  take_shape(stand_in);
  if (grows) describe(stand_in.on_device);
}

// Returns whether the op's meta kernel raises too, in which case the data is not at fault.
bool meta_kernel_objects(Call& call) {
  Stack stack = call.host_arguments([](const at::Tensor& tensor) {
    return at::Tensor(
        at::detail::empty_strided_meta(tensor.sizes(), tensor.strides(), tensor.scalar_type()));
  });
  c10::impl::ExcludeDispatchKeyGuard below(above_the_kernel());
  try {
    call.op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::Meta), &stack);
  } catch (const c10::NotImplementedError&) {
  } catch (const std::exception&) {
    return true;
  }
  return false;
}

// Runs the op on zeros, or failing that on ones, to learn exactly what its results look like.
// A meta kernel would be cheaper, but describes some results as CUDA has them, and checks less.
std::optional<Stack> results_for_stand_ins(HostKernel kernel, Call& call) {
  // A Triton kernel has no results, and on other values might follow a wild pointer or never end.
  if (call.op.schema().overload_name() == "triton") return Stack();
  std::string complaint;
  for (const int filling : {0, 1}) {
    ska::flat_hash_map<const void*, c10::Storage> storages;
    const auto stand_in_for = [&](const at::Tensor& tensor) {
      auto& bytes = storages[tensor.storage().unsafeGetStorageImpl()];
      if (!bytes) bytes = zeroed_bytes(tensor.storage().nbytes());
      // The kernel then finds what it has remembered of the calls that were not queued.
      if (runs_by_shapes && is_large(tensor) && is_absent(on_host(tensor))) {
        set_state(bytes, state_of(on_host(tensor)));
      }
      return over(bytes, tensor);
    };
    Stack stack = call.host_arguments(stand_in_for, /*copy_host_tensors=*/true);
    try {
      c10::impl::ExcludeDispatchKeyGuard below(above_the_kernel());
      for (const auto& stand_in : call.aliases()) {
        // Ones in a cache that fills the device would fill the host.
        if (filling && stand_in.on_host.nbytes() < 1 << 30) stand_in.on_host.fill_(filling);
      }
      run_on_host(kernel, call.op, stack);
    } catch (const c10::Error& error) {
      const auto earlier = std::exchange(complaint, error.what_without_backtrace());
      if (earlier == complaint && meta_kernel_objects(call)) throw;
      continue;
    } catch (const std::exception&) {
      continue;
    }
    for (const auto& stand_in : call.aliases()) take_size_and_shape(stand_in);
    return call.device_results(std::move(stack), /*have_values=*/false);
  }
  return std::nullopt;
}

// Fills a float tensor with NaN. Others are left, since a wild index could crash a kernel.
// So are bytes of a private pool that another tensor has had, since a queued op may yet read them.
at::Tensor poisoned(at::Tensor tensor) {
  const auto& bytes = tensor.storage();
  if (const Slice* slice = slice_of(bytes); slice && !slice->is_first_use) return tensor;
  if (bytes.nbytes() && tensor.is_floating_point() && !is_absent(tensor)) {
    std::memset(bytes.mutable_data(), 0xFF, bytes.nbytes());
  }
  return tensor;
}

// Copies each result to its target. A result that was written in place has none.
void fill_targets(const c10::OperatorHandle& op, const Stack& results, const Tensors& targets) {
  c10::impl::ExcludeDispatchKeyGuard below(above_the_kernel());
  size_t next = 0;
  for (const auto& result : results) {
    each_tensor(result, [&](const at::Tensor& tensor) {
      const auto& target = targets.at(next++);
      if (!target.defined()) return;
      TORCH_CHECK(target.sizes() == tensor.sizes(), "npu_async cannot queue ", op.schema().name(),
                  ": the shape of its result depends on data");
      std::shared_lock bytes_stay(bytes_mutex);
      target.copy_(tensor);
    });
  }
}

class HostExecutor final : public Executor {
 public:
  explicit HostExecutor(HostKernel kernel) : kernel_(kernel) {}

  Stack run(Call& call) const override {
    const Launching launching(call.writing());
    Stack stack = call.host_arguments(on_host);
    try {
      Computation(kernel_, call)(stack);
    } catch (const c10::Error& error) {
      const std::string text = error.what_without_backtrace();
      core().explain_cpu_error(text, call.device, current_stream(call.device));
      throw;
    }
    if (call.is_undefined) make_undefined(stack);
    for (const auto& alias : call.aliases()) take_bytes_and_shape(alias);
    return call.device_results(std::move(stack));
  }

  std::optional<Promise> promise(Call& call) const override {
    auto results = results_for_stand_ins(kernel_, call);
    if (!results) return std::nullopt;
    Tensors targets;
    int64_t new_bytes = 0;
    for (const auto& result : *results) {
      each_tensor(result, [&](const at::Tensor& tensor) {
        const bool is_new = is_on_npu(tensor) && !call.shares_storage_with_an_argument(tensor);
        if (is_new && !is_absent(on_host(tensor))) new_bytes += tensor.storage().nbytes();
        targets.push_back(is_new ? poisoned(on_host(tensor)) : at::Tensor());
      });
    }
    const bool copy_host_tensors = !call.options.reads_pinned_late;
    const bool uploads_late = !copy_host_tensors && call.writing() == Writing::kDevice;
    const auto kept = uploads_late ? keeping_its_buffer(call.arguments[1].toTensor()) : at::Tensor();
    auto fulfil = [op = call.op, arguments = call.host_arguments(on_host, copy_host_tensors),
                   targets, uploads_late, kept, writing = call.writing(),
                   computation = Computation(kernel_, call)](Run run) {
      const Launching launching(writing);
      Stack stack = arguments;
      if (uploads_late) restore_source(stack[1], kept);
      set_seed(op, stack, run.seed);
      computation(stack);
      if (run.is_undefined) make_undefined(stack);
      fill_targets(op, stack, targets);
    };
    return Promise{std::move(*results), new_bytes, std::move(fulfil)};
  }

 private:
  const HostKernel kernel_;
};

}  // namespace

const Executor& executor_over(HostKernel kernel) { return *new HostExecutor(kernel); }

}  // namespace npu
