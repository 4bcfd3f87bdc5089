"""Task groups, and the mode that puts attention in one so that its lengths can change."""

import copy
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from npu_async.dropin.native.load import native
from npu_async.dropin.process.state import state
from npu_async.events import graphs, inputs
from torch_npu._C import _NPUTaskGroupHandle, _weak_ref_tensor
from torch_npu.npu import utils
from torch_npu.npu.streams import ExternalEvent, Stream
from torch_npu.utils._error_code import ErrCode, pta_error

_UPDATABLE = (
    "npu::npu_fused_infer_attention_score",
    "npu::npu_fused_infer_attention_score_v2",
    "atb::_npu_paged_attention",
)


def _on(stream: torch.Stream, call: inputs.Call) -> inputs.Call:
    call.device, call.stream = stream.device_index, stream.stream_id
    return call


def graph_task_group_begin(stream: torch.Stream) -> None:
    state.session().call(_on(stream, graphs.BeginTaskGroup()))


def graph_task_group_end(stream: torch.Stream) -> _NPUTaskGroupHandle:
    handle = _NPUTaskGroupHandle()
    state.session().call(_on(stream, graphs.EndTaskGroup(handle._number)))
    return handle


def graph_task_update_begin(stream: torch.Stream, handle: _NPUTaskGroupHandle) -> None:
    state.session().graphs.switch(_on(stream, graphs.BeginTaskUpdate(handle._number)))


def graph_task_update_end(stream: torch.Stream) -> None:
    state.session().graphs.switch(_on(stream, graphs.EndTaskUpdate()))


@dataclass
class _Record:
    """An op that each replay waits at until it has been updated."""

    op: OpOverload
    arguments: dict[str, Any]
    event: ExternalEvent
    handle: _NPUTaskGroupHandle


def _by_address(tensor: Tensor) -> Tensor:
    """Return what an update needs of a tensor, without keeping it allocated."""
    return copy.deepcopy(tensor) if native.block_of(tensor) is None else _weak_ref_tensor(tensor)


def _with_out(op: OpOverload, arguments: dict[str, Any]) -> tuple[OpOverload, dict[str, Any]]:
    """Return the form of a call that writes given tensors, since an update must write the same."""
    if op._schema.is_mutable:
        return op, arguments
    with FakeTensorMode(allow_non_fake_inputs=True):
        results = op(**arguments)
    out = [torch.empty(like.shape, dtype=like.dtype, device=like.device) for like in results]
    return op.overloadpacket.out, arguments | {"out": out}


class UpdatableOps(TorchFunctionMode):
    """Captures each op whose arguments on the host may change as a task group behind an event."""

    update_stream: ClassVar[Stream | None] = None

    def __init__(self) -> None:
        super().__init__()
        self.graph_dispatch_records: list[_Record] = []
        if UpdatableOps.update_stream is None:
            UpdatableOps.update_stream = Stream()

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(op, OpOverloadPacket) and op._qualified_op_name in _UPDATABLE:
            op = op.default
        if not isinstance(op, OpOverload) or op._schema.name not in _UPDATABLE:
            return op(*args, **(kwargs or {}))
        names = (formal.name for formal in op._schema.arguments)
        op, arguments = _with_out(op, dict(zip(names, args, strict=False)) | (kwargs or {}))
        stream, event = utils.current_stream(), ExternalEvent()
        event.wait(stream)
        graph_task_group_begin(stream)
        results = op(**arguments)
        handle = graph_task_group_end(stream)
        kept = tree_map_only(Tensor, _by_address, arguments)
        self.graph_dispatch_records.append(_Record(op, kept, event, handle))
        return results

    def update(self, changes: list[dict[str, Any]]) -> None:
        """Change each op's arguments, and let the next replay go past it. One dict serves all."""
        records, stream = self.graph_dispatch_records, self.update_stream
        assert stream is not None
        if len(changes) == 1:
            changes = changes * len(records)
        if len(changes) != len(records):
            raise RuntimeError(
                f"Currently, there are {len(records)} operators that need to be updated by "
                f"capture, but cpu_update_input has {len(changes)}{pta_error(ErrCode.PARAM)}"
            )
        with utils.stream(stream):
            for record, change in zip(records, changes, strict=True):
                for name in record.arguments.keys() & change.keys():
                    record.arguments[name] = change[name]
                graph_task_update_begin(stream, record.handle)
                record.op(**record.arguments)
                graph_task_update_end(stream)
                record.event.record(stream)
