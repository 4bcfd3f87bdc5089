"""Programs whose own timers have to fire in their true order when the clock skips."""

import asyncio
import datetime
import multiprocessing
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from rank_kit import RANK, join, main, ones, raises, recover, say, summed

LONG = 900  # seconds; half of the time after which a collective fails


def _poll(clock):
    began = clock()
    while clock() - began < LONG:
        time.sleep(0.05)


def _count_polls():
    for _ in range(LONG // 30):
        time.sleep(30)


def _timer():
    timer = threading.Timer(LONG, lambda: None)
    timer.start()
    timer.join()


def _get():
    with raises("", queue.Empty):
        queue.Queue().get(timeout=LONG)


def _store():
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    with raises("timeout"):
        store.wait(["never set"], datetime.timedelta(seconds=LONG))


def _forked_monitor():
    monitor = multiprocessing.get_context("fork").Process(target=_poll, args=(time.time,))
    monitor.start()
    monitor.join()


class _SlowData(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        time.sleep(LONG)
        return index


WAITS = {
    "time": lambda: _poll(time.time),
    "monotonic": lambda: _poll(time.monotonic),
    "datetime": lambda: _poll(lambda: datetime.datetime.now().timestamp()),
    "counted polls": _count_polls,
    "Timer": _timer,
    "Event": lambda: threading.Event().wait(LONG),
    "Queue": _get,
    "asyncio": lambda: asyncio.run(asyncio.sleep(LONG)),
    "store": _store,
    "loader": lambda: list(torch.utils.data.DataLoader(_SlowData(), num_workers=1)),
    "forked monitor": _forked_monitor,
    "python": lambda: subprocess.run([sys.executable, "-c", f"import time; time.sleep({LONG})"]),
    "sleep": lambda: subprocess.run(["sleep", str(LONG)]),
}


def _rank_1_is_late(wait):
    """Block both main threads, until a thread of rank 1 has waited and makes the missing call."""
    join()
    late = dist.new_group()
    summed(group=late)
    summed()

    def come_late():
        torch.npu.set_device(RANK)
        wait()
        with torch.npu.stream(torch.npu.Stream()):
            summed(group=late)

    if RANK == 1:
        threading.Thread(target=come_late).start()
    else:
        summed(group=late)
    summed()


def waits_in_every_way():
    def wait_and_say(name):
        began = time.monotonic()
        WAITS[name]()
        say(f"{name}: {time.monotonic() - began}")

    def wait_in_all():
        threads = [threading.Thread(target=wait_and_say, args=(name,)) for name in WAITS]
        for thread in threads:
            thread.start()
            time.sleep(0.05)  # so that no fork holds the pipe of another thread's new process
        for thread in threads:
            thread.join()

    _rank_1_is_late(wait_in_all)


def waits_for(seconds):
    _rank_1_is_late(lambda: time.sleep(float(seconds)))


def children_compute():
    """One child outlasts a look at the node. Many brief ones then end in the middle of a look."""

    def run_children():
        for seconds in [1, *[0.01] * 100]:
            code = f"import time\nwhile time.process_time() < {seconds}: pass"
            subprocess.run([sys.executable, "-S", "-I", "-c", code])

    _rank_1_is_late(run_children)


def _take_turns(own, following):
    for _ in range(100):
        own.acquire()
        until = time.process_time() + 0.003
        while time.process_time() < until:
            pass
        following.release()


def children_take_turns():
    """One of the children always works, and each of them sleeps most of the time."""
    context = multiprocessing.get_context("fork")
    turns = [context.Semaphore(0) for _ in range(5)]
    pairs = zip(turns, [*turns[1:], turns[0]], strict=True)
    children = [context.Process(target=_take_turns, args=pair) for pair in pairs if RANK == 1]
    for child in children:
        child.start()

    def let_them_work():
        turns[0].release()
        for child in children:
            child.join()

    _rank_1_is_late(let_them_work)


def alarm_and_heartbeat(folder):
    def interrupt(*_):
        raise TimeoutError("by the alarm")

    hosts, other = join(), dist.new_group()
    summed()
    summed(group=other)
    heartbeat = Path(folder, f"heartbeat{RANK}")
    heartbeat.touch()
    signal.signal(signal.SIGALRM, interrupt)
    signal.alarm(LONG)
    with raises("by the alarm", TimeoutError):
        summed(group=other if RANK else None)
    stale = time.time() - heartbeat.stat().st_mtime
    heartbeat.touch()
    if RANK == 0:
        say(stale, time.time() - heartbeat.stat().st_mtime)
    recover(hosts)


def hangs_beside_idle_helpers():
    def poll():
        while True:
            time.sleep(0.01)

    join()
    threading.Thread(target=poll, daemon=True).start()
    batches = iter(torch.utils.data.DataLoader(range(100), num_workers=2))
    for _ in range(2):
        next(batches)
        summed()


def pauses_each_step(how, seconds):
    """Rank 0 is slow between its steps, while a fault on rank 1 leads to a stop."""
    os.environ["TORCH_HCCL_ASYNC_ERROR_HANDLING"] = "0"
    hosts, tensor = join(), ones()
    summed()

    def stop():
        dist.barrier(hosts)
        torch.npu.stop_device(RANK)

    monitor = threading.Thread(target=stop)
    if RANK == 0:
        monitor.start()
    pause = time.sleep if how == "sleeps" else threading.Event().wait
    with raises("ECC" if RANK else "FORCE STOP"):
        while True:
            tensor.add_(1)
            pause(float(seconds) if RANK == 0 else 0)
    if RANK == 0:
        monitor.join()
    else:
        stop()


if __name__ == "__main__":
    main(globals())
