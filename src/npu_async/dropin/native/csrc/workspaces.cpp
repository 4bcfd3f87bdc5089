// Takes the scratch memory of an op. Python gives its size once for each set of shapes.
#include <ATen/EmptyTensor.h>

#include "call.h"
#include "shape_key.h"

namespace npu {
namespace {

std::mutex workspaces_mutex;
const bool workspaces_fork_safe = guard_against_fork<workspaces_mutex>();
auto& workspaces = *new AnswersByShapes<OpWorkspace>;

OpWorkspace workspace_of(const Call& call) {
  return remembered_answer(workspaces, workspaces_mutex, shape_key(call.op, call.arguments), [&] {
    const Stack described = without_values(call.arguments);
    c10::impl::ExcludeDispatchKeyGuard below(above_the_kernel());
    const auto& schema = call.op.schema();
    return early.workspace_of(schema.name(), schema.overload_name(), {described});
  });
}

}  // namespace

Stack without_values(Arguments values) {
  const auto as_meta = [](const at::Tensor& tensor) -> at::Tensor {
    if (!is_on_npu(tensor)) return tensor;
    return at::detail::empty_strided_meta(tensor.sizes(), tensor.strides(), tensor.scalar_type());
  };
  Stack described;
  for (const auto& value : values) described.push_back(converted(value, as_meta));
  return described;
}

void take_workspace(const Call& call) {
  const auto [nbytes, is_apart] = workspace_of(call);
  if (nbytes == 0) return;
  if (is_apart) return core().keep_workspace(call.device, current_stream(call.device), nbytes);
  // The block is freed at once, as upstream's is: only its own stream can be given it next.
  new_block(call.device, nbytes, 1, 0, [] { return zeroed_bytes(0); });
}

void forget_workspaces() {
  std::lock_guard lock(workspaces_mutex);
  workspaces.clear();
}

}  // namespace npu
