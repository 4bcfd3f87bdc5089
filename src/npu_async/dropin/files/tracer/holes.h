// Keeps zeros off the disk. A tensor with no values reads as zeros, whatever code writes it out.
#pragma once
#include "thread.h"
#include "view.h"

// Returns whether that much of the thread's memory is all zeros.
inline bool holds_only_zeros(const Thread& thread, Word address, size_t size) {
  static char chunk[256 << 10], zeros[sizeof chunk];
  for (size_t done = 0; done < size; done += sizeof chunk) {
    const size_t count = std::min(size - done, sizeof chunk);
    if (!thread.copy(address + done, chunk, count) || memcmp(chunk, zeros, count)) return false;
  }
  return true;
}

// Returns where the thread's next write to an open file goes, or -1 if the file is not open for
// plain writing.
inline off_t write_position(const Thread& thread, int file) {
  FILE* info = fopen((thread.in_proc() + "/fdinfo/" + std::to_string(file)).c_str(), "r");
  if (!info) return -1;
  long long position;
  unsigned flags;
  const bool is_read = fscanf(info, "pos: %lld flags: %o", &position, &flags) == 2;
  fclose(info);
  return is_read && (flags & O_ACCMODE) != O_RDONLY && !(flags & O_APPEND) ? position : -1;
}

// Makes a range of a file read as zeros, or only exist. Returns false if the disk cannot do that.
// It never truncates, since another process may be making the file longer.
inline bool make_hole(const Path& file, off_t start, off_t size, bool keeps_data) {
  const int descriptor = open(file.c_str(), O_WRONLY);
  if (descriptor < 0) return false;
  constexpr int kPunch = FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE;
  const bool is_made = (keeps_data || fallocate(descriptor, kPunch, start, size) == 0) &&
                       fallocate(descriptor, 0, start + size - 1, 1) == 0;
  close(descriptor);
  return is_made;
}
