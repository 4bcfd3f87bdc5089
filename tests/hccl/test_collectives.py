import sys

import collective_cases
import forked
import pytest
import torch
from support import SECOND, TESTS, error_of, mode, one_all_reduce
from torch.distributed import ReduceOp, _make_nccl_premul_sum

from npu_async.hccl.dtypes import HCCL_TYPES, scalar_type_name


@pytest.mark.slow
@pytest.mark.parametrize(("count", "second"), [(1, [0, 0]), (3, [4, 6])])
async def test_a_reduce_scatter_list_is_cut_or_padded_to_fit(run, count, second):
    async def program(rank):
        share = rank.device.tensor([9.0, 9.0])
        listed = [rank.device.tensor([2.0 * n, 2.0 * n + 1]) for n in range(count)]
        await rank.world.reduce_scatter(share, listed)
        return share.tolist()

    assert (await run(program)).results == [[0, 2], second]


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older gloo lacks all_to_all of lists")
async def test_collectives_agree_with_gloo(run, tmp_path):
    async def program(rank):
        results = {}
        for name, method, args, kwargs, outputs in collective_cases.cases(
            rank.index, rank.device.tensor
        ):
            await getattr(rank.world, method)(*args, **kwargs)
            results[name] = outputs
        return results

    loopback = "lo0" if sys.platform == "darwin" else "lo"
    gloo = forked.python(TESTS / "collective_cases.py", tmp_path, GLOO_SOCKET_IFNAME=loopback)
    assert gloo.returncode == 0, gloo.stderr
    for index, ours in enumerate((await run(program, collective_cases.SIZE)).results):
        theirs = torch.load(tmp_path / f"{index}.pt")
        assert list(ours) == list(theirs)
        assert len(ours) >= 48
        for name, outputs in ours.items():
            exact = {} if name.endswith("rounded") else {"rtol": 0, "atol": 0}
            torch.testing.assert_close({name: outputs}, {name: theirs[name]}, **exact)


async def test_reductions_add_in_rank_order_whoever_arrives_first(run):
    async def program(rank):
        tensor = rank.device.tensor([[1e8, 1.0, -1e8, 1.0][rank.index]])
        rank.stream.launch(int, duration=4 - rank.index)
        await rank.world.all_reduce(tensor)
        return tensor.item()

    assert (await run(program, 4)).results == [1] * 4


async def test_unequal_shares(run):
    async def program(rank):
        device, world, n = rank.device, rank.world, rank.index + 1
        mine = device.tensor([float(n)] * n)
        listed, flat = [device.empty(1), device.empty(2)], device.empty(3)
        await world.all_gather(listed, mine)
        await world.all_gather_into_tensor_uneven(flat, mine, [1, 2])
        gathered = [device.empty(1), device.empty(2)]
        await world.gather(mine, gathered if rank.index == 0 else None)
        shares = device.empty(n), device.empty(n)
        await world.reduce_scatter(shares[0], listed)
        await world.reduce_scatter_tensor_uneven(shares[1], flat, [1, 2], "max")
        return [t.tolist() for t in (*listed, flat, *shares, *gathered[: 2 * (2 - n)])]

    assert (await run(program)).results == [
        [[1], [2, 2], [1, 2, 2], [2], [1], [1], [2, 2]],
        [[1], [2, 2], [1, 2, 2], [4, 4], [2, 2]],
    ]


async def test_coalesced_forms(run):
    async def program(rank):
        device = rank.device
        parts = [device.tensor([rank.index + 1.0]), device.tensor([rank.index, 7])]
        whole = [device.empty(2), device.empty(4, dtype=torch.int64)]
        await rank.world.all_gather_into_tensor_coalesced(whole, parts)
        await rank.world.reduce_scatter_tensor_coalesced(parts, whole)
        return [tensor.tolist() for tensor in (*whole, *parts)]

    assert (await run(program)).results[1] == [[1, 2], [0, 7, 1, 7], [4], [2, 14]]


