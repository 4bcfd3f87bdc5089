// A script's interpreter of the op table. It asks Python for a ruling on each new signature of a
// call, remembers the answer, and applies it.
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/util/hash.h>
#include <torch/library.h>

#include "call.h"

namespace npu {
namespace {

// An op and all that a `Signature` says of a call of it, in a form that is quick to make.
using SignatureKey = c10::SmallVector<uint64_t, 8>;

struct HashSignatureKey {
  size_t operator()(const SignatureKey& key) const {
    return std::accumulate(key.begin(), key.end(), size_t{0}, c10::hash_combine);
  }
};

std::mutex rulings_mutex;
const bool rulings_fork_safe = guard_against_fork<rulings_mutex>();
// None is ever erased, since another thread may be using it.
auto& rulings = *new std::unordered_map<SignatureKey, Ruling, HashSignatureKey>;
std::atomic<uint64_t> settings_version{0};

// The facts of an `Operand`, before any of them has taken memory.
struct OperandView {
  OperandView(size_t position, const at::Tensor& tensor) : position(position), tensor(tensor) {
    if (!is_ordinary(tensor)) return;
    is_empty = tensor.numel() == 0;
    is_contiguous = tensor.is_contiguous();
    const Block* block = is_on_npu(tensor) ? block_of(tensor.storage()) : nullptr;
    if (block && block->descriptor.is_internal) format = block->descriptor.format;
  }

  // Adds it to the key, unless that has an equal one, as most items of a long list are.
  void add_to(SignatureKey& key) const {
    uint64_t code = 1;
    for (const int field : {int(position), int(tensor.device().type()), int(tensor.device().index()),
                            int(tensor.scalar_type()), int(tensor.dim()), int(is_empty),
                            int(is_contiguous)}) {
      code = code << 8 | uint8_t(field);
    }
    if (!format && std::find(key.begin(), key.end(), code) != key.end()) return;
    key.push_back(code);
    if (!format) return;
    key.push_back(*format);
    key.append(tensor.sizes().begin(), tensor.sizes().end());
  }

  Operand described() const {
    return {int64_t(position), tensor.device().str(), tensor.scalar_type(), tensor.dim(),
            is_empty,          is_contiguous,         format,
            format ? tensor.sizes().vec() : Ints()};
  }

  const size_t position;
  const at::Tensor& tensor;
  bool is_empty = false, is_contiguous = true;
  std::optional<int64_t> format;
};

template <class Visit>
void each_operand(Arguments arguments, Visit&& visit) {
  for (size_t position = 0; position < arguments.size(); ++position) {
    each_tensor(arguments[position],
                [&](const at::Tensor& tensor) { visit(OperandView(position, tensor)); });
  }
}

// Returns the signature with all but its device and its operands filled in.
Signature options_in(const c10::FunctionSchema& schema, Arguments arguments) {
  Signature signature{.is_nested = is_within_a_memory_op};
  for (size_t position = 0; position < arguments.size(); ++position) {
    if (!arguments[position].isInt()) continue;
    const auto& name = schema.arguments()[position].name();
    if (name == "dtype") {
      signature.wanted_dtype = arguments[position].toScalarType();
    } else if (name == "memory_format") {
      const auto format = arguments[position].toMemoryFormat();
      signature.wants_channels_last =
          format == c10::MemoryFormat::ChannelsLast || format == c10::MemoryFormat::ChannelsLast3d;
    }
  }
  return signature;
}

// Returns the ruling on a call, or throws the refusal.
const Ruling& ruling_on(const c10::FunctionSchema& schema, Arguments arguments) {
  Signature signature = options_in(schema, arguments);
  uint64_t options = settings_version;
  for (const int field : {signature.wanted_dtype ? int(*signature.wanted_dtype) : -1,
                          int(signature.wants_channels_last), int(signature.is_nested)}) {
    options = options << 8 | uint8_t(field);
  }
  SignatureKey key{reinterpret_cast<uintptr_t>(&schema), options};
  each_operand(arguments, [&](const OperandView& operand) { operand.add_to(key); });
  {
    std::lock_guard lock(rulings_mutex);
    const auto found = rulings.find(key);
    if (found != rulings.end() && found->second.is_lasting) return found->second;
  }
  signature.device = c10::Device(kNpu, device_of_call(arguments, /*takes_the_last=*/false)).str();
  each_operand(arguments, [&](const OperandView& operand) {
    signature.operands.push_back(operand.described());
  });
  // The lock is not held meanwhile, since Python may be waiting for it on another thread.
  Ruling ruling = early.rule_on(schema.name(), schema.overload_name(), signature);
  std::lock_guard lock(rulings_mutex);
  return rulings.try_emplace(std::move(key), std::move(ruling)).first->second;
}

class RuledKernel final : public c10::OperatorKernel {
 public:
  explicit RuledKernel(Mechanism mechanism) : mechanism_(std::move(mechanism)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, Stack* stack) {
    const Ruling& ruling = apply_rules(op, *stack);
    mechanism_(op, stack, ruling);
    if (ruling.result_dtype) stack->back() = stack->back().toTensor().to(*ruling.result_dtype);
  }

