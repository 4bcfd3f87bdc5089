"""The nodes' timekeepers as the coordinator knows them. Each has one order at a time."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from npu_async.dropin.job import wire
from npu_async.dropin.job.members import Member, host_of
from npu_async.dropin.job.server import Peer


@dataclass
class _Node:
    """Holds one timekeeper's orders, of which only the first has been sent."""

    host: str
    unanswered: deque[wire.Order | wire.AskStacks] = field(default_factory=deque)


class Nodes:
    """Sends orders to all timekeepers, and makes one look of their answers."""

    def __init__(self) -> None:
        self._nodes: dict[Peer, _Node] = {}
        self._looks: list[wire.Look] | None = None  # None unless the answers are still wanted

    def __contains__(self, peer: Peer) -> bool:
        return peer in self._nodes

    @property
    def are_busy(self) -> bool:
        """Return whether a timekeeper has yet to answer an order."""
        return any(node.unanswered for node in self._nodes.values())

    def admit(self, peer: Peer, node: str, skipped: int) -> None:
        """Add a timekeeper, and have it bring its node's clock up to date."""
        self._nodes[peer] = _Node(host_of(node))
        self._send(peer, wire.Order(skipped))

    def host(self, peer: Peer) -> str:
        return self._nodes[peer].host

    def remove(self, peer: Peer) -> None:
        del self._nodes[peer]

    def give_up_on(self, member: Member) -> None:
        """Stop waiting for the node of a process that has fallen silent."""
        for peer, node in self._nodes.items():
            if node.host == member.host:
                peer.close()

    def order(self, skipped: int, ranks: Iterable[Member] | None = None) -> None:
        """Have every node move its clock and look. With `ranks` it looks at native code too."""
        self._looks = []
        for peer, node in self._nodes.items():
            pids = None if ranks is None else [rank.pid for rank in ranks if rank.host == node.host]
            self._send(peer, wire.Order(skipped, pids))

    def ask_for_stacks(self) -> None:
        self.forget_look()
        for peer in self._nodes:
            self._send(peer, wire.AskStacks())

    def hear(self, peer: Peer, answer: wire.Look | wire.Stood) -> None:
        """Take a timekeeper's answer, and send it its next order."""
        unanswered = self._nodes[peer].unanswered
        if unanswered:
            unanswered.popleft()
        if unanswered:
            peer.send(unanswered[0])
        elif self._looks is not None and isinstance(answer, wire.Look):
            self._looks.append(answer)

    def forget_look(self) -> None:
        """Drop the answers to the latest order, since the job has moved on."""
        self._looks = None

    def take_look(self) -> wire.Look | None:
        """Return what the nodes saw, once, when all have answered."""
        if self._looks is None or self.are_busy:
            return None
        looks, self._looks = self._looks, None
        return wire.Look(
            all(look.is_quiet for look in looks),
            _soonest(look.timer for look in looks),
            _soonest(look.poll for look in looks),
            _soonest(look.slow_poll for look in looks),
            [seconds for look in looks for seconds in look.native_timers],
            any(look.is_a_main_thread_away for look in looks),
        )

    def _send(self, peer: Peer, order: wire.Order | wire.AskStacks) -> None:
        unanswered = self._nodes[peer].unanswered
        unanswered.append(order)
        if len(unanswered) == 1:
            peer.send(order)


def _soonest(times: Iterable[int | None]) -> int | None:
    """Return the least of the times that are known, or None."""
    return min((time for time in times if time is not None), default=None)
