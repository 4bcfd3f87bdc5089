"""RPC between the ranks of the async API."""

import asyncio

import pytest
import torch
from support import error_of, needs

import npu_async as npu

MAPS = {"worker1": {0: 1}}


async def connect(cluster, *options):
    """Start RPC on all ranks, each with its own options, and return their agents."""
    options = options or ({"device_maps": MAPS}, {})
    joins = (rank.init_rpc(**own) for rank, own in zip(cluster.ranks, options, strict=True))
    return await asyncio.gather(*joins)


def doubled(rank, tensor):
    return rank.stream.launch(torch.mul, tensor, 2)


def is_on_device(rank, tensor):
    try:
        return rank.device.format_of(tensor) is npu.Format.ND
    except RuntimeError:
        return False


async def test_nested_tensors_arrive_on_the_mapped_device_and_return_by_the_inverse(cluster):
    async def serve(rank, value, *, factor):
        whole, part, on_host = value["tensors"]
        assert is_on_device(rank, whole)
        assert is_on_device(rank, part)
        assert not is_on_device(rank, on_host)
        await rank.stream.launch(whole.mul_, factor)
        return rank.index, {"part": part, "host": on_host}

    async with cluster(2) as opened:
        caller, _ = await connect(opened)
        rank = opened.ranks[0]
        tensor = rank.device.tensor([1.0, 2.0, 3.0])
        rank.stream.launch(tensor.add_, 1, duration=1)
        value = {"tensors": [tensor, tensor[1:], torch.ones(1)]}
        future = caller.rpc_async("worker1", serve, (value,), {"factor": 10})
        rank.stream.launch(tensor.zero_, duration=0)
        index, result = await future
        assert index == 1
        assert result["part"].tolist() == [30, 40]
        assert list(result) == ["part", "host"]
        assert is_on_device(rank, result["part"])
        assert not is_on_device(rank, result["host"])
        await asyncio.sleep(0)
        assert opened.ranks[1].device.memory_allocated() == 0
    sends = opened.log.find("call.rpc_send")
    assert [(e.rank, e.devices) for e in sends] == [
        (0, ("npu:0", "npu:0", "cpu")),
        (1, ("npu:1", "cpu")),
    ]


async def test_rrefs(run):
    async def add_to(rank, reference, amount):
        await rank.stream.launch((await reference.to_here()).add_, amount)

    async def program(rank):
        rpc = await rank.init_rpc(device_maps=MAPS if rank.index == 0 else None)
        if rank.index == 0:
            reference = rpc.remote(1, doubled, (rank.device.tensor([2.0]),))
            await rpc.rpc_sync(reference.owner, add_to, (reference, 1))
            value = await reference.to_here()
            assert is_on_device(rank, value)
            return value.item()
        return None

    assert (await run(program)).results[0] == 5


async def test_a_tensor_with_no_mapping_is_refused_in_either_direction(cluster):
    async with cluster(2) as opened:
        _, callee = await connect(opened)
        with pytest.raises(RuntimeError, match=r"(?s)Request device .* worker0, but found .*npu:1"):
            callee.rpc_async(0, doubled, (opened.ranks[1].device.zeros(1),))
        text = await error_of(callee.rpc_sync(0, lambda rank: rank.device.zeros(1)))
        assert "Response device mapping is not available for destination worker1" in text
        with pytest.raises(RuntimeError, match="Unknown destination worker 'nobody'"):
            callee.remote("nobody", doubled)
        with pytest.raises(ZeroDivisionError, match="On worker0"):
            await callee.rpc_sync(0, lambda rank: 1 / 0)


async def test_a_cpu_key_moves_host_tensors(cluster):
    async with cluster(2) as opened:
        caller, _ = await connect(opened, {"device_maps": {"worker1": {"cpu": 1}}}, {})
        result = await caller.rpc_sync(1, doubled, (torch.ones(2),))
        assert result.tolist() == [2, 2]
        assert is_on_device(opened.ranks[0], result) is False


