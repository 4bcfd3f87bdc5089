"""Fires a process's faults when their triggers are reached, and applies them."""

import random
import sys
from collections.abc import Callable
from typing import Protocol

from npu_async import errors
from npu_async.device.allocator import Allocation, Allocator
from npu_async.device.device import Device
from npu_async.device.driver_error import Range
from npu_async.device.host import Host, Interrupt, Steps, Wait
from npu_async.device.ops import Halted, Kernel, Op
from npu_async.device.sharing import Sharing
from npu_async.device.stream import Fail
from npu_async.errors import HcclResult, InputError
from npu_async.events.base import Event
from npu_async.events.checks import Hop
from npu_async.events.derived import FaultInjected, FaultMissed
from npu_async.events.rank_log import RankLog
from npu_async.faults.fault import SLOWDOWNS, Fault, any_is_a_failure, does_damage, is_for_role
from npu_async.faults.plan import Armed
from npu_async.hccl.comm import Comm, LinkDown
from npu_async.hccl.groups import Groups
from npu_async.hccl.traffic import SlowLink
from npu_async.hccl.watchdog import Poke
from npu_async.hccl.work import Work
from npu_async.runtime import damage
from npu_async.runtime.job_context import JobContext
from npu_async.runtime.training import name_at
from npu_async.settings.limits import MICROSECOND, SECOND

_DRIVER_CODES = {
    "uce": errors.UCE,
    "ecc": errors.ECC,
    "suspect-mem": errors.SUSPECT_MEM,
    "suspect-remote": errors.SUSPECT_REMOTE,
    "retry-failed": errors.RETRY_FAILED,
    "aicore": errors.AICORE,
}
# These act when the host makes the call. The rest ride with the op until its stream reaches it.
HOST_KINDS = ("delay", "oom")
_HALTING_KINDS = (*_DRIVER_CODES, "hang", "kill")


def _duration(fault: Fault) -> int | None:
    """Return how long a fault lasts in nanoseconds, or None if it has no end."""
    return None if fault.seconds is None else round(fault.seconds * SECOND)


class Target(Protocol):
    """The process, as its faults act on it."""

    job: JobContext
    log: RankLog
    host: Host
    groups: Groups
    sharing: Sharing
    ended: Event | None

    def device_at(self, index: int | None) -> Device: ...
    def allocation(self, block: int | None) -> Allocation | None: ...
    def die_soon(self, reason: str, text: str, cause: Event) -> None: ...


