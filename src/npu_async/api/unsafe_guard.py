"""Applies the unsafe-data check to each op that a launched Python function runs."""

from collections.abc import Iterator
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

from npu_async.api.rank_client import RankClient
from npu_async.errors import Failure
from npu_async.events.inputs import MarkSafe
from npu_async.ops.calls import tensors_of
from npu_async.ops.row import Runs
from npu_async.ops.table import row_of


class UnsafeGuard(TorchDispatchMode):
    """Refuses ops on blocks that are marked unsafe, and clears the mark of a copy's destination."""

    def __init__(self, client: RankClient) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._client = client

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        row, process = row_of(func.name()), self._client.process
        written, read = (args[:1], args[1:]) if row.is_a_copy_in_place else ((), args)
        if row.runs is not Runs.AS_AN_ALIAS:
            try:
                process.unsafe.check(self._blocks(*read, kwargs.get("out")))
            except Failure as failure:
                raise process.host.to_exception(failure) from None
        for block in self._blocks(*written):
            if block is not None and not process.unsafe.is_safe(block):
                self._client.call_from_kernel(MarkSafe(block))
        return func(*args, **kwargs)

    def _blocks(self, *values: object) -> Iterator[int | None]:
        return map(self._client.block_of, tensors_of(*values))
