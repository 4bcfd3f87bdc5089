// Keeps kernels away from a tensor whose storage `resize_` has shrunk or freed.
#include <ATen/EmptyTensor.h>

#include "boxed.h"

namespace npu {

bool overruns_its_storage(const at::Tensor& tensor) {
  if (!tensor.has_storage() || !is_ordinary(tensor) || !tensor.numel()) return false;
  if (tensor._is_zerotensor()) return false;
  const size_t reach =
      tensor.is_contiguous()
          ? (tensor.storage_offset() + tensor.numel()) * tensor.itemsize()
          : at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                             tensor.storage_offset());
  return reach > tensor.storage().nbytes();
}

Tensors overrunning_among(Arguments arguments) {
  Tensors found;
  for (const auto& argument : arguments) {
    each_tensor(argument, [&](const at::Tensor& tensor) {
      if (overruns_its_storage(tensor)) found.push_back(tensor);
    });
  }
  return found;
}

void replace_tensors(Stack& stack, size_t count, const Tensors& former, const Tensors& fresh) {
  const auto replace = [&](const at::Tensor& tensor) {
    for (size_t at = 0; at < former.size(); ++at) {
      if (tensor.is_same(former[at])) return fresh.at(at);
    }
    return tensor;
  };
  for (auto value = stack.end() - count; value != stack.end(); ++value) {
    if (!value->isDevice()) *value = converted(*value, replace);
  }
}

}  // namespace npu
