// Keeps the program's finalizers off the emulator's threads. The callback is native since Python
// would run signal handlers within one of its own, and drop what they raise.
#include <pybind11/pybind11.h>

#include <string>

namespace py = pybind11;

namespace npu {
namespace {

thread_local bool is_spared = false;
thread_local PyObject* held = nullptr;

// A collection cannot be called off, but it finds no garbage among objects that a list refers to.
// They move on to an older generation, where a collection on another thread finds them.
void on_collection(py::handle phase, py::handle info) {
  if (!is_spared) return;
  Py_CLEAR(held);
  if (phase.cast<std::string>() != "start") return;
  py::list generations;
  for (int generation = info["generation"].cast<int>(); generation >= 0; --generation) {
    generations.append(py::module_::import("gc").attr("get_objects")(generation));
  }
  held = generations.release().ptr();
}

}  // namespace

void bind_collector(py::module_& module) {
  module.def("on_collection", on_collection);
  module.def("spare_thread_of_finalizers", [] { is_spared = true; });
}

}  // namespace npu
