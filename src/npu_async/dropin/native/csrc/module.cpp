// Binds the extension module, which module.pyi describes, and the hooks that lead back into Python.
#include <sys/mman.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/device_lazy_init.h>
#include <torch/csrc/utils/pybind.h>

#include "casters.h"
#include "graphs.h"
#include "op_times.h"
#include "shapes.h"

namespace at::autocast {
// Declared here because its header takes half a minute to compile.
TORCH_API Tensor cached_cast(at::ScalarType to_type, const Tensor& arg, c10::DeviceType device);
}  // namespace at::autocast

namespace torch::jit {
TORCH_PYTHON_API py::object toPyObject(c10::IValue value);  // its header is as slow
}  // namespace torch::jit

namespace npu {
void bind_backend(py::module_& module);
void bind_collector(py::module_& module);

// Converts an op's arguments or results. Those that Python has no use for become None.
py::list for_python(c10::ArrayRef<c10::IValue> values) {
  py::list list;
  for (const auto& value : values) {
    const bool is_opaque = value.isObject() || value.isCapsule() || value.isStorage();
    list.append(is_opaque ? py::none() : torch::jit::toPyObject(converted(value, in_owner)));
  }
  return list;
}

}  // namespace npu

template <>
struct pybind11::detail::type_caster<npu::HostArguments> {
  PYBIND11_TYPE_CASTER(npu::HostArguments, const_name("list"));
  static handle cast(const npu::HostArguments& arguments, return_value_policy, handle) {
    return npu::for_python(arguments.values).release();
  }
};

