// Finds the calls that a rule may refuse, without a call into Python for the others.
#include "boxed.h"

namespace npu {
namespace {

void launch_in_float32(const c10::OperatorHandle& op, torch::jit::Stack* stack,
                       const Traits& traits, c10::ScalarType result) {
  const size_t count = op.schema().arguments().size();
  for (size_t at = stack->size() - count; at < stack->size(); ++at) {
    if ((*stack)[at].isTensor()) (*stack)[at] = (*stack)[at].toTensor().to(c10::kFloat);
  }
  launch(op, stack, traits);
  stack->back() = stack->back().toTensor().to(result);
}

void widen_indices(const c10::FunctionSchema& schema, torch::jit::Stack* stack) {
  const auto& formal = schema.arguments();
  for (size_t at = 0; at < formal.size(); ++at) {
    auto& argument = torch::jit::peek(*stack, at, formal.size());
    if (!argument.isTensor() || (formal[at].name() != "target" && formal[at].name() != "index")) {
      continue;
    }
    const auto& indices = argument.toTensor();
    if (indices.defined() && indices.scalar_type() == c10::kInt) argument = indices.to(c10::kLong);
  }
}

}  // namespace

void check_and_launch(const c10::OperatorHandle& op, torch::jit::Stack* stack,
                      const Traits& traits) {
  const auto& schema = op.schema();
  if (traits.falls_back) early.fall_back(toString(op.operator_name()), true);
  if (traits.takes_int32_indices) widen_indices(schema, stack);
  if (!traits.refused_dtypes && !traits.limits_dimensions) return launch(op, stack, traits);
  auto first = c10::ScalarType::Undefined;
  bool has_other_float = false;
  for (const auto& argument : torch::jit::last(*stack, schema.arguments().size())) {
    each_tensor(argument, [&](const at::Tensor& tensor) {
      if (!tensor.is_privateuseone() || !tensor.numel()) return;
      const auto dtype = tensor.scalar_type();
      const bool is_first = first == c10::ScalarType::Undefined;
      if (is_first) first = dtype;
      if ((is_first || traits.multiplies) && traits.refused_dtypes >> int(dtype) & 1) {
        early.check_dtype(schema.name(), dtype);
      }
      if (traits.limits_dimensions && tensor.dim() > kMaxDimensions) {
        early.check_dimensions(schema.name(), tensor.dim());
      }
      has_other_float |= dtype != first && c10::isFloatingType(dtype) && c10::isFloatingType(first);
    });
  }
  if (!traits.multiplies || schema.is_mutable()) return launch(op, stack, traits);
  if (internal_formats_allowed) {
    const auto& second = torch::jit::peek(*stack, *schema.argumentIndexWithName("mat2"),
                                          schema.arguments().size()).toTensor();
    if (const Block* block = block_of(second.storage()); block && block->descriptor.is_internal) {
      early.check_second_factor(schema.name(), block->descriptor.format, second.sizes().vec());
    }
  }
  has_other_float ? launch_in_float32(op, stack, traits, first) : launch(op, stack, traits);
}

}  // namespace npu
