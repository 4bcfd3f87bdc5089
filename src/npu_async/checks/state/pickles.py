"""Carries a tensor's marks and its stamp in its pickle, if it has no values to be known again by.

So they follow `torch.save` and `torch.load`, a distributed checkpoint, and object collectives.
A safetensors file has the same text in its metadata.
"""

import os
import secrets

import msgspec
from torch import Tensor

from npu_async.checks.damage import ways
from npu_async.checks.damage.exits import Exits
from npu_async.checks.damage.flow import DamageFlow
from npu_async.checks.damage.marks import has_bytes
from npu_async.checks.damage.messages import Carried
from npu_async.checks.damage.ranges import Ranges
from npu_async.checks.state.watch import FrontDoor
from npu_async.events.checks import Hop
from npu_async.events.source import calling_line


class _Origin(msgspec.Struct, array_like=True):
    """Holds what travels with one tensor."""

    stamp: int | None
    damage: Carried | None = None
    token: str = ""  # by which the damage is found in a file


class PickleWatch:
    """Reads a tensor's origin when it is pickled, and gives it back when it is unpickled."""

    def __init__(self, door: FrontDoor, flow: DamageFlow, exits: Exits) -> None:
        self._door, self._flow, self._exits = door, flow, exits
        self._pid = os.getpid()  # A forked child has no device, and follows no op.

    def describe(self, tensor: Tensor) -> str | None:
        """Return the text for a tensor's pickle, or None if there is nothing to carry."""
        flow = self._flow
        if flow.is_paused or not (flow.stamps.is_active or flow.marks.by_storage):
            return None
        if not has_bytes(tensor):
            return None
        # A save waits for the device only later, when it takes the bytes.
        is_up_to_date = tensor.is_cpu or self._is_stream_idle()
        with flow.paused():
            data = self._door.on_host(tensor)
            if flow.contents.is_known(data):
                return None
            origin = _Origin((flow.stamps.of if is_up_to_date else flow.stamps.promised_to)(data))
            if is_up_to_date and (way := flow.way_to(data)):
                way = ways.continued(way, Hop(way[-1].rank, "pickle", None, True, is_a_move=True))
                origin.damage = Carried(flow.marks.read(data).edges.tolist(), way)
                origin.token = secrets.token_hex()
                self._exits.note_token(origin.token.encode(), way, calling_line() or "pickle")
        return msgspec.json.encode(origin).decode() if origin.stamp or origin.damage else None

    def restore(self, tensor: Tensor, text: str) -> None:
        """Give an unpickled tensor the marks and the stamp that the text describes."""
        origin, flow = msgspec.json.decode(text, type=_Origin), self._flow
        if not has_bytes(tensor) or os.getpid() != self._pid:
            return
        with flow.paused():
            data = self._door.on_host(tensor)
            if origin.stamp:
                flow.stamps.put([data], origin.stamp)
            if origin.damage is not None:
                hop = Hop(self._door.rank, "load", None, tensor.is_cpu, is_a_move=True)
                way = ways.continued(origin.damage.way, hop)
                flow.put(data, Ranges.of(origin.damage.edges), way, is_exposed=False)

    def _is_stream_idle(self) -> bool:
        reached: list[bool] = []
        if os.getpid() == self._pid:
            self._door.in_stream_order(lambda: reached.append(True))
        return bool(reached)
