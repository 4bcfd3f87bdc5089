// Every difference between the supported versions of torch's C++ interface.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>
#include <torch/version.h>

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

}  // namespace npu
