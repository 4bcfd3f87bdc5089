"""Where a job listens, and a process's connection to it: MessagePack, each with its length."""

import contextlib
import hmac
import os
import queue
import socket
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec

from npu_async.dropin import environment
from npu_async.dropin.job import handshake
from npu_async.dropin.job.handshake import GREETING
from npu_async.errors import InputError

LOOPBACK = "127.0.0.1"
HEADER_BYTES = 5  # a length, and whether the message answers a question
_CONNECT_SECONDS = 30
_CHUNK_BYTES = 1 << 16
_from_bytes = int.from_bytes  # bound once, since binding can start the garbage collector


class Address(NamedTuple):
    """Says where a job listens. With no port, `host` is the path of a Unix socket."""

    host: str
    port: int | None = None

    @classmethod
    def parse(cls, text: str) -> "Address":
        host, _, port = text.rpartition(":")
        is_port = port.isascii() and port.isdigit() and len(port) < 6 and int(port) < 65536
        if not host or not is_port:
            raise InputError(f"an address is HOST:PORT, not {text!r}")
        return cls(host, int(port))

    @classmethod
    def of_job(cls) -> "Address":
        """Return the address of the job that this process belongs to."""
        text = os.environ[environment.JOB]
        return cls(text) if os.path.isabs(text) else cls.parse(text)

    def __str__(self) -> str:
        return self.host if self.port is None else f"{self.host}:{self.port}"


