// Keeps each thread's current device and streams, and serves torch's generic device interfaces.
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "graphs.h"

namespace npu {
namespace {

thread_local c10::DeviceIndex thread_device = 0;
thread_local int64_t thread_streams[kMaxDevices] = {};
thread_local std::vector<Lane> callback_lanes;  // of the futures' callbacks that it is within
std::atomic<int> started_devices{0};
thread_local bool thread_has_chosen = false;
std::atomic<int> chosen_device{0};
std::atomic<bool> uses_device_0{false};

std::mutex handle_mutex;
const bool handle_fork_safe = guard_against_fork<handle_mutex>();
auto& dropped_handles = *new Ints;
std::atomic<int64_t> last_handle{0};

int64_t handle_of(void* event) { return reinterpret_cast<intptr_t>(event); }

c10::Stream stream_on(c10::DeviceIndex device, int64_t id) {
  return c10::Stream(c10::Stream::UNSAFE, c10::Device(kNpu, device), id);
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kNpu; }
  c10::Device getDevice() const override { return {kNpu, thread_device}; }
  void setDevice(c10::Device device) const override {
    thread_device = checked_index(device.index());
  }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.index() >= 0 && device.index() < kMaxDevices) thread_device = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const auto previous = getDevice();
    setDevice(device);
    return previous;
  }
  c10::DeviceIndex deviceCount() const noexcept override {
    try {
      return started_devices ? started_devices.load() : early.device_count();
    } catch (...) {
      return 0;
    }
  }

  c10::Stream getStream(c10::Device device) const override {
    const auto index = checked_index(device.index());
    return stream_on(index, thread_streams[index]);
  }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return stream_on(checked_index(device.index()), 0);
  }
  c10::Stream getNewStream(c10::Device device, int priority) const override {
    const auto index = checked_index(device.index());
    return stream_on(index, core().new_stream(index, priority));
  }
  // A future draws one of these for each callback, and makes it current for just that long.
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool high_priority) const override {
    const auto stream = getNewStream(device, high_priority ? -1 : 0);
    callback_lanes.emplace_back(stream.device_index(), stream.id());
    return stream;
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    const auto index = checked_index(stream.device_index());
    const int64_t former = std::exchange(thread_streams[index], stream.id());
    if (former != stream.id() && is_of_a_callback({index, former})) callback_lanes.pop_back();
    return stream_on(index, former);
  }
  bool queryStream(const c10::Stream& stream) const override {
    return core().query_stream(stream.device_index(), stream.id());
  }
  bool isStreamCapturing(const c10::Stream& stream) const NPU_OVERRIDE_IF_DECLARED {
    return records_tasks && core().capture_on(stream.device_index(), stream.id()).value_or(nullptr);
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    core().synchronize_stream(stream.device_index(), stream.id());
  }
  void synchronizeDevice(c10::DeviceIndex device) const override {
    const auto index = checked_index(device);
    core().synchronize_device(index);
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    record_on_stream(data, stream);
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex device,
              c10::EventFlag) const override {
    if (device != -1 && device != stream.device_index()) {
      early.refuse_event_device(device, stream.device_index());
    }
    const int64_t handle = *event ? handle_of(*event) : new_handle();
    core().record_event(handle, stream.device_index(), stream.id(), event_stands_for);
    *event = reinterpret_cast<void*>(handle);
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event) core().wait_event(handle_of(event), stream.device_index(), stream.id());
  }
  bool queryEvent(void* event) const override {
    return !event || core().query_event(handle_of(event));
  }
  void synchronizeEvent(void* event) const override {
    if (event) core().synchronize_event(handle_of(event));
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    const int64_t began = core().event_time(handle_of(start));
    return static_cast<double>(core().event_time(handle_of(end)) - began) / 1e6;
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    drop_handle(handle_of(event));
  }
};

const Guard& guard = *new Guard;

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return deviceCount() > 0; }
  bool hasPrimaryContext(c10::DeviceIndex device) const override {
    return device < started_devices;
  }
  c10::DeviceIndex deviceCount() const override { return guard.deviceCount(); }
  c10::DeviceIndex getCurrentDevice() const override { return thread_device; }
  void setCurrentDevice(c10::DeviceIndex device) const override { guard.setDevice({kNpu, device}); }
  c10::DeviceIndex exchangeDevice(c10::DeviceIndex device) const override {
    return guard.exchangeDevice({kNpu, device}).index();
  }
  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex device) const override {
    return exchangeDevice(device);
  }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override {
    return default_generator(device);
  }
  at::Generator getNewGenerator(c10::DeviceIndex device) const override {
    return new_generator(device);
  }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t nbytes) const override {
    const Block* block = block_of(storage);
    if (block && block->descriptor.is_internal) early.refuse_resize();
    resize_storage(storage, nbytes);
  }
};

}  // namespace

void register_device() {
  c10::impl::DeviceGuardImplRegistrar{kNpu, &guard};
  c10::SetAllocator(kNpu, device_allocator());
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}

void set_device_count(int count) { started_devices = count; }

// The hook starts the runtime, or raises: over a bad index, or in a forked child.
c10::DeviceIndex checked_index(c10::DeviceIndex index) {
  if (index < 0) index = thread_device;
  if (index >= started_devices) early.check_device(index);
  return index;
}

c10::DeviceIndex current_device() { return thread_device; }

int64_t current_stream(c10::DeviceIndex device) { return thread_streams[device]; }

bool is_of_a_callback(Lane lane) {
  return !callback_lanes.empty() && callback_lanes.back() == lane;
}

void note_chosen_device(c10::DeviceIndex device) {
  thread_has_chosen = true;
  if (device > 0) chosen_device = device;
}

// Tells Python if the first allocation on device 0 is by a thread that has not chosen it. A new
// thread starts there, which a program that chose another device seldom means.
void note_allocation_on(c10::DeviceIndex device) {
  if (device != 0 || uses_device_0.load(std::memory_order_relaxed)) return;
  uses_device_0 = true;
  if (!thread_has_chosen && chosen_device) early.note_default_device(chosen_device);
}

int64_t new_handle() { return ++last_handle; }

void drop_handle(int64_t handle) {
  std::lock_guard lock(handle_mutex);
  dropped_handles.push_back(handle);
}

Ints take_dropped_handles() {
  std::lock_guard lock(handle_mutex);
  return std::exchange(dropped_handles, {});
}

}  // namespace npu
