// Keeps the latest calls with copies of their values, and finds the one that a new call repeats.
#include "repeats.h"

#include <ATen/EmptyTensor.h>

#include <bit>
#include <list>

namespace npu {
namespace {

constexpr size_t kMostKeptCalls = 256;
constexpr size_t kMostKeptBytes = 48 << 20;
constexpr size_t kMostBytesOfACall = kMostKeptBytes / 4;

// A tensor that a call has made or written. It has no bytes if it is absent.
struct KeptTensor {
  c10::ScalarType dtype;
  Ints sizes, strides;
  StorageState state;
  std::string bytes;
};

struct KeptResult {
  c10::TypePtr type_of_items;  // if it is a list
  std::vector<std::optional<KeptTensor>> tensors;
};

struct KeptCall {
  ShapeKey key;
  std::vector<std::string> read;
  std::vector<KeptTensor> written;
  std::vector<KeptResult> results;
  size_t nbytes = 0;
};

std::mutex kept_calls_mutex;
const bool kept_calls_fork_safe = guard_against_fork<kept_calls_mutex>();
// The one that was used last comes first. It is never destroyed, since ops run during exit too.
auto& kept_calls = *new std::list<std::shared_ptr<const KeptCall>>;
size_t kept_bytes = 0;

// Returns the bytes from a tensor's first element to its last.
std::string_view bytes_within(const at::Tensor& tensor) {
  const size_t nbytes =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
  return {static_cast<const char*>(tensor.const_data_ptr()), nbytes};
}

bool is_plain(const at::Tensor& tensor) {
  return tensor.is_cpu() && is_ordinary(tensor) && !tensor.is_quantized() && !tensor.is_conj() &&
         !tensor.is_neg() && !tensor._is_zerotensor();
}

// Returns whether a new result is all that its storage holds, so that a copy is the same.
bool can_be_copied(const at::Tensor& tensor) {
  return is_plain(tensor) && bytes_within(tensor).size() == tensor.storage().nbytes();
}

size_t bytes_to_keep(const at::Tensor& tensor) {
  return is_absent(tensor) ? 0 : bytes_within(tensor).size();
}

KeptTensor kept_like(const at::Tensor& tensor) {
  return {tensor.scalar_type(), tensor.sizes().vec(), tensor.strides().vec(), state_of(tensor),
          std::string(bytes_within(tensor).substr(0, bytes_to_keep(tensor)))};
}

void restore(const at::Tensor& tensor, const KeptTensor& kept) {
  if (!kept.bytes.empty()) {
    std::memcpy(tensor.mutable_data_ptr(), kept.bytes.data(), kept.bytes.size());
  }
  note_written(tensor, kept.state);
}

c10::IValue copy_of_kept(const std::optional<KeptTensor>& kept) {
  if (!kept) return {};
  std::optional<Computing> computing;  // It is then given pages that are in memory already.
  if (!kept->bytes.empty()) computing.emplace();
  const at::Tensor tensor = at::detail::empty_strided_cpu(kept->sizes, kept->strides, kept->dtype);
  restore(tensor, *kept);
  return tensor;
}

c10::IValue copy_of_kept(const KeptResult& result) {
  if (!result.type_of_items) return copy_of_kept(result.tensors.at(0));
  c10::impl::GenericList list(result.type_of_items);
  for (const auto& tensor : result.tensors) list.push_back(copy_of_kept(tensor));
  return list;
}

void keep(std::shared_ptr<const KeptCall> call) {
  std::lock_guard lock(kept_calls_mutex);
  kept_bytes += call->nbytes;
  kept_calls.push_front(std::move(call));
  while (kept_bytes > kMostKeptBytes || kept_calls.size() > kMostKeptCalls) {
    kept_bytes -= kept_calls.back()->nbytes;
    kept_calls.pop_back();
  }
}

}  // namespace

std::optional<RepeatableCall> RepeatableCall::of(const c10::OperatorHandle& op,
                                                 Arguments arguments) {
  RepeatableCall call;
  for (size_t at = 0; at < arguments.size(); ++at) {
    if (!call.add_argument(arguments[at], op.schema().arguments()[at])) return std::nullopt;
  }
  if (call.bytes_read_ > kMostBytesOfACall) return std::nullopt;
  const auto& returns = op.schema().returns();
  call.returns_written_ = std::ranges::any_of(returns, is_written);
  const bool returns_all_written =
      std::ranges::all_of(returns, is_written) && returns.size() == call.written_.size();
  if (call.returns_written_ && !returns_all_written) return std::nullopt;
  call.key_.append(shape_key(op, arguments));
  return call;
}

// Adds what the key of the shapes leaves out. Returns false for a value that cannot be compared.
bool RepeatableCall::add_argument(const c10::IValue& value, const c10::Argument& formal) {
  if (value.isTensor()) return !value.toTensor().defined() || add_tensor(value.toTensor(), formal);
  if (value.isList()) {
    const auto add_item = [&](const c10::IValue& item) { return add_argument(item, formal); };
    return std::ranges::all_of(value.toListRef(), add_item);
  }
  if (value.isDouble()) key_.push_back(std::bit_cast<int64_t>(value.toDouble()));
  return value.isDouble() || value.isInt() || value.isBool() || value.isString() || value.isNone();
}

bool RepeatableCall::add_tensor(const at::Tensor& tensor, const c10::Argument& formal) {
  if (!is_plain(tensor)) return false;
  const StorageState state = state_of(tensor);
  key_.append({int64_t(state.values), state.is_zero, state.is_from_integers});
  if (is_written(formal)) {
    // Any other has values that the call would change, perhaps through another argument.
    const bool is_an_empty_out = formal.is_out() && !tensor.storage().nbytes();
    if (!is_an_empty_out && (formal.is_out() || state.values != Values::kAbsent)) return false;
    key_.push_back(covers_its_storage(tensor));
    written_.push_back(tensor);
  } else if (state.values != Values::kAbsent) {
    read_.push_back(bytes_within(tensor));
    bytes_read_ += read_.back().size();
  }
  return true;
}

std::optional<Stack> RepeatableCall::repeat() const {
  std::unique_lock lock(kept_calls_mutex);
  const auto found = std::ranges::find_if(kept_calls, [&](const auto& kept) {
    return kept->key == key_ && std::ranges::equal(kept->read, read_);
  });
  if (found == kept_calls.end()) return std::nullopt;
  const auto kept = *found;
  kept_calls.splice(kept_calls.begin(), kept_calls, found);
  lock.unlock();
  for (size_t at = 0; at < written_.size(); ++at) {
    resize_as_predicted(written_[at], kept->written[at].sizes, kept->written[at].strides);
    restore(written_[at], kept->written[at]);
  }
  Stack results;
  for (const auto& result : kept->results) results.push_back(copy_of_kept(result));
  if (returns_written_) results.assign(written_.begin(), written_.end());
  return results;
}

void RepeatableCall::remember(Arguments results) const {
  KeptCall call{key_};
  call.nbytes = bytes_read_;
  const auto has_room_for = [&](const at::Tensor& tensor) {
    return (call.nbytes += bytes_to_keep(tensor)) <= kMostBytesOfACall;
  };
  for (const auto& tensor : written_) {
    if (!has_room_for(tensor)) return;
    call.written.push_back(kept_like(tensor));
  }
  for (const auto& result : returns_written_ ? Arguments() : results) {
    KeptResult& kept = call.results.emplace_back();
    if (result.isList()) kept.type_of_items = result.toList().elementType();
    for (const auto& item : result.isList() ? result.toListRef() : Arguments(result)) {
      if (item.isNone()) {
        kept.tensors.emplace_back();
        continue;
      }
      if (!item.isTensor() || !item.toTensor().defined()) return;
      if (!can_be_copied(item.toTensor()) || !has_room_for(item.toTensor())) return;
      kept.tensors.push_back(kept_like(item.toTensor()));
    }
  }
  call.read.assign(read_.begin(), read_.end());
  keep(std::make_shared<const KeptCall>(std::move(call)));
}

}  // namespace npu
