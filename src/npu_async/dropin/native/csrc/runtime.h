// The native backend holds mechanism only. Every rule is Python's, reached through hooks.h.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <shared_mutex>

#include "compat.h"
#include "hooks.h"
#include "races.h"

namespace npu {

constexpr auto kNpu = c10::DeviceType::PrivateUse1;
constexpr int kMaxDevices = 64;

// What a CPU kernel calls in turn must not be recorded, cast or traced a second time.
inline c10::DispatchKeySet above_the_kernel() {
  static const auto keys = c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                           c10::autocast_dispatch_keyset |
                           c10::DispatchKeySet(c10::DispatchKey::TESTING_ONLY_GenericMode) |
                           c10::DispatchKeySet(c10::DispatchKey::Python) |
                           c10::DispatchKeySet(c10::DispatchKey::PythonTLSSnapshot);
  return keys;
}

// devices.cpp
void register_device();
void set_device_count(int count);
c10::DeviceIndex checked_index(c10::DeviceIndex index);
c10::DeviceIndex current_device();
int64_t current_stream(c10::DeviceIndex device);
bool is_of_a_callback(Lane lane);  // the stream on which this thread runs a future's callback
void note_chosen_device(c10::DeviceIndex device);
void note_allocation_on(c10::DeviceIndex device);
// Events and works are numbers on this side, so that dropping one needs no GIL.
int64_t new_handle();
void drop_handle(int64_t handle);
Ints take_dropped_handles();
// While set, recording an event makes it stand for this work.
inline thread_local int64_t event_stands_for = 0;

// generator.cpp
const at::Generator& default_generator(c10::DeviceIndex device);
at::Generator new_generator(c10::DeviceIndex device);
uint64_t draw_seed(const std::optional<at::Generator>& generator, c10::DeviceIndex device);

// gate.cpp: Python says which streams are free, and for how many ops that will hold.
using StreamCount = std::tuple<int64_t, int64_t, int64_t>;  // device, stream, ops
void open_gate(const std::vector<std::pair<int64_t, int64_t>>& streams, int64_t ops);
bool pass_gate(int64_t device, int64_t stream);
std::vector<StreamCount> close_gate();

// memory.cpp
struct Descriptor {
  c10::DimVector sizes, strides;
  c10::ScalarType dtype = c10::ScalarType::Undefined;  // until a tensor has described it
  int64_t format = -1;                                 // that of a new tensor
  bool is_internal = false;
};
struct Block {
  int64_t id;
  c10::DeviceIndex device;
  int64_t stream;
  int64_t nbytes;
  int64_t itemsize;
  int64_t padding;
  c10::Storage bytes;  // a CPU storage; queued ops keep it alive after the block is freed
  Descriptor descriptor;
  c10::DataPtr former;  // its bytes before it was shared
  // Set if it is a part of another block. Its id is then 0: as upstream, the allocator does not
  // know it, and it is never marked unsafe.
  c10::Storage lender;
  int64_t lender_id = 0, lender_offset = 0;
  bool is_lent = false;
  bool is_shared = false;
  Uses uses;
  std::vector<Lane> recorded_on;  // by `record_stream`, or by a collective
};
// Block, device, stream, bytes, item size and padding. Negative bytes are a free.
using Note = std::tuple<int64_t, int64_t, int64_t, int64_t, int64_t, int64_t>;
c10::DataPtr new_block(c10::DeviceIndex device, int64_t nbytes, int64_t itemsize, int64_t padding,
                       c10::function_ref<c10::Storage()> make_bytes);
c10::DataPtr foreign_block(c10::Storage bytes, c10::DeviceIndex device);
void point_at(const c10::Storage& storage, void* data);
void point_into(const c10::Storage& storage, const c10::Storage& lender, int64_t offset);
std::pair<int64_t, int64_t> place_of(const c10::Storage& storage);  // its owner's id, and offset
c10::DataPtr reference_to(const c10::Storage& storage);
at::Tensor in_owner(const at::Tensor& on_host);  // over the lender's bytes, if they are lent
c10::Allocator* device_allocator();
void record_on_stream(const c10::DataPtr& data, c10::Stream stream);
Block* block_of(const c10::Storage& storage);
c10::DataPtr own(c10::Storage bytes, c10::DeviceIndex device, int64_t itemsize);
c10::Storage zeroed_bytes(size_t nbytes);
c10::Storage bytes_of(const c10::Storage& storage);
std::optional<c10::Storage> bytes_of_block(int64_t id);
std::vector<Note> take_notes();
void set_unchecked_bytes(int device, int64_t nbytes);
void forget_peak(int device);

// formats.cpp
inline std::atomic<bool> internal_formats_allowed{false};
void describe(const at::TensorBase& tensor);
// A tensor that has grown into the padding leaves its storage in a base format.
void claim_padding(const at::Tensor& tensor);
const Block* format_to_keep(const at::Tensor& tensor);
c10::Storage new_storage(c10::DeviceIndex device, const Descriptor& descriptor, int64_t nbytes,
                         int64_t padding);
at::Tensor empty_in_format_of(const Block& block);

// sharing.cpp
inline std::shared_mutex bytes_mutex;  // held by each running op, so that no bytes move under it
c10::Storage map_bytes(int file, int64_t offset, int64_t nbytes);
void discard_when_unmapped(const c10::Storage& bytes);
c10::Storage move_to_file(const c10::Storage& storage, int file, int64_t offset);
c10::Storage open_shared(int file, int64_t offset, int64_t nbytes, int64_t counter_offset,
                         c10::DeviceIndex device);

// pinned.cpp
c10::Allocator* pinned_allocator();
void set_pinned(uintptr_t address, size_t nbytes);  // the program's own memory; 0 bytes undoes it
std::pair<int64_t, int64_t> pinned_place(const void* data);  // its buffer's id or 0, and offset
inline bool is_pinned(const void* data) { return pinned_place(data).first; }

// damage.cpp
enum class Writing { kHostByItself, kDevice, kHostFromDevice };
using AfterOp = std::function<void(c10::ArrayRef<c10::IValue> results)>;
inline auto& before_followed_op =
    *new std::function<AfterOp(const c10::OperatorHandle&, c10::ArrayRef<c10::IValue>, Writing)>;
inline std::atomic<bool> follows_damage{false};
void follow_damage(bool follows);
void follow_copy(const at::Tensor& to, const at::Tensor& from);  // one that was made with no op
// While it lives, what this thread runs is a part of a launch.
class Launching {
 public:
  explicit Launching(Writing place);
  ~Launching();