async def test_upstreams_side_effects_of_avg_and_premul_sum(run):
    async def program(rank):
        averaged, scaled, out = (
            rank.device.tensor([4.0]),
            rank.device.tensor([2.0, 4.0]),
            rank.device.empty(1),
        )
        await rank.world.reduce(averaged, 0, "avg")
        await rank.world.reduce_scatter_tensor(out, scaled, _make_nccl_premul_sum(0.5))
        return averaged.item(), scaled.tolist(), out.item()

    assert (await run(program)).results == [(4, [1, 2], 2), (2, [1, 2], 4)]


async def test_views_parameters_empty_and_channels_last_tensors(run):
    async def program(rank):
        device = rank.device
        base = device.tensor([1.0, 1.0, 1.0])
        parameter = torch.nn.Parameter(device.tensor(1.0))
        image = device.tensor(torch.arange(8.0).view(1, 2, 2, 2)).permute(0, 3, 1, 2)
        for tensor in (base[1:2], parameter, device.empty(0), image):
            await rank.world.all_reduce(tensor)
        return base.tolist(), parameter.item(), image.permute(0, 2, 3, 1).flatten().tolist()

    assert (await run(program)).results[0] == ([1, 2, 1], 2, list(range(0, 16, 2)))


async def test_subgroups_use_global_ranks_and_leave_others_out(run):
    async def program(rank):
        group = rank.new_group([3, 1])
        if group is None:
            return None
        tensor = rank.device.tensor([rank.index])
        await group.broadcast(tensor, src=3)
        return group.index, group.size, tensor.item()

    assert (await run(program, 4)).results == [None, (0, 2, 3), None, (1, 2, 3)]


async def test_messages_match_in_order(run):
    async def program(rank):
        tensors = [rank.device.tensor([value * (1 - rank.index)]) for value in (1, 2, 3)]
        call = rank.world.recv if rank.index else rank.world.send
        for tensor in tensors:
            call(tensor, 1 - rank.index).wait()
        return tensors

    assert [tensor.item() for tensor in (await run(program)).results[1]] == [1, 2, 3]


async def test_two_sends_deadlock_but_a_batch_does_not(run):
    async def send_first(rank):
        tensor = rank.device.zeros(1)
        rank.world.send(tensor, 1 - rank.index)
        return await error_of(rank.world.recv(tensor, 1 - rank.index))

    async def ring(rank):
        mine, received = rank.device.tensor([rank.index]), rank.device.tensor([-1])
        await rank.world.batch_isend_irecv(
            sends=[(mine, (rank.index + 1) % 3)], recvs=[(received, (rank.index - 1) % 3)]
        )
        return received.item()

    assert all("EI0002" in text for text in (await run(send_first)).results)
    assert (await run(ring, 3)).results == [2, 0, 1]


@pytest.mark.parametrize(
    "differently",
    [
        lambda rank: rank.world.all_reduce(rank.device.tensor([1, 2])),
        lambda rank: rank.world.all_reduce(rank.device.zeros(3)),
        lambda rank: rank.world.all_reduce(rank.device.zeros(2), "max"),
    ],
)
@pytest.mark.parametrize("first", [True, False])
async def test_a_mismatch_is_reported_only_while_links_are_built(run, differently, first):
    async def program(rank):
        if not first:
            await one_all_reduce(rank)
        return await error_of(differently(rank) if rank.index else one_all_reduce(rank))

    done = await run(program, env=mode(0))
    assert all(("EI0005" if first else "EI0002") in text for text in done.results)
    assert [event.detected for event in done.log.find("comm.mismatch")] == [first] * 2


async def test_mismatched_messages_and_splits_are_reported(run):
    async def messages(rank):
        call = rank.world.recv if rank.index else rank.world.send
        return await error_of(call(rank.device.zeros(1 + rank.index), 1 - rank.index))

    async def splits(rank):
        tensor = rank.device.zeros(3)
        return await error_of(rank.world.all_to_all_single(tensor, tensor, [1, 2], [1, 2]))

    assert "rank 0 called send" in (await run(messages)).results[1]
    assert "rank 1 sends 1 elements to rank 0, which expects 2" in (await run(splits)).results[0]


async def test_a_barrier_blocks_the_host_until_all_have_come(run):
    async def program(rank):
        await rank.world.barrier()
        rank.device.new_stream().launch(int, duration=5 * rank.index)
        rank.world.barrier().wait()
        return await rank.stream.record_event().recorded_time() // 1_000_000

    assert (await run(program)).results == [0, 5]


