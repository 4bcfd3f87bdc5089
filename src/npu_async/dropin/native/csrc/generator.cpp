// Implements the device's generator. Each random op seeds a CPU generator from its seed and offset.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Generator.h>

#include "graphs.h"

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

  void set_current_seed(uint64_t seed) override { restore({seed, 0}); }
  void set_offset(uint64_t offset) override {
    refuse_in_capture("set_offset");
    restore({state.seed, offset});
  }
  uint64_t get_offset() const override {
    refuse_in_capture("get_offset");
    return state.offset;
  }
  uint64_t current_seed() const override { return state.seed; }
  uint64_t seed() override {
    refuse_in_capture("seed");
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return state.seed;
  }
  void set_state(const c10::TensorImpl& given) override {
    at::detail::check_rng_state(given);
    early.check_rng_state(given.numel());
    State read{.seed = 0};  // a state of 8 bytes has no offset
    std::memcpy(&read, given.data(), given.numel());
    restore(read);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const auto draws = captured_draws();
    const State shown{state.seed, draws ? draws->length : state.offset};
    auto bytes = at::detail::empty_cpu({sizeof shown}, c10::kByte);
    std::memcpy(bytes.mutable_data_ptr(), &shown, sizeof shown);
    return bytes.getIntrusivePtr();
  }
  Generator* clone_impl() const override {
    refuse_in_capture("clone_impl");
    auto* copy = new Generator(device().index());
    copy->state = state;
    return copy;
  }

  // Within a capture, an offset counts from where each replay will find the generator.
  void restore(State given) {
    if (given.offset) early.check_rng_offset(given.offset);
    if (const auto draws = captured_draws()) {
      if (given.seed != state.seed) early.refuse_in_capture("set_current_seed");
      draws->length = given.offset;
    } else {
      state = given;
    }
  }

  void refuse_in_capture(const char* method) const {
    if (current_capture(device().index())) early.refuse_in_capture(method);
  }

  // Returns its part in the capture that the current stream is within, or null.
  std::shared_ptr<GraphDraws> captured_draws() const {
    const auto capture = current_capture(device().index());
    if (!capture) return nullptr;
    for (const auto& draws : capture->draws) {
      if (draws->generator.unsafeGetGeneratorImpl() == this) return draws;
    }
    const at::Generator self(
        c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(const_cast<Generator*>(this)));
    return capture->draws.emplace_back(std::make_shared<GraphDraws>(GraphDraws{self}));
  }

  State state;
};

// Applies SplitMix64's finaliser, since the CPU generator reads only the low 32 bits of its seed.
uint64_t scrambled(uint64_t value) {
  value = (value ^ (value >> 30)) * 0xBF58476D1CE4E5B9;
  value = (value ^ (value >> 27)) * 0x94D049BB133111EB;
  return value ^ (value >> 31);
}

uint64_t seed_at(uint64_t seed, uint64_t offset) { return scrambled(scrambled(seed) + offset); }

}  // namespace

at::Generator new_generator(c10::DeviceIndex device) {
  return at::make_generator<Generator>(checked_index(device));
}

const at::Generator& default_generator(c10::DeviceIndex device) {
  static const auto& generators = *[] {
    auto* made = new std::vector<at::Generator>;
    for (int index = 0; index < kMaxDevices; ++index) {
      made->push_back(at::make_generator<Generator>(index));
      made->back().get<Generator>()->state.seed = c10::detail::getNonDeterministicRandom(true);
    }
    return made;
  }();
  return generators[checked_index(device)];
}

Seed draw_seed(const std::optional<at::Generator>& given, c10::DeviceIndex device) {
  at::Generator generator = given && given->defined() ? *given : default_generator(device);
  TORCH_CHECK(generator.device().type() == kNpu,
              "Expected a 'npu' device type for generator but found '",
              generator.device().type(), "'");
  if (const auto draws = generator.get<Generator>()->captured_draws()) {
    draws->length += kOffsetStep;
    return [draws, offset = draws->length] {
      return seed_at(draws->seed, draws->first_offset + offset);
    };
  }
  std::lock_guard lock(generator.mutex());
  auto& state = generator.get<Generator>()->state;
  state.offset += kOffsetStep;
  return [seed = seed_at(state.seed, state.offset)] { return seed; };
}

void draw_for_replay(Capture& capture) {
  for (const auto& draws : capture.draws) {
    std::lock_guard lock(draws->generator.mutex());
    auto& state = draws->generator.get<Generator>()->state;
    draws->seed = state.seed;
    draws->first_offset = std::exchange(state.offset, state.offset + draws->length);
  }
}

}  // namespace npu
