"""Carries out a script's calls that capture a graph, update it or begin its replay."""

from typing import Any

from npu_async.device import capture_errors as codes
from npu_async.device.capture_errors import refusal
from npu_async.device.device import Device
from npu_async.device.graph import CapturedEvent, Graph, Node, TaskGroup, TaskUpdate, Use
from npu_async.device.host import Steps
from npu_async.device.ops import Op
from npu_async.device.stream import Stream
from npu_async.device.stream_calls import SYNC_STREAM
from npu_async.errors import ErrCode, Failure, HcclResult, Module, hccl_call_text
from npu_async.events import graphs, inputs
from npu_async.events.derived import Notice
from npu_async.runtime.process import Handler, Process

_BEGIN, _END = "AclmdlRICaptureBegin", "AclmdlRICaptureEnd"
_REPLAY, _WAIT = "AclmdlRIExecuteAsync", "aclrtStreamWaitEvent"
_BEGIN_GROUP, _END_GROUP = "AclmdlRICaptureTaskGrpBegin", "AclmdlRICaptureTaskGrpEnd"
_BEGIN_UPDATE, _END_UPDATE = "AclmdlRICaptureTaskUpdateBegin", "AclmdlRICaptureTaskUpdateEnd"


def _begin(process: Process, call: graphs.BeginCapture, _: None) -> Graph:
    """Make the call's stream hand its ops to a new graph, and allocate from that graph's pool."""
    device, stream = process.device_at(call.device), process.stream(call)
    _check_may_capture(process, call, device)
    codes.refuse_if_captured(stream, _BEGIN)
    graph = process.graphs[call.graph] = stream.capture = Graph(call)
    allocator = device.allocator
    allocator.captures += 1
    allocator.private.acquire(call.pool)
    allocator.private.begin_scope(
        graph, call.pool, lambda stream_id, _: device.streams[stream_id].capture is graph
    )
    return graph


def _check_may_capture(process: Process, call: graphs.BeginCapture, device: Device) -> None:
    if device.settings.keeps_workspaces_apart:
        raise Failure(
            "Do not support TASK_QUEUE_ENABLE = 2 during NPU graph capture, please export "
            "TASK_QUEUE_ENABLE=1/0.",
            ErrCode.NOT_SUPPORT,
        )
    if process.allocator_config.expands_pinned_memory:
        text = "ACLGraph capture is not supported when pin_memory_expandable_segments=True."
        raise Failure(text, ErrCode.NOT_SUPPORT)
    if call.graph in process.graphs:
        raise Failure("This NPUGraph instance already owns a captured graph.")
    if not call.stream:
        raise Failure("NPU graphs must be captured on a non-default stream.")


def _end(process: Process, call: graphs.EndCapture, _: None) -> None:
    """End a capture. If that is refused, the streams are free again but there is no graph."""
    graph = process.graphs.get(call.graph)
    if graph is None or not graph.is_capturing:
        raise Failure("capture_end() called before capture_begin().")
    begin = graph.begin
    if (call.device, call.stream) != (begin.device, begin.stream):
        raise Failure("Capture must end on the same stream it began on.")
    if failure := _flaw_of(graph, call):
        _discard(process, graph)
        raise failure
    _stop_capturing(process.device_at(call.device), graph)


def _flaw_of(graph: Graph, call: graphs.EndCapture) -> Failure | None:
    """Return why a capture cannot end in a graph, or None if it can."""
    if graph.begin.mode != "relaxed" and call.thread_id != graph.begin.thread_id:
        return refusal(codes.WRONG_THREAD, _END, "Another thread began the capture.")
    for last in graph.unjoined_calls():
        is_a_work = isinstance(last, graphs.CaptureCollective)
        cure = "Call wait() on its work" if is_a_work else f"Wait for stream {last.stream}"
        what = last.name if isinstance(last, graphs.CaptureOp) else "a wait"
        why = f"The capturing stream has not waited for {what} at {last.source}. {cure} first."
        return refusal(codes.UNJOINED, _END, why)
    return None


def _stop_capturing(device: Device, graph: Graph) -> None:
    graph.is_capturing = False
    device.allocator.captures -= 1
    device.allocator.private.end_scope(graph)
    for stream in device.streams.values():
        if stream.capture is graph:
            stream.capture = None


def _discard(process: Process, graph: Graph) -> None:
    """Forget a graph, and let go of its pool."""
    device = process.device_at(graph.begin.device)
    if graph.is_capturing:
        _stop_capturing(device, graph)
    device.allocator.private.release(graph.begin.pool)
    del process.graphs[graph.begin.graph]
    groups = process.task_groups.items()
    process.task_groups = {handle: group for handle, group in groups if group.graph is not graph}


def _drop(process: Process, call: graphs.DropGraph, _: None) -> None:
    if (graph := process.graphs.get(call.graph)) is not None:
        _discard(process, graph)


