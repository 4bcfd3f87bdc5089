"""Carries out a script's calls on external events."""

from npu_async.device import stream_calls
from npu_async.device.external_events import Unrecorded
from npu_async.device.graph import Node
from npu_async.device.ops import Op
from npu_async.errors import ErrCode, Failure
from npu_async.events import graphs, inputs
from npu_async.runtime.graph_calls import check_task
from npu_async.runtime.process import Handler, Process
from npu_async.runtime.storage_calls import when_reached


def _try_to_capture(process: Process, call: graphs.ExternalCall, name: str) -> bool:
    """Add the call to its stream's graph, and return whether the stream has one."""
    stream = process.stream(call)
    if (graph := stream.capture) is not None:
        check_task(graph, stream, name, is_a_kernel=False)
        graph.add(Node(call, None), stream.id)
    return graph is not None


def _record(process: Process, call: graphs.RecordExternal, _: None) -> None:
    device = process.device_at(call.device)
    flag = device.external_flags[call.external]
    if call.replay_of is None:
        flag.is_waited = False
    if _try_to_capture(process, call, "aclrtValueWrite"):
        return
    marker = Op(process.log, call)
    process.host.issue(call, stream_calls.record(device, marker, process.stream(call)), marker)
    if (wait := flag.take_wait()) is None:
        flag.spare_record = marker
    else:
        when_reached(process, marker, lambda: device.reach_foreign_event(wait))


def _wait(process: Process, call: graphs.WaitExternal, _: None) -> bool:
    """Make the stream wait for the flag, and return whether its record has yet to be issued."""
    device = process.device_at(call.device)
    flag = device.external_flags[call.external]
    if call.replay_of is None:
        if flag.is_waited:
            raise Failure(
                "External event: A single record operation cannot be associated with multiple "
                "wait operations.",
                ErrCode.INTERNAL,
            )
        flag.is_waited = True
    if _try_to_capture(process, call, "aclrtValueWait"):
        return False
    record, flag.spare_record = flag.spare_record, None
    if record is None:
        record = Unrecorded(process.log, call)
        flag.add_wait(record)
        device.foreign_events[record] = None
    marker = Op(process.log, call, after=record)
    process.host.issue(call, stream_calls.enqueue(device, marker, process.stream(call)), marker)
    return isinstance(record, Unrecorded)


HANDLERS: dict[type[inputs.Call], Handler] = {
    graphs.RecordExternal: _record,
    graphs.WaitExternal: _wait,
}
