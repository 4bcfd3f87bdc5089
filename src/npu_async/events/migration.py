"""Brings the events of an earlier release's log up to today's format, as they are read.

Only this module knows what those logs lack, and only it may take facts from an error's text.
"""

import re

from msgspec.structs import replace

from npu_async.errors import Reason
from npu_async.events.base import Event, RunStart
from npu_async.events.checks import Checks, Damaged, Hop
from npu_async.events.derived import HostRaised
from npu_async.events.inputs import KernelError, RunAbort, RunClose
from npu_async.settings.version import VERSION

OLDEST_FORMAT = 1
_VERSION_OF_FORMAT_1 = "0.1.0"
_REASONS: dict[str, Reason] = {
    "EI0006": "connect-timeout",
    "retrieving hcclUniqueId": "root-info-timeout",
    "NPU out of memory": "out-of-memory",
    "There is unsafe data": "unsafe-data",
}
_ABSENT = re.compile(r"ranks? ([\d, ]+?)(?: and more)? did not arrive")  # It names at most 8.


class _RetiredCall(Event, kw_only=True):
    """A call that no run logs any more. It can still be read, but a replay does not make it."""

    inside: int | None = None
    source: str | None = None


class Weights(_RetiredCall, tag="call.weights"):
    """The checksums of an optimizer's tensors."""

    optimizer: str  # the same on each rank that has one like it
    moment: str  # "step"; "resumed" for the first step after a restart, and "last"; or "end"
    step: int
    checksums: dict[str, int]  # 0 stands for all zeros
    names: tuple[str, ...] = ()  # of the parameters, at its first step


class DamageKept(_RetiredCall, tag="call.damage_kept"):
    """A fault's damage has reached a result. Today `run.close` says so."""

    tensor: str
    result: str  # "weights" or "checkpoint"
    is_certain: bool  # or else a copy from a replica may have undone it


class Migration:
    """Upgrades the events of one log of format 1, which must come in their order.

    No event is added or left out, and `run.start` keeps the format of the file.
    """

    def __init__(self) -> None:
        self._kept: dict[tuple[int | None, str, str], DamageKept] = {}
        self._final_weights: dict[tuple[int | None, str], Weights] = {}  # by rank and optimizer
        # These two describe the latest attempt to connect that has timed out.
        self._awaited: tuple[int, ...] = ()
        self._gave_up: set[int | None] = set()

    def upgrade(self, event: Event) -> Event:
        """Return the event with the fields that a run would give it today."""
        match event:
            case RunStart():
                return replace(event, version=_VERSION_OF_FORMAT_1)
            case HostRaised(reason=None):
                return replace(event, reason=_reason_in(event.error), absent=self._absent(event))
            case KernelError():
                text = event.error.partition(": ")[2] if event.is_bad_index else ""
                return replace(event, reason=_reason_in(event.error), device_text=text)
            case RunAbort():
                return replace(event, is_stuck=event.reason.startswith("StuckError"))
            case Weights(moment="end"):
                self._final_weights[event.rank, event.optimizer] = event
            case DamageKept():
                self._kept.setdefault((event.rank, event.tensor, event.result), event)
            case RunClose(checks=None) if damaged := self._lasting_damage():
                # No rank counts as checked, since the log does not have what today's checks need.
                return replace(event, checks=Checks(0, damaged))
        return event

    def _lasting_damage(self) -> tuple[Damaged, ...]:
        """Return the damage that reached a result, unless a copy from a replica has undone it."""
        return tuple(
            _damage(kept)
            for kept in self._kept.values()
            if kept.is_certain or not self._ends_as_a_replica(kept.rank)
        )

    def _ends_as_a_replica(self, rank: int | None) -> bool:
        """Return whether each of a rank's optimizers ended with the checksums of another rank's."""
        ends = self._final_weights.values()
        own = [(end.optimizer, end.checksums) for end in ends if end.rank == rank]
        others = [(end.optimizer, end.checksums) for end in ends if end.rank != rank]
        return bool(own) and all(state in others for state in own)

    def _absent(self, raised: HostRaised) -> tuple[int, ...]:
        """Return the ranks that did not connect, if this rank is the first to give up on them."""
        named = _ABSENT.search(raised.error)
        if named is None:
            return ()
        absent = tuple(map(int, re.findall(r"\d+", named[1])))
        took_part = absent == self._awaited or raised.rank in self._awaited
        if took_part and raised.rank not in self._gave_up:
            self._gave_up.add(raised.rank)
            return ()
        self._awaited, self._gave_up = absent, {raised.rank}
        return absent


def earlier_release_of(start: RunStart) -> str | None:
    """Return a sentence that says so if an earlier release wrote the log, and otherwise None."""
    if _numbers(start.version) >= _numbers(VERSION):
        return None
    return (
        f"This log is from an earlier release, {start.version}, and {VERSION} runs it under "
        "today's rules, which may have been corrected since."
    )


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d{1,9}", version)]


def _reason_in(error: str) -> Reason | None:
    return next((reason for words, reason in _REASONS.items() if words in error), None)


def _damage(kept: DamageKept) -> Damaged:
    """Restate the damage as today's checks do. Of the way that it took, only the start is known."""
    rank = kept.rank or 0
    way = (Hop(rank, "the fault", kept.tensor),)
    file = "a file" if kept.result == "checkpoint" else None
    return Damaged(rank, kept.t_ns, kept.tensor, way, file=file, source=kept.source)
