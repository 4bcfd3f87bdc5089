"""`NPUGraph`: a capture notes each op with its tensors, and a replay runs the ops again."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from npu_async.dropin.native.load import native
from npu_async.errors import NotEmulatedError
from npu_async.ops.rulings import is_a_mask, waits_for_the_host
from torch_npu._not_emulated import stand_ins
from torch_npu.npu import random, utils
from torch_npu.npu._capture import is_current_stream_capturing, wait_in_capture
from torch_npu.npu.streams import Stream
from torch_npu.utils._error_code import ErrCode, pta_error

__all__ = ["NPUGraph", "graph", "graph_pool_handle", "is_current_stream_capturing"]
__getattr__ = stand_ins(__name__)


@dataclass(frozen=True)
class _Node:
    op: Any
    args: Any
    kwargs: Any
    outputs: list[Tensor]  # the new ones, which a replay fills


def _tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _is_on_npu(value: Any) -> bool:
    return getattr(getattr(value, "device", value), "type", None) == "npu"


def _waits_for_the_device(op: Any, given: dict[str, Any]) -> bool:
    aten, blocks = torch.ops.aten, not given.get("non_blocking")
    if op is aten._to_copy.default:
        return blocks and not _is_on_npu(given.get("device", given["self"]))
    if op is aten.copy_.default:
        return blocks and not _is_on_npu(given["self"])
    has_a_mask = any(is_a_mask(index.dtype) for index in _tensors(given.get("indices")))
    return given.get("output_size") is None and waits_for_the_host(op, has_a_mask)


class _Capture(TorchDispatchMode):
    """Notes each op and runs it, since later ones need its shapes. `undo` takes the runs back."""

    is_capture = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.nodes: list[_Node] = []
        self._overwritten: list[tuple[Tensor, Tensor]] = []  # with the values that it had

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, formals = kwargs or {}, op._schema.arguments
        changes_only_a_view = op.is_view or torch.Tag.inplace_view in op.tags
        if changes_only_a_view or not any(map(_is_on_npu, tree_leaves((args, kwargs)))):
            return op(*args, **kwargs)
        if op.namespace == "c10d":
            raise NotEmulatedError("a collective within an NPUGraph")
        given = dict(zip((formal.name for formal in formals), args, strict=False)) | kwargs
        if _waits_for_the_device(op, given):
            raise wait_in_capture(str(op))
        written = _tensors([given.get(formal.name) for formal in formals if formal.is_write])
        self._overwritten += [(old.detach(), old.clone()) for old in written if old.numel()]
        results = op(*args, **kwargs)
        # It keeps aliases, since a graph holds addresses and not Python's objects.
        kept_args, kept_kwargs = tree_map_only(Tensor, Tensor.detach, (args, kwargs))
        outputs = [] if written else [result.detach() for result in _tensors(results)]
        self.nodes.append(_Node(op, kept_args, kept_kwargs, outputs))
        return results

    def undo(self) -> None:
        while self._overwritten:
            tensor, values = self._overwritten.pop()
            tensor.data.copy_(values)
        for output in (output for node in self.nodes for output in node.outputs):
            if output.is_floating_point():  # it has no values until the first replay
                output.data.fill_(math.nan)


@contextlib.contextmanager
def _unchecked_for_races() -> Iterator[None]:
    """Leave ops out of the check for races, since on hardware a capture runs none."""
    native.ignore_accesses(True)
    try:
        yield
    finally:
        native.ignore_accesses(False)


def graph_pool_handle() -> tuple[int, int]:
    return 0, int(native.new_handle())


class NPUGraph:
    def __init__(self) -> None:
        self._nodes: list[_Node] | None = None
        self._pool = graph_pool_handle()
        self._capturing = contextlib.ExitStack()

    def capture_begin(self, pool: Any = None, capture_error_mode: str = "global") -> None:
        if utils.current_stream() == utils.default_stream():
            text = "NPU graphs must be captured on a non-default stream."
            raise RuntimeError(text + pta_error(ErrCode.PARAM))
        self._pool, self._rng_state = pool or self._pool, random.get_rng_state()
        self._capturing.enter_context(_unchecked_for_races())
        self._capture = self._capturing.enter_context(_Capture())

    def capture_end(self) -> None:
        self._capturing.close()
        random.set_rng_state(self._rng_state)
        self._nodes = self._capture.nodes
        with _unchecked_for_races():
            self._capture.undo()

    @torch.no_grad()
    def replay(self) -> None:
        if self._nodes is None:
            text = "Called NPUGraph::replay without a preceding successful capture."
            raise RuntimeError(text + pta_error(ErrCode.PARAM))
        with torch._C._DisableAutocast():
            for node in self._nodes:
                results = _tensors(node.op(*node.args, **node.kwargs))
                for output, result in zip(node.outputs, results, strict=False):
                    output.data.copy_(result)

    def reset(self) -> None:
        self._nodes = None

    def update(self, cpu_update_input: object) -> None:
        raise NotEmulatedError("NPUGraph.update")

    def pool(self) -> tuple[int, int]:
        return self._pool


@contextlib.contextmanager
def graph(
    npu_graph: NPUGraph,
    pool: Any = None,
    stream: Stream | None = None,
    auto_dispatch_capture: bool = False,
    capture_error_mode: str = "global",
) -> Iterator[None]:
    utils.synchronize()
    with utils.stream(stream or Stream()):
        npu_graph.capture_begin(pool, capture_error_mode)
        try:
            yield
        finally:
            npu_graph.capture_end()
            utils.current_stream().synchronize()
