"""Transfers that share links, and the faults `slow` and `slow-link`."""

import json

import anyio
import pytest
from support import nothing

import npu_async as npu
from npu_async.cli import views

NUMEL = 950_000  # 3.8 MB, which an A2 link carries in 200 µs
ON_A_LINK, ON_A_PORT = 200, 3.8e6 / 22.6e3
STEP, ROCE_STEP = 8.2, 20
# Ranks 0 to 2 are then on one server, and 3 to 5 on another.
THREE_A_SERVER = {"ASCEND_RT_VISIBLE_DEVICES": "0,1,2"}


def microseconds(log, name, rank=0):
    """Return how long each of a rank's works of that name took, in the order of their calls."""
    own = [event for event in log if event.rank == rank]
    starts = {event.op: event.t_ns for event in own if event.event == "work.started"}
    ends = {event.op: event.t_ns for event in own if event.event == "work.ended"}
    ops = [event.op for event in own if event.event == "call.collective" and event.name == name]
    return [(ends[op] - starts[op]) / 1000 for op in ops]


def about(*values):
    return pytest.approx(list(values), abs=0.5)


def sending(*messages):
    """Return a program that starts these messages at once, each in a group of its own.

    A message is its sender, its receiver and how many times `NUMEL` it has.
    """

    async def program(rank):
        groups = [rank.new_group(rank.world.ranks) for _ in messages]
        for group in groups:
            await group.barrier()
        works = []
        for group, (source, target, size) in zip(groups, messages, strict=True):
            tensor = rank.device.zeros(size * NUMEL if rank.index in (source, target) else 1)
            if rank.index == source:
                works.append(group.batch_isend_irecv(sends=[(tensor, target)]))
            elif rank.index == target:
                works.append(group.batch_isend_irecv(recvs=[(tensor, source)]))
        for work in works:
            await work

    return program


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([(0, 1, 1), (0, 1, 1)], [STEP + 2 * ON_A_LINK] * 2),
        ([(0, 1, 1), (1, 0, 1)], [STEP + ON_A_LINK] * 2),  # Directions are apart.
        ([(0, 1, 1), (0, 2, 1)], [STEP + ON_A_LINK] * 2),  # Each pair has its link.
        ([(0, 3, 1), (0, 4, 1)], [ROCE_STEP + 2 * ON_A_PORT] * 2),  # A device has one port.
        ([(3, 0, 1), (4, 0, 1)], [ROCE_STEP + 2 * ON_A_PORT] * 2),
        ([(0, 3, 1), (1, 4, 1)], [ROCE_STEP + ON_A_PORT]),
        ([(0, 1, 1), (0, 3, 1)], [STEP + ON_A_LINK, ROCE_STEP + ON_A_PORT]),
    ],
)
async def test_messages_share_only_the_links_that_both_use(run, messages, expected):
    log = (await run(sending(*messages), 6, env=THREE_A_SERVER)).log
    assert microseconds(log, "batch_isend_irecv") == about(*expected)


async def test_a_transfer_speeds_up_once_the_other_has_ended(run):
    log = (await run(sending((0, 1, 1), (0, 1, 3)))).log
    short, long = microseconds(log, "batch_isend_irecv")
    assert [short] == about(STEP + 2 * ON_A_LINK)
    assert 4 * ON_A_LINK < long < 4 * ON_A_LINK + 2 * STEP


def reducing(*groups):
    """Return a program that starts an all-reduce in each of these groups at once."""

    async def program(rank):
        own = [group for group in map(rank.new_group, groups) if group is not None]
        for group in own:
            await group.barrier()
        await anyio.sleep_until(start + 1)
        for work in [group.all_reduce(rank.device.zeros(NUMEL)) for group in own]:
            await work

    start = anyio.current_time()
    return program


PAIR = 2 * STEP + 1.07 * ON_A_LINK  # an all-reduce of two ranks, alone


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        ([(0, 1), (0, 1)], [PAIR + 1.07 * ON_A_LINK] * 2),
        ([(0, 1), (0, 2)], [PAIR] * 2),
        ([(0, 1), (1, 2), (1, 2)], [PAIR]),
    ],
)
async def test_collectives_share_the_links_that_their_groups_have_in_common(run, groups, expected):
    log = (await run(reducing(*groups), 3)).log
    assert microseconds(log, "all_reduce") == about(*expected)


@pytest.mark.parametrize(
    ("fault", "factors"),
    [
        ("slow-link:rank=1,factor=4", (4, 1)),
        ("slow-link:rank=0,factor=4", (4, 4)),
        ("slow-link:rank=2,peer=0,factor=2.5", (1, 2.5)),
        ("slow-link:rank=1,peer=2,factor=4", (1, 1)),
        ("slow-link:rank=0,factor=4,seconds=0.5", (1, 1)),
        ("slow-link:rank=0,factor=4,collective=3", (4, 4)),
        ("slow:rank=0,factor=4", (1, 1)),
    ],
)
async def test_a_slow_link_slows_the_collectives_that_cross_it(run, fault, factors):
    log = (await run(reducing((0, 1), (0, 2)), 3, faults=[fault])).log
    expected = [2 * STEP + factor * 1.07 * ON_A_LINK for factor in factors]
    assert microseconds(log, "all_reduce") == about(*expected)
    assert [event.spec for event in log.find("fault.injected")] == [str(npu.Fault.parse(fault))]
    assert npu.explain(log).verdict == "ok"


async def test_a_link_that_recovers_during_a_transfer_carries_the_rest_at_its_full_rate(run):
    fault = "slow-link:rank=0,factor=100,collective=2,seconds=0.001"
    log = (await run(reducing((0, 1)), faults=[fault])).log
    [took] = microseconds(log, "all_reduce")
    assert 1000 + 0.9 * PAIR < took < 1000 + PAIR


async def three_launches(rank):
    """Return the seconds that each of three launches of one second takes."""
    seconds = []
    for _ in range(3):
        before = anyio.current_time()
        await rank.stream.launch(nothing, duration=1)
        seconds.append(round(anyio.current_time() - before, 3))
    return seconds


@pytest.mark.parametrize(
    ("faults", "expected"),
    [
        (["slow:rank=1,factor=1.5"], [1.5, 1.5, 1.5]),
        (["slow:rank=1,factor=2,op=2"], [1, 2, 2]),
        (["slow:rank=1,factor=2,at=1.5"], [1, 1, 2]),
        (["slow:rank=1,factor=2,seconds=3"], [2, 1.5, 1]),
        (["slow:rank=1,factor=2", "slow:rank=1,factor=4,seconds=2"], [3, 2, 2]),
    ],
)
async def test_a_slow_rank_takes_longer_over_its_kernels(run, faults, expected):
    done = await run(three_launches, faults=faults)
    assert done.results == [[1, 1, 1], expected]
    assert npu.explain(done.log).verdict == "ok"


async def test_the_trace_draws_a_slow_kernel_at_its_whole_length(tmp_path):
    async with npu.Cluster(1, faults=["slow:rank=0,factor=2"], log=tmp_path / "log") as cluster:
        await cluster.run(three_launches)
    views.trace(tmp_path / "log", tmp_path / "trace.json")
    records = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [record["dur"] for record in records if record["name"] == "nothing"] == [2e6] * 3
