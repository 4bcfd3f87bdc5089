"""torch state that belongs to a process or a thread, although all ranks share one of each."""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch


class Modes(NamedTuple):
    """The modes of autograd and autocast, and the default dtype, that a task runs with."""

    grad: bool
    inference: bool
    autocast: bool
    autocast_dtype: torch.dtype
    autocast_depth: int
    autocast_cache: bool
    default_dtype: torch.dtype


_shared_modes = functools.cache(Modes)  # or every waiting task would hold copies


def current_modes() -> Modes:
    """Return this thread's modes. torch tells the depth of autocast only when that is changed."""
    torch.autocast_increment_nesting()
    return _shared_modes(
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.get_autocast_dtype("cpu"),
        torch.autocast_decrement_nesting(),
        torch.is_autocast_cache_enabled(),
        torch.get_default_dtype(),
    )


def switch_modes(old: Modes, new: Modes) -> None:
    """Set all modes but inference mode, which torch can only change with a guard."""
    torch.set_grad_enabled(new.grad)
    torch.set_autocast_enabled("cpu", new.autocast)
    torch.set_autocast_dtype("cpu", new.autocast_dtype)
    torch.set_autocast_cache_enabled(new.autocast_cache)
    torch.set_default_dtype(new.default_dtype)
    for _ in range(old.autocast_depth, new.autocast_depth):
        torch.autocast_increment_nesting()
    for _ in range(new.autocast_depth, old.autocast_depth):
        torch.autocast_decrement_nesting()
    if old.autocast_depth:  # its cached casts would go stale once the weights change
        torch.clear_autocast_cache()


def _position(state: torch.Tensor) -> bytes:
    """Return the part of a generator's state, after its seed, that says how much it has drawn."""
    return ctypes.string_at(state.data_ptr() + 8, 16)


_NOTHING_DRAWN = _position(torch.Generator().manual_seed(0).get_state())


class Rng:
    """A rank's state of torch's default generator: 5 KiB, or only a seed until it has drawn."""

    __slots__ = ("_seed", "_state")

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._state: torch.Tensor | None = None

    def swap_in(self) -> torch.Tensor:
        """Give the default generator this rank's state, and return the state that it had."""
        generator = torch.default_generator
        outer = generator.get_state()
        if self._state is None:
            generator.manual_seed(self._seed)
        else:
            generator.set_state(self._state)
        return outer

    def swap_out(self, outer: torch.Tensor) -> None:
        """Keep the default generator's state as this rank's, and give it `outer` back."""
        generator = torch.default_generator
        self._state = generator.get_state()
        if _position(self._state) == _NOTHING_DRAWN:
            self._state, self._seed = None, generator.initial_seed()
        generator.set_state(outer)


@contextmanager
def running_with(rng: Rng, modes: Modes) -> Iterator[None]:
    """Use a rank's random state and the given modes while this lasts."""
    outer, outer_rng = current_modes(), rng.swap_in()
    try:
        with torch.inference_mode(modes.inference):
            switch_modes(outer, modes)
            yield
    finally:
        switch_modes(current_modes(), outer)
        rng.swap_out(outer_rng)
