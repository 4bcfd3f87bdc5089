// Turns an op into a graph's task, and issues that again as a launch.
#include "graphs.h"

#include "op_times.h"
#include "shapes.h"

namespace npu {

WeakTensor::WeakTensor(const at::Tensor& tensor)
    : storage_(tensor.storage().getWeakStorageImpl()),
      block_(place_of(tensor.storage()).block),
      on_host_(is_on_npu(tensor) ? on_host(tensor) : tensor) {
  const Slice* slice = slice_of(on_host_.storage());
  if (slice && slice->is_captured) in_pool_ = weak_alias(tensor);
}

std::optional<at::Tensor> WeakTensor::get() const {
  if (in_pool_.defined()) return in_pool_;
  const c10::Storage storage(storage_.lock());
  if (!storage || place_of(storage).block != block_) return std::nullopt;
  return over(storage, on_host_);
}

Task::Task(const Call& call, const Promise& promise) {
  const auto& schema = call.op.schema();
  Body made{&schema.name(), call.as_issued_op(), call.options, call.seed(), promise.fulfil};
  for (size_t position = 0; position < call.arguments.size(); ++position) {
    each_tensor(call.arguments[position], [&](const at::Tensor& tensor) {
      if (!is_on_npu(tensor) && !call.options.reads_pinned_late) return;
      made.operands.push_back({WeakTensor(tensor), is_written(schema.arguments()[position])});
    });
  }
  for (const auto& result : promise.results) {
    each_tensor(result, [&](const at::Tensor& tensor) {
      if (!is_on_npu(tensor) || call.shares_storage_with_an_argument(tensor)) return;
      made.operands.push_back({WeakTensor(tensor), /*writes=*/true});
    });
  }
  made.staged = staged_by(call);
  body_ = std::make_shared<const Body>(std::move(made));
}

std::shared_ptr<const Task::Body> Task::body() const {
  std::lock_guard lock(mutex_);
  return body_;
}

void Task::update_to(const Task& other) {
  auto replacement = other.body();
  std::lock_guard lock(mutex_);
  body_.swap(replacement);
}

void Task::replay(int64_t graph, int64_t stream, bool is_undefined) {
  const auto issued_as = body();
  IssuedOp issued = issued_as->issued;
  issued.stream = stream;
  issued.graph = graph;
  const Lane lane{issued.device, stream};
  Accesses accesses(*issued_as->name, lane, /*blocking=*/false,
                    issued_as->options.reads_pinned_late);
  for (const auto& operand : issued_as->operands) {
    if (const auto tensor = operand.tensor.get()) accesses.add(*tensor, operand.writes);
  }
  const Run run{issued_as->seed ? issued_as->seed() : 0, accesses.judge() || is_undefined};
  const auto compute = [task = shared_from_this(), run, moment = accesses.moment()] {
    const auto current = task->body();
    current->fulfil(run);
    hold_download(current->options, current->staged, moment);
  };
  bool has_run = pass_gate(lane.first, lane.second) || core().admit(issued, /*blocking=*/false);
  try {
    if (has_run) compute();
  } catch (const BadIndex&) {
    has_run = false;  // Once queued, it meets the bad index again as an error of the device.
  }
  if (!has_run) queue_on_stream(issued, compute, /*new_bytes=*/0);
  if (runs_by_shapes) add_replayed_time(lane, device_ns);
  accesses.add(issued_as->options.download, /*writes=*/true);
  accesses.finish();
}

bool is_taken_as_a_task(const Call& call) {
  // CANN captures a copy with the host only if the memory is pinned.
  const bool is_copy = is_host_copy(call);
  const bool waits = call.options.blocking || (is_copy && !call.options.reads_pinned_late);
  return core().takes_task(call.as_issued_op(), waits, is_copy);
}

Stack record_task(Call& call, const Executor& executor) {
  auto promise = executor.promise(call);
  if (!promise) early.refuse_capture(call.op.schema().name());
  const auto task = std::make_shared<Task>(call, *promise);
  core().add_task(call.as_issued_op(), is_host_copy(call), task);
  if (const auto capture = current_capture(call.device)) capture->last_task = task;
  return std::move(promise->results);
}

}  // namespace npu
