// The files as the job sees them: the real ones, under a scratch tree that takes every change.
//
// Before anything in a real folder changes, the folder is *listed*: its twin in the scratch tree
// gets an empty placeholder for each entry. From then on the twin is the folder, so the kernel
// itself lists it, and removing or renaming a real file of any size only moves a placeholder.
// Nothing here opens a real file other than to read it.
#pragma once
#include <fcntl.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <cstdio>
#include <map>
#include <set>
#include <string_view>

#include "paths.h"

class View {
 public:
  // Writes to the `shared` paths reach the disk. No file above `limit` bytes is copied.
  View(Path scratch, std::vector<Path> shared, off_t limit)
      : scratch(scratch), limit(limit), shared_(shared) {
    add("", {""});
  }

  const Path scratch;
  const off_t limit;
  std::set<Path> changed;    // the real files that the job has written, removed or renamed
  std::set<Path> too_large;  // those that it could not change

  bool is_shared(const Path& path) const {
    for (const Path& folder : shared_)
      if (is_within(path, folder)) return true;
    return false;
  }

  bool is_scratch(const Path& location) const { return is_within(location, scratch); }

  // Returns where on the disk the thing is that the job sees at this path.
  Path locate(const Path& path) const {
    if (is_shared(path)) return path;
    const auto found = nearest(origins_, path);
    const Origin& origin = found->second;
    return origin.is_listed ? scratch + path : origin.location + path.substr(found->first.size());
  }

  // Returns the path at which the job sees the thing that is at this place on the disk.
  Path path_of(const Path& location) const {
    if (is_scratch(location)) return location.substr(scratch.size());
    const auto found = nearest(paths_, location);
    return found->second + location.substr(found->first.size());
  }

  // Returns whether this is a real folder that has been listed, and has not moved.
  bool is_listed_in_place(const Path& path) const {
    const auto found = origins_.find(path);
    return found != origins_.end() && found->second.is_listed && found->second.location == path;
  }

  // Returns where the folder was for a thread before that thread caused it to be listed.
  Path locate_as_before(const Path& folder, pid_t thread) const {
    const auto found = origins_.find(folder);
    const bool has_listed = found != origins_.end() && found->second.listed_for == thread;
    return has_listed ? found->second.location : locate(folder);
  }

  // Moves a folder into the scratch tree, so that its entries can change.
  void list(const Path& folder, pid_t thread) {
    const Path real = locate(folder);
    if (is_scratch(real)) return;
    const std::vector<Listed> listing = listing_of(real);
    make_twin(folder);
    for (const auto& [name, type] : listing)
      if (!origins_.count(folder + "/" + name))
        make_placeholder(folder + "/" + name, real + "/" + name, type);
    copy_attributes(real, scratch + folder);
    origins_[folder] = {real, true, thread};
  }

  // Moves a regular file or a symbolic link into the scratch tree, so that it can change.
  void copy_up(const Path& path, bool keeps_data, pid_t thread) {
    const Path real = locate(path);
    if (is_scratch(real)) return;
    struct stat status;
    checked(lstat(real.c_str(), &status));
    keeps_data = keeps_data && S_ISREG(status.st_mode);
    if (keeps_data && std::min<off_t>(status.st_size, status.st_blocks * 512) > limit) {
      too_large.insert(real);
      throw Failure{ENOSPC};
    }
    list(parent_of(path), thread);
    if (!origins_.count(path)) throw Failure{ENOENT};  // It has gone from the disk meanwhile.
    if (keeps_data) copy_data(real, scratch + path, status.st_size);
    if (S_ISREG(status.st_mode)) copy_attributes(real, scratch + path);
    take(path);
  }

  // Gives a real file a second name, with no copy.
  void link_real(const Path& from, const Path& to) {
    if (faccessat(AT_FDCWD, (scratch + parent_of(to)).c_str(), W_OK, AT_EACCESS))
      throw Failure{errno};
    make_placeholder(to, locate(from), DT_UNKNOWN);
  }

  void remove(const Path& path, int flags) {
    checked(unlinkat(AT_FDCWD, (scratch + path).c_str(), flags));
    take(path);
  }

  void rename(const Path& from, const Path& to, unsigned flags) {
    const Path source = scratch + from, target = scratch + to;
    checked(syscall(SYS_renameat2, AT_FDCWD, source.c_str(), AT_FDCWD, target.c_str(), flags));
    if (from == to) return;
    const Origins moved = take(from), replaced = take(to);
    for (const auto& [rest, origin] : moved) add(to + rest, origin);
    if (flags & RENAME_EXCHANGE)
      for (const auto& [rest, origin] : replaced) add(from + rest, origin);
  }