ARGUMENT_ERRORS = [
    ("ERR02002", "must be contiguous", lambda w, z: w.all_reduce(z(2, 3).t())),
    ("ERR02002", "must be NPU and dense", lambda w, z: w.send(torch.ones(1), 1)),
    ("ERR02002", "must be NPU and dense", lambda w, z: w.all_reduce(z(2).to_sparse())),
    ("ERR02001", "must be nonempty", lambda w, z: w.all_reduce_coalesced([])),
    (
        "ERR02002",
        "identical type",
        lambda w, z: w.all_reduce_coalesced([z(1), z(1, dtype=torch.half)]),
    ),
    ("ERR02002", "non-overlapping and dense", lambda w, z: w.all_gather([z(4)[::2]] * 2, z(2))),
    ("ERR02001", "match number of collective", lambda w, z: w.all_gather([z(1)], z(1))),
    ("ERR02001", "must have the same size", lambda w, z: w.all_gather([z(1), z(1)], z(200))),
    (
        "ERR02001",
        "same type as input",
        lambda w, z: w.all_gather_into_tensor(z(2, dtype=torch.half), z(1)),
    ),
    ("ERR02001", "world_size times input", lambda w, z: w.all_gather_into_tensor(z(3), z(1))),
    (
        "ERR02002",
        "same type as the output",
        lambda w, z: w.reduce_scatter_tensor(z(1, dtype=torch.half), z(2)),
    ),
    ("ERR02001", "output size times world", lambda w, z: w.reduce_scatter_tensor(z(1), z(3))),
    ("ERR02001", "not equal in size", lambda w, z: w.all_to_all_single(z(2), z(4))),
    ("ERR02007", "Scalar tensors", lambda w, z: w.all_to_all_single(z(), z())),
    ("ERR02001", "does not divide equally", lambda w, z: w.all_to_all_single(z(3), z(3))),
    ("ERR02002", "Number of tensor splits", lambda w, z: w.all_to_all_single(z(2), z(2), [2], [2])),
    (
        "ERR02002",
        "doesn't match total",
        lambda w, z: w.all_to_all_single(z(2), z(2), [1, 2], [1, 1]),
    ),
    ("ERR02001", "and worldsize must equal", lambda w, z: w.all_to_all([z(1)], [z(1)])),
    ("ERR02001", "and output_tensors must equal", lambda w, z: w.all_to_all([z(1)] * 2, [z(1)])),
]


async def test_argument_checks_raise_at_the_call_before_connecting(cluster):
    async with cluster(2) as job:
        world, zeros = job.ranks[0].world, job.ranks[0].device.zeros
        for code, text, call in ARGUMENT_ERRORS:
            with pytest.raises(RuntimeError, match=f"(?s){text}.*{code} DIST"):
                call(world, zeros)
        for text, call in [
            ("^ProcessGroupHCCL::scatter: ", lambda: world.scatter(zeros(1))),
            ("^ProcessGroupHCCL::gather: ", lambda: world.gather(zeros(1), [zeros(1)], dst=1)),
            ("rank 2 is not in group", lambda: world.broadcast(zeros(1), 2)),
            ("its own peer", lambda: world.send(zeros(1), 0)),
            ("op must be", lambda: world.all_reduce(zeros(1), "mean")),
            ("distinct ranks from 0 to 1", lambda: job.ranks[0].new_group([0, 0])),
        ]:
            with pytest.raises(ValueError, match=text):
                call()
    assert not job.log.find("comm.created", "work.ended")


@pytest.mark.parametrize(
    ("dtype", "op", "message"),
    [
        (torch.float64, "sum", "HCCL allreduce: Unsupported data type at::kDouble"),
        (torch.uint16, "sum", "Unsupported data type at::ScalarType::UInt16"),
        (torch.complex64, "sum", "Unsupported data type for HCCL process group"),
        (torch.int32, ReduceOp.BAND, "Cannot use ReduceOp.BAND with HCCL"),
        (torch.int32, _make_nccl_premul_sum(2.0), "PreMulSum Data type must be"),
    ],
)
async def test_dtype_checks_come_after_the_sequence_number_has_advanced(single, dtype, op, message):
    async with single() as (rank, job):
        assert message in await error_of(
            rank.world.all_reduce(rank.device.empty(2, dtype=dtype), op)
        )
        await rank.world.barrier()
    assert [event.work_seq for event in job.log.find("work.started")] == [2]


