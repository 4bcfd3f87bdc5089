"""Each device's default generator."""

from collections.abc import Callable, Iterable

import torch

from npu_async.dropin.native.load import native
from npu_async.dropin.process.state import state
from torch_npu._not_emulated import stand_ins
from torch_npu.npu.utils import Device, _checked_index

__getattr__ = stand_ins(__name__)

__all__ = [
    "get_rng_state",
    "get_rng_state_all",
    "initial_seed",
    "manual_seed",
    "manual_seed_all",
    "seed",
    "seed_all",
    "set_rng_state",
    "set_rng_state_all",
]


def _generator(device: Device = None) -> torch.Generator:
    """Return a device's default generator, by default the current device's."""
    if isinstance(device, str | torch.device):  # only the index counts, so "cuda:1" will do
        device = torch.device(device).index
    generator: torch.Generator = native.default_generator(_checked_index(device))
    return generator


def _for_all(action: Callable[[torch.Generator], object]) -> None:
    """Apply the action to each device's generator, once the runtime is initialised."""

    def apply() -> None:
        for index in range(state.device_count()):
            action(_generator(index))

    state.lazy_call(apply)


def get_rng_state(device: Device = "npu") -> torch.Tensor:
    return _generator(device).get_state()


def get_rng_state_all() -> list[torch.Tensor]:
    return list(map(get_rng_state, range(state.device_count())))


def set_rng_state(new_state: torch.Tensor, device: Device = "npu") -> None:
    copy = new_state.clone(memory_format=torch.contiguous_format)
    state.lazy_call(lambda: _generator(device).set_state(copy))


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for index, new_state in enumerate(new_states):
        set_rng_state(new_state, index)


def manual_seed(seed: int) -> None:
    value = int(seed)
    state.lazy_call(lambda: _generator().manual_seed(value))


def manual_seed_all(seed: int) -> None:
    value = int(seed)
    _for_all(lambda generator: generator.manual_seed(value))


def seed() -> None:
    state.lazy_call(lambda: _generator().seed())


def seed_all() -> None:
    manual_seed_all(torch.Generator().seed())


def initial_seed() -> int:
    return _generator().initial_seed()
