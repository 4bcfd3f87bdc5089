// Records each timed wait in the shared file, where the node's timekeeper finds it.
// The kernel's timers know nothing of a skip, so the timekeeper interrupts a wait that is due.
#pragma once
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

#include "shared.h"

#define SECOND INT64_C(1000000000)
#define LONGEST (INT64_MAX / 4)
#define NUDGE SIGURG  // ignored by default, so one that goes astray does no harm

static Shared *_Atomic shared;
static pthread_key_t own_waiter;
static __thread bool is_in_real_time;
static __thread int64_t timeouts;  // how many of the thread's waits in a row have timed out
static __thread int64_t cpu_at_last_wait;
static Waiter *_Atomic alarm_waiter;

static int64_t to_ns(const struct timespec *time) {
  return time->tv_sec > LONGEST / SECOND ? LONGEST : time->tv_sec * SECOND + time->tv_nsec;
}

static struct timespec to_timespec(int64_t ns) {
  return ns < 0 ? (struct timespec){0} : (struct timespec){ns / SECOND, ns % SECOND};
}

static int64_t timeval_to_ns(const struct timeval *time) {
  return to_ns(&(struct timespec){time->tv_sec, time->tv_usec * 1000});
}

static int64_t real_ns(clockid_t clock) {
  struct timespec now = {0};
  clock_gettime(clock, &now);
  return to_ns(&now);
}

// Returns how far the calling thread's clock is ahead of real time.
static int64_t skipped(void) { return is_in_real_time ? 0 : shared->skipped; }

static int signal_thread(int64_t process, int64_t thread, int number) {
  return syscall(SYS_tgkill, process, thread, number);
}

// Frees an entry whose thread has ended.
static void release(void *entry) {
  Waiter *waiter = entry;
  waiter->deadline = waiter->left = waiter->kind = 0;
  waiter->thread = 0;
}

// Takes a free entry, or else one of a thread that was killed. Returns NULL if there is neither.
static Waiter *claim(int64_t thread) {
  for (int64_t i = 0; i < 2 * MAX_WAITERS; i++) {
    Waiter *waiter = &shared->waiters[i % MAX_WAITERS];
    int64_t owner = waiter->thread;
    if (owner && (i < MAX_WAITERS || !signal_thread(waiter->process, owner, 0))) continue;
    if (!atomic_compare_exchange_strong(&waiter->thread, &owner, thread)) continue;
    waiter->deadline = 0;
    waiter->process = getpid();
    int64_t used = shared->waiters_used;
    while (used <= i && i < MAX_WAITERS)
      if (atomic_compare_exchange_weak(&shared->waiters_used, &used, i + 1)) break;
    return waiter;
  }
  return NULL;
}

// Returns the calling thread's entry, and claims one if it has none in this file.
static Waiter *this_thread(void) {
  Waiter *waiter = pthread_getspecific(own_waiter);
  if (waiter < shared->waiters || waiter >= shared->waiters + MAX_WAITERS)
    pthread_setspecific(own_waiter, waiter = claim(syscall(SYS_gettid)));
  return waiter;
}

// Takes the time that has been skipped since off the kernel's alarm, and records what is left.
static void update_alarm(void) {
  Waiter *waiter = alarm_waiter;
  struct itimerval timer;
  if (!waiter || getitimer(ITIMER_REAL, &timer)) return;
  int64_t now_skipped = shared->skipped;
  int64_t jump = now_skipped - atomic_exchange(&waiter->skipped, now_skipped);
  int64_t left = timeval_to_ns(&timer.it_value);
  if (left && jump) {
    left -= jump;
    if (left < 1000) {
      left = timeval_to_ns(&timer.it_interval);
      kill(getpid(), SIGALRM);
    }
    timer.it_value = (struct timeval){left / SECOND, left % SECOND / 1000};
    setitimer(ITIMER_REAL, &timer, NULL);
  }
  waiter->deadline = left ? real_ns(CLOCK_MONOTONIC) + now_skipped + left : 0;
}

// Handles the signal. Its other effect is that the wait in progress returns EINTR.
static void on_nudge(int number) {
  int error = errno;
  update_alarm();
  errno = error;
}

// Installs the handler and unblocks the signal, before each wait: the program may undo either.
static void accept_nudges(void) {
  struct sigaction action;
  sigaction(NUDGE, NULL, &action);
  if (action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN)
    sigaction(NUDGE, &(struct sigaction){.sa_handler = on_nudge}, NULL);
  sigset_t nudge;
  sigemptyset(&nudge);
  sigaddset(&nudge, NUDGE);
  pthread_sigmask(SIG_UNBLOCK, &nudge, NULL);
}

// Records a wait of this length. Returns its entry, or NULL if a skip does not concern it.
static Waiter *begin_wait(enum Kind kind, int64_t length) {
  Waiter *waiter = length <= 0 || is_in_real_time ? NULL : this_thread();
  if (!waiter) return NULL;
  accept_nudges();
  waiter->kind = kind;
  waiter->length = length;
  waiter->skipped = shared->skipped;
  waiter->timeouts = timeouts;
  waiter->work = real_ns(CLOCK_THREAD_CPUTIME_ID) - cpu_at_last_wait;
  waiter->deadline = real_ns(CLOCK_MONOTONIC) + waiter->skipped + length;
  return waiter;
}

static int64_t time_left(const Waiter *waiter) {
  return waiter->deadline - real_ns(CLOCK_MONOTONIC) - shared->skipped;
}

// Ends the record. Returns whether the wait was interrupted after its time, and so has timed out.
static bool end_wait(Waiter *waiter, bool has_timed_out, bool is_interrupted) {
  if (!waiter) return false;
  bool is_due = is_interrupted && time_left(waiter) <= 0;
  if (has_timed_out || is_due) timeouts++;
  else if (!is_interrupted) timeouts = 0;
  cpu_at_last_wait = real_ns(CLOCK_THREAD_CPUTIME_ID);
  waiter->left = real_ns(CLOCK_MONOTONIC);
  waiter->deadline = 0;
  return is_due;
}
