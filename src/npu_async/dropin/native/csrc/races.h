// The mechanism of the check for races. Python says what orders two uses, and what is a race.
#pragma once

#include <mutex>

#include "hooks.h"

namespace npu {

struct Block;
inline std::atomic<int64_t> last_block{0};  // the id of the newest

// order.cpp
using Clock = std::map<Lane, int64_t>;  // each lane's latest tick that is sure to be over
constexpr Lane kHost{-1, -1};
struct Moment {
  Lane lane;
  int64_t tick;
};
int64_t next_tick();
void set_clock(Lane lane, Clock clock);
Clock advance_host(const Clock& clock);  // returns all that the host has waited for
void note_host_waited(Lane lane);        // within an op, which Python may never hear of
bool is_before(Moment moment, Lane lane);  // before the lane's next op

// uses.cpp
struct Use {
  Moment at;
  int64_t block, start, end;  // these and `steps` are a `Span`
  Ints steps;
  const std::string *name, *source;  // the source is null if it was not looked for
  bool writes;
  bool was_freed = false;  // its block has since gone to another tensor
};
using Uses = c10::SmallVector<Use, 2>;
using Suspects = std::vector<std::pair<Use, Use>>;
inline std::mutex uses_mutex;  // held for `add_use` and `note_recorded`
void add_use(Uses& uses, Use&& use, bool outlasts_the_call, Suspects& suspects);
void note_recorded(Block& block, Lane lane);  // once freed, it is kept until that lane has caught up
void keep_uses_of_freed(Block& block);
void inherit_uses(Block& block);

// uploads.cpp
inline std::mutex uploads_mutex;
void watch_upload(const at::Tensor& source, const Use& use);
void settle_uploads();  // those that the host has waited for
void write_past_uploads(const Use& use, c10::function_ref<void()> write);  // it is not the host's
// Compares up to `max_bytes` now, and returns whether any of those is still unchanged.
bool blame_changed_uploads(const Source& writer, int64_t max_bytes);

// accesses.cpp
inline std::atomic<bool> logs_accesses{false};
inline std::atomic<int> ignores_accesses{0};

// What one op, one work or one call of the host reads and writes.
class Accesses {
 public:
  // Unless it is blocking, the name must last as long as the process does.
  Accesses(const std::string& name, Lane lane, bool blocking, bool with_pinned);
  Accesses(const std::string& name, Moment at, const Source& source);
  ~Accesses();  // an op that raises has used nothing
  void add(const at::Tensor& tensor, bool writes);
  // Returns whether the op's results are undefined, since it reads what a racing op writes.
  bool add_arguments(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments);
  void add_results(c10::ArrayRef<c10::IValue> results);
  void finish();

 private:
  bool judge();

  const std::string *name_, *source_ = nullptr;
  Moment at_;
  const int64_t last_block_before_ = last_block;
  bool blocking_ = false, with_pinned_ = false, is_work_ = false;
  c10::ArrayRef<c10::IValue> unfinished_arguments_;
  Suspects suspects_;
  std::vector<std::pair<at::Tensor, Use>> uploaded_;
  std::vector<Span> reads_, writes_;  // for the log
};

DescribedUse describe_use(const Use& use);
std::optional<Use> use_of_pinned(const at::Tensor& tensor);  // only its span is set
void make_undefined(std::vector<c10::IValue>& results);
void forget_pinned_uses(int64_t id);
void place_work(int64_t work, Lane lane, Clock clock);
void note_work(int64_t work, const std::string& name, const Source& source, const Tensors& reads,
               const Tensors& writes);
void note_host_read(const std::string& name, const at::Tensor& tensor);
void find_lines_of(int64_t ops);  // the next so many, as that costs each a call into Python
void start_logging_accesses();

}  // namespace npu
