import anyio
import pytest
import torch
from support import (
    SECOND,
    error_of,
    launch_step,
    mode,
    names,
    nothing,
    one_all_reduce,
    recover,
    tracked_model,
    two_all_reduces,
)

import npu_async as npu

KINDS = [
    "uce",
    "ecc",
    "suspect-mem",
    "suspect-remote",
    "link",
    "retry-failed",
    "async-error",
    "aicore",
    "oom",
    "bitflip",
    "hang",
    "delay",
    "kill",
]


@pytest.mark.parametrize(
    "trigger", ["op=5", "collective=2", "step=2", "at=0.5", "call=check_uce_in_memory"]
)
@pytest.mark.parametrize("kind", KINDS)
async def test_every_kind_fires_once_on_every_trigger_and_has_an_effect(cluster, kind, trigger):
    async def program(rank):
        model, optimizer = tracked_model(rank)
        for _ in range(4):
            await rank.world.all_reduce(model.weight.grad)
            await launch_step(rank, model, optimizer)
            await rank.check_uce_in_memory()
            await anyio.sleep(0.3)
        return [tensor.tolist() for tensor in model.parameters()], anyio.current_time() - start < 5

    extra = {"delay": ",seconds=9", "bitflip": ",target=param"}.get(kind, "")
    outcomes = []
    for faults in ([], [f"{kind}:rank=1,{trigger}{extra}"]):
        start = anyio.current_time()
        async with cluster(2, faults=faults, unchecked=["damage"]) as job:
            try:
                outcomes.append((await job.run(program, return_exceptions=True))[1])
            except npu.StuckError as stuck:
                assert kind == "hang"
                outcomes.append(stuck)
    assert [(event.kind, event.rank) for event in job.log.find("fault.injected")] == [(kind, 1)]
    assert outcomes[0][1]
    assert outcomes[0] != outcomes[1]


async def test_an_op_trigger_strikes_on_entry_even_across_streams(single):
    async with single("uce:rank=0,op=2") as (rank, _):
        ran = []
        rank.stream.launch(ran.append, 1, duration=1)
        rank.stream.launch(ran.append, 2)
        rank.device.new_stream().launch(ran.append, 3)
        assert "UCE ERROR" in await error_of(rank.device.synchronize())
        assert ran == [3, 1]


async def test_a_fault_whose_op_was_dropped_takes_the_next(single):
    async with single("uce:rank=0,op=1", "ecc:rank=0,op=2") as (rank, _):
        rank.stream.launch(nothing)
        assert "UCE ERROR" in await error_of(rank.stream.launch(nothing))
        await recover([rank])
        assert "ECC ERROR" in await error_of(rank.stream.launch(nothing))


@pytest.mark.parametrize("target", ["param", "grad", "optimizer"])
async def test_a_uce_damages_its_target_and_nothing_else(single, target):
    def snapshot():
        moments = [value for state in optimizer.state.values() for value in state.values()]
        groups = {"param": [model.weight, model.bias], "grad": [model.weight.grad, model.bias.grad]}
        return {
            key: [t.tolist() for t in ts] for key, ts in {**groups, "optimizer": moments}.items()
        }

    async with single(f"uce:rank=0,step=2,target={target}") as (rank, _):
        model, optimizer = tracked_model(rank)
        await launch_step(rank, model, optimizer)
        before = snapshot()
        assert "UCE ERROR" in await error_of(rank.stream.launch(optimizer.step))
        assert [key for key, value in snapshot().items() if value != before[key]] == [target]


async def test_the_seed_chooses_the_tensor_and_a_bitflip_is_one_silent_bit(single):
    chosen = []
    for seed in (0, 0, 1, 2, 3, 4):
        async with single("bitflip:rank=0,op=1", seed=seed) as (rank, _):
            tensors = [rank.device.zeros(9, dtype=torch.int32) for _ in range(8)]
            await rank.stream.launch(nothing)
        [[which, _]] = torch.stack(tensors).nonzero().tolist()
        assert tensors[which].sum().item().bit_count() == 1
        chosen.append(which)
    assert chosen[0] == chosen[1]
    assert len(set(chosen)) > 2


@pytest.mark.parametrize("kind", ["uce", "kill", "hang", "link"])
async def test_peers_hear_nothing_and_hang_until_their_own_timeout(run, kind):
    done = await run(two_all_reduces, 3, faults=[f"{kind}:rank=1,collective=2"], may_fail=True)
    for peer in (0, 2):
        text = str(done.results[peer])
        assert "error code is 507048" in text
        assert "The execution of the internal task times out." in text
        assert "EI0002" in text
        chain = done.log.chain(done.log.find("host.raised", rank=peer)[0])
        assert names(chain)[1] == "fault.injected"
        assert names(chain)[-3:] == ["work.blocked", "device.error", "host.raised"]
        assert round(sum(event.latency_ns for event in chain[2:]) / SECOND) == 1836
        assert all(event.wall_latency_ns > 0 for event in chain[1:])


async def test_the_chain_of_causes_crosses_groups(run):
    async def program(rank):
        groups = [g for pair in ([0, 1], [1, 2]) if (g := rank.new_group(pair))]
        for _ in range(2):
            for group in groups:
                await group.barrier()

    done = await run(program, 3, faults=["uce:rank=0,collective=2"], may_fail=True)
    chain = done.log.chain(done.log.find("host.raised", rank=2)[0])
    assert chain[1].event == "fault.injected"
    assert list(dict.fromkeys(event.rank for event in chain)) == [0, 1, 2]


