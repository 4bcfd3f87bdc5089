"""With --check-races: logs what each op reads and writes."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from npu_async.dropin.native.load import native
from npu_async.dropin.process.session import Session
from npu_async.events import inputs
from npu_async.events.base import Span

_BEFORE_ANY_DEVICE = 1


class Accesses:
    def __init__(self, session: Session) -> None:
        self._call = session.call
        if session.checks_races:
            native.start_checking_races()
            _watch_tolist()
            torch.serialization.register_package(_BEFORE_ANY_DEVICE, _note_saved, lambda *_: None)

    def note_access(
        self, name: str, device: int, stream: int, blocks: int, read_numbers: int, *numbers: int
    ) -> None:
        """A stream of -1 is the host. The spans that are read lead."""
        reads, writes = _spans(numbers[:read_numbers]), _spans(numbers[read_numbers:])
        call = inputs.Access(name, tuple(reads), tuple(dict.fromkeys(writes)), blocks=bool(blocks))
        if stream >= 0:
            call.device, call.stream = device, stream
        self._call(call)


def _spans(numbers: Iterable[int]) -> Iterator[Span]:
    rest = iter(numbers)
    for block in rest:
        start, end, count = itertools.islice(rest, 3)
        yield Span(block, start, end, tuple(itertools.islice(rest, count)))


def _note_saved(storage: Any) -> None:
    """`torch.save` asks every device whether a storage is its own."""
    if storage.device.type == "cpu":
        whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage.untyped())
        native.note_host_read("torch.save", whole)


def _watch_tolist() -> None:
    """It reads memory without any op."""
    tensors: Any = torch.Tensor
    plain = tensors.tolist

    def tolist(self: torch.Tensor) -> Any:
        native.note_host_read("tolist", self)
        return plain(self)

    tensors.tolist = tolist
