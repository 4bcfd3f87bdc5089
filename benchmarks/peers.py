"""The same all-reduce on torch's threaded process group, on gloo, and as a SimPy model."""

import contextlib
import math
import os
import threading
import time

import msgspec
import simpy
import torch
import torch.distributed as dist
from measure import check, forks
from torch.testing._internal.distributed import multi_threaded_pg

ELEMENTS = 256


def contribution(rank, elements=ELEMENTS):
    return torch.full((elements,), float(rank))


def check_averages(tensors, ranks):
    """An average keeps the values the same from round to round; a sum would overflow."""
    expected = torch.full_like(tensors[0], (ranks - 1) / 2)
    is_right = all(torch.allclose(tensor, expected, rtol=1e-3) for tensor in tensors)
    check(is_right, "an all-reduce")


def mark(view, rank):
    """Before each round, or all but the first could do nothing and still pass."""
    view[0] = rank


def check_mark(view, ranks):
    check(math.isclose(view[0], (ranks - 1) / 2, rel_tol=1e-3), "a round's average")


@contextlib.contextmanager
def _threaded_world():
    torch._C._distributed_c10d._set_thread_isolation_mode(True)
    multi_threaded_pg._install_threaded_pg()
    try:
        yield dist.HashStore()
    finally:
        multi_threaded_pg._uninstall_threaded_pg()
        multi_threaded_pg.ProcessLocalGroup.reset()
        torch._C._distributed_c10d._set_thread_isolation_mode(False)


def _timed_rounds(rank, rounds, line):
    tensor, ranks = contribution(rank), dist.get_world_size()
    view = tensor.numpy()  # once, as that call would let other threads in
    dist.all_reduce(contribution(rank))
    line.wait()
    began = time.perf_counter()
    for _ in range(rounds):
        mark(view, rank)
        dist.all_reduce(tensor, dist.ReduceOp.AVG)
        check_mark(view, ranks)
    ended = time.perf_counter()
    line.wait()  # or the first to finish would slow the others with its check
    check_averages([tensor], ranks)
    return began, ended


def _span(times, ranks):
    check(len(times) == ranks, "a rank has failed")
    return max(ended for _, ended in times) - min(began for began, _ in times)


def threaded(ranks, rounds):
    times, line = [], threading.Barrier(ranks, timeout=300)

    def program(rank, store):
        dist.init_process_group("threaded", rank=rank, world_size=ranks, store=store)
        times.append(_timed_rounds(rank, rounds, line))
        dist.destroy_process_group()

    with _threaded_world() as store:
        threads = [threading.Thread(target=program, args=(rank, store)) for rank in range(ranks)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    return _span(times, ranks)


def _gloo_rank(rank, ranks, rounds, store, line, times):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=ranks)
    times.put(_timed_rounds(rank, rounds, line))
    dist.destroy_process_group()


def gloo(ranks, rounds, folder):
    context = forks()
    line, times = context.Barrier(ranks, timeout=300), context.Queue()
    shared = (ranks, rounds, folder / os.urandom(4).hex(), line, times)
    processes = [context.Process(target=_gloo_rank, args=(rank, *shared)) for rank in range(ranks)]
    for process in processes:
        process.start()
    seconds = _span([times.get(timeout=300) for _ in processes], ranks)
    for process in processes:
        process.join()
    return seconds


class SimpyModel:
    """Host to device to stream to communicator and back, with the same four events logged.

    It moves the data, but checks no argument and has no allocator, faults or per-rank torch state.
    """

    def __init__(self, ranks, rounds, log):
        self.env = env = simpy.Environment()
        self.log, self.events, self.encode = log, 0, msgspec.json.Encoder().encode
        self.tensors = list(map(contribution, range(ranks)))
        self.meeting = simpy.Store(env)
        env.process(self.communicator(ranks))
        for rank in range(ranks):
            device, stream = simpy.Store(env), simpy.Store(env)
            env.process(self.host(rank, rounds, device))
            env.process(self.device(device, stream))
            env.process(self.stream(rank, stream))

    def emit(self, name, rank, op, cause=None):
        event = {"event": name, "op": op, "seq": self.events, "t_ns": self.env.now, "rank": rank}
        event["wall_ns"] = time.monotonic_ns()
        if cause is not None:
            event["cause"], event["latency_ns"] = cause["seq"], self.env.now - cause["t_ns"]
            event["wall_latency_ns"] = event["wall_ns"] - cause["wall_ns"]
        self.events += 1
        self.log.write(self.encode(event) + b"\n")
        return event

    def host(self, rank, rounds, device):
        view = self.tensors[rank].numpy()
        for op in range(rounds):
            mark(view, rank)
            call, done = self.emit("call.collective", rank, op), self.env.event()
            self.emit("call.wait_work", rank, op)
            yield self.env.timeout(5000)
            device.put((call, done))
            yield done
            check_mark(view, len(self.tensors))

    def device(self, queue, stream):
        while True:
            stream.put((yield queue.get()))

    def stream(self, rank, queue):
        while True:
            call, done = yield queue.get()
            self.emit("work.started", rank, call["op"], call)
            self.meeting.put(moved := self.env.event())
            yield moved
            self.emit("work.ended", rank, call["op"], call)
            done.succeed()

    def communicator(self, ranks):
        while True:
            members = []
            while len(members) < ranks:
                members.append((yield self.meeting.get()))
            yield self.env.timeout(20_000)
            bare_average(self.tensors)
            for moved in members:
                moved.succeed()


def bare_average(tensors):
    total, *others = tensors
    for tensor in others:
        total.add_(tensor)
    total.div_(len(tensors))
    for tensor in others:
        tensor.copy_(total)


def simpy_model(ranks, rounds, path):
    """Seconds for each logged event."""
    with path.open("wb") as log:
        model = SimpyModel(ranks, rounds, log)
        began = time.perf_counter()
        model.env.run()
        seconds = time.perf_counter() - began
    check_averages(model.tensors, ranks)
    check(model.events == 4 * ranks * rounds, "the model's count of events")
    return seconds / model.events
