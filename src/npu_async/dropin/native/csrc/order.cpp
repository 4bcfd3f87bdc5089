// Holds the clocks that Python has worked out from the program's waits, for ops to look up.
#include "runtime.h"

namespace npu {
namespace {

std::mutex clock_mutex;
// It is taken within `uses_mutex` and `uploads_mutex`, so its guard has to be made before theirs.
const bool clock_fork_safe = guard_against_fork<clock_mutex>();
auto& lane_clocks = *new std::map<Lane, Clock>;  // never destroyed: ops run during exit too
auto& host_clock = *new Clock;
std::atomic<int64_t> last_tick{0};

// Returns whether the clock has reached the moment.
bool covers(const Clock& clock, Moment moment) {
  const auto found = clock.find(moment.lane);
  return found != clock.end() && moment.tick <= found->second;
}

// Advances a clock to all that the other has reached.
void join(Clock& clock, const Clock& other) {
  for (const auto& [lane, tick] : other) clock[lane] = std::max(clock[lane], tick);
}

}  // namespace

int64_t next_tick() { return ++last_tick; }

void set_clock(Lane lane, Clock clock) {
  std::lock_guard lock(clock_mutex);
  lane_clocks[lane] = std::move(clock);
}

Clock advance_host(const Clock& clock) {
  std::unique_lock lock(clock_mutex);
  join(host_clock, clock);
  const Clock advanced = host_clock;
  lock.unlock();
  settle_uploads();
  return advanced;
}

void note_host_waited(Lane lane) {
  {
    std::lock_guard lock(clock_mutex);
    join(host_clock, lane_clocks[lane]);
    host_clock[lane] = next_tick();
  }
  settle_uploads();
  if (held_downloads) core().deliver_arrived();
}

bool is_before(Moment moment, Lane lane) {
  if (moment.lane == lane) return true;
  std::lock_guard lock(clock_mutex);
  return covers(host_clock, moment) || covers(lane_clocks[lane], moment);
}

}  // namespace npu
