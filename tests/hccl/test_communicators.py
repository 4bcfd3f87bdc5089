import json
from pathlib import Path

import anyio
import pytest
from support import SECOND, ZERO_COPY, error_of, mode, one_all_reduce

from npu_async.errors import Failure
from npu_async.hccl.paths import is_file_exists, why_unreadable


def rank_table(version="1.0"):
    """Return a valid table of two servers with two devices each."""
    servers = [
        {
            "server_id": f"node{server}",
            "device": [
                {
                    "device_id": str(4 + n),
                    "rank_id": str(2 * server + n),
                    "device_ip": f"192.0.2.{2 * server + n + 1}",
                }
                for n in range(2)
            ],
        }
        for server in range(2)
    ]
    table = {"status": "completed", "version": version, "server_count": "2", "server_list": servers}
    if version == "1.2":
        del table["server_count"]
        table["super_pod_list"] = [
            {"super_pod_id": str(n), "server_list": [{"server_id": f"node{n}"}]} for n in range(2)
        ]
    return table


def saved(tmp_path, table):
    path = tmp_path / "hccl.json"
    path.write_text(table if isinstance(table, str) else json.dumps(table), encoding="utf-8")
    return path


async def world_subgroup_and_pair(rank):
    await rank.world.barrier()
    if group := rank.new_group([0, 1], name="pair"):
        await group.barrier()
        transfer = rank.world.recv if rank.index else rank.world.send
        await transfer(rank.device.zeros(1), 1 - rank.index)
    return rank.device.physical_id


def methods(log):
    """Return how rank 0 has made each of its communicators."""
    return [event.method for event in log.find("comm.created", rank=0)]


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({}, ["create_config"] * 3),
        ({"P2P_HCCL_BUFFSIZE": 0}, ["create_config"] * 2),
        ({"ROOTINFO_SUBCOMM_ENABLE": 1}, ["create_config", "createSubHcclComm", "create_config"]),
        ({"TORCH_HCCL_ZERO_COPY": 1}, ["create_config"] * 3),
        (
            ZERO_COPY,
            ["create_config", "create", "create_config", "create_config"],
        ),
    ],
)
async def test_how_communicators_are_created_without_a_rank_table(run, env, expected):
    assert methods((await run(world_subgroup_and_pair, 4, env=env)).log) == expected


@pytest.mark.parametrize(
    ("version", "chip", "pods"), [("1.0", "A2", (0, 0, 0, 0)), ("1.2", "A3", (0, 0, 1, 1))]
)
async def test_a_rank_table_places_the_ranks_and_creates_the_communicators(
    run, tmp_path, version, chip, pods
):
    path = saved(
        tmp_path, "\ufeff" + json.dumps(rank_table(version), indent=1).replace("\n", "\r\n")
    )
    done = await run(world_subgroup_and_pair, 4, chip=chip, env={"RANK_TABLE_FILE": path})
    assert methods(done.log) == ["createGlobalHcclComm", "createSubHcclComm", "createSubHcclComm"]
    assert done.results == [4, 5, 4, 5]
    assert done.log[0].settings.rank_table.pods == pods


async def test_with_a_rank_table_a_subgroup_first_needs_the_whole_world(run, tmp_path):
    async def program(rank):
        if group := rank.new_group([0, 1]):
            await group.barrier()

    done = await run(program, 4, env={"RANK_TABLE_FILE": saved(tmp_path, rank_table())})
    assert "ranks 2, 3 did not arrive" in done.log.find("notice", rank=0)[0].text
    assert done.log.find("work.ended")[0].t_ns > 140 * SECOND


@pytest.mark.parametrize(
    ("version", "old", "new", "reason"),
    [
        ("1.0", '"completed"', '"initializing"', "status is 'initializing'"),
        ("1.0", '"1.0"', '"2.0"', "$.version"),
        ("1.0", '"rank_id": "1"', '"rank_id": 1', "$.server_list[0].device[1].rank_id"),
        ("1.0", '"rank_id": "1"', '"rank_id": "0"', "rank_id 0 appears 2 times"),
        ("1.0", '"rank_id": "1"', '"rank_id": "4"', "must run from 0 to 3"),
        ("1.0", '"server_count": "2", ', "", "needs server_count"),
        ("1.0", '"server_count": "2"', '"server_count": "3"', "but 2 are listed"),
        ("1.0", "node1", "node0", "server_id node0 appears"),
        ("1.0", '"device_id": "5"', '"device_id": "8"', "devices [8] are not visible"),
        ("1.0", ', "device_ip": "192.0.2.1"', "", "rank 0 needs a device_ip"),
        ("1.0", "192.0.2.1", "192.0.2", "does not appear to be an IPv4"),
        ("1.0", '"rank_id": "1"', '"rank_id": "1", "device_port": "0"', "port 0"),
        ("1.0", "]}]}", "]}", "truncated"),
        ("1.2", '"rank_id": "1"', '"rank_id": "1", "super_device_id": ""', "super_device_id"),
        ("1.2", '[{"server_id": "node1"}]', "[]", "differ over ['node1']"),
    ],
)
async def test_a_rejected_table_falls_back_and_the_log_says_why(
    run, tmp_path, version, old, new, reason
):
    path = saved(tmp_path, json.dumps(rank_table(version)).replace(old, new))
    done = await run(one_all_reduce, 4, env={"RANK_TABLE_FILE": path})
    assert done.results[0] == [4, 8]
    assert methods(done.log) == ["create_config"]
    [notice] = done.log.find("notice")
    assert "EI0004" in notice.text
    assert reason in notice.text


