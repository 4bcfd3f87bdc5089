"""The task in which a communicator's ranks meet: it matches their calls and times the transfers."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from npu_async.engine.actor import Actor
from npu_async.engine.engine import Engine, Timer
from npu_async.events.base import Event
from npu_async.events.derived import Notice
from npu_async.hccl import cost, matching, work_update
from npu_async.hccl.comm import (
    Break,
    Comm,
    Disconnect,
    LinkDown,
    ReportDesync,
    Resume,
    Suspend,
)
from npu_async.hccl.topology import Ranks, Topology
from npu_async.hccl.work import Join, Leave, Work
from npu_async.hccl.work_update import Refusal
from npu_async.settings.limits import MILLISECOND

CONNECT_TIME = 10 * MILLISECOND


class Interconnect(Protocol):
    """The fabric, as a communicator uses it."""

    engine: Engine
    topology: Topology
    dead_links: list[LinkDown]

    def levels(self, ranks: Ranks) -> list[cost.Level]: ...
    def bind_ports(self, members: Sequence[Comm]) -> Refusal | None: ...
    def has_gone(self, work: Work) -> bool: ...
    def welcome(self, comm: Comm, refusal: Refusal | None, nodes: dict[int, str]) -> None: ...
    def tell(self, work: Work, update: work_update.WorkUpdate) -> None: ...
    def move(self, works: Sequence[Work], message: tuple[int, int] | None) -> None: ...


class _Review:
    """A link has gone down, or a member has a new outage."""


class _Connected:
    pass


@dataclass(slots=True)
class _Retry:
    work: Work


@dataclass(slots=True, eq=False)
class _Transfer:
    works: Sequence[Work]
    message: tuple[int, int] | None
    timer: Timer | None = None
    is_due: bool = False  # and held up by a retry


class Communicator(Actor):
    """A call that cannot be matched is simply kept waiting: only its own timeout tells its rank."""

    def __init__(self, fabric: Interconnect, name: str, ranks: Ranks) -> None:
        super().__init__(fabric.engine, f"communicator {name}")
        self.ranks = ranks
        self.is_complete = self.has_timed_out = False
        self._fabric = fabric
        self._levels: list[cost.Level] = []  # known once all have connected
        self._members: dict[int, Comm] = {}
        self._linked: set[str] = set()  # the kinds of call that HCCL has built links for
        self._unresumed: set[int] = set()
        self._suspension: Event | None = None
        self._broken: set[int] = set()
        self._newest_link: object = None
        # All by rank, which is in one call at a time.
        self._present: dict[int, Work] = {}  # those that could complete
        self._gathered: dict[int, Work] = {}  # those of them in a collective that has not begun
        self._unexplained: dict[int, Work] = {}  # those with no `work.blocked` yet
        self._retrying: dict[int, _Retry] = {}  # those that wait for a link to come back
        self._retried: Work | None = None
        self._transfers_left: dict[int, int] = {}
        self._unmatched: defaultdict[tuple[int, int, str], deque[tuple[Work, int]]]
        self._unmatched = defaultdict(deque)  # by sender, receiver and kind
        self._transfers: dict[_Transfer, None] = {}

    def absent(self, ranks: Iterable[int]) -> Iterator[int]:
        there = self._present if self.is_complete else self._members
        return (rank for rank in ranks if rank not in there)

    def ask_for_review(self) -> None:
        """When thousands of ranks fail at once, one review serves for all."""
        if not (self._inbox and type(self._inbox[-1]) is _Review):
            self.send(_Review())

    def handle(self, message: object) -> None:
        match message:
            case Join(_, work):
                self._join(work)
            case _Transfer():
                self._finish(message)
            case Leave(comm, op):
                present = self._present.get(comm.log.rank)
                if present is not None and present.comm is comm and present.call.op == op:
                    self._withdraw(comm.log.rank)
            case Comm():
                self._arrive(message)
            case _Connected():
                members = [self._members[rank] for rank in self.ranks if rank in self._members]
                refusal = matching.shared_device(members) or self._fabric.bind_ports(members)
                nodes = {m.log.rank: m.physical_device[0] for m in members if m.physical_device}
                self._fabric.topology.place(nodes)
                self._levels = self._fabric.levels(self.ranks)
                for member in members:
                    self._fabric.welcome(member, refusal, nodes)
            case Disconnect(comm) if self._members.get(comm.log.rank) is comm:
                self._depart(comm.log.rank)
            case Suspend(comm, cause):
                self._suspend(comm.log.rank, cause)
            case Resume(comm):
                self._unresumed.discard(comm.log.rank)
                self._broken.discard(comm.log.rank)
            case Break(comm):
                self._broken.add(comm.log.rank)
                self._withdraw(comm.log.rank)
            case _Review():
                self._review()
            case _Retry(work) if self._retrying.get(work.log.rank) is message:
                self._retry(work)
            case ReportDesync(comm, call):
                text = (
                    f"Timeout at collective: {call}. The lagging/dead/mismatched ranks that caused "
                    f"the desync are: {list(self.absent(self.ranks))}"
                )
                comm.log.emit(Notice(text))

    def _review(self) -> None:
        """Every rank's outage brings one on, but only a new dead link needs all to be checked."""
        links = self._fabric.dead_links
        if links and links[-1] is not self._newest_link:
            self._newest_link = links[-1]
            for work in list(self._present.values()):
                self._check_links(work)
        self._explain_waits()

    def _arrive(self, comm: Comm) -> None:
        if self.is_complete:  # it has read the root info of an earlier communicator
            return
        self._members[comm.log.rank] = comm
        if len(self._members) == len(self.ranks):
            self.is_complete = True
            self.send_after(CONNECT_TIME, _Connected())

    def _depart(self, rank: int) -> None:
        del self._members[rank]
        self._withdraw(rank)
        self._explain_waits()
        if self.is_complete and not self._members:
            self.close()

    def _suspend(self, rank: int, cause: Event) -> None:
        """One rank's abort breaks the links for all, until each has resumed."""
        if not self._unresumed:
            self._unresumed.update(self.ranks)
            self._suspension = cause
            self._gathered.clear()
            self._unmatched.clear()
            self._cancel(list(self._transfers))
        self._unresumed.add(rank)
        self._withdraw(rank)

    def _join(self, work: Work) -> None:
        rank = work.log.rank
        if rank in self._unresumed:
            assert self._suspension is not None
            self._fabric.tell(work, work_update.Suspended(self._suspension))
            return
        if rank in self._broken or rank not in self._members:
            return
        self._withdraw(rank)  # a call left on a stream that has since been rebuilt
        self._present[rank] = self._unexplained[rank] = work
        if self._fabric.dead_links and not self._check_links(work):
            return
        if work.peers:
            self._match_messages(work)
        else:
            self._gathered[rank] = work
            if len(self._gathered) == len(self.ranks):
                self._match_collective()
        if work.log.outages:
            self._explain_wait(work, work.log.outages)

    def _match_collective(self) -> None:
        works = [self._gathered[rank] for rank in self.ranks]
        self._gathered.clear()
        plans = [work.plan for work in works]
        kinds: set[str] = {plan.primitives[0].kind for plan in plans}
        if self._agree(works, kinds, matching.collective_mismatch(works)):
            for work in works:
                self._transfers_left[work.log.rank] = 1
            duration = cost.collective_duration(plans, self._levels)
            self._start(works, duration, None)

    def _match_messages(self, work: Work) -> None:
        me = work.log.rank
        self._transfers_left[me] = len(work.peers)
        for index, (primitive, peer) in enumerate(
            zip(work.plan.primitives, work.peers, strict=True)
        ):
            sending = primitive.kind == "send"
            source, target = (me, peer) if sending else (peer, me)
            partners = self._unmatched[source, target, "recv" if sending else "send"]
            if not partners:
                self._unmatched[source, target, primitive.kind].append((work, index))
            elif sending:
                self._start_message(work, index, *partners.popleft())
            else:
                self._start_message(*partners.popleft(), work, index)

    def _start_message(self, sender: Work, send: int, receiver: Work, receive: int) -> None:
        works = (sender, receiver)
        pair = tuple(sorted(work.log.rank for work in works))
        mismatch = matching.message_mismatch(sender, send, receiver, receive)
        if self._agree(works, {f"p2p {pair}"}, mismatch):
            link = self._fabric.levels(pair)[-1]
            duration = cost.message_duration(sender.plan.primitives[send], link)
            self._start(works, duration, (send, receive))

    def _agree(self, works: Sequence[Work], kinds: set[str], mismatch: str | None) -> bool:
        """HCCL compares ranks only while it builds links for a new kind of call."""
        if mismatch is None:
            self._linked |= kinds
            return True
        detected = not kinds <= self._linked
        for work in works:
            self._unexplained.pop(work.log.rank, None)
            self._fabric.tell(work, work_update.Mismatched(mismatch, detected))
        return False

    def _start(self, works: Sequence[Work], duration: int, message: tuple[int, int] | None) -> None:
        started = _Transfer(works, message)
        started.timer = self.send_after(duration, started)
        self._transfers[started] = None

    def _finish(self, finished: _Transfer) -> None:
        if finished not in self._transfers:
            return
        if self._retrying and any(work.log.rank in self._retrying for work in finished.works):
            finished.is_due = True
            return
        del self._transfers[finished]
        if any(map(self._fabric.has_gone, finished.works)):
            return
        self._fabric.move(finished.works, finished.message)
        for work in finished.works:
            self._transfers_left[work.log.rank] -= 1
            if self._transfers_left[work.log.rank] == 0:
                del self._present[work.log.rank]
                self._unexplained.pop(work.log.rank, None)
                self._fabric.tell(work, work_update.Transferred())

    def _retry(self, work: Work) -> None:
        del self._retrying[work.log.rank]
        self._retried = work
        if self._check_links(work):
            for transfer in [each for each in self._transfers if each.is_due]:
                self._finish(transfer)

    def _withdraw(self, rank: int) -> None:
        """Take a rank's call out of the matching, and leave its partners waiting."""
        self._retrying.pop(rank, None)
        work = self._present.pop(rank, None)
        if work is None:
            return
        self._gathered.pop(rank, None)
        self._unexplained.pop(rank, None)
        for peer in work.peers:
            self._unmatched.pop((rank, peer, "send"), None)
            self._unmatched.pop((peer, rank, "recv"), None)
        self._cancel([running for running in self._transfers if work in running.works])
        self._explain_waits()

    def _cancel(self, transfers: list[_Transfer]) -> None:
        for cancelled in transfers:
            self.engine.cancel(cancelled.timer)
            del self._transfers[cancelled]

    def _check_links(self, work: Work) -> bool:
        rank = work.log.rank
        for link in self._fabric.dead_links:
            if link.peer is None:
                hit = rank == link.rank and len(self.ranks) > 1
            else:
                ends = (link.rank, link.peer)
                hit = rank in ends and work.involves(sum(ends) - rank)
            if hit:
                if link.retry_after is not None and work is not self._retried:
                    if rank not in self._retrying:
                        self._retrying[rank] = _Retry(work)
                        self.send_after(link.retry_after, self._retrying[rank])
                    return True
                was_retried = link.retry_after is not None
                self._fabric.tell(work, work_update.LinkFailed(link.event, was_retried))
                self._withdraw(rank)
                return False
        return True

    def _explain_waits(self) -> None:
        if works := list(self._unexplained.values()):
            outages = works[0].log.outages
            absent = {rank: outages[rank] for rank in outages if rank not in self._present}
            for work in works if absent else ():
                self._explain_wait(work, absent)

    def _explain_wait(self, work: Work, outages: Mapping[int, Event]) -> None:
        for rank, outage in outages.items():
            if rank not in self._present and work.involves(rank):
                if self._unexplained.pop(work.log.rank, None) is work and not work.done:
                    self._fabric.tell(work, work_update.Blocked(rank, outage))
                return
