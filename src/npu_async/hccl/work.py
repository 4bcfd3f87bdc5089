"""One rank's part in a collective or point-to-point call."""

from __future__ import annotations

from npu_async.device.device import Device, Refuse
from npu_async.device.driver_error import DriverError
from npu_async.device.ops import Op, Worker
from npu_async.device.stream import Fail
from npu_async.engine.actor import Signal
from npu_async.errors import LINK, RETRY_FAILED, DriverCode, HcclResult, hccl_call_text
from npu_async.events.base import Event, TensorMeta
from npu_async.events.derived import CommMismatch, Notice, WorkBlocked, WorkEnded, WorkStarted
from npu_async.events.inputs import Collective
from npu_async.events.rank_log import RankLog
from npu_async.hccl import work_update
from npu_async.hccl.buffers import Buffers
from npu_async.hccl.comm import Comm, ToCommunicator, name_ranks, position
from npu_async.hccl.lowering import Plan, numel
from npu_async.hccl.support import Checked
from npu_async.hccl.work_memory import WorkMemory
from npu_async.ops.overruns import shortfall
from npu_async.settings.limits import MILLISECOND

_DISAGREEMENT = DriverCode(HcclResult.INTERNAL, "")
_BARRIER_TENSORS = (TensorMeta(None, "float32", (1,)),)
_LAUNCH_PROBLEMS = {
    HcclResult.PTR: "the communicator has been destroyed",
    HcclResult.SUSPENDING: "the communicator is suspended; reinit_process_group resumes it",
}


class BaseWork(Op):
    """A work as its communicator sees it, which only reads it."""

    __slots__ = ("call", "comm", "name", "peers", "plan")
    comm: Comm  # a call returns its work before the host has connected, and so before this is known

    def __init__(self, log: RankLog, call: Collective, plan: Plan, peers: tuple[int, ...]) -> None:
        super().__init__(log, call)
        self.name = call.name
        self.call = call
        self.plan = plan
        self.peers = peers  # global ranks, one for each primitive; none for a collective

    def involves(self, rank: int) -> bool:
        """Return whether it exchanges data with that rank."""
        if self.peers:
            return rank in self.peers
        return rank != self.log.rank and position(self.comm.ranks, rank) is not None