async def test_tables_that_interleave_or_have_other_sizes_or_are_links_fall_back(run, tmp_path):
    table = rank_table()
    (tmp_path / "link.json").symlink_to(saved(tmp_path, table))
    done = await run(one_all_reduce, 4, env={"RANK_TABLE_FILE": tmp_path / "link.json"})
    assert "it is a symbolic link" in done.log.find("notice")[0].text
    done = await run(one_all_reduce, 3, env={"RANK_TABLE_FILE": tmp_path / "hccl.json"})
    assert "lists 4 ranks, but the job has 3" in done.log.find("notice")[0].text
    first, second = (server["device"] for server in table["server_list"])
    first[1]["rank_id"], second[0]["rank_id"] = "2", "1"
    done = await run(one_all_reduce, 4, env={"RANK_TABLE_FILE": saved(tmp_path, table)})
    assert "interleave" in done.log.find("notice")[0].text


def test_the_two_path_checks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file, link = saved(tmp_path, "{}"), tmp_path / "link"
    link.symlink_to(file)
    assert why_unreadable(Path(file.name)) is None
    assert "not a regular file" in why_unreadable(tmp_path)
    assert "does not exist" in why_unreadable(tmp_path / "none")
    file.chmod(0o244)
    assert "owner may not read" in why_unreadable(file)
    assert is_file_exists(link) is True
    assert is_file_exists(tmp_path) is False
    assert is_file_exists(tmp_path / "none") is False
    with pytest.raises(Failure, match=r"Path is not absolute\."):
        is_file_exists(Path(file.name))


async def test_creation_is_lazy_and_blocks_the_host_so_opposite_orders_fail(run):
    async def program(rank):
        groups = [rank.new_group([0, 1]), rank.new_group([0, 1])]
        works = [group.barrier() for group in (groups[::-1] if rank.index else groups)]
        return await error_of(works[1])

    root, other = (await run(program)).results
    assert "EI0006" in root
    assert "retrieving hcclUniqueId from [0]" in other


async def test_ranks_wait_for_a_late_root_on_the_store_not_in_hccl(run):
    faults = ["delay:rank=0,collective=1,seconds=200"]
    assert (await run(one_all_reduce, faults=faults)).results == [[2, 4]] * 2


async def test_destroy_is_idempotent_and_a_name_can_be_used_again(run):
    async def program(rank):
        for _ in range(2):
            group = rank.new_group([0, 1])
            await group.barrier()
            await anyio.sleep(rank.index)
            await group.destroy()
            await group.destroy()
        with pytest.raises(ValueError, match="has been destroyed"):
            group.barrier()

    assert len((await run(program)).log.find("comm.destroyed", rank=0)) == 2


async def test_release_order_is_groups_by_descending_name_then_the_rest_then_the_device(single):
    async with single(env=ZERO_COPY) as (rank, job):
        for group in (rank.world, rank.new_group([0], name="b"), rank.new_group([0], name="a")):
            await group.barrier()
    released = job.log.find("comm.destroyed", "device.released")
    assert [(event.group, event.reason) for event in released[:-1]] == [
        ("b", "shutdown"),
        ("a", "shutdown"),
        ("0", "shutdown"),
        ("0", "release"),
    ]
    assert released[-1].event == "device.released"


async def test_communicator_names(single):
    async with single() as (rank, _):
        assert await rank.world.comm_name(init_comm=False) == ""
        assert await rank.world.comm_name() == "group_name_0"
        group = rank.new_group([0])
        for name in ("tp", "tp"):
            group.set_comm_name(name)
        for name in ("dp", "", "x" * 128):
            with pytest.raises(RuntimeError, match="ERR02003"):
                group.set_comm_name(name)
        assert await group.comm_name() == "tp"
    async with single(env={"NPU_ASYNC_HCCL_COMM_NAME": 0}) as (rank, _):
        rank.world.set_comm_name("tp")
        assert (await rank.world.comm_name()).startswith("hccl_")


async def test_the_first_async_error_sticks_until_there_is_a_new_communicator(single):
    faults = "async-error:rank=0,at=1,code=19", "async-error:rank=0,at=3"
    async with single(*faults, env=mode(0)) as (rank, _):
        world, polls = rank.world, []
        await world.barrier()
        for step in (
            anyio.sleep(0),
            anyio.sleep(2),
            anyio.sleep(2),
            rank.reinit_process_group(None, False),
        ):
            await step
            polls.append(world.async_error())
        assert world.barrier().is_completed()  # an error counts as completion
        await rank.device.synchronize()
        await rank.reinit_process_group()
        await world.barrier()
        assert [*polls, world.async_error()] == [0, 19, 19, 19, 0]


async def test_a_failed_poll_is_returned_but_not_stored(single):
    async with single("async-error:rank=0,collective=1,failed_polls=2", env=mode(0)) as (rank, job):
        await rank.world.barrier()
        assert [rank.world.async_error() for _ in range(3)] == [4, 4, 0]
    assert len(job.log.find("comm.poll_failed")) == 2
    assert not job.log.find("comm.async_error")
