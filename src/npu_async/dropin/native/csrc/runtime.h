// The native backend holds mechanism only. Every rule is Python's, reached through hooks.h.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <map>
#include <shared_mutex>

#include "compat.h"
#include "hooks.h"
#include "races.h"

namespace npu {

constexpr auto kNpu = c10::DeviceType::PrivateUse1;
constexpr int kMaxDevices = 64;
using torch::jit::Stack;

inline bool is_on_npu(const at::Tensor& tensor) { return tensor.is_privateuseone(); }

// Returns the dispatch keys to leave out while a CPU kernel runs. What the kernel calls in turn
// must not be recorded, cast or traced a second time.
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
// Returns the index, or the thread's device for -1. Starts the runtime, and throws for a bad index.
c10::DeviceIndex checked_index(c10::DeviceIndex index);
c10::DeviceIndex current_device();
int64_t current_stream(c10::DeviceIndex device);
// Returns whether this thread is running a future's callback on that lane.
bool is_of_a_callback(Lane lane);
void note_chosen_device(c10::DeviceIndex device);
void note_allocation_on(c10::DeviceIndex device);
// Events and works are numbers on this side, so that dropping one needs no GIL.
int64_t new_handle();
void drop_handle(int64_t handle);
Ints take_dropped_handles();
// While this is set, recording an event makes the event stand for the work with this handle.
inline thread_local int64_t event_stands_for = 0;

// generator.cpp
const at::Generator& default_generator(c10::DeviceIndex device);
at::Generator new_generator(c10::DeviceIndex device);
// Gives a random op's seed. That of a captured op is another in each replay.
using Seed = std::function<uint64_t()>;
// Advances the generator, or the device's default one, and returns a seed for one random op.
Seed draw_seed(const std::optional<at::Generator>& generator, c10::DeviceIndex device);

// gate.cpp: Python says which streams are free, and for how many ops that will hold.
void open_gate(const std::vector<Lane>& streams, int64_t ops);
// Counts an op and returns true, if it may run now without a call into Python.
bool pass_gate(int64_t device, int64_t stream);
// Returns how many ops have passed on each stream since the gate was opened.
std::vector<StreamCount> close_gate();

// memory.cpp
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
  // The lender is set if the block is a part of another. Its id is then 0: as upstream, the
  // allocator does not know it, and it is never marked unsafe.
  c10::Storage lender;
  int64_t lender_id = 0, lender_offset = 0;
  bool is_lent = false;
  bool is_shared = false;
  Uses uses;
  std::vector<Lane> recorded_on;  // by `record_stream`, or by a collective
};
// A block in a private pool gets that pool's bytes, and with `has_contents` a copy of those made.
c10::DataPtr new_block(c10::DeviceIndex device, int64_t nbytes, int64_t itemsize, int64_t padding,
                       c10::function_ref<c10::Storage()> make_bytes, bool has_contents = true);
// Has Python told of the line at which each of these blocks is freed, or with none of no more.
void watch_frees(const std::optional<Ints>& blocks);
// Returns a tensor over the same bytes that does not keep their block allocated.
at::Tensor weak_alias(const at::Tensor& tensor);
inline std::atomic<int64_t> least_traced_bytes{INT64_MAX};
c10::DataPtr foreign_block(c10::Storage bytes, c10::DeviceIndex device);
// Moves the storage's pointer to `data`, and keeps its block.
void point_at(const c10::Storage& storage, void* data);
// Makes the storage a part of the lender's, from `offset` bytes on.
void point_into(const c10::Storage& storage, const c10::Storage& lender, int64_t offset);
// Returns the block that owns the storage's bytes, and where they start in it.
BlockPlace place_of(const c10::Storage& storage);
// Returns a pointer to the storage's bytes that keeps the storage alive.
c10::DataPtr reference_to(const c10::Storage& storage);
// Returns the same view over the lender's bytes if the tensor's are lent, and else the tensor.
at::Tensor in_owner(const at::Tensor& on_host);
c10::Allocator* device_allocator();
void record_on_stream(const c10::DataPtr& data, c10::Stream stream);
Block* block_of(const c10::Storage& storage);
// Makes a new block of host bytes that exist already, such as a CPU kernel's result.
c10::DataPtr own(c10::Storage bytes, c10::DeviceIndex device, int64_t itemsize,
                 bool has_contents = true);
