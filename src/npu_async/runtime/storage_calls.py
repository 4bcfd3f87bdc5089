"""Carries out a program's calls that cast, copy, save or share a storage."""

import math
from collections.abc import Callable

import torch

from npu_async.device import stream_calls
from npu_async.device.allocator import Allocation
from npu_async.device.formats import find_format, format_after_cast
from npu_async.device.host import Interrupt, Steps
from npu_async.device.ops import ForeignEvent, Op
from npu_async.device.sharing import Share
from npu_async.errors import ErrCode, Failure
from npu_async.events import inputs
from npu_async.runtime.process import Handler, Process


def _format_cast(process: Process, call: inputs.FormatCast, _: None) -> int:
    """Return the id of the format that a cast gives."""
    process.unsafe.check([call.block])
    source, wanted = find_format(call.old_format), find_format(call.format)
    dtype = getattr(torch, call.dtype)
    return int(format_after_cast(source, wanted, call.shape, dtype, call.internal_allowed))


def _read_whole(process: Process, call: inputs.WholeStorage, _: None) -> None:
    """Refuse to copy or save a storage that is marked unsafe."""
    process.unsafe.check([call.block])


def when_reached(process: Process, marker: Op, action: Callable[[], None]) -> None:
    """Run an action once a marker has ended, so that other processes can see that.

    A fault or a stop counts as its end, but the process's death does not.
    """
    if marker.done:
        action()
    else:
        marker.subscribe(process.host, Interrupt(action))


def _share(process: Process, call: inputs.ShareStorage, export: Callable[[], Share] | None) -> Op:
    """Export a block, and return the event after which its data is ready."""
    sharing, device = process.sharing, process.device_at(call.device)
    if find_format(call.format).is_internal:
        raise Failure("Try to share a storage without base format", ErrCode.TYPE)
    if call.block in sharing.received:
        raise Failure(
            "An NPU tensor that was received from another process cannot be sent on. "
            "Consider cloning before sending."
        )
    marker, has_event = Op(process.log, call), sharing.has_events
    share = export() if export else None
    sharing.add(device.allocator, call.block, call.op, share)
    if share is not None:
        when_reached(process, marker, share.on_ready)

    def steps() -> Steps:
        yield from stream_calls.record(device, marker, process.stream(call))
        if not has_event:
            yield from stream_calls.synchronize_stream(device, process.stream(call))

    process.host.issue(call, steps(), marker)
    return marker


def _open_shared(process: Process, call: inputs.OpenShared, _: None) -> Allocation:
    """Record a block of another process as open in this one."""
    itemsize = math.gcd(call.nbytes, 4)  # its dtype is not known
    allocation = Allocation(call.block, call.nbytes, itemsize)
    process.sharing.received[call.block] = (call.device or 0, allocation)
    return allocation


def _watch_event(process: Process, call: inputs.WatchEvent, _: None) -> Op:
    """Return an op that stands for another process's event."""
    event = ForeignEvent(process.log, call)
    process.device_at(call.device).foreign_events[event] = None
    return event


def _event_reached(process: Process, call: inputs.EventReached, event: Op) -> None:
    """Complete the op of another process's event, now that word of it has come."""
    process.device_at(call.device).reach_foreign_event(event)


HANDLERS: dict[type[inputs.Call], Handler] = {
    inputs.FormatCast: _format_cast,
    inputs.SaveStorage: _read_whole,
    inputs.CopyStorage: _read_whole,
    inputs.LoadStorage: lambda *_: None,
    inputs.ShareStorage: _share,
    inputs.ShareReleased: lambda process, call, _: process.sharing.release(call.block, call.share),
    inputs.OpenShared: _open_shared,
    inputs.IpcCollect: lambda process, call, _: process.sharing.sweep(call),
    inputs.WatchEvent: _watch_event,
    inputs.EventReached: _event_reached,
}
