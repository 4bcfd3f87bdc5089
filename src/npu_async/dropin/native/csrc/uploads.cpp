// Compares a pinned buffer with what its upload was given, which shows writes that no op makes.
#include <list>

#include "shapes.h"

namespace npu {
namespace {

struct Upload {
  Use use;
  c10::Storage storage;  // kept, as the pinned allocator keeps a buffer that is being copied
  const void* storage_data;
  const char* first_byte;
  size_t digest = 0;
};

const bool uploads_fork_safe = guard_against_fork<uploads_mutex>();
auto& uploads = *new std::list<Upload>;  // never destroyed: ops run during exit too
std::atomic<bool> has_uploads{false};

// Hashes the bytes of a view, whose `steps` are each dimension's length and stride.
size_t digest_of(const char* bytes, c10::IntArrayRef steps) {
  if (steps.size() == 2) return std::hash<std::string_view>()(std::string_view(bytes, steps[0]));
  if (steps.size() == 4 && steps[1] == steps[2]) return digest_of(bytes, {steps[0] * steps[2], 1});
  size_t digest = 0;
  for (int64_t index = 0; index < steps[0]; ++index) {
    digest = digest * 1000003 + digest_of(bytes + index * steps[1], steps.slice(2));
  }
  return digest;
}

size_t digest_of(const Upload& upload) {
  const Use& use = upload.use;
  if (!use.steps.empty()) return digest_of(upload.first_byte, use.steps);
  return digest_of(upload.first_byte, {use.end - use.start, 1});
}

// Returns whether the uploaded bytes differ now. A buffer that was resized has moved, and its old
// bytes cannot have been written since.
bool has_changed(const Upload& upload) {
  return upload.storage.data() == upload.storage_data && digest_of(upload) != upload.digest;
}

// Returns whether the upload and the use have a range of one buffer in common.
bool meets(const Upload& upload, const Use& use) {
  return upload.use.block == use.block && upload.use.start < use.end && use.start < upload.use.end;
}

// Collects uploads that have left the list. They are reported and freed once the lock is released,
// since that may need the GIL.
class Ended {
 public:
  void take(std::list<Upload>::iterator upload, bool is_changed) {
    auto& list = is_changed ? changed_ : unchanged_;
    list.splice(list.end(), uploads, upload);
    has_uploads = !uploads.empty();
  }
  void take_if(c10::function_ref<bool(const Upload&)> is_due) {
    for (auto next = uploads.begin(); next != uploads.end();) {
      const auto upload = next++;
      if (is_due(*upload)) take(upload, has_changed(*upload));
    }
  }
  void report(const Source& writer = std::nullopt) const {
    for (const auto& upload : changed_) {
      core().note_changed_upload(describe_use(upload.use), writer);
    }
  }

 private:
  std::list<Upload> changed_, unchanged_;
};

}  // namespace

void watch_upload(const at::Tensor& source, const Use& use) {
  if (is_absent(source)) return;
  Ended ended;
  {
    std::lock_guard lock(uploads_mutex);
    // Repeated and orphaned uploads end here, or a loop that never waits would keep ever more.
    ended.take_if([&](const Upload& old) {
      const bool is_repeated = meets(old, use) && old.use.at.lane == use.at.lane &&
                               old.use.start == use.start && old.use.end == use.end;
      return is_repeated || old.storage.unique();
    });
    const auto* first_byte = static_cast<const char*>(source.const_data_ptr());
    uploads.push_back({use, source.storage(), source.storage().data(), first_byte});
    Upload& upload = uploads.back();
    upload.digest = digest_of(upload);
    has_uploads = true;
  }
  ended.report();
}

void settle_uploads() {
  if (!has_uploads) return;
  Ended ended;
  {
    std::lock_guard lock(uploads_mutex);
    ended.take_if([](const Upload& upload) { return is_before(upload.use.at, kHost); });
  }
  ended.report();
}

void write_past_uploads(const Use& use, c10::function_ref<void()> write) {
  Ended ended;
  {
    std::lock_guard lock(uploads_mutex);
    ended.take_if([&](const Upload& upload) { return meets(upload, use); });
    write();
  }
  ended.report();
}

bool blame_changed_uploads(const Source& writer, int64_t max_bytes) {
  Ended ended;
  bool is_any_left = false;
  {
    std::lock_guard lock(uploads_mutex);
    for (auto next = uploads.begin(); next != uploads.end();) {
      const auto upload = next++;
      const int64_t nbytes = upload->use.end - upload->use.start;
      if (nbytes > max_bytes) continue;
      max_bytes -= nbytes;
      if (has_changed(*upload)) {
        ended.take(upload, true);
      } else {
        is_any_left = true;
      }
    }
  }
  ended.report(writer);
  return is_any_left;
}

}  // namespace npu