c10::Storage zeroed_bytes(size_t nbytes);
c10::Storage host_bytes(size_t nbytes, c10::DataPtr data);
// Returns the CPU storage that holds a device storage's bytes.
c10::Storage bytes_of(const c10::Storage& storage);
std::optional<c10::Storage> bytes_of_block(int64_t id);
// Returns the address and the size of each live block's bytes.
std::vector<std::pair<uintptr_t, size_t>> live_spans();
// Returns the allocations and frees that Python has yet to hear of.
std::vector<PackedBlocks> take_notes();
// Says what is sure to fit on the device, counted from the last time that the notes were taken.
void set_allowance(int device, const Allowance& allowance);
void set_block_rounding(BlockRounding rounding);
// Returns the size to which the allocator rounds a request.
int64_t rounded_size(int64_t nbytes);

// segments.cpp: the bytes of private pools.
// Returns a storage over bytes that someone else owns.
c10::Storage bytes_at(uintptr_t address, size_t nbytes);
struct Segment : std::enable_shared_from_this<Segment> {
  explicit Segment(c10::Storage bytes) : bytes(std::move(bytes)) {}
  // Returns a storage over a part of the bytes, which keeps all of them alive.
  c10::Storage slice(int64_t offset, int64_t nbytes, bool is_captured);
  // Gives the pages of what `zeroed_bytes` has mapped back to the host. They then read as zeros.
  void discard_pages();

  const c10::Storage bytes;
  const int64_t id = new_handle() + (int64_t{1} << 48);  // which no block has
  std::atomic<int64_t> used_bytes{0};                    // up to the end of any slice so far
  Uses uses;  // of the blocks that a capture has allocated, which replays use after their frees
};
struct Slice {
  std::shared_ptr<Segment> segment;
  int64_t offset;
  bool is_captured;
  bool is_first_use;  // of its bytes, so that nothing can be using them still
};
// Returns where a block's bytes lie in a private pool, or null if they are its own.
const Slice* slice_of(const c10::Storage& bytes);

// formats.cpp
inline std::atomic<bool> internal_formats_allowed{false};
// Writes the tensor's sizes, strides and dtype into its block's descriptor.
void describe(const at::TensorBase& tensor);
// Puts the storage in a base format if the tensor has grown into its padding.
void claim_padding(const at::Tensor& tensor);
// Returns the tensor's block if the tensor is the whole of a storage in an internal format.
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

// words.cpp
uint64_t load_word(uintptr_t word);
bool replace_word(uintptr_t word, uint64_t expected, uint64_t desired);
void wake_futex(uintptr_t address);
void await_futex(uintptr_t address, int64_t nanoseconds);

// pinned.cpp
c10::Allocator* pinned_allocator();
void pin(const void* data, size_t nbytes);
void unpin(const void* data);
struct PinnedPlace {
  int64_t buffer, offset;
};
// Returns the id of the pinned buffer that holds this byte and its offset there, if one does.
std::optional<PinnedPlace> pinned_place(const void* data);
inline bool is_pinned(const void* data) { return pinned_place(data).has_value(); }
// Returns an alias that keeps the tensor's pinned buffer even if its storage is resized. It is
// undefined for a tensor whose bytes are not the pinned allocator's.
at::Tensor keeping_its_buffer(const at::Tensor& tensor);

// pinned_counts.cpp
void count_pinned_allocation(const void* data, size_t nbytes);
void count_pinned_free(const void* data);
void empty_pinned_cache();
using PinnedCounts = std::map<std::string, std::map<std::string, int64_t>>;
PinnedCounts pinned_counts();
void reset_pinned_peaks();
void reset_pinned_totals();

// damage.cpp
enum class Writing { kHostByItself, kDevice, kHostFromDevice };
using AfterOp = std::function<void(c10::ArrayRef<c10::IValue> results)>;
inline auto& before_followed_op =
    *new std::function<AfterOp(const c10::OperatorHandle&, c10::ArrayRef<c10::IValue>, Writing)>;
