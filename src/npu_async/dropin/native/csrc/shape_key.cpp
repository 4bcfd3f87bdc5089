// Makes the key of a call's shapes.
#include "shape_key.h"

#include <bit>

namespace npu {
namespace {

// Returns which of a few ranges a number is in. A learning rate changes with every step, and would
// otherwise make every call a new one.
int64_t range_of(double number) {
  if (std::isnan(number)) return 0;
  int64_t range = 1;
  for (const double edge : {-HUGE_VAL, 0.0, 1.0, HUGE_VAL}) {
    range += int(number >= edge) + int(number > edge);
  }
  return range;
}

void add_tensor(ShapeKey& key, const at::Tensor& tensor) {
  if (!tensor.defined()) return key.push_back(-1);
  const bool is_a_number = tensor.unsafeGetTensorImpl()->is_wrapped_number();
  key.append({int64_t(tensor.scalar_type()), int64_t(is_a_number), tensor.dim()});
  if (is_a_number && tensor.scalar_type() == c10::kDouble) {
    key.push_back(range_of(*static_cast<const double*>(tensor.const_data_ptr())));
  } else if (is_a_number && tensor.scalar_type() == c10::kLong) {
    key.push_back(range_of(*static_cast<const int64_t*>(tensor.const_data_ptr())));
  }
  if (tensor.layout() != c10::kStrided || tensor.is_nested()) return;
  key.append(tensor.sizes().begin(), tensor.sizes().end());
  key.append(tensor.strides().begin(), tensor.strides().end());
}

void add_value(ShapeKey& key, const c10::IValue& value, bool floats_give_sizes) {
  if (value.isTensor()) {
    key.push_back('t');
    add_tensor(key, value.toTensor());
  } else if (value.isInt()) {
    key.append({'i', value.toInt()});
  } else if (value.isBool()) {
    key.append({'b', value.toBool()});
  } else if (value.isDouble()) {
    const double number = value.toDouble();
    key.append({'d', floats_give_sizes ? std::bit_cast<int64_t>(number) : range_of(number)});
  } else if (value.isString()) {
    key.append({'s', int64_t(std::hash<std::string>()(value.toStringRef()))});
  } else if (value.isList()) {
    key.append({'l', int64_t(value.toListRef().size())});
    for (const auto& item : value.toListRef()) add_value(key, item, floats_give_sizes);
  } else {
    key.push_back(value.isNone() ? 'n' : 'o');
  }
}

}  // namespace

ShapeKey shape_key(const c10::OperatorHandle& op, Arguments arguments) {
  const auto& formals = op.schema().arguments();
  const bool is_in_place = !formals.empty() && is_written(formals[0]);
  const bool floats_give_sizes = !is_in_place && !op.hasTag(at::Tag::pointwise);
  ShapeKey key{reinterpret_cast<intptr_t>(&op.schema()),
               int64_t(c10::get_default_dtype_as_scalartype())};
  for (const auto& argument : arguments) add_value(key, argument, floats_give_sizes);
  return key;
}

}  // namespace npu
