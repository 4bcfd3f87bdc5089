"""The same all-reduce on torch's threaded process group, and as bare adds and copies."""

import contextlib
import math
import threading
import time

import torch
import torch.distributed as dist
from measure import check
from torch.testing._internal.distributed import multi_threaded_pg

ELEMENTS = 256


def contribution(rank, elements=ELEMENTS):
    return torch.full((elements,), float(rank))


def check_averages(tensors, ranks):
    """Check the result of averaging, which unlike a sum does not overflow over many rounds."""
    expected = torch.full_like(tensors[0], (ranks - 1) / 2)
    is_right = all(torch.allclose(tensor, expected, rtol=1e-3) for tensor in tensors)
    check(is_right, "an all-reduce")


def mark(view, rank):
    """Reset one element before each round, or later rounds could do nothing and still pass."""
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
    """Run one rank's all-reduces, and return when they began and ended."""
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
    """Return the seconds from the first rank's start to the last one's end."""
    check(len(times) == ranks, "a rank has failed")
    return max(ended for _, ended in times) - min(began for began, _ in times)


def threaded(ranks, rounds):
    """Return the seconds that torch's threaded group takes for the all-reduces."""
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


def bare_average(tensors):
    """Average the tensors in place, with the fewest adds and copies."""
    total, *others = tensors
    for tensor in others:
        total.add_(tensor)
    total.div_(len(tensors))
    for tensor in others:
        tensor.copy_(total)