inline std::atomic<bool> follows_damage{false};
void follow_damage(bool follows);
// Shows Python a copy that was made with no op.
void follow_copy(const at::Tensor& to, const at::Tensor& from);
// Marks what this thread runs as a part of a launch, for as long as the object lives.
class Launching {
 public:
  explicit Launching(Writing place);
  ~Launching();

 private:
  const Writing outer_;
};
// Shows Python one op on host tensors. It is made before the op runs, and finished afterwards.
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

// downloads.cpp
inline std::atomic<int> held_downloads{0};
// Holds bytes that have left the device, until Python has them delivered to the host's tensor.
class Download {
 public:
  Download(at::Tensor destination, at::Tensor data, Moment issued);
  ~Download();
  void deliver();
  const at::Tensor destination;
  const Moment issued;

 private:
  at::Tensor data_;
};

// aliases.cpp
// Returns an empty tensor on the storage.
at::Tensor tensor_on(c10::Storage storage, caffe2::TypeMeta dtype);
// Returns a flat tensor over the first so many bytes of a storage.
at::Tensor leading_bytes(c10::Storage storage, size_t count);
// Returns a tensor over the storage that has the dtype, shape, strides and offset of `like`.
at::Tensor over(c10::Storage storage, const at::Tensor& like);
// Returns a CPU tensor over the bytes of a device tensor.
inline at::Tensor on_host(const at::Tensor& tensor) {
  return over(bytes_of(tensor.storage()), tensor);
}
c10::Storage copy_of(const c10::Storage& storage, size_t nbytes);
void resize_storage(const c10::Storage& storage, size_t nbytes);

// overruns.cpp
// Returns whether the tensor has elements beyond the end of its storage.
bool overruns_its_storage(const at::Tensor& tensor);
Tensors overrunning_among(Arguments arguments);
// Puts each fresh tensor in the place of the former one, in the last `count` values of the stack.
void replace_tensors(Stack& stack, size_t count, const Tensors& former, const Tensors& fresh);

// call.cpp
// Returns the device of the first or the last device tensor, or else that of a device argument.
// It is -1 if the call names none.
c10::DeviceIndex device_of_call(Arguments arguments, bool takes_the_last);

// kernel.cpp
// The first five are a `Ruling`'s, and the others are set by a copy.
struct LaunchOptions {
  bool blocking = false;
  int64_t packs_above = INT64_MAX;
  bool keeps_format = false;
  bool checks_indices_late = false;
  bool may_need_workspace = false;
  bool copies = false;
  bool reads_pinned_late = false;  // it uses a pinned buffer when it runs, and not at the call
  at::Tensor download;  // the pinned tensor that gets a copy's result once the host has waited
};
inline std::atomic<bool> reports_syncs{false};
inline std::atomic<bool> saturates{false};  // Python then sees what each op has computed
// Replaces the op's arguments on the stack by its results.
void launch(const c10::OperatorHandle& op, Stack* stack, const LaunchOptions& options);
// Has the op's stream run `body`, whose BadIndex is then an error of the device.
void queue_on_stream(const IssuedOp& op, std::function<void()> body, int64_t new_bytes);
// If the op is a download that has run, holds its `staged` result back for the host.
void hold_download(const LaunchOptions& options, const at::Tensor& staged, Moment issued);
void register_launch(const std::string& name);
void register_fallback();

// rulings.cpp
using Mechanism = std::function<void(const c10::OperatorHandle&, Stack*, const Ruling&)>;
inline thread_local bool is_within_a_memory_op = false;
// Throws if the op table refuses the call, and else adjusts its arguments as the table says.
const Ruling& apply_rules(const c10::OperatorHandle& op, Stack& stack);
LaunchOptions options_of(const Ruling& ruling);
// Returns a kernel that applies the rules, and then has the mechanism run the op.
torch::CppFunction ruled(Mechanism mechanism);
void register_steps(const std::string& name);
// Makes each call ask Python again, after a setting has changed.
void forget_rulings();

// structural.cpp: ops that make, move or relabel memory.
inline std::atomic<bool> check_views{false};
torch::Library& library_for(c10::DispatchKey key);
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
