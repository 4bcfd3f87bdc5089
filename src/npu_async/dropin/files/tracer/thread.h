// The registers and memory of a traced thread that has stopped in a system call.
#pragma once
#include <elf.h>
#include <linux/audit.h>
#include <sys/ptrace.h>
#include <sys/uio.h>
#include <sys/user.h>

#include <array>
#include <cstring>
#include <optional>

#include "paths.h"

using Word = unsigned long long;
using Arguments = std::array<Word, 6>;

#if defined(__x86_64__)
constexpr unsigned kArchitecture = AUDIT_ARCH_X86_64;
#elif defined(__aarch64__)
constexpr unsigned kArchitecture = AUDIT_ARCH_AARCH64;
#else
#error "Only x86-64 and AArch64 are supported."
#endif

class Thread {
 public:
  explicit Thread(pid_t id) : id(id) {
    iovec view{&registers_, sizeof registers_};
    checked(ptrace(PTRACE_GETREGSET, id, NT_PRSTATUS, &view));
    for (size_t i = 0; i < given.size(); i++) given[i] = argument(i);
    free_stack_ = stack_pointer() - kRedZone;
  }

  const pid_t id;
  Arguments given;  // as they were when the thread stopped
  std::optional<long> later_result;

  // Returns the folder of /proc that describes this thread.
  Path in_proc() const { return "/proc/" + std::to_string(id); }

  // Returns whether that much of the thread's memory could be copied.
  bool copy(Word address, char* to, size_t size) const {
    const iovec here{to, size}, there{reinterpret_cast<void*>(address), size};
    return process_vm_readv(id, &here, 1, &there, 1, 0) == static_cast<ssize_t>(size);
  }

  std::string read(Word address, size_t size) const {
    std::string bytes(size, 0);
    if (!copy(address, bytes.data(), size)) throw Failure{errno == EPERM ? EPERM : EFAULT};
    return bytes;
  }

  // Reads in aligned pieces, since the page after the text may not exist.
  std::string read_text(Word address) const {
    constexpr size_t kPiece = 512;
    std::string text;
    while (strlen(text.c_str()) == text.size()) {
      if (text.size() >= PATH_MAX) throw Failure{ENAMETOOLONG};
      const Word next = address + text.size();
      text += read(next, kPiece - next % kPiece);
    }
    return text.c_str();
  }

  // Goes word by word, as only this way of writing makes a stack grow.
  void write(Word address, const std::string& bytes) const {
    for (size_t done = 0; done < bytes.size();) {
      const size_t offset = (address + done) % sizeof(Word);
      const size_t count = std::min(sizeof(Word) - offset, bytes.size() - done);
      const Word start = address + done - offset;
      Word word = count < sizeof(Word) ? peek(start) : 0;
      memcpy(reinterpret_cast<char*>(&word) + offset, &bytes[done], count);
      if (ptrace(PTRACE_POKEDATA, id, start, word)) throw Failure{EFAULT};
      done += count;
    }
  }

  // Points an argument at a copy of these bytes and a NUL, in the unused part of the stack.
  void replace(int index, const std::string& bytes) {
    free_stack_ = (free_stack_ - bytes.size() - 1) & -sizeof(Word);
    write(free_stack_, bytes + '\0');
    replace(index, free_stack_);
  }

  void replace(int index, Word value) {
    argument(index) = value;
    has_new_arguments_ = true;
  }

  // Has the kernel skip the call, and return this to the program.
  void answer(long value) {
    restore(given);
    result() = value;
    new_number_ = kNoCall;
  }

  // Has the kernel make another call, after which the program gets this result.
  void exchange_call(int number, long returned) {
    new_number_ = number;
    later_result = returned;
  }

  void set_result(long value) { result() = value; }

  // Puts back the arguments of a finished call, since compiled code counts on their registers.
  void restore(const Arguments& arguments) {
    const Word returned = result();
    for (size_t i = 0; i < arguments.size(); i++) argument(i) = arguments[i];
    result() = returned;
    has_new_arguments_ = true;
  }

  bool needs_restoring() const { return has_new_arguments_ && new_number_ != kNoCall; }

  // Gives the changes to the kernel, and returns whether it has taken them.
  bool store() {
    if (new_number_ && !set_number(*new_number_)) return false;
    iovec view{&registers_, sizeof registers_};
    return !has_new_arguments_ || ptrace(PTRACE_SETREGSET, id, NT_PRSTATUS, &view) == 0;
  }

#if defined(__x86_64__)
  long number() const { return registers_.orig_rax; }

 private:
  Word& argument(int index) {
    auto& r = registers_;
    return *std::array{&r.rdi, &r.rsi, &r.rdx, &r.r10, &r.r8, &r.r9}[index];
  }
  Word& result() { return registers_.rax; }
  Word stack_pointer() const { return registers_.rsp; }
  bool set_number(int number) {
    registers_.orig_rax = number;
    return true;
  }
#else
  long number() const { return registers_.regs[8]; }

 private:
  Word& argument(int index) { return registers_.regs[index]; }
  Word& result() { return registers_.regs[0]; }
  Word stack_pointer() const { return registers_.sp; }
  bool set_number(int number) {
    iovec view{&number, sizeof number};
    return ptrace(PTRACE_SETREGSET, id, NT_ARM_SYSTEM_CALL, &view) == 0;
  }
#endif

  static constexpr int kNoCall = -1;
  static constexpr Word kRedZone = 128;  // below the stack pointer, which a function may be using

  Word peek(Word address) const {
    errno = 0;
    const Word word = ptrace(PTRACE_PEEKDATA, id, address, nullptr);
    if (errno) throw Failure{EFAULT};
    return word;
  }

  user_regs_struct registers_;
  Word free_stack_;
  bool has_new_arguments_ = false;
  std::optional<int> new_number_;
};
