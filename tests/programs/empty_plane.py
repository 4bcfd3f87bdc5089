"""A data plane that moves nothing, and the scenarios of both_fabrics.py's kind to try it with."""

import asyncio
import sys

import torch
from both_fabrics import SIZE, ProcessDoor, Scenario, recover
from rank_kit import RANK, raises

from npu_async.hccl.plane import DataPlane

LARGE = 100_000  # elements; too many to travel through the coordinator


class EmptyPlane(DataPlane):
    def offer(self, work):
        return None

    def complete(self, transfer):
        return None


async def all_reduce(door, count=2):
    """Return the first element, which is the rank's index plus one unless bytes have moved."""
    tensor = door.tensor(torch.full((count,), door.index + 1.0))
    await door.finish(door.issue("all_reduce", tensor))
    return (await door.read(tensor))[0].item()


async def complete(door):
    results = [await all_reduce(door), await all_reduce(door, LARGE)]
    received = door.tensor([0.0])
    sends = [(door.tensor([door.index + 1.0]), (door.index + 1) % SIZE)]
    await door.finish(door.batch(sends, [(received, (door.index - 1) % SIZE)]))
    return [*results, (await door.read(received)).item()]


async def hang(door):
    await all_reduce(door)
    work = door.issue("all_reduce", door.tensor([1.0]))
    if door.index == 1:
        with raises("107020"):
            await door.wait_behind(work)
    else:
        with raises("EI0002"):
            await door.finish(work)


async def fault(door):
    await all_reduce(door)
    work = door.issue("all_reduce", door.tensor([1.0]))
    if door.index == 1:
        with raises("SUSPECT REMOTE ERROR"):
            await door.finish(work)
    await recover(door)
    await all_reduce(door)


KEPT = []


async def damage(door):
    """End with a tensor that an all-reduce has passed rank 1's damage on to."""
    tensor = door.tensor([1.0] * 4)
    KEPT.append(tensor)
    for _ in range(2):
        await door.finish(door.issue("all_reduce", tensor))


def _scenario(program, *faults):
    return Scenario(program, faults, {"TORCH_HCCL_ASYNC_ERROR_HANDLING": "0"}, dies=False)


SCENARIOS = {
    "complete": _scenario(complete),
    "hang": _scenario(hang, "hang:rank=1,collective=2"),
    "fault": _scenario(fault, "suspect-remote:rank=1,collective=2"),
    "damage": _scenario(damage, "bitflip:rank=1,collective=2"),
}

if __name__ == "__main__":
    name, plane, folder = sys.argv[1:]
    if plane == "empty":
        from npu_async.dropin.process import session

        session.RoutingPlane = lambda link: EmptyPlane()
    torch.save(asyncio.run(SCENARIOS[name].program(ProcessDoor())), f"{folder}/{RANK}.pt")
