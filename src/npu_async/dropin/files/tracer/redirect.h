// Turns one system call of the program into the same call on the job's view.
//
// The thread itself makes the call where it can, so that its umask, its signals and the kernel's
// own errors apply. Removals and renames are made here, since the view has to know their outcome.
#pragma once
#include <sys/socket.h>
#include <sys/un.h>

#include "holes.h"
#include "lookup.h"
#include "table.h"

class Redirect {
 public:
  Redirect(View& view, Thread& thread, const Call& call)
      : view_(view),
        thread_(thread),
        call_(call),
        flags_(call.flags == kNone ? 0 : thread.given[call.flags]) {}

  void apply() {
    switch (call_.use) {
      case Use::kRead: return read();
      case Use::kOpen: return open(flags_);
      case Use::kOpenAnew: return open(O_CREAT | O_WRONLY | O_TRUNC);
      case Use::kChange: return change();
      case Use::kCreate: return create(call_.name, find(call_.name, false));
      case Use::kRemove: return remove(flags_);
      case Use::kRemoveFolder: return remove(AT_REMOVEDIR);
      case Use::kRename: return rename();
      case Use::kLink: return link();
      case Use::kBind: return address_socket(true);
      case Use::kConnect: return address_socket(false);
      case Use::kGetCwd: return get_cwd();
      case Use::kAllocate: return allocate();
      case Use::kWrite: return write();
    }
  }

 private:
  void read() {
    const std::string text = text_of(call_.name);
    if (text.empty()) return;
    point(call_.name, existing(find(call_.name, text, follows(text))));
  }

  void open(int flags) {
    if (flags & O_PATH) flags &= O_NOFOLLOW;
    const bool must_be_new = (flags & O_CREAT) && (flags & O_EXCL);
    const std::string text = text_of(call_.name);
    const bool follows = !must_be_new && (!(flags & O_NOFOLLOW) || ends_in_slash(text));
    const Found found = find(call_.name, text, follows);
    if (must_be_new || (!found.type && (flags & O_CREAT))) return create(call_.name, found);
    const Path location = view_.locate(existing(found).path);
    if (view_.is_shared(found.path)) return point(call_.name, found);
    if (text == "..") {
      // Programs that walk a tree check that they come back to the folder that they have left.
      return thread_.replace(call_.name.path, c_path(view_.locate_as_before(found.path, id())));
    }
    const bool writes = (flags & O_ACCMODE) != O_RDONLY || (flags & O_TRUNC);
    if ((flags & O_TMPFILE) == O_TMPFILE && found.type == S_IFDIR) {
      view_.list(found.path, id());
    } else if (writes && found.type == S_IFREG) {
      checked(faccessat(AT_FDCWD, location.c_str(), W_OK, AT_EACCESS));
      view_.copy_up(found.path, !(flags & O_TRUNC), id());
    }
    point(call_.name, found);
  }

  void change() {
    const std::string text = text_of(call_.name);
    if (text.empty()) return change_open_file();
    const Found found = existing(find(call_.name, text, follows(text)));
    if (view_.is_shared(found.path)) {
      // There is nothing to prepare.
    } else if (found.type == S_IFDIR) {
      view_.list(found.path, id());
    } else if (found.type == S_IFREG || found.type == S_IFLNK) {
      const bool is_emptied = call_.number == SYS_truncate && thread_.given[1] == 0;
      view_.copy_up(found.path, !is_emptied, id());
    } else if (!view_.is_scratch(view_.locate(found.path))) {
      return thread_.answer(0);  // A real device, pipe or socket stays as it is.
    }
    point(call_.name, found);
  }

  // A real file that is open cannot be exchanged for a copy, so a change of it is left out.
  void change_open_file() {
    if (call_.name.folder == kNone) throw Failure{ENOENT};
    const int file = folder_of(call_.name);
    const std::string location = location_of(thread_, file);
    struct stat status;
    checked(stat(link_to(thread_, file).c_str(), &status));
    const bool is_real = is_a_path(location) && status.st_nlink > 0 &&
                         !view_.is_scratch(location) && !view_.is_shared(location);
    if (is_real) thread_.answer(0);
  }

