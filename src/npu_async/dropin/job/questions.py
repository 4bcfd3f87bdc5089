"""The coordinator's answers that concern neither the log nor the fabric."""

from collections import defaultdict

from npu_async.dropin.job import wire
from npu_async.dropin.job.members import Members
from npu_async.dropin.job.server import Peer


class Questions:
    """Hands out faults, keeps a store of keys and values, and passes on what `npu-smi` asks."""

    def __init__(self, members: Members) -> None:
        self._members = members
        self.claimed: set[int] = set()  # the faults that some process has taken on to fire
        self._values: dict[str, bytes] = {}
        self._awaiting: defaultdict[str, list[Peer]] = defaultdict(list)

    def answer(self, peer: Peer, question: object) -> None:
        """Answer a question, now or once that is possible. Any other message is ignored."""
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
                asked = [member for member in self._members if member.node == node]
                peer.send(len(asked))
                for member in asked:
                    member.usage_askers.append(peer)
                    member.outbox.append(question)
