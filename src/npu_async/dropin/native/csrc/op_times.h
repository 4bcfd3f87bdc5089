// What ops would take on hardware, in a job that runs by shapes.
#pragma once

#include "boxed.h"

namespace npu {

// Adds an op that has been launched, whether it has run or was queued, to its stream's times.
void add_op_time(const c10::OperatorHandle& op, Arguments arguments, Arguments results, Lane lane,
                 const LaunchOptions& options);
// Adds an op of a replay, which costs the host nothing.
void add_replayed_time(Lane lane, int64_t device_ns);
// Returns the times that Python has yet to hear of, in the order in which the ops were issued.
std::vector<StreamTimes> take_op_times();
// Has an op that runs as other ops count as one kernel, in the place of those.
void time_as_one_kernel(const std::string& name);

}  // namespace npu
