// Calls an op's CPU kernel, in float32 where that has no half-precision form.
#include <sys/mman.h>
#include <unistd.h>

#include "boxed.h"
#include "hooks.h"

namespace npu {
namespace {

constexpr c10::DispatchKeySet kCpu(c10::DispatchKey::CPU);

bool is_half(const at::Tensor& tensor) {
  return tensor.scalar_type() == c10::kHalf || tensor.scalar_type() == c10::kBFloat16;
}

// Runs the op in float32, and rounds its results to `half`.
torch::jit::Stack run_widened(const c10::OperatorHandle& op, const torch::jit::Stack& given,
                              c10::ScalarType half) {
  std::vector<std::pair<at::Tensor, at::Tensor>> written;  // widened, and as given
  torch::jit::Stack stack;
  for (size_t at = 0; at < given.size(); ++at) {
    stack.push_back(converted(given[at], [&](const at::Tensor& tensor) {
      const auto wide = is_half(tensor) ? tensor.to(c10::kFloat) : tensor;
      if (is_written(op.schema().arguments()[at])) written.emplace_back(wide, tensor);
      return wide;
    }));
  }
  op.redispatchBoxed(kCpu, &stack);
  for (const auto& [wide, tensor] : written) {
    if (tensor.sizes() != wide.sizes()) tensor.resize_(wide.sizes());
    tensor.copy_(wide);
  }
  for (auto& result : stack) {
    result = converted(result, [&](const at::Tensor& made) {
      for (const auto& [wide, tensor] : written) {
        if (made.is_same(wide)) return tensor;
      }
      return made.scalar_type() == c10::kFloat ? made.to(half) : made;
    });
  }
  return stack;
}

// Returns whether the call sets a large tensor with no gaps to zero.
bool zeroes_much(const c10::OperatorHandle& op, const Stack& stack) {
  constexpr size_t kLeastBytes = 64 << 20;
  if (stack.empty() || stack.size() > 2 || !stack[0].isTensor()) return false;
  const auto& tensor = stack[0].toTensor();
  if (!tensor.defined() || !tensor.has_storage() || tensor.nbytes() < kLeastBytes) return false;
  if (!tensor.is_non_overlapping_and_dense()) return false;
  if (op.schema().name() == "aten::zero_") return true;
  if (op.schema().name() != "aten::fill_") return false;
  const auto& value = stack[1];
  if (value.isDouble()) return value.toDouble() == 0 && !std::signbit(value.toDouble());
  return value.isInt() && value.toInt() == 0;
}

// Zeroes a tensor by giving its pages back, so that a cache which fills the device takes host
// memory only where it is then written.
void zero_by_pages(const at::Tensor& tensor) {
  static const uintptr_t page = sysconf(_SC_PAGESIZE);
  char* const start = static_cast<char*>(tensor.mutable_data_ptr());
  char* const pages = start + -reinterpret_cast<uintptr_t>(start) % page;
  const size_t head = pages - start, length = (tensor.nbytes() - head) / page * page;
  // The first advice zeroes shared pages, and fails with EINVAL for those that the second zeroes.
  const bool is_dropped = madvise(pages, length, MADV_REMOVE) == 0 ||
                          (errno == EINVAL && madvise(pages, length, MADV_DONTNEED) == 0);
  if (!is_dropped) std::memset(pages, 0, length);
  std::memset(start, 0, head);
  std::memset(pages + length, 0, tensor.nbytes() - head - length);
}

}  // namespace

void run_cpu_kernel(const c10::OperatorHandle& op, Stack& stack) {
  std::optional<c10::ScalarType> half;
  for (const auto& value : stack) {
    each_tensor(value, [&](const at::Tensor& tensor) {
      if (is_half(tensor)) half = tensor.scalar_type();
    });
  }
  c10::impl::ExcludeDispatchKeyGuard below(above_the_kernel());
  std::shared_lock bytes_stay(bytes_mutex);
  if (zeroes_much(op, stack)) {
    zero_by_pages(stack[0].toTensor());
    return stack.resize(1);
  }
  if (!half) return op.redispatchBoxed(kCpu, &stack);
  const Stack given = stack;
  try {
    op.redispatchBoxed(kCpu, &stack);
  } catch (const c10::Error& error) {
    if (!lacks_the_dtype(error)) throw;
    if (early.runs_on_the_cpu(op.schema().name(), op.schema().overload_name())) throw;
    stack = run_widened(op, given, *half);
  }
}

void run_on_host(HostKernel kernel, const c10::OperatorHandle& op, Stack& stack) {
  for (size_t position = 0; held_downloads && position < stack.size(); ++position) {
    each_tensor(stack[position], [&](const at::Tensor& tensor) {
      if (tensor.has_storage() && is_pinned(tensor.storage().data())) {
        core().deliver_into(reinterpret_cast<uintptr_t>(tensor.storage().data()));
      }
    });
  }
  if (!follows_damage) return kernel(op, stack);
  FollowedOp followed(op, stack);
  kernel(op, stack);
  followed.finish(stack);
}

}  // namespace npu
