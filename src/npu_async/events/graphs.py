"""A script's calls on graphs, external events and private pools of memory.

Nothing that is captured runs, so it has events of its own. A replay logs each op as any other.
"""

from typing import ClassVar, Literal

from npu_async.events.inputs import Call, CallOnOp, Collective

PoolId = tuple[int, int]
CaptureMode = Literal["global", "thread_local", "relaxed"]


class GraphCall(Call):
    """A call on one graph."""

    has_source: ClassVar[bool] = True
    graph: int


class BeginCapture(GraphCall, tag="call.begin_capture"):
    pool: PoolId
    mode: CaptureMode
    thread_id: int


class EndCapture(GraphCall, tag="call.end_capture"):
    thread_id: int


class ReplayGraph(GraphCall, tag="call.replay_graph"):
    pass


class DropGraph(GraphCall, tag="call.drop_graph"):
    pass


class CaptureOp(Call):
    """An op that goes to a graph instead of running."""

    has_source: ClassVar[bool] = True
    name: str
    blocks: tuple[int, ...]  # of its arguments


class CaptureLaunch(CaptureOp, tag="call.capture_launch"):
    is_host_copy: bool = False


class CaptureCollective(CaptureOp, tag="call.capture_collective"):
    op: int
    collective: Collective


class CaptureRecord(Call, tag="call.capture_record"):
    op: int


class CaptureWait(CallOnOp, tag="call.capture_wait"):
    """A wait for an event or a work, of which that or the stream is within a capture."""

    has_source: ClassVar[bool] = True


class WaitInCapture(Call, tag="call.wait_in_capture"):
    """While some stream is captured, an op needs the host to wait for its own stream."""

    has_source: ClassVar[bool] = True
    name: str
    is_host_copy: bool
    thread_id: int


class BeginTaskGroup(Call, tag="call.begin_task_group"):
    pass


class EndTaskGroup(Call, tag="call.end_task_group"):
    task_group: int


class BeginTaskUpdate(Call, tag="call.begin_task_update"):
    task_group: int


class EndTaskUpdate(Call, tag="call.end_task_update"):
    pass


class ExternalCall(Call):
    """A call on an event by which a graph and the streams outside it wait for each other."""

    has_source: ClassVar[bool] = True
    external: int
    is_captured: bool = False


class RecordExternal(ExternalCall, tag="call.record_external"):
    pass


class WaitExternal(ExternalCall, tag="call.wait_external"):
    pass


class PoolCall(Call):
    """A call on a `MemPool`."""

    pool: PoolId


class AcquirePool(PoolCall, tag="call.acquire_pool"):
    pass


class ReleasePool(PoolCall, tag="call.release_pool"):
    pass


class EnterPool(PoolCall, tag="call.enter_pool"):
    thread_id: int


class LeavePool(PoolCall, tag="call.leave_pool"):
    pass


class UnmapSegment(Call, tag="call.unmap_segment"):
    """A pluggable allocator gives a segment's memory back, and keeps its addresses."""

    address: int
    nbytes: int


class MapSegment(Call, tag="call.map_segment"):
    address: int
