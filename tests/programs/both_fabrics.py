"""Scenarios written once, for ranks that share a loop and for ranks that are processes.

Each takes a door: an `AsyncDoor` from test_both_fabrics.py, or the `ProcessDoor` below.
"""

import asyncio
import sys
import time
from typing import NamedTuple

import collective_cases
import torch
import torch.distributed as dist
from rank_kit import RANK, join, raises

SIZE = collective_cases.SIZE
LARGE = 150_001  # elements; enough for each rank to reduce a slice, and those are uneven


class Scenario(NamedTuple):
    program: object
    faults: tuple
    env: dict
    dies: bool


SCENARIOS = {}


def scenario(*faults, mode=0, dies=False):
    """Return a decorator that registers a scenario with its faults and its watchdog's mode."""

    def register(program):
        env = {"TORCH_HCCL_ASYNC_ERROR_HANDLING": str(mode)}
        SCENARIOS[program.__name__] = Scenario(program, faults, env, dies)

    return register


async def summed(door):
    """Run an all-reduce, and return whether its result is right."""
    tensor = door.tensor([1.0, 2.0])
    await door.finish(door.issue("all_reduce", tensor))
    return (await door.read(tensor)).tolist() == [SIZE, 2 * SIZE]


async def recover(door, rebuild_link=False):
    await door.meet()
    assert await door.stop() == 0
    await door.meet()
    await door.reinit(rebuild_link)
    await door.restart()
    await door.meet()


@scenario(mode=1)
async def every_collective(door):
    """Run each collective, and return the results, which must be the same on both fabrics."""
    results = {}
    for name, method, args, kwargs, outputs in collective_cases.cases(door.index, door.tensor):
        await door.finish(door.issue(method, *args, **kwargs))
        results[name] = [await door.read(output) for output in outputs]
    generator = torch.Generator().manual_seed(door.index)

    def noise(*shape):
        return door.tensor(torch.randn(shape, generator=generator))

    rows = [1, 0, 2]
    for count in (5, LARGE):
        mine = rows[door.index]
        is_root = door.index == 1
        for method, *args in (
            ("all_reduce", noise(count)),
            ("all_reduce", noise(count), dist._make_nccl_premul_sum(0.5)),
            ("all_reduce_coalesced", [noise(count), noise(3)]),
            ("reduce", noise(count), 2),
            ("broadcast", noise(count), 1),
            (
                "all_gather",
                [noise(n + 1, count) for n in range(SIZE)],
                noise(door.index + 1, count),
            ),
            ("all_gather_into_tensor", noise(SIZE * count), noise(count)),
            ("all_gather_into_tensor_uneven", noise(3, count), noise(mine, count), rows),
            ("reduce_scatter_tensor", noise(count), noise(SIZE * count)),
            ("reduce_scatter_tensor_uneven", noise(mine, count), noise(3, count), rows),
            ("all_to_all_single", noise(SIZE, count), noise(SIZE, count)),
            ("scatter", noise(count), [noise(count) for _ in rows] if is_root else None, 1),
            ("gather", noise(count), [noise(count) for _ in rows] if is_root else None, 1),
        ):
            await door.finish(door.issue(method, *args))
            flat = [item for arg in args for item in (arg if isinstance(arg, list) else [arg])]
            tensors = [await door.read(item) for item in flat if isinstance(item, torch.Tensor)]
            results[f"{len(results)} {method} {count}"] = tensors
        received = [noise(count), noise(2), noise(3)]
        ahead, behind = (door.index + 1) % SIZE, (door.index - 1) % SIZE
        sends = [(noise(count), ahead), (noise(2), ahead), (noise(3), door.index)]
        await door.finish(
            door.batch(sends, list(zip(received, (behind, behind, door.index), strict=True)))
        )
        results[f"batch {count}"] = [await door.read(tensor) for tensor in received]
    half = torch.randn(2 * LARGE, generator=generator).bfloat16()
    for name, data, op in (
        (
            "zeros of both signs",
            torch.full((LARGE,), 0.0 if door.index % 2 else -0.0),
            dist.ReduceOp.MAX,
        ),
        ("a wider factor", half, dist._make_nccl_premul_sum(door.tensor([0.3]))),
        (
            "int32 with uint8",
            torch.ones(LARGE, dtype=torch.uint8 if door.index % 2 else torch.int32),
            dist.ReduceOp.SUM,
        ),
    ):
        tensor = door.tensor(data)
        await door.finish(door.issue("all_reduce", tensor, op))
        results[name] = [(await door.read(tensor)).view(torch.uint8)]
    if (pair := door.new_group([0, 2])) is not None:
        tensor = noise(7)
        await door.finish(door.issue("broadcast", tensor, 2, group=pair))
        results["subgroup"] = [await door.read(tensor)]
    return results


@scenario(mode=1)
async def bad_arguments_raise_at_the_call(door):
    for text, method, *args in (
        ("at::kDouble", "all_reduce", door.tensor(torch.ones(2).double())),
        ("must be contiguous", "all_reduce", door.tensor(torch.ones(2, 2)).t()),
        ("ReduceOp.BAND", "all_reduce", door.tensor([1]), dist.ReduceOp.BAND),
        ("world_size times", "all_gather_into_tensor", door.tensor([1]), door.tensor([1])),
    ):
        with raises(f"{text}.*ERR02"):
            await door.finish(door.issue(method, *args))
    assert await summed(door)


TAGS = {
    "uce": "UCE ERROR",
    "ecc": "HBM MULTI BIT ECC ERROR",
    "suspect-mem": "SUSPECT MEM ERROR",
    "suspect-remote": "SUSPECT REMOTE ERROR",
    "retry-failed": "HCCL OP RETRY FAILED",
}


