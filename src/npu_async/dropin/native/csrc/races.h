// Declares the mechanism of the check for races.
// Python says what orders two uses, and what is a race.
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
// Lets the host wait for that clock, and returns all that the host has waited for.
Clock advance_host(const Clock& clock);
// Notes that the host has waited for a lane within an op, which Python may never hear of.
void note_host_waited(Lane lane);
// Returns whether the moment is sure to be over before the lane's next op.
bool is_before(Moment moment, Lane lane);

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
// Adds a use to a block's, and appends to `suspects` each old one that it may race with.
void add_use(Uses& uses, Use&& use, bool outlasts_the_call, Suspects& suspects);
// Notes that the block, once it is freed, is not reused until that lane has caught up.
void note_recorded(Block& block, Lane lane);
// Keeps those uses of a freed block that the allocator does not wait for.
void keep_uses_of_freed(Block& block);
// Gives a new block the kept uses of the freed one whose memory it would get.
void inherit_uses(Block& block);

// downloads.cpp
// Returns whether this is a download whose result the program has dropped without waiting for it.
// The caller holds `uses_mutex`.
bool is_abandoned_download(Moment issued);

// uploads.cpp
inline std::mutex uploads_mutex;
// Takes a digest of the pinned bytes that an upload reads, to compare when it is over.
void watch_upload(const at::Tensor& source, const Use& use);
// Ends the uploads that the host has waited for, and reports those whose buffers have changed.
void settle_uploads();
// Makes a write that no upload is to blame the host for, by first ending those that it meets.
void write_past_uploads(const Use& use, c10::function_ref<void()> write);
// Compares up to `max_bytes` now, and returns whether any of those is still unchanged.
bool blame_changed_uploads(const Source& writer, int64_t max_bytes);

// accesses.cpp
inline std::atomic<bool> logs_accesses{false};

// Collects and checks what one op, one work or one call of the host reads and writes.
class Accesses {
 public:
  // Unless it is blocking, the name must last as long as the process does.
  Accesses(const std::string& name, Lane lane, bool blocking, bool with_pinned);
  Accesses(const std::string& name, Moment at, const Source& source);
  // Takes back the uses of an op that has not finished, since one that raises has used nothing.
  ~Accesses();
  void add(const at::Tensor& tensor, bool writes);
  // Returns whether the op's results are undefined, since it reads what a racing op writes.
  bool add_arguments(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments);
  void add_results(c10::ArrayRef<c10::IValue> results);
  // Judges what is left, watches the uploads, and logs the accesses if that is wanted.
  void finish();
  // Asks Python about each suspect, and returns whether the op reads undefined data.
  bool judge();
  Moment moment() const { return at_; }

 private:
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
// Returns a use that has only its span set, if the tensor is in pinned memory.
std::optional<Use> use_of_pinned(const at::Tensor& tensor);
// Fills the floating-point results with NaN.
void make_undefined(std::vector<c10::IValue>& results);
void forget_pinned_uses(int64_t id);
void place_work(int64_t work, Lane lane, Clock clock);
void note_work(int64_t work, const std::string& name, const Source& source, const Tensors& reads,
               const Tensors& writes);
void note_host_read(const std::string& name, const at::Tensor& tensor);
// Has the program's line noted for the next so many ops, which costs each a call into Python.
void find_lines_of(int64_t ops);
void start_logging_accesses();

}  // namespace npu