def _replay(process: Process, call: graphs.ReplayGraph, _: None) -> Graph:
    """Return the graph if it can be replayed. The front door then issues its nodes."""
    graph = process.graphs.get(call.graph)
    if graph is None or graph.is_capturing:
        raise Failure("Called NPUGraph::replay without a preceding successful capture.")
    device, stream = process.device_at(call.device), process.stream(call)
    codes.refuse_if_captured(stream, _REPLAY)
    process.host.raise_late_error()
    device.admit(stream, _REPLAY)
    device.check(_REPLAY)
    for communicator in graph.communicators.values():
        if result := communicator.launch_result():
            why = f"the graph's communicator {communicator.name} is suspended or has been destroyed"
            cure = "A graph has to be captured again once its communicators have been rebuilt."
            text = f"{hccl_call_text(_REPLAY, HcclResult(result))}({why}). {cure}"
            raise Failure(text, ErrCode.HCCL, Module.DIST, cause=process.log.chain)
    return graph


def check_task(graph: Graph, stream: Stream, call: str, is_a_kernel: bool) -> None:
    """Raise if an open task group leaves no room for a task on this stream."""
    if (group := graph.open_group) is None:
        return
    if group.stream != stream.id:
        why = f"Stream {group.stream} is within a task group, so no other may be given a task."
        raise refusal(codes.GROUP_INTERRUPTED, call, why)
    if not is_a_kernel:
        raise _not_a_kernel(call)


def _not_a_kernel(call: str) -> Failure:
    why = "A task group takes only kernels, and no collective, event or copy with the host."
    return refusal(codes.TASK_TYPE, call, why)


def _uses_of(device: Device, graph: Graph, op: graphs.CaptureOp) -> list[Use]:
    """Begin to watch the blocks outside the graph's pool that an op has the addresses of."""
    blocks = filter(None, map(device.allocator.live.get, op.blocks))
    outside = (block for block in blocks if block.pool.owner != graph.begin.pool)
    return [Use(device.hold_address(block), op) for block in outside]


def _capture_launch(process: Process, call: graphs.CaptureLaunch, task: Any) -> Node:
    """Add a launch to its stream's graph and return its node, or the node that it updates."""
    device, stream = process.device_at(call.device), process.stream(call)
    device.admit(stream, call.name)
    process.unsafe.check(call.blocks)
    if stream.update is not None:
        return _replace_next(device, stream.update, call)
    graph = stream.capture
    assert graph is not None
    check_task(graph, stream, call.name, is_a_kernel=not call.is_host_copy)
    node = Node(call, task, _uses_of(device, graph, call))
    graph.add(node, stream.id)
    if graph.open_group is not None:
        node.is_in_a_task_group = True
        graph.open_group.nodes.append(node)
    return node


def _replace_next(device: Device, update: TaskUpdate, call: graphs.CaptureLaunch) -> Node:
    group = update.group
    if call.is_host_copy:
        raise _not_a_kernel(call.name)
    if update.replaced == len(group.nodes):
        why = f"The update has more tasks than the {len(group.nodes)} of its task group."
        raise refusal(codes.BAD_UPDATE, call.name, why)
    node = group.nodes[update.replaced]
    update.replaced += 1
    uses = _uses_of(device, group.graph, call)
    node.uses = [use for use in uses if use.held.block <= update.older_blocks]
    return node


def _capture_collective(process: Process, call: graphs.CaptureCollective, buffers: Any) -> Op:
    """Check a collective and connect for it, and add it to the graph on a lane of its own."""
    device, stream, collective = (
        process.device_at(call.device),
        process.stream(call),
        call.collective,
    )
    if (graph := stream.capture) is None:
        raise _not_a_kernel("aclrtRecordEvent")
    group = process.group(collective)
    work = group.prepare(collective, device, None)
    check_task(graph, stream, "aclrtRecordEvent", is_a_kernel=False)
    if collective.name == "barrier":
        codes.refuse_if_captured(stream, SYNC_STREAM)
    place = CapturedEvent(process.log, call, graph, {})

    def steps() -> Steps:
        lane = yield from group.capture(work, stream)
        graph.communicators[id(work.comm)] = work.comm
        node = Node(call, buffers, _uses_of(device, graph, call))
        clock = graph.add(node, lane, graph.clock_of(stream.id))
        place.clock, place.memory = dict(clock), work.memory

    process.host.issue(call, steps())
    return place


def _capture_record(process: Process, call: graphs.CaptureRecord, _: None) -> Op:
    stream = process.stream(call)
    if (graph := stream.capture) is None:
        raise _not_a_kernel("aclrtRecordEvent")
    check_task(graph, stream, "aclrtRecordEvent", is_a_kernel=False)
    graph.nodes.append(Node(call, None))  # No stream has to wait for a record alone.
    return CapturedEvent(process.log, call, graph, graph.clock_of(stream.id))


