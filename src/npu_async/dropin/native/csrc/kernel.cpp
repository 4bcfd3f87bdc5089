// Launches an op: has the executor run it now if its stream is free, and else queues it.
#include <torch/library.h>

#include "graphs.h"
#include "op_times.h"
#include "shapes.h"

namespace npu {
namespace {

const Executor* executor = &executor_over(run_cpu_kernel);

// The workspace comes after the results. An op that changes its arguments has no new results, and
// must not run if there is no room.
Stack with_workspace(const Call& call, c10::function_ref<Stack()> make_results) {
  const bool needs_one = call.options.may_need_workspace;
  const bool takes_it_first = needs_one && call.op.schema().is_mutable();
  if (takes_it_first) take_workspace(call);
  Stack results = make_results();
  if (needs_one && !takes_it_first) take_workspace(call);
  return results;
}

// Queues the op, and returns its results before they have values. It returns nothing, and queues
// nothing, if their shapes cannot be known yet.
std::optional<Stack> try_to_queue(Call& call, Moment issued) {
  auto promise = executor->promise(call);
  if (!promise) return std::nullopt;
  const Run run{call.seed() ? call.seed()() : 0, call.is_undefined};
  auto body = [fulfil = std::move(promise->fulfil), run, options = call.options,
               staged = staged_by(call), issued] {
    fulfil(run);
    hold_download(options, staged, issued);
  };
  queue_on_stream(call.as_issued_op(), std::move(body), promise->new_bytes);
  return std::move(promise->results);
}

Stack run_or_queue(Call& call, Moment moment) {
  const Lane lane = moment.lane;
  if (!pass_gate(lane.first, lane.second)) {
    const IssuedOp issued = call.as_issued_op();
    if (!core().admit(issued, call.options.blocking)) {
      if (auto results = try_to_queue(call, moment)) return std::move(*results);
      core().admit(issued, /*blocking=*/true);
    }
  }
  if (call.options.blocking) note_host_waited(lane);
  try {
    Stack results = executor->run(call);
    hold_download(call.options, staged_by(call), moment);
    return results;
  } catch (const BadIndex& error) {
    // Once queued, it meets the bad index again, and then that is an error of the device.
    auto results = try_to_queue(call, moment);
    TORCH_CHECK_INDEX(results, error.what());
    return std::move(*results);
  }
}

// Runs or queues the op, and checks it for races.
Stack issue(Call& call, Lane lane) {
  const auto& options = call.options;
  Accesses accesses(call.op.operator_name().name, lane, options.blocking,
                    options.reads_pinned_late);
  call.is_undefined = accesses.add_arguments(call.op.schema(), call.arguments);
  Stack results = with_workspace(call, [&] { return run_or_queue(call, accesses.moment()); });
  accesses.add_results(results);
  accesses.add(options.download, /*writes=*/true);
  accesses.finish();
  return results;
}

// Launches an op whose tensors all lie within their storages.
void launch_in_bounds(const c10::OperatorHandle& op, Stack* stack, const LaunchOptions& options) {
  const size_t count = op.schema().arguments().size();
  Call call(op, torch::jit::last(*stack, count), options);
  if (options.blocking && reports_syncs) early.report_sync();
  const Lane lane{call.device, current_stream(call.device)};
  Stack results = records_tasks && is_taken_as_a_task(call)
                      ? with_workspace(call, [&] { return record_task(call, *executor); })
                      : issue(call, lane);
  if (runs_by_shapes) add_op_time(op, call.arguments, results, lane, options);
  torch::jit::drop(*stack, count);
  for (auto& result : results) stack->push_back(std::move(result));
}

void launch_as_ruled(const c10::OperatorHandle& op, Stack* stack, const Ruling& ruling) {
  launch(op, stack, options_of(ruling));
}

// Serves an op that has no kernel of the device, such as an extension's for the CPU.
void fall_back(const c10::OperatorHandle& op, Stack* stack) {
  early.fall_back(toString(op.operator_name()), op.hasKernelForDispatchKey(c10::DispatchKey::CPU));
  LaunchOptions options = options_of(apply_rules(op, *stack));
  options.blocking = true;
  launch(op, stack, options);
}

}  // namespace

void use_executor(const Executor& chosen) { executor = &chosen; }

void queue_on_stream(const IssuedOp& op, std::function<void()> body, int64_t new_bytes) {
  auto run = [body = std::move(body)]() -> std::optional<std::string> {
    try {
      body();
    } catch (const BadIndex& error) {
      return error.what();
    }
    return std::nullopt;
  };
  core().queue(op, {std::move(run)}, new_bytes);
}

void hold_download(const LaunchOptions& options, const at::Tensor& staged, Moment issued) {
  if (!options.download.defined()) return;
  core().hold(std::make_shared<Download>(options.download, staged, issued));
}

void launch(const c10::OperatorHandle& op, Stack* stack, const LaunchOptions& options) {
  const auto& schema = op.schema();
  const size_t count = schema.arguments().size();
  const Tensors overrunning = overrunning_among(torch::jit::last(*stack, count));
  if (overrunning.empty()) return launch_in_bounds(op, stack, options);
  // The call may have to return before the device fails, and so needs results with their shapes.
  const Tensors stand_ins = core().stand_ins_for(schema.name(), schema.overload_name(), overrunning);
  replace_tensors(*stack, count, overrunning, stand_ins);
  launch_in_bounds(op, stack, options);
  replace_tensors(*stack, schema.returns().size(), stand_ins, overrunning);
}

void register_launch(const std::string& name) {
  static auto& libraries = *new std::map<std::string, torch::Library>;
  const auto space = name.substr(0, name.find(':'));
  auto& library = libraries.try_emplace(space, torch::Library::IMPL, space,
                                        c10::DispatchKey::PrivateUse1, __FILE__, __LINE__)
                      .first->second;
  library.impl(name.c_str(), ruled(launch_as_ruled));
}

void register_fallback() {
  static auto& library = *new torch::Library(torch::Library::IMPL, "_",
                                             c10::DispatchKey::PrivateUse1, __FILE__, __LINE__);
  library.fallback(torch::CppFunction::makeFromBoxedFunction<fall_back>());
}

}  // namespace npu