namespace npu {
namespace {

// Makes the hook call the object's method of that name.
template <class Result, class... Values>
void bind_hook(std::function<Result(Values...)>& hook, py::object object, const char* name) {
  TORCH_CHECK(py::hasattr(object, name), "npu_async: the hook ", name, " is missing");
  hook = [kept = object.release(), method = py::str(name).release()](Values... values) {
    py::gil_scoped_acquire gil;
    py::error_scope pending;  // A tensor may be freed while an exception is on its way.
    return kept.attr(method)(std::forward<Values>(values)...).template cast<Result>();
  };
}

void install(py::object state, py::object hints, py::object rules) {
#define NPU_BIND_EARLY(object, name, signature) bind_hook(early.name, object, #name);
  NPU_EARLY_HOOKS(NPU_BIND_EARLY)
  register_device();
  register_structural();
  register_fallback();
  ensure_autograd_fallback();
}

void connect(py::object session) {
  auto* hooks = new CoreHooks;
#define NPU_BIND_CORE(object, name, signature) bind_hook(hooks->name, session.attr(#object), #name);
  NPU_CORE_HOOKS(NPU_BIND_CORE)
  core_hooks = hooks;
}

// Returns each hook's C++ signature by its object and method, for comparison with hooks.py.
std::map<std::string, std::map<std::string, std::string>> hook_signatures() {
  std::map<std::string, std::map<std::string, std::string>> signatures;
#define NPU_DESCRIBE(object, name, signature) signatures[#object][#name] = #signature;
  NPU_EARLY_HOOKS(NPU_DESCRIBE)
  NPU_SHAPE_HOOKS(NPU_DESCRIBE)
  NPU_CORE_HOOKS(NPU_DESCRIBE)
  return signatures;
}

void connect_damage(py::object before_op) {
  before_followed_op = [kept = before_op.release()](const c10::OperatorHandle& op,
                                                    c10::ArrayRef<c10::IValue> arguments,
                                                    Writing place) -> AfterOp {
    py::gil_scoped_acquire gil;
    py::object after = kept(op.schema().name(), op.schema().overload_name(), for_python(arguments),
                            place != Writing::kHostByItself, place != Writing::kDevice);
    if (after.is_none()) return nullptr;
    const std::shared_ptr<py::object> held(new py::object(std::move(after)), [](py::object* old) {
      py::gil_scoped_acquire gil;
      delete old;
    });
    return [held](c10::ArrayRef<c10::IValue> results) {
      py::gil_scoped_acquire gil;
      (*held)(for_python(results));
    };
  };
}

// Returns nothing for a storage on another device, and 0 for one that has no block of its own.
std::optional<int64_t> block_id(const c10::Storage& storage) {
  if (storage.device_type() != kNpu) return std::nullopt;
  const Block* block = block_of(storage);
  return block ? block->id : 0;
}

std::optional<Descriptor> describe_storage(const c10::Storage& storage) {
  const Block* block = block_of(storage);
  if (!block || block->descriptor.dtype == c10::ScalarType::Undefined) return std::nullopt;
  return block->descriptor;
}

const void* pointer_to(uintptr_t address) { return reinterpret_cast<const void*>(address); }

template <class... Structs>
void bind_twins() {
  const auto values = py::module_::import("npu_async.dropin.native.values");
  (bind_twin<Structs>(values), ...);
}

void bind_storage(py::module_& module) {
  module.def("allow_internal_formats", [](bool allowed) { internal_formats_allowed = allowed; });
  module.def("describe_storage", describe_storage);
  module.def("internal_format_of", [](const at::Tensor& tensor) -> std::optional<int64_t> {
    const Block* block = tensor.has_storage() ? block_of(tensor.storage()) : nullptr;
    if (!block || !block->descriptor.is_internal) return std::nullopt;
    return block->descriptor.format;
  });
  module.def("relabel", [](const c10::Storage& storage, const Descriptor& descriptor) {
    if (Block* block = block_of(storage)) {
      block->descriptor = descriptor;
      block->itemsize = c10::elementSize(block->descriptor.dtype);
    }
  });
  module.def("new_storage",
             [](int device, const Descriptor& descriptor, int64_t nbytes, int64_t padding) {
               return new_storage(checked_index(device), descriptor, nbytes, padding);
             });
  module.def("bytes_of", bytes_of);
  module.def("storage_use_count", [](uintptr_t storage) {
    return c10::raw::weak_intrusive_ptr::use_count(reinterpret_cast<c10::StorageImpl*>(storage));
  });
  module.def("pin", [](uintptr_t data, size_t nbytes) { pin(pointer_to(data), nbytes); });
  module.def("unpin", [](uintptr_t data) { unpin(pointer_to(data)); });
  module.def("pinned_counts", pinned_counts);
  module.def("empty_pinned_cache", empty_pinned_cache);
  module.def("reset_pinned_peaks", reset_pinned_peaks);
  module.def("reset_pinned_totals", reset_pinned_totals);
  module.def("point_into", point_into);
  module.def("place_of", place_of);
  module.def("lender_of", [](const c10::Storage& storage) -> std::optional<c10::Storage> {
    const Block* block = block_of(storage);
    return block && block->lender ? std::optional(block->lender) : std::nullopt;
  });
  module.def("is_lent_or_borrowed", [](const c10::Storage& storage) {
    const Block* block = block_of(storage);
    return block && (block->is_lent || block->lender);
  });
  // Python's own function is missing from builds for an old glibc, such as conda's.
  module.def("memfd_create", [](const char* name) {
    const int file = memfd_create(name, MFD_CLOEXEC);
    TORCH_CHECK(file >= 0, "npu_async: cannot create shared memory: ", strerror(errno));
    return file;
  });
  module.def("map_bytes", map_bytes);
  module.def("discard_when_unmapped", discard_when_unmapped);
  module.def("move_to_file", move_to_file, py::call_guard<py::gil_scoped_release>());
  module.def("open_shared", open_shared);
  module.def("load_word", load_word);
  module.def("replace_word", replace_word);
  module.def("wake_futex", wake_futex);
  module.def("await_futex", await_futex);
}

void start_running_by_shapes(py::object shapes, SizeLimits limits) {
#define NPU_BIND_SHAPES(object, name, signature) bind_hook(shape_hooks.name, object, #name);
  NPU_SHAPE_HOOKS(NPU_BIND_SHAPES)
  size_limits = limits;
  runs_by_shapes = true;
  replace_cpu_allocator();
  use_executor(executor_over(run_by_shapes));
}

void bind_shapes(py::module_& module) {
  bind_twins<OpFacts, PredictedTensor, Prediction, SizeLimits>();
  module.def("run_by_shapes", start_running_by_shapes);
  module.def("register_on_host", register_on_host);
  module.def("time_as_one_kernel", time_as_one_kernel);
  module.def("is_large", [](int64_t nbytes, c10::ScalarType dtype) {
    return is_large(nbytes, dtype);
  });
  module.def("is_large_tensor", [](const at::Tensor& tensor, bool is_from_integers) {
    return is_large(tensor, is_from_integers);
  });
  module.def("is_from_integers",
             [](const at::Tensor& tensor) { return state_of(tensor).is_from_integers; });
  module.def("values_of", [](const at::Tensor& tensor) { return int(state_of(tensor).values); });
  module.def("stands_for_zero", [](const at::Tensor& tensor) {
    return is_absent(tensor) && state_of(tensor).is_zero;
  });
  module.def("note_written", [](const at::Tensor& tensor, int values, bool is_from_integers) {
    if (runs_by_shapes) note_written(tensor, {Values(values), false, is_from_integers});
  });
  module.def("make_unknown", make_unknown);
  module.def("tensor_of_bytes", [](const c10::Storage& storage) {
    const bool is_on_device = storage.device_type() == kNpu;
    return leading_bytes(is_on_device ? bytes_of(storage) : storage, storage.nbytes());
  });
  module.def("add_to_computing_depth", [](int change) { computing_depth += change; });
  module.def("is_computing", [] { return computing_depth > 0; });
  module.def("is_program_reading", [](const at::Tensor& tensor) {
    return !computing_depth && !is_within_an_op && is_ordinary(tensor);
  });
}

void bind_races(py::module_& module) {
  module.def("next_tick", next_tick);
  module.def("set_clock", set_clock);
  module.def("advance_host", advance_host);
  module.def("place_work", place_work);
  module.def("note_work", note_work);
  module.def("note_host_read", note_host_read);
  module.def("blame_changed_uploads", blame_changed_uploads);
  module.def("find_lines_of", find_lines_of);
  module.def("start_logging_accesses", start_logging_accesses);
}

void bind_graphs(py::module_& module) {
  py::class_<Task, std::shared_ptr<Task>>(module, "Task")
      .def("replay", torch::wrap_pybind_function_no_gil(
                         [](Task& self, int64_t graph, int64_t stream, bool is_undefined) {
                           self.replay(graph, stream, is_undefined);
                         }))
      .def("update_to", &Task::update_to);
  py::class_<Capture, std::shared_ptr<Capture>>(module, "Capture").def(py::init<>());
  py::class_<WeakTensor>(module, "WeakTensor")
      .def(py::init<const at::Tensor&>())
      .def("get", &WeakTensor::get);
  module.def("set_records_tasks", [](bool records) { records_tasks = records; });
  module.def("draw_for_replay", draw_for_replay);
  module.def("watch_frees", watch_frees);
  module.def("weak_alias", weak_alias);
  module.def("drop_handle", drop_handle);
  module.def("zeroed_bytes", zeroed_bytes);
  module.def("bytes_at", bytes_at);
  py::class_<Segment, std::shared_ptr<Segment>>(module, "Segment")
      .def(py::init<c10::Storage>())
      .def("address", [](Segment& self) { return uintptr_t(self.bytes.data()); })
      .def("slice", &Segment::slice)
      .def("discard_pages", &Segment::discard_pages);
}

// Makes every use of the device reach Python, which refuses it in a forked child.
void disown() {
  core_hooks = nullptr;
  records_tasks = false;
  watch_frees(std::nullopt);
  close_gate();
  set_device_count(0);
  torch::utils::set_requires_device_init(kNpu, true);
}

}  // namespace

}  // namespace npu

