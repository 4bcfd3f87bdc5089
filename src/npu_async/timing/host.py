"""One process's host in a play: it makes the recorded calls, each when hardware's host would."""

import contextlib
import copy
from collections import deque
from collections.abc import Callable, Collection
from typing import Any

from npu_async.device.host import Pending
from npu_async.device.ops import Op
from npu_async.device.task_queue import CAPACITY
from npu_async.errors import InputError, RankDeadError
from npu_async.events import inputs
from npu_async.runtime.process import Process
from npu_async.timing.host_costs import HOST_COSTS
from npu_async.timing.timeline import HOST, Label, Lane, Timeline
from npu_async.timing.track import NO_TARGET, Track

# What the core raises over a call that it refuses, or that no run could have logged.
CALL_ERRORS = (
    *(RuntimeError, RankDeadError, InputError, ArithmeticError),
    *(LookupError, TypeError, ValueError, AssertionError, AttributeError),
)
_COMPUTE = Label("compute", "compute")
_ISSUING = Label("issuing", "issuing ops and calls")
_FULL_QUEUE = Label("blocked", "waiting for room in the task queue")
_READING = Label("blocked", "waiting for an op's result")
# A full queue is left to drain a little, which spares the play a wait for each kernel.
_CALLS_AFTER_A_WAIT = CAPACITY * 7 // 8
_CALLS_BETWEEN_REPORTS = 1024