 private:
  const Mechanism mechanism_;
};

void run_steps(const c10::OperatorHandle& op, Stack* stack, const Ruling&) {
  op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
}

// Returns whether only autograd's backward is watching. A subclass, a mode or a transform may know
// an op's steps and not the op.
bool is_plain_call(Arguments arguments) {
  bool is_plain = !c10::impl::dispatch_mode_enabled();
  for (const auto& argument : arguments) {
    each_tensor(argument, [&](const at::Tensor& tensor) {
      is_plain = is_plain && is_ordinary(tensor) && !tensor._fw_grad(/*level=*/0).defined();
    });
  }
  return is_plain;
}

// Copies of small tensors weigh nothing, and the steps' own backward is quicker than the op's.
bool has_a_large_tensor(Arguments arguments) {
  return std::ranges::any_of(arguments, [](const c10::IValue& argument) {
    return argument.isTensor() && argument.toTensor().nbytes() >= 1 << 20;
  });
}

// Returns whether a DTensor can take the op whole, as it does on hardware. The steps would reshape
// it, and so need other collectives or refuse its placements.
bool is_sharded_whole(const c10::OperatorHandle& op, Arguments arguments) {
  const auto& [name, overload] = op.operator_name();
  for (const auto& argument : arguments) {
    if (argument.isTensor() && argument.toTensor().unsafeGetTensorImpl()->is_python_dispatch() &&
        op.hasKernelForDispatchKey(c10::DispatchKey::Autograd) &&
        early.has_sharding_rule(name, overload, argument.toTensor())) {
      return true;
    }
  }
  return false;
}

// Has autograd follow the op's steps, or record the op itself and run them below that.
void record_steps(const c10::OperatorHandle& op, Stack* stack, const Ruling& ruling) {
  const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  const bool spares_copies =
      ruling.keeps_its_arguments && is_plain_call(arguments) && has_a_large_tensor(arguments);
  if (spares_copies || is_sharded_whole(op, arguments)) {
    return op.callBoxedForDispatchKey(c10::DispatchKey::Autograd, *stack);
  }
  run_steps(op, stack, ruling);
}

}  // namespace

const Ruling& apply_rules(const c10::OperatorHandle& op, Stack& stack) {
  const size_t count = op.schema().arguments().size();
  const Ruling& ruling = ruling_on(op.schema(), torch::jit::last(stack, count));
  for (const auto& [position, dtype] : ruling.casts) {
    auto& argument = torch::jit::peek(stack, position, count);
    argument = argument.isTensor() ? c10::IValue(argument.toTensor().to(dtype)) : dtype;
  }
  for (const auto& [position, text] : ruling.texts) torch::jit::peek(stack, position, count) = text;
  return ruling;
}

LaunchOptions options_of(const Ruling& ruling) {
  return {.blocking = ruling.waits,
          .packs_above = ruling.packs_above,
          .keeps_format = ruling.keeps_format,
          .checks_indices_late = ruling.checks_indices_late,
          .may_need_workspace = ruling.may_need_workspace};
}

torch::CppFunction ruled(Mechanism mechanism) {
  return torch::CppFunction::makeFromBoxedFunctor(
      std::make_unique<RuledKernel>(std::move(mechanism)));
}

// Such an op has to run above autograd too, since its steps have the derivatives.
void register_steps(const std::string& name) {
  library_for(c10::DispatchKey::PrivateUse1).impl(name.c_str(), ruled(run_steps));
  library_for(c10::DispatchKey::AutogradPrivateUse1).impl(name.c_str(), ruled(record_steps));
}

void forget_rulings() {
  ++settings_version;
  forget_workspaces();
}

}  // namespace npu