@contextlib.contextmanager
def _short_path(path: str) -> Iterator[str]:
    """Yield a short name for the path, since a socket's may have only 107 bytes."""
    folder = os.open(os.path.dirname(path), os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{os.path.basename(path)}"
    finally:
        os.close(folder)


def listen(address: Address) -> tuple[socket.socket, Address]:
    """Return a listening socket, and the address to connect to.

    A path should be in a folder of the user's own.
    """
    try:
        if address.port is None:
            with _short_path(address.host) as path:
                family, backlog = socket.AF_UNIX, socket.SOMAXCONN
                return socket.create_server(path, family=family, backlog=backlog), address
        if address.host in ("0.0.0.0", "::"):
            raise InputError("--listen needs an address at which the other nodes reach this one")
        listener = socket.create_server(address, backlog=socket.SOMAXCONN)
    except OSError as error:
        raise InputError(f"cannot listen on {address}: {error.strerror}") from None
    host, port = listener.getsockname()
    return listener, Address(host, port)


def framed(message: object, is_answer: bool = False) -> bytes:
    """Return a message's bytes behind their header."""
    data = msgspec.msgpack.encode(message)
    return (len(data) << 8 | is_answer).to_bytes(HEADER_BYTES, "big") + data


def length_in(header: bytes | bytearray) -> int:
    """Return the length of the message that a header announces."""
    return _from_bytes(header, "big") >> 8


class Connection:
    """Talks to the coordinator in blocking calls.

    One thread at a time may send and ask; another may read for it.
    """

    def __init__(self, address: Address, may_be_early: bool = False) -> None:
        """Connect and shake hands. With `may_be_early`, wait for the job to start listening."""
        self.address = address
        self._answers: queue.SimpleQueue[bytes] | None = None
        family = socket.AF_UNIX if address.port is None else socket.AF_INET
        secret = handshake.secret_for(family)
        self._socket = socket.socket(family)
        self._unread = bytearray()
        try:
            self._connect(retry_seconds=_CONNECT_SECONDS if may_be_early else 0)
            is_admitted = self._shake_hands(secret)
        except OSError as error:
            self.close()
            why = error.strerror or error
            raise InputError(f"no npu-async job answers at {address}: {why}") from None
        if not is_admitted:
            self.close()
            raise InputError(f"the job at {address} has another secret in {handshake.SECRET}")

    @property
    def own_host(self) -> str:
        """Return the address by which the job's other processes can reach this one."""
        return LOOPBACK if self.address.port is None else str(self._socket.getsockname()[0])

    def send(self, message: object) -> None:
        self._socket.sendall(framed(message), socket.MSG_NOSIGNAL)

    def ask(self, question: object, kind: Any = None) -> Any:
        """Send a question, and return its answer decoded as `kind`."""
        self.send(question)
        return self.answer(kind)

    def answer(self, kind: Any, seconds: float | None = None) -> Any:
        """Wait for the next answer and return it. Raise ConnectionError once the job has ended."""
        if self._answers is not None:
            data = self._answers.get()
        else:
            self._socket.settimeout(seconds)
            data = self._read(length_in(self._read(HEADER_BYTES)))
        if not data:
            raise ConnectionError(f"the job at {self.address} has ended")
        return msgspec.msgpack.decode(data, type=kind)

    def reader(
        self, on_letter: Callable[[bytes], None], on_end: Callable[[], None]
    ) -> Callable[[], None]:
        """Return the function that does all reading from now on, for another thread to run.

        It passes on what is no answer to `on_letter`.
        """
        answers = self._answers = queue.SimpleQueue()

        def receive() -> None:
            with contextlib.suppress(OSError):
                while header := self._read(HEADER_BYTES):
                    data = self._read(length_in(header))
                    if len(data) < length_in(header):
                        break
                    is_answer = header[-1]
                    if is_answer:
                        answers.put(data)
                    else:
                        on_letter(data)
            on_end()
            answers.put(b"")

        return receive

    def close(self) -> None:
        with self._socket, contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def disown(self) -> None:
        """Close a forked child's copy of the socket, which would hide the parent's end."""
        if (descriptor := self._socket.detach()) >= 0:
            os.close(descriptor)

    def _read(self, nbytes: int) -> bytes:
        """Return the next bytes, which are fewer if the connection has ended.

        A buffered file would make views, which start the garbage collector on the reading thread.
        """
        while len(self._unread) < nbytes and (chunk := self._socket.recv(_CHUNK_BYTES)):
            self._unread += chunk
        data = bytes(self._unread[:nbytes])
        del self._unread[:nbytes]
        return data

    def _connect(self, retry_seconds: float) -> None:
        """Connect the socket. A port that refuses is tried again for so long."""
        deadline = time.monotonic() + retry_seconds
        if self.address.port is None:
            self._socket.settimeout(None)  # with a timeout, a full backlog would refuse it
            with _short_path(self.address.host) as path:
                self._socket.connect(path)
        self._socket.settimeout(_CONNECT_SECONDS)
        while self.address.port is not None:
            try:
                self._socket.connect(self.address)
                self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                break
            except (ConnectionRefusedError, ConnectionAbortedError):
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.1)

    def _shake_hands(self, secret: bytes) -> bool:
        """Take the peer's steps of the handshake, and return whether both have the same secret."""
        openings = handshake.new_opening()
        self._socket.sendall(openings, socket.MSG_NOSIGNAL)
        if self._read(len(GREETING)) != GREETING:
            raise ConnectionError("what listens there is something else, or another version")
        openings += GREETING + self._read(handshake.OPENING_BYTES - len(GREETING))
        self._socket.sendall(handshake.proof(secret, "peer", openings), socket.MSG_NOSIGNAL)
        answer = self._read(handshake.PROOF_BYTES)
        if len(answer) < handshake.PROOF_BYTES:
            raise ConnectionError("it closed the connection")
        self._socket.settimeout(None)
        return hmac.compare_digest(answer, handshake.proof(secret, "job", openings))


def ask_job(question: object, kind: Any = None, address: Address | None = None) -> Any:
    """Ask over a connection of its own, which any thread of any process of the job may do."""
    with contextlib.closing(Connection(address or Address.of_job())) as connection:
        return connection.ask(question, kind)


def tell_job(message: object) -> None:
    """Send a message as `ask_job` does, unless the job has ended."""
    with contextlib.suppress(InputError, ConnectionError):
        ask_job(message)
