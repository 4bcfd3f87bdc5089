"""Accepts the job's connections, on the coordinator's loop."""

import contextlib
import math
import os
import socket
from collections.abc import Callable

import anyio
import msgspec
from anyio.abc import SocketAttribute, SocketListener, SocketStream
from anyio.streams.buffered import BufferedByteReceiveStream

from npu_async.dropin.job import wire
from npu_async.dropin.job.connection import GREETING, HEADER_BYTES, framed, length_in

_GONE = (anyio.BrokenResourceError, anyio.ClosedResourceError, anyio.IncompleteRead, OSError)
_MAX_SILENT = 512  # connections that have yet to send a message; more could use up the descriptors


class Peer:
    """One connection. Sending never waits, so a process that is stopped holds up no other."""

    def __init__(self) -> None:
        self.scope = anyio.CancelScope()
        self._outbox, self._unsent = anyio.create_memory_object_stream[bytes](math.inf)

    def send(self, message: object, is_answer: bool = True) -> None:
        with contextlib.suppress(*_GONE):
            self._outbox.send_nowait(framed(message, is_answer))

    async def write(self, stream: SocketStream) -> None:
        with self._outbox, self._unsent, contextlib.suppress(*_GONE):
            await stream.send(GREETING)
            async for data in self._unsent:
                await stream.send(data)

    def close(self) -> None:
        self.scope.cancel()
        self._outbox.close()
        self._unsent.close()


class Server:
    """`receive` gets each message of a peer, and then None. One that sends nonsense is closed."""

    def __init__(self, receive: Callable[[Peer, wire.ToCoordinator | None], None]) -> None:
        self.peers: set[Peer] = set()  # those that have greeted; any thread may look
        self._receive = receive
        self._descriptors: set[int] = set()
        self._silent: dict[Peer, None] = {}
        self._decode = msgspec.msgpack.Decoder(wire.ToCoordinator).decode

    async def serve(self, listening: socket.socket) -> None:
        listener = await SocketListener.from_socket(listening)
        async with listener, anyio.create_task_group() as tasks:
            while True:
                try:
                    tasks.start_soon(self._attend, await listener.accept())
                except OSError:  # out of descriptors, until a connection ends
                    await anyio.sleep(0.1)

    def disown(self) -> None:
        """In a forked child, whose copies would hide the job's end from its processes."""
        with open(os.devnull) as nothing:
            for descriptor in self._descriptors:
                os.dup2(nothing.fileno(), descriptor)

    async def _attend(self, stream: SocketStream) -> None:
        peer, reader = Peer(), BufferedByteReceiveStream(stream)
        self._silent[peer] = None
        if len(self._silent) > _MAX_SILENT:
            self._dismiss(next(iter(self._silent)))
        self._descriptors.add(descriptor := stream.extra(SocketAttribute.raw_socket).fileno())
        async with stream, anyio.create_task_group() as tasks:
            with (
                peer.scope,
                contextlib.suppress(*_GONE, msgspec.DecodeError, ValueError, RecursionError),
            ):
                if await reader.receive_exactly(len(GREETING)) == GREETING:
                    self.peers.add(peer)
                    tasks.start_soon(peer.write, stream)
                    while True:
                        length = length_in(await reader.receive_exactly(HEADER_BYTES))
                        self._receive(peer, self._decode(await reader.receive_exactly(length)))
                        self._silent.pop(peer, None)
            tasks.cancel_scope.cancel()
            self._descriptors.remove(descriptor)
            self._dismiss(peer)

    def _dismiss(self, peer: Peer) -> None:
        peer.close()
        self._silent.pop(peer, None)
        if peer in self.peers:
            self._receive(peer, None)
            self.peers.remove(peer)
