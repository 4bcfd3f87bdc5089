"""Finds the races of a rank, each of which fails the run.

A missing wait gives stale data while the first op has yet to run, and the right data by luck once
it has. A program may notice neither. A rank is spared the check for as long as it can have no race:
it has one stream, waits for each collective before its next op, and is waiting for each launch by
the time that it runs.
"""

import weakref
from typing import Any, NamedTuple

import torch

from npu_async.api.loans import Loan, dropped_loans
from npu_async.checks.races import MAX_RACES, AccessCheck, Use, only_warns, warning_of
from npu_async.device.ops import Op
from npu_async.events import inputs
from npu_async.events.derived import HostReturned
from npu_async.events.source import calling_line
from npu_async.runtime.describe import access_of, span_of
from npu_async.runtime.process import Process

_FEW_OPS = 256
_ON_MEMORY = (inputs.Allocate, inputs.Free, inputs.Label)


class _Unwaited(NamedTuple):
    """A collective that the rank has queued and not yet waited for."""

    call: inputs.Collective
    work: Op
    access: inputs.Access


class RaceWatch:
    """Hears each call of one rank's program, once the core has taken it."""

    def __init__(self, process: Process) -> None:
        self._process = process
        self._unwaited: _Unwaited | None = None
        self._check: _Check | None = None
        self._last_op = 0
        self._last_awaited_op = 0

    @property
    def is_checking(self) -> bool:
        return self._check is not None

    def take_races(self) -> list[inputs.RaceFound]:
        """Return the races that have been found since the last call."""
        if self._check is None:
            return []
        races, self._check.races = self._check.races, []
        return races

    def note(self, call: inputs.Call, payload: Any, result: Any) -> None:
        """Follow one call, and start the check if the call makes a race possible."""
        if self._check is None and self._is_plainly_ordered(call):
            self._note_ordered(call, payload, result)
            return
        check = self._check or self._start_check(before=call)
        check.note(call, result)
        if type(call) is inputs.Collective:
            check.note_access(_access_of(call, payload, result))

    def note_access(self, access: inputs.Access) -> None:
        """Check the memory that an op has touched, if the check has started."""
        if self._check is not None:
            self._check.note_access(access)

    def may_race(self, launch: inputs.LaunchCall) -> bool:
        """Return whether what a launch touches has to be found out, now that it starts to run."""
        if self._check is None and launch.op > self._last_awaited_op:
            self._start_check(before=None)
        return self._check is not None and self._check.may_race(launch)

    def lend(self, launch: inputs.LaunchCall, argument: Any, block: int | None) -> Any:
        """Return what a launch should hold in place of its argument."""
        if self._check is None or block is None:
            return argument
        return self._check.lend(launch, argument, block)

    def _is_plainly_ordered(self, call: inputs.Call) -> bool:
        """Return whether the rank can still have no race after this call, and note a wait in it."""
        if self._unwaited is None:
            return type(call) is not inputs.NewStream
        waits_for_it = type(call) is inputs.WaitWork and call.target == self._unwaited.call.op
        if waits_for_it or (type(call) is inputs.Synchronize and call.stream is None):
            self._unwaited = None
            return True
        return type(call) in _ON_MEMORY

    def _note_ordered(self, call: inputs.Call, payload: Any, result: Any) -> None:
        """Keep what the check would need to know of a call, should it start later."""
        match call:
            case inputs.LaunchCall():
                self._last_op = call.op
            case inputs.Collective():
                self._unwaited = _Unwaited(call, result, _access_of(call, payload, result))
            case inputs.Synchronize():
                self._last_awaited_op = self._last_op
            case inputs.AwaitLaunch() | inputs.SynchronizeEvent() | inputs.WaitWork(host=True):
                self._last_awaited_op = max(self._last_awaited_op, call.target)

    def _start_check(self, before: inputs.Call | None) -> "_Check":
        """Start the check from the rank's state just before the given call."""
        check = self._check = _Check(self._process, before)
        if self._unwaited is not None:
            unwaited, self._unwaited = self._unwaited, None
            check.note(unwaited.call, unwaited.work)
            check.note_access(unwaited.access)
        return check


def _access_of(call: inputs.Collective, buffers: Any, work: Any) -> inputs.Access:
    """Return the memory that a collective reads and writes on this rank."""
    return access_of(call, work.group_rank, buffers.inputs, buffers.outputs)


