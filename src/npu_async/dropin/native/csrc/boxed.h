// The tensors within an op's boxed arguments and results.
#pragma once

#include "runtime.h"

namespace npu {

template <class Visit>
void each_tensor(const c10::IValue& value, Visit&& visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (value.isList()) {
    for (const auto& item : value.toListRef()) each_tensor(item, visit);
  }
}

template <class Convert>
c10::IValue converted(const c10::IValue& value, Convert&& convert) {
  if (value.isTensor() && value.toTensor().defined()) return convert(value.toTensor());
  if (value.isDevice()) return c10::Device(c10::kCPU);
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const auto& item : value.toListRef()) list.push_back(converted(item, convert));
  return list;
}

inline bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

// Returns whether its sizes, strides and storage are its own, and can be read with no side effect.
inline bool is_ordinary(const at::Tensor& tensor) {
  const auto* impl = tensor.unsafeGetTensorImpl();
  return tensor.layout() == c10::kStrided && !tensor.is_nested() && !impl->is_python_dispatch() &&
         !impl->has_symbolic_sizes_strides() &&
         !tensor.key_set().has_any(c10::functorch_transforms_ks);
}

// cpu.cpp
// Replaces an op's arguments on the stack, whose tensors are the host's, by its results.
using HostKernel = void (*)(const c10::OperatorHandle& op, Stack& stack);
void run_cpu_kernel(const c10::OperatorHandle& op, Stack& stack);
// Runs an op of the device through the kernel, with its downloads delivered and its damage followed.
void run_on_host(HostKernel kernel, const c10::OperatorHandle& op, Stack& stack);

}  // namespace npu
