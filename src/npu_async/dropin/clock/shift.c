// Puts a process on the job's clock: real time plus the time that the job has skipped.
//
// It changes the calls of Python and its standard library, the wait of torch's store, and the
// sleeps of other programs. Native libraries keep real time: they can hand a deadline straight to
// the kernel, and would oversleep by the whole skip if they had read it from a shifted clock.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <semaphore.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/select.h>
#include <sys/stat.h>

#include "rebind.h"
#include "waiters.h"

#define MILLISECOND (SECOND / 1000)
#define EXPORTED __attribute__((visibility("default")))

// Only a Python that was built with glibc 2.30 or newer calls it.
extern int sem_clockwait(sem_t *, clockid_t, const struct timespec *) __attribute__((weak));

// Clocks.

// Returns whether the clock measures passing time, as opposed to CPU time.
static bool is_shifted(clockid_t clock) {
  return clock >= 0 && clock != CLOCK_PROCESS_CPUTIME_ID && clock != CLOCK_THREAD_CPUTIME_ID;
}

static int job_clock_gettime(clockid_t clock, struct timespec *now) {
  int result = clock_gettime(clock, now);
  if (!result && is_shifted(clock)) *now = to_timespec(to_ns(now) + skipped());
  return result;
}

static int job_gettimeofday(struct timeval *now, void *zone) {
  int64_t ns = real_ns(CLOCK_REALTIME) + skipped();
  *now = (struct timeval){ns / SECOND, ns % SECOND / 1000};
  return 0;
}

static time_t job_time(time_t *copy) {
  time_t now = (real_ns(CLOCK_REALTIME) + skipped()) / SECOND;
  if (copy) *copy = now;
  return now;
}

// Moves a file's time by what had been skipped when it was written, or after a skip every
// heartbeat file would look stale. One in the future was set from the job's clock already.
static void shift_file_time(struct timespec *time) {
  int64_t at = to_ns(time), low = 0, high = shared->skips_used;
  if (at > real_ns(CLOCK_REALTIME)) return;
  while (low < high) {
    int64_t middle = (low + high) / 2;
    if (shared->skips[middle].at <= at) low = middle + 1;
    else high = middle;
  }
  if (low) *time = to_timespec(at + shared->skips[low - 1].skipped);
}

// Shifts the times that a call of the `stat` family has read, and returns that call's result.
static int with_job_times(int result, struct stat *status) {
  if (!result && skipped()) {
    shift_file_time(&status->st_mtim);
    shift_file_time(&status->st_ctim);
  }
  return result;
}

static int job_stat(const char *path, struct stat *status) {
  return with_job_times(stat(path, status), status);
}

static int job_lstat(const char *path, struct stat *status) {
  return with_job_times(lstat(path, status), status);
}

static int job_fstat(int file, struct stat *status) {
  return with_job_times(fstat(file, status), status);
}

// A Python that was built with glibc 2.32 or older calls these three.
static int job_xstat(int version, const char *path, struct stat *status) {
  return job_stat(path, status);
}

static int job_lxstat(int version, const char *path, struct stat *status) {
  return job_lstat(path, status);
}

static int job_fxstat(int version, int file, struct stat *status) {
  return job_fstat(file, status);
}

// Waits until a given time.

// Returns a deadline of the job's clock as the kernel's clock has it.
static struct timespec in_real_time(const struct timespec *deadline) {
  return to_timespec(to_ns(deadline) - skipped());
}

// Ends the record of a wait, and reports one that a skip has made due as timed out.
static int end_semaphore_wait(Waiter *waiter, int result) {
  if (end_wait(waiter, result && errno == ETIMEDOUT, result && errno == EINTR)) errno = ETIMEDOUT;
  return result;
}

static int job_sem_clockwait(sem_t *semaphore, clockid_t clock, const struct timespec *deadline) {
  struct timespec real = in_real_time(deadline);
  Waiter *waiter = begin_wait(TIMEOUT, to_ns(&real) - real_ns(clock));
  return end_semaphore_wait(waiter, sem_clockwait(semaphore, clock, &real));
}

static int job_sem_timedwait(sem_t *semaphore, const struct timespec *deadline) {
  struct timespec real = in_real_time(deadline);
  Waiter *waiter = begin_wait(TIMEOUT, to_ns(&real) - real_ns(CLOCK_REALTIME));
  return end_semaphore_wait(waiter, sem_timedwait(semaphore, &real));
}

