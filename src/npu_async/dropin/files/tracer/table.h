// The system calls that name a file, and the seccomp filter that stops a thread at each.
#pragma once
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>

#include <cstddef>

#include "thread.h"

enum class Use {
  kRead,
  kOpen,
  kOpenAnew,
  kChange,  // of a file's size or attributes
  kCreate,
  kRemove,
  kRemoveFolder,
  kRename,
  kLink,
  kBind,
  kConnect,
  kGetCwd,
  kAllocate,
  kWrite,
};

constexpr int kNone = -1;

// Says which of a call's arguments name a file. With no path, `folder` is the open file itself.
struct Name {
  int folder = kNone;
  int path = kNone;
};

struct Call {
  long number;
  Use use;
  Name name = {};
  bool follows = false;  // whether a symbolic link at the end is followed, if no flag says
  int flags = kNone;
  Name new_name = {};
};

constexpr Name kFirst{kNone, 0}, kSecond{kNone, 1}, kAt{0, 1}, kOpenFile{0, kNone};

constexpr Call kCalls[] = {
    {SYS_newfstatat, Use::kRead, kAt, true, 3},
    {SYS_openat, Use::kOpen, kAt, true, 2},
    {SYS_statx, Use::kRead, kAt, true, 2},
    {SYS_faccessat, Use::kRead, kAt, true},
    {439 /* faccessat2 */, Use::kRead, kAt, true, 3},
    {SYS_readlinkat, Use::kRead, kAt},
    {SYS_chdir, Use::kRead, kFirst, true},
    {SYS_execve, Use::kRead, kFirst, true},
    {SYS_execveat, Use::kRead, kAt, true, 4},
    {SYS_statfs, Use::kRead, kFirst, true},
    {SYS_getxattr, Use::kRead, kFirst, true},
    {SYS_lgetxattr, Use::kRead, kFirst},
    {SYS_listxattr, Use::kRead, kFirst, true},
    {SYS_llistxattr, Use::kRead, kFirst},
    {SYS_inotify_add_watch, Use::kRead, kSecond, true},
    {SYS_truncate, Use::kChange, kFirst, true},
    {SYS_fchmod, Use::kChange, kOpenFile},
    {SYS_fchmodat, Use::kChange, kAt, true},
    {SYS_fchown, Use::kChange, kOpenFile},
    {SYS_fchownat, Use::kChange, kAt, true, 4},
    {SYS_utimensat, Use::kChange, kAt, true, 3},
    {SYS_setxattr, Use::kChange, kFirst, true},
    {SYS_lsetxattr, Use::kChange, kFirst},
    {SYS_fsetxattr, Use::kChange, kOpenFile},
    {SYS_removexattr, Use::kChange, kFirst, true},
    {SYS_lremovexattr, Use::kChange, kFirst},
    {SYS_fremovexattr, Use::kChange, kOpenFile},
    {SYS_mkdirat, Use::kCreate, kAt},
    {SYS_mknodat, Use::kCreate, kAt},
    {SYS_symlinkat, Use::kCreate, {1, 2}},
    {SYS_unlinkat, Use::kRemove, kAt, false, 2},
    {SYS_renameat, Use::kRename, kAt, false, kNone, {2, 3}},
    {SYS_renameat2, Use::kRename, kAt, false, 4, {2, 3}},
    {SYS_linkat, Use::kLink, kAt, false, 4, {2, 3}},
    {SYS_bind, Use::kBind},
    {SYS_connect, Use::kConnect},
    {SYS_getcwd, Use::kGetCwd},
    {SYS_fallocate, Use::kAllocate},
    {SYS_write, Use::kWrite},
    {SYS_pwrite64, Use::kWrite},
#if defined(__x86_64__)
    {SYS_open, Use::kOpen, kFirst, true, 1},
    {SYS_creat, Use::kOpenAnew, kFirst, true},
    {SYS_stat, Use::kRead, kFirst, true},
    {SYS_lstat, Use::kRead, kFirst},
    {SYS_access, Use::kRead, kFirst, true},
    {SYS_readlink, Use::kRead, kFirst},
    {SYS_chmod, Use::kChange, kFirst, true},
    {SYS_chown, Use::kChange, kFirst, true},
    {SYS_lchown, Use::kChange, kFirst},
    {SYS_utime, Use::kChange, kFirst, true},
    {SYS_utimes, Use::kChange, kFirst, true},
    {SYS_futimesat, Use::kChange, kAt, true},
    {SYS_mkdir, Use::kCreate, kFirst},
    {SYS_mknod, Use::kCreate, kFirst},
    {SYS_symlink, Use::kCreate, kSecond},
    {SYS_unlink, Use::kRemove, kFirst},
    {SYS_rmdir, Use::kRemoveFolder, kFirst},
    {SYS_rename, Use::kRename, kFirst, false, kNone, kSecond},
    {SYS_link, Use::kLink, kFirst, false, kNone, kSecond},
#endif
};

