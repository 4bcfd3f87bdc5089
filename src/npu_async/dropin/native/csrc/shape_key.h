// A key for all that the shapes of an op's results can depend on, by which answers are remembered.
#pragma once

#include <c10/util/hash.h>

#include "boxed.h"

namespace npu {

using ShapeKey = c10::SmallVector<int64_t, 48>;

struct HashShapeKey {
  size_t operator()(const ShapeKey& key) const {
    return std::accumulate(key.begin(), key.end(), size_t{0}, c10::hash_combine);
  }
};

// Returns the op with its tensors' dtypes, sizes and strides, and its other arguments' values.
ShapeKey shape_key(const c10::OperatorHandle& op, Arguments arguments);

}  // namespace npu
