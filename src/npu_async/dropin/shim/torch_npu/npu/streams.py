"""Streams and events."""

from typing import TYPE_CHECKING, Any, NoReturn

import torch
from typing_extensions import Self

from npu_async.dropin.native.load import native
from npu_async.dropin.process.state import state
from npu_async.events import graphs
from npu_async.settings.limits import MICROSECOND, MILLISECOND
from torch_npu._not_emulated import stand_ins
from torch_npu.utils._error_code import ErrCode, pta_error

if TYPE_CHECKING:
    from npu_async.dropin.process.shared_events import SharedEvent

__getattr__ = stand_ins(__name__)
_DEVICE_TYPE = torch._C._autograd.DeviceType.PrivateUse1.value
_FIRST_HANDLE = 0xAAAA_0000_0000


class Event(torch.Event):
    """Marks a point in a stream.

    An interprocess one is an ordinary event, and beside that two counts in shared memory.
    """

    _is_interprocess = False
    _shared: "SharedEvent | None" = None
    _handle = b""
    _device_index = 0

    def __new__(
        cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> Self:
        if interprocess and enable_timing:
            text = "Parameter interprocess cannot be specified together with other parameters."
            raise RuntimeError(text + pta_error(ErrCode.NOT_SUPPORT))
        event: Self = super().__new__(cls, "npu", enable_timing=enable_timing)
        event._is_interprocess = interprocess
        return event

    def __init__(self, *_: object, **__: object) -> None:
        """Do nothing, since `__new__` has made the event."""

    @property
    def device(self) -> torch.device | None:  # type: ignore[override]
        if self._shared is not None:
            return torch.device("npu", self._device_index)
        return super().device if self.event_id else None

    def record(self, stream: torch.Stream | None = None) -> None:
        stream = stream or torch.accelerator.current_stream()
        super().record(stream)
        if self._is_interprocess:
            shared = self._share(stream.device_index)
            state.session().ipc.events.record(shared, stream.device_index, stream.stream_id)

    def wait(self, stream: torch.Stream | None = None) -> None:
        stream = stream or torch.accelerator.current_stream()
        super().wait(stream)
        if self._shared is not None:
            state.session().ipc.events.wait(self._shared, stream.device_index, stream.stream_id)

    def query(self) -> bool:
        shared = self._shared
        return super().query() and (shared is None or shared.has_reached(shared.recorded))

    def synchronize(self) -> None:
        super().synchronize()
        if self._shared is not None:
            state.session().ipc.events.synchronize(self._shared, self._device_index)

    def ipc_handle(self) -> bytes:
        if not self._is_interprocess:
            text = "Only an event made with interprocess=True has an IPC handle."
            raise RuntimeError(text + pta_error(ErrCode.PARAM))
        self._share(native.current_device())
        return self._handle

    @classmethod
    def from_ipc_handle(cls, device: Any, handle: bytes) -> Self:
        """Open another process's event. The handle names the device, so `device` is not used."""
        event = cls(interprocess=True)
        event._shared, event._device_index = state.session().ipc.open_event(handle)
        event._handle = handle
        return event

    def _share(self, device: int) -> "SharedEvent":
        """Return the event's counts in shared memory, and make them on first use."""
        if self._shared is None:
            ipc = state.session().ipc
            self._shared, self._device_index = ipc.new_event(), device
            self._handle = ipc.event_handle(self._shared, device)
        return self._shared

    def elapsed_time(self, end_event: torch.Event) -> float:
        """Return the milliseconds up to another event. Unlike CUDA's, it waits for both."""
        if not self.event_id or not end_event.event_id:
            text = "Both events must be recorded before calculating elapsed time."
            raise RuntimeError(text + pta_error(ErrCode.INTERNAL))
        start = _time_of(self)
        return (_time_of(end_event) - start) / MILLISECOND

    def recorded_time(self) -> int:
        """Return its time in microseconds, on the clock of the `time us=` in an ECC error."""
        if not self.event_id:
            text = "Event must be recorded before getting recorded timestamp."
            raise RuntimeError(text + pta_error(ErrCode.INTERNAL))
        return _time_of(self) // MICROSECOND

    @property
    def npu_event(self) -> int:
        return self.event_id

    def __repr__(self) -> str:
        return f"<torch_npu.npu.Event {hex(self.event_id) if self.event_id else 'uninitialized'}>"


class ExternalEvent:
    """A flag by which a graph's replay and the streams outside it wait for each other."""

    def __init__(self) -> None:
        self.npu_event = native.new_handle()

    def record(self, stream: torch.Stream | None = None) -> None:
        self._issue(graphs.RecordExternal(self.npu_event), stream)

    def wait(self, stream: torch.Stream | None = None) -> None:
        self._issue(graphs.WaitExternal(self.npu_event), stream)

    def reset(self, stream: torch.Stream | None = None) -> None:
        """Do nothing, as with a recent CANN, where each wait takes the flag down itself."""

    @staticmethod
    def _issue(call: graphs.ExternalCall, stream: torch.Stream | None) -> None:
        stream = stream or torch.accelerator.current_stream()
        call.device, call.stream = stream.device_index, stream.stream_id
        state.session().graphs.call_on_external(call)

    def __repr__(self) -> str:
        return f"<torch_npu.npu.ExternalEvent {self.npu_event:#x}>"


def _time_of(event: torch.Event) -> int:
    """Wait for a recorded event, and return its time in nanoseconds."""
    return state.session().streams.event_time(event.event_id)


def _checked_index(device: Any) -> int:
    from torch_npu.npu import utils  # which imports this module

    return utils._checked_index(device)


def _exists(device: int, number: int) -> bool:
    """Return whether a device has the stream of that number."""
    opened = state.started and state.started.process.devices.get(device)
    return number == 0 or bool(opened and number in opened.streams)


class Stream(torch.Stream):
    """Draws a stream from the pool, or with `stream_id` names one that exists."""

    def __new__(
        cls, device: Any = None, priority: int = 0, is_sync_launch: bool = False, **known: int
    ) -> Self:
        if "stream_id" not in known:
            index = _checked_index(device)
            kind = SyncLaunchStream if is_sync_launch else cls
            return cls._known(index, kind._draw(index, priority))
        index, number = known.get("device_index", 0), known["stream_id"]
        is_npu = known.get("device_type", _DEVICE_TYPE) == _DEVICE_TYPE
        if not is_npu or not 0 <= index < state.device_count() or not _exists(index, number):
            raise RuntimeError(f"There is no such stream: {known}{pta_error(ErrCode.VALUE)}")
        return cls._known(index, number)

    @classmethod
    def _known(cls, device: int, number: int) -> Self:
        """Return an object for a stream that is known to exist."""
        fields = {"stream_id": number, "device_index": device, "device_type": _DEVICE_TYPE}
        stream: Self = super().__new__(cls, **fields)
        return stream

    def __init__(self, *_: object, **__: object) -> None:
        """Do nothing, since `__new__` has made the stream."""

    @staticmethod
    def _draw(device: int, priority: int) -> int:
        """Take a stream from the pool, and return its number."""
        return state.session().streams.new_stream(device, priority)

    def wait_event(self, event: torch.Event) -> None:
        event.wait(self)

    def wait_stream(self, stream: torch.Stream) -> None:
        event = Event()
        event.record(stream)
        event.wait(self)

    def record_event(self, event: torch.Event | None = None) -> Any:
        event = event or Event()
        event.record(self)
        return event

    @property
    def npu_stream(self) -> int:
        """Return a number that stands for the stream's raw handle."""
        return _FIRST_HANDLE + (self.device_index << 16) + (self.stream_id << 8)

    @property
    def priority(self) -> NoReturn:
        text = "NPU dose not support Stream.get_priority() currently."  # upstream's spelling
        raise RuntimeError(text + pta_error(ErrCode.NOT_SUPPORT))

    @staticmethod
    def priority_range() -> NoReturn:
        text = "NPU does not support Stream.priority_range() currently."
        raise RuntimeError(text + pta_error(ErrCode.NOT_SUPPORT))

    def __repr__(self) -> str:
        name = type(self).__name__
        return f"<torch_npu.npu.{name} device={self.device} npu_stream={self.npu_stream:#x}>"


class SyncLaunchStream(Stream):
    """A stream whose ops bypass the task queue, and so run on a stopped device too."""

    @staticmethod
    def _draw(device: int, priority: int) -> int:
        return state.session().streams.draw_stream(device, "sync")


class ExternalStream(Stream):
    """A stream that `npurt().npuStreamCreate` has made. The host cannot wait for it directly."""

    def __new__(cls, stream_ptr: int, device: Any = None) -> Self:
        index, number = _checked_index(device), (stream_ptr - _FIRST_HANDLE) >> 8 & 0xFF
        if cls._known(index, number).npu_stream != stream_ptr or not _exists(index, number):
            text = f"{stream_ptr:#x} is no stream of npu:{index}"
            raise RuntimeError(text + pta_error(ErrCode.PTR))
        return cls._known(index, number)

    def synchronize(self) -> NoReturn:
        text = "External NPU stream is not supported in NPUStream::synchronize()."
        raise RuntimeError(text + pta_error(ErrCode.NOT_SUPPORT))

    def query(self) -> NoReturn:
        raise RuntimeError(f"Cannot query an external NPU stream.{pta_error(ErrCode.NOT_SUPPORT)}")