  // Empties and removes a folder of the scratch tree. Adds the job's own files to `written`.
  void discard(const Path& folder, std::vector<Path>& written) const {
    const Path twin = scratch + folder;
    chmod(twin.c_str(), S_IRWXU);
    for (const Listed& entry : listing_of(twin)) {
      const Path path = folder + "/" + entry.name;
      if (unlink((scratch + path).c_str()) == 0) {
        if (!origins_.count(path)) written.push_back(path);
      } else if (errno == EISDIR) {
        discard(path, written);
      }
    }
    rmdir(twin.c_str());
  }

 private:
  // The real thing for which an entry of the scratch tree stands. The job's own files have none.
  struct Origin {
    Path location;
    bool is_listed = false;
    pid_t listed_for = 0;
  };
  template <typename Value>
  using ByPath = std::map<Path, Value, std::less<>>;
  using Origins = ByPath<Origin>;

  // Finds the entry for a path, or else for the closest folder above it. The root always has one.
  template <typename Value>
  static typename ByPath<Value>::const_iterator nearest(const ByPath<Value>& entries,
                                                        std::string_view path) {
    auto found = entries.find(path);
    while (found == entries.end()) found = entries.find(path = path.substr(0, path.rfind('/')));
    return found;
  }

  struct OpenFile {
    const int descriptor;
    OpenFile(const Path& path, int flags) : descriptor(checked(open(path.c_str(), flags))) {}
    ~OpenFile() { close(descriptor); }
  };

  void add(const Path& path, const Origin& origin) {
    origins_[path] = origin;
    paths_[origin.location] = path;
  }

  // Forgets the origins at and below a path, and returns them by the rest of their paths.
  Origins take(const Path& path) {
    Origins taken;
    if (const auto found = origins_.find(path); found != origins_.end()) {
      changed.insert(found->second.location);
      taken[""] = found->second;
    }
    auto below = origins_.lower_bound(path + "/");
    for (; below != origins_.end() && is_within(below->first, path); ++below)
      taken[below->first.substr(path.size())] = below->second;
    for (const auto& [rest, origin] : taken) {
      origins_.erase(path + rest);
      paths_.erase(origin.location);
    }
    return taken;
  }

  void make_twin(const Path& folder) {
    if (origins_.count(folder)) return;
    make_twin(parent_of(folder));
    make_placeholder(folder, locate(folder), DT_DIR);
  }

  // A placeholder has the type of its origin, since a listing shows that.
  void make_placeholder(const Path& path, const Path& real, unsigned char type) {
    struct stat status;
    if (type == DT_UNKNOWN && lstat(real.c_str(), &status) == 0) type = IFTODT(status.st_mode);
    const Path twin = scratch + path;
    if (type == DT_DIR) {
      checked(mkdir(twin.c_str(), S_IRWXU));
    } else if (type == DT_LNK) {
      checked(symlink(link_text(real).c_str(), twin.c_str()));
    } else {
      checked(mknod(twin.c_str(), S_IFREG | S_IRUSR | S_IWUSR, 0));
    }
    add(path, {real});
  }

  // The copy is this user's, so its owner gets the rights that this user has to the original.
  static void copy_attributes(const Path& real, const Path& copy) {
    struct stat status;
    checked(stat(c_path(real), &status));
    mode_t mode = status.st_mode & ALLPERMS;
    if (status.st_uid != geteuid() && chown(copy.c_str(), status.st_uid, status.st_gid)) {
      mode &= ~S_IRWXU;
      for (const int right : {R_OK, W_OK, X_OK})
        if (faccessat(AT_FDCWD, c_path(real), right, AT_EACCESS) == 0) mode |= right << 6;
    }
    const timespec times[] = {status.st_atim, status.st_mtim};
    utimensat(AT_FDCWD, copy.c_str(), times, 0);
    chmod(copy.c_str(), mode);
  }

  // Copies a file's bytes, and leaves its holes as holes.
  static void copy_data(const Path& real, const Path& copy, off_t size) {
    const OpenFile from(real, O_RDONLY), to(copy, O_WRONLY | O_TRUNC);
    checked(ftruncate(to.descriptor, size));
    for (off_t at = 0; (at = lseek(from.descriptor, at, SEEK_DATA)) >= 0;) {
      const off_t end = checked(lseek(from.descriptor, at, SEEK_HOLE));
      checked(lseek(to.descriptor, at, SEEK_SET));
      while (at < end)
        if (!checked(sendfile(to.descriptor, from.descriptor, &at, end - at))) return;
    }
    if (errno != ENXIO) throw Failure{errno};
  }

  const std::vector<Path> shared_;
  Origins origins_;     // by the path that the job sees
  ByPath<Path> paths_;  // that path, by the origin's location
};