  void create(Name name, const Found& found) {
    prepare_new(found);
    point(name, found);
  }

  void remove(int flags) {
    const Found found = existing(find(call_.name, false));
    if (view_.is_shared(found.path)) return point(call_.name, found);
    if (flags & AT_REMOVEDIR) prepare_to_lose(found);
    prepare_to_move(found);
    view_.remove(found.path, flags);
    thread_.answer(0);
  }

  void rename() {
    const Found from = find(call_.name, false), to = find(call_.new_name, false);
    existing(from);
    if (view_.is_shared(from.path) != view_.is_shared(to.path)) throw Failure{EXDEV};
    if (view_.is_shared(from.path)) {
      point(call_.name, from);
      return point(call_.new_name, to);
    }
    if (to.ends_in_slash && from.type != S_IFDIR) throw Failure{ENOTDIR};
    prepare_to_move(from);
    prepare_to_move(to);
    if (!flags_) prepare_to_lose(to);
    view_.rename(from.path, to.path, flags_);
    thread_.answer(0);
  }

  void link() {
    const Found from = existing(find(call_.name, flags_ & AT_SYMLINK_FOLLOW));
    const Found to = find(call_.new_name, false);
    if (from.type == S_IFDIR) throw Failure{EPERM};
    // A file that O_TMPFILE has made gets its first name by way of /proc.
    const bool is_unnamed = is_within(from.path, "/proc") && view_.is_scratch(link_text(from.path));
    const bool is_shared = view_.is_shared(from.path) && !is_unnamed;
    if (is_shared != view_.is_shared(to.path)) throw Failure{EXDEV};
    create(call_.new_name, to);
    if (view_.is_shared(from.path) || view_.is_scratch(view_.locate(from.path)))
      return point(call_.name, from);
    view_.link_real(from.path, to.path);
    thread_.answer(0);
  }

  void address_socket(bool binds) {
    constexpr size_t kHeader = offsetof(sockaddr_un, sun_path);
    const size_t size = static_cast<socklen_t>(thread_.given[2]);
    if (size <= kHeader || size > sizeof(sockaddr_un)) return;
    const std::string address = thread_.read(thread_.given[1], size);
    sa_family_t family;
    memcpy(&family, address.data(), sizeof family);
    const std::string text = address.c_str() + kHeader;
    if (family != AF_UNIX || text.empty()) return;
    const Found found = Lookup(view_, thread_).find(AT_FDCWD, text, !binds);
    if (binds && found.type) throw Failure{EADDRINUSE};
    if (binds) prepare_new(found);
    Path location = view_.locate(found.path);
    if (!found.is_diverted && location == found.path) return;
    if (kHeader + location.size() >= sizeof(sockaddr_un)) location = shortened(location);
    thread_.replace(1, address.substr(0, kHeader) + location);
    thread_.replace(2, kHeader + location.size() + 1);
  }

  // Returns a path to the same place through a short link, as a socket's address has little room.
  Path shortened(const Path& location) const {
    static std::map<Path, Path> links;
    const Path folder = parent_of(location);
    if (!links.count(folder)) {
      const Path link = parent_of(view_.scratch) + "/" + std::to_string(links.size());
      checked(symlink(folder.c_str(), link.c_str()));
      links[folder] = link;
    }
    return links[folder] + location.substr(folder.size());
  }

  void get_cwd() {
    const std::string location = location_of(thread_, AT_FDCWD);
    if (!is_a_path(location) || view_.path_of(location) == location) return;
    const Path path = view_.path_of(location);
    checked(access(c_path(view_.locate(path)), F_OK));
    const std::string bytes = std::string(c_path(path)) + '\0';
    if (bytes.size() > thread_.given[1]) throw Failure{ERANGE};
    thread_.write(thread_.given[0], bytes);
    thread_.answer(bytes.size());
  }

