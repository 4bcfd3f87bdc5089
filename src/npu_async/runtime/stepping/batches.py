"""Counts the tokens and samples that enter a model, from the arguments of its modules."""

import math
from collections import Counter, UserDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from npu_async.checks.state.names import modules_in, own_shard, own_tensors

_INDEX_TYPES = (torch.int32, torch.int64)
_CONTAINER_DEPTH = 3  # the arguments, a batch among them, and a list in that


@dataclass
class Entry:
    """What has entered a model in one forward pass."""

    model: int  # the id of the outermost module
    indices: tuple[int, ...] = ()  # the shape of its tokens
    width: int = 1  # of their embedding
    samples: int = 0
    takes_tokens: bool = True  # until a layer has run, after which a lookup is not the input's

    @property
    def tokens(self) -> int:
        return math.prod(self.indices) if self.indices else 0


@dataclass
class Tally:
    """The passes of one step."""

    entries: list[Entry] = field(default_factory=list)
    # How many layers got all of the tokens (1), half of them (2), and so on.
    divisors: Counter[float] = field(default_factory=Counter)
    has_batch_second: bool = False  # The model says that its first dimension is the sequence.

    def tokens(self) -> int | None:
        return self._total(lambda entry: entry.tokens)

    def samples(self) -> int | None:
        """Return the rows of the tokens, or in a step with no tokens, those of the input."""
        if self.tokens() == 0:
            samples = self._total(lambda entry: entry.samples)
        else:
            samples = self._total(lambda entry: entry.indices[0] if entry.indices else 0)
        return None if samples and self.has_batch_second else samples

    def usual_divisor(self) -> float:
        """Return how many times more tokens were looked up than most layers then got."""
        return self.divisors.most_common(1)[0][0] if self.divisors else 1

    def _total(self, count: Callable[[Entry], int]) -> int | None:
        """Add up each model's passes. Several models share a batch only if their sums agree."""
        by_model: Counter[int] = Counter()
        for entry in self.entries:
            by_model[entry.model] += count(entry)
        totals = set(by_model.values()) - {0}
        return None if len(totals) > 1 else max(totals, default=0)


