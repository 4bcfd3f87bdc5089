"""Logs and helpers that the tests of `report` and `trace` share."""

import asyncio
import contextlib
import io
import json
import re
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import anyio
from support import TESTS, error_of, mode, one_all_reduce, recover, two_all_reduces

import npu_async as npu
from npu_async.analysis.explain.result import Finding
from npu_async.analysis.report.page import write_report

GOLDEN = TESTS / "golden"
LINK = GOLDEN / "link_then_device_timeout.jsonl"
UCE = GOLDEN / "uce_recovery.jsonl"
HOSTILE = "</script><img src=x onerror=window.hacked=1><!--<script>$data&amp;\"'\u2028"


@dataclass
class Said:
    """Stands in for an explanation, so that a report can be made of any log."""

    verdict: str = "device-fault"
    culprits: tuple = ()
    recovered: bool = False
    more: tuple = ()
    same_as_fault_free = None
    checked = unchecked = not_restored = ()

    @property
    def findings(self):
        return [Finding(self.verdict, list(self.culprits), 0, "")]

    def lines(self):
        return [self.verdict, *self.more]


@dataclass
class StageRow:
    ranks: str
    least: str
    greatest: str


def write_log(path, events):
    """Write a log of these events behind a golden log's header, and return its path."""
    start = json.loads(LINK.read_text().partition("\n")[0])
    with path.open("w") as file:
        for seq, event in enumerate([start, *events]):
            print(json.dumps({**event, "seq": seq}), file=file)
    return path


def event(name, t_ns, rank=0, /, **fields):
    return {"event": name, "t_ns": t_ns, "rank": rank, "attempt": 0, "device": 0, **fields}


def launch(t_ns, op, rank=0, **fields):
    fields = {"name": f"k{op}", "tensors": [], "duration_ns": 1001, "stream": 0, **fields}
    return event("call.launch", t_ns, rank, op=op, **fields)


def ended(t_ns, op, rank=0, state="completed"):
    latencies = {"latency_ns": 1001, "wall_latency_ns": 7}
    return event("kernel.ended", t_ns, rank, op=op, state=state, stream=0, **latencies)


def fault(t_ns, rank=0, spec="uce"):
    return event("fault.injected", t_ns, rank, fault=0, kind="uce", spec=spec)


def training(ranks, steps, faulty=0):
    """Yield the events of back-to-back kernels, with a fault halfway."""
    for step in range(steps):
        if step == steps // 2:
            yield fault(step * 1001, faulty)
        yield from (launch(step * 1001, step, rank) for rank in range(ranks))
        yield from (ended((step + 1) * 1001, step, rank) for rank in range(ranks))


def reported(log, explanation=None):
    """Write a log's report. Return the page, its items by their rank, and the summary."""
    summary = write_report(log, explanation or Said(), file := io.StringIO())
    page = file.getvalue()
    data = json.loads(re.search(r'application/json">(.*?)</script>', page, re.DOTALL)[1])
    owners = {lane["id"]: lane["owner"] for lane in data["lanes"]}
    items = defaultdict(list)
    for lane, *item in data["items"]:
        items[owners[lane]].append(item)
    return page, items, summary


def run_apart(main):
    """Run a main function in a thread, as Playwright keeps an event loop running in this one."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(npu.run, main).result()


def absent_rank(log, leaves=True, ranks=4):
    """Log a run whose rank 1 skips an all-reduce, to which the others come one by one."""

    async def program(rank):
        await one_all_reduce(rank)
        await anyio.sleep(rank.index)
        if rank.index != 1:
            await one_all_reduce(rank)
        elif not leaves:
            await anyio.sleep(3000)

    async def main():
        async with npu.Cluster(ranks, log=log) as job:
            await job.run(program, return_exceptions=True)

    run_apart(main)
    return log


def run_program(log, program, ranks=2, faults=()):
    async def main():
        async with npu.Cluster(ranks, log=log, faults=faults) as job:
            await job.run(program, return_exceptions=True)

    run_apart(main)
    return log


def recovered_late(log, spec="hang:rank=1,collective=2", ranks=3):
    """Log a run whose recovery begins only once rank 0 has timed out, after 1,836 s."""

    async def main():
        async with npu.Cluster(ranks, log=log, faults=[spec], env=mode(0)) as job:
            steps = job.run(lambda rank: error_of(two_all_reduces(rank)))
            await asyncio.gather(steps, recover_after_timeout(job))
            await job.run(one_all_reduce)

    async def recover_after_timeout(job):
        with job.subscribe("host.raised") as errors:
            while (await errors.receive()).rank != 0:
                pass
        await recover(job.ranks)

    run_apart(main)
    return log


def stage_rows(page):
    """Return the first round's table: by stage, its ranks and its least and greatest time."""
    table = re.search(r'<table class="latency">.*?</table>', page, re.DOTALL)[0]
    rows = (re.findall(r"<td>(.+?)</td>", row) for row in table.partition("<tbody>")[2].split("\n"))
    return {row[0]: StageRow(row[1], row[2], row[6]) for row in rows if row}


def flapping_link(log, pauses=(3, 7, 13), ranks=3):
    """Log a run with a link that stays down, and a recovery 1 s after each error."""

    async def main():
        async with npu.Cluster(ranks, log=log, faults=["link:rank=1,collective=2"]) as job:
            await job.run(one_all_reduce)
            for pause in pauses:
                step = job.run(lambda rank: error_of(one_all_reduce(rank)))
                await asyncio.gather(step, recover_soon(job))
                await anyio.sleep(pause)

    async def recover_soon(job):
        await anyio.sleep(1)
        await recover(job.ranks)

    run_apart(main)
    return log


def out_of_memory(log):
    """Log a run in which rank 1 fills its share of the device, and catches the error."""
    floats_in_100_mib = 25 << 20

    async def program(rank):
        rank.device.set_memory_fraction(0.009)
        kept = [rank.device.empty(floats_in_100_mib) for _ in range(2 + 2 * rank.index)]
        with contextlib.suppress(RuntimeError):
            rank.device.empty(2 * floats_in_100_mib)
        del kept
        await rank.world.barrier()

    async def main():
        async with npu.Cluster(2, log=log) as job:
            await job.run(program)

    run_apart(main)
    return log