 private:
  const Writing outer_;
};
// Made before an op runs on host tensors, and finished with its results.
class FollowedOp {
 public:
  FollowedOp(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);
  ~FollowedOp() { abandon(); }
  void finish(c10::ArrayRef<c10::IValue> results);
  void abandon();

 private:
  AfterOp after_;
  bool is_outermost_ = false;
};

// downloads.cpp: bytes that have left the device, and reach the host's tensor when Python says so.
inline std::atomic<int> held_downloads{0};
class Download {
 public:
  Download(at::Tensor destination, at::Tensor data, Moment issued);
  ~Download();
  void land();
  const at::Tensor destination;
  const Moment issued;

 private:
  at::Tensor data_;
};

// aliases.cpp
at::Tensor tensor_on(c10::Storage storage, caffe2::TypeMeta dtype);
at::Tensor over(c10::Storage storage, const at::Tensor& like);
inline at::Tensor on_host(const at::Tensor& tensor) {
  return over(bytes_of(tensor.storage()), tensor);
}
c10::Storage copy_of(const c10::Storage& storage, size_t nbytes);
void resize_storage(const c10::Storage& storage, size_t nbytes);

// kernel.cpp
struct Traits {
  bool blocking = false;    // its result's shape or value is needed on the host
  bool contiguous = false;  // its new outputs are contiguous, whatever its inputs' strides
  bool tanh_form = false;
  bool keeps_format = false;  // of its first input
  bool copies = false;
  bool reads_pinned_late = false;
  // From ops/acceptance.py. They only say when to ask Python, which has the rules.
  uint64_t refused_dtypes = 0;  // a bit for each ScalarType
  bool limits_dimensions = false;
  bool falls_back = false;
  bool indexes = false;
  bool multiplies = false;
  bool takes_int32_indices = false;
};
inline std::atomic<bool> gelu_is_tanh{true};
inline std::atomic<bool> reports_syncs{false};
void launch(const c10::OperatorHandle& op, torch::jit::Stack* stack, const Traits& traits,
            std::function<void()> afterwards = nullptr);
void register_launch(const std::string& name, Traits traits);
void register_fallback();

// acceptance.cpp
constexpr int64_t kMaxDimensions = 8;
void check_and_launch(const c10::OperatorHandle& op, torch::jit::Stack* stack, const Traits& traits);

// structural.cpp: ops that make, move or relabel memory.
inline std::atomic<bool> check_views{false};
void register_view(const std::string& name);
void register_structural();

// groups.cpp
void watch_collective(const std::string& name);

// Takes a lock around fork, so that a child never inherits it held.
template <std::mutex& mutex>
bool guard_against_fork() {
  const auto unlock = [] { mutex.unlock(); };
  return pthread_atfork([] { mutex.lock(); }, unlock, unlock) == 0;
}

}  // namespace npu
