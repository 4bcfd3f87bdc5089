// Adds up the times of ops. Python gives an op's time once for each set of shapes.
#include "op_times.h"

#include <c10/util/ScopeExit.h>

#include "graphs.h"
#include "shape_key.h"

namespace npu {
namespace {

std::mutex times_mutex;
const bool times_fork_safe = guard_against_fork<times_mutex>();
auto& known_times = *new AnswersByShapes<OpTime>;
auto& untold_times = *new std::vector<StreamTimes>;
// While an op that counts as one kernel runs its steps, this says whether one of them has blocked.
thread_local bool* has_a_step_blocked = nullptr;

// Returns a key that also tells where the tensors are, and how large the results have turned out.
ShapeKey time_key(const c10::OperatorHandle& op, Arguments arguments, Arguments results,
                  const LaunchOptions& options) {
  ShapeKey key = shape_key(op, arguments);
  key.append({options.blocking, options.reads_pinned_late});
  for (const auto& argument : arguments) {
    each_tensor(argument, [&](const at::Tensor& tensor) { key.push_back(is_on_npu(tensor)); });
  }
  for (const auto& result : results) {
    each_tensor(result, [&](const at::Tensor& tensor) { key.push_back(tensor.numel()); });
  }
  return key;
}

OpTime time_of(const c10::OperatorHandle& op, Arguments arguments, Arguments results,
               const LaunchOptions& options) {
  const auto ask_for_time = [&] {
    const Stack described_arguments = without_values(arguments);
    const Stack described_results = without_values(results);
    c10::impl::ExcludeDispatchKeyGuard below(above_the_kernel());
    const auto& schema = op.schema();
    return core().time_of(schema.name(), schema.overload_name(), {described_arguments},
                          {described_results}, options.blocking, options.reads_pinned_late);
  };
  return remembered_answer(known_times, times_mutex, time_key(op, arguments, results, options),
                           ask_for_time);
}

// Is the kernel for the last dispatch key before the backend's, which every thread has on.
void run_as_one_kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const auto below = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER,
                                                c10::DispatchKey::BackendSelect);
  if (has_a_step_blocked || below.highestPriorityTypeId() != c10::DispatchKey::PrivateUse1) {
    return op.redispatchBoxed(below, stack);
  }
  const Stack arguments = torch::jit::last(*stack, op.schema().arguments().size()).vec();
  LaunchOptions options;
  {
    has_a_step_blocked = &options.blocking;
    const auto restore = c10::make_scope_exit([] { has_a_step_blocked = nullptr; });
    op.redispatchBoxed(below, stack);
  }
  const auto device = checked_index(device_of_call(arguments, /*takes_the_last=*/false));
  const auto results = torch::jit::last(*stack, op.schema().returns().size());
  add_op_time(op, arguments, results, {device, current_stream(device)}, options);
}

void add_time(Lane lane, const OpTime& time) {
  thread_local const std::optional<std::string> thread = core().name_of_thread();
  std::lock_guard lock(times_mutex);
  const bool continues = !untold_times.empty() && !untold_times.back().waits &&
                         untold_times.back().thread == thread &&
                         Lane(untold_times.back().device, untold_times.back().stream) == lane;
  if (!continues) untold_times.push_back({lane.first, lane.second});
  StreamTimes& times = untold_times.back();
  if (!continues) times.thread = thread;
  ++times.count;
  times.host_ns += time.host_ns;
  times.device_ns += time.device_ns;
  // The op starts once it has been issued and the one before it has ended.
  times.span_ns = std::max(times.span_ns, times.host_ns) + time.device_ns;
  times.waits = time.waits;
}

}  // namespace

void add_op_time(const c10::OperatorHandle& op, Arguments arguments, Arguments results, Lane lane,
                 const LaunchOptions& options) {
  if (has_a_step_blocked) {
    *has_a_step_blocked |= options.blocking;
    return;
  }
  const OpTime time = time_of(op, arguments, results, options);
  const auto capture = current_capture(lane.first);
  if (!capture) return add_time(lane, time);
  if (const auto task = capture->last_task.lock()) task->device_ns += time.device_ns;
}

void add_replayed_time(Lane lane, int64_t device_ns) { add_time(lane, {0, device_ns, false}); }

std::vector<StreamTimes> take_op_times() {
  std::lock_guard lock(times_mutex);
  return std::exchange(untold_times, {});
}

void time_as_one_kernel(const std::string& name) {
  static auto& library = library_for(c10::DispatchKey::BackendSelect);
  library.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<run_as_one_kernel>());
}

}  // namespace npu
