"""With --check-races: logs what each op reads and writes."""

from typing import Any

import torch

from npu_async.dropin.native.load import native
from npu_async.dropin.process.session import Session
from npu_async.events import inputs
from npu_async.events.base import Span


class Accesses:
    def __init__(self, session: Session) -> None:
        self._call = session.call
        if session.checks_races:
            native.start_checking_races()
            _watch_tolist()

    def note_access(
        self, name: str, device: int, stream: int, blocks: int, read_numbers: int, *numbers: int
    ) -> None:
        """A stream of -1 is the host. Four numbers make a span, and those that are read lead."""
        fours = (numbers[at : at + 4] for at in range(0, len(numbers), 4))
        spans = [Span(block, start, end, bool(has_gaps)) for block, start, end, has_gaps in fours]
        reads, writes = spans[: read_numbers // 4], dict.fromkeys(spans[read_numbers // 4 :])
        call = inputs.Access(name, tuple(reads), tuple(writes), blocks=bool(blocks))
        if stream >= 0:
            call.device, call.stream = device, stream
        self._call(call)


def _watch_tolist() -> None:
    """It reads memory without any op."""
    tensors: Any = torch.Tensor
    plain = tensors.tolist

    def tolist(self: torch.Tensor) -> Any:
        native.note_host_read("tolist", self)
        return plain(self)

    tensors.tolist = tolist
