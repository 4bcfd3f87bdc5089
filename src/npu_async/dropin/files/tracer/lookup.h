// Looks a path up in the job's view, name by name, as the kernel would on the disk.
#pragma once
#include <unordered_set>

#include "thread.h"
#include "view.h"

// What a path that the program has given leads to.
struct Found {
  Path path;                 // in the job's view, with no symbolic link in it
  mode_t type = S_IFDIR;     // 0 if there is nothing of that name
  bool is_diverted = false;  // whether the kernel would find something else
  bool ends_in_slash = false;
  bool ends_in_dots = false;
};

// Returns the link in /proc to an open file of the thread, or to its working directory.
inline Path link_to(const Thread& thread, int file) {
  return thread.in_proc() + (file == AT_FDCWD ? "/cwd" : "/fd/" + std::to_string(file));
}

// Returns where on the disk an open file of the thread is. A pipe or a socket gives no path.
inline std::string location_of(const Thread& thread, int file) {
  try {
    const std::string text = link_text(link_to(thread, file));
    return text == "/" ? "" : text;
  } catch (const Failure& failure) {
    throw Failure{failure.error == ENOENT ? EBADF : failure.error};
  }
}

inline bool is_a_path(const std::string& location) {
  return location.empty() || location[0] == '/';
}

class Lookup {
 public:
  Lookup(const View& view, const Thread& thread) : view_(view), thread_(thread) {}

  // `folder` is the descriptor at which a relative path starts.
  Found find(int folder, const std::string& text, bool follows_last) {
    if (text.empty()) throw Failure{ENOENT};
    if (text[0] != '/') {
      const std::string location = location_of(thread_, folder);
      if (!is_a_path(location)) throw Failure{ENOTDIR};
      found_.path = view_.path_of(location);
      found_.is_diverted = found_.path != location;
    }
    walk(text, follows_last);
    found_.is_diverted |= view_.locate(found_.path) != found_.path;
    found_.ends_in_slash = text.back() == '/';
    return found_;
  }

 private:
  static constexpr int kMaxLinks = 40;

  void walk(const std::string& text, bool follows_last) {
    if (text[0] == '/') found_.path.clear();
    found_.type = S_IFDIR;
    for (size_t start = text.find_first_not_of('/'); start != text.npos;) {
      const size_t end = text.find('/', start);
      const std::string name = text.substr(start, end - start);
      start = text.find_first_not_of('/', end);
      if (found_.type != S_IFDIR) throw Failure{found_.type ? ENOTDIR : ENOENT};
      if (name == "..") found_.path = parent_of(found_.path);
      const bool is_dots = name == "." || name == "..";
      if (!is_dots) enter(name, follows_last || start != text.npos, start == text.npos);
      found_.ends_in_dots = is_dots;
    }
  }

  void enter(const std::string& name, bool follows, bool is_last) {
    Path& path = found_.path;
    const bool is_self = path == "/proc" && (name == "self" || name == "thread-self");
    if (is_self && follows) {
      path = thread_.in_proc();
      return;
    }
    path += "/" + name;
    if (path == view_.scratch) {
      // The program can learn a path below this from /proc or a socket. But if it could list the
      // tree's top, then clearing out temporary files would descend into everything.
      if (is_last) throw Failure{ENOENT};
      path.clear();
      found_.is_diverted = true;
      return;
    }
    const Path location = view_.locate(path);
    found_.is_diverted |= location != path && !view_.is_listed_in_place(path);
    // Most names lead through the same few real folders, which the job cannot change.
    static std::unordered_set<Path> real_folders;
    if (!is_last && real_folders.count(location)) return;
    struct stat status;
    if (lstat(location.c_str(), &status)) {
      if (errno != ENOENT) throw Failure{errno};
      status.st_mode = 0;
    }
    found_.type = status.st_mode & S_IFMT;
    if (found_.type == S_IFDIR && !is_last && !view_.is_scratch(location) && !view_.is_shared(path))
      real_folders.insert(location);
    if (found_.type != S_IFLNK || !follows) return;
    if (++links_ > kMaxLinks) throw Failure{ELOOP};
    std::string target = link_text(location);
    if (is_within(path, "/proc")) {
      if (!leads_into_view(target, status, is_last)) return;
      const Path seen = view_.path_of(target);
      found_.is_diverted |= seen != target;
      target = c_path(seen);
    }
    path = parent_of(path);
    walk(target, true);
  }

  // Judges a link of /proc to something open. What has no name stays the kernel's business, and so
  // does a real file that is open for writing, as only an inherited one such as stdout can be.
  bool leads_into_view(const std::string& target, const struct stat& link, bool is_last) {
    struct stat status;
    checked(stat(found_.path.c_str(), &status));
    found_.type = status.st_mode & S_IFMT;
    const bool is_inherited = is_last && S_ISREG(status.st_mode) && !view_.is_scratch(target) &&
                              (link.st_mode & S_IWUSR) && !(link.st_mode & S_IWGRP);
    return is_a_path(target) && access(target.c_str(), F_OK) == 0 && !is_inherited;
  }

  const View& view_;
  const Thread& thread_;
  Found found_;
  int links_ = 0;
};
