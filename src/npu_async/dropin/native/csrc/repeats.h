// By shapes, remembers the results of calls that compute with integers, by their arguments' values.
// Routing that is made up is the same in every layer, and sorting it takes most of a layer's time.
#pragma once

#include "shape_key.h"
#include "shapes.h"

namespace npu {

// A call of an op whose results depend on nothing but its arguments.
class RepeatableCall {
 public:
  // Returns nothing if the arguments cannot be compared, or if they are too large to keep.
  static std::optional<RepeatableCall> of(const c10::OperatorHandle& op, Arguments arguments);

  // Does to the arguments what an equal call did before, and returns copies of its results.
  std::optional<Stack> repeat() const;
  // Keeps the outcome of this call, which has just run.
  void remember(Arguments results) const;
  // Returns how many bytes with values the call reads.
  size_t bytes_read() const { return bytes_read_; }

 private:
  bool add_argument(const c10::IValue& value, const c10::Argument& formal);
  bool add_tensor(const at::Tensor& tensor, const c10::Argument& formal);

  ShapeKey key_;
  std::vector<std::string_view> read_;
  size_t bytes_read_ = 0;
  Tensors written_;
  bool returns_written_ = false;  // as an op with `out=` does
};

}  // namespace npu
