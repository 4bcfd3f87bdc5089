// Gives large host storages pages of their own, which take no memory while they hold no values.
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <fstream>
#include <thread>

#include "shapes.h"

namespace npu {
namespace {

constexpr timespec kCpuTimeBetweenLooks{0, 20'000'000};
constexpr int64_t kGrowthBeforeDropping = 32 << 20;

struct Pages {
  size_t nbytes;
  bool is_shared;
  bool holds_values = true;
};

std::mutex pages_mutex;
const bool pages_fork_safe = guard_against_fork<pages_mutex>();
auto& mapped_pages = *new ska::flat_hash_map<void*, Pages>;  // never destroyed: frees follow exit
pid_t process_with_dropper = 0;
thread_local size_t refused_from = SIZE_MAX;
thread_local bool has_refused = false;

void drop(void* data, const Pages& pages) {
  madvise(data, pages.nbytes, pages.is_shared ? MADV_REMOVE : MADV_DONTNEED);
}

int64_t resident_bytes() {
  int64_t total = 0, resident = 0;
  std::ifstream("/proc/self/statm") >> total >> resident;
  return resident * sysconf(_SC_PAGESIZE);
}

// Drops what has been written with no op, as by an optimizer in C++ or a read from a file.
// It sleeps on the process's CPU time, so that it never wakes a job that is at rest.
void keep_dropping_pages() {
  sigset_t signals;
  sigfillset(&signals);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  pthread_setname_np(pthread_self(), "npu_async_pages");
  int64_t least = resident_bytes();
  for (;;) {
    clock_nanosleep(CLOCK_PROCESS_CPUTIME_ID, 0, &kCpuTimeBetweenLooks, nullptr);
    const int64_t resident = resident_bytes();
    least = std::min(least, resident);
    if (resident - least < kGrowthBeforeDropping) continue;
    std::lock_guard lock(pages_mutex);
    for (const auto& [data, pages] : mapped_pages) {
      if (!pages.holds_values) drop(data, pages);
    }
    least = resident_bytes();
  }
}

void* map_pages(size_t nbytes) {
  constexpr int kFlags = MAP_ANONYMOUS | MAP_NORESERVE, kAccess = PROT_READ | PROT_WRITE;
  Pages pages{nbytes, /*is_shared=*/false};
  void* data = mmap(nullptr, nbytes, kAccess, kFlags | MAP_PRIVATE, -1, 0);
  if (data == MAP_FAILED) {  // `ulimit -d` counts only private mappings
    pages.is_shared = true;
    data = mmap(nullptr, nbytes, kAccess, kFlags | MAP_SHARED, -1, 0);
  }
  TORCH_CHECK(data != MAP_FAILED, "npu_async: the host cannot map ", nbytes, " bytes");
  // Native code that goes through gigabytes would spend most of its time on small pages' faults.
  if (nbytes >= kGrowthBeforeDropping) madvise(data, nbytes, MADV_HUGEPAGE);
  std::lock_guard lock(pages_mutex);
  mapped_pages[data] = pages;
  return data;
}

// Returns false if the memory is not pages of its own.
bool unmap_pages(void* data) {
  static const uintptr_t page_size = sysconf(_SC_PAGESIZE);
  if (reinterpret_cast<uintptr_t>(data) % page_size) return false;
  std::unique_lock lock(pages_mutex);
  const auto found = mapped_pages.find(data);
  if (found == mapped_pages.end()) return false;
  const size_t nbytes = found->second.nbytes;
  mapped_pages.erase(found);
  lock.unlock();
  munmap(data, nbytes);
  return true;
}

struct HostAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t nbytes) override {
    if (nbytes >= refused_from) {
      has_refused = true;
      throw std::bad_alloc();
    }
    void* data = allocate_on_host(nbytes);
    return {data, data, free_on_host, c10::kCPU};
  }
  c10::DeleterFnPtr raw_deleter() const override { return free_on_host; }
  void copy_data(void* to, const void* from, size_t count) const override {
    default_copy_data(to, from, count);
  }
};

}  // namespace

void replace_cpu_allocator() { c10::SetCPUAllocator(new HostAllocator, /*priority=*/1); }

void* allocate_on_host(size_t nbytes) {
  const bool may_be_large = runs_by_shapes && nbytes && int64_t(nbytes) >= size_limits.floats;
  return may_be_large ? map_pages(nbytes) : c10::alloc_cpu(nbytes);
}

void free_on_host(void* data) {
  if (!unmap_pages(data)) c10::free_cpu(data);
}

void set_holds_values(void* data, bool holds_values) {
  std::lock_guard lock(pages_mutex);
  const auto found = mapped_pages.find(data);
  if (found == mapped_pages.end()) return;
  found->second.holds_values = holds_values;
  if (holds_values) return;
  drop(data, found->second);
  if (std::exchange(process_with_dropper, getpid()) != getpid()) {
    std::thread(keep_dropping_pages).detach();
  }
}

AllocationLimit::AllocationLimit(size_t nbytes) {
  refused_from = nbytes;
  has_refused = false;
}

AllocationLimit::~AllocationLimit() { refused_from = SIZE_MAX; }

bool AllocationLimit::was_met() const { return has_refused; }

}  // namespace npu
