// While a process holds damaged bytes, shows Python each op that runs, on the device or the host.
#include <ATen/record_function.h>

#include "boxed.h"

namespace npu {
namespace {

thread_local Writing writing = Writing::kHostByItself;
thread_local bool is_in_followed_op = false;  // what it calls in turn is not shown

struct HostOp final : at::ObserverContext {
  HostOp(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments)
      : followed(op, arguments), result_count(op.schema().returns().size()) {}
  FollowedOp followed;
  const size_t result_count;
};

// Begins to follow an op, if it has a CPU kernel and all of its tensors are on the host.
std::unique_ptr<at::ObserverContext> before_host_op(const at::RecordFunction& call) {
  const auto name = is_in_followed_op ? std::nullopt : call.operator_name();
  const auto op = name ? c10::Dispatcher::singleton().findOp(*name) : std::nullopt;
  if (!op || !(name->name == "aten::copy_" || op->hasKernelForDispatchKey(c10::DispatchKey::CPU))) {
    return nullptr;
  }
  const std::vector<c10::IValue> arguments(call.inputs().begin(), call.inputs().end());
  bool is_on_host = arguments.size() == op->schema().arguments().size();
  for (const auto& argument : arguments) {
    is_on_host &= !argument.isDevice() || argument.toDevice().is_cpu();
    each_tensor(argument, [&](const at::Tensor& tensor) {
      is_on_host &= tensor.is_cpu() && !tensor.unsafeGetTensorImpl()->is_python_dispatch();
    });
  }
  return is_on_host ? std::make_unique<HostOp>(*op, arguments) : nullptr;
}

// Shows Python the results of a followed op, unless the op has raised.
void after_host_op(const at::RecordFunction& call, at::ObserverContext* context) {
  auto* op = static_cast<HostOp*>(context);
  if (!op) return;
  const bool has_returned = call.outputs().size() == op->result_count;
  if (has_returned) op->followed.finish(call.outputs());
  op->followed.abandon();
}

// Calls an observer, and aborts if it throws. torch would drop the error, and an op that went
// unseen could pass a broken run.
template <auto observer, class... Arguments>
auto or_abort(const at::RecordFunction& call, Arguments... arguments) {
  try {
    return observer(call, arguments...);
  } catch (const c10::Error& error) {
    std::cerr << "npu-async: cannot follow damage through " << call.name() << ": " << error.what();
    std::abort();
  }
}

}  // namespace

Launching::Launching(Writing place) : outer_(std::exchange(writing, place)) {}
Launching::~Launching() { writing = outer_; }

FollowedOp::FollowedOp(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  if (!follows_damage || is_in_followed_op) return;
  is_in_followed_op = is_outermost_ = true;
  c10::impl::ExcludeDispatchKeyGuard below(above_the_kernel());
  try {
    after_ = before_followed_op(op, arguments, writing);
  } catch (...) {  // such as a KeyboardInterrupt
    abandon();
    throw;
  }
}

void FollowedOp::finish(c10::ArrayRef<c10::IValue> results) {
  c10::impl::ExcludeDispatchKeyGuard below(above_the_kernel());
  if (after_) after_(results);
  abandon();
}

void FollowedOp::abandon() {
  if (std::exchange(is_outermost_, false)) is_in_followed_op = false;
}

void follow_copy(const at::Tensor& to, const at::Tensor& from) {
  if (!follows_damage) return;
  static const auto copy = c10::Dispatcher::singleton().findSchemaOrThrow("aten::copy_", "");
  FollowedOp(copy, {to, from, false}).finish({to});
}

void follow_damage(bool follows) {
  static at::CallbackHandle callback = 0;
  if (follows_damage.exchange(follows) == follows) return;
  if (!follows) return at::removeCallback(callback);
  at::RecordFunctionCallback observer(or_abort<before_host_op>,
                                      or_abort<after_host_op, at::ObserverContext*>);
  observer.needsInputs(true).needsOutputs(true).scopes({at::RecordScope::FUNCTION});
  callback = at::addGlobalCallback(observer);
}

}  // namespace npu
