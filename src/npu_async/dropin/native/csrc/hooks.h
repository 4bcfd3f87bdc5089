// Every call that the native side makes into Python: the object, its method, and the signature.
// The protocols in hooks.py declare the same methods, and say what each one does.
#pragma once

#include <ATen/core/ivalue.h>

#include <functional>
#include <map>

#include "values.h"

namespace c10d {
struct ReduceOp;
}

namespace npu {

using Text = const std::string&;
using Tensors = std::vector<at::Tensor>;
using Spans = std::vector<Span>;
using Stats = std::map<std::string, int64_t>;
using Arguments = c10::ArrayRef<c10::IValue>;
// An op's arguments on the host, which reach Python as a list.
struct HostArguments {
  Arguments values;
};
// Runs a queued op. If that meets a bad index, it returns the CPU's text for the error.
struct Deferred {
  std::function<std::optional<std::string>()> body;
};
class Download;
class Task;
struct Capture;

// These hooks work before the core has started.
#define NPU_EARLY_HOOKS(HOOK)                                                                    \
  HOOK(state, session, void())                                                                   \
  HOOK(state, device_count, int())                                                               \
  HOOK(state, check_device, void(int device))                                                    \
  HOOK(state, is_initialized, bool())                                                            \
  HOOK(hints, note_missing_backend, void(Text device_type))                                      \
  HOOK(hints, note_default_device, void(int chosen))                                             \
  HOOK(rules, rule_on, Ruling(Text op, Text overload, const Signature& signature))               \
  HOOK(rules, has_bad_index, bool(Text op, Text overload, HostArguments arguments))              \
  HOOK(rules, runs_on_the_cpu, bool(Text op, Text overload))                                     \
  HOOK(rules, workspace_of, OpWorkspace(Text op, Text overload, HostArguments arguments))        \
  HOOK(rules, has_sharding_rule, bool(Text op, Text overload, const at::Tensor& tensor))         \
  HOOK(rules, report_sync, void())                                                               \
  HOOK(rules, check_rng_state, void(int64_t nbytes))                                             \
  HOOK(rules, check_rng_offset, void(uint64_t offset))                                           \
  HOOK(rules, fall_back, void(Text op, bool has_cpu_kernel))                                     \
  HOOK(rules, refuse_capture, void(Text op))                                                     \
  HOOK(rules, refuse_in_capture, void(Text generator_method))                                    \
  HOOK(rules, refuse_collective, void(Text name))                                                \
  HOOK(rules, refuse_event_device, void(int event_device, int stream_device))                    \
  HOOK(rules, refuse_layout, void(Text op))                                                      \
  HOOK(rules, refuse_resize, void())                                                             \
  HOOK(rules, view_needs_a_copy, bool(int64_t format, int64_t dims))

// The first use of one of these hooks starts the core. Events, works and groups are handles.
#define NPU_CORE_HOOKS(HOOK)                                                                     \
  HOOK(launches, admit, bool(const IssuedOp& op, bool blocking))                                 \
  HOOK(launches, queue, void(const IssuedOp& op, Deferred body, int64_t new_bytes))              \
  HOOK(launches, check_safe, void(int64_t block))                                                \
  HOOK(overruns, stand_ins_for, Tensors(Text op, Text overload, const Tensors& tensors))         \
  HOOK(overruns, copy_past_the_end,                                                              \
       void(const at::Tensor& target, const at::Tensor& source, bool non_blocking))              \
  HOOK(saturating, replace_kernel, bool(Text op, HostArguments arguments, int device))           \
  HOOK(saturating, saturate, void(Text op, Text overload, HostArguments arguments,               \
                                  HostArguments results, int device, bool is_host_copy))         \
  HOOK(op_times, time_of, OpTime(Text op, Text overload, HostArguments arguments,                \
                                 HostArguments results, bool blocks, bool is_pinned))            \
  HOOK(op_times, name_of_thread, std::optional<std::string>())                                   \
  HOOK(accesses, current_line, Source())                                                         \
  HOOK(accesses, judge_uses, bool(DescribedUse first, DescribedUse second))                      \
  HOOK(accesses, note_changed_upload, void(DescribedUse upload, Source writer))                  \
  HOOK(accesses, log_access, void(Text op, Lane lane, bool blocks, Spans reads, Spans writes))   \
  HOOK(downloads, hold, void(std::shared_ptr<Download> download))                                \
  HOOK(downloads, deliver_arrived, void())                                                       \
  HOOK(downloads, deliver_into, void(uintptr_t storage))                                         \
  HOOK(streams, new_stream, int64_t(int device, int priority))                                   \
  HOOK(streams, query_stream, bool(int device, int64_t stream))                                  \
  HOOK(streams, synchronize_stream, void(int device, int64_t stream))                            \
  HOOK(streams, synchronize_device, void(int device))                                            \
  HOOK(streams, record_event, void(int64_t event, int device, int64_t stream, int64_t work))     \
  HOOK(streams, wait_event, void(int64_t event, int device, int64_t stream))                     \
  HOOK(streams, query_event, bool(int64_t event))                                                \
  HOOK(streams, synchronize_event, void(int64_t event))                                          \
  HOOK(streams, event_time, int64_t(int64_t event))                                              \
  HOOK(graphs, capture_on, std::optional<std::shared_ptr<Capture>>(int device, int64_t stream))  \
  HOOK(graphs, takes_task, bool(const IssuedOp& op, bool waits, bool is_host_copy))              \
  HOOK(graphs, add_task, void(const IssuedOp& op, bool is_host_copy, std::shared_ptr<Task> task)) \
  HOOK(graphs, note_freed, void(int64_t block))                                                  \
  HOOK(memory, allocate, std::optional<c10::Storage>(int64_t block, int device, int64_t stream,  \
                                                     int64_t nbytes, int64_t itemsize,           \
                                                     int64_t padding))                           \
  HOOK(memory, explain_cpu_error, void(Text error, int device, int64_t stream))                  \
  HOOK(memory, record_stream, void(int64_t block, int device, int64_t stream))                   \
  HOOK(memory, keep_workspace, void(int device, int64_t stream, int64_t nbytes))                 \
  HOOK(memory, empty_cache, void())                                                              \
  HOOK(memory, stats, Stats(int device))                                                         \
  HOOK(memory, reset_accumulated_stats, void(int device))                                        \
  HOOK(memory, reset_peaks, void(int device))                                                    \
  HOOK(memory, free_memory, int64_t(int device))                                                 \
  HOOK(memory, total_memory, int64_t(int device))                                                \
  HOOK(holders, note_block,                                                                      \
       void(int64_t block, int64_t nbytes, bool is_recorded, bool is_a_workspace))               \
  HOOK(groups, collective,                                                                       \
       void(int64_t group, int64_t work, Text name, const Tensors& sent, const Tensors& received, \
            const c10d::ReduceOp* reduction, std::optional<int64_t> rank,                        \
            const Ints& input_splits, const Ints& output_splits))                                \
  HOOK(groups, start_coalescing, void(int64_t group))                                            \
  HOOK(groups, end_coalescing, void(int64_t group, int64_t work))                                \
  HOOK(groups, group_seq, uint64_t(int64_t group))                                               \
  HOOK(groups, set_group_timeout, void(int64_t group, int64_t milliseconds))                     \
  HOOK(groups, shut_down_group, void(int64_t group))                                             \
  HOOK(groups, wait_work, void(int64_t work))                                                    \
  HOOK(groups, work_is_completed, bool(int64_t work))                                            \
  HOOK(groups, work_seq, uint64_t(int64_t work))

// These hooks exist only in a job that runs by shapes, where they also serve ops on the host.
#define NPU_SHAPE_HOOKS(HOOK)                                                                    \
  HOOK(shapes, facts_of, OpFacts(Text op, Text overload))                                        \
  HOOK(shapes, predict, Prediction(Text op, Text overload, HostArguments arguments))             \
  HOOK(shapes, note_stand_in_read, void())

#define NPU_DECLARE(object, name, signature) std::function<signature> name;
struct EarlyHooks { NPU_EARLY_HOOKS(NPU_DECLARE) };
struct ShapeHooks { NPU_SHAPE_HOOKS(NPU_DECLARE) };
struct CoreHooks { NPU_CORE_HOOKS(NPU_DECLARE) };

// These are never destroyed, since hooks are called while Python shuts down.
inline EarlyHooks& early = *new EarlyHooks;
inline ShapeHooks& shape_hooks = *new ShapeHooks;
inline std::atomic<const CoreHooks*> core_hooks{nullptr};
// Returns the core's hooks, after starting the core if it has not been started.
inline const CoreHooks& core() {
  if (!core_hooks) early.session();
  return *core_hooks;
}

}  // namespace npu
