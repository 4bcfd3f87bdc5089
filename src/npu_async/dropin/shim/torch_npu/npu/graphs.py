"""`NPUGraph`, and the task groups by which its ops can be changed after the capture."""

import contextlib
import weakref
from typing import Any, ClassVar, cast, get_args

from npu_async.dropin.native.load import native
from npu_async.dropin.process.state import state
from npu_async.errors import NotEmulatedError
from npu_async.events.graphs import CaptureMode, PoolId
from torch_npu._not_emulated import stand_ins
from torch_npu.npu import memory, utils
from torch_npu.npu._graph_updates import (
    UpdatableOps,
    graph_task_group_begin,
    graph_task_group_end,
    graph_task_update_begin,
    graph_task_update_end,
)
from torch_npu.npu.streams import Stream
from torch_npu.utils._error_code import ErrCode, pta_error

__all__ = [
    "NPUGraph",
    "graph",
    "graph_pool_handle",
    "graph_task_group_begin",
    "graph_task_group_end",
    "graph_task_update_begin",
    "graph_task_update_end",
    "is_current_stream_capturing",
    "make_graphed_callables",
]
__getattr__ = stand_ins(__name__)


def is_current_stream_capturing() -> bool:
    started = state.started
    return started is not None and started.graphs.is_capturing()


def graph_pool_handle() -> PoolId:
    return 0, native.new_handle()


class NPUGraph:
    """Holds what streams were given between `capture_begin` and `capture_end`."""

    def __init__(self) -> None:
        self.auto_dispatch_capture = False
        self.graph_dispatch_mode = UpdatableOps()
        self._handle = native.new_handle()
        # The core hears of it when it next wakes, since any thread may be the one to collect it.
        weakref.finalize(self, native.drop_handle, self._handle).atexit = False

    def capture_begin(self, pool: PoolId | None = None, capture_error_mode: str = "global") -> None:
        if capture_error_mode not in get_args(CaptureMode):
            raise RuntimeError(
                "Unknown capture error mode. Expected `global`, `thread_local`, or `relaxed`, "
                f"got {capture_error_mode}"
            )
        if not (pool is None or [type(number) for number in pool] == [int, int]):
            raise TypeError(f"pool must be what graph_pool_handle() or pool() gave, not {pool!r}")
        pool_id = (pool[0], pool[1]) if pool and any(pool) else (native.new_handle(), 0)
        state.session().graphs.begin(self._handle, pool_id, cast(CaptureMode, capture_error_mode))

    def capture_end(self) -> None:
        state.session().graphs.end(self._handle)

    def replay(self) -> None:
        state.session().graphs.replay(self._handle)

    def reset(self) -> None:
        if (session := state.started) is not None:
            session.bridge.do(lambda: session.graphs.forget(self._handle))
        self.graph_dispatch_mode = UpdatableOps()

    def pool(self) -> PoolId:
        captured = state.session().process.graphs.get(self._handle)
        if captured is None or captured.is_capturing:
            raise RuntimeError("Called NPUGraph::pool() without a preceding successful capture.")
        return captured.begin.pool

    def update(self, cpu_update_input: list[dict[str, Any]]) -> None:
        """Give new arguments on the host to the ops that `auto_dispatch_capture` has set apart."""
        if not self.auto_dispatch_capture:
            text = "The current graph configuration does not support update: capture it with "
            raise RuntimeError(f"{text}auto_dispatch_capture=True{pta_error(ErrCode.PARAM)}")
        self.graph_dispatch_mode.update(cpu_update_input)

    def register_generator_state(self, generator: object) -> None:
        """Do nothing, since a generator is registered by the first op that draws from it."""

    def __getattr__(self, name: str) -> Any:
        raise NotEmulatedError(f"NPUGraph.{name}", may_be_a_typo=name not in _LACKING)


_LACKING = """
    begin_capture_to_if_node debug_dump enable_debug_mode end_capture_to_conditional_node
    super_kernel_optimize
""".split()


class graph:
    """Captures what is issued within it, on a side stream."""

    default_capture_stream: ClassVar[Stream | None] = None

    def __init__(
        self,
        npu_graph: NPUGraph,
        pool: PoolId | None = None,
        stream: Stream | None = None,
        auto_dispatch_capture: bool = False,
        capture_error_mode: str = "global",
    ) -> None:
        # Graphs that share a pool reuse each other's blocks only if they share the stream too.
        if graph.default_capture_stream is None:
            graph.default_capture_stream = Stream()
        self.capture_stream = stream or graph.default_capture_stream
        self.npu_graph, self._pool, self._mode = npu_graph, pool, capture_error_mode
        self._on_stream = utils.stream(self.capture_stream)
        npu_graph.auto_dispatch_capture = auto_dispatch_capture

    def __enter__(self) -> None:
        utils.synchronize()
        memory.empty_cache()
        with contextlib.ExitStack() as entered:
            entered.enter_context(self._on_stream)
            if self.npu_graph.auto_dispatch_capture:
                entered.enter_context(self.npu_graph.graph_dispatch_mode)
            self.npu_graph.capture_begin(self._pool, self._mode)
            self._entered = entered.pop_all()

    def __exit__(self, *_: object) -> None:
        with self._entered:
            self.npu_graph.capture_end()


def make_graphed_callables(
    callables: Any,
    sample_args: Any,
    num_warmup_iters: int = 3,
    allow_unused_input: bool = False,
    pool: PoolId | None = None,
) -> Any:
    """Return the functions or modules, each with its forward and its backward pass as a graph."""
    from torch_npu.npu._graphed_callables import graphed  # which imports this module

    is_one = not isinstance(callables, tuple)
    if is_one:
        callables, sample_args = (callables,), (sample_args,)
    pool = pool or graph_pool_handle()
    made = graphed(callables, sample_args, num_warmup_iters, allow_unused_input, pool)
    return made[0] if is_one else tuple(made)
