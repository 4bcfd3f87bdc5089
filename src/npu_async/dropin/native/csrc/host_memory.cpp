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
constexpr size_t kMostSpares = 128;
constexpr size_t kMostSpareBytesWithValues = 32 << 20;

struct Pages {
  size_t nbytes;
  bool is_shared;
  bool holds_values = true;
};

std::mutex pages_mutex;
const bool pages_fork_safe = guard_against_fork<pages_mutex>();
auto& mapped_pages = *new ska::flat_hash_map<void*, Pages>;  // never destroyed: frees follow exit
// Freed pages, oldest first. A layer asks for the sizes that the last one has freed, and mapping
// and first touching pages takes longer than most ops do.
auto& spares = *new std::vector<std::pair<void*, Pages>>;
size_t spare_bytes_with_values = 0;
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
    for (const auto& [data, pages] : spares) {
      if (!pages.holds_values) drop(data, pages);
    }
    least = resident_bytes();
  }
}

// The caller holds the lock.
std::pair<void*, Pages> take_out_spare(size_t position) {
  const auto spare = spares[position];
  spares.erase(spares.begin() + position);
  if (spare.second.holds_values) spare_bytes_with_values -= spare.second.nbytes;
  return spare;
}

// Returns freed pages of that size, or null. Those in memory are wasted on a predicted result.
void* reuse_pages(size_t nbytes) {
  const bool is_predicted = is_within_an_op && !computing_depth;
  std::lock_guard lock(pages_mutex);
  for (size_t position = spares.size(); position-- > 0;) {
    const Pages& pages = spares[position].second;
    if (pages.nbytes != nbytes || (is_predicted && pages.holds_values)) continue;
    if (computing_depth && !pages.holds_values) continue;
    void* data = take_out_spare(position).first;
    mapped_pages[data] = {nbytes, /*is_shared=*/false};
    return data;
  }
  return nullptr;
}

// Keeps freed pages for another request, and unmaps the oldest. The caller holds the lock.
void keep_as_spare(void* data, const Pages& pages) {
  spares.emplace_back(data, pages);
  if (pages.holds_values) spare_bytes_with_values += pages.nbytes;
  while (spares.size() > kMostSpares || spare_bytes_with_values > kMostSpareBytesWithValues) {
    const auto [oldest, its_pages] = take_out_spare(0);
    munmap(oldest, its_pages.nbytes);
  }
}

void* map_pages(size_t nbytes) {
  if (void* data = reuse_pages(nbytes)) return data;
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
  const Pages pages = found->second;
  mapped_pages.erase(found);
  // A forked child may still use shared pages.
  if (!pages.is_shared && !(pages.holds_values && pages.nbytes > kMostSpareBytesWithValues / 4)) {
    keep_as_spare(data, pages);
    return true;
  }
  lock.unlock();
  munmap(data, pages.nbytes);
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

void clear_pages(void* data) {
  std::lock_guard lock(pages_mutex);
  if (const auto found = mapped_pages.find(data); found != mapped_pages.end()) {
    drop(data, found->second);
  }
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
