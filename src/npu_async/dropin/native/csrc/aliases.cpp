// Makes tensors over the same bytes, on the device or the host, and copies and resizes storages.
#include <c10/core/DeviceGuard.h>

#include "runtime.h"

namespace npu {

at::Tensor tensor_on(c10::Storage storage, caffe2::TypeMeta dtype) {
  const bool on_npu = storage.device_type() == kNpu;
  const c10::DispatchKeySet keys(on_npu ? c10::DispatchKey::PrivateUse1 : c10::DispatchKey::CPU);
  return at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, dtype);
}

at::Tensor leading_bytes(c10::Storage storage, size_t count) {
  auto tensor = tensor_on(std::move(storage), caffe2::TypeMeta::Make<uint8_t>());
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous({static_cast<int64_t>(count)});
  return tensor;
}

at::Tensor over(c10::Storage storage, const at::Tensor& like) {
  auto tensor = tensor_on(std::move(storage), like.dtype());
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  if (like.is_conj()) impl->_set_conj(true);
  if (like.is_neg()) impl->_set_neg(true);
  return tensor;
}

// Returns a new storage of that size with the leading bytes of this one. They move by a launch,
// since the stream may not have written them yet.
c10::Storage copy_of(const c10::Storage& storage, size_t nbytes) {
  c10::DeviceGuard guard(storage.device());
  c10::Storage fresh(c10::Storage::use_byte_size_t(), nbytes, device_allocator(), true);
  if (const size_t kept = std::min(nbytes, storage.nbytes())) {
    static const auto copy = c10::Dispatcher::singleton().findSchemaOrThrow("aten::copy_", "");
    torch::jit::Stack stack{leading_bytes(fresh, kept), leading_bytes(storage, kept), false};
    launch(copy, &stack, {.copies = true});
  }
  return fresh;
}

void resize_storage(const c10::Storage& storage, size_t nbytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  const c10::Storage fresh = copy_of(storage, nbytes);
  storage.set_data_ptr_noswap(fresh.set_data_ptr({nullptr, storage.device()}));
  storage.set_nbytes(nbytes);
}

}  // namespace npu
