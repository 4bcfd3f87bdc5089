"""Replay of a job of real processes: its inputs on one in-process runtime, compared by outcome."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from npu_async.analysis import feeding
from npu_async.analysis.logged_pace import LoggedPace
from npu_async.checks.damage.flow import DamageFlow
from npu_async.engine.engine import Engine
from npu_async.errors import InputError
from npu_async.events import derived, inputs
from npu_async.events.base import Event, RunStart
from npu_async.events.journal import Journal
from npu_async.events.roles import Roles, Who, ranks_of_role, who_it_was, who_logged
from npu_async.events.sinks import MemorySink
from npu_async.faults.plan import FaultPlan
from npu_async.runtime.job import WIND_DOWN, Job
from npu_async.runtime.no_files import write_no_files
from npu_async.runtime.process import Process
from npu_async.settings.limits import MAX_RANKS

_TIMES = re.compile(r"(?<=time us=)\d+|(?<=ran for )\d+")


class _Outcome(NamedTuple):
    text: str
    event: Event


class Replayed(NamedTuple):
    events: int  # that matched
    inputs: int  # among them
    difference: str | None


class _Comparison(NamedTuple):
    matched: int
    difference: str | None = None
    logged: Event | None = None  # the event that differs, unless the log lacks it


def _outcomes(events: Iterable[Event]) -> dict[tuple[Who, str], _Outcome]:
    """Return how each work ended, each error raised and each death, by process and name."""
    outcomes: dict[tuple[Who, str], _Outcome] = {}
    errors: dict[int | None, str] = {}  # by `seq`
    raised: Counter[Who] = Counter()
    for event in events:
        who = who_logged(event)
        match event:
            case derived.DeviceFailed(code=code):
                errors[event.seq] = f" with error code {code}"
            case derived.CommMismatch():
                errors[event.seq] = " over a mismatch"
            case inputs.StopDevice():
                errors[event.seq] = " by a stop"
            case derived.WorkEnded(op=op, state=state):
                outcomes[who, f"work {op}"] = _Outcome(state + errors.get(event.cause, ""), event)
            case derived.RankDied(reason=reason):
                outcomes[who, "the process"] = _Outcome(f"dead ({reason})", event)
            case derived.HostRaised(call=call, error=error):
                raised[who] += 1
                first_line = error.partition("\n")[0]
                text = f"raised by {call}: {_TIMES.sub('N', first_line)}"
                outcomes[who, f"error {raised[who]}"] = _Outcome(text, event)
    return outcomes


class _Driver:
    """Holds every process of the logged job on one runtime."""

    def __init__(self, start: RunStart, events: list[Event]) -> None:
        self.sink = MemorySink()
        engine = Engine()
        journal = Journal(engine.now, self.sink, (), engine.fail)
        self._fabric = LoggedPace(engine, journal, start, events)
        self.job = Job(
            start.settings, start.seed, journal, self._fabric, FaultPlan(MAX_RANKS), DamageFlow()
        )
        self.job.recorded_faults = feeding.recorded_faults(events)
        self._caller = feeding.Caller(events)
        self._processes: dict[Who, Process] = {}

    def apply(self, event: inputs.Input) -> None:
        """Give one input to its process, to the fabric or to the job."""
        who = who_logged(event)
        match event:
            case inputs.Call():
                self._caller.call(self._processes[who], event)
            case inputs.FabricHeard(rank=int(rank), sent_ns=sent_ns):
                self._fabric.hear((event.world, rank), sent_ns)
            case inputs.FaultArmed():
                self.job.plan.arm(event)
            case inputs.ProcessStart():
                was = who_it_was(event)
                renamed = None if was is None else self._processes[was]
                self._processes[who] = self.job.start_process(feeding.unlinked(event), renamed)
                if renamed is None:
                    write_no_files(self._processes[who])
            case inputs.ProcessLost() if who in self._processes:
                lost = self.job.journal.emit(feeding.unlinked(event))
                self._processes[who].die("lost", derived.RankDied.LOST, lost)


async def replay_outcomes(path: Path, recorded: list[tuple[int, Event]]) -> Replayed:
    """Replay a script's log, and compare each rank's outcomes with the logged ones."""
    lines = {id(event): line for line, event in recorded}
    start, *events = (event for _, event in recorded)
    assert isinstance(start, RunStart)
    events.sort(key=lambda event: event.t_ns)
    fed = 0
    event: Event = start
    driver = None
    try:
        driver = _Driver(start, events)
        engine = driver.job.engine
        for event in feeding.outside_inputs(events):
            if event.t_ns > engine.now():
                await engine.sleep_until(event.t_ns)
            driver.apply(event)
            fed += 1
        await engine.sleep_until(max(logged.t_ns for logged in (start, *events)) + WIND_DOWN)
    except feeding.MALFORMED as error:
        # A call on a work that the replay never made follows from an earlier difference.
        if driver is None or _compare(events, driver.sink.events, event.t_ns).difference is None:
            raise feeding.unusable(f"{path}:{lines[id(event)]}", error, event) from None
    finally:
        if driver is not None:
            await driver.job.engine.close()
    crash = driver.job.engine.crash
    if crash is not None and not isinstance(crash, InputError):  # as it ended the logged run
        raise feeding.unusable(str(path), crash, None)
    compared = _compare(events, driver.sink.events, None)
    if compared.difference is None:
        return Replayed(fed + compared.matched, fed, None)
    place = f"{path}:{lines[id(compared.logged)]}" if compared.logged else path
    return Replayed(fed + compared.matched, fed, f"{place}: {compared.difference}")


def _compare(logged: list[Event], replayed: list[Event], before: int | None) -> _Comparison:
    """Compare the outcomes in the order of time, up to `before` or the first difference."""
    expected, got = _outcomes(logged), _outcomes(replayed)
    # What a process did after its last report is unknown. The coordinator speaks for a lost one.
    last_heard = {who_logged(event): event.t_ns for event in logged if event.device is not None}
    timed = sorted((*expected.items(), *got.items()), key=lambda item: item[1].event.t_ns)
    matched: set[tuple[Who, str]] = set()
    for key, outcome in timed:
        who, what = key
        theirs, ours = expected.get(key), got.get(key)
        if before is not None and outcome.event.t_ns >= before:
            break
        is_unheard = theirs is None or theirs.text == "dead (lost)"
        if who not in last_heard or (is_unheard and ours and ours.event.t_ns > last_heard[who]):
            continue
        if theirs is None or ours is None or theirs.text != ours.text:
            in_log, in_replay = (side.text if side else "absent" for side in (theirs, ours))
            world, rank, attempt = who
            named = ranks_of_role([rank or 0], Roles(logged).of(world, [rank]))
            text = f"{outcome.event.event} differs for {what} of {named}, attempt {attempt}"
            text += f"\n  log:    {in_log}\n  replay: {in_replay}"
            return _Comparison(len(matched), text, theirs.event if theirs else None)
        matched.add(key)
    return _Comparison(len(matched))
