import asyncio
import contextlib
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule
from support import mode, recover

import npu_async as npu
from npu_async.engine.engine import HOST_LAG

SIZE = 3
RANK = st.integers(0, SIZE - 1)
RANKS = st.just(range(SIZE)) | st.lists(RANK, min_size=1, unique=True)
ENVS = [*map(mode, range(4)), {"TORCH_HCCL_BLOCKING_WAIT": 1}]
FAULTS = [
    "uce:",
    "ecc:",
    "aicore:",
    "link:seconds=1",
    "async-error:",
    "async-error:failed_polls=1",
    "oom:",
    "hang:",
    "delay:seconds=2",
    "kill:",
]
TRIGGERS = ["at=0", "op=1", "collective=1", "call=stop_device", "call=restart_device"]
CALLS = {
    "all_reduce": lambda rank, x: rank.world.all_reduce(x),
    "broadcast": lambda rank, x: rank.world.broadcast(x, 0),
    "barrier": lambda rank, x: rank.world.barrier(),
    "pair": lambda rank, x: rank.world.send(x, 1) if rank.index != 1 else rank.world.recv(x, 0),
    "ring": lambda rank, x: rank.world.batch_isend_irecv(
        [(x, (rank.index + 1) % SIZE)], [(x, (rank.index - 1) % SIZE)]
    ),
}
CONTROLS = ["stop_device", "restart_device", "check_uce_in_memory", "reinit_process_group"]


def tolerating_faults():
    return contextlib.suppress(RuntimeError, npu.RankDeadError)


class Runtime(RuleBasedStateMachine):
    """Makes any calls in any order. The runtime may refuse them, but its log must stay sound."""

    def __init__(self):
        super().__init__()
        self.loop = npu.new_event_loop()
        self.folder = tempfile.TemporaryDirectory()
        self.path = Path(self.folder.name, "run.jsonl")
        self.job = None
        self.background = []
        self.ran_while_stopped = []

    @initialize(env=st.sampled_from(ENVS), seed=st.integers(0, 3), connect=st.booleans())
    def start(self, env, seed, connect):
        self.job = npu.Cluster(SIZE, env=env, seed=seed, log=self.path)
        self.loop.run_until_complete(self.job.__aenter__())
        if connect:
            self.loop.run_until_complete(self.job.run(lambda rank: rank.world.barrier()))

    def on(self, indices, action):
        """Call an action with each of these ranks, and ignore the errors of faults."""

        async def apply():
            for index in indices:
                with tolerating_faults():
                    action(self.job.ranks[index])

        self.loop.run_until_complete(apply())

    def in_background(self, awaitable):
        self.background.append(asyncio.ensure_future(awaitable))

    @rule(ranks=RANKS, side=st.booleans(), duration=st.sampled_from([1e-5, 0.02, 2]))
    def launch(self, ranks, side, duration):
        def action(rank):
            def kernel(tensor):
                if rank.device.queue_status == "STOP_EXIT" or not rank.alive:
                    self.ran_while_stopped.append((rank.index, round(self.job.now * 1e9)))
                return torch.neg(tensor)

            stream = rank.device.new_stream() if side else rank.stream
            stream.launch(kernel, rank.device.empty(2), duration=duration)
            rank.stream.wait_stream(stream)

        self.on(ranks, action)

    @rule(
        ranks=RANKS,
        name=st.sampled_from(sorted(CALLS)),
        then=st.sampled_from([None, "wait", "await"]),
    )
    def collective(self, ranks, name, then):
        def action(rank):
            work = CALLS[name](rank, rank.device.empty(2))
            if then == "wait":
                work.wait()
            elif then == "await":
                self.in_background(work)

        self.on(ranks, action)

    @rule(rank=RANK, fault=st.sampled_from(FAULTS), trigger=st.sampled_from(TRIGGERS))
    def fault(self, rank, fault, trigger):
        self.on([rank], lambda _: self.job.inject(f"{fault},rank={rank},{trigger}"))

    @rule(ranks=RANKS, name=st.sampled_from(CONTROLS))
    def control(self, ranks, name):
        self.on(ranks, lambda rank: self.in_background(getattr(rank, name)()))

    @rule(ranks=RANKS)
    def rebuild_streams(self, ranks):
        self.on(ranks, lambda rank: self.in_background(rank.restart_device(True)))

    @rule(ranks=RANKS)
    def use_a_subgroup(self, ranks):
        def action(rank):
            group = rank.new_group(ranks)
            group.barrier()
            self.in_background(group.destroy())

        self.on(ranks, action)

    @rule()
    def cancel_waits(self):
        for task in self.background:
            task.cancel()
        self.wait(0)

    @rule(rebuild_link=st.booleans())
    def recover_all(self, rebuild_link):
        self.on([0], lambda _: self.in_background(recover(self.job.ranks, rebuild_link)))
        self.wait(0.1)

    @rule(rank=RANK)
    def respawn(self, rank):
        self.on([rank], lambda rank: rank.alive or self.job.respawn(rank.index))

    @rule(seconds=st.sampled_from([5e-6, 2e-5, 0.005, 0.1, 3, 4000]))
    def wait(self, seconds):
        self.loop.run_until_complete(asyncio.sleep(seconds))

    def teardown(self):
        with self.folder, contextlib.closing(self.loop):
            if self.job is not None:
                self.loop.run_until_complete(self.close())
                check_log(self.job.log, self.ran_while_stopped)
                assert npu.replay(self.path).difference is None

    async def close(self):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # unfired faults
            await self.job.__aexit__(None, None, None)
        for task in self.background:
            with tolerating_faults(), contextlib.suppress(asyncio.CancelledError):
                await task
        await asyncio.sleep(1)
        assert asyncio.all_tasks() == {asyncio.current_task()}


def check_log(log, ran_while_stopped):
    """Check that every op has ended, and that none has run on a stopped device."""

    def ops(*names):
        return Counter((event.rank, event.attempt, event.op) for event in log.find(*names))

    assert ops("work.ended", "kernel.ended") == ops("call.collective", "call.launch")
    # A stop takes HOST_LAG to reach the device, and none at all does if it hangs on the way.
    hangs = {event.rank for event in log.find("fault.injected") if "call=stop_device" in event.spec}
    stopped, in_flight = {}, set()
    for event in log:
        process = (event.rank, event.attempt)
        if event.event == "queue.status" and event.status == "STOP_EXIT":
            stopped[process] = event.t_ns + HOST_LAG
            in_flight |= {(event.rank, t) for t in range(event.t_ns, event.t_ns + HOST_LAG + 1)}
        elif event.event == "queue.status":
            stopped.pop(process, None)
        elif event.event == "work.started" or getattr(event, "state", None) == "completed":
            assert event.t_ns <= stopped.get(process, event.t_ns) or event.rank in hangs, event
    assert [run for run in ran_while_stopped if run not in in_flight and run[0] not in hangs] == []


TestRuntime = Runtime.TestCase
TestRuntime.settings = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    stateful_step_count=40,
    suppress_health_check=list(HealthCheck),
)