class _Check:
    """Checks each call of a rank for races.

    It starts from what the rank has allocated, and from its launches that are still queued.
    """

    def __init__(self, process: Process, before: inputs.Call | None) -> None:
        self.races: list[inputs.RaceFound] = []
        self._process = process
        self._accesses = AccessCheck(process.backend.settings, self._can_both_run)
        self._ops: dict[int, Op] = {}
        self._most_ops = _FEW_OPS
        self._has_side_streams = False
        self._loans: list[weakref.ref[Loan]] = []
        self._logged: set[tuple[str | None, str | None]] = set()
        device = process.device
        for block in device.allocator.live.values():
            if (allocation := block.allocation) is not None:
                call = inputs.Allocate(allocation.id, allocation.nbytes, allocation.itemsize)
                call.device, call.stream = device.index, block.stream
                self._accesses.feed(call)
        for op in device.queue.unfinished():
            if isinstance(op.request, inputs.LaunchCall) and op.request is not before:
                self.note(op.request, op)

    def note(self, call: inputs.Call, result: Any) -> None:
        """Add a call to the order of the rank's ops."""
        accesses = self._accesses
        if self._loans and self._process.running is None:
            self._free_dropped()
        if type(call) is not inputs.Access:
            accesses.feed(call)
        match call:
            case inputs.LaunchCall() | inputs.Collective():
                self._ops[call.op] = result
            case inputs.NewStream():
                self._has_side_streams = True
            case inputs.Allocate() if call.written_by is not None:
                self._log(accesses.check_fill(call, calling_line()))
            case _ if isinstance(result, bool):
                accesses.feed(HostReturned(result, cause=call.seq))
        if len(accesses.order.places) > self._most_ops:
            self._forget_finished()

    def note_access(self, access: inputs.Access) -> None:
        """Compare an op's use of memory with earlier uses, and log any race."""
        access.device = self._process.log.device
        self._log(self._accesses.feed(access))

    def may_race(self, launch: inputs.LaunchCall) -> bool:
        """Return whether some other op may be unordered with this launch."""
        if launch.op not in self._ops:
            return False
        order = self._accesses.order
        is_awaited = order.places[launch.op].is_before(order.host)
        return self._has_side_streams or not is_awaited or not order.follows_all(launch.op)

    def lend(self, launch: inputs.LaunchCall, tensor: torch.Tensor, block: int) -> Any:
        """Return a loan in place of a tensor whose block belongs to another stream."""
        held = self._process.device.allocator.live.get(block)
        if held is None or held.stream == launch.stream:
            return tensor
        loan = Loan(tensor, block, launch)
        self._loans.append(weakref.ref(loan))
        return loan

    def _free_dropped(self) -> None:
        """Free the blocks that only queued launches hold, as hardware has done by now."""
        loans = [loan for reference in self._loans if (loan := reference()) is not None]
        dropped = dropped_loans(loans)
        self._loans = [weakref.ref(loan) for loan in loans if loan not in dropped]
        for loan in dropped:
            self._accesses.assume_read(loan.launch, span_of(loan.alias, loan.block))
        for block in dict.fromkeys(loan.block for loan in dropped):
            self._accesses.feed(inputs.Free(block))

    def _can_both_run(self, first: Use, second: Use) -> bool:
        """Return False if either op has failed or been dropped, and so never touched the bytes."""
        ops = (self._ops.get(use.op or 0) for use in (first, second))
        return not any(op and op.done and op.state != "completed" for op in ops)

    def _forget_finished(self) -> None:
        """Drop the ops that have ended and can race no more, so that memory stays bounded."""
        order = self._accesses.order
        order.forget_reached(but={number for number, op in self._ops.items() if not op.done})
        self._ops = {number: op for number, op in self._ops.items() if number in order.places}
        self._most_ops = _FEW_OPS + 2 * len(order.places)

    def _log(self, races: list[inputs.RaceFound]) -> None:
        """Report each pair of racing lines once, up to a limit."""
        for race in races:
            sources = race.first.source, race.second.source
            if sources not in self._logged and len(self._logged) < MAX_RACES:
                self._logged.add(sources)
                self._report(race)

    def _report(self, race: inputs.RaceFound) -> None:
        """Log a race or, where the settings only ask for that, a warning of it."""
        process = self._process
        call = warning_of(race) if only_warns(process.backend.settings, process.job.run) else race
        if process.running is not None:
            assert isinstance(process.running.request, inputs.LaunchCall)
            call.inside = process.running.request.op
        process.call(call)
        if call is race:
            self.races.append(race)
