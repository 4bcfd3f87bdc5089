// Remembers what each call gives by shapes, and makes results from that.
#include <ATen/EmptyTensor.h>
#include <ATen/ThreadLocalState.h>

#include <thread>

#include "shape_key.h"
#include "shapes.h"

namespace npu {
namespace {

constexpr size_t kMostPredictions = 50'000;

std::mutex predictions_mutex;
const bool predictions_fork_safe = guard_against_fork<predictions_mutex>();
using Predictions = AnswersByShapes<std::shared_ptr<const Prediction>>;
auto& predictions = *new Predictions;  // never destroyed: ops run during exit too

ShapeKey key_for(const c10::OperatorHandle& op, Arguments arguments) {
  ShapeKey key = shape_key(op, arguments);
  for (const auto& argument : arguments) {
    each_tensor(argument, [&](const at::Tensor& tensor) {
      const StorageState state = state_of(tensor);
      key.push_back(state.values == Values::kAbsent ? 1 + int(state.is_zero) : 0);
    });
  }
  return key;
}

void remember(ShapeKey key, std::shared_ptr<const Prediction> prediction) {
  Predictions forgotten;  // freed after the lock, since a tensor in one may need the GIL
  std::lock_guard lock(predictions_mutex);
  if (predictions.size() >= kMostPredictions) forgotten.swap(predictions);
  predictions.try_emplace(std::move(key), std::move(prediction));
}

// Returns torch's state for a thread that has no modes, hooks or transforms of the program's.
const at::ThreadLocalState& state_of_a_new_thread() {
  static const at::ThreadLocalState* const state = [] {
    at::ThreadLocalState* made = nullptr;
    std::thread([&] { made = new at::ThreadLocalState; }).join();
    return made;
  }();
  return *state;
}

Prediction ask_python(const c10::OperatorHandle& op, Arguments arguments) {
  // Python gets plain tensors, which belong to no subclass and to no graph of autograd.
  Stack plain;
  for (const auto& argument : arguments) {
    plain.push_back(converted(argument, [](const at::Tensor& tensor) {
      const bool is_a_number = tensor.unsafeGetTensorImpl()->is_wrapped_number();
      return is_a_number ? tensor : over(tensor.storage(), tensor);
    }));
  }
  const Computing computing;
  const at::ThreadLocalStateGuard undisturbed(state_of_a_new_thread());
  return shape_hooks.predict(op.schema().name(), op.schema().overload_name(), {plain});
}

PredictedTensor predicted_like(int64_t position, const c10::IValue& value) {
  if (!value.isTensor() || !value.toTensor().defined()) return {position};
  const at::Tensor& tensor = value.toTensor();
  const bool is_zero = is_absent(tensor) && state_of(tensor).is_zero;
  return {position, tensor.scalar_type(), tensor.sizes().vec(), tensor.strides().vec(), is_zero};
}

void overwrite(const at::Tensor& tensor, const PredictedTensor& predicted) {
  if (!predicted.stand_ins) return make_unknown(tensor, predicted.is_zero);
  const Computing computing;
  c10::impl::ExcludeDispatchKeyGuard below(above_the_kernel());
  note_written(tensor, {Values::kStandIn});
  tensor.copy_(*predicted.stand_ins);
}

// A small tensor keeps its values, so that a flag or a counter that the op adds to stays harmless.
void update(const at::Tensor& tensor, const PredictedTensor& predicted) {
  const bool has_no_values = is_absent(tensor) || is_large(tensor);
  note_written(tensor, {has_no_values ? Values::kAbsent : Values::kStandIn, predicted.is_zero});
}

at::Tensor new_tensor(const PredictedTensor& predicted) {
  if (!predicted.dtype) return {};
  const at::Tensor tensor =
      at::detail::empty_strided_cpu(predicted.sizes, predicted.strides, *predicted.dtype);
  overwrite(tensor, predicted);
  return tensor;
}

c10::IValue number_of_type(double number, const c10::Type& type, Arguments arguments) {
  if (type.kind() == c10::TypeKind::BoolType) return number != 0;
  const c10::ScalarType dtype = arguments[0].toTensor().scalar_type();
  if (dtype == c10::kBool) return number != 0;
  if (c10::isComplexType(dtype)) return c10::complex<double>(number);
  return c10::isFloatingType(dtype) ? c10::IValue(number) : c10::IValue(int64_t(number));
}

c10::IValue result_at(size_t position, const Prediction& prediction,
                      const c10::FunctionSchema& schema, Arguments arguments) {
  const c10::Argument& formal = schema.returns()[position];
  for (size_t at = 0; is_written(formal) && at < arguments.size(); ++at) {
    const auto* alias = schema.arguments()[at].alias_info();
    if (alias && alias->beforeSets() == formal.alias_info()->beforeSets()) return arguments[at];
  }
  if (prediction.number) return number_of_type(*prediction.number, *formal.type(), arguments);
  const auto list_type = formal.type()->cast<c10::ListType>();
  c10::impl::GenericList list(list_type ? list_type->getElementType() : formal.type());
  for (const auto& predicted : prediction.results) {
    if (predicted.position != int64_t(position)) continue;
    if (!list_type) return new_tensor(predicted);
    list.push_back(predicted.dtype ? c10::IValue(new_tensor(predicted)) : c10::IValue());
  }
  return list;
}

}  // namespace

std::shared_ptr<const Prediction> remembered_prediction(const c10::OperatorHandle& op,
                                                        Arguments arguments) {
  const ShapeKey key = key_for(op, arguments);
  std::lock_guard lock(predictions_mutex);
  const auto found = predictions.find(key);
  return found == predictions.end() ? nullptr : found->second;
}

std::shared_ptr<const Prediction> new_prediction(const c10::OperatorHandle& op,
                                                 Arguments arguments) {
  auto prediction = std::make_shared<const Prediction>(ask_python(op, arguments));
  if (prediction->is_lasting) remember(key_for(op, arguments), prediction);
  return prediction;
}

void remember_results(const c10::OperatorHandle& op, Arguments arguments, Arguments results) {
  Prediction prediction;
  for (size_t position = 0; position < arguments.size(); ++position) {
    if (!is_written(op.schema().arguments()[position])) continue;
    each_tensor(arguments[position], [&](const at::Tensor& tensor) {
      prediction.written.push_back(predicted_like(position, tensor));
    });
  }
  for (size_t position = 0; position < results.size(); ++position) {
    const c10::IValue& result = results[position];
    for (const auto& item : result.isList() ? result.toListRef() : Arguments(result)) {
      prediction.results.push_back(predicted_like(position, item));
    }
  }
  remember(key_for(op, arguments), std::make_shared<const Prediction>(std::move(prediction)));
}

void resize_as_predicted(const at::Tensor& tensor, const Ints& sizes, const Ints& strides) {
  if (tensor.sizes() == c10::IntArrayRef(sizes)) return;
  const size_t needed =
      at::detail::computeStorageNbytes(sizes, strides, tensor.itemsize(), tensor.storage_offset());
  const c10::Storage& bytes = tensor.storage();
  if (needed > bytes.nbytes()) {
    TORCH_CHECK(bytes.resizable(), "Trying to resize storage that is not resizable");
    set_state(bytes, {});
    bytes.set_data_ptr_noswap(bytes.allocator()->allocate(needed));
    bytes.set_nbytes(needed);
  }
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
}

Stack results_from(const Prediction& prediction, const c10::OperatorHandle& op, Arguments arguments,
                   const OpFacts& facts) {
  const auto& schema = op.schema();
  size_t next = 0;
  for (size_t position = 0; position < arguments.size(); ++position) {
    const c10::Argument& formal = schema.arguments()[position];
    if (!is_written(formal)) continue;
    each_tensor(arguments[position], [&](const at::Tensor& tensor) {
      const PredictedTensor& predicted = prediction.written.at(next++);
      resize_as_predicted(tensor, predicted.sizes, predicted.strides);
      if (formal.is_out() || facts.overwrites) {
        overwrite(tensor, predicted);
      } else {
        update(tensor, predicted);
      }
    });
  }
  Stack results;
  for (size_t position = 0; position < schema.returns().size(); ++position) {
    results.push_back(result_at(position, prediction, schema, arguments));
  }
  return results;
}

}  // namespace npu