// Python waits so only for the GIL, which is no timer of the program.
static int job_cond_timedwait(
    pthread_cond_t *condition, pthread_mutex_t *mutex, const struct timespec *deadline) {
  struct timespec real = in_real_time(deadline);
  return pthread_cond_timedwait(condition, mutex, &real);
}

// Waits of a given length.

static int job_clock_nanosleep(
    clockid_t clock, int flags, const struct timespec *time, struct timespec *left) {
  if (!is_shifted(clock)) return clock_nanosleep(clock, flags, time, left);
  bool is_deadline = flags & TIMER_ABSTIME;
  struct timespec real = is_deadline ? in_real_time(time) : *time;
  Waiter *waiter = begin_wait(SLEEP, is_deadline ? to_ns(&real) - real_ns(clock) : to_ns(&real));
  int error = clock_nanosleep(clock, flags, &real, left);
  if (waiter && left && error == EINTR && !is_deadline) *left = to_timespec(time_left(waiter));
  return end_wait(waiter, !error, error == EINTR) ? 0 : error;
}

static int job_nanosleep(const struct timespec *length, struct timespec *left) {
  int error = job_clock_nanosleep(CLOCK_MONOTONIC, 0, length, left);
  if (!error) return 0;
  errno = error;
  return -1;
}

// Ends the record of a wait, and reports one that a skip has made due as having nothing ready.
static int end_file_wait(Waiter *waiter, int ready) {
  return end_wait(waiter, !ready, ready < 0 && errno == EINTR) ? 0 : ready;
}

static int job_poll(struct pollfd *files, nfds_t count, int milliseconds) {
  Waiter *waiter = begin_wait(TIMEOUT, milliseconds * MILLISECOND);
  return end_file_wait(waiter, poll(files, count, milliseconds));
}

static int job_epoll_wait(int file, struct epoll_event *events, int count, int milliseconds) {
  Waiter *waiter = begin_wait(TIMEOUT, milliseconds * MILLISECOND);
  return end_file_wait(waiter, epoll_wait(file, events, count, milliseconds));
}

// Python 3.10 sleeps in a `select` of no files.
static int job_select(int count, fd_set *in, fd_set *out, fd_set *odd, struct timeval *length) {
  Waiter *waiter = begin_wait(count ? TIMEOUT : SLEEP, length ? timeval_to_ns(length) : 0);
  int ready = end_file_wait(waiter, select(count, in, out, odd, length));
  fd_set *sets[] = {in, out, odd};
  for (int i = 0; i < 3; i++)
    if (!ready && sets[i]) FD_ZERO(sets[i]);
  return ready;
}

// torch's store waits for an answer in a `poll` of one socket. After a timeout it reads its own
// clock once, and would wait again if that one reading were not past its deadline too.

static __thread int64_t lead_of_next_reading;

// Waits on the job's clock if it is the store's `poll`, and in real time if it is any other.
static int store_poll(struct pollfd *files, nfds_t count, int milliseconds) {
  if (count != 1 || files->events != POLLIN) return poll(files, count, milliseconds);
  int64_t skipped_before = skipped();
  int ready = job_poll(files, count, milliseconds);
  if (!ready) lead_of_next_reading = skipped() - skipped_before;
  return ready;
}

// Stands in for `steady_clock::now`. Only the reading after such a timeout includes the skip.
static int64_t torch_steady_now(void) {
  int64_t lead = lead_of_next_reading;
  lead_of_next_reading = 0;
  return real_ns(CLOCK_MONOTONIC) + lead;
}

// Alarms.

// Sets the timer, and records the alarm's deadline for the timekeeper.
static int job_setitimer(int which, const struct itimerval *timer, struct itimerval *old) {
  if (which != ITIMER_REAL) return setitimer(which, timer, old);
  if (!alarm_waiter && (alarm_waiter = claim(getpid()))) {
    alarm_waiter->kind = ALARM;
    alarm_waiter->skipped = shared->skipped;
    alarm_waiter->timeouts = 0;
  }
  accept_nudges();
  update_alarm();
  int result = setitimer(which, timer, old);
  update_alarm();
  return result;
}

static unsigned job_alarm(unsigned seconds) {
  struct itimerval timer = {.it_value = {seconds, 0}}, old = {0};
  job_setitimer(ITIMER_REAL, &timer, &old);
  return (timeval_to_ns(&old.it_value) + SECOND - 1) / SECOND;
}

// Which object gets which of them. `patches/table.py` lists the same symbols, with the reasons.

static void *job_dlopen(const char *path, int flags);

