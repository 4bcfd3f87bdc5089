// Converts each struct of values.h to and from its twin in values.py.
// A twin is a class written in Python, since the fields of a pybind11 class are slow to read.
#pragma once

#include <torch/csrc/utils/pybind.h>

#include "values.h"

namespace npu {

template <class Struct>
PyObject* twin_of = nullptr;

// Finds the struct's twin, and throws unless the twin's fields begin with those of the struct.
template <class Struct>
void bind_twin(const py::module_& values) {
  py::object twin = values.attr(Struct::kTwin);
  const auto fields = py::str(", ").attr("join")(twin.attr("__match_args__")).cast<std::string>();
  TORCH_CHECK((fields + ",").starts_with(std::string(Struct::kFields) + ","), "npu_async: ",
              Struct::kTwin, " has the fields (", Struct::kFields, ") in C++, but (", fields,
              ") in Python");
  twin_of<Struct> = twin.release().ptr();
}

template <class Field>
concept Vector = !std::same_as<Field, std::string> && requires(Field field) { field.pop_back(); };

template <class Field>
py::object field_to_python(const Field& field) {
  if constexpr (Vector<Field>) {
    py::tuple items(field.size());
    for (size_t at = 0; at < field.size(); ++at) {
      PyTuple_SET_ITEM(items.ptr(), at, field_to_python(field[at]).release().ptr());
    }
    return items;
  } else if constexpr (std::same_as<Field, int64_t>) {  // a batch of blocks has thousands of them
    return py::reinterpret_steal<py::object>(PyLong_FromLongLong(field));
  } else {
    return py::cast(field);
  }
}

template <class Field>
void field_from_python(Field& field, py::handle source) {
  if constexpr (Vector<Field>) {
    for (const py::handle item : source) field.push_back(item.cast<typename Field::value_type>());
  } else {
    field = source.cast<Field>();
  }
}

}  // namespace npu

namespace pybind11::detail {

template <class Struct>
struct type_caster<Struct, std::void_t<decltype(Struct::kTwin)>> {
  PYBIND11_TYPE_CASTER(Struct, const_name(Struct::kTwin));

  bool load(handle source, bool) {
    if (!isinstance(source, twin())) return false;
    const tuple names = twin().attr("__match_args__");
    size_t next = 0;
    const auto read = [&](auto&... field) {
      (npu::field_from_python(field, getattr(source, names[next++])), ...);
    };
    std::apply(read, value.fields());
    return true;
  }

  static handle cast(const Struct& source, return_value_policy, handle) {
    const auto construct = [](const auto&... field) {
      PyObject* made = PyObject_CallFunctionObjArgs(twin().ptr(),
                                                    npu::field_to_python(field).ptr()..., nullptr);
      if (!made) throw error_already_set();
      return made;
    };
    return std::apply(construct, source.fields());
  }

 private:
  static handle twin() {
    TORCH_CHECK(npu::twin_of<Struct>, "npu_async: module.cpp does not list ", Struct::kTwin);
    return npu::twin_of<Struct>;
  }
};

}  // namespace pybind11::detail
