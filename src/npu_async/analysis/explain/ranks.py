"""What is known of each process while its log is read: only what has not ended yet."""

from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from npu_async.analysis.explain.recovery import RecoverySteps
from npu_async.events.derived import RankDied
from npu_async.events.inputs import Collective, Launch, ProgramEnd

MESSAGES = ("send", "recv", "batch_isend_irecv")


class Issued:
    """A launch or a collective."""

    __slots__ = ("call", "number", "started_ns", "state", "was_connecting")

    def __init__(self, call: Launch | Collective) -> None:
        self.call = call
        self.started_ns: int | None = None
        self.number: int | None = None  # in its group
        self.state: str | None = None
        self.was_connecting = False  # from its call until a timer fired

    @property
    def is_message(self) -> bool:
        return self.call.name in MESSAGES

    def title(self) -> str:
        call = self.call
        number = "" if self.number is None or self.is_message else f" #{self.number}"
        group = "" if call.group is None else f" on group {call.group}"
        thread = f" in thread {name}" if (name := getattr(call, "thread", None)) else ""
        return f"{call.name}{number}{group}{at(call.source)}{thread}"


def at(source: str | None) -> str:
    return f" at {source}" if source else ""


@dataclass(slots=True, eq=False)
class Process:
    rank: int
    env: dict[str, str]
    is_real: bool  # its calls block its thread, so a later call shows that an earlier returned
    recovery: RecoverySteps
    groups: dict[str | None, Sequence[int]] = field(default_factory=dict)
    timeouts_ns: dict[str | None, int] = field(default_factory=dict)
    pending: dict[int, Issued] = field(default_factory=dict)
    last_issued: Launch | Collective | None = None
    last_wait_seq: int = -1
    op_timeout_ns: int | None = None
    returned: ProgramEnd | None = None  # the end of its program
    death: RankDied | None = None
    exit_status: int = 0  # if the launcher saw it fail
    memory_fraction: float | None = None
    threads: dict[str, str] = field(default_factory=dict)  # where each was, at the last skip
    # By group, the `seq` of its making and of its first collective.
    made: dict[str | None, int] = field(default_factory=dict)
    first_used: dict[str | None, int] = field(default_factory=dict)
    issued: Counter[str | None] = field(default_factory=Counter)  # collectives, by group

    @property
    def oldest(self) -> Issued | None:
        return next(iter(self.pending.values()), None)

    def started(self) -> list[Issued]:
        return [op for op in self.pending.values() if op.started_ns is not None]

    def waiting_in(self) -> list[Issued]:
        """A pair's first message waits in the host, to connect, and so has not started."""
        first = self.oldest
        return self.started() or ([first] if first and first.is_message else [])

    def partners(self, op: Issued) -> Sequence[int]:
        call, members = op.call, self.groups.get(op.call.group, ())
        assert isinstance(call, Collective)
        return [members[n] for n in call.peers if n < len(members)] if call.peers else members

    def may_wait_for(self, other: "Process") -> bool:
        """A pending call is no proof: a signal takes the last events, and with them its end."""
        return any(
            op.is_message or self.issued[op.call.group] > other.issued[op.call.group]
            for op in self.pending.values()
            if isinstance(op.call, Collective) and other.rank in self.partners(op)
        )

    def unseen_partners(self, seen: Container[int]) -> list[int]:
        """Those that its oldest pending call needs, and of which the log has nothing."""
        first = self.oldest
        if not self.is_real or first is None or not isinstance(first.call, Collective):
            return []
        return [rank for rank in self.partners(first) if rank not in seen]

    @property
    def has_returned(self) -> bool:
        """With the async API it may be given another program."""
        issued = self.last_issued
        return self.returned is not None and (issued is None or issued.seq < self.returned.seq)