  // Reserves nothing. One such call could fill the disk before anyone had measured the tree.
  void allocate() {
    const int file = thread_.given[0], mode = thread_.given[1];
    const off_t start = thread_.given[2], size = thread_.given[3];
    if (start < 0 || size <= 0 || (mode & FALLOC_FL_PUNCH_HOLE) || !is_own(file)) return;
    if (mode == FALLOC_FL_KEEP_SIZE) return thread_.answer(0);
    if (mode || !make_hole(link_to(thread_, file), start, size, true)) throw Failure{EOPNOTSUPP};
    thread_.answer(0);
  }

  void write() {
    constexpr Word kLongestWrite = 0x7ffff000;  // The kernel writes no more at once.
    const int file = thread_.given[0];
    const Word size = std::min(thread_.given[2], kLongestWrite);
    if (!is_own(file) || !holds_only_zeros(thread_, thread_.given[1], size)) return;
    const off_t position = write_position(thread_, file);
    const off_t start = call_.number == SYS_write ? position : thread_.given[3];
    if (position < 0 || !make_hole(link_to(thread_, file), start, size, false)) return;
    if (call_.number != SYS_write) return thread_.answer(size);
    thread_.exchange_call(SYS_lseek, size);
    thread_.replace(1, size);
    thread_.replace(2, Word{SEEK_CUR});
  }

  // Returns whether an open file is a regular one in the scratch tree.
  bool is_own(int file) const {
    struct stat status;
    return stat(link_to(thread_, file).c_str(), &status) == 0 && S_ISREG(status.st_mode) &&
           view_.is_scratch(location_of(thread_, file));
  }

  void prepare_new(const Found& found) {
    if (found.type) throw Failure{EEXIST};
    if (!view_.is_shared(found.path)) view_.list(parent_of(found.path), id());
  }

  void prepare_to_move(const Found& found) {
    if (found.ends_in_dots || found.path.empty()) throw Failure{EINVAL};
    if (found.ends_in_slash && found.type && found.type != S_IFDIR) throw Failure{ENOTDIR};
    view_.list(parent_of(found.path), id());
  }

  // Lets the kernel see whether a folder that is to go is empty.
  void prepare_to_lose(const Found& found) {
    if (found.type == S_IFDIR) view_.list(found.path, id());
  }

  // Makes an argument name the place where the thing is now.
  void point(Name name, const Found& found) {
    const Path location = view_.locate(found.path);
    if (found.is_diverted || location != found.path)
      thread_.replace(name.path, c_path(location) + std::string(found.ends_in_slash ? "/" : ""));
  }

  static Found existing(const Found& found) {
    if (!found.type) throw Failure{ENOENT};
    return found;
  }

  static bool ends_in_slash(const std::string& text) { return !text.empty() && text.back() == '/'; }

  bool follows(const std::string& text) const {
    return (call_.follows && !(flags_ & AT_SYMLINK_NOFOLLOW)) || ends_in_slash(text);
  }

  Found find(Name name, bool follows) const { return find(name, text_of(name), follows); }

  Found find(Name name, const std::string& text, bool follows) const {
    return Lookup(view_, thread_).find(folder_of(name), text, follows);
  }

  int folder_of(Name name) const {
    return name.folder == kNone ? AT_FDCWD : thread_.given[name.folder];
  }

  // Returns the path that the program has given, which is empty if it means an open file.
  std::string text_of(Name name) const {
    const bool is_given = name.path != kNone && thread_.given[name.path];
    return is_given ? thread_.read_text(thread_.given[name.path]) : "";
  }

  pid_t id() const { return thread_.id; }

  View& view_;
  Thread& thread_;
  const Call& call_;
  const int flags_;
};
