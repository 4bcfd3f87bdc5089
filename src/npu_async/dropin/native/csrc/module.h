#pragma once

#include <torch/csrc/utils/pybind.h>

#include "runtime.h"

namespace npu {

// The Python hook of that name. The caller holds the GIL.
py::object hook(const char* name);
void bind_backend(py::module_& module);

}  // namespace npu
