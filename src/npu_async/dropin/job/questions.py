"""The coordinator's answers that concern neither the log nor the fabric."""

from collections import defaultdict

from npu_async.dropin.job import wire
from npu_async.dropin.job.members import Members
from npu_async.dropin.job.server import Peer


class Questions:
    def __init__(self, members: Members) -> None:
        self._members = members
        self.claimed: set[int] = set()
        self._values: dict[str, bytes] = {}
        self._awaiting: defaultdict[str, list[Peer]] = defaultdict(list)

    def answer(self, peer: Peer, question: object) -> None:
        match question:
            case wire.Claim(fault):
                peer.send(fault not in self.claimed)
                self.claimed.add(fault)
            case wire.Put(key, value):
                self._values[key] = value
                peer.send(None)
                for waiting in self._awaiting.pop(key, ()):
                    waiting.send(value)
            case wire.Get(key) if key in self._values:
                peer.send(self._values[key])
            case wire.Get(key):
                self._awaiting[key].append(peer)
            case wire.AskUsage(node):
                asked = [each for each in self._members if each.node == node]
                peer.send(len(asked))
                for each in asked:
                    each.usage_askers.append(peer)
                    each.outbox.append(question)
