"""Mailboxes in the job's c10d store."""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec
from torch.distributed import DistError, TCPStore

from npu_async.errors import InputError

T = TypeVar("T")
COORDINATOR = "coordinator"
LOOPBACK = "127.0.0.1"
FOREVER = timedelta(days=20)  # as long as fits poll's milliseconds
_CONNECT_SECONDS = 30
_PIECE_BYTES = 4 << 20  # the store drops a connection that sends 8 MiB at once
_IN_PIECES = b"\xc1"  # begins no MessagePack
_LAST = b"\xc0"  # MessagePack's nil


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        host, _, port = text.rpartition(":")
        if not host or not (
            port.isascii() and port.isdigit() and len(port) < 6 and int(port) < 65536
        ):
            raise InputError(f"an address is HOST:PORT, not {text!r}")
        return cls(host, int(port))

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"

    def own_end(self) -> str:
        """This machine's address on the way there. No packet is sent."""
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect(self)
            return str(probe.getsockname()[0])


def this_machine() -> str:
    """The same for processes that share a monotonic clock and can see each other's pids."""
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()


def listen(address: Address) -> socket.socket:
    """Our own socket, because a store that makes its own listens on every interface."""
    try:
        return socket.create_server(address, backlog=socket.SOMAXCONN)
    except OSError as error:
        raise InputError(f"cannot listen on {address}: {error.strerror}") from None


def address_of(listener: socket.socket) -> Address:
    host, port = listener.getsockname()
    return Address(LOOPBACK if host == "0.0.0.0" else host, port)


def serve(listener: socket.socket) -> TCPStore:
    host, port = address_of(listener)
    return TCPStore(
        host, port, None, True, FOREVER, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def connect(address: Address, patient: bool = False) -> TCPStore:
    """A `patient` caller may have been started before the job."""
    try:
        _knock(address, time.monotonic() + _CONNECT_SECONDS * patient)
        store = TCPStore(*address, timeout=timedelta(seconds=_CONNECT_SECONDS))
    except (OSError, DistError) as error:
        reason = getattr(error, "strerror", None) or str(error).partition("\n")[0]
        raise InputError(f"no npu-async job answers at {address}: {reason}") from None
    store.set_timeout(FOREVER)
    return store


def _knock(address: Address, deadline: float) -> None:
    """The store's own attempts print stack traces."""
    while True:
        try:
            socket.create_connection(address, _CONNECT_SECONDS).close()
            return
        except ConnectionRefusedError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)


def _pop(store: TCPStore, mailbox: str) -> bytes:
    data = store.queue_pop(mailbox)
    if data[0] != _IN_PIECES[0]:
        return data
    name = data[1:].decode()
    return b"".join([store.queue_pop(name) for _ in range(store.queue_len(name))])


class Post:
    """One thread sends; another, with its own connection, waits for what comes."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.store = connect(address)
        self._encode = msgspec.msgpack.Encoder().encode
        self._listening: tuple[str, threading.Thread] | None = None

    def send(self, mailbox: str, message: object) -> None:
        data = self._encode(message)
        if len(data) > _PIECE_BYTES:
            name = os.urandom(8).hex()
            for at in range(0, len(data), _PIECE_BYTES):
                self.store.queue_push(name, data[at : at + _PIECE_BYTES])
            data = _IN_PIECES + name.encode()
        self.store.queue_push(mailbox, data)

    def flush(self) -> None:
        """Return once the store has all that was sent."""
        self.store.add("sure", 0)

    def take(self, mailbox: str, kind: type[T]) -> T:
        return msgspec.msgpack.decode(_pop(self.store, mailbox), type=kind)

    def listen(
        self, mailbox: str, on_data: Callable[[bytes], None], on_error: Callable[[Exception], None]
    ) -> None:
        store = connect(self.address)

        def receive() -> None:
            try:
                while (data := _pop(store, mailbox)) != _LAST:
                    on_data(data)
            except (DistError, msgspec.DecodeError) as error:
                on_error(error)

        thread = threading.Thread(target=receive, name="npu_async mailbox", daemon=True)
        self._listening = (mailbox, thread)
        thread.start()

    def stop_listening(self) -> None:
        """After all that is in the mailbox. A thread left inside torch can crash Python's exit."""
        if self._listening is not None:
            mailbox, thread = self._listening
            with contextlib.suppress(DistError):
                self.store.queue_push(mailbox, _LAST)
            thread.join(_CONNECT_SECONDS)
