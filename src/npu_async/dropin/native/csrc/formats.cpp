// Keeps each block's descriptor, and makes results that take an internal format from an input.
#include <ATen/EmptyTensor.h>

#include "runtime.h"

namespace npu {

void describe(const at::TensorBase& tensor) {
  Block* block = block_of(tensor.storage());
  if (!block) return;
  block->itemsize = tensor.itemsize();
  auto& descriptor = block->descriptor;
  descriptor.sizes.assign(tensor.sizes().begin(), tensor.sizes().end());
  descriptor.strides.assign(tensor.strides().begin(), tensor.strides().end());
  descriptor.dtype = tensor.scalar_type();
}

void claim_padding(const at::Tensor& tensor) {
  Block* block = block_of(tensor.storage());
  if (!block || !block->padding) return;
  const auto reach = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(),
                                                      tensor.itemsize(), tensor.storage_offset());
  if (static_cast<int64_t>(reach) > block->nbytes - block->padding) {
    block->padding = 0;
    block->descriptor = {};
    describe(tensor);
  }
}

const Block* format_to_keep(const at::Tensor& tensor) {
  if (!internal_formats_allowed || !tensor.is_privateuseone()) return nullptr;
  const Block* block = block_of(tensor.storage());
  if (!block || !block->descriptor.is_internal) return nullptr;
  const auto& whole = block->descriptor;
  const bool is_whole = tensor.sizes() == c10::IntArrayRef(whole.sizes) &&
                        tensor.strides() == c10::IntArrayRef(whole.strides) &&
                        tensor.scalar_type() == whole.dtype;
  return is_whole ? block : nullptr;
}

c10::Storage new_storage(c10::DeviceIndex device, const Descriptor& descriptor, int64_t nbytes,
                         int64_t padding) {
  const auto itemsize = static_cast<int64_t>(c10::elementSize(descriptor.dtype));
  c10::Storage storage(c10::Storage::use_byte_size_t(), nbytes,
                       new_block(device, nbytes, itemsize, padding,
                                 [&] { return zeroed_bytes(nbytes); }, /*has_contents=*/false),
                       device_allocator(), true);
  if (Block* block = block_of(storage)) block->descriptor = descriptor;
  return storage;
}

at::Tensor empty_in_format_of(const Block& block) {
  const auto& descriptor = block.descriptor;
  auto tensor = tensor_on(new_storage(block.device, descriptor, block.nbytes, block.padding),
                          c10::scalarTypeToTypeMeta(descriptor.dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(descriptor.sizes, descriptor.strides);
  return tensor;
}

}  // namespace npu
