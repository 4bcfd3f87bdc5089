"""A rank's device: memory, streams and unsafe marks."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, final

import torch

from npu_async.errors import ErrCode, Failure
from npu_async.events import inputs
from npu_async.runtime.api.port import Port
from npu_async.runtime.api.stream import Stream, current_stream_id
from npu_async.runtime.api.tracking import Tracker

_MAX_POISONED_BYTES = 1 << 26  # beyond this, touching every page would cost real memory


@final
class Device:
    """Its tensors are CPU tensors whose storage it has allocated."""

    def __init__(self, port: Port, tracker: Tracker) -> None:
        self._port = port
        self._tracker = tracker
        self._process = port.process

    @property
    def index(self) -> int:
        """The logical index, among the devices that ASCEND_RT_VISIBLE_DEVICES leaves."""
        return self._process.log.device

    @property
    def physical_id(self) -> int:
        return self._process.job.topology.visible[self.index]

    @property
    def name(self) -> str:
        return self._process.job.topology.chip.name

    @property
    def total_memory(self) -> int:
        return self._process.device.allocator.capacity

    @property
    def queue_status(self) -> str:
        """The task queue's status, such as "RUN" or "UCE_EXIT"."""
        return self._process.device.queue.status.name

    def tensor(self, data: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
        """A contiguous copy of a tensor, or of anything that `torch.tensor` takes."""
        source = torch.as_tensor(data, dtype=dtype).detach()
        return self._new(source.shape, source.dtype, source, "copy")

    def zeros(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return self._new(shape, dtype, torch.zeros((), dtype=dtype), "fill")

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Filled with 0xFF bytes, which are NaN or -1, so that reading it unwritten shows."""
        return self._new(shape, dtype, None, None)

    def _new(
        self,
        shape: Sequence[Any],
        dtype: torch.dtype | None,
        source: torch.Tensor | None,
        written_by: str | None,
    ) -> torch.Tensor:
        self._port.check_reachable()
        if len(shape) == 1 and isinstance(shape[0], Sequence):
            shape = shape[0]
        if not all(isinstance(size, numbers.Integral) and int(size) >= 0 for size in shape):
            raise ValueError(f"a shape is whole numbers of 0 or more, not {tuple(shape)}")
        shape = tuple(map(int, shape))
        itemsize = (dtype or torch.get_default_dtype()).itemsize
        nbytes = math.prod(shape) * itemsize

        def make() -> torch.Tensor:
            tensor = torch.empty(tuple(shape), dtype=dtype)
            if source is not None:
                tensor.copy_(source)
            elif 0 < nbytes <= _MAX_POISONED_BYTES:
                tensor.view(-1).view(torch.uint8).fill_(1 if dtype is torch.bool else 0xFF)
            return tensor

        stream = current_stream_id(self._port)
        return self._port.allocate(nbytes, itemsize, stream, make, written_by)

    async def to_host(self, tensor: torch.Tensor) -> torch.Tensor:
        """`tensor.cpu()`: waits for the current stream, then copies."""
        reads = self._port.describe(tensor)
        await self._port.wait(inputs.Synchronize(reads, stream=current_stream_id(self._port)))
        return tensor.detach().clone()

    async def synchronize(self) -> None:
        await self._port.wait(inputs.Synchronize())

    @property
    def default_stream(self) -> Stream:
        return Stream(self._port, self._tracker, 0)

    def new_stream(self, priority: int = 0, *, sync_launch: bool = False) -> Stream:
        """The next of a pool of 32. A `sync_launch` stream bypasses the task queue and a stop."""
        pool = "sync" if sync_launch else "high" if priority < 0 else "normal"
        return Stream(self._port, self._tracker, self._port.call(inputs.NewStream(pool)))

    def record_stream(self, tensor: torch.Tensor, stream: Stream) -> None:
        """Once the tensor is freed, keep its block until `stream` has caught up."""
        if (block := self._block(tensor)) is not None:
            self._port.call(inputs.RecordStream(block, stream=stream.id))

    def memory_stats(self) -> dict[str, int]:
        """The keys of `torch.npu.memory_stats`."""
        self._port.check_reachable()
        self._port.report_frees()
        return self._process.device.allocator.stats.flat()

    def memory_allocated(self) -> int:
        return self.memory_stats()["allocated_bytes.all.current"]

    def memory_reserved(self) -> int:
        return self.memory_stats()["reserved_bytes.all.current"]

    def reset_peak_memory_stats(self) -> None:
        self._port.check_reachable()
        self._port.report_frees()
        self._process.device.allocator.stats.reset_peaks()

    def set_memory_fraction(self, fraction: float) -> None:
        if not 0 <= fraction <= 1:
            raise ValueError(f"Invalid fraction value: {fraction}. Allowed range: 0~1")
        self._port.call(inputs.SetMemoryFraction(float(fraction)))

    async def empty_cache(self) -> None:
        await self._port.wait(inputs.EmptyCache())

    def is_safe(self, data: torch.Tensor | torch.UntypedStorage) -> bool:
        """Whether its block lacks the unsafe mark, whatever `unsafe_check` is."""
        return self._process.unsafe.is_safe(self._block(data))

    def mark_safe(self, data: torch.Tensor | torch.UntypedStorage) -> None:
        """Clear the mark. The data stays as damaged as it was."""
        if (block := self._block(data)) is not None:
            self._port.call(inputs.MarkSafe(block))

    def mark_all_unsafe(self) -> None:
        self._port.call(inputs.MarkAllUnsafe())

    @property
    def unsafe_check(self) -> bool:
        """Whether ops refuse marked tensors."""
        return self._process.unsafe.check_enabled

    @unsafe_check.setter
    def unsafe_check(self, enabled: bool) -> None:
        self._port.call(inputs.SetUnsafeCheck(bool(enabled)))

    def _block(self, data: object) -> int | None:
        if isinstance(data, torch.Tensor):
            return self._port.block_of(data)
        if isinstance(data, torch.UntypedStorage):
            return self._port.block_of_storage(data)
        text = f"param type should be Tensor, could not be {type(data)}"
        raise self._process.host.spell(Failure(text, ErrCode.TYPE))

    def __repr__(self) -> str:
        return f"<Device npu:{self.index} of rank {self._process.log.rank}>"
