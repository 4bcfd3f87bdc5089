"""The lines of an explanation that blame no one: advice, notes, and where the threads stood."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from npu_async.analysis.explain.history import History
from npu_async.analysis.explain.ranks import at
from npu_async.analysis.explain.recovery import Mistake, mistakes_of
from npu_async.analysis.explain.result import duration, first_words
from npu_async.events import derived
from npu_async.events.base import Event
from npu_async.events.ranks import ranks_named

_UNFINISHED = "the log has no end, so a rank that is missing in it may have come a moment later"


def advice_of(history: History, has_failed: bool) -> list[str]:
    """Return a line for each mistake in recovery, with the ranks that made it."""
    mistakes = ranks_by_mistake(history, has_failed)
    return [f"on {ranks_named(ranks)}, {mistake.advice()}" for mistake, ranks in mistakes.items()]


def ranks_by_mistake(history: History, has_failed: bool) -> dict[Mistake, list[int]]:
    """Return the job's mistakes in recovery. A step counts as left out only if the job failed."""
    ranks: defaultdict[Mistake, list[int]] = defaultdict(list)
    any_stopped = any(process.recovery.was_stopped for process in history.processes)
    for process in history.processes:
        was_killed = process.death is not None and process.death.reason == "killed"
        mistakes = mistakes_of(process.recovery, has_failed and not was_killed)
        if any_stopped and process.has_timed_out and not process.recovery.was_stopped:
            mistakes["not stopped"] = None
        for kind, source in mistakes.items():
            ranks[Mistake(kind, source)].append(process.rank)
    return ranks


def notes_of(history: History, harmless: Iterable[derived.ProcessRaised]) -> Iterator[str]:
    """Yield remarks on limits, notices, harmless errors, a cut log, skips and slow ranks."""
    yield from why_it_may_not_repeat(history.limits)
    for text, ranks in history.notices.items():
        who = [rank for rank in ranks if rank is not None]
        yield f"{ranks_named(who)}: {text}" if who else text
    for raised in harmless:
        yield raised_words([raised]) + at(raised.source)
    if history.status is None:
        yield _UNFINISHED
    if history.skipped_ns:
        yield (
            f"the clock skipped {duration(history.skipped_ns)} while every rank was blocked; "
            "if something outside the job was about to act, raise --skip-after"
        )
    if history.slowest is not None:
        op, waited_ns = history.slowest
        yield f"rank {op.rank} kept others waiting for {duration(waited_ns)} in {op.title()}"


def raised_words(alike: list[derived.ProcessRaised]) -> str:
    """Say in one line that these processes raised the same exception."""
    ranks = [raised.rank for raised in alike if raised.rank is not None]
    owner = f" of {ranks_named(ranks)}" if ranks else ""
    return f"process {alike[0].process}{owner} raised {first_words(alike[0].error)}"


def why_it_may_not_repeat(events: Iterable[Event]) -> list[str]:
    """Give a line for each thing that a limit in real time decided, as load could change that."""
    lines = (
        f"this run may not repeat: {event.decided} "
        f"(the limit `{event.limit}` is {event.seconds:,g} s of real time)"
        for event in events
        if isinstance(event, derived.LimitReached)
    )
    return list(dict.fromkeys(lines))


def stacks_of(history: History) -> list[str]:
    """Say for how long no device call had come when the run ended, and where threads stood."""
    if not history.stacks:
        return []
    ranks: defaultdict[str, list[int]] = defaultdict(list)
    for stacks in history.stacks:
        for name, frames in stacks.threads.items():
            if frames:
                place = ", from ".join(frames)
                ranks[f"thread {name} was at {place}"].append(stacks.rank or 0)
    heard = {stacks.rank or 0 for stacks in history.stacks}
    is_everyone = all(
        rank in heard or (process.death and process.death.seq < history.stacks[0].seq)
        for rank, process in history.end.processes.items()
    )
    who = "no rank had made a" if is_everyone else f"{ranks_named(heard)} had made no"
    idle = [stacks.idle_seconds for stacks in history.stacks if stacks.idle_seconds is not None]
    how_long = f"for {min(idle):,.1f} s" if idle else "yet"
    # The main threads come first, since only so many lines are shown.
    places = sorted(ranks, key=lambda text: not text.startswith("thread MainThread "))
    return [
        f"when the run was ended, {who} device call {how_long}",
        *(f"{ranks_named(ranks[text])}: {text}" for text in places),
    ]
