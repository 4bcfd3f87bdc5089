// The extension module, and the way back into Python.
#include "module.h"

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/device_lazy_init.h>

namespace at::autocast {
// Declared here because its header takes half a minute to compile.
TORCH_API Tensor cached_cast(at::ScalarType to_type, const Tensor& arg, c10::DeviceType device);
}  // namespace at::autocast

namespace npu {
namespace {

py::handle find_hook;

struct Deferred {
  std::function<void()> body;
};

int64_t as_integer(const py::object& result) {
  return result.is_none() ? 0 : result.cast<int64_t>();
}

struct PythonHost final : Host {
  int64_t call(const char* name, const Ints& args) override {
    py::gil_scoped_acquire gil;
    return as_integer(hook(name)(*py::cast(args)));
  }
  int64_t call(const char* name, const std::string& text, const Ints& args) override {
    py::gil_scoped_acquire gil;
    return as_integer(hook(name)(text, *py::cast(args)));
  }
  bool admit(const Launch& launch, bool blocking) override {
    py::gil_scoped_acquire gil;
    return hook("admit")(describe(launch), blocking).cast<bool>();
  }
  void queue(const Launch& launch, std::function<void()> body, int64_t new_bytes) override {
    py::gil_scoped_acquire gil;
    hook("queue")(describe(launch), Deferred{std::move(body)}, new_bytes);
  }

  static py::tuple describe(const Launch& launch) {
    py::list tensors;
    for (const auto& tensor : launch.tensors) {
      const Block* block = block_of(tensor.storage());
      const auto dtype = c10::getDtypeNames(tensor.scalar_type()).first;
      const py::tuple shape(py::cast(tensor.sizes().vec()));
      tensors.append(py::make_tuple(block ? block->id : 0, dtype, shape));
    }
    return py::make_tuple(launch.name, launch.device, launch.stream, tensors, launch.copies);
  }
};

void install(py::object finder) {
  find_hook = finder.release();  // kept for good: hooks are called while Python shuts down
  host = new PythonHost;
  register_device();
  register_structural();
  register_fallback();
}

std::optional<int64_t> block_id(const c10::Storage& storage) {
  if (storage.device_type() != kNpu) return std::nullopt;
  const Block* block = block_of(storage);
  return block ? block->id : 0;
}

py::object describe_storage(const c10::Storage& storage) {
  const Block* block = block_of(storage);
  if (!block || block->descriptor.dtype == c10::ScalarType::Undefined) return py::none();
  const auto& [sizes, strides, dtype, format, is_internal] = block->descriptor;
  return py::make_tuple(Ints(sizes.begin(), sizes.end()), Ints(strides.begin(), strides.end()),
                        dtype, format);
}

using Fields = std::tuple<Ints, Ints, at::ScalarType, int64_t, bool>;

Descriptor descriptor_of(const Fields& fields) {
  const auto& [sizes, strides, dtype, format, is_internal] = fields;
  return {{sizes.begin(), sizes.end()}, {strides.begin(), strides.end()}, dtype, format, is_internal};
}

void bind_storage(py::module_& module) {
  module.def("allow_internal_formats", [](bool allowed) { internal_formats_allowed = allowed; });
  module.def("describe_storage", describe_storage);
  module.def("internal_format_of", [](const at::Tensor& tensor) -> std::optional<int64_t> {
    const Block* block = tensor.has_storage() ? block_of(tensor.storage()) : nullptr;
    if (!block || !block->descriptor.is_internal) return std::nullopt;
    return block->descriptor.format;
  });
  module.def("relabel", [](const c10::Storage& storage, const Fields& fields) {
    if (Block* block = block_of(storage)) {
      block->descriptor = descriptor_of(fields);
      block->itemsize = c10::elementSize(block->descriptor.dtype);
    }
  });
  module.def("new_storage", [](int device, const Fields& fields, int64_t nbytes, int64_t padding) {
    return new_storage(checked_index(device), descriptor_of(fields), nbytes, padding);
  });
  module.def("bytes_of", bytes_of);
  module.def("set_pinned", set_pinned);
  module.def("point_into", point_into);
  module.def("place_of", place_of);
  module.def("is_lent_or_borrowed", [](const c10::Storage& storage) {
    const Block* block = block_of(storage);
    return block && (block->is_lent || block->lender);
  });
  module.def("map_bytes", map_bytes);
  module.def("discard_when_unmapped", discard_when_unmapped);
  module.def("move_to_file", move_to_file, py::call_guard<py::gil_scoped_release>());
  module.def("open_shared", open_shared);
}

// In a forked child every use of the device has to reach Python, which refuses it.
void disown() {
  close_gate();
  set_device_count(0);
  torch::utils::set_requires_device_init(kNpu, true);
}

}  // namespace

py::object hook(const char* name) { return find_hook(name); }

}  // namespace npu

PYBIND11_MODULE(npu_async_native, module) {
  using namespace npu;
  using without_gil = py::call_guard<py::gil_scoped_release>;
  py::class_<Deferred>(module, "Deferred")
      .def("__call__", torch::wrap_pybind_function_no_gil([](Deferred& self) { self.body(); }));
  module.def("install", install);
  module.def("disown", disown);
  module.def("watch_collective", watch_collective);
  module.def("register_view", register_view);
  module.def("register_launch",
             [](const char* name, bool blocking, bool contiguous, bool tanh_form, bool keeps_format) {
               register_launch(name, {blocking, contiguous, tanh_form, keeps_format});
             });
  module.def("set_device_count", set_device_count);
  module.def("current_device", current_device);
  module.def("current_stream", current_stream);
  module.def("default_generator", [](int device) { return default_generator(device); });
  module.def("new_handle", new_handle);
  module.def("open_gate", open_gate);
  module.def("harvest", [] {
    auto counts = close_gate();
    return std::tuple(std::move(counts), take_notes(), take_dropped_handles());
  });
  module.def("set_unchecked_bytes", set_unchecked_bytes);
  module.def("forget_peak", forget_peak);
  module.def("set_check_views", [](bool check) { check_views = check; });
  module.def("set_gelu_is_tanh", [](bool tanh) { gelu_is_tanh = tanh; });
  module.def("start_checking_races", start_checking_races);
  module.def("note_host_read", note_host_read);
  module.def("note_chosen_device", note_chosen_device);
  module.def("note_wait", note_wait);
  module.def("land_all", land_all, without_gil());
  module.def("land_before_event", land_before_event, without_gil());
  module.def("block_of_storage", block_id);
  module.def("block_of", [](const at::Tensor& tensor) {
    const bool is_wrapper = tensor.key_set().has_any(c10::functorch_transforms_ks);
    return tensor.has_storage() && !is_wrapper ? block_id(tensor.storage()) : std::nullopt;
  });
  module.def("block_bytes", bytes_of_block);
  module.def("on_host", on_host);
  module.def("cached_cast", torch::wrap_pybind_function([](at::ScalarType to, at::Tensor from) {
    return at::autocast::cached_cast(to, from, kNpu);
  }));
  bind_storage(module);
  bind_backend(module);
}
