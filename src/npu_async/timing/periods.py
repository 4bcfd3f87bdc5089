"""Chooses which processes of a recording are played, and which of their calls make one step."""

import math
from typing import NamedTuple

from npu_async.events import inputs
from npu_async.events.ranks import ranks_named
from npu_async.timing.recording import JobRecording
from npu_async.timing.track import Track

# A thread that does not train may do so little, as a loader or a monitor does, and be left out.
_MOST_ELEMENTS_ASIDE = 1 << 14  # in one collective
_MOST_SHARE_ASIDE = 0.25  # of the time of all ops


class NoPredictionError(Exception):
    """Says why a job's times cannot be predicted."""


class Period(NamedTuple):
    """Says where among a track's calls the first step has a point, and the second has the same.

    That is the end of an optimizer's step, or the start of a backward pass.
    """

    start: int
    end: int


class RankPart(NamedTuple):
    """One rank's part in the play. It has no period if its process has no steps."""

    track: Track
    period: Period | None

    @property
    def needed_calls(self) -> int:
        """How many calls are to be played. How much further the process came is chance."""
        track, period = self
        if period is None:
            return track.healthy_calls
        if period.end in track.cycle_starts.values():
            # Other stages of a pipeline need this one's next few passes to end their periods.
            return min(track.planned_calls or track.healthy_calls, track.healthy_calls)
        return period.end + 1


def parts_of(recording: JobRecording) -> list[RankPart]:
    """Return a part for each rank that ran, in their order, or raise `NoPredictionError`."""
    by_rank: dict[int, list[RankPart]] = {}
    has_long_steps = any(track.is_within_a_step for track in recording.tracks.values())
    for (rank, _), track in sorted(recording.tracks.items()):
        cycle = _cycle_of(track) if has_long_steps else None
        by_rank.setdefault(rank, []).append(RankPart(track, cycle or _period_of(track)))
    parts = [_own_part(candidates) for candidates in by_rank.values()]
    failed = [part.track.rank for part in parts if not part.period and _was_cut_short(part.track)]
    if failed:
        raise NoPredictionError(f"{ranks_named(failed)} met a failure before a second step")
    has_steps = any(part.period for part in parts)
    for track, period in parts:
        if track.has_lost_calls and not period and (track.has_a_group or not has_steps):
            raise NoPredictionError(
                f"rank {track.rank} made no two steps within its first {len(track.calls):,} calls; "
                "`plan` has no such limit"
            )
    if not has_steps:
        raise NoPredictionError("no torch optimizer made two steps")
    for part in parts:
        _check_threads(part)
    return parts


def _was_cut_short(track: Track) -> bool:
    """Return whether a process that may have been training has failed."""
    return track.first_trouble is not None and (track.has_a_group or bool(track.step_ends))


def _cycle_of(track: Track) -> Period | None:
    """Return the period from an early backward pass of the first step to the same of the second."""
    start, end = track.cycle_starts.get(1), track.cycle_starts.get(2)
    if start is None or end is None or end >= track.healthy_calls or not track.step_ends:
        return None
    return Period(start, end)


def _period_of(track: Track) -> Period | None:
    """Return the period of the optimizer that is the last to make its second step.

    The others step as often or more, so that period holds a whole round of them all.
    """
    ends = [end for end in track.step_ends if end.position < track.healthy_calls]
    ends = [end for end in ends if end.call.has_had_a_pass] or ends
    first_steps: dict[int, int] = {}
    period = None
    for position, call in ends:
        if call.number == 1:
            first_steps[call.optimizer] = position
        elif call.number == 2 and call.optimizer in first_steps:
            period = Period(first_steps[call.optimizer], position)
    return period


def _own_part(candidates: list[RankPart]) -> RankPart:
    """Return the part of the process that is the rank, and not its helper or its replacement.

    Workers that have no rank all count as one, and start in any order. The busiest stands for them.
    """
    in_a_group = [part for part in candidates if part.track.has_a_group]
    if in_a_group:
        return in_a_group[0]
    return max(candidates, key=_work_in_period)


def _work_in_period(part: RankPart) -> int:
    """Return the nanoseconds that the host and the device spend on the ops of a part's step."""
    if part.period is None:
        return -1
    calls = part.track.calls[part.period.start : part.period.end]
    return sum(call.host_ns + call.device_ns for call in calls if isinstance(call, inputs.OpTimes))


def _check_threads(part: RankPart) -> None:
    """Refuse a step of which a second thread does a real part, since chance orders their calls."""
    track, period = part
    if period is None:
        return
    own, own_ns, aside_ns = track.own_threads(), 0, 0
    for call in track.calls[period.start : period.end]:
        if isinstance(call, inputs.OpTimes):
            if call.thread in own:
                own_ns += call.device_ns
            else:
                aside_ns += call.device_ns
        elif call.thread not in own and isinstance(call, inputs.Collective):
            tensors = *call.inputs, *call.outputs
            if sum(math.prod(tensor.shape) for tensor in tensors) > _MOST_ELEMENTS_ASIDE:
                raise NoPredictionError(
                    f"rank {track.rank} calls {call.name} on a second thread, and the order of "
                    "two threads' calls depends on chance"
                )
    if aside_ns > _MOST_SHARE_ASIDE * (own_ns + aside_ns):
        raise NoPredictionError(
            f"rank {track.rank} runs many of its ops on other threads than the one that steps, and "
            "the order of two threads' calls depends on chance"
        )
