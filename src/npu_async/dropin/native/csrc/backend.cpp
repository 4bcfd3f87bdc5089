// Forwards c10d's calls to Python. The backend is in C++, since one written in Python would lose
// its overrides.
#include <c10/util/ScopeExit.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>
#include <torch/csrc/utils/pybind.h>

#include "runtime.h"

namespace npu {
namespace {

using Lists = std::vector<Tensors>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;
using c10d::OpType;

class Work final : public c10d::Work {
 public:
  Work(int rank, OpType type, int64_t handle, Tensors outputs)
      : c10d::Work(rank, type), handle_(handle), outputs_(std::move(outputs)) {}
  ~Work() override { drop_handle(handle_); }

  bool isCompleted() override { return isSuccess(); }
  bool isSuccess() const override { return core().work_is_completed(handle_); }
  void synchronize() override { wait(kNoTimeout); }
  void blockCurrentStream() NPU_OVERRIDE_IF_DECLARED { wait(kNoTimeout); }
  bool wait(std::chrono::milliseconds) override {
    core().wait_work(handle_);
    return true;
  }
  Tensors result() override { return outputs_; }
  uint64_t getSequencenumber() const override { return core().work_seq(handle_); }

  // Returns a future that is complete from the start. It never gets an error, as DDP would crash.
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    std::vector<c10::Device> devices;
    for (const auto& output : outputs_) devices.push_back(output.device());
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), devices);
    event_stands_for = handle_;
    const auto reset = c10::make_scope_exit([] { event_stands_for = 0; });
    future->markCompleted(outputs_);
    return future;
  }

 private:
  const int64_t handle_;
  const Tensors outputs_;
};

// Returns the one list of tensors that c10d passes as a list of lists.
Tensors sole_list(const Lists& lists) { return lists.empty() ? Tensors() : lists.front(); }

// Holds the arguments that only some collectives have.
struct Details {
  std::optional<c10d::ReduceOp> reduction;
  std::optional<int64_t> rank;  // the root, or the peer
  Ints input_splits, output_splits;
};

class Backend : public c10d::Backend {
 public:
  Backend(int rank, int size) : c10d::Backend(rank, size), handle(new_handle()) {}

  const int64_t handle;

