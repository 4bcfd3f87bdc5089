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

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack& stack);

}  // namespace npu