class Injector:
    """Fires one process's faults. The process tells it of every op, step and recovery call."""

    def __init__(self, process: Target) -> None:
        self._process = process
        self._job = process.job
        self._log = process.log
        self.counts = {Kernel: 0, Work: 0}  # that the host has issued
        self.steps = 0  # that the device has reached
        self._inference_steps = 0  # that the host has begun
        self._first_ops: dict[Armed, int] = {}  # of the inference steps at which faults are due
        self._carriers: dict[Armed, Op] = {}
        self._awaiting_collective: set[Armed] = set()
        self._hang_next: Fault | None = None
        self._oom: Event | None = None
        self._async_errors: list[tuple[Fault, Event]] = []  # waiting for a communicator

    def on_issue(self, op: Kernel | Work) -> Steps:
        """Number an op as the host issues it, fire the host's faults, and attach the device's."""
        self.counts[type(op)] += 1
        op.number = self.counts[type(op)]
        for armed in self._waiting():
            count = self._count_for(armed, op)
            if count is not None and count <= op.number and armed.fault.kind in HOST_KINDS:
                yield from self._fire_on_host(self._claim_one(armed), op.request)
            elif count == op.number:
                self._carriers[armed] = op
        self.check_memory(1)

    def count_launches(self, count: int) -> None:
        self.counts[Kernel] += count

    def launches_before_fault(self) -> int:
        """Return how many more launches can run before a fault is due at one."""
        if self._hang_next is not None or self._oom is not None:
            return 0
        first = min(filter(None, map(self.launch_of, self._waiting())), default=sys.maxsize)
        return max(0, first - 1 - self.counts[Kernel])

    def may_begin(self, op: Op) -> bool:
        """Fire the faults that ride on an op as its stream reaches it. Return whether it runs."""
        if self._process.ended is not None:
            return False
        if not op.number:
            return True
        halted = self._hang_next is not None
        if halted:
            op.held_by, self._hang_next = str(self._hang_next), None
        while self._async_errors and isinstance(op, Work):
            self._fail_comms([op.comm], *self._async_errors.pop(0))
        if self._job.plan.waiting.get(self._log.rank):
            for armed in self._claim(lambda armed: self._rides_on(armed, op), op):
                halted |= self._fire(armed, op.request, op)
        slow_ranks, rank = self._job.slow_ranks, self._log.rank
        if rank in slow_ranks.by_rank and isinstance(op, Kernel):
            op.slowed_ns = slow_ranks.stretched(rank, self._job.engine.now(), op.duration_ns)
        return not halted

    def on_step(self, kernel: Kernel, cause: Event) -> None:
        """Count an optimizer's step, and fire its faults.

        Raise `Halted` if one stops the kernel.
        """
        self.steps += 1
        due = self._claim(lambda armed: 0 < (armed.fault.step or 0) <= self.steps)
        halted = False
        for armed in due:
            halted |= self._fire(armed, cause, kernel)
        if halted:
            raise Halted

    def on_inference_step(self) -> None:
        """Count a step that has no launch of its own, and make its faults due at the next one."""
        self._inference_steps += 1
        for waiting in self._job.plan.waiting.values():
            for armed in waiting:
                if armed.fault.forward == self._inference_steps:
                    self._first_ops[armed] = self.counts[Kernel] + 1

    def launch_of(self, armed: Armed) -> int | None:
        """Return the number of the launch at which a fault is due, if that is known."""
        return armed.fault.op or self._first_ops.get(armed)

    def on_time(self, armed: Armed) -> None:
        """Fire a fault whose time has come."""
        for claimed in self._claim_one(armed):
            self._fire(claimed, None, None)

    def on_call(self, call: Event) -> Steps:
        """Fire the faults that a recovery call triggers. Return whether the device has faulted."""
        name = call.event.removeprefix("call.")
        return self._fire_on_host(self._claim(lambda armed: armed.fault.call == name), call)

    def check_memory(self, nbytes: int) -> None:
        """Raise out of memory for a request of `nbytes`, if an `oom` fault is pending."""
        cause, self._oom = self._oom, None
        if cause is not None:
            failure = self._process.device_at(self._log.device).allocator.out_of_memory(nbytes)
            failure.cause = cause
            raise failure

    def _count_for(self, armed: Armed, op: Op) -> int | None:
        """Return the number, among ops of this kind, at which a fault is due, or else None."""
        return armed.fault.collective if isinstance(op, Work) else self.launch_of(armed)

    def _waiting(self) -> list[Armed]:
        """Return the faults that may yet strike this process."""
        waiting = self._job.plan.waiting.get(self._log.rank)
        return list(filter(self._is_own, waiting)) if waiting else []

    def _is_own(self, armed: Armed) -> bool:
        """Return whether a fault for this rank is for this process, in a job of several worlds."""
        struck = (self._job.recorded_faults or {}).get(armed.number)
        is_elsewhere = struck is not None and struck.world != self._log.world
        return is_for_role(armed.fault, self._log.role) and not is_elsewhere

    def _claim(self, is_due: Callable[[Armed], bool], op: Op | None = None) -> list[Armed]:
        """Take the faults that are due out of the plan, and return them.

        One that waits for a collective is remembered as due, and taken once `op` is a work.
        """

        def may_fire(armed: Armed) -> bool:
            if not self._is_own(armed):
                return False
            if not armed.waits_for_collective:
                return is_due(armed)
            if is_due(armed):
                self._awaiting_collective.add(armed)
            return isinstance(op, Work) and armed in self._awaiting_collective

        due = self._job.plan.claim(self._log.rank, may_fire)
        if due and any_is_a_failure(armed.fault for armed in due):
            self._job.program.on_fault()
        return due

    def _claim_one(self, wanted: Armed) -> list[Armed]:
        """Claim one fault. The list is empty if it has fired already, or has to wait."""
        return self._claim(lambda armed: armed == wanted)

    def _rides_on(self, armed: Armed, op: Op) -> bool:
        """Return whether a fault fires on this op. If its own was dropped, it takes the next."""
        count = self._count_for(armed, op)
        if count is None or count > op.number or armed.fault.kind in HOST_KINDS:
            return False
        carrier = self._carriers.get(armed, op)
        return carrier is op or carrier.done

    def _fire_on_host(self, due: list[Armed], cause: Event) -> Steps:
        """Fire faults within a call, which a delay or a hang blocks.

        Return whether any of them has faulted the device.
        """
        for armed in due:
            kind = armed.fault.kind
            if kind in ("delay", "hang"):
                self._log.begin_outage(self._describe(armed), cause)
                yield self._wait_out(armed.fault)
            else:
                self._fire(armed, cause, None)
                if kind == "kill":
                    yield Wait(lambda: "its death")
        return any(armed.fault.kind in _DRIVER_CODES for armed in due)

    def _wait_out(self, fault: Fault) -> Wait:
        """Return a wait that lasts as long as a delay or a hang does."""
        duration = _duration(fault)
        until = None if duration is None else self._job.engine.now() + duration
        return Wait(lambda: f"the end of {fault}", until=until)

    @staticmethod
    def _describe(armed: Armed) -> FaultInjected:
        return FaultInjected(armed.number, armed.fault.kind, str(armed.fault))

    def _fire(self, armed: Armed, cause: Event | None, op: Op | None) -> bool:
        """Log a fault and apply it, and return whether `op` goes no further."""
        fault, process = armed.fault, self._process
        event, span = self._describe(armed), None
        if fault.kind in SLOWDOWNS:
            self._log.emit(event, cause)
            self._slow_down(fault)
            return False
        device = process.device_at(cause.device if cause else self._log.device)
        if does_damage(fault):
            span = self._damage(armed, event, device.allocator)
            if span is None:
                return True
        if fault.kind in ("hang", "delay"):
            self._log.begin_outage(event, cause)
        else:
            self._log.emit(event, cause)
        match fault.kind:
            case "link":
                link = LinkDown(fault.rank, fault.peer, _duration(fault), event._reference())
                link.world = self._log.world
                self._job.fabric.send(link)
            case "async-error":
                comms = [op.comm] if isinstance(op, Work) else list(process.groups.comms())
                self._fail_comms(comms, fault, event)
            case "oom":
                self._oom = event
            case "delay":
                process.host.send(Interrupt(lambda: process.host.delay(_duration(fault) or 0)))
            case "hang" if op is None:
                self._hang_next = fault
            case "hang" if op is not None:
                op.held_by = str(fault)
            case "kill":
                process.die_soon("killed", f"killed by the fault {fault}", event)
            case kind if kind in _DRIVER_CODES:
                code = _DRIVER_CODES[kind]
                text = f"reason=[{code.reason}]" if code.tag else ""
                if code is errors.ECC:
                    text += f", time us={event.t_ns // MICROSECOND}."
                ranges = (span,) if span and code is errors.UCE else ()
                device.send(Fail(code, text, event, ranges))
        return fault.kind in _HALTING_KINDS

    def _slow_down(self, fault: Fault) -> None:
        """Slow a rank's kernels or links, unless the machine sets the job's pace."""
        job, duration = self._job, _duration(fault)
        if job.fabric.is_paced:
            return
        assert fault.factor is not None
        if fault.kind == "slow-link":
            job.fabric.send(SlowLink(fault.rank, fault.peer, fault.factor, duration))
        else:
            until = None if duration is None else job.engine.now() + duration
            job.slow_ranks.add(fault.rank, fault.factor, until)

    def _damage(self, armed: Armed, event: FaultInjected, allocator: Allocator) -> Range | None:
        """Damage the memory that a fault aims at, note where in `event`, and return the range.

        If there is no such memory, end the job and return None.
        """
        fault = armed.fault
        tensors = list(self._job.program.find_tensors(self._log.rank))
        for block, label, _ in tensors:
            if (found := self._process.allocation(block)) and found.label is None:
                found.label = label
        rng = random.Random(f"{self._job.seed}:{armed.number}")
        allocation = self._choose_allocation(armed, allocator, rng.random())
        if allocation is not None:
            harm = damage.flip_bit if fault.kind == "bitflip" else damage.scramble
            with self._job.damage.paused():
                span = harm(allocator, allocation, rng, self._job.damage.contents)
            event.block, event.label = allocation.id, allocation.label
            offset = span.address - damage.address_of(allocator, allocation)
            extents = [extent for block, _, extent in tensors if block == allocation.id]
            event.tensor = name_at(extents, offset, span.nbytes)
            if recorded := self._job.recorded_faults:
                hit = recorded[armed.number]
                event.label, event.tensor = hit.label, hit.tensor
        elif fault.target in (None, "temp", "outside") and fault.kind != "bitflip":
            span = damage.unoccupied(allocator, fault.target)
        else:
            what = f"{fault.target} tensor" if fault.target else "tensor"
            hint = "optimizer state exists only after the first step"
            if fault.target == "grad":
                hint = "gradients may exist only from a backward until the next step"
            if fault.target == "shared":
                hint = "the process that reached the trigger has shared and received none"
            elif not self._process.host.threaded:
                hint = f"rank.track(model, optimizer) labels them; {hint}"
            text = f"rank {fault.rank} has no {what} to damage at that point; {hint}"
            self._log.emit(FaultMissed(armed.number))
            self._job.engine.fail(InputError(f"fault '{fault}': {text}"))
            return None
        event.address, event.nbytes = span
        if allocation and (data := damage.bytes_in(allocator, allocation, span)) is not None:
            origin = Hop(fault.rank, fault.kind, event.tensor)
            self._job.damage.strike(data, origin, is_shared=allocation.id in self._shared_blocks())
        return span

    def _choose_allocation(
        self, armed: Armed, allocator: Allocator, draw: float
    ) -> Allocation | None:
        """Return the target that `draw` picks for a fault, or in a replay the one that it hit."""
        if (recorded := self._job.recorded_faults) is not None:
            hit = recorded.get(armed.number)
            return self._process.allocation(hit.block if hit else None)
        target, sharing, shared = armed.fault.target, self._process.sharing, self._shared_blocks()

        def is_aimed_at(allocation: Allocation) -> bool:
            if target == "shared":
                return allocation.id in shared
            return target in (None, allocation.label)

        candidates = [
            allocation
            for allocation in (
                *allocator.allocations(),
                *sharing.received_on(allocator.device_index),
            )
            if is_aimed_at(allocation) and allocation.storage() is not None
        ]
        return candidates[int(draw * len(candidates))] if candidates else None

    def _shared_blocks(self) -> set[int]:
        sharing = self._process.sharing
        return sharing.exports.keys() | sharing.received.keys()

    def _fail_comms(self, comms: list[Comm], fault: Fault, cause: Event) -> None:
        """Give communicators an asynchronous error, or keep it until there is one."""
        if not comms:
            self._async_errors.append((fault, cause))
        for comm in comms:
            if fault.failed_polls:
                comm.fail_polls(fault.failed_polls, fault.code or HcclResult.INTERNAL.value, cause)
            else:
                comm.fail(fault.code or HcclResult.REMOTE.value, cause)
            if group := self._process.groups.get(comm.group):
                group.watchdog.send(Poke())
        self._process.host.nudge()