  const std::string getBackendName() const override { return "hccl"; }
  bool supportsCoalescing() const override { return true; }
  void startCoalescing() override { core().start_coalescing(handle); }
  WorkPtr endCoalescing() override {
    const int64_t id = new_handle();
    auto work = c10::make_intrusive<Work>(rank_, OpType::COALESCED, id, Tensors());
    core().end_coalescing(handle, id);
    return work;
  }
  void setSequenceNumberForGroup() override {}  // upstream's is empty too
  uint64_t getSequenceNumberForGroup() override { return core().group_seq(handle); }
  void setTimeout(std::chrono::milliseconds timeout) NPU_OVERRIDE_IF_DECLARED {
    core().set_group_timeout(handle, timeout.count());
  }
  void shutdown() override { core().shut_down_group(handle); }

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) override {
    return issue("broadcast", OpType::BROADCAST, tensors, {}, {.rank = opts.rootRank});
  }
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) override {
    return issue("all_reduce", OpType::ALLREDUCE, tensors, {}, {opts.reduceOp});
  }
  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& opts) override {
    return issue("all_reduce_coalesced", OpType::ALLREDUCE, tensors, {}, {opts.reduceOp});
  }
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& opts) override {
    return issue("reduce", OpType::REDUCE, tensors, {}, {opts.reduceOp, opts.rootRank});
  }
  WorkPtr allgather(Lists& outputs, Tensors& inputs, const c10d::AllgatherOptions&) override {
    return issue("all_gather", OpType::ALLGATHER, inputs, sole_list(outputs), {});
  }
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions&) override {
    return issue("all_gather_into_tensor", OpType::ALLGATHER, {input}, {output}, {});
  }
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions&) override {
    return issue("all_gather_into_tensor_coalesced", OpType::ALLGATHER, inputs, outputs, {});
  }
  WorkPtr gather(Lists&, Tensors&, const c10d::GatherOptions&) override {
    early.refuse_collective("gather");
    return {};
  }
  WorkPtr scatter(Tensors& outputs, Lists& inputs, const c10d::ScatterOptions& opts) override {
    return issue("scatter", OpType::SCATTER, sole_list(inputs), outputs, {.rank = opts.rootRank});
  }
  WorkPtr reduce_scatter(Tensors& outputs, Lists& inputs,
                         const c10d::ReduceScatterOptions& opts) override {
    return issue("reduce_scatter", OpType::REDUCE_SCATTER, sole_list(inputs), outputs,
                 {opts.reduceOp});
  }
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& opts) override {
    return issue("reduce_scatter_tensor", OpType::REDUCE_SCATTER, {input}, {output},
                 {opts.reduceOp});
  }
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& opts) override {
    return issue("reduce_scatter_tensor_coalesced", OpType::REDUCE_SCATTER, inputs, outputs,
                 {opts.reduceOp});
  }
  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, Ints& output_splits,
                        Ints& input_splits, const c10d::AllToAllOptions&) override {
    return issue("all_to_all_single", OpType::ALLTOALL_BASE, {input}, {output},
                 {.input_splits = input_splits, .output_splits = output_splits});
  }
  WorkPtr alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions&) override {
    return issue("all_to_all", OpType::ALLTOALL, inputs, outputs, {});
  }
  WorkPtr send(Tensors& tensors, int peer, int) override {
    return issue("send", OpType::SEND, tensors, {}, {.rank = peer});
  }
  WorkPtr recv(Tensors& tensors, int peer, int) override {
    return issue("recv", OpType::RECV, {}, tensors, {.rank = peer});
  }
  WorkPtr recvAnysource(Tensors&, int) override {
    early.refuse_collective("recv");
    return {};
  }
  WorkPtr barrier(const c10d::BarrierOptions&) override {
    return issue("barrier", OpType::BARRIER, {}, {}, {});
  }

  // Returns a work for a collective that Python issues by itself.
  WorkPtr wrap(int64_t work, const Tensors& outputs) const {
    return c10::make_intrusive<Work>(rank_, OpType::UNKNOWN, work, outputs);
  }

 private:
  // Hands a collective to Python under a new handle, and returns its work.
  WorkPtr issue(const char* name, OpType type, const Tensors& inputs, const Tensors& outputs,
                const Details& details) {
    const int64_t id = new_handle();
    auto work = c10::make_intrusive<Work>(rank_, type, id, outputs.empty() ? inputs : outputs);
    const auto& [reduction, rank, input_splits, output_splits] = details;
    core().collective(handle, id, name, inputs, outputs, reduction ? &*reduction : nullptr, rank,
                      input_splits, output_splits);
    return work;
  }
};

// Measures the host's side of a step, since DDP warns at every start if its device has no timer.
struct Timer final : c10d::Timer {
  std::optional<int64_t> measureDifference(Event start, Event end) override {
    const auto began = getTimestamp(start), ended = getTimestamp(end);
    return began && ended && *ended >= *began ? std::optional(*ended - *began) : std::nullopt;
  }
};

}  // namespace

void bind_backend(py::module_& module) {
  c10d::TimerRegistry()->Register(kNpu, [](c10::Device) { return std::make_unique<Timer>(); });
  const auto base = py::module_::import("torch._C._distributed_c10d").attr("Backend");
  py::class_<Backend, c10::intrusive_ptr<Backend>>(module, "Backend", base)
      .def(py::init<int, int>())
      .def_readonly("_handle", &Backend::handle)
      .def("_wrap_work", &Backend::wrap);
}

}  // namespace npu
