// Keeps the program's finalizers off the emulator's threads. The callback is native since Python
// would run signal handlers within one of its own, and drop what they raise.
#include <pybind11/pybind11.h>

#include <string>
#include <utility>
#include <vector>

namespace py = pybind11;

namespace npu {
namespace {

thread_local bool is_spared = false;
thread_local std::vector<py::handle> held;

// Python fills a tuple or a frozen set only while nothing else refers to it. Neither has a
// finalizer, and any cycle through one also passes through an object that can be held.
bool can_be_held(py::handle object) {
  return !PyTuple_CheckExact(object.ptr()) && !PyFrozenSet_CheckExact(object.ptr());
}

// A collection cannot be called off, but it finds no garbage among objects that native code holds.
// They move on to an older generation, where a collection on another thread finds them.
void on_collection(py::handle phase, py::handle info) {
  if (!is_spared) return;
  for (py::handle object : std::exchange(held, {})) object.dec_ref();
  if (phase.cast<std::string>() != "start") return;
  // One call, since each runs the audit hooks, during which the program could drop a held object.
  py::object get_objects = py::module_::import("gc").attr("get_objects");
  for (py::handle object : info["generation"].cast<int>() == 0 ? get_objects(0) : get_objects()) {
    if (can_be_held(object)) held.push_back(object.inc_ref());
  }
}

}  // namespace

void bind_collector(py::module_& module) {
  module.def("on_collection", on_collection);
  module.def("spare_thread_of_finalizers", [] { is_spared = true; });
}

}  // namespace npu
