// tracer SCRATCH LIMIT LEFTOVER SHARED...
//
// Traces the process whose id comes on stdin, with its descendants, and gives them a private view
// of all files. It answers on stdout with one byte, an errno or 0, and the seccomp filter for that
// process. When the last of them has ended, it removes the scratch tree and leaves a report beside
// where that was. If stdin then ends with no word from the host, that has been killed, and this
// removes its folders. If the tracer dies the kernel kills all that it traces.
#include <signal.h>
#include <sys/wait.h>

#include <cstdlib>

#include "redirect.h"

namespace {

constexpr long kOptions = PTRACE_O_EXITKILL | PTRACE_O_TRACESECCOMP | PTRACE_O_TRACESYSGOOD |
                          PTRACE_O_TRACEFORK | PTRACE_O_TRACEVFORK | PTRACE_O_TRACECLONE |
                          PTRACE_O_TRACEEXEC;
constexpr int kEndOfCall = SIGTRAP | 0x80;

class Tracer {
 public:
  explicit Tracer(View& view) : view_(view) {}

  void run() {
    int status;
    for (pid_t id; (id = waitpid(-1, &status, __WALL)) > 0 || errno == EINTR;) {
      if (id < 0) continue;
      try {
        if (WIFSTOPPED(status)) {
          on_stop(id, WSTOPSIG(status), status >> 16);
        } else {
          to_restore_.erase(id);
        }
      } catch (const Failure&) {
        kill(id, SIGKILL);  // Its registers are out of reach, which means that it is dying already.
      }
    }
  }

 private:
  struct Saved {
    Arguments arguments;
    std::optional<long> result;
  };

  void on_stop(pid_t id, int signal, int event) {
    if (event == PTRACE_EVENT_STOP && signal != SIGTRAP) {
      ptrace(PTRACE_LISTEN, id, 0, 0);  // Job control has stopped it, and will wake it.
      return;
    }
    if (event == PTRACE_EVENT_SECCOMP) {
      on_call(id);
    } else if (event == PTRACE_EVENT_EXEC) {
      to_restore_.erase(id);
    } else if (signal == kEndOfCall) {
      on_return(id);
    }
    const long delivered = event || signal == kEndOfCall ? 0 : signal;
    ptrace(to_restore_.count(id) ? PTRACE_SYSCALL : PTRACE_CONT, id, 0, delivered);
  }

  void on_call(pid_t id) {
    Thread thread(id);
    to_restore_.erase(id);
    try {
      Redirect(view_, thread, call_with(thread.number())).apply();
    } catch (const Failure& failure) {
      thread.answer(-failure.error);
    }
    if (!thread.store()) throw Failure{errno};
    if (thread.needs_restoring()) to_restore_[id] = {thread.given, thread.later_result};
  }

  void on_return(pid_t id) {
    const auto saved = to_restore_.extract(id);
    if (!saved) return;
    Thread thread(id);
    thread.restore(saved.mapped().arguments);
    if (saved.mapped().result) thread.set_result(*saved.mapped().result);
    thread.store();
  }

  static const Call& call_with(long number) {
    for (const Call& call : kCalls)
      if (call.number == number) return call;
    throw Failure{ENOSYS};
  }

  View& view_;
  std::map<pid_t, Saved> to_restore_;  // for the threads that are in a redirected call
};

// Writes one list of the report. Each path ends in a NUL, and a further one ends the list.
template <typename Paths>
void report(FILE* file, const Paths& paths) {
  for (const Path& path : paths) fwrite(path.c_str(), 1, path.size() + 1, file);
  fputc('\0', file);
}

// Attaches to the process that asks for it, and returns whether that has worked.
bool attach() {
  pid_t process;
  if (scanf("%d", &process) != 1) return false;
  const int error = ptrace(PTRACE_SEIZE, process, 0, kOptions) ? errno : 0;
  putchar(error);
  const std::vector<sock_filter> filter = seccomp_filter();
  if (!error) fwrite(filter.data(), sizeof filter[0], filter.size(), stdout);
  fflush(stdout);
  dup2(open("/dev/null", O_WRONLY), STDOUT_FILENO);
  return !error;
}

void discard_and_report(const View& view) {
  std::vector<Path> written;
  try {
    view.discard("", written);
  } catch (const Failure&) {
    // What is left goes with the node's folder.
  }
  FILE* file = fopen((view.scratch + ".report").c_str(), "w");
  if (!file) return;
  report(file, written);
  report(file, view.changed);
  report(file, view.too_large);
  fclose(file);
}

}  // namespace

int main(int count, char** words) {
  if (count < 4) return EXIT_FAILURE;
  // It must outlive the job, whichever signal ends that.
  for (const int number : {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGPIPE}) signal(number, SIG_IGN);
  umask(0);
  View view(words[1], {words + 4, words + count}, atoll(words[2]));
  if (attach()) Tracer(view).run();
  discard_and_report(view);
  char farewell;
  if (scanf(" %c", &farewell) != 1)
    execlp("rm", "rm", "-rf", "--", parent_of(view.scratch).c_str(), words[3], nullptr);
}
