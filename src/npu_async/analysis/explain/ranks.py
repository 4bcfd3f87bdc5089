"""What is known of a process, and of the whole job, at one moment. Nothing here changes."""

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct

from npu_async.analysis.explain.recovery import Recovery
from npu_async.events.derived import RankDied
from npu_async.events.inputs import Collective, LaunchCall, ProgramEnd

MESSAGES = ("send", "recv", "batch_isend_irecv")


def at(source: str | None) -> str:
    """Return " at FILE:LINE" to end a phrase with, or nothing if the line is unknown."""
    return f" at {source}" if source else ""


class Issued(Struct, frozen=True, gc=False):
    """A launch or a collective that has not ended. A Struct is the quickest to make."""

    call: LaunchCall | Collective
    started_ns: int | None = None
    number: int | None = None  # in its group

    @property
    def rank(self) -> int:
        return self.call.rank or 0

    @property
    def is_message(self) -> bool:
        return self.call.name in MESSAGES

    def title(self) -> str:
        """Name the op with its number, group, line and thread, as far as they are known."""
        call = self.call
        number = "" if self.number is None or self.is_message else f" #{self.number}"
        group = "" if call.group is None else f" on group {call.group}"
        thread = f" in thread {name}" if (name := getattr(call, "thread", None)) else ""
        return f"{call.name}{number}{group}{at(call.source)}{thread}"


class Group(NamedTuple):
    ranks: Sequence[int]
    real: Sequence[int]  # those of them that are not played
    timeout_ns: int
    made_seq: int = -1
    exec_timeout_s: int | None = None  # These two are from its `hccl_config`.
    expansion_mode: int | None = None


class Process(Struct, frozen=True):
    """One process as it stood at one moment."""

    rank: int
    is_real: bool  # Its calls block its thread, so a later call shows that an earlier returned.
    is_replacement: bool
    env: Mapping[str, str]
    op_timeout_ns: int | None
    groups: Mapping[str | None, Group]
    first_used: Mapping[str | None, int]  # the `seq` of each group's first call
    collectives: Mapping[str | None, int]  # how many it has issued on each group
    pending: tuple[Issued, ...]  # the oldest first
    last_issued: LaunchCall | Collective | None
    last_wait_seq: int
    threads: Mapping[str, str]  # where each was when the clock last skipped
    has_timed_out: bool
    recovery: Recovery
    returned: ProgramEnd | None
    death: RankDied | None
    exit_status: int  # 0 unless the launcher saw it fail

    @property
    def has_returned(self) -> bool:
        """Whether its program is over. With the async API it may have been given another."""
        issued = self.last_issued
        return self.returned is not None and (issued is None or issued.seq < self.returned.seq)

    @property
    def started(self) -> list[Issued]:
        """The works that its streams have come to."""
        return [op for op in self.pending if op.started_ns is not None]

    @property
    def current(self) -> Issued | None:
        """The op that it is in, or else the one that is next."""
        return next(iter(self.started or self.pending), None)

    def members(self, group: str | None) -> Sequence[int]:
        """Return the ranks of one of its groups, or none if it has no such group."""
        return self.groups[group].ranks if group in self.groups else ()

    def partners(self, op: Issued) -> Sequence[int]:
        """Return the real ranks that an op needs, which for a collective include this one."""
        if (group := self.groups.get(op.call.group)) is None:
            return ()
        if peers := getattr(op.call, "peers", ()):
            named = (group.ranks[peer] for peer in peers if peer < len(group.ranks))
            return [rank for rank in named if group.real is group.ranks or rank in group.real]
        return group.real

    def unseen_partners(self, seen: Container[int]) -> list[int]:
        """Return the ranks that its oldest op needs, and of which the log has nothing."""
        if not self.is_real or not self.pending:
            return []
        return [rank for rank in self.partners(self.pending[0]) if rank not in seen]


class Slip(NamedTuple):
    """Two ranks' calls that met as one collective, although they come from different lines."""

    first: Issued
    second: Issued

    def lines(self) -> list[str]:
        """Say where the calls first differ, and what each rank called there."""
        sides = (f"  rank {op.rank}: {op.call.name}{at(op.call.source)}" for op in self)
        first = self.first
        return [f"the calls first differ at #{first.number} on group {first.call.group}:", *sides]


class Snapshot(NamedTuple):
    """The whole job as it stood at one moment."""

    processes: Mapping[int, Process]  # each rank's latest
    slips: Mapping[str | None, Slip]  # each group's first

    @property
    def returned(self) -> list[Process]:
        """The processes whose programs are over."""
        return [process for process in self.processes.values() if process.has_returned]

    @property
    def failed_exit(self) -> Process | None:
        """A process that ended its program with a failing status, for which a launcher ends all."""
        return next((process for process in self.returned if process.exit_status), None)
