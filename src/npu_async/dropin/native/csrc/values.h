// The structs that cross between C++ and Python. Each has a twin of the same name in values.py.
#pragma once

#include <ATen/core/Tensor.h>

// Names a struct's twin, and lists the fields that cross, in the twin's order. A vector among them
// becomes a tuple. The struct must also be listed in module.cpp, which checks the names on import.
#define NPU_CROSSES_AS(twin, ...)                   \
  static constexpr char kTwin[] = #twin;            \
  static constexpr char kFields[] = #__VA_ARGS__;   \
  auto fields() { return std::tie(__VA_ARGS__); }   \
  auto fields() const { return std::tie(__VA_ARGS__); }

namespace npu {

using Ints = std::vector<int64_t>;
using Source = std::optional<std::string>;  // a line of the program
// A device and one of its streams, as a key of the clocks in checks/order.py. That module numbers
// the streams of communicators downwards from -1, so that they never meet the program's.
using Lane = std::pair<int64_t, int64_t>;

struct TensorMeta {
  int64_t block;
  std::string dtype;
  Ints shape;
  NPU_CROSSES_AS(TensorMeta, block, dtype, shape)
};

struct IssuedOp {
  std::string name;
  int64_t device, stream;
  std::vector<TensorMeta> tensors;
  int64_t destinations;
  std::optional<int64_t> graph;
  NPU_CROSSES_AS(IssuedOp, name, device, stream, tensors, destinations, graph)
};

// The next five are described in ops/rulings.py.
struct Operand {
  int64_t position;
  std::string device;
  c10::ScalarType dtype;
  int64_t dimensions;
  bool is_empty, is_contiguous;
  std::optional<int64_t> format;
  Ints shape;
  NPU_CROSSES_AS(Operand, position, device, dtype, dimensions, is_empty, is_contiguous, format,
                 shape)
};

struct Signature {
  std::string device;
  std::vector<Operand> operands;
  std::optional<c10::ScalarType> wanted_dtype;
  bool wants_channels_last = false, is_nested = false;
  NPU_CROSSES_AS(Signature, device, operands, wanted_dtype, wants_channels_last, is_nested)
};

struct Cast {
  int64_t position;
  c10::ScalarType dtype;
  NPU_CROSSES_AS(Cast, position, dtype)
};

struct TextArgument {
  int64_t position;
  std::string text;
  NPU_CROSSES_AS(TextArgument, position, text)
};

struct Ruling {
  std::vector<Cast> casts;
  std::vector<TextArgument> texts;
  std::optional<c10::ScalarType> result_dtype;
  bool waits;
  int64_t packs_above;
  bool keeps_format, checks_indices_late, may_need_workspace, keeps_its_arguments, is_lasting;
  NPU_CROSSES_AS(Ruling, casts, texts, result_dtype, waits, packs_above, keeps_format,
                 checks_indices_late, may_need_workspace, keeps_its_arguments, is_lasting)
};

// The next four are described in values.py.
struct SizeLimits {
  int64_t floats = INT64_MAX, integers = INT64_MAX, mask_dimensions = INT64_MAX;
  NPU_CROSSES_AS(SizeLimits, floats, integers, mask_dimensions)
};

struct OpFacts {
  bool overwrites, needs_true_values, checks_indices, gathers, runs_its_steps, works_by_list;
  bool is_worth_repeating;
  NPU_CROSSES_AS(OpFacts, overwrites, needs_true_values, checks_indices, gathers, runs_its_steps,
                 works_by_list, is_worth_repeating)
};

struct PredictedTensor {
  int64_t position;
  std::optional<c10::ScalarType> dtype;
  Ints sizes, strides;
  bool is_zero = false;
  std::optional<at::Tensor> stand_ins;
  NPU_CROSSES_AS(PredictedTensor, position, dtype, sizes, strides, is_zero, stand_ins)
};

struct Prediction {
  std::vector<PredictedTensor> written, results;
  std::optional<double> number;
  bool must_run = false, is_lasting = true;
  NPU_CROSSES_AS(Prediction, written, results, number, must_run, is_lasting)
};

struct StreamCount {
  int64_t device, stream, ops;
  NPU_CROSSES_AS(StreamCount, device, stream, ops)
};

struct OpTime {
  int64_t host_ns, device_ns;
  bool waits;
  NPU_CROSSES_AS(OpTime, host_ns, device_ns, waits)
};

struct StreamTimes {
  int64_t device, stream, count = 0, host_ns = 0, device_ns = 0, span_ns = 0;
  bool waits = false;
  std::optional<std::string> thread;
  NPU_CROSSES_AS(StreamTimes, device, stream, count, host_ns, device_ns, span_ns, waits, thread)
};

// The next two are described in events/inputs.py, the second as `BlockBatch`.
struct BlockRequest {
  int64_t nbytes, itemsize, stream, padding;
  auto operator<=>(const BlockRequest&) const = default;
  NPU_CROSSES_AS(BlockRequest, nbytes, itemsize, stream, padding)
};

struct PackedBlocks {
  int64_t device, first_block;
  std::vector<BlockRequest> requests;
  Ints changes;
  int64_t repeats;
  NPU_CROSSES_AS(PackedBlocks, device, first_block, requests, changes, repeats)
};

// The next two are described in device/allowance.py.
struct CachedRoom {
  int64_t stream, small, large;
  NPU_CROSSES_AS(CachedRoom, stream, small, large)
};

struct Allowance {
  std::vector<CachedRoom> cached;
  int64_t new_bytes = 0, small_size = 0, slack = 0;
  bool counts_on_cache = false;
  NPU_CROSSES_AS(Allowance, cached, new_bytes, small_size, slack, counts_on_cache)
};

struct Harvest {
  std::vector<StreamCount> passed;
  std::vector<PackedBlocks> blocks;
  Ints dropped_handles;
  std::vector<StreamTimes> times;
  NPU_CROSSES_AS(Harvest, passed, blocks, dropped_handles, times)
};

struct BlockPlace {
  int64_t block, offset;
  NPU_CROSSES_AS(BlockPlace, block, offset)
};

struct BlockRounding {
  int64_t padding = 0, step = 1;
  NPU_CROSSES_AS(BlockRounding, padding, step)
};

struct Descriptor {
  c10::DimVector sizes, strides;
  c10::ScalarType dtype = c10::ScalarType::Undefined;  // until a tensor has described it
  int64_t format = -1;                                 // that of a new tensor
  bool is_internal = false;
  NPU_CROSSES_AS(BlockDescriptor, sizes, strides, dtype, format, is_internal)
};

struct OpWorkspace {
  int64_t nbytes;
  bool is_apart;
  NPU_CROSSES_AS(OpWorkspace, nbytes, is_apart)
};

struct Span {
  int64_t block, start, end;
  Ints steps;
  NPU_CROSSES_AS(Span, block, start, end, steps)
};

struct DescribedUse {
  std::string op;
  Source source;
  Lane lane;
  Span span;
  bool writes, was_freed;
  NPU_CROSSES_AS(DescribedUse, op, source, lane, span, writes, was_freed)
};

}  // namespace npu
