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

template <class Answer>
using AnswersByShapes = std::unordered_map<ShapeKey, Answer, HashShapeKey>;

// A job whose shapes never repeat would otherwise fill the host with answers.
constexpr size_t kMostAnswers = 1 << 14;

// Returns the answer that is known for the key, or else asks for it and keeps it.
template <class Answer, class Ask>
Answer remembered_answer(AnswersByShapes<Answer>& known, std::mutex& mutex, ShapeKey key,
                         Ask&& ask) {
  {
    std::lock_guard lock(mutex);
    if (const auto found = known.find(key); found != known.end()) return found->second;
  }
  // The lock is not held meanwhile, since Python may be waiting for it on another thread.
  const Answer answer = ask();
  std::lock_guard lock(mutex);
  if (known.size() == kMostAnswers) known.clear();
  return known[std::move(key)] = answer;
}

}  // namespace npu
