// What a graph keeps of an op. Python says which ops are captured, and what a capture refuses.
#pragma once

#include "executor.h"

namespace npu {

// Set while some stream captures ops or updates a graph with them, so that each op has to ask.
inline std::atomic<bool> records_tasks{false};

// Refers to a tensor without keeping its block allocated, for the check for races.
class WeakTensor {
 public:
  explicit WeakTensor(const at::Tensor& tensor);
  // Returns the tensor, unless its block has been freed outside a graph's pool.
  std::optional<at::Tensor> get() const;

 private:
  c10::weak_intrusive_ptr<c10::StorageImpl> storage_;
  int64_t block_;
  at::Tensor on_host_, in_pool_;
};

// An op that can run any number of times, on the bytes that it was captured with.
// It keeps no block allocated, since a graph holds addresses and not tensors.
class Task : public std::enable_shared_from_this<Task> {
 public:
  Task(const Call& call, const Promise& promise);
  // Issues it on the stream, as a part of that graph's replay.
  void replay(int64_t graph, int64_t stream, bool is_undefined);
  // Makes it run as the other from now on, even in a replay that has been issued already.
  void update_to(const Task& other);

  int64_t device_ns = 0;  // that it would take on hardware, in a job that runs by shapes

 private:
  struct Operand {
    WeakTensor tensor;
    bool writes;
  };
  struct Body {
    const std::string* name;
    IssuedOp issued;
    LaunchOptions options;
    Seed seed;
    Promise::Fulfil fulfil;
    std::vector<Operand> operands;
    at::Tensor staged;  // what a download writes first
  };

  std::shared_ptr<const Body> body() const;

  mutable std::mutex mutex_;
  std::shared_ptr<const Body> body_;
};

// One generator's part in a graph. Each replay goes on from where the generator then is.
struct GraphDraws {
  at::Generator generator;
  uint64_t length = 0;                // by which a replay advances the offset
  uint64_t seed = 0, first_offset = 0;  // of the latest replay
};

// The native side's part of a graph.
struct Capture {
  std::vector<std::shared_ptr<GraphDraws>> draws;
  std::weak_ptr<Task> last_task;
};

// Returns the capture that the thread's stream on that device is a part of, or null.
inline std::shared_ptr<Capture> current_capture(c10::DeviceIndex device) {
  if (!records_tasks) return nullptr;
  return core().capture_on(device, current_stream(device)).value_or(nullptr);
}

// graphs.cpp
// Returns whether the call's stream takes it as a task. It throws if a capture forbids the call.
bool is_taken_as_a_task(const Call& call);
// Hands the call to Python as a task, and returns its results, which have no values yet.
Stack record_task(Call& call, const Executor& executor);

// generator.cpp
void draw_for_replay(Capture& capture);

}  // namespace npu
