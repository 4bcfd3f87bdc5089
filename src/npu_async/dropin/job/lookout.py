"""Tells the hub of this machine's processes that have gone without a word."""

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
    return f"lookout/{node}/{machine}"


class Lookout:
    def __init__(self, sender: post.Post) -> None:
        self._post = sender
        self._watched: dict[int, psutil.Process] = {}  # by source
        self._vanished: list[int] = []

    def watch(self, source: int, pid: int) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            self._watched[source] = psutil.Process(pid)
            return
        self._vanished.append(source)

    def look(self) -> None:
        while self._vanished:  # a round later, and so behind its own last words
            self._report(self._vanished.pop(0))
        for source, process in tuple(self._watched.items()):
            if not _is_alive(process):
                del self._watched[source]
                self._vanished.append(source)

    def report_if_gone(self, source: int) -> None:
        """At once, as its successor's first words have come already. A second report is ignored."""
        process = self._watched.get(source)
        if source in self._vanished or (process is not None and not _is_alive(process)):
            self._report(source)

    def _report(self, source: int) -> None:
        self._post.send(post.HUB, wire.Report(source, 0, [], [wire.Goodbye(lost=True)]))


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextlib.contextmanager
def looking_out(address: post.Address, node: str) -> Iterator[None]:
    """On a node that has joined. The hub says which processes to watch."""
    sender, is_over = post.Post(address), threading.Event()
    lookout = Lookout(sender)

    def keep_looking() -> None:
        with contextlib.suppress(DistError):  # the hub may end first
            while not is_over.wait(ROUND_SECONDS):
                lookout.look()
            for _ in range(2):
                time.sleep(ROUND_SECONDS)
                lookout.look()
            sender.make_sure()

    sender.listen(
        mailbox_of(node, post.this_machine()),
        lambda data: lookout.watch(*msgspec.msgpack.decode(data, type=tuple[int, int])),
        lambda _: None,
    )
    thread = threading.Thread(target=keep_looking, name="npu_async lookout")
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()
        sender.stop_listening()
