// The kernel that runs by shapes. It computes an op only if all that the op touches is small.
#include "shapes.h"

#include <c10/util/ScopeExit.h>

#include "repeats.h"

namespace npu {
namespace {

using Compute = c10::function_ref<void(Stack&)>;

// A kernel of torch's that reads less than this is about as quick as finding its earlier results.
constexpr size_t kLeastBytesToRemember = 32 << 10;

std::mutex facts_mutex;
const bool facts_fork_safe = guard_against_fork<facts_mutex>();
auto& known_facts = *new std::unordered_map<const c10::FunctionSchema*, OpFacts>;

OpFacts facts_of(const c10::FunctionSchema& schema) {
  {
    std::lock_guard lock(facts_mutex);
    if (const auto found = known_facts.find(&schema); found != known_facts.end()) {
      return found->second;
    }
  }
  const OpFacts facts = shape_hooks.facts_of(schema.name(), schema.overload_name());
  std::lock_guard lock(facts_mutex);
  return known_facts[&schema] = facts;
}

bool is_integral(const at::Tensor& tensor) {
  return c10::isIntegralType(tensor.scalar_type(), /*includeBool=*/true);
}

// Returns whether it has real integers, which an op may read to find its results or its errors.
bool holds_integers(const at::Tensor& tensor) {
  return c10::isIntegralType(tensor.scalar_type(), /*includeBool=*/false) && !is_absent(tensor);
}

bool any_tensor(Arguments values, c10::function_ref<bool(const at::Tensor&)> holds) {
  bool is_found = false;
  for (const auto& value : values) {
    each_tensor(value, [&](const at::Tensor& tensor) { is_found = is_found || holds(tensor); });
  }
  return is_found;
}

// One call, with what is known of the tensors that it reads and writes.
class ShapesCall {
 public:
  ShapesCall(const c10::OperatorHandle& op, Stack arguments, Compute compute)
      : op_(op), facts_(facts_of(op.schema())), arguments_(std::move(arguments)), compute_(compute) {
    survey();
  }

  Stack run() {
    if (facts_.runs_its_steps) return run_steps();
    if (facts_.works_by_list && (has_absent_ || has_large_)) return run_in_two_parts();
    return run_whole();
  }
  // Returns whether the results of `run` rest on any value that is unknown.
  bool has_used_unknowns() const { return is_predicted_ || reads_stand_ins_; }

 private:
  void survey() {
    bool reads_integers = false, reads_floats = false;
    for (size_t position = 0; position < arguments_.size(); ++position) {
      const c10::Argument& formal = op_.schema().arguments()[position];
      const bool is_read = !is_written(formal) || !(formal.is_out() || facts_.overwrites);
      each_tensor(arguments_[position], [&](const at::Tensor& tensor) {
        const StorageState state = state_of(tensor);
        if (is_written(formal)) written_.push_back(tensor);
        if (state.values == Values::kAbsent && (is_read || !covers_its_storage(tensor))) {
          has_absent_ = true;
        }
        if (!is_read) return;
        reads_stand_ins_ |= state.values == Values::kStandIn;
        if (tensor.dim() == 0) return;
        const bool is_of_integers = is_integral(tensor) || state.is_from_integers;
        reads_integers |= is_of_integers;
        reads_floats |= !is_of_integers;
      });
    }
    reads_only_integers_ = reads_integers && !reads_floats;
    has_large_ = any_tensor(arguments_, [&](const at::Tensor& tensor) {
      return is_large(tensor, reads_only_integers_);
    });
  }

  Stack run_whole() {
    const bool would_mislead = facts_.needs_true_values && reads_stand_ins_ && !reads_only_integers_;
    const bool has_values = !has_absent_ && !would_mislead;
    if (has_values && !has_large_) {
      if (auto results = try_to_compute()) return std::move(*results);
    }
    auto prediction = remembered_prediction(op_, arguments_);
    if (!prediction) {
      check_arguments();
      prediction = new_prediction(op_, arguments_);
    }
    const bool may_compute = has_values && !has_failed_on_stand_ins_ &&
                             (!has_large_ || facts_.gathers);
    if (may_compute && !gives_large(*prediction)) return compute();
    is_predicted_ = true;
    if (prediction->must_run) return run_on_stand_ins();
    if (facts_.checks_indices) check_indices();
    return results_from(*prediction, op_, arguments_, facts_);
  }

