"""Writes by hand the events of a job that has run by shapes, to test its predicted times."""

import itertools

import msgspec

from npu_async.events import derived, inputs
from npu_async.events.base import RunSettings, TensorMeta, run_start
from npu_async.timing.recording import Recorder
from npu_async.timing.step import predict_step

MS = 1_000_000


class Rank:
    """Makes one process's calls."""

    def __init__(self, job, index, attempt=0):
        self.index, self.attempt, self.events = index, attempt, []
        self._job, self._handles = job, itertools.count(1)
        start = inputs.ProcessStart(f"node {index // 8}", job.env, wall_pid=1)
        self.log(start)

    def log(self, event, **fields):
        fields = {"rank": self.index, "attempt": self.attempt, "device": self.index % 8, **fields}
        event = msgspec.structs.replace(event, seq=next(self._job.seqs), t_ns=0, **fields)
        self.events.append(event)
        return event

    def join(self, ranks, group="0"):
        self.log(inputs.NewGroup(tuple(ranks), 1800_000 * MS, f"store {group}"), group=group)

    def has_joined(self, group):
        return any(event.group == group for event in self.events)

    def ops(self, device_ms, host_ms=0, count=1, waits=False, stream=0, **fields):
        """Issue so many equal ops, each with these times."""
        host, device = round(host_ms * MS), round(device_ms * MS)
        span = host + device + (count - 1) * max(host, device)
        times = inputs.OpTimes(count, count * host, count * device, span, waits)
        self.log(times, stream=stream, **fields)

    def start(self, name, elements=1, group="0", peer=None, **fields):
        """Issue a collective or a message, and return its work."""
        handle = next(self._handles)
        tensors = (TensorMeta(handle, "float32", (elements,)),)
        call = inputs.Collective(handle, name, peers=() if peer is None else (peer,))
        call.inputs, call.outputs = ((), tensors) if name == "recv" else (tensors, ())
        if name == "all_to_all_single":
            call.outputs = tensors
        call.reduce_op = "sum" if name == "all_reduce" else None
        self.log(call, group=group, stream=0, **fields)
        return handle

    def wait(self, work, **fields):
        self.log(inputs.WaitWork(target=work), stream=0, **fields)

    def call(self, name, elements=1, **options):
        self.wait(self.start(name, elements, **options), thread=options.get("thread"))

    def poll(self, work, answer):
        asked = self.log(inputs.QueryWork(target=work))
        self.log(derived.HostReturned(answer), cause=asked.seq)

    def step(self, number, optimizer=0, **fields):
        self.log(inputs.LaunchCall(next(self._handles), inputs.STEP, (), 0), stream=0)
        self.log(inputs.StepEnded(optimizer, number), stream=0, **fields)


class Job:
    """Holds the ranks, each in the world's group if there are several."""

    def __init__(self, size, fold=None, env=None, faults=()):
        self.env, self.seqs = env or {}, itertools.count(1)
        settings = RunSettings(size, "Ascend910B3", 0, "paced", self.env, fold=fold)
        settings = msgspec.structs.replace(settings, shapes_only=True, is_a_plan=True)
        self._head = [run_start(0, settings), *map(inputs.FaultArmed, faults)]
        self.ranks = [Rank(self, index) for index in (fold.real if fold else range(size))]
        for rank in self.ranks if size > 1 else ():
            rank.join(range(size))

    def add_process(self, index, attempt):
        self.ranks.append(Rank(self, index, attempt))
        return self.ranks[-1]

    def train(self, one_step, steps=2):
        """Have each rank run a function and then step, so many times."""
        for number, rank in itertools.product(range(1, steps + 1), self.ranks):
            one_step(rank)
            rank.step(number)
        return self

    def events(self):
        return [*self._head, *(event for rank in self.ranks for event in rank.events)]

    def recording(self):
        recorder = Recorder()
        for event in self.events():
            recorder.feed(event)
        return recorder.recording

    def predict(self):
        return predict_step(self.recording())

    def write(self, path):
        events = [*self.events(), inputs.RunClose(), derived.RunEnd(())]
        lines = (
            msgspec.json.encode(msgspec.structs.replace(event, seq=seq, t_ns=seq))
            for seq, event in enumerate(events)
        )
        path.write_bytes(b"\n".join(lines) + b"\n")
        return path


def pipeline(stages, micro_batches, forward_ms=100, backward_ms=200, group="0"):
    """Return one step of a pipeline that runs every forward pass before the first backward."""

    def one_step(rank):
        for direction, duration in ((1, forward_ms), (-1, backward_ms)):
            source, target = rank.index % stages - direction, rank.index % stages + direction
            for _ in range(micro_batches):
                if 0 <= source < stages:
                    rank.call("recv", peer=source, group=group)
                rank.ops(duration)
                if 0 <= target < stages:
                    rank.start("send", peer=target, group=group)

    return one_step
