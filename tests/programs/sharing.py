"""Producers and consumers of shared NPU tensors."""

import contextlib
import gc
import glob
import os
import re
import signal
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from rank_kit import RANK, join, main, raises, say

SIZE = 1 << 20


def serve(pipe, env):
    """Run each function that comes down the pipe, with a dict in which it can keep things."""
    os.environ.update(env)
    kept = {}
    while (order := pipe.recv()) is not None:
        function, args = order
        result = function(kept, *args)
        del order, args
        pipe.send(result)
        del result


class Child:
    """A process that runs the functions that it is called with.

    It is forked before this process uses a device, which spares it the imports.
    """

    def __init__(self, rank, **env):
        self.pipe, theirs = mp.Pipe()
        env = {"RANK": str(rank), **env}
        self.process = mp.get_context("fork").Process(target=serve, args=(theirs, env))
        self.process.start()

    def __call__(self, function, *args):
        self.pipe.send((function, args))
        return self.pipe.recv()

    def kill(self):
        os.kill(self.process.pid, signal.SIGKILL)
        self.process.join()

    def end(self):
        self.pipe.send(None)
        self.process.join()
        assert self.process.exitcode == 0


def keep(kept, value):
    kept["value"] = value
    return str(getattr(value, "device", None)), type(value).__name__


def add_one(kept):
    kept["value"].data.add_(1)
    torch.npu.synchronize()


def read(kept):
    return kept["value"].flatten()[:4].tolist()


def make(kept):
    kept["value"] = torch.full((SIZE,), 7.0, device="npu")
    return kept["value"]


def try_to_open(kept, items):
    try:
        torch.UntypedStorage._new_shared_npu(*items)
    except RuntimeError as error:
        return str(error)
    return None


def handle_of(kept):
    return make(kept).untyped_storage()._share_npu_()


def shared_bytes():
    """Return what this process's shared file takes of the machine's memory."""
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            if "npu_async-" in os.readlink(f"/proc/self/fd/{number}"):
                return os.stat(f"/proc/self/fd/{number}").st_blocks * 512
    return 0


def shared_files(pids):
    """Return the shared files that any of these processes maps or has open."""
    texts = []
    for process in glob.glob(f"/proc/{pids}"):
        with contextlib.suppress(OSError):
            texts.append(Path(process, "maps").read_text())
            texts += map(os.readlink, glob.glob(f"{process}/fd/*"))
    return set(re.findall(r"npu_async-\w+", " ".join(texts)))


def footprint(kept=None):
    """Return this process's resident bytes, and how many open files and mappings it has."""
    gc.collect()
    process = psutil.Process()
    return process.memory_info().rss, process.num_fds(), len(process.memory_maps(grouped=False))


def consume(kept, first, count):
    """Take `count` tensors from the queue, and return whether they have come in order."""
    return all(QUEUE.get()[-1].item() == number for number in range(first, first + count))


def through_queues():
    global QUEUE
    QUEUE = mp.get_context("fork").Queue(16)
    consumer, victim = Child(1, ASCEND_RT_VISIBLE_DEVICES="0,1,2,3"), Child(2)
    producer, far = Child(3), Child(4, NPU_ASYNC_NODE="other")
    torch.npu.set_device(3)

    tensor = torch.nn.Parameter(torch.zeros(2, 4, device="npu"))
    assert consumer(keep, tensor) == ("npu:3", "Parameter")
    consumer(keep, tensor.data[1])
    consumer(add_one)
    tensor.data[1, 0] = 5
    assert tensor.tolist() == [[0] * 4, consumer(read)] == [[0] * 4, [5, 1, 1, 1]]
    hidden = torch.ones(1, device="npu:4").untyped_storage()._share_npu_()
    assert "physical device 4, and ASCEND_RT_VISIBLE_DEVICES" in consumer(try_to_open, hidden)
    assert "another server" in far(try_to_open, hidden)
    torch.UntypedStorage._release_ipc_counter_npu(*hidden[4:6])
    del tensor
    torch.npu.ipc_collect()
    assert torch.npu.memory_allocated() == 512
    consumer(keep, None)
    assert torch.npu.memory_allocated() == 512
    torch.npu.ipc_collect()
    assert torch.npu.memory_allocated() == 0

    marks = []
    for first, count in ((0, 1000), (1000, 9000)):
        consumer.pipe.send((consume, (first, count)))
        for number in range(first, first + count):
            QUEUE.put(torch.full((4096,), number, device="npu"))
        assert consumer.pipe.recv()
        torch.npu.ipc_collect()
        marks.append(
            (*footprint(), *consumer(footprint), shared_bytes(), torch.npu.memory_reserved())
        )
    assert torch.npu.memory_allocated() == 0
    growth = [after - before for before, after in zip(*marks, strict=True)]
    say("growth", *growth)  # the tensors total 280 MiB
    limits = [8 << 20, 0, 20] * 2 + [1 << 17, 0]
    assert all(grown <= limit for grown, limit in zip(growth, limits, strict=True)), growth

    victim(keep, torch.ones(SIZE, device="npu"))
    victim.kill()
    torch.npu.ipc_collect()
    assert torch.npu.memory_allocated() > 4 * SIZE
    received, handle = producer(make), producer(handle_of)
    producer.kill()
    assert received[0].item() == 7
    assert "its producer has exited" in try_to_open({}, handle)
    say(*shared_files("self"))
    consumer.end()
    far.end()


def spawned(index, tensor, event):
    tensor[index] = index + 1
    event.record()


def spawn_arguments():
    tensor, event = torch.zeros(2, device="npu"), torch.npu.Event(interprocess=True)
    mp.spawn(spawned, (tensor, event), nprocs=2)
    event.synchronize()
    assert tensor.tolist() == [1, 2]
    del tensor
    assert torch.npu.memory_allocated() == 0


def record_and_wait(kept, event):
    assert not event.query()
    event.wait()
    kept["doubled"] = kept["value"] * 2


def doubled(kept):
    return kept["doubled"].tolist()


def events_and_faults():
    """Rank 0 produces. Its stream is held up by a collective until its consumer has the tensor."""
    consumer = None if RANK else Child(2)
    hosts = join()
    tensor = torch.ones(2, device="npu")
    dist.all_reduce(tensor)
    if RANK:
        dist.barrier(hosts)
        dist.all_reduce(tensor)
        torch.npu.synchronize()
        return
    dist.all_reduce(tensor)
    consumer(keep, tensor)
    tensor += 1
    event = torch.npu.Event(interprocess=True)
    event.record()
    consumer(record_and_wait, event)
    consumer.pipe.send((read, ()))
    time.sleep(0.2)
    assert not consumer.pipe.poll()
    dist.barrier(hosts)
    assert consumer.pipe.recv() == [5, 5]
    assert consumer(doubled) == [10, 10]

    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1, device="npu"))])
    optimizer.step()
    with raises("UCE ERROR"):
        torch.npu.synchronize()
    assert 5 not in consumer(read)
    consumer.end()


if __name__ == "__main__":
    main(globals())
