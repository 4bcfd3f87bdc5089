"""With --check-races: logs what each op reads and writes."""

from typing import Any

import torch

from npu_async.dropin.native.load import native
from npu_async.dropin.process.bridge import Bridge
from npu_async.events import inputs
from npu_async.runtime.describe import span_of_view, touches_data

_BEFORE_ANY_DEVICE = 1
Views = list[tuple[int, int, int, list[int], list[int]]]


class Accesses:
    def __init__(self, bridge: Bridge) -> None:
        self._call = bridge.call
        if bridge.process.job.run.check_races:
            native.start_checking_races()
            for name in ("tolist", "numpy"):
                _watch_method(name)
            torch.serialization.register_package(_BEFORE_ANY_DEVICE, _note_saved, lambda *_: None)

    def note_access(
        self, op: str, device: int, stream: int, blocks: bool, reads: Views, writes: Views
    ) -> None:
        """A stream of -1 is the host."""
        name = op.rpartition(":")[2]
        read, written = (tuple(span_of_view(*view) for view in each) for each in (reads, writes))
        call = inputs.Access(name, read, tuple(dict.fromkeys(written)), blocks=blocks)
        if stream >= 0:
            call.device, call.stream = device, stream
        if stream >= 0 or touches_data(name):
            self._call(call)


def _note_saved(storage: Any) -> None:
    """`torch.save` asks every device whether a storage is its own."""
    if storage.device.type == "cpu":
        whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage.untyped())
        native.note_host_read("torch.save", whole)


def _watch_method(name: str) -> None:
    """One that reads memory without any op."""
    plain = getattr(torch.Tensor, name)

    def watched(self: torch.Tensor, **options: Any) -> Any:
        native.note_host_read(name, self)
        return plain(self, **options)

    setattr(torch.Tensor, name, watched)
