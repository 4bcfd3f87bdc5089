"""Hands a script's captured ops to the core's graphs, and issues them again for a replay."""

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from msgspec.structs import replace

from npu_async.device.graph import Graph, Node
from npu_async.dropin.native.load import native
from npu_async.dropin.native.values import IssuedOp
from npu_async.dropin.process.accesses import Accesses
from npu_async.dropin.process.bridge import Bridge
from npu_async.dropin.process.groups import Groups
from npu_async.dropin.process.launches import Launches
from npu_async.dropin.process.streams import Awaited, Streams, find_stream, takes_tasks
from npu_async.events import graphs, inputs
from npu_async.events.graphs import CaptureMode, PoolId
from npu_async.events.source import calling_line

C = TypeVar("C", bound=inputs.Call)


@dataclass
class _Kept:
    """What this side keeps of a graph."""

    device: int
    capture: "native.Capture"
    side_streams: dict[int | None, int] = field(default_factory=dict)  # by the captured stream


@dataclass
class _Replay:
    """How far one replay has come."""

    call: graphs.ReplayGraph
    streams: dict[int | None, int]  # by the stream that each node was captured on
    reached: dict[int, Awaited] = field(default_factory=dict)  # by the handles of the capture
    awaits_an_update: bool = False  # It has passed a wait whose record has yet to be issued.


