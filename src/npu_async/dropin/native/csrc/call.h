// One call of an op on the device, and the way between its tensors and host tensors.
#pragma once

#include "boxed.h"

namespace npu {

class Call {
 public:
  // A device tensor among the arguments, and the host tensor that stands for it.
  struct Alias {
    at::Tensor on_host, on_device;
  };
  using MakeAlias = c10::function_ref<at::Tensor(const at::Tensor&)>;

  // Draws the op's seed if it is random, so that the draws are in the program's order.
  Call(const c10::OperatorHandle& op, Arguments arguments, const LaunchOptions& options);

  IssuedOp as_issued_op() const;
  // Returns nothing unless the op is random.
  const Seed& seed() const { return seed_; }
  // Returns whether the op writes the device, or the host from the device.
  Writing writing() const;
  // Returns the arguments for a CPU kernel, with `make_alias` applied to each device tensor.
  // A queued op needs `copy_host_tensors`, since the host may change those once the call returns.
  Stack host_arguments(MakeAlias make_alias, bool copy_host_tensors = false);
  // Returns the aliases that the last `host_arguments` has made.
  c10::ArrayRef<Alias> aliases() const { return aliases_; }
  // Returns a CPU kernel's results as device tensors. Each new one gets a block.
  // Without `have_values` no block is written, since a queued op may still need its bytes.
  Stack device_results(Stack host_results, bool have_values = true) const;
  bool shares_storage_with_an_argument(const at::Tensor& result) const;

  const c10::OperatorHandle& op;
  const Arguments arguments;
  const LaunchOptions& options;
  const c10::DeviceIndex device;
  bool is_undefined = false;  // it reads what a racing op writes

 private:
  at::Tensor to_device(const at::Tensor& result, bool has_values) const;
  const Block* format_for(const at::Tensor& result) const;

  Seed seed_;
  c10::SmallVector<Alias, 4> aliases_;
};

// Returns what a download writes first, and for any other op an undefined tensor.
inline at::Tensor staged_by(const Call& call) {
  return call.options.download.defined() ? call.arguments[0].toTensor() : at::Tensor();
}
inline bool is_host_copy(const Call& call) {
  if (!call.options.copies) return false;
  return !is_on_npu(call.arguments[0].toTensor()) || !is_on_npu(call.arguments[1].toTensor());
}
// Gives a random op's host arguments a generator with this seed, and leaves any other's alone.
void set_seed(const c10::OperatorHandle& op, Stack& arguments, uint64_t seed);

// workspaces.cpp
// Returns the values with a meta tensor in the place of each of the device's.
Stack without_values(Arguments values);
// Takes the call's workspace from the device, and throws if there is no room for it.
void take_workspace(const Call& call);
void forget_workspaces();

}  // namespace npu