// These reach files in ways that the view cannot follow. They fail as on a kernel that lacks them,
// and so do all that are newer than the table, so that libraries fall back on the calls above.
constexpr long kAbsentCalls[] = {
    SYS_mount, SYS_umount2, SYS_chroot, SYS_pivot_root, SYS_setns, SYS_acct, SYS_swapon,
    SYS_open_by_handle_at, 425 /* io_uring_setup */, 428 /* open_tree */, 429 /* move_mount */,
    430 /* fsopen */, 433 /* fspick */, 437 /* openat2 */, 442 /* mount_setattr */,
};
constexpr unsigned kNewestCall = 451;
constexpr unsigned kLongestUnseenWrite = 128 << 10;
constexpr unsigned kSetFileFlags = _IOW('f', 2, long);  // chattr needs no file open for writing

inline std::vector<sock_filter> seccomp_filter() {
  constexpr unsigned kAllow = SECCOMP_RET_ALLOW, kTrace = SECCOMP_RET_TRACE;
  constexpr unsigned kAbsent = SECCOMP_RET_ERRNO | ENOSYS;
  std::vector<sock_filter> filter;
  const auto load = [&](unsigned offset) {
    filter.push_back(BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offset));
  };
  const auto give = [&](unsigned verdict) { filter.push_back(BPF_STMT(BPF_RET | BPF_K, verdict)); };
  const auto skip_unless = [&](unsigned short test, unsigned value, unsigned char count) {
    filter.push_back({static_cast<unsigned short>(BPF_JMP | test | BPF_K), 0, count, value});
  };
  const auto give_by_argument = [&](long number, int index, unsigned short test, unsigned value,
                                    unsigned if_so, unsigned otherwise) {
    skip_unless(BPF_JEQ, number, 4);
    load(offsetof(seccomp_data, args) + index * sizeof(Word));
    skip_unless(test, value, 1);
    give(if_so);
    give(otherwise);
  };
  load(offsetof(seccomp_data, arch));
  filter.push_back(BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, kArchitecture, 1, 0));
  give(kAbsent);
  load(offsetof(seccomp_data, nr));
  skip_unless(BPF_JGT, kNewestCall, 1);
  give(kAbsent);
  // This is how glibc asks about a file that is open, which is a third of a Python's calls.
  give_by_argument(SYS_newfstatat, 3, BPF_JEQ, AT_EMPTY_PATH, kAllow, kTrace);
  give_by_argument(SYS_ioctl, 1, BPF_JEQ, kSetFileFlags, SECCOMP_RET_ERRNO | ENOTTY, kAllow);
  give_by_argument(SYS_write, 2, BPF_JGT, kLongestUnseenWrite, kTrace, kAllow);
  give_by_argument(SYS_pwrite64, 2, BPF_JGT, kLongestUnseenWrite, kTrace, kAllow);
  for (const Call& call : kCalls) {
    skip_unless(BPF_JEQ, call.number, 1);
    give(kTrace);
  }
  for (const long number : kAbsentCalls) {
    skip_unless(BPF_JEQ, number, 1);
    give(kAbsent);
  }
  give(kAllow);
  return filter;
}