  // Computes the small items of an op's lists, which one large item would else leave unchanged.
  Stack run_in_two_parts() {
    std::vector<bool> lacks_values;
    for (const auto& argument : arguments_) {
      if (!argument.isTensorList()) continue;
      const auto items = argument.toListRef();
      lacks_values.resize(std::max(lacks_values.size(), items.size()));
      for (size_t at = 0; at < items.size(); ++at) {
        const at::Tensor& tensor = items[at].toTensor();
        if (is_absent(tensor) || is_large(tensor)) lacks_values[at] = true;
      }
    }
    for (const bool is_large_part : {false, true}) {
      if (std::count(lacks_values.begin(), lacks_values.end(), is_large_part) == 0) continue;
      Stack part = arguments_;
      for (auto& argument : part) {
        if (!argument.isTensorList()) continue;
        const auto items = argument.toListRef();
        c10::List<at::Tensor> chosen;
        for (size_t at = 0; at < items.size(); ++at) {
          if (lacks_values[at] == is_large_part) chosen.push_back(items[at].toTensor());
        }
        argument = std::move(chosen);
      }
      ShapesCall(op_, std::move(part), compute_).run_whole();
    }
    return {};
  }

  // Returns nothing if the kernel asks for much memory, so that a small op needs no prediction.
  std::optional<Stack> try_to_compute() {
    const auto& formals = op_.schema().arguments();
    const bool is_in_place = !formals.empty() && is_written(formals[0]);
    c10::SmallVector<at::Tensor, 2> former_shapes;
    for (const auto& tensor : written_) {
      if (!is_in_place) former_shapes.push_back(over(tensor.storage(), tensor));
    }
    const size_t least_large = reads_only_integers_ ? size_limits.integers : size_limits.floats;
    const AllocationLimit limit(is_in_place ? SIZE_MAX : least_large);
    try {
      return compute();
    } catch (const std::exception& error) {
      if (!limit.was_met() && !may_be_due_to_stand_ins(error)) throw;
    }
    // An `out=` argument takes its new shape before it gets the memory for that.
    for (size_t at = 0; at < former_shapes.size(); ++at) {
      const at::Tensor& former = former_shapes[at];
      written_[at].unsafeGetTensorImpl()->set_sizes_and_strides(former.sizes(), former.strides());
    }
    has_failed_on_stand_ins_ = !limit.was_met();
    return std::nullopt;
  }

  // Raises what the CPU's kernel does before it allocates, since a meta kernel checks less.
  void check_arguments() const {
    const auto& schema = op_.schema();
    const bool makes_a_tensor = !schema.is_mutable() && !schema.returns().empty() &&
                                schema.returns()[0].type()->kind() == c10::TypeKind::TensorType;
    if (!makes_a_tensor) return;
    const Computing computing;
    const AllocationLimit limit(1);
    Stack stack = arguments_;
    try {
      compute_(stack);
    } catch (const std::exception& error) {
      if (!limit.was_met() && !may_be_due_to_stand_ins(error)) throw;
    }
  }

  // Returns whether a kernel may have objected to values that were made up, and not to the call.
  bool may_be_due_to_stand_ins(const std::exception& error) const {
    const bool is_of_a_matrix = dynamic_cast<const c10::LinAlgError*>(&error);
    return has_unknown_integers() || (is_of_a_matrix && (reads_stand_ins_ || has_absent_));
  }

  bool has_unknown_integers() const {
    return any_tensor(arguments_, [](const at::Tensor& tensor) {
      return c10::isIntegralType(tensor.scalar_type(), /*includeBool=*/false) &&
             state_of(tensor).values != Values::kKnown;
    });
  }

  bool gives_large(const Prediction& prediction) const {
    const auto is_too_large = [&](const PredictedTensor& tensor) {
      if (!tensor.dtype) return false;
      const int64_t nbytes = c10::multiply_integers(tensor.sizes) * c10::elementSize(*tensor.dtype);
      return is_large(nbytes, *tensor.dtype, tensor.sizes.size(), reads_only_integers_);
    };
    return std::ranges::any_of(prediction.results, is_too_large) ||
           std::ranges::any_of(prediction.written, is_too_large);
  }

  Stack compute() {
    const Computing computing;
    // An absent tensor that is about to be overwritten needs its pages back first.
    for (const auto& tensor : written_) {
      if (is_absent(tensor) && !has_absent_) note_written(tensor, {});
    }
    Stack results = compute_or_repeat();
    each_output(results, [&](const at::Tensor& tensor) {
      if (reads_stand_ins_) make_finite(tensor);
      note_written(tensor, {.values = reads_stand_ins_ ? Values::kStandIn : Values::kKnown,
                            .is_from_integers = reads_only_integers_ && !is_integral(tensor)});
    });
    return results;
  }

  // Runs the kernel, unless it works on many integers and has had the same ones before.
  Stack compute_or_repeat() const {
    std::optional<RepeatableCall> call;
    if (facts_.is_worth_repeating && reads_only_integers_ && !has_absent_) {
      call = RepeatableCall::of(op_, arguments_);
    }
    if (call && call->bytes_read() < kLeastBytesToRemember) call.reset();
    if (auto results = call ? call->repeat() : std::nullopt) return std::move(*results);
    Stack results = arguments_;
    compute_(results);
    if (call) call->remember(results);
    return results;
  }

