"""Programs that fail or get stuck where no device sees it."""

import contextlib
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

import torch_npu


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


def _load_model():
    try:
        torch_npu.npu_ciou()
    except Exception as error:
        raise ValueError("the model cannot be loaded") from error


def lacks_an_operator():
    join()
    summed()
    if RANK == 1:
        _load_model()
    summed()


def lacks_an_operator_in_a_child():
    child = multiprocessing.get_context("fork").Process(target=_load_model)
    child.start()
    child.join()
    sys.exit(child.exitcode)


def misspells_an_operator():
    with contextlib.suppress(NotImplementedError):
        torch_npu.npu_ciou(ones())
    torch_npu.npu_cioux()


if __name__ == "__main__":
    main(globals())