def _capture_wait(process: Process, call: graphs.CaptureWait, target: Op) -> None:
    """Make a stream wait for a place in a graph, and so join its capture."""
    stream = process.stream(call)
    if stream.update is not None:
        raise _not_a_kernel(_WAIT)
    if not isinstance(target, CapturedEvent) or not target.graph.is_capturing:
        if stream.capture is None:
            return
        why = "A capture can wait only for what it has captured, or for an ExternalEvent."
        raise refusal(codes.OUTSIDE_EVENT, _WAIT, why)
    graph = target.graph
    if stream.capture not in (None, graph):
        raise refusal(codes.OTHER_CAPTURE, _WAIT, "The event belongs to another capture.")
    check_task(graph, stream, _WAIT, is_a_kernel=False)
    if stream.capture is None:
        stream.capture = graph
        graph.joined_streams.append(stream.id)
    graph.add(Node(call, None), stream.id, target.clock)
    if target.memory is not None:
        target.memory.after_wait()


def _wait_in_capture(process: Process, call: graphs.WaitInCapture, _: None) -> None:
    """Refuse a blocking op where a capture forbids its wait, or the copy that follows that."""
    is_captured = process.stream(call).capture is not None
    forbids_copies = any(_forbids_copies(graph, call) for graph in process.graphs.values())
    if not (is_captured or forbids_copies):
        return
    what = "a copy with the host" if call.is_host_copy else call.name
    why = f"during a capture, {what} at {call.source} would make the host wait for the device"
    process.log.emit(Notice(why), call)
    if forbids_copies and (call.is_host_copy or not is_captured):
        raise refusal(codes.MODE_FORBIDS, "aclrtMemcpy", why)
    raise refusal(codes.STREAM_CAPTURED, SYNC_STREAM, why)


def _forbids_copies(graph: Graph, call: graphs.WaitInCapture) -> bool:
    """Return whether a capture's mode forbids a blocking copy on the call's thread."""
    mode, is_own_thread = graph.begin.mode, graph.begin.thread_id == call.thread_id
    return graph.is_capturing and (mode == "global" or (mode == "thread_local" and is_own_thread))


def _begin_group(process: Process, call: graphs.BeginTaskGroup, _: None) -> None:
    stream = process.stream(call)
    graph = stream.capture
    if stream.update is not None or (graph is not None and graph.open_group is not None):
        raise refusal(codes.GROUP_STATUS, _BEGIN_GROUP, "A task group or an update is open.")
    if graph is None:
        raise refusal(codes.NOT_CAPTURED, _BEGIN_GROUP, "Only a capture has task groups.")
    graph.open_group = TaskGroup(graph, stream.id)


def _end_group(process: Process, call: graphs.EndTaskGroup, _: None) -> None:
    graph = process.stream(call).capture
    if graph is None or graph.open_group is None or graph.open_group.stream != call.stream:
        raise refusal(codes.GROUP_STATUS, _END_GROUP, "The stream has begun no task group.")
    process.task_groups[call.task_group], graph.open_group = graph.open_group, None


def _begin_update(process: Process, call: graphs.BeginTaskUpdate, _: None) -> None:
    stream, group = process.stream(call), process.task_groups.get(call.task_group)
    codes.refuse_if_captured(stream, _BEGIN_UPDATE)
    if group is None:
        raise refusal(codes.BAD_UPDATE, _BEGIN_UPDATE, "The handle belongs to no graph.")
    if stream.update is not None or group.is_being_updated:
        raise refusal(codes.GROUP_STATUS, _BEGIN_UPDATE, "An earlier update has not been ended.")
    older_blocks = max(process.device_at(call.device).allocator.live, default=0)
    stream.update, group.is_being_updated = TaskUpdate(group, older_blocks), True


def _end_update(process: Process, call: graphs.EndTaskUpdate, _: None) -> None:
    stream = process.stream(call)
    update, stream.update = stream.update, None
    if update is None:
        raise refusal(codes.GROUP_STATUS, _END_UPDATE, "The stream has begun no update.")
    group = update.group
    group.is_being_updated = False
    if update.replaced < len(group.nodes):
        why = f"The update has {update.replaced} tasks, and its task group {len(group.nodes)}."
        raise refusal(codes.BAD_UPDATE, _END_UPDATE, why)


HANDLERS: dict[type[inputs.Call], Handler] = {
    graphs.BeginCapture: _begin,
    graphs.EndCapture: _end,
    graphs.DropGraph: _drop,
    graphs.ReplayGraph: _replay,
    graphs.CaptureLaunch: _capture_launch,
    graphs.CaptureCollective: _capture_collective,
    graphs.CaptureRecord: _capture_record,
    graphs.CaptureWait: _capture_wait,
    graphs.WaitInCapture: _wait_in_capture,
    graphs.BeginTaskGroup: _begin_group,
    graphs.EndTaskGroup: _end_group,
    graphs.BeginTaskUpdate: _begin_update,
    graphs.EndTaskUpdate: _end_update,
}