@scenario(*(f"{kind}:rank={n % SIZE},collective={2 * n + 2}" for n, kind in enumerate(TAGS)))
async def tagged_faults_are_recovered_from(door):
    for n, tag in enumerate(TAGS.values()):
        assert await summed(door)
        work = door.issue("all_reduce", door.tensor([1.0]))
        if door.index == n % SIZE:
            with raises(f"{tag}.*ERR00100"):
                await door.finish(work)
        await door.meet()
        assert not work.is_completed()
        await recover(door, rebuild_link=n % 2 == 1)
    assert await summed(door)


@scenario("link:rank=0,peer=1,collective=2,seconds=2")
async def a_link_fails_both_ends_and_comes_back(door):
    assert await summed(door)
    tensor = door.tensor([1.0])
    if door.index == 1:
        await door.meet()
    work = door.issue("all_reduce", tensor)
    if door.index != 1:
        await door.meet()
    if door.index < 2:
        with raises("HCCS LINK ERROR"):
            await door.finish(work)
    await door.sleep(2.2)
    await recover(door)
    assert await summed(door)


@scenario("hang:rank=1,collective=2")
async def a_hang_ends_in_the_device_timeout(door):
    assert await summed(door)
    work = door.issue("all_reduce", door.tensor([1.0]))
    if door.index != 1:
        with raises("507048.*EI0002"):
            await door.finish(work)
    else:  # blocked too, so that time can pass; its own op holds it until its event times out
        with raises("107020"):
            await door.wait_behind(work)


@scenario(
    "bitflip:rank=2,collective=2",
    "oom:rank=0,collective=3",
    "delay:rank=1,collective=3,seconds=100",
)
async def faults_that_leave_the_device_working(door):
    tensor = door.tensor([1.0] * 4)
    for _ in range(2):
        await door.finish(door.issue("broadcast", tensor, 2))
    assert (await door.read(tensor)).tolist().count(1) == 3
    tensor.fill_(1)  # or the run would end with the damage
    if door.index == 0:
        with raises("NPU out of memory", torch.OutOfMemoryError):
            await door.finish(door.issue("all_reduce", tensor))
    assert await summed(door)


@scenario("async-error:rank=1,collective=2", mode=2)
async def an_async_error_outlives_a_resume_but_not_a_rebuild(door):
    assert await summed(door)
    work = door.issue("all_reduce", door.tensor([1.0]))
    while door.index == 1 and not work.is_completed():
        await door.sleep(0.01)
    await recover(door, rebuild_link=True)
    assert await summed(door)


@scenario("aicore:rank=0,collective=2", "kill:rank=1,collective=2", dies=True)
async def untagged_faults_and_deaths_tell_the_peers_nothing(door):
    assert await summed(door)
    with raises("507015" if door.index == 0 else "EI0002"):
        await summed(door)


@scenario()
async def a_first_mismatch_is_reported(door):
    with raises("EI0005"):
        await door.finish(door.issue("all_reduce", door.tensor([1.0] * (1 + door.index % 2))))


@scenario("uce:rank=1,at=0.5,target=temp", "ecc:rank=2,call=restart_device,target=temp")
async def faults_by_time_and_inside_recovery(door):
    if door.index == 1:
        with raises("UCE ERROR"):
            while True:
                await door.sleep(0.05)
                await door.synchronize()
    assert await door.stop() == 0
    assert await door.check() == (2 if door.index == 1 else 0)
    if door.index == 2:
        with raises("HBM MULTI BIT ECC"):
            await door.restart()
    await recover(door)
    assert await summed(door)


class ProcessDoor:
    """Gives a scenario its calls through torch.distributed, in a rank's own process."""

    index = RANK

    def __init__(self):
        self._hosts = join()

    def tensor(self, data):
        return torch.as_tensor(data).npu()

    def issue(self, method, *args, **kwargs):
        import torch_npu

        if method in ("send", "recv"):
            return getattr(dist, f"i{method}")(*args, **kwargs)
        module = torch_npu.distributed if method.endswith("uneven") else dist
        return getattr(module, method)(*args, **kwargs, async_op=True)

    def batch(self, sends, receives):
        ops = [dist.P2POp(dist.isend, *message) for message in sends]
        [work] = dist.batch_isend_irecv(
            ops + [dist.P2POp(dist.irecv, *message) for message in receives]
        )
        return work

    def new_group(self, ranks):
        group = dist.new_group(ranks)
        return group if RANK in ranks else None

    async def finish(self, work):
        work.wait()
        torch.npu.synchronize()

    wait_behind = finish

    async def synchronize(self):
        torch.npu.synchronize()

    async def read(self, tensor):
        return tensor.cpu()

    async def meet(self):
        dist.barrier(self._hosts)

    async def sleep(self, seconds):
        time.sleep(seconds)

    async def stop(self):
        return torch.npu.stop_device(RANK)

    async def check(self):
        return torch.npu.check_uce_in_memory(RANK)

    async def reinit(self, rebuild_link):
        dist.reinit_process_group(None, rebuild_link)

    async def restart(self):
        torch.npu.restart_device(RANK)


if __name__ == "__main__":
    name, folder, *options = sys.argv[1:]
    if "apart" in options:  # each rank seems to have a machine of its own, and shares no memory
        from npu_async.dropin.process import coordinator_client

        coordinator_client.machine_identity = lambda: f"machine {RANK}"
    torch.save(asyncio.run(SCENARIOS[name].program(ProcessDoor())), f"{folder}/{RANK}.pt")
