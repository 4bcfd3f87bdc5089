"""Follows damaged bytes in one process: into a step, a checkpoint or the final weights."""

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch

from npu_async.events.inputs import DamageKept
from npu_async.hccl.transfer import as_bytes

Tensors = Mapping[str, torch.Tensor]  # in host memory, by the keys of a `Weights` event


class Damage(Protocol):
    tensor: str | None
    pattern: bytes

    @property
    def is_unrepaired(self) -> bool: ...
    def lies_in(self, on_host: torch.Tensor) -> bool: ...


class Used(NamedTuple):
    """Damage that a step has read, and so spread."""

    damage: Damage
    optimizer: str
    shape: torch.Size
    after_restart: bool


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return as_bytes(tensor.detach().resolve_conj().resolve_neg().reshape(-1)).numpy().data


def checksums(tensors: Tensors) -> dict[str, int]:
    """0 for all zeros, which ranks have in common whether or not they are replicas."""
    data = {key: _bytes_of(tensor) for key, tensor in tensors.items()}
    return {key: zlib.crc32(data[key]) if tensors[key].any() else 0 for key in tensors}


def _state_in(sums: Mapping[str, int]) -> int:
    return hash(frozenset(item for item in sums.items() if not item[0].endswith(".grad")))


class DamageTrail:
    def __init__(self, damaged: Sequence[Damage]) -> None:
        self._damaged = damaged  # it grows as faults fire
        self._used: dict[Damage, Used] = {}
        self._good_states: set[int] = set()

    def note_state(self, optimizer: str, sums: Mapping[str, int]) -> None:
        """A state that it was in before any damage means that the program has rolled back."""
        if _state_in(sums) in self._good_states:
            self._used = {d: each for d, each in self._used.items() if each.optimizer != optimizer}
        elif not self._damaged:
            self._good_states.add(_state_in(sums))

    def about_to_use(self, optimizer: str, tensors: Tensors, after_restart: bool) -> list[Used]:
        return [
            Used(damage, optimizer, tensor.shape, after_restart)
            for damage in self._damaged
            if damage.is_unrepaired
            for tensor in filter(damage.lies_in, tensors.values())
        ]

    def note_used(self, used: Iterable[Used]) -> None:
        self._used.update((each.damage, each) for each in used)

    def kept_in(self, result: str, tensors: Sequence[torch.Tensor]) -> Iterator[DamageKept]:
        for damage in self._damaged:
            used = self._used.get(damage)
            name = damage.tensor or "a tensor"
            if any(_holds(each, damage) for each in tensors):
                yield DamageKept(name, result, is_certain=True)
            elif used is not None and any(each.shape == used.shape for each in tensors):
                yield DamageKept(name, result, is_certain=used.after_restart)


def _holds(tensor: torch.Tensor, damage: Damage) -> bool:
    if damage.lies_in(tensor):
        return damage.is_unrepaired
    is_telling = len(set(damage.pattern)) > 8  # or a tensor could have such bytes by chance
    return is_telling and damage.pattern in bytes(_bytes_of(tensor))
