// Tells Python when a process group has no backend for a tensor's device, so the log can say why.
#include <torch/library.h>

#include "runtime.h"

namespace npu {
namespace {

// Runs a collective, and notes if it fails for want of a backend. c10d gives that error no type.
void watched(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  static const std::string missing = "No backend type associated with device type ";
  try {
    op.redispatchBoxed(keys.remove(c10::DispatchKey::BackendSelect), stack);
  } catch (const c10::Error& error) {
    const std::string text = error.what_without_backtrace();
    if (text.starts_with(missing)) early.note_missing_backend(text.substr(missing.size()));
    throw;
  }
}

}  // namespace

void watch_collective(const std::string& name) {
  static auto& library = *new torch::Library(torch::Library::IMPL, "c10d",
                                             c10::DispatchKey::BackendSelect, __FILE__, __LINE__);
  library.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<watched>());
}

}  // namespace npu
