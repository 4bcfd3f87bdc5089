// Holds every difference between the supported versions of torch's C++ interface.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/version.h>

#include <iostream>

// Marks a method that older versions do not declare, and so never call.
#define NPU_OVERRIDE_IF_DECLARED

namespace npu {

#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 9
using DeviceAllocator = c10::Allocator;
using MempoolId = int;
#else
using DeviceAllocator = c10::DeviceAllocator;
using MempoolId = c10::MempoolId_t;
#endif

// Returns whether a kernel has refused a dtype. Older versions give this error no type of its own.
inline bool lacks_the_dtype(const c10::Error& error) {
  return dynamic_cast<const c10::NotImplementedError*>(&error) ||
         error.msg().find("not implemented for '") != std::string::npos;
}

// Passes ops that have no derivative through autograd, which older versions leave to the backend.
inline void ensure_autograd_fallback() {
  constexpr auto key = c10::DispatchKey::AutogradPrivateUse1;
  if (c10::Dispatcher::singleton().hasBackendFallbackForDispatchKey(key)) return;
  (new torch::Library(torch::Library::IMPL, "_", key, __FILE__, __LINE__))
      ->fallback(torch::autograd::basicAutogradNotImplementedFallback());
}

// Drops what the calling thread writes to std::cout from now on, and passes on the rest.
// From 2.8 to at least 2.10, gloo prints a line for every group that it connects.
inline void mute_this_thread() {
  static thread_local bool is_muted = false;
  struct Filter : std::streambuf {
    std::streambuf* const target = std::cout.rdbuf();
    int overflow(int byte) override { return is_muted || byte == EOF ? 0 : target->sputc(byte); }
    int sync() override { return target->pubsync(); }
  };
  [[maybe_unused]] static const auto* const replaced = std::cout.rdbuf(new Filter);
  is_muted = true;
}

}  // namespace npu
