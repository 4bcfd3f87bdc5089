// Changes and awaits words of memory that several processes have mapped.
#include <Python.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "runtime.h"

namespace npu {
namespace {

enum FutexState : uint32_t { kIdle, kWoken, kAwaited };

}  // namespace

uint64_t load_word(uintptr_t word) {
  return __atomic_load_n(reinterpret_cast<uint64_t*>(word), __ATOMIC_SEQ_CST);
}

bool replace_word(uintptr_t word, uint64_t expected, uint64_t desired) {
  return __atomic_compare_exchange_n(reinterpret_cast<uint64_t*>(word), &expected, desired,
                                     /*weak=*/false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
}

void wake_futex(uintptr_t address) {
  auto* futex = reinterpret_cast<uint32_t*>(address);
  if (__atomic_exchange_n(futex, kWoken, __ATOMIC_SEQ_CST) == kAwaited) {
    syscall(SYS_futex, futex, FUTEX_WAKE, 1, nullptr, nullptr, 0);
  }
}

// No guard takes the GIL back, since Python may end a daemon thread there, and a destructor that
// is unwound aborts the process.
void await_futex(uintptr_t address, int64_t nanoseconds) {
  auto* futex = reinterpret_cast<uint32_t*>(address);
  const timespec timeout{nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
  PyThreadState* thread = PyEval_SaveThread();
  uint32_t expected = kIdle;
  if (__atomic_compare_exchange_n(futex, &expected, kAwaited, /*weak=*/false, __ATOMIC_SEQ_CST,
                                  __ATOMIC_SEQ_CST)) {
    syscall(SYS_futex, futex, FUTEX_WAIT, kAwaited, &timeout, nullptr, 0);
  }
  __atomic_exchange_n(futex, kIdle, __ATOMIC_SEQ_CST);
  PyEval_RestoreThread(thread);
}

}  // namespace npu