@pytest.mark.parametrize(
    ("ranks", "chip", "call", "reason"),
    [
        (
            1,
            "A2",
            lambda w, e: w.all_reduce(e(1, dtype=torch.bfloat16), "product"),
            "no product of",
        ),
        (1, "A3", lambda w, e: w.broadcast(e(1, dtype=torch.float8_e5m2), 0), "have no float8"),
        (
            1,
            "A2",
            lambda w, e: w.reduce_scatter_tensor_uneven(*[e(1, dtype=torch.int64)] * 2),
            "no int64",
        ),
        (17, "A3", lambda w, e: w.all_gather_into_tensor_uneven(e(17), e(1)), "within one server"),
        (9, "A2", lambda w, e: w.all_gather_into_tensor_uneven(e(9), e(1)), "same number of ranks"),
    ],
)
async def test_hccls_own_limits_fail_at_launch(run, ranks, chip, call, reason):
    done = await run(lambda rank: error_of(call(rank.world, rank.device.empty)), ranks, chip=chip)
    assert done.results[0].startswith("The Inner error")
    assert reason in done.results[0]


@pytest.mark.parametrize("name", [name for name in HCCL_TYPES if "float8" not in name])
async def test_every_mapped_dtype_can_be_moved(run, name):
    dtype = getattr(torch, name)

    async def program(rank):
        out = rank.device.empty(2, dtype=dtype)
        await rank.world.all_gather_into_tensor(out, rank.device.tensor([rank.index], dtype))
        return out.tolist()

    assert (await run(program)).results == [[0, 1]] * 2
    assert HCCL_TYPES[name].itemsize == dtype.itemsize
    assert torch.empty(0, dtype=dtype).type() == f"torch.{scalar_type_name(name)}Tensor"


async def test_a_transfer_takes_the_time_of_its_formula(run):
    async def program(rank):
        await rank.world.all_reduce(rank.device.zeros(1 << 20))

    log = (await run(program, 8)).log
    nbytes = 4 << 20
    expected = 2 * 8.2e-6 + (2 + 0.14) * nbytes / 8 / 19e9
    took = log.find("work.ended")[0].t_ns - log.find("work.started")[-1].t_ns
    assert took == round(expected * SECOND)


async def test_list_forms_keep_the_values_of_channels_last_tensors(run):
    values = torch.arange(12.0).view(1, 3, 2, 2)

    async def program(rank):
        world, new = rank.world, lambda: rank.device.zeros(1, 3, 2, 2)
        images = [rank.device.zeros(1, 2, 2, 3).permute(0, 3, 1, 2) for _ in range(3)]
        image, scattered, reduced = images
        image.copy_(values)
        gathered, rooted = [new(), new()], [new(), new()] if rank.index == 0 else None
        await world.all_gather(gathered, image)
        await world.gather(image, rooted)
        await world.scatter(scattered, rooted)
        await world.reduce_scatter(reduced, gathered, "max")
        for tensor in (*gathered, scattered, reduced):
            assert torch.equal(tensor, values)

    await run(program)


async def test_a_batch_may_include_the_rank_itself(single):
    async with single() as (rank, _):
        sent, received = rank.device.tensor([3]), rank.device.tensor([0])
        await rank.world.batch_isend_irecv([(sent, 0)], [(received, 0)])
        assert received.item() == 3


async def test_an_integer_average_rounds_toward_zero_but_not_when_coalesced(run):
    async def program(rank):
        tensor = rank.device.tensor([3 * rank.index, -3 * rank.index])
        await rank.world.all_reduce(tensor, "avg")
        with pytest.raises(RuntimeError, match="can't be cast to the desired output type Long"):
            rank.world.all_reduce_coalesced([tensor], "avg")
        return tensor.tolist()

    assert (await run(program)).results == [[1, -1]] * 2
