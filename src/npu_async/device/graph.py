"""A graph: what streams were given during a capture, and in which order it has to run."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from npu_async.device.driver_error import Range
from npu_async.device.ops import Op
from npu_async.events.graphs import BeginCapture, CaptureOp
from npu_async.events.inputs import Call
from npu_async.events.rank_log import RankLog

# A lane is a stream's id, or what names the stream of a communicator. A clock says how many of
# each lane's nodes are sure to be over.
Clock = dict[Hashable, int]


@dataclass(eq=False)
class Node:
    """A call that was captured, and what the front door needs to make it again."""

    call: Call
    payload: Any
    uses: list["Use"] = field(default_factory=list)
    is_in_a_task_group: bool = False


class Communicator(Protocol):
    """What a graph needs to know of a communicator that its collectives were captured on."""

    @property
    def name(self) -> str: ...
    def launch_result(self) -> int:
        """Return HCCL's error code for a launch on it now, or 0."""


@dataclass(eq=False)
class Held:
    """A block's address, and what has become of the block since a graph was given that."""

    block: int
    span: Range
    is_freed: bool = False
    is_lost: bool = False  # another block has had the address since, or the device has it back


class Use(NamedTuple):
    """A block outside the graph's pool, and the op that was given its address."""

    held: Held
    op: CaptureOp


@dataclass(eq=False)
class TaskGroup:
    """The launches of a graph that can be replaced after the capture."""

    graph: "Graph"
    stream: int
    nodes: list[Node] = field(default_factory=list)
    is_being_updated: bool = False


@dataclass(eq=False)
class TaskUpdate:
    """How far a stream has come in replacing a task group's launches."""

    group: TaskGroup
    older_blocks: int  # the highest id of those from before it, which are no temporaries of its ops
    replaced: int = 0


class CapturedEvent(Op):
    """An event or a work within a capture. It marks a place in the graph, and never runs."""

    __slots__ = ("clock", "graph", "memory")

    def __init__(self, log: RankLog, request: Call, graph: "Graph", clock: Clock) -> None:
        super().__init__(log, request)
        self.graph, self.clock = graph, dict(clock)
        self.memory: Any = None  # a work's
        self.set()


class Graph:
    """Collects the nodes of one capture, on the stream that began it and on those that joined."""

    def __init__(self, begin: BeginCapture) -> None:
        self.begin = begin
        self.nodes: list[Node] = []
        self.communicators: dict[int, Communicator] = {}  # by their identities
        self.open_group: TaskGroup | None = None
        self.joined_streams: list[int] = []  # besides the first
        self.is_capturing = True
        self._clocks: dict[Hashable, Clock] = {}
        self._last_calls: dict[Hashable, Call] = {}

    def clock_of(self, lane: Hashable) -> Clock:
        return self._clocks.setdefault(lane, {})

    def add(self, node: Node, lane: Hashable, after: Clock | None = None) -> Clock:
        """Put a node at the end of a lane and behind another clock, and return its own clock."""
        clock = self.clock_of(lane)
        for other, count in (after or {}).items():
            clock[other] = max(count, clock.get(other, 0))
        clock[lane] = clock.get(lane, 0) + 1
        self._last_calls[lane] = node.call
        self.nodes.append(node)
        return clock

    def unjoined_calls(self) -> list[Call]:
        """Return the last call of each lane that the first stream has not waited for."""
        reached = self.clock_of(self.begin.stream)
        return [
            call
            for lane, call in self._last_calls.items()
            if reached.get(lane, 0) < self._clocks[lane][lane]
        ]
