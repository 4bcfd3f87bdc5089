// The seam behind which an op gets its results. Streams, faults and races are all in front of it.
#pragma once

#include "call.h"

namespace npu {

// An index that is out of bounds, which the device finds only as the op runs.
struct BadIndex : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// What differs between the runs of one op.
struct Run {
  uint64_t seed;      // if it is random
  bool is_undefined;  // it reads what a racing op writes
};

// An op that its stream will run later.
struct Promise {
  using Fulfil = std::function<void(Run)>;
  Stack results;      // they have their shapes and blocks, but no values yet
  int64_t new_bytes;  // of host memory, which they hold until then
  Fulfil fulfil;      // it may throw BadIndex, and may be called any number of times
};

class Executor {
 public:
  virtual ~Executor() = default;
  // Returns the results of an op whose stream is free. It may throw BadIndex.
  virtual Stack run(Call& call) const = 0;
  // Returns nothing if the results' shapes cannot be known before the op runs.
  virtual std::optional<Promise> promise(Call& call) const = 0;
};

// computing.cpp
// Returns an executor that runs each op over the device's own bytes, with `run_cpu_kernel` to compute
// it or with `run_by_shapes`. It is never destroyed, since ops run during exit too.
const Executor& executor_over(HostKernel kernel);

// kernel.cpp
void use_executor(const Executor& executor);

}  // namespace npu