class BatchWatch:
    """Is told of each module that runs in a forward pass of training."""

    def __init__(self) -> None:
        self.tally = Tally()
        self.entry: Entry | None = None  # of the pass that is under way
        self._ended: list[tuple[int, Tally]] = []  # each with the optimizer that stepped next
        self._ends: dict[int, list[int]] = {}  # for each optimizer's steps, how many had ended
        self._cycle_starts: list[int] = []  # in each step, how many passes came before

    def begin_pass(self, model: Module, arguments: object, was_received: bool) -> None:
        """Note the call of an outermost module. `was_received` says that a peer sent its input."""
        tensors = list(dense_tensors_in(arguments))
        entry = self.entry = Entry(id(model))
        self.tally.entries.append(entry)
        floats = [tensor for tensor in tensors if tensor.is_floating_point() and tensor.dim() > 1]
        indices = next(filter(_could_be_tokens, tensors), None)
        if was_received or any(tensor.requires_grad for tensor in floats):
            entry.takes_tokens = False
        elif floats and indices is None:
            entry.takes_tokens = False  # Any lookup is of positions or of classes.
        if floats and floats[0] is tensors[0] and not (was_received or floats[0].requires_grad):
            entry.samples = own_shard(floats[0]).shape[0]
        self.note_module(model, tensors)

    def note_compiled(self, model: Module, arguments: object) -> None:
        """Take the tokens from a compiled model's arguments, as its modules are never called."""
        first = next(dense_tensors_in(arguments), None)
        members = [module for _, module in modules_in(model)]
        self.tally.has_batch_second |= any(map(_has_batch_second, members))
        embedding = next((module for module in members if "embedding_dim" in vars(module)), None)
        if embedding is not None and first is not None:
            self.note_module(embedding, (first,))

    def note_arguments_of_a_stage(self, arguments: object) -> None:
        """Note what a module within a pipeline's stage is given.

        Activations that come before any lookup show a later stage, even if the stage was not called
        with them. It may still look tokens up, for a head that predicts further ones.
        """
        entry = self.entry
        if entry is not None and entry.takes_tokens and not entry.tokens:
            given = (tensor for tensor in dense_tensors_in(arguments) if tensor.requires_grad)
            entry.takes_tokens = all(isinstance(tensor, Parameter) for tensor in given)

    def note_module(self, module: Module, arguments: object) -> None:
        """Note the call of any module within the pass."""
        if (entry := self.entry) is None:
            return
        self.tally.has_batch_second |= _has_batch_second(module)
        first = next(dense_tensors_in(arguments), None)
        if first is None or (weight := _weight_of(module)) is None:
            return
        if first.dtype not in _INDEX_TYPES:
            entry.takes_tokens = False
            if entry.tokens and first.dim() == 3 and first.shape[-1] == entry.width:
                self.tally.divisors[entry.tokens * entry.width / max(1, first.numel())] += 1
        elif entry.takes_tokens and _could_be_tokens(first):
            indices = own_shard(first)
            # Positions may be looked up first, but there are never more of them than of tokens.
            if indices.numel() > entry.tokens:
                entry.indices = tuple(indices.shape)
                entry.width = _width_of(module, weight)

    def end_step(self, optimizer: int) -> None:
        """Note a step of the optimizer with this id. Steps with no pass between them are one."""
        if self.tally.entries:
            self._ended.append((optimizer, self.tally))
        self.tally, self.entry = Tally(), None
        ends = self._ends.setdefault(optimizer, [])
        if self._ended and len(self._ended) not in ends[-1:]:
            ends.append(len(self._ended))

    def begin_cycle(self) -> None:
        """Note that a step has come to the point from which a long one is measured."""
        self._cycle_starts.append(len(self.tally.entries))

    def first_cycle(self) -> Tally | None:
        """Return the passes from that point of the first step to the same of the second."""
        if len(self._ended) != 1 or len(self._cycle_starts) != 2:
            return None
        [(_, first)], (start, end) = self._ended, self._cycle_starts
        return replace(first, entries=first.entries[start:] + self.tally.entries[:end])

    def second_step(self) -> Tally | None:
        """Return the passes of the step that is timed: the second of the slowest optimizer.

        There is none if optimizers take turns, since each may use the same batch again.
        """
        periods = [(ends[1], ends[0]) for ends in self._ends.values() if len(ends) > 1]
        end, start = max(periods, default=(0, 0))
        ended = self._ended[start:end]
        if len({optimizer for optimizer, _ in ended}) != 1:
            return None
        return Tally(
            entries=[entry for _, tally in ended for entry in tally.entries],
            divisors=sum((tally.divisors for _, tally in ended), Counter[float]()),
            has_batch_second=any(tally.has_batch_second for _, tally in ended),
        )


def dense_tensors_in(value: object, depth: int = 0) -> Iterator[Tensor]:
    """Yield the dense tensors among a call's arguments, in their order."""
    if isinstance(value, Tensor):
        if not value.is_nested:
            yield value
    elif depth <= _CONTAINER_DEPTH and isinstance(value, list | tuple | dict | UserDict):
        # Any other mapping may compute its values, or raise, as a configuration does.
        for item in value if isinstance(value, list | tuple) else value.values():
            yield from dense_tensors_in(item, depth + 1)


def _could_be_tokens(tensor: Tensor) -> bool:
    return tensor.dtype in _INDEX_TYPES and tensor.dim() == 2


def _has_batch_second(module: Module) -> bool:
    return vars(module).get("batch_first") is False


def _weight_of(module: Module) -> Tensor | None:
    """Return a module's own weight. Reading the attribute could make a wrapper gather it."""
    weight = dict(own_tensors(module, "_parameters")).get("weight", vars(module).get("weight"))
    return weight if isinstance(weight, Tensor) else None


def _width_of(embedding: Module, weight: Tensor) -> int:
    width = vars(embedding).get("embedding_dim")
    if isinstance(width, int):
        return width
    return weight.shape[-1] if weight.dim() == 2 else 1
