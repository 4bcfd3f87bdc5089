"""Tells the coordinator of this machine's processes that have ended without saying goodbye."""

import contextlib
import threading
import time
from collections.abc import Iterator

import msgspec
import psutil
from torch.distributed import DistError

from npu_async.dropin.job import post, wire

ROUND_SECONDS = 0.1


def mailbox_of(node: str, machine: str) -> str:
    return f"process monitor/{node}/{machine}"


class ProcessMonitor:
    def __init__(self, sender: post.Post) -> None:
        self._post = sender
        self._watched: dict[int, psutil.Process] = {}  # by process id
        self._vanished: list[int] = []

    def watch(self, process_id: int, pid: int) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            self._watched[process_id] = psutil.Process(pid)
            return
        self._vanished.append(process_id)

    def look(self) -> None:
        while self._vanished:  # a round later, and so behind its own last words
            self._report(self._vanished.pop(0))
        for process_id, process in tuple(self._watched.items()):
            if not _is_alive(process):
                del self._watched[process_id]
                self._vanished.append(process_id)

    def report_if_gone(self, process_id: int) -> None:
        """At once, as its successor's first words have come already. A second report is ignored."""
        process = self._watched.get(process_id)
        if process_id in self._vanished or (process is not None and not _is_alive(process)):
            self._report(process_id)

    def _report(self, process_id: int) -> None:
        self._post.send(post.COORDINATOR, wire.Report(process_id, 0, [], [wire.Goodbye(lost=True)]))


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextlib.contextmanager
def monitoring(address: post.Address, node: str) -> Iterator[None]:
    """On a node that has joined. The coordinator says which processes to watch."""
    sender, is_over = post.Post(address), threading.Event()
    monitor = ProcessMonitor(sender)

    def keep_looking() -> None:
        with contextlib.suppress(DistError):  # the coordinator may end first
            while not is_over.wait(ROUND_SECONDS):
                monitor.look()
            for _ in range(2):
                time.sleep(ROUND_SECONDS)
                monitor.look()
            sender.flush()

    sender.listen(
        mailbox_of(node, post.this_machine()),
        lambda data: monitor.watch(*msgspec.msgpack.decode(data, type=tuple[int, int])),
        lambda _: None,
    )
    thread = threading.Thread(target=keep_looking, name="npu_async process monitor")
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()
        sender.stop_listening()