async def test_a_link_fails_at_both_ends_and_only_for_groups_that_use_it(run):
    async def program(rank):
        if others := rank.new_group([0, 2]):
            await others.barrier()
        return await error_of(one_all_reduce(rank))

    done = await run(program, 3, faults=["link:rank=0,peer=1,at=0"])
    one_end, other_end, bystander = done.results
    link_error = "HCCS LINK ERROR, error code is 507056"
    assert link_error in one_end
    assert link_error in other_end
    assert link_error not in bystander


@pytest.mark.parametrize("comes_back", [True, False])
async def test_recovery_works_only_once_the_link_is_back(cluster, comes_back):
    fault = npu.Fault("link", rank=1, collective=1, seconds=0.5 if comes_back else None)
    async with cluster(2, faults=[fault]) as job:
        job.ranks[0].world.barrier()
        assert "HCCS LINK ERROR" in await error_of(job.ranks[1].world.barrier())
        await anyio.sleep(1)
        await recover(job.ranks)
        assert ((await job.run(one_all_reduce, return_exceptions=True))[1] == [2, 4]) == comes_back


async def test_a_link_that_dies_in_mid_transfer_fails_it(run):
    async def program(rank):
        tensor = rank.device.zeros(1 << 22).fill_(1)
        await rank.world.barrier()
        if rank.index == 0:
            await anyio.sleep(1 - anyio.current_time() + start)
        return await error_of(rank.world.all_reduce(tensor)), tensor[0].item()

    start = anyio.current_time()
    done = await run(program, faults=["link:rank=0,peer=1,at=1.0002"])
    assert all("HCCS LINK ERROR" in text and value == 1 for text, value in done.results)
    assert done.log.find("work.started")[-1].seq < done.log.find("fault.injected")[0].seq


@pytest.mark.parametrize(("limit", "passes"), [(120, False), (300, True)])
async def test_a_late_rank_misses_the_connect_timeout(run, limit, passes):
    faults, env = ["delay:rank=1,collective=1,seconds=200"], {"HCCL_CONNECT_TIMEOUT": limit}
    done = await run(one_all_reduce, faults=faults, env=env, may_fail=True)
    if passes:
        assert done.results == [[2, 4]] * 2
    else:
        assert "ERR02200" in str(done.results[0])
        assert "HCCL_CONNECT_TIMEOUT: rank 1 did not arrive" in str(done.results[0])
        raised = done.log.find("host.raised", rank=0)[0]
        assert round(raised.t_ns / SECOND) == 140
        assert "fault.injected" in names(done.log.chain(raised))


async def test_oom_is_raised_by_one_call_and_the_device_stays_usable(single):
    async with single("oom:rank=0,op=1") as (rank, _):
        with pytest.raises(torch.OutOfMemoryError, match="NPU out of memory"):
            rank.stream.launch(int)
        assert await rank.stream.launch(int) == 0


async def test_a_hang_holds_its_stream_until_a_stop(single):
    async with single("hang:rank=0,op=1") as (rank, _):
        rank.stream.launch(nothing)
        await anyio.sleep(100_000)
        assert not rank.stream.query()
        assert await rank.device.new_stream().launch(int) == 0
        await recover([rank])
        assert await rank.stream.launch(int) == 0


async def test_a_second_fault_makes_a_stop_return_1_and_a_restart_raise(single):
    async with single("uce:rank=0,call=stop_device", "ecc:rank=0,call=restart_device") as (rank, _):
        assert await rank.stop_device() == 1
        assert rank.force_stopped
        assert await rank.stop_device() == 0
        assert "ECC ERROR" in await error_of(rank.restart_device())
        assert rank.device.queue_status == "STOP_EXIT"
        await recover([rank])
        # The stop raised nothing over its UCE, so that page has not been repaired.
        assert "UCE ERROR" in await error_of(rank.stream.launch(int))
        await recover([rank])
        assert await rank.stream.launch(int) == 0


async def test_a_fault_during_the_abort_spoils_it(single):
    async with single("aicore:rank=0,at=0.005") as (rank, _):
        assert await rank.stop_device() == 1


async def test_a_fault_fires_once_per_job_even_after_a_respawn(cluster):
    async def program(rank):
        return await rank.stream.launch(int, rank.attempt)

    async with cluster(1, faults=["kill:rank=0,op=1"], env=mode(0)) as job:
        assert isinstance((await job.run(program, return_exceptions=True))[0], npu.RankDeadError)
        job.respawn(0)
        assert await job.run(program) == [1]


async def test_a_trigger_or_target_without_a_source_is_an_error(run):
    with pytest.raises(npu.InputError, match=r"counts optimizer steps, but rank 1 never called"):
        await run(one_all_reduce, faults=["uce:rank=1,step=1"])
    with pytest.raises(npu.InputError, match="rank 1 has no grad tensor to damage"):
        await run(one_all_reduce, faults=["uce:rank=1,collective=1,target=grad"])


async def test_a_fault_that_never_fired_is_reported(run):
    with pytest.warns(UserWarning, match="never fired: uce:rank=1,collective=9"):
        done = await run(one_all_reduce, faults=["uce:rank=1,collective=9"])
    assert done.log[-1].unfired == ("uce:rank=1,collective=9",)