  // Computes an op whose results cannot be had from shapes. Absent floats read as zeros.
  Stack run_on_stand_ins() {
    for (const auto& argument : arguments_) {
      each_tensor(argument, [](const at::Tensor& tensor) {
        if (is_integral(tensor) && !is_large(tensor.storage().nbytes(), c10::kLong)) {
          fill_with_stand_ins(tensor);
        }
      });
    }
    reads_stand_ins_ = true;
    Stack results = compute();
    drop_large_outputs(results);
    return results;
  }

  // Runs a kernel that is made of other ops, each of which comes here in turn. A call in which
  // no integers matter is remembered by its shapes, and another by its values too.
  Stack run_steps() {
    if (has_absent_) {
      if (const auto prediction = remembered_prediction(op_, arguments_)) {
        is_predicted_ = true;
        return results_from(*prediction, op_, arguments_, facts_);
      }
    }
    std::optional<RepeatableCall> call;
    if (has_absent_ && facts_.is_worth_repeating) call = RepeatableCall::of(op_, arguments_);
    if (auto results = call ? call->repeat() : std::nullopt) {
      is_predicted_ = true;
      return std::move(*results);
    }
    Stack results = arguments_;
    compute_(results);
    if (!has_absent_) return results;
    is_predicted_ = true;
    const bool has_numbers = std::ranges::any_of(results, &c10::IValue::isScalar);
    if (!has_numbers && !any_tensor(arguments_, holds_integers) &&
        !any_tensor(results, holds_integers)) {
      remember_results(op_, arguments_, results);
      call.reset();
    }
    drop_large_outputs(results);
    if (call) call->remember(results);
    return results;
  }

  void drop_large_outputs(const Stack& results) const {
    each_output(results, [](const at::Tensor& tensor) {
      if (!is_absent(tensor) && is_large(tensor)) {
        note_written(tensor, {Values::kAbsent});
      }
    });
  }

  void check_indices() const {
    if (has_unknown_integers()) return;
    c10::impl::ExcludeDispatchKeyGuard below(above_the_kernel());
    const auto& schema = op_.schema();
    TORCH_CHECK_INDEX(!early.has_bad_index(schema.name(), schema.overload_name(), {arguments_}),
                      "index out of range in ", schema.name());
  }

  // Visits each tensor that the op has written or made.
  void each_output(const Stack& results, c10::function_ref<void(const at::Tensor&)> visit) const {
    for (const auto& tensor : written_) visit(tensor);
    for (size_t position = 0; position < results.size(); ++position) {
      if (!op_.schema().returns()[position].alias_info()) each_tensor(results[position], visit);
    }
  }

  // Arithmetic on stand-ins may divide by zero, and the program would take that for an overflow.
  static void make_finite(at::Tensor tensor) {
    if (!tensor.is_floating_point() || tensor.itemsize() < 2) return;
    if (tensor.layout() != c10::kStrided || is_large(tensor)) return;
    c10::impl::ExcludeDispatchKeyGuard below(above_the_kernel());
    tensor.nan_to_num_(1, 1, 1);
  }

  const c10::OperatorHandle& op_;
  const OpFacts facts_;
  const Stack arguments_;
  const Compute compute_;
  c10::SmallVector<at::Tensor, 2> written_;
  bool has_absent_ = false, has_large_ = false;
  bool reads_stand_ins_ = false, reads_only_integers_ = false;
  bool has_failed_on_stand_ins_ = false, is_predicted_ = false;
};

void run_with(const c10::OperatorHandle& op, Stack& stack, Compute compute) {
  const size_t count = op.schema().arguments().size();
  const bool was_within = std::exchange(is_within_an_op, true);
  const auto restore = c10::make_scope_exit([=] { is_within_an_op = was_within; });
  ShapesCall call(op, torch::jit::pop(stack, count), compute);
  for (auto& result : call.run()) {
    if (result.isScalar() && !was_within && call.has_used_unknowns()) {
      shape_hooks.note_stand_in_read();
    }
    stack.push_back(std::move(result));
  }
}

// Is the kernel for the last dispatch key before the backend's, which every thread has on.
void select_backend(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const auto below = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER,
                                                c10::DispatchKey::BackendSelect);
  const auto pass_on = [&](Stack& values) { op.redispatchBoxed(below, &values); };
  if (computing_depth || below.highestPriorityTypeId() != c10::DispatchKey::CPU) {
    return pass_on(*stack);
  }
  run_with(op, *stack, pass_on);
}

}  // namespace

void run_by_shapes(const c10::OperatorHandle& op, Stack& stack) {
  run_with(op, stack, [&](Stack& values) { run_cpu_kernel(op, values); });
}

void register_on_host(const std::string& name) {
  static auto& library = library_for(c10::DispatchKey::BackendSelect);
  library.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<select_backend>());
}

}  // namespace npu
