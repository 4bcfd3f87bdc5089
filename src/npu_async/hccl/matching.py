"""Whether the calls that have met agree."""

from collections.abc import Sequence

from npu_async.errors import HcclResult
from npu_async.hccl.comm import Comm, position
from npu_async.hccl.dtypes import hccl_type
from npu_async.hccl.lowering import Primitive
from npu_async.hccl.work import BaseWork
from npu_async.hccl.work_update import Refusal


def _on_the_wire(primitive: Primitive) -> Primitive:
    """Return the primitive with HCCL's name for its dtype, which two dtypes may share."""
    return primitive._replace(dtype=hccl_type(primitive.dtype).name)


def _describe(work: BaseWork, primitives: Sequence[Primitive]) -> str:
    """Return words for a rank's call, with the arguments of its first few primitives."""
    parts = (
        " ".join(f"{key}={value}" for key, value in primitive._asdict().items() if _is_given(value))
        for primitive in primitives[:4]
    )
    return f"rank {work.log.rank} called {work.name} ({'; '.join(parts)})"


def _is_given(value: object) -> bool:
    return value is not None and value != ()


def collective_mismatch(works: Sequence[BaseWork]) -> str | None:
    """Return how the calls of the real ranks, given in rank order, disagree, if they do."""
    first = works[0]
    expected = first.plan.primitives
    for work in works:
        own = work.plan.primitives
        if own != expected and list(map(_on_the_wire, own)) != list(map(_on_the_wire, expected)):
            return f"{_describe(first, expected)}, but {_describe(work, own)}"
    if expected[0].kind not in ("alltoall", "gather"):
        return None
    places = [position(first.comm.ranks, work.log.rank) or 0 for work in works]
    for receiver_place, receiver in zip(places, works, strict=True):
        slot = receiver_place if expected[0].kind == "alltoall" else 0
        for sender_place, sender in zip(places, works, strict=True):
            if not receiver.plan.receives:  # Only the root of a gather has any.
                break
            if sender.plan.sends[slot] != (wanted := receiver.plan.receives[sender_place]):
                return (
                    f"rank {sender.log.rank} sends {sender.plan.sends[slot]} elements to "
                    f"rank {receiver.log.rank}, which expects {wanted}"
                )
    return None


def message_mismatch(sender: BaseWork, send: int, receiver: BaseWork, receive: int) -> str | None:
    """Return how a send and a receive, given by their positions, disagree, or None."""
    sent, wanted = sender.plan.primitives[send], receiver.plan.primitives[receive]
    alike = (sent.numel, sent.format) == (wanted.numel, wanted.format)
    if alike and hccl_type(sent.dtype) is hccl_type(wanted.dtype):
        return None
    return f"{_describe(sender, [sent])}, but {_describe(receiver, [wanted])}"


def shared_device(members: Sequence[Comm]) -> Refusal | None:
    """Return HCCL's refusal if two of the members are on one physical device."""
    users: dict[object, Comm] = {}
    for member in members:
        if member.physical_device is None:
            continue
        first = users.setdefault(member.physical_device, member)
        if first is not member:
            text = (
                f"EI0004: The ranks are invalid: ranks {first.log.rank} and {member.log.rank} "
                f"have the same physical device ID {member.physical_device[1]}"
            )
            return Refusal(HcclResult.PARA, text, member.log.rank, "same-device")
    return None
