"""Finds what each op of a launched function reads and writes, for the check for races."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from npu_async.api.rank_client import RankClient
from npu_async.events.base import Span
from npu_async.events.inputs import Access, LaunchCall
from npu_async.ops.calls import tensors_of
from npu_async.ops.table import touches_data
from npu_async.runtime.describe import span_of


class AccessRecorder(TorchDispatchMode):
    """Collects the ranges of device memory that ops touch while it is active."""

    def __init__(self, client: RankClient) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._client = client
        self._reads: dict[Span, None] = {}
        self._writes: dict[Span, None] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not func.is_view and touches_data(func.overloadpacket.__name__):
            for position, formal in enumerate(func._schema.arguments):
                value = args[position] if position < len(args) else kwargs.get(formal.name)
                for tensor in tensors_of(value):
                    self.note(tensor, bool(formal.alias_info and formal.alias_info.is_write))
        return func(*args, **kwargs)

    def note(self, tensor: torch.Tensor, is_written: bool) -> None:
        """Record a read or a write of a tensor, if it is on the device."""
        if (block := self._client.block_of(tensor)) is not None:
            (self._writes if is_written else self._reads)[span_of(tensor, block)] = None

    def log(self, launch: LaunchCall) -> None:
        """Hand all that was recorded to the check, as the accesses of this launch."""
        access = Access(launch.name, tuple(self._reads), tuple(self._writes), source=launch.source)
        access.inside = launch.op
        if self._client.checks_races:
            self._client.call_from_kernel(access)
        self._client.race_watch.note_access(access)