class RecordedHost:
    """Makes a track's calls on a process of the core. Only the process's loop may use it.

    It keeps a clock of its own, which its costs move ahead of the loop's. It lets the loop catch up
    only before a call that the core has to hear of.
    """

    def __init__(self, track: Track, process: Process) -> None:
        self.track = track
        self.process = process
        self.timeline = Timeline()
        self.issued_at: dict[int, int] = {}  # when it came to each end of a step, by position
        self.step_ends: dict[int, Op] = {}  # the marker of each on its stream
        self.on_step_end: Callable[[int], None] = lambda position: None  # as the stream reaches it
        self.on_progress: Callable[[int], None] = lambda position: None  # now and then
        self._engine = process.job.engine
        self._clock = self._busy_since = self._engine.now()
        self._ops: dict[int, Op] = {}  # the events and works that a later call waits for
        self._queued: deque[tuple[Op, int]] = deque()  # kernels, each with its count of calls
        self._queued_calls = 0  # those that came after the oldest of them
        self._calls_since_kernel = 0
        process.host.lag = 0  # The costs have all the time that a call takes.

    async def play(self, end: int, marks: Collection[int] = ()) -> None:
        """Make the calls of the threads that train, up to that position, or until one raises.

        A backward pass that begins at one of the `marks` counts as the end of a step.
        """
        calls = self.track.in_sequence(self.track.own_threads(), end, marks)
        for count, (position, call) in enumerate(calls):
            await self.make(position, call)
            if count % _CALLS_BETWEEN_REPORTS == 0:
                self.on_progress(position)
        self.timeline[HOST].add(self._busy_since, self._clock, _ISSUING)

    async def make(self, position: int, call: inputs.Call) -> None:
        """Make the track's call at that position, and return when the host could go on."""
        if type(call) is inputs.OpTimes:
            await self._run_ops(position, call)
            return
        if type(call) in HOST_COSTS:
            self._clock += HOST_COSTS[type(call)]
            self._calls_since_kernel += 1
        is_awaited = self.track.last_waits[position] > 0
        if type(call) is inputs.RecordEvent and not is_awaited:
            return
        payload: Any = None
        if (target := self.track.targets[position]) != NO_TARGET:
            is_last = self.track.last_waits[target] == position
            payload = self._ops.pop(target, None) if is_last else self._ops.get(target)
            if payload is None:  # Another thread has made it.
                return
        if not self._only_holds_its_stream(call):
            await self._catch_up(self._clock)
        if type(call) is inputs.StepEnded:
            await self._end_step(position, call)
            return
        if type(call) is inputs.BackwardBegan:
            await self._end_step(position, self.track.step_ends[0].call)
            return
        call = copy.copy(call)
        if isinstance(call, inputs.Collective | inputs.RecordEvent | inputs.LaunchCall):
            call.op = position
        if type(call) is inputs.LaunchCall:
            payload = lambda: self.process.call(inputs.KernelStep(inside=position))  # noqa: E731
        if position in self.track.refused:
            with contextlib.suppress(RuntimeError, ValueError, TypeError):
                await self._call(call, payload)
        elif (result := await self._call(call, payload)) is not None and is_awaited:
            self._ops[position] = result

    def _only_holds_its_stream(self, call: inputs.Call) -> bool:
        """Return whether it is a wait that may be issued early, as it delays only later calls."""
        if type(call) is inputs.WaitWork:
            return not self.process.backend.settings.blocking_wait
        return type(call) is inputs.WaitEvent

    async def _run_ops(self, position: int, run: inputs.OpTimes) -> None:
        """Launch a run of ops as one kernel, so late that it ends when their last would."""
        began = self._clock
        await self._catch_up(began + self._delay_of(run))
        launch = inputs.LaunchCall(position, "ops", (), run.device_ns)
        launch.device, launch.stream = run.device, run.stream
        ahead, issued = self.process.stream(launch).last, self._engine.now()
        spans = self.timeline[Lane("compute", run.device or 0, run.stream or 0)]

        def note_span() -> None:
            start = issued if ahead is None else max(issued, ahead.ended_ns)
            spans.add(start, self._engine.now(), _COMPUTE)

        self.process.injector.count_launches(run.count - 1)
        self._clock = began + run.host_ns
        kernel = await self._call(launch, note_span)
        if run.waits:
            await self._wait_for(kernel, _READING)
        await self._keep_within_the_queue(kernel, run.count)

    def _delay_of(self, run: inputs.OpTimes) -> int:
        """Return for how much of a run's span its stream would be waiting for the host."""
        delay = min(run.span_ns - run.device_ns, run.host_ns)
        slow_ranks, rank = self.process.job.slow_ranks, self.process.log.rank
        if rank not in slow_ranks.by_rank or not run.count:
            return delay
        # Slow kernels fill those waits first, but for the one for the first op.
        added = slow_ranks.stretched(rank, self._clock, run.device_ns) - run.device_ns
        return min(delay, max(delay - added, run.host_ns // run.count))

    async def _keep_within_the_queue(self, kernel: Op, ops: int) -> None:
        """Wait while the task queue would be full. The core counts a whole run as one op."""
        queued, calls = self._queued, ops + self._calls_since_kernel
        self._calls_since_kernel = 0
        self._queued_calls += calls if queued else 0
        queued.append((kernel, calls))
        while queued and queued[0][0].done:
            self._pop_oldest()
        if self._queued_calls >= CAPACITY:
            while self._queued_calls >= _CALLS_AFTER_A_WAIT:
                oldest = self._pop_oldest()
            await self._wait_for(oldest, _FULL_QUEUE)

    def _pop_oldest(self) -> Op:
        oldest, _ = self._queued.popleft()
        if self._queued:
            self._queued_calls -= self._queued[0][1]
        return oldest

    async def _end_step(self, position: int, call: inputs.StepEnded) -> None:
        """Put a marker on an optimizer's stream, behind the kernels so far."""
        self.timeline[HOST].add(self._busy_since, self._clock, _ISSUING)
        self._busy_since = self._clock
        self.issued_at[position] = self._clock
        marker = await self._call(
            inputs.RecordEvent(position, device=call.device, stream=call.stream)
        )
        marker.on_completion += (lambda: self.on_step_end(position),)
        self.step_ends[position] = marker

    async def _wait_for(self, kernel: Op, label: Label) -> None:
        await self._catch_up(self._clock)
        wait = inputs.AwaitLaunch(target=0, device=kernel.request.device)
        await self._call(wait, kernel, label)

    async def _call(
        self, call: inputs.Call, payload: Any = None, label: Label | None = None
    ) -> Any:
        """Give the core a call, and wait for as long as it blocks."""
        host, engine = self.process.host, self._engine
        host.last_held, engine.lag = None, 0
        result = self.process.call(call, payload)
        # A call that does not block by its nature may still be held back, as while it connects.
        pending = result if isinstance(result, Pending) else host.last_held
        if pending is None:
            return result
        if not pending.done:
            await pending.finished(engine.loop)
            self._note_block(label or _label_of_wait(call))
        value = pending.result()
        return value if pending is result else result

    def _note_block(self, label: Label) -> None:
        """Move the clock to the end of a wait."""
        if (now := self._engine.now()) > self._clock:
            self.timeline[HOST].add(self._busy_since, self._clock, _ISSUING)
            self.timeline[HOST].add(self._clock, now, label)
            self._clock = self._busy_since = now

    async def _catch_up(self, when: int) -> None:
        if when > self._engine.now():
            await self._engine.sleep_until(when)


def _label_of_wait(call: inputs.Call) -> Label:
    name = call.name if isinstance(call, inputs.Collective) else call.event.removeprefix("call.")
    return Label("blocked", f"waiting in {name}", call.group, call.source)
