"""`NPUGraph`: a capture notes each op with its tensors, and a replay runs the ops again."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves, tree_map_only

from npu_async.dropin.native.load import native
from npu_async.errors import NotEmulatedError
from torch_npu._not_emulated import stand_ins
from torch_npu.npu import random, utils
from torch_npu.npu.streams import Stream
from torch_npu.utils._error_code import ErrCode, pta_error

__all__ = ["NPUGraph", "graph", "graph_pool_handle", "is_current_stream_capturing"]
__getattr__ = stand_ins(__name__)
_NEEDING_THE_HOST = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@dataclass(frozen=True)
class _Node:
    op: Any
    args: Any
    kwargs: Any
    outputs: list[Tensor]  # the new ones, which a replay fills


def _tensors(values: Any) -> list[Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, Tensor)]


def _is_on_npu(value: Any) -> bool:
    return getattr(getattr(value, "device", value), "type", None) == "npu"


def _waits_for_the_device(op: Any, args: Any, kwargs: Any) -> bool:
    if op is torch.ops.aten.index.Tensor:
        return any(each.dtype == torch.bool for each in _tensors(args[1]))
    if op is torch.ops.aten._to_copy.default:
        return not _is_on_npu(kwargs.get("device", args[0])) and not kwargs.get("non_blocking")
    return not _NEEDING_THE_HOST.isdisjoint(op.tags)


class _Capture(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.nodes: list[_Node] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        changes_only_a_view = op.is_view or torch.Tag.inplace_view in op.tags
        if changes_only_a_view or not any(map(_is_on_npu, tree_leaves((args, kwargs)))):
            return op(*args, **kwargs)
        if op.namespace == "c10d":
            raise NotEmulatedError("a collective within an NPUGraph")
        if _waits_for_the_device(op, args, kwargs):
            text = f"{op} waits for a stream that is being captured, error code is 107027"
            raise RuntimeError(text + pta_error(ErrCode.ACL))
        # Aliases, since a graph holds addresses and not Python's objects.
        kept_args, kept_kwargs = tree_map_only(Tensor, Tensor.detach, (args, kwargs))
        if not op._schema.is_mutable:
            results = op(*args, **kwargs)
            outputs = [each.detach() for each in _tensors(results)]
            self.nodes.append(_Node(op, kept_args, kept_kwargs, outputs))
            return results
        self.nodes.append(_Node(op, kept_args, kept_kwargs, []))
        given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
        written = [given[each.name] for each in op._schema.arguments if each.is_write]
        returned = written[: len(op._schema.returns)]  # nothing runs during a capture
        return returned[0] if len(returned) == 1 else tuple(returned) or None


def is_current_stream_capturing() -> bool:
    return any(isinstance(mode, _Capture) for mode in _get_current_dispatch_mode_stack())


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
        self._capture = self._capturing.enter_context(_Capture())

    def capture_end(self) -> None:
        self._capturing.close()
        random.set_rng_state(self._rng_state)
        self._nodes = self._capture.nodes
        for output in (each for node in self._nodes for each in node.outputs):
            if output.is_floating_point():  # it has no values until the first replay
                output.data.fill_(math.nan)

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
