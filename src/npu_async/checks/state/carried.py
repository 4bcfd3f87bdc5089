"""The device tensors that a script carries from step to step outside its modules and optimizers.

Only a comparison of final states uses them. After a recovery, an average that was lost looks no
different from scratch memory, or from a statistic that rightly starts again.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from npu_async.checks.contents import Contents
from npu_async.checks.state import variables
from npu_async.checks.state.parts import UNKNOWN, OnHost, Part, digest, digest_of_tensor, local
from npu_async.checks.state.variables import Variable


@dataclass
class Held:
    """The tensors that one variable holds. They are in host memory, and outlive the variable."""

    tensors: list[Tensor]
    mirrors_weights: bool  # each is shaped like a parameter, or like all of them in one
    is_in_place: bool  # it has held these very tensors since it was first found

    @property
    def shapes(self) -> int:
        return digest([(tuple(tensor.shape), tensor.dtype) for tensor in self.tensors])

    @property
    def addresses(self) -> list[int]:
        return [_address_of(tensor) for tensor in self.tensors]

    def digests(self, contents: Contents) -> list[int]:
        return [digest_of_tensor(tensor, contents) for tensor in self.tensors]


class Final(NamedTuple):
    """What a variable ended with."""

    name: str
    shapes: int
    value: int
    is_state: bool  # or else it is a constant, a batch, a log or a spare copy


class CarriedTensors:
    """Follows a script's variables. It keeps none of the device's memory."""

    def __init__(self, on_host: OnHost, contents: Contents) -> None:
        self._on_host, self._contents = on_host, contents
        self._held: dict[str, Held] = {}
        self._first: dict[str, Final] = {}
        self._originals: set[int] = set()
        self._gradients: list[Tensor] = []

    def find(self, parts: list[Part], gradients: list[Tensor]) -> dict[str, Held]:
        """Look through the variables at a step, and return those that have not been read yet."""
        self._gradients = gradients
        self._held = self._held_by(variables.variables_of_callers(), parts)
        return {name: held for name, held in self._held.items() if name not in self._first}

    def find_at_end(self, parts: list[Part]) -> None:
        """Look again at the variables that outlast the program's functions."""
        self._held |= self._held_by(variables.variables_of_script(), parts)

    def forget(self) -> None:
        """Drop what was found before a restart, since the recovery may replace it."""
        self._held = {}

    def note_first_values(self, new: dict[str, Held]) -> None:
        for name, held in new.items():
            value = digest(held.digests(self._contents))
            self._first.setdefault(name, Final(name, held.shapes, value, False))

    def note_originals(self, digests: Iterable[int]) -> None:
        """Remember the tensors of modules and optimizers, by which their copies are known."""
        self._originals.update(digests)

    def final(self) -> Iterator[Final]:
        """Yield what each variable ended with."""
        for name, held in self._held.items():
            digests, first = held.digests(self._contents), self._first.get(name)
            if UNKNOWN in digests:  # Without its shapes it has no counterpart in another run.
                yield Final(name, UNKNOWN, UNKNOWN, is_state=False)
                continue
            value = digest(digests)
            is_updated = first is not None and first.shapes == held.shapes and first.value != value
            is_carried = held.mirrors_weights or (held.is_in_place and _are_matrices(held.tensors))
            is_a_copy = self._originals.issuperset(digests)
            yield Final(name, held.shapes, value, is_updated and is_carried and not is_a_copy)

    def _held_by(self, roots: list[Variable], parts: list[Part]) -> dict[str, Held]:
        """Return the device tensors that the variables lead to, other than the parts' own."""
        known = {_address_of(tensor) for part in parts for tensor in part.tensors.values()}
        known.update(map(_address_of, self._gradients))
        by_name: defaultdict[str, dict[int, Tensor]] = defaultdict(dict)
        for name, tensor in variables.tensors_in(roots):
            shard = local(tensor)
            if shard is not None and shard.device.type == "npu":
                alias = self._on_host(shard)
                if _address_of(alias) not in known:
                    by_name[name][id(tensor)] = alias
        weights = [list(part.tensors.values()) for part in parts if part.kind == "weights"]
        found, taken = {}, set[int]()
        for name in sorted(by_name, key=lambda name: -len(by_name[name])):
            if by_name[name].keys() <= taken:  # as a loop's variable, which is an item of a list
                continue
            taken |= by_name[name].keys()
            found[name] = self._held_as(name, list(by_name[name].values()), weights)
        return found

    def _held_as(self, name: str, tensors: list[Tensor], weights: list[list[Tensor]]) -> Held:
        """Describe a variable's tensors. Counters and scalars beside an average are left out."""
        if mirrors := _shaped_like(weights, tensors):
            return Held(mirrors, mirrors_weights=True, is_in_place=False)
        if (former := self._held.get(name)) is None:
            is_in_place = name not in self._first
        else:
            is_in_place = former.is_in_place and former.addresses == list(map(_address_of, tensors))
        return Held(tensors, mirrors_weights=False, is_in_place=is_in_place)


def _address_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _shaped_like(weights: list[list[Tensor]], tensors: list[Tensor]) -> list[Tensor]:
    """Return the tensors that have the shape of a parameter, or of a model's in one vector."""
    flat = {(sum(map(Tensor.numel, model)),) for model in weights}
    shapes = {tuple(parameter.shape) for model in weights for parameter in model} | flat
    floats = [tensor for tensor in tensors if tensor.is_floating_point()]
    # Vectors alone prove nothing, since a statistic for each class is as long as the last bias.
    telling = flat | {shape for shape in shapes if len(shape) > 1}
    if not any(tuple(tensor.shape) in telling for tensor in floats):
        return []
    return [tensor for tensor in floats if tuple(tensor.shape) in shapes]


def _are_matrices(tensors: list[Tensor]) -> bool:
    """Return False for scalars, vectors and counts, which are a program's logs and statistics."""
    return all(tensor.ndim > 1 and tensor.is_floating_point() for tensor in tensors)