@pytest.mark.parametrize(
    ("first", "second", "text"),
    [
        ({"devices": [0, 0]}, {}, "Node worker0 has duplicated devices"),
        ({}, {"devices": [8]}, "Node worker1 has devices with invalid indices"),
        ({"device_maps": {"w": {}}}, {}, "invalid target node names"),
        ({"device_maps": MAPS, "devices": [1]}, {}, "unexpected source devices .* for worker1"),
        ({"device_maps": {"worker1": {9: 1}}}, {}, "source devices with invalid indices"),
        ({"device_maps": MAPS}, {"devices": [0]}, "unexpected target devices"),
        ({"device_maps": {"worker1": {0: 9}}}, {}, "target devices with invalid indices"),
        ({"device_maps": {"worker1": {0: 0}}}, {}, "a rank has one device, and worker1's is npu:1"),
    ],
)
async def test_every_rank_refuses_a_bad_map(cluster, first, second, text):
    async def join(rank):
        with pytest.raises(ValueError, match=text):
            await rank.init_rpc(**(first, second)[rank.index])

    async with cluster(2) as opened:
        await opened.run(join)
        assert [rpc.name for rpc in await connect(opened)] == ["worker0", "worker1"]


async def test_bad_options_and_a_missing_rank(cluster):
    async with cluster(2) as opened:
        rank = opened.ranks[0]
        for options, text in [
            ({"devices": ["cpu"]}, "expect a list of npu devices, but got device type cpu"),
            ({"device_maps": {"a": {0: 1, 2: 1}}}, "trying to map npu:2 and npu:0 to npu:1"),
            ({"device_maps": {"a": {"npu": 1}}}, "a device with an index"),
            ({"device_maps": {"a": [0, 1]}}, "is a dict"),
            ({"timeout": -1}, "timeout must be"),
        ]:
            with pytest.raises(ValueError, match=text):
                await rank.init_rpc(**options)
        assert "in vain for rank 1" in await error_of(rank.init_rpc(timeout=3))
        assert "not unique" in await error_of(connect(opened, {"name": "a"}, {"name": "a"}))


async def test_a_stopped_callee_gives_force_stop_until_its_restart(cluster):
    async with cluster(2) as opened:
        caller, _ = await connect(opened)
        tensor = opened.ranks[0].device.tensor([1.0])
        await opened.ranks[1].stop_device()
        assert "FORCE STOP" in await error_of(caller.rpc_sync(1, doubled, (tensor,)))
        await caller.rpc_sync(1, npu.Rank.restart_device)
        assert (await caller.rpc_sync(1, doubled, (tensor,))).item() == 2


async def test_a_killed_peer_and_a_slow_one_give_errors(cluster):
    async with cluster(2, faults=["kill:rank=1,at=10"]) as opened:
        caller, _ = await connect(opened)
        text = await error_of(caller.rpc_sync(1, lambda rank: asyncio.sleep(5), timeout=2))
        assert "RPC ran for more than set timeout (2000 ms)" in text
        for _ in range(2):
            text = await error_of(caller.rpc_sync(1, lambda rank: asyncio.sleep(50), timeout=0))
            assert "connection to worker1 has closed" in text
        assert opened.now < 11


async def test_a_callee_answers_while_its_streams_are_held_up(cluster):
    async with cluster(2) as opened:
        caller, _ = await connect(opened)
        opened.ranks[1].stream.launch(int, duration=100)
        await caller.rpc_sync(1, lambda rank: rank.stream.launch(int, duration=100) and None)
        tensor = opened.ranks[0].device.tensor([[1.0, 2.0]])
        reference = caller.remote(1, doubled, (tensor,))
        tensor.t_()
        assert (await reference.to_here()).tolist() == [[2, 4]]
        assert opened.now < 1
        slow = caller.remote(1, lambda rank: asyncio.sleep(5), timeout=1)
        assert "set timeout (1000 ms)" in await error_of(slow.to_here())


@needs("torch.UntypedStorage._swap_data_ptr_")
async def test_a_share_handle_can_be_an_argument(cluster):
    def fill(rank, handle):
        return rank.stream.launch(rank.device.open_shared(handle).fill_, 3)

    async with cluster(2) as opened:
        caller, _ = await connect(opened)
        array = (tensor := opened.ranks[0].device.zeros(2)).numpy()
        await caller.rpc_sync(1, fill, (opened.ranks[0].device.share(tensor),))
        assert array.tolist() == [3, 3]
