"""Sharing tensors and events between the ranks of the async API."""

import asyncio

import pytest
import torch
from support import error_of, names


async def test_writes_show_on_both_sides_and_the_consumer_waits_for_the_producer(cluster):
    async with cluster(2) as opened:
        producer, consumer = opened.ranks
        tensor = producer.device.zeros(2, 3)
        producer.stream.launch(tensor.fill_, 5, duration=1)
        view = consumer.device.open_shared(producer.device.share(tensor[1]))
        assert (await consumer.device.to_host(view)).tolist() == [5, 5, 5]
        assert opened.now > 1
        await consumer.stream.launch(view.add_, 1)
        assert tensor.tolist() == [[5] * 3, [6] * 3]
        assert consumer.device.memory_allocated() == 0
        with pytest.raises(RuntimeError, match="Consider cloning before sending"):
            consumer.device.share(view)


async def test_a_dropped_tensor_waits_in_limbo_for_its_consumers(cluster):
    async with cluster(2) as opened:
        producer, consumer = (rank.device for rank in opened.ranks)
        tensor = producer.tensor([1.0])
        first, second = producer.share(tensor), producer.share(tensor)
        del tensor
        assert producer.memory_allocated() == 512
        view = consumer.open_shared(first)
        assert (await consumer.to_host(view)).item() == 1
        del view
        producer.ipc_collect()
        assert producer.memory_allocated() == 512
        second.release()
        assert producer.memory_allocated() == 512
        producer.ipc_collect()
        assert producer.memory_allocated() == 0
        with pytest.raises(RuntimeError, match="stale, as its producer has freed"):
            consumer.open_shared(first)
        consumer.memory_allocated()
    steps = [name for name in names(opened.log) if name.startswith("ipc.")]
    assert [step[4:] for step in steps if step != "ipc.event_reached"] == [
        *("limbo", "released", "released", "freed", "closed")
    ]


async def test_an_allocator_miss_and_a_shared_free_sweep_limbo(single):
    async with single() as (rank, cluster):
        device = rank.device
        device.share(device.zeros(1)).release()
        assert device.memory_allocated() == 0
        for sweep in (
            lambda: device.zeros(1 << 20),
            lambda: device.share(device.zeros(1)).release(),
        ):
            handle = device.share(device.zeros(1))
            device.memory_allocated()
            handle.release()
            device.zeros(1)
            assert device.memory_allocated() == 512
            sweep()
            assert device.memory_allocated() == 0
    assert len(cluster.log.find("ipc.freed")) == 2


async def test_after_1000_shares_the_producer_waits_and_a_crowded_limbo_is_logged(single):
    async with single() as (rank, cluster):
        handles = [rank.device.share(rank.device.zeros(1)) for _ in range(1000)]
        rank.stream.launch(int, duration=1)
        side = rank.device.new_stream()
        await side.launch(int)
        assert cluster.now < 1
        handles += [rank.device.share(rank.device.zeros(1)) for _ in range(2)]
        await side.launch(int)
        assert cluster.now > 1
    [notice] = cluster.log.find("notice")
    assert "over 1000 memory blocks" in notice.text


async def test_a_uce_in_shared_memory_damages_what_the_consumer_reads(cluster):
    async with cluster(2, faults=["uce:rank=0,at=1,target=shared"]) as opened:
        producer, consumer = (rank.device for rank in opened.ranks)
        private = producer.zeros(8)
        view = consumer.open_shared(producer.share(producer.zeros(8)))
        producer.ipc_collect()
        await asyncio.sleep(2)
        assert (await consumer.to_host(view)).count_nonzero() == 8
        assert private.count_nonzero() == 0
        assert "UCE ERROR" in await error_of(producer.synchronize())


async def test_a_fault_in_a_consumer_can_hit_what_it_has_received(cluster):
    async with cluster(2, faults=["uce:rank=1,op=1,target=param"]) as opened:
        producer, consumer = opened.ranks
        weight = torch.nn.Parameter(producer.device.zeros(8))
        model = torch.nn.ParameterList([consumer.device.open_shared(producer.device.share(weight))])
        consumer.track(model)
        assert "UCE ERROR" in await error_of(consumer.stream.launch(int))
        assert (await producer.device.to_host(weight)).count_nonzero() == 8
        assert await consumer.check_uce_in_memory() == 1


async def test_what_cannot_be_shared_or_opened(cluster):
    async with cluster(9, faults=["kill:rank=0,at=1"]) as opened:
        producer, near, far = (opened.ranks[n].device for n in (0, 1, 8))
        with pytest.raises(RuntimeError, match="without base format"):
            producer.share(producer.empty(2, 2, format="FRACTAL_NZ"))
        with pytest.raises(RuntimeError, match="Cowardly refusing"):
            producer.share(producer.zeros(2).requires_grad_()[:1])
        with pytest.raises(TypeError, match="not bytes"):
            near.open_shared(b"handle")
        parameter = torch.nn.Parameter(producer.zeros(2))
        assert type(near.open_shared(producer.share(parameter))) is torch.nn.Parameter
        assert near.open_shared(producer.share(producer.zeros(0, 2))).shape == (0, 2)
        handle = producer.share(parameter)
        with pytest.raises(RuntimeError, match="on another server"):
            far.open_shared(handle)
        await asyncio.sleep(2)
        with pytest.raises(RuntimeError, match="its producer has exited"):
            near.open_shared(handle)


@pytest.mark.parametrize("stops", [False, True])
async def test_an_event_of_a_killed_rank_is_never_reached(cluster, stops):
    async with cluster(2, faults=["kill:rank=0,at=1"]) as opened:
        producer, consumer = opened.ranks
        producer.stream.launch(int, duration=5)
        with pytest.raises(ValueError, match="its own device"):
            consumer.stream.wait_event(producer.stream.record_event())
        consumer.stream.wait_event(producer.stream.record_event(interprocess=True))
        waiting = asyncio.ensure_future(error_of(consumer.stream.synchronize()))
        if stops:
            await asyncio.sleep(10)
            await consumer.stop_device()
        assert ("FORCE STOP" if stops else "107020") in await waiting
