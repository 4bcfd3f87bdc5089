// Running by shapes: which storages have values, and the kernel for ops on those that have none.
#pragma once

#include "boxed.h"

namespace npu {

// It is set once, as torch_npu is imported in a job that runs by shapes.
inline std::atomic<bool> runs_by_shapes{false};
inline SizeLimits size_limits;

// host_memory.cpp
void replace_cpu_allocator();
// Returns host memory. By shapes, a large request gets pages that cost nothing until written.
void* allocate_on_host(size_t nbytes);
void free_on_host(void* data);
// Makes the pages of a large request read as zeros, since they may have served another before.
void clear_pages(void* data);
// Says whether the pages that start there hold values. Those that do not are given back to the
// system, now and whenever native code has written them.
void set_holds_values(void* data, bool holds_values);
// Makes this thread's requests for so many bytes or more throw, for as long as the object lives.
class AllocationLimit {
 public:
  explicit AllocationLimit(size_t nbytes);
  ~AllocationLimit();
  bool was_met() const;
};

// storage_state.cpp
// The enum of the same name in ops/values.py says what each means.
enum class Values { kKnown, kStandIn, kAbsent };
struct StorageState {
  Values values = Values::kKnown;
  bool is_zero = false;  // each absent element stands for zero, and not for one
  // It holds floats that were made from integers alone, as a program makes them to count or sort.
  bool is_from_integers = false;
};
// These take a host storage or a host tensor. A device's bytes are such a storage.
StorageState state_of(const c10::Storage& bytes);
void set_state(const c10::Storage& bytes, StorageState state);
StorageState state_of(const at::Tensor& tensor);
bool is_absent(const at::Tensor& tensor);
bool covers_its_storage(const at::Tensor& tensor);
// Notes that the tensor has been written. The rest of its storage stays as unknown as it was.
void note_written(const at::Tensor& tensor, StorageState state);
// Returns whether a tensor is too large to have values.
bool is_large(int64_t nbytes, c10::ScalarType dtype, int64_t dimensions = 1,
              bool is_from_integers = false);
bool is_large(const at::Tensor& tensor, bool is_from_integers = false);
// Overwrites the tensor with unknown values. Only a small one is filled with stand-ins.
void make_unknown(const at::Tensor& tensor, bool is_zero);
// Fills an absent storage with its stand-in, so that it can be computed with.
void fill_with_stand_ins(const at::Tensor& tensor);

// shapes.cpp
// While this is above zero, the thread's ops on the host are computed whatever their size.
inline thread_local int computing_depth = 0;
// What the emulator reads on behalf of an op is not a read by the program.
inline thread_local bool is_within_an_op = false;
struct Computing {
  Computing() { ++computing_depth; }
  ~Computing() { --computing_depth; }
};
// Runs an op on host tensors as `run_cpu_kernel` does, but computes only what is small.
void run_by_shapes(const c10::OperatorHandle& op, Stack& stack);
// Has the op go by shapes on the host too, where the program calls it on CPU tensors.
void register_on_host(const std::string& name);

// predictions.cpp
// Asks Python what the call gives by shapes, and remembers the answer if it lasts.
std::shared_ptr<const Prediction> new_prediction(const c10::OperatorHandle& op,
                                                 Arguments arguments);
// Returns nothing for a call whose prediction has not been remembered.
std::shared_ptr<const Prediction> remembered_prediction(const c10::OperatorHandle& op,
                                                        Arguments arguments);
// Remembers the results of a call that has run as the prediction for its like.
void remember_results(const c10::OperatorHandle& op, Arguments arguments, Arguments results);
// Gives a tensor that the op writes the predicted shape. Only an `out=` argument can lack it.
void resize_as_predicted(const at::Tensor& tensor, const Ints& sizes, const Ints& strides);
// Makes the tensors that the op writes unknown, and returns its results.
Stack results_from(const Prediction& prediction, const c10::OperatorHandle& op, Arguments arguments,
                   const OpFacts& facts);

}  // namespace npu