class Work(BaseWork):
    """A work in its own process, where its stream's worker runs it."""

    __slots__ = (
        "_awaited_bytes",
        "buffers",
        "checked",
        "created_ns",
        "device",
        "group_rank",
        "group_size",
        "hccl_limit",
        "memory",
        "retired_ns",
        "seq",
        "started",
        "timeout",
    )

    def __init__(
        self,
        device: Device,
        call: Collective,
        checked: Checked,
        buffers: Buffers | None,
        group_rank: int,
        group_size: int,
    ) -> None:
        super().__init__(device.log, call, checked.plan, checked.peers)
        self.device = device
        self.checked = checked
        self.buffers = buffers  # None in a replay, and once it has ended
        self.group_rank = group_rank
        self.group_size = group_size
        self.seq = 0
        self.created_ns = 0
        self.timeout: int | None = None
        self.hccl_limit: str | None = None
        self.memory: WorkMemory | None = None
        self.started: Event | None = None
        self.retired_ns: int | None = None  # when the watchdog stopped watching it
        self._awaited_bytes: tuple[Signal, ...] = ()

    def tensors(self) -> tuple[tuple[TensorMeta, ...], tuple[TensorMeta, ...]]:
        """Return the backend's inputs and outputs. An in-place call's tensors are both."""
        inputs, outputs = self.call.inputs, self.call.outputs
        return inputs or outputs or _BARRIER_TENSORS, outputs or inputs or _BARRIER_TENSORS

    def blocks(self) -> set[int | None]:
        return {tensor.block for tensor in (*self.call.inputs, *self.call.outputs)}

    def launch_problem(self) -> str | None:
        result = self.comm.launch_result()
        problem = _LAUNCH_PROBLEMS.get(result) or self.hccl_limit
        if problem is None and (freed := self._overrun(is_freed=True)):
            where = f" at {self.call.source}" if self.call.source else ""
            result, problem = HcclResult.PTR, f"EI0003: {self.name}{where} uses {freed}"
        if problem is None:
            return None
        return f"{hccl_call_text(self.name, result or HcclResult.NOT_SUPPORT)}({problem})"

    def overrun(self) -> str | None:
        return self._overrun(is_freed=False)

    def _overrun(self, is_freed: bool) -> str | None:
        """Describe a tensor whose storage has been freed, or else one whose has been shrunk."""
        for tensor in (*self.call.inputs, *self.call.outputs):
            if tensor.storage_bytes is not None and (tensor.storage_bytes == 0) == is_freed:
                return shortfall(tensor.shape, tensor.dtype, tensor.storage_bytes)
        return None

    def begin(self, worker: Worker) -> None:
        started = WorkStarted(
            self.call.op, self.seq, group=self.call.group, stream=worker.stream_id
        )
        self.started = self.log.emit(started, self.request)
        self._tell_communicator(Join(self.comm, self))

    def hear(self, update: object, worker: Worker) -> None:
        group = self.call.group
        match update:
            case work_update.Transferred():
                self.complete(worker)
            case work_update.LinkFailed(cause, was_retried, why_not):
                if why_not:
                    text = f"op retry cannot rescue {self.name}: {why_not}"
                    self.log.emit(Notice(text, group=group), cause)
                code = RETRY_FAILED if was_retried else LINK
                self.device.send(Fail(code, f"reason=[{code.reason}]", cause))
            case work_update.Mismatched(text, detected):
                event = self.log.begin_outage(
                    CommMismatch(detected, text, group=group), self.started
                )
                if detected:
                    text = f"EI0005: The arguments of a collective differ between ranks: {text}."
                    self.device.send(Refuse(self, DriverError(_DISAGREEMENT, text, event)))
            case work_update.Blocked(rank, cause):
                self.log.begin_outage(WorkBlocked(self.call.op, rank, group=group), cause)
            case work_update.Suspended(cause):
                text = f"{self.name} cannot complete: a member was stopped, and all must resume"
                self.log.begin_outage(Notice(text, group=group), cause)

    def wait_for_bytes(self, written: Signal) -> None:
        """Put its completion off until the data plane has set this signal."""
        self._awaited_bytes += (written,)

    def complete(self, worker: Worker) -> None:
        for written in self._awaited_bytes:
            if not written.done:
                worker.complete_when(written)
                return
        worker.finish()

    def interrupt(self) -> None:
        if self.started is not None:
            self._tell_communicator(Leave(self.comm, self.call.op))

    def on_end(self, cause: Event) -> None:
        self.buffers = None
        # When a script's work completes is a matter of chance, so there only its calls release.
        has_a_lead = self.device.allocator.lead is not None
        if self.memory is not None and not (has_a_lead and self.state == "completed"):
            self.memory.release()
        stream = self.worker.stream_id if self.worker else None
        self.log.emit(
            WorkEnded(self.call.op, self.state, group=self.call.group, stream=stream), cause
        )
        if self.state == "completed" and self.started is not None:
            self.log.collective_completed(self.call.op, self.started)

    def title(self) -> str:
        which = f"with {name_ranks(dict.fromkeys(self.peers))}" if self.peers else f"#{self.seq}"
        return f"{self.name} {which} on group {self.call.group}"

    def describe(self) -> str:
        text = super().describe()
        if self.done or self.started is None:
            return text
        assert self.comm.found.value is not None
        absent = self.comm.found.value.absent(self.peers or self.comm.ranks)
        return f"{text}, which waits for {name_ranks(absent) or 'a matching call'}"

    def timeout_text(self, now: int) -> str:
        """Return torch_npu's message for a work that has run past its timeout."""
        numel_in, numel_out = (sum(map(numel, tensors)) for tensors in self.tensors())
        return (
            f"[Rank {self.group_rank}] Watchdog caught collective operation timeout: "
            f"WorkHCCL(SeqNum={self.seq}, OpType={self.plan.op_type}, NumelIn={numel_in}, "
            f"NumelOut={numel_out}, Timeout(ms)={(self.timeout or 0) // MILLISECOND}) "
            f"ran for {(now - self.created_ns) // MILLISECOND} milliseconds before timing out."
        )

    def _tell_communicator(self, message: object) -> None:
        assert self.comm.found.value is not None
        self.comm.found.value.send(message)


class Join(ToCommunicator):
    """Says that a work's stream has reached it."""

    work: BaseWork


class Leave(ToCommunicator):
    """Says that a work which has joined will not complete."""

    op: int