class Graphs:
    """Implements `GraphHooks`, and serves `NPUGraph`. The program's threads call it."""

    def __init__(
        self,
        bridge: Bridge,
        launches: Launches,
        streams: Streams,
        groups: Groups,
        accesses: Accesses,
        before_replay: Callable[[int], None],
    ) -> None:
        self._bridge, self._process = bridge, bridge.process
        self._launches, self._streams, self._groups = launches, streams, groups
        self._accesses, self._before_replay = accesses, before_replay
        self._kept: dict[int, _Kept] = {}
        self._freed_at: dict[int, str | None] = {}  # by block

    def capture_on(self, device: int, stream: int) -> "native.Capture | None":
        graph = self._graph_on(device, stream)
        return None if graph is None else self._kept[graph.begin.graph].capture

    def is_capturing(self) -> bool:
        """Return whether the thread's current stream is within a capture."""
        device = native.current_device()
        return self._graph_on(device, native.current_stream(device)) is not None

    def takes_task(self, op: IssuedOp, waits: bool, is_host_copy: bool) -> bool:
        """Return whether the op's stream takes it as a task. Raise if a capture forbids it."""
        if waits:
            call = graphs.WaitInCapture(op.name, is_host_copy, threading.get_ident())
            call.device, call.stream = op.device, op.stream
            self._bridge.call(call)
        return not waits and takes_tasks(self._process, op.device, op.stream)

    def add_task(self, op: IssuedOp, is_host_copy: bool, task: "native.Task") -> None:
        """Add the task to its stream's graph, or have the stream put it in another's place."""
        blocks = tuple(tensor.block for tensor in op.tensors if tensor.block)
        call = graphs.CaptureLaunch(op.name, blocks, is_host_copy)
        call.device, call.stream = op.device, op.stream
        node: Node = self._bridge.call(call, task)
        if node.payload is not task:
            _watch_frees([node])
            update = IssuedOp("task update", op.device, op.stream)
            self._launches.run_in_order(update, lambda: node.payload.update_to(task))

    def note_freed(self, block: int) -> None:
        self._freed_at[block] = calling_line()

    def begin(self, graph: int, pool: PoolId, mode: CaptureMode) -> None:
        """Begin to capture the current stream."""
        self._kept.setdefault(graph, _Kept(native.current_device(), native.Capture()))
        self.switch(graphs.BeginCapture(graph, pool, mode, threading.get_ident()))

    def end(self, graph: int) -> None:
        self.switch(graphs.EndCapture(graph, threading.get_ident()))
        _watch_frees(self._process.graphs[graph].nodes)

    def switch(self, call: inputs.Call) -> None:
        """Make a call that may change which streams take tasks, by default on the current one."""
        try:
            self._bridge.call(_placed(call))
        finally:
            self._bridge.do(self._tell_of_recording)

    def call_on_external(self, call: graphs.ExternalCall) -> bool:
        """Record an external event or wait for it. Return whether a wait has no record yet."""
        call.is_captured = takes_tasks(self._process, call.device or 0, call.stream or 0)
        is_unrecorded = bool(self._bridge.call(call))
        self._accesses.judge_deferred()
        return is_unrecorded

    def forget(self, handle: int) -> None:
        """Destroy the graph with this handle, if there is one. This runs on the core's thread."""
        if (kept := self._kept.pop(handle, None)) is not None and self._process.ended is None:
            self._process.call(graphs.DropGraph(handle, device=kept.device))
            self._tell_of_recording()

    def replay(self, handle: int) -> None:
        """Issue a graph's nodes, those of its first stream on the current one."""
        kept = self._kept.get(handle)
        call = _placed(graphs.ReplayGraph(handle, device=kept.device if kept else None))
        graph: Graph = self._bridge.call(call)
        assert kept is not None
        assert call.stream is not None
        device = self._process.devices[kept.device]
        self._before_replay(handle)
        native.draw_for_replay(kept.capture)
        streams = self._side_streams(graph, kept) | {graph.begin.stream: call.stream}
        replay = _Replay(call, streams)
        for node in graph.nodes:
            if not device.is_healthy:  # The program hears of it at its next call.
                break
            self._issue(node, replay)
        if device.settings.launch_blocking:
            self._streams.synchronize_stream(kept.device, call.stream)

    def close(self) -> None:
        """Stop the native side's calls, since none may reach Python while that shuts down."""
        native.set_records_tasks(False)
        native.watch_frees(None)

    def _graph_on(self, device: int, stream_id: int) -> Graph | None:
        stream = find_stream(self._process, device, stream_id)
        return None if stream is None else stream.capture

    def _tell_of_recording(self) -> None:
        devices = self._process.devices.values()
        streams = (stream for device in devices for stream in device.streams.values())
        native.set_records_tasks(any(stream.takes_tasks for stream in streams))

    def _side_streams(self, graph: Graph, kept: _Kept) -> dict[int | None, int]:
        """Return a stream for each that joined the capture. As on hardware, it is not that one."""
        for stream in graph.joined_streams:
            if stream not in kept.side_streams:
                kept.side_streams[stream] = self._streams.draw_stream(kept.device, "graph")
        return kept.side_streams

    def _judge_freed(self, node: Node, replay: _Replay) -> bool:
        """Log each freed block that a node uses, and return whether its results are undefined."""
        if node.is_in_a_task_group and replay.awaits_an_update:  # That will give it other blocks.
            return False
        freed = [use for use in node.uses if use.held.is_freed]
        judge, lines = self._accesses.judge_freed, self._freed_at
        verdicts = [judge(use, lines.get(use.held.block), replay.call) for use in freed]
        return any(verdicts)

    def _issue(self, node: Node, replay: _Replay) -> None:
        """Make a node's call again, so that it runs this time."""
        captured, graph = node.call, replay.call.graph
        is_undefined = self._judge_freed(node, replay)
        device, stream = captured.device or 0, replay.streams[captured.stream]

        def make(call: inputs.Call, payload: object = None) -> Any:
            call.device, call.stream, call.replay_of = device, stream, graph
            return self._bridge.call(call, payload)

        match captured:
            case graphs.CaptureLaunch(name=inputs.STEP):
                self._launches.issue_step(IssuedOp(inputs.STEP, device, stream, graph=graph))
            case graphs.CaptureLaunch():
                node.payload.replay(graph, stream, is_undefined)
            case graphs.CaptureCollective(op=op, collective=collective):
                again = replace(collective, op=native.new_handle(), stream=stream, replay_of=graph)
                replay.reached[op] = self._groups.replay(again, node.payload)
            case graphs.CaptureRecord(op=op):
                record = inputs.RecordEvent(native.new_handle())
                replay.reached[op] = Awaited(record.op, make(record), device)
            case graphs.CaptureWait(target=target):
                awaited = replay.reached[target]
                make(inputs.WaitEvent(target=awaited.id), awaited.op)
            case graphs.ExternalCall(external=external, source=source):
                again_now = type(captured)(external, source=source, replay_of=graph)
                again_now.device, again_now.stream = device, stream
                replay.awaits_an_update |= self.call_on_external(again_now)


def _watch_frees(nodes: Iterable[Node]) -> None:
    native.watch_frees([use.held.block for node in nodes for use in node.uses])


def _placed(call: C) -> C:
    """Give a call the thread's device and its stream there, unless it names them."""
    if call.device is None:
        call.device = native.current_device()
    if call.stream is None:
        call.stream = native.current_stream(call.device)
    return call
