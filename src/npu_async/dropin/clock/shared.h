// The file that a node's processes share. `shared.py` has the same layout.
#pragma once
#include <stdint.h>

enum { MAX_WAITERS = 8192, MAX_SKIPS = 1 << 20 };
enum Kind { TIMEOUT = 1, SLEEP, ALARM, REAL_TIME };

// A thread that has made a timed wait, or a process's alarm. Times are in nanoseconds.
typedef struct {
  _Atomic int64_t thread;    // 0 if the entry is free
  _Atomic int64_t process;
  _Atomic int64_t kind;
  _Atomic int64_t deadline;  // on the job's monotonic clock; 0 unless it is waiting
  _Atomic int64_t length;    // of the wait
  _Atomic int64_t skipped;   // the time that had been skipped when the wait began
  _Atomic int64_t timeouts;  // how many waits in a row have timed out before this one
  _Atomic int64_t work;      // the CPU time that it has used since its last wait
  _Atomic int64_t left;      // when its last wait ended, on the real monotonic clock
} Waiter;

// Records one skip: when it was made, and the total that had been skipped from then on.
typedef struct {
  int64_t at;  // on the real wall clock
  int64_t skipped;
} Skip;

typedef struct {
  _Atomic int64_t skipped;
  _Atomic int64_t waiters_used;
  _Atomic int64_t skips_used;
  Waiter waiters[MAX_WAITERS];
  Skip skips[MAX_SKIPS];
} Shared;
