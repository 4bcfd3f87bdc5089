// Implements the device's generator. Each random op seeds a CPU generator from its seed and offset.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Generator.h>

#include "runtime.h"

namespace npu {
namespace {

constexpr uint64_t kOffsetStep = 4;

// Its bytes are what `get_state` returns.
struct State {
  uint64_t seed = c10::default_rng_seed_val, offset = 0;
};

struct Generator final : c10::GeneratorImpl {
  explicit Generator(c10::DeviceIndex device)
      : GeneratorImpl(c10::Device(kNpu, device),
                      c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}

  void set_current_seed(uint64_t seed) override {
    state.seed = seed;
    state.offset = 0;
  }
  void set_offset(uint64_t offset) override {
    early.check_rng_offset(offset);
    state.offset = offset;
  }
  uint64_t get_offset() const override { return state.offset; }
  uint64_t current_seed() const override { return state.seed; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return state.seed;
  }
  void set_state(const c10::TensorImpl& given) override {
    at::detail::check_rng_state(given);
    early.check_rng_state(given.numel());
    State read{.seed = 0};  // a state of 8 bytes has no offset
    std::memcpy(&read, given.data(), given.numel());
    set_offset(read.offset);
    state.seed = read.seed;
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto bytes = at::detail::empty_cpu({sizeof state}, c10::kByte);
    std::memcpy(bytes.mutable_data_ptr(), &state, sizeof state);
    return bytes.getIntrusivePtr();
  }
  Generator* clone_impl() const override {
    auto* copy = new Generator(device().index());
    copy->state = state;
    return copy;
  }

  State state;
};

// Applies SplitMix64's finaliser, since the CPU generator reads only the low 32 bits of its seed.
uint64_t scrambled(uint64_t value) {
  value = (value ^ (value >> 30)) * 0xBF58476D1CE4E5B9;
  value = (value ^ (value >> 27)) * 0x94D049BB133111EB;
  return value ^ (value >> 31);
}

}  // namespace

at::Generator new_generator(c10::DeviceIndex device) {
  return at::make_generator<Generator>(checked_index(device));
}

const at::Generator& default_generator(c10::DeviceIndex device) {
  static const auto& generators = *[] {
    auto* made = new std::vector<at::Generator>;
    for (int index = 0; index < kMaxDevices; ++index) {
      made->push_back(at::make_generator<Generator>(index));
      made->back().seed();
    }
    return made;
  }();
  return generators[checked_index(device)];
}

uint64_t draw_seed(const std::optional<at::Generator>& given, c10::DeviceIndex device) {
  at::Generator generator = given && given->defined() ? *given : default_generator(device);
  TORCH_CHECK(generator.device().type() == kNpu,
              "Expected a 'npu' device type for generator but found '",
              generator.device().type(), "'");
  std::lock_guard lock(generator.mutex());
  auto& state = generator.get<Generator>()->state;
  state.offset += kOffsetStep;
  return scrambled(scrambled(state.seed) + state.offset);
}

}  // namespace npu
