"""What HCCL's op retry rescues, and what it does not."""

import json

import pytest
from support import SECOND, ZERO_COPY, one_all_reduce, two_all_reduces

L1 = {"HCCL_OP_RETRY_ENABLE": "L0:1, L1:1"}
L2 = {"HCCL_OP_RETRY_ENABLE": "L2:1"}
ONE_A_SERVER = {"ASCEND_RT_VISIBLE_DEVICES": "0"}
TWO_A_SERVER = {"ASCEND_RT_VISIBLE_DEVICES": "0,1"}
SHORT_LOSS = "link:rank=1,collective=2,seconds=4"
LINK_ERROR, RETRY_FAILED = "HCCS LINK ERROR", "HCCL OP RETRY FAILED"


def assert_not_rescued(done, error, reason):
    assert error in str(done.results[1])
    assert any(reason in notice.text for notice in done.log.find("notice", rank=1))


async def test_it_outlasts_a_short_loss_of_a_link_between_servers(run):
    done = await run(two_all_reduces, chip="A3", env=L1 | ONE_A_SERVER, faults=[SHORT_LOSS])
    assert done.results == [[2, 4]] * 2
    assert done.log.find("work.ended")[-1].t_ns > 5 * SECOND


@pytest.mark.parametrize(("tries", "is_rescued"), [(1, False), (3, True)])
async def test_it_gives_up_after_its_last_try(run, tries, is_rescued):
    params = {"HCCL_OP_RETRY_PARAMS": f"MaxCnt:{tries}, HoldTime:3000, IntervalTime:1000"}
    env = L1 | ONE_A_SERVER | params
    done = await run(two_all_reduces, may_fail=True, chip="A3", env=env, faults=[SHORT_LOSS])
    assert (RETRY_FAILED not in str(done.results[1])) == is_rescued


@pytest.mark.parametrize(
    ("chip", "env", "error", "reason"),
    [
        ("A3", L1, LINK_ERROR, "within a server"),
        ("A2", L1 | ONE_A_SERVER, LINK_ERROR, "only an A3"),
        ("A3", L2 | ONE_A_SERVER, LINK_ERROR, "needs L1:1"),
        ("A3", L1 | ONE_A_SERVER | {"HCCL_OP_EXPANSION_MODE": "AIV"}, LINK_ERROR, "mode AIV"),
        ("A3", L1 | ONE_A_SERVER | ZERO_COPY, RETRY_FAILED, "zero copy"),
    ],
)
async def test_what_it_cannot_rescue(run, chip, env, error, reason):
    done = await run(two_all_reduces, may_fail=True, chip=chip, env=env, faults=[SHORT_LOSS])
    assert_not_rescued(done, error, reason)


async def test_every_dead_link_of_a_call_must_leave_the_server(run):
    options = {"may_fail": True, "chip": "A3", "env": L1 | TWO_A_SERVER}
    to_other_server = await run(two_all_reduces, 4, faults=[f"{SHORT_LOSS},peer=3"], **options)
    assert to_other_server.results == [[4, 8]] * 4
    to_all = await run(two_all_reduces, 4, faults=[SHORT_LOSS], **options)
    assert_not_rescued(to_all, LINK_ERROR, "rank 0 is within a server")


@pytest.mark.parametrize("name", ["all_gather_into_tensor", "reduce_scatter_tensor"])
@pytest.mark.parametrize("in_place_on", [None, 0, 1])
async def test_a_call_that_any_rank_makes_in_place_is_not_rescued(run, name, in_place_on):
    async def program(rank):
        await one_all_reduce(rank)
        whole, part = rank.device.tensor([1.0, 1.0]), rank.device.tensor([1.0])
        if rank.index == in_place_on:
            part = whole[rank.index : rank.index + 1]
        tensors = (whole, part) if name == "all_gather_into_tensor" else (part, whole)
        await getattr(rank.world, name)(*tensors)

    env = L1 | ONE_A_SERVER
    done = await run(program, may_fail=True, chip="A3", env=env, faults=[SHORT_LOSS])
    if in_place_on is None:
        assert done.results == [None, None]
    else:
        assert_not_rescued(done, RETRY_FAILED, "share a storage")


def two_super_pods(path, has_host_ips):
    """Write a rank table of two super pods with one device each, and return its variable."""
    servers = [
        {
            "server_id": f"node{n}",
            "host_ip": f"192.0.2.{n + 10}" if has_host_ips else "",
            "device": [{"device_id": "0", "rank_id": str(n), "device_ip": f"192.0.2.{n + 1}"}],
        }
        for n in range(2)
    ]
    pods = [{"super_pod_id": str(n), "server_list": [{"server_id": f"node{n}"}]} for n in range(2)]
    table = {"status": "completed", "version": "1.2", "server_list": servers}
    path.write_text(json.dumps(table | {"super_pod_list": pods}))
    return {"RANK_TABLE_FILE": path}


@pytest.mark.parametrize(
    ("levels", "has_host_ips", "reason"),
    [(L2, True, None), (L1, True, "needs L2:1"), (L2, False, "lacks a host_ip")],
)
async def test_between_super_pods(run, tmp_path, levels, has_host_ips, reason):
    env = levels | two_super_pods(tmp_path / "hccl.json", has_host_ips)
    done = await run(two_all_reduces, may_fail=True, chip="A3", env=env, faults=[SHORT_LOSS])
    if reason is None:
        assert done.results == [[2, 4]] * 2
    else:
        assert_not_rescued(done, LINK_ERROR, reason)