static const Hook OF_PYTHON[] = {
    {"clock_gettime", job_clock_gettime},
    {"gettimeofday", job_gettimeofday},
    {"time", job_time},
    {"stat64", job_stat},
    {"lstat64", job_lstat},
    {"fstat64", job_fstat},
    {"__xstat64", job_xstat},
    {"__lxstat64", job_lxstat},
    {"__fxstat64", job_fxstat},
    {"sem_clockwait", job_sem_clockwait},
    {"sem_timedwait", job_sem_timedwait},
    {"pthread_cond_timedwait", job_cond_timedwait},
    {"clock_nanosleep", job_clock_nanosleep},
    {"nanosleep", job_nanosleep},
    {"poll", job_poll},
    {"epoll_wait", job_epoll_wait},
    {"select", job_select},
    {"setitimer", job_setitimer},
    {"alarm", job_alarm},
    {0},
};
static const Hook OF_IMPORTS[] = {{"dlopen", job_dlopen}, {0}};
static const Hook OF_TORCH[] = {
    {"poll", store_poll},
    {"_ZNSt6chrono3_V212steady_clock3nowEv", torch_steady_now},
    {0},
};
static const Hook OF_OTHER_PROGRAMS[] = {{"nanosleep", job_nanosleep}, {0}};

static void *in_python;  // an address in the interpreter, if this process has one
static bool has_python, has_torch;  // whether each has been rebound

// Gives one loaded object its hooks. A result other than 0 ends `dl_iterate_phdr`.
static int rebind_object(struct dl_phdr_info *object, size_t size, void *unused) {
  if (!in_python) {
    rebind(object, OF_OTHER_PROGRAMS);
    return 1;  // only the program itself, which comes first
  }
  if (!has_python && holds(object, PT_LOAD, in_python))
    has_python = rebind(object, OF_PYTHON) && rebind(object, OF_IMPORTS);
  else if (!has_torch && strstr(object->dlpi_name, "/libtorch_cpu.so"))
    has_torch = rebind(object, OF_TORCH);
  else if (strstr(object->dlpi_name, "/lib-dynload/"))
    rebind(object, OF_PYTHON);
  return 0;
}

// Loads a library, and rebinds whatever has come with it.
static void *job_dlopen(const char *path, int flags) {
  void *library = dlopen(path, flags);
  if (library) dl_iterate_phdr(rebind_object, NULL);
  return library;
}

// Drops the parent's entries in a forked child, which must not write to them.
static void forget_parent(void) {
  pthread_setspecific(own_waiter, NULL);
  alarm_waiter = NULL;
  is_in_real_time = false;
  timeouts = 0;
}

// Puts this process on the clock of that file. Returns whether Python now keeps it.
EXPORTED bool npu_async_attach(const char *path) {
  static char attached[PATH_MAX];
  if (shared && !strcmp(path, attached)) return has_python;
  int file = open(path, O_RDWR | O_CLOEXEC);
  if (file < 0) return false;
  Shared *mapped = mmap(NULL, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  if (mapped == MAP_FAILED) return false;
  if (!shared) {
    pthread_key_create(&own_waiter, release);
    pthread_atfork(NULL, NULL, forget_parent);
  }
  alarm_waiter = NULL;
  shared = mapped;
  strncpy(attached, path, sizeof attached - 1);
  for (int64_t i = 0; i < mapped->waiters_used; i++)  // these are from before an `exec`
    if (mapped->waiters[i].thread && mapped->waiters[i].process == getpid())
      release(&mapped->waiters[i]);
  in_python = dlsym(RTLD_DEFAULT, "Py_Initialize");
  dl_iterate_phdr(rebind_object, NULL);
  return has_python;
}

// Sets whether the calling thread keeps real time, and returns whether it did.
EXPORTED bool npu_async_keep_real_time(bool is_real) {
  bool was_real = is_in_real_time;
  Waiter *waiter = shared ? this_thread() : NULL;
  if (waiter) waiter->kind = is_real ? REAL_TIME : TIMEOUT;
  is_in_real_time = is_real;
  return was_real;
}

// Interrupts a thread's timed wait, so that it looks at the job's clock.
EXPORTED void npu_async_nudge(int process, int thread) { signal_thread(process, thread, NUDGE); }

// A program that is started with this library in LD_PRELOAD attaches itself.
__attribute__((constructor)) static void attach_if_preloaded(void) {
  const char *path = getenv("NPU_ASYNC_CLOCK");
  if (path && dlsym(dlopen(NULL, RTLD_LAZY), "npu_async_attach")) npu_async_attach(path);
}
