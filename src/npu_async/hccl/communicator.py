"""The task in which a communicator's ranks meet: it matches their calls and times the transfers."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from npu_async.engine.actor import Actor
from npu_async.engine.engine import Engine
from npu_async.events.base import Event
from npu_async.events.derived import Notice
from npu_async.hccl import matching, work_update
from npu_async.hccl.comm import (
    Break,
    Comm,
    Disconnect,
    LinkDown,
    ReportDesync,
    Resume,
    Suspend,
)
from npu_async.hccl.lowering import Primitive
from npu_async.hccl.op_retry import OpRetry
from npu_async.hccl.route import Route
from npu_async.hccl.topology import Ranks, Topology
from npu_async.hccl.traffic import Flow, Traffic
from npu_async.hccl.work import BaseWork, Join, Leave
from npu_async.hccl.work_update import Positions, Refusal
from npu_async.settings.limits import MILLISECOND

CONNECT_TIME = 10 * MILLISECOND


class Interconnect(Protocol):
    """Lists what a communicator uses of the fabric, which documents each method."""

    engine: Engine
    topology: Topology
    dead_links: list[LinkDown]
    traffic: Traffic | None

    def route(self, ranks: Ranks) -> Route: ...
    def bind_ports(self, members: Sequence[Comm]) -> Refusal | None: ...
    def has_gone(self, work: BaseWork) -> bool: ...
    def welcome(self, comm: Comm, refusal: Refusal | None, nodes: dict[int, str]) -> None: ...
    def tell(self, work: BaseWork, update: work_update.WorkUpdate) -> None: ...
    def move(self, works: Sequence[BaseWork], message: Positions | None) -> None: ...


class _Review:
    """Says that a link has gone down, or that a member has a new outage."""


class _Connected:
    """Says that the time which it takes to connect is up."""


@dataclass(slots=True)
class _Retry:
    """Says that HCCL now tries a work again whose link was down."""

    work: BaseWork
    link: LinkDown


@dataclass(slots=True, eq=False)
class _TimedTransfer:
    """Holds works that have been matched, and is the message that their modelled time is up."""

    works: Sequence[BaseWork]
    message: Positions | None
    flow: Flow | None = None  # while it is on its links
    is_due: bool = False  # its time is up, but a retry holds it up


def _spoiled_input(work: BaseWork) -> str:
    retry = work.comm.retry
    return "" if retry is None else retry.spoiled_input(work.call)


class Communicator(Actor):
    """Matches the calls of one set of ranks, and tells each work what becomes of it.

    A call that cannot be matched is simply kept waiting: only its own timeout tells its rank.
    In a folded job only the real ranks meet, since a played one is always ready.
    """

    connect_time = CONNECT_TIME

    def __init__(self, fabric: Interconnect, name: str, ranks: Ranks) -> None:
        super().__init__(fabric.engine, f"communicator {name}")
        self.ranks = fabric.topology.real_in(ranks)
        self._with_played = ranks
        self.is_complete = False  # whether all ranks have connected
        self.has_timed_out = False
        self._fabric = fabric
        self._routes: dict[Ranks, Route] = {}  # of the whole group, and of pairs in it
        self.members: dict[int, Comm] = {}  # by rank
        self._linked: set[str] = set()  # the kinds of call that HCCL has built links for
        self._unresumed: set[int] = set()
        self._suspension: Event | None = None
        self._broken: set[int] = set()
        self._newest_link: object = None
        # These are all by rank, since a rank is in one call at a time.
        self._present: dict[int, BaseWork] = {}  # those that could complete
        self._gathered: dict[int, BaseWork] = {}  # those of them in a collective that has not begun
        self._unexplained: dict[int, BaseWork] = {}  # those with no `work.blocked` yet
        self._retrying: dict[int, _Retry] = {}  # those that wait for a link to come back
        self._retried: BaseWork | None = None
        self._transfers_left: dict[int, int] = {}
        self._unmatched: defaultdict[tuple[int, int, str], deque[tuple[BaseWork, int]]]
        self._unmatched = defaultdict(deque)  # by sender, receiver and kind
        self._transfers: dict[_TimedTransfer, None] = {}

    def absent(self, ranks: Iterable[int]) -> Iterator[int]:
        """Yield those that have not connected, or once all have, are in no call that can match."""
        there = self._present if self.is_complete else self.members
        is_played = self._fabric.topology.is_played
        return (rank for rank in ranks if rank not in there and not is_played(rank))

    def ask_for_review(self) -> None:
        """Queue a look at links and waits. When thousands of ranks fail at once, one serves all."""
        if not (self._inbox and type(self._inbox[-1]) is _Review):
            self.send(_Review())

    def handle(self, message: object) -> None:
        match message:
            case Join(_, work):
                self._join(work)
            case _TimedTransfer():
                self._finish_transfer(message)
            case Leave(comm, op):
                present = self._present.get(comm.log.rank)
                if present is not None and present.comm is comm and present.call.op == op:
                    self._withdraw(comm.log.rank)
            case Comm():
                self._arrive(message)
            case _Connected():
                self._welcome_members()
            case Disconnect(comm) if self.members.get(comm.log.rank) is comm:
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
                self._retry(work, message.link)
            case ReportDesync(comm, call):
                text = (
                    f"Timeout at collective: {call}. The lagging/dead/mismatched ranks that caused "
                    f"the desync are: {list(self.absent(self.ranks))}"
                )
                comm.log.emit(Notice(text))

    def _review(self) -> None:
        """Check the works' links if one has gone down since the last time, and explain waits."""
        links = self._fabric.dead_links
        if links and links[-1] is not self._newest_link:
            self._newest_link = links[-1]
            for work in list(self._present.values()):
                self._passes_link_check(work)
        self._explain_waits()

    def _arrive(self, comm: Comm) -> None:
        """Count a rank as connected, and begin to build the links once it is the last."""
        if self.is_complete:  # it has read the root info of an earlier communicator
            return
        self.members[comm.log.rank] = comm
        if len(self.members) == len(self.ranks):
            self.is_complete = True
            self.send_after(self.connect_time, _Connected())

    def _welcome_members(self) -> None:
        """Learn where the members sit, and tell each whether HCCL accepts the communicator."""
        members = [self.members[rank] for rank in self.ranks if rank in self.members]
        refusal = matching.shared_device(members) or self._fabric.bind_ports(members)
        nodes = {comm.log.rank: comm.physical_device[0] for comm in members if comm.physical_device}
        self._fabric.topology.place(nodes)
        for member in members:
            self._fabric.welcome(member, refusal, nodes)

    def _depart(self, rank: int) -> None:
        """Remove a member, and end this task once the last has gone."""
        del self.members[rank]
        self._withdraw(rank)
        self._explain_waits()
        if self.is_complete and not self.members:
            self.close()

    def _suspend(self, rank: int, cause: Event) -> None:
        """Drop all that is under way. One rank's abort breaks the links until each has resumed."""
        if not self._unresumed:
            self._unresumed.update(self.ranks)
            self._suspension = cause
            self._gathered.clear()
            self._unmatched.clear()
            self._cancel(list(self._transfers))
        self._unresumed.add(rank)
        self._withdraw(rank)

    def _join(self, work: BaseWork) -> None:
        """Enter a work into the matching, and start the transfers that it completes."""
        rank = work.log.rank
        if rank in self._unresumed:
            assert self._suspension is not None
            self._fabric.tell(work, work_update.Suspended(self._suspension))
            return
        if rank in self._broken or rank not in self.members:
            return
        self._withdraw(rank)  # a call left on a stream that has since been rebuilt
        self._present[rank] = self._unexplained[rank] = work
        if self._fabric.dead_links and not self._passes_link_check(work):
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
        """Start the collective that every rank has now joined, if their calls agree."""
        works = [self._gathered[rank] for rank in self.ranks]
        self._gathered.clear()
        kinds: set[str] = {work.plan.primitives[0].kind for work in works}
        if self._check_agreement(works, kinds, matching.collective_mismatch(works)):
            for work in works:
                self._transfers_left[work.log.rank] = 1
            started = self._start_transfer(works, None)
            if self._fabric.traffic is not None:
                route = self._route(self._with_played)
                cost = route.collective_cost([work.plan for work in works])
                started.flow = Flow(works, route, cost, None, self, started)
                self._fabric.traffic.start(started.flow)

    def _route(self, ranks: Ranks) -> Route:
        """Return the route between some of the ranks, whose places are known once they connect."""
        route = self._routes.get(ranks)
        if route is None:
            route = self._routes[ranks] = self._fabric.route(ranks)
        return route

    def _match_messages(self, work: BaseWork) -> None:
        """Pair each of a work's sends and receives with the oldest that fits, or queue it."""
        me = work.log.rank
        self._transfers_left[me] = len(work.peers)
        for index, (primitive, peer) in enumerate(
            zip(work.plan.primitives, work.peers, strict=True)
        ):
            if self._fabric.topology.is_played(peer):
                self._start_played_message(work, index, peer)
                continue
            sending = primitive.kind == "send"
            source, target = (me, peer) if sending else (peer, me)
            partners = self._unmatched[source, target, "recv" if sending else "send"]
            if not partners:
                self._unmatched[source, target, primitive.kind].append((work, index))
            elif sending:
                self._start_message(work, index, *partners.popleft())
            else:
                self._start_message(*partners.popleft(), work, index)

    def _start_message(self, sender: BaseWork, send: int, receiver: BaseWork, receive: int) -> None:
        works = (sender, receiver)
        pair = tuple(sorted(work.log.rank for work in works))
        mismatch = matching.message_mismatch(sender, send, receiver, receive)
        if self._check_agreement(works, {f"p2p {pair}"}, mismatch):
            started = self._start_transfer(works, Positions(send, receive))
            self._time_message(
                started, sender.plan.primitives[send], sender.log.rank, receiver.log.rank
            )

    def _start_played_message(self, work: BaseWork, index: int, peer: int) -> None:
        started = self._start_transfer([work], Positions(index, index))
        primitive, me = work.plan.primitives[index], work.log.rank
        source, target = (me, peer) if primitive.kind == "send" else (peer, me)
        self._time_message(started, primitive, source, target)

    def _time_message(
        self, started: _TimedTransfer, primitive: Primitive, source: int, target: int
    ) -> None:
        if self._fabric.traffic is not None:
            route = self._route(tuple(sorted({source, target})))
            cost = route.message_cost(primitive)
            started.flow = Flow(started.works, route, cost, source, self, started)
            self._fabric.traffic.start(started.flow)

    def _check_agreement(
        self, works: Sequence[BaseWork], kinds: set[str], mismatch: str | None
    ) -> bool:
        """Return whether the calls agree, and tell the works if they do not.

        HCCL detects a mismatch only while it builds links for a new kind of call.
        """
        if mismatch is None:
            self._linked |= kinds
            return True
        detected = not kinds <= self._linked
        for work in works:
            self._unexplained.pop(work.log.rank, None)
            self._fabric.tell(work, work_update.Mismatched(mismatch, detected))
        return False

    def _start_transfer(
        self, works: Sequence[BaseWork], message: Positions | None
    ) -> _TimedTransfer:
        """Return a new transfer, which is due at once unless the fabric times its traffic."""
        started = _TimedTransfer(works, message)
        self._transfers[started] = None
        if self._fabric.traffic is None:
            self.send_after(0, started)
        return started

    def _free_links(self, transfer: _TimedTransfer) -> None:
        flow, transfer.flow = transfer.flow, None
        if flow is not None and self._fabric.traffic is not None:
            self._fabric.traffic.end(flow)

    def _finish_transfer(self, finished: _TimedTransfer) -> None:
        """Have a transfer's data moved, and tell each work for which it was the last."""
        if finished not in self._transfers:
            return
        self._free_links(finished)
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

    def _retry(self, work: BaseWork, link: LinkDown) -> None:
        """Check a work's links a second time, and finish the transfers that have waited for it."""
        del self._retrying[work.log.rank]
        self._retried = work
        others = [work] if work.peers else self._present.values()
        if reason := next(filter(None, map(_spoiled_input, others)), None):
            self._fail(work, work_update.LinkFailed(link.event, True, reason))
        elif self._passes_link_check(work):
            for held_up in [transfer for transfer in self._transfers if transfer.is_due]:
                self._finish_transfer(held_up)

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

    def _cancel(self, transfers: list[_TimedTransfer]) -> None:
        for cancelled in transfers:
            self._free_links(cancelled)
            del self._transfers[cancelled]

    def _passes_link_check(self, work: BaseWork) -> bool:
        """Fail a work that needs a dead link, unless HCCL retries it. Return whether it goes on."""
        link = next((link for link in self._fabric.dead_links if self._needs(work, link)), None)
        if link is None:
            return True
        rank, retry = work.log.rank, work.comm.retry
        obstacle = "" if retry is None else self._obstacle(retry, work)
        if retry is None or obstacle or work is self._retried:
            was_retried = retry is not None and not obstacle
            self._fail(work, work_update.LinkFailed(link.event, was_retried, obstacle))
            return False
        if rank not in self._retrying:
            self._retrying[rank] = _Retry(work, link)
            self.send_after(retry.wait, self._retrying[rank])
        return True

    def _obstacle(self, retry: OpRetry, work: BaseWork) -> str:
        """Say why op retry does not act on all the dead links that a work needs, if it does not."""
        rank = work.log.rank
        peers: set[int] = set()
        for link in self._fabric.dead_links:
            if self._needs(work, link):
                ends = (work.peers or self._with_played) if link.peer is None else (link.peer,)
                peers.update(ends, (link.rank,))
        return retry.obstacle_between(self._fabric.topology.placement, rank, peers - {rank})

    def _fail(self, work: BaseWork, failure: work_update.LinkFailed) -> None:
        self._fabric.tell(work, failure)
        self._withdraw(work.log.rank)

    def _needs(self, work: BaseWork, link: LinkDown) -> bool:
        """Return whether a work's rank is at one end of the link, and its data would cross it."""
        rank = work.log.rank
        if link.world != work.log.world:
            return False
        if link.peer is None:
            return rank == link.rank and len(self._with_played) > 1
        if rank == link.rank:
            return work.involves(link.peer)
        return rank == link.peer and work.involves(link.rank)

    def _explain_waits(self) -> None:
        """Explain the wait of each work that has no explanation yet."""
        if works := list(self._unexplained.values()):
            outages = works[0].log.outages
            absent = {rank: outages[rank] for rank in outages if rank not in self._present}
            if absent:
                for work in works:
                    self._explain_wait(work, absent)

    def _explain_wait(self, work: BaseWork, outages: Mapping[int, Event]) -> None:
        """Tell a work of the first of these outages that keeps one of its ranks away."""
        for rank, outage in outages.items():
            if rank not in self._present and work.involves(rank):
                if self._unexplained.pop(work.log.rank, None) is work and not work.done:
                    self._fabric.tell(work, work_update.Blocked(rank, outage))
                return