PYBIND11_MODULE(npu_async_native, module) {
  using namespace npu;
  bind_twins<Allowance, BlockRequest, CachedRoom, PackedBlocks>();
  bind_twins<BlockPlace, BlockRounding, Cast, DescribedUse, Descriptor, Harvest,
             IssuedOp, Operand, Ruling, Signature, Span, StreamCount, TensorMeta, TextArgument>();
  bind_twins<OpTime, OpWorkspace, StreamTimes>();
  py::class_<Deferred>(module, "Deferred")
      .def("__call__",
           torch::wrap_pybind_function_no_gil([](Deferred& self) { return self.body(); }));
  py::class_<Download, std::shared_ptr<Download>>(module, "Download")
      .def("deliver", &Download::deliver)
      .def("has_arrived", [](Download& self) { return is_before(self.issued, kHost); })
      .def("storage", [](Download& self) { return uintptr_t(self.destination.storage().data()); })
      .def("address", [](Download& self) { return uintptr_t(self.destination.const_data_ptr()); })
      .def("is_unread", [](Download& self) { return self.destination.storage().unique(); });
  module.def("install", install);
  module.def("connect", npu::connect);
  module.def("hook_signatures", hook_signatures);
  module.def("disown", disown);
  module.def("mute_this_thread", mute_this_thread);
  module.def("watch_collective", watch_collective);
  module.def("register_view", register_view);
  module.def("register_steps", register_steps);
  module.def("forget_rulings", forget_rulings);
  module.def("register_launch", register_launch);
  module.def("set_device_count", set_device_count);
  module.def("current_device", current_device);
  module.def("current_stream", current_stream);
  module.def("default_generator", [](int device) { return default_generator(device); });
  module.def("new_handle", new_handle);
  module.def("open_gate", open_gate);
  module.def("harvest", [] {
    // These are evaluated in this order.
    return Harvest{close_gate(), take_notes(), take_dropped_handles(), take_op_times()};
  });
  module.def("set_allowance", set_allowance);
  module.def("trace_blocks_from", [](int64_t nbytes) { least_traced_bytes = nbytes; });
  module.def("set_block_rounding", set_block_rounding);
  module.def("set_check_views", [](bool check) { check_views = check; });
  module.def("set_reports_syncs", [](bool reports) { reports_syncs = reports; });
  module.def("set_saturates", [](bool is_on) { saturates = is_on; });
  module.def("note_chosen_device", note_chosen_device);
  module.def("block_of_storage", block_id);
  module.def("block_of", [](const at::Tensor& tensor) {
    const bool is_wrapper = tensor.key_set().has_any(c10::functorch_transforms_ks);
    return tensor.has_storage() && !is_wrapper ? block_id(tensor.storage()) : std::nullopt;
  });
  module.def("block_bytes", bytes_of_block);
  module.def("live_spans", live_spans);
  module.def("on_host", on_host);
  module.def("in_owner", in_owner);
  module.def("connect_damage", connect_damage);
  module.def("follow_damage", follow_damage);
  module.def("cached_cast", torch::wrap_pybind_function([](at::ScalarType to, at::Tensor from) {
    return at::autocast::cached_cast(to, from, kNpu);
  }));
  bind_storage(module);
  bind_shapes(module);
  bind_races(module);
  bind_graphs(module);
  bind_backend(module);
  bind_collector(module);
}
