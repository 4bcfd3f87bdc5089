// Keeps what is known of the values in each host storage.
#include "shapes.h"

namespace npu {
namespace {

// The weak pointer keeps the storage's address from going to another, but not its bytes.
struct KeptState {
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  StorageState state;
};

std::mutex states_mutex;
const bool states_fork_safe = guard_against_fork<states_mutex>();
// It has no entry for a storage in the default state, and is never destroyed.
auto& states = *new std::unordered_map<const c10::StorageImpl*, KeptState>;
size_t size_at_next_purge = 1024;

// Takes out the storages that have been freed, each time that the table has doubled. The caller
// destroys them once the lock is released, since that may need the GIL.
std::vector<KeptState> purge_if_due() {
  std::vector<KeptState> freed;
  if (states.size() < size_at_next_purge) return freed;
  for (auto entry = states.begin(); entry != states.end();) {
    const auto current = entry++;
    if (current->second.storage.expired()) freed.push_back(states.extract(current).mapped());
  }
  size_at_next_purge = 2 * states.size() + 1024;
  return freed;
}

void fill(const at::Tensor& tensor, bool is_zero) {
  const Computing computing;
  c10::impl::ExcludeDispatchKeyGuard below(above_the_kernel());
  tensor.fill_(is_zero ? 0 : 1);
}

}  // namespace

StorageState state_of(const c10::Storage& bytes) {
  if (!runs_by_shapes) return {};
  std::lock_guard lock(states_mutex);
  const auto found = states.find(bytes.unsafeGetStorageImpl());
  return found == states.end() ? StorageState() : found->second.state;
}

void set_state(const c10::Storage& bytes, StorageState state) {
  const bool was_absent = state_of(bytes).values == Values::kAbsent;
  if (was_absent != (state.values == Values::kAbsent)) {
    set_holds_values(const_cast<void*>(bytes.data()), was_absent);
  }
  std::vector<KeptState> freed;
  std::lock_guard lock(states_mutex);
  if (state.values == Values::kKnown && !state.is_from_integers) {
    states.erase(bytes.unsafeGetStorageImpl());
    return;
  }
  states.insert_or_assign(bytes.unsafeGetStorageImpl(),
                          KeptState{bytes.getWeakStorageImpl(), state});
  freed = purge_if_due();
}

StorageState state_of(const at::Tensor& tensor) {
  if (!runs_by_shapes || !tensor.has_storage()) return {};
  return state_of(in_owner(tensor).storage());
}

bool is_absent(const at::Tensor& tensor) { return state_of(tensor).values == Values::kAbsent; }

bool covers_its_storage(const at::Tensor& tensor) {
  return tensor.nbytes() >= in_owner(tensor).storage().nbytes();
}

void note_written(const at::Tensor& tensor, StorageState state) {
  if (!tensor.has_storage() || !tensor.numel()) return;
  if (!covers_its_storage(tensor)) {
    const StorageState rest = state_of(tensor);
    if (rest.values == Values::kAbsent) {
      state.is_zero = rest.is_zero && state.is_zero;
    }
    state.values = std::max(state.values, rest.values);
    state.is_from_integers &= rest.is_from_integers;
  }
  set_state(in_owner(tensor).storage(), state);
}

bool is_large(int64_t nbytes, c10::ScalarType dtype, int64_t dimensions, bool is_from_integers) {
  const bool is_a_mask = dtype == c10::kBool && dimensions >= size_limits.mask_dimensions;
  const bool counts = is_from_integers || c10::isIntegralType(dtype, /*includeBool=*/true);
  return nbytes >= (counts && !is_a_mask ? size_limits.integers : size_limits.floats);
}

bool is_large(const at::Tensor& tensor, bool is_from_integers) {
  const int64_t nbytes = tensor.numel() * tensor.itemsize();
  return is_large(nbytes, tensor.scalar_type(), tensor.dim(), is_from_integers);
}

// Integers that are unknown are not worth their larger limit, which is there to keep known ones.
void make_unknown(const at::Tensor& tensor, bool is_zero) {
  const bool loses_its_bytes =
      is_large(tensor) || (covers_its_storage(tensor) && is_large(tensor.nbytes(), c10::kFloat));
  if (loses_its_bytes || is_absent(tensor)) return note_written(tensor, {Values::kAbsent, is_zero});
  fill(tensor, is_zero);
  note_written(tensor, {Values::kStandIn});
}

void fill_with_stand_ins(const at::Tensor& tensor) {
  const StorageState state = state_of(tensor);
  if (state.values != Values::kAbsent) return;
  const c10::Storage bytes = in_owner(tensor).storage();
  set_state(bytes, {Values::kStandIn});
  const at::Tensor whole = tensor_on(bytes, tensor.dtype());
  whole.unsafeGetTensorImpl()->set_sizes_contiguous({int64_t(bytes.nbytes() / tensor.itemsize())});
  fill(whole, state.is_zero);
}

}  // namespace npu
