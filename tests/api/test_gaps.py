"""What is not emulated and raises nothing is noted when a program meets it."""

import torch

from npu_async.checks.silent_corruption import SilentCheck


async def test_a_collective_on_a_part_of_an_internal_format_is_noted_once(single):
    async with single() as (rank, job):
        rank.device.allow_internal_format = True
        tensor = rank.device.format_cast(rank.device.zeros(32, 32), "FRACTAL_NZ")
        await rank.world.all_reduce(tensor)
        assert job.log.find("notice") == []
        for _ in range(2):
            await rank.world.all_reduce(tensor[:2])
    [notice] = job.log.find("notice")
    assert "all_reduce uses a tensor in FRACTAL_NZ" in notice.text


async def test_an_all_reduce_of_a_shared_tensor_is_noted(cluster):
    async with cluster(2) as opened:
        producer, consumer = opened.ranks
        tensor = producer.device.zeros(4)
        view = consumer.device.open_shared(producer.device.share(tensor))
        for work in [producer.world.all_reduce(tensor), consumer.world.all_reduce(view)]:
            await work
    [notice] = opened.log.find("notice")
    assert "a tensor that another process has shared" in notice.text


def test_the_silent_checks_checksums_are_noted_once():
    check, noted = SilentCheck(0, "enable:true,with_checksum:true"), []
    for _ in range(2):
        check.inspect(torch.optim.SGD([torch.zeros(1)]), noted.append)
    [text] = noted
    assert "checksums are not emulated" in text
