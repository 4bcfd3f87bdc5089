"""A rank's device: memory, storages, streams and unsafe marks."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, TypeVar, final

import torch
from torch.types import FileLike

from npu_async.api import checkpoints
from npu_async.api.rank_client import RankClient
from npu_async.api.sharing import ShareHandle, open_shared, share
from npu_async.api.storages import RankStorages, poisoned
from npu_async.api.stream import Stream, current_stream_id
from npu_async.api.tracking import Tracker
from npu_async.device.formats import Format
from npu_async.errors import ErrCode, Failure
from npu_async.events import inputs
from npu_async.events.source import calling_line
from npu_async.runtime.describe import span_of

T = TypeVar("T")


def _whole_numbers(shape: Sequence[Any]) -> tuple[int, ...]:
    """Return a shape as a tuple of ints, whether it came as several sizes or as one sequence."""
    if len(shape) == 1 and isinstance(shape[0], Sequence):
        shape = shape[0]
    if not all(isinstance(size, numbers.Integral) and int(size) >= 0 for size in shape):
        raise ValueError(f"a shape is whole numbers of 0 or more, not {tuple(shape)}")
    return tuple(map(int, shape))


@final
class Device:
    """A rank's NPU. Its tensors are CPU tensors whose storage it has allocated."""

    def __init__(self, client: RankClient, tracker: Tracker) -> None:
        self._client = client
        self._tracker = tracker
        self._process = client.process
        self._storages = RankStorages(client, tracker)

    @property
    def index(self) -> int:
        """The logical index, among the devices that ASCEND_RT_VISIBLE_DEVICES leaves."""
        return self._process.log.device

    @property
    def physical_id(self) -> int:
        """Its number on its server, before ASCEND_RT_VISIBLE_DEVICES renumbers it."""
        return self._process.job.topology.visible[self.index]

    @property
    def name(self) -> str:
        """The chip's name, such as Ascend910B3."""
        return self._process.job.topology.chip.name

    @property
    def total_memory(self) -> int:
        """The device's memory, in bytes."""
        return self._process.device.allocator.capacity

    @property
    def queue_status(self) -> str:
        """The task queue's status, such as "RUN" or "UCE_EXIT"."""
        return self._process.device.queue.status.name

    def tensor(self, data: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Return a contiguous copy on the device of a tensor, or of what `torch.tensor` takes."""
        self._client.refuse_overrun("device.tensor", data)
        source = torch.as_tensor(data, dtype=dtype).detach()
        return self._new(source.shape, source.dtype, source, "copy")

    def zeros(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Return a new tensor of zeros on the device."""
        return self._new(shape, dtype, torch.zeros((), dtype=dtype), "fill")

    def empty(
        self, *shape: int, dtype: torch.dtype | None = None, format: int | str | None = None
    ) -> torch.Tensor:
        """Return a new tensor of 0xFF bytes (NaN or -1), so that reading it unwritten shows."""
        if format is None:
            return self._new(shape, dtype, None, None)
        self._client.check_reachable()
        return self._storages.empty(_whole_numbers(shape), dtype, self.index, format)

    def _new(
        self,
        shape: Sequence[Any],
        dtype: torch.dtype | None,
        source: torch.Tensor | None,
        written_by: str | None,
    ) -> torch.Tensor:
        """Allocate a tensor, and fill it from `source` or else with 0xFF bytes."""
        self._client.check_reachable()
        shape = _whole_numbers(shape)
        itemsize = (dtype or torch.get_default_dtype()).itemsize
        nbytes = math.prod(shape) * itemsize

        def make() -> torch.Tensor:
            tensor = torch.empty(tuple(shape), dtype=dtype)
            return poisoned(tensor) if source is None else tensor.copy_(source)

        stream = current_stream_id(self._client)
        return self._client.allocate(nbytes, itemsize, stream, make, written_by)

    async def to_host(self, tensor: torch.Tensor) -> torch.Tensor:
        """Wait for the current stream and return a copy on the host, as `tensor.cpu()` does."""
        reads = self._client.describe(tensor)
        client, stream = self._client, current_stream_id(self._client)
        await client.wait(inputs.Synchronize(reads, stream=stream))
        if reads.block is not None and (client.checks_races or client.race_watch.is_checking):
            spans = (span_of(tensor, reads.block),)
            access = inputs.Access("to_host", spans, (), None, True, stream=stream)
            access.source = calling_line()
            if client.checks_races:
                client.call(access)
            client.race_watch.note_access(access)
        client.refuse_overrun("to_host", tensor)
        return tensor.detach().clone()

    async def synchronize(self) -> None:
        """Wait for all its streams, and raise the device's error if it has one."""
        await self._client.wait(inputs.Synchronize())

    @property
    def allow_internal_format(self) -> bool:
        """Whether casts and copies may give internal formats. It is False at first."""
        return self._storages.allows_internal_format

    @allow_internal_format.setter
    def allow_internal_format(self, allowed: bool) -> None:
        """Allow or forbid them, as `torch.npu.config.allow_internal_format` does."""
        self._storages.allows_internal_format = bool(allowed)

    def format_of(self, tensor: torch.Tensor) -> Format:
        """Return the format of the tensor's storage."""
        return self._storages.held(tensor).descriptor.format

    def format_cast(
        self, tensor: torch.Tensor, format: int | str | torch.Tensor, *, in_place: bool = False
    ) -> torch.Tensor:
        """Cast as `npu_format_cast` does.

        Any copy that it needs is queued on the current stream.
        """
        return (self._storages.cast_in_place if in_place else self._storages.cast)(tensor, format)

    async def deepcopy(self, value: T) -> T:
        """Wait for the current stream, then `copy.deepcopy`.

        Device tensors' copies are on the device.
        """
        await self._storages.stream.synchronize()
        return self._storages.deepcopy(value)

    async def save(self, value: object, file: FileLike) -> None:
        """Wait for the current stream, then `torch.save`. It writes what hardware writes."""
        await self._storages.stream.synchronize()
        checkpoints.save(self._storages, value, file)

    async def load(self, file: FileLike, *, weights_only: bool = True) -> Any:
        """Load as `torch.load` does. What was saved from any NPU comes to this one."""
        await self._storages.stream.synchronize()
        value = checkpoints.load(self._storages, file, weights_only)
        await self._storages.stream.synchronize()
        return value

    def share(self, tensor: torch.Tensor) -> ShareHandle:
        """Return a handle with which one rank on this server can open the same memory."""
        return share(self._storages, tensor)

    def open_shared(self, handle: ShareHandle) -> torch.Tensor:
        """Return the tensor that another rank has shared.

        The current stream waits for what the producer's had queued when it shared the tensor.
        """
        return open_shared(self._storages, handle)

    def ipc_collect(self) -> None:
        """Free the shared tensors that this rank has dropped and no consumer holds any more."""
        self._client.call(inputs.IpcCollect())

    @property
    def default_stream(self) -> Stream:
        """The stream that calls go to at first, whose id is 0."""
        return Stream(self._client, self._tracker, 0)

    def new_stream(self, priority: int = 0, *, sync_launch: bool = False) -> Stream:
        """Return the next stream of a pool of 32.

        A `sync_launch` stream bypasses the task queue and a stop.
        """
        if sync_launch:
            call = inputs.NewStream("sync")
        else:
            call = inputs.NewStream("high" if priority < 0 else "normal")
        return Stream(self._client, self._tracker, self._client.call(call))

    def record_stream(self, tensor: torch.Tensor, stream: Stream) -> None:
        """Once the tensor is freed, keep its block until `stream` has caught up."""
        if (block := self._block(tensor)) is not None:
            self._client.call(inputs.RecordStream(block, stream=stream.id))

    def memory_stats(self) -> dict[str, int]:
        """Return the allocator's figures, under the keys of `torch.npu.memory_stats`."""
        self._client.check_reachable()
        self._client.report_frees()
        return self._process.device.allocator.stats.flat()

    def memory_allocated(self) -> int:
        """Return the bytes of the blocks that hold tensors."""
        return self.memory_stats()["allocated_bytes.all.current"]

    def memory_reserved(self) -> int:
        """Return the bytes that the allocator holds, cached blocks included."""
        return self.memory_stats()["reserved_bytes.all.current"]

    def reset_peak_memory_stats(self) -> None:
        """Set each peak of `memory_stats` to its current value."""
        self._client.check_reachable()
        self._client.report_frees()
        self._process.device.allocator.stats.reset_peaks()

    def set_memory_fraction(self, fraction: float) -> None:
        """Limit the allocator to this share of the device's memory."""
        if not 0 <= fraction <= 1:
            raise ValueError(f"Invalid fraction value: {fraction}. Allowed range: 0~1")
        self._client.call(inputs.SetMemoryFraction(float(fraction)))

    async def empty_cache(self) -> None:
        """Give back the segments that hold no tensor."""
        await self._client.wait(inputs.EmptyCache())

    def is_safe(self, data: torch.Tensor | torch.UntypedStorage) -> bool:
        """Return whether the data's block lacks the unsafe mark, whatever `unsafe_check` is."""
        return self._process.unsafe.is_safe(self._block(data))

    def mark_safe(self, data: torch.Tensor | torch.UntypedStorage) -> None:
        """Clear the block's unsafe mark. The data stays as damaged as it was."""
        if (block := self._block(data)) is not None:
            self._client.call(inputs.MarkSafe(block))

    def mark_all_unsafe(self) -> None:
        """Mark every live block as possibly damaged."""
        self._client.call(inputs.MarkAllUnsafe())

    @property
    def unsafe_check(self) -> bool:
        """Whether ops refuse marked tensors."""
        return self._process.unsafe.check_enabled

    @unsafe_check.setter
    def unsafe_check(self, enabled: bool) -> None:
        """Choose whether ops refuse tensors that are marked unsafe."""
        self._client.call(inputs.SetUnsafeCheck(bool(enabled)))

    def _block(self, data: object) -> int | None:
        """Return the block of a tensor or a storage, or None if it is on the host."""
        if isinstance(data, torch.Tensor):
            return self._client.block_of(data)
        if isinstance(data, torch.UntypedStorage):
            return self._client.block_of_storage(data)
        text = f"param type should be Tensor, could not be {type(data)}"
        raise self._process.host.to_exception(Failure(text, ErrCode.TYPE))

    def __repr__(self) -> str:
        return f"<Device npu:{self.index} of rank {self._process.log.rank}>"
