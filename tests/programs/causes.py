"""Programs that fail or get stuck where no device sees it."""

import ctypes
import multiprocessing
import os
import signal
import sys
import threading
import time

import torch
import torch.distributed as dist
from rank_kit import RANK, join, main, ones, summed


class _Data(torch.utils.data.Dataset):
    def __init__(self, samples):
        self.samples = samples

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.samples[index]  # in the loader's worker


def _prepare(samples):
    return samples[0]  # in the forked process


def uses_workers(how):
    samples = {} if how == "faulty" else {0: 1}
    ones().tolist()
    context = multiprocessing.get_context("fork")
    worker = context.Process(target=_prepare, args=(samples,), name="preparer")
    worker.start()
    worker.join()
    list(torch.utils.data.DataLoader(_Data(samples), num_workers=1))


def has_its_own_hook():
    sys.excepthook = lambda *_: None
    raise KeyError("config")  # under a hook of its own


def needs_a_device():
    ones()


def is_killed_after_raising():
    def kill():
        threading.main_thread().join()
        os.kill(os.getpid(), signal.SIGKILL)

    ones().tolist()
    threading.Thread(target=kill).start()
    raise KeyError("config")


def is_killed_after_a_queued_call():
    join()
    summed()
    if RANK == 0:
        dist.all_reduce(ones())
        dist.broadcast(ones(), 0)
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(60)


def gets_stuck():
    if RANK == 0:
        threading.Thread(target=threading.Event().wait, name="monitor", daemon=True).start()
        ones().tolist()
        ctypes.PyDLL(None).system(b"sleep 600")  # with the GIL
    time.sleep(600)  # before any device


if __name__ == "__main__":
    main(globals())
