"""Accepts the job's connections, on the coordinator's loop.

It uses asyncio's protocols and not anyio's streams, which cost each message several task switches.
"""

import asyncio
import contextlib
import hmac
import os
import socket
from collections.abc import Callable
from typing import Any

import anyio
import msgspec

from npu_async.dropin.job import handshake, wire
from npu_async.dropin.job.connection import HEADER_BYTES, framed, length_in

_MAX_SILENT = 512  # connections that have yet to send a message; more could use up the descriptors
_decode = msgspec.msgpack.Decoder(wire.ToCoordinator).decode


class Peer(asyncio.Protocol):
    """Serves one connection. Sending never waits, so a stopped process holds up no other."""

    _transport: asyncio.Transport

    def __init__(self, server: "Server", secret: bytes) -> None:
        self.descriptor = -1
        self._server = server
        self._secret = secret
        self._openings: bytes | None = None
        self._unread = bytearray()

    def send(self, message: object, is_answer: bool = True) -> None:
        if not self._transport.is_closing():
            self._transport.write(framed(message, is_answer))

    def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        self.descriptor = transport.get_extra_info("socket").fileno()
        self._server.admit(self)

    def data_received(self, data: bytes) -> None:
        unread, server = self._unread, self._server
        unread += data
        if self not in server.peers:
            self._shake_hands()
            if self not in server.peers:
                return
        while len(unread) >= (end := HEADER_BYTES + length_in(unread[:HEADER_BYTES])):
            try:
                message = _decode(unread[HEADER_BYTES:end])
            except (msgspec.DecodeError, ValueError, RecursionError):
                self.close()
                return
            del unread[:end]
            server.take(self, message)

    def connection_lost(self, exc: Exception | None) -> None:
        """Read what is left first, so that a failed write loses no killed process's last report."""
        if exc is not None and self in self._server.peers:
            with contextlib.suppress(OSError):
                while data := os.read(self.descriptor, 1 << 16):
                    self.data_received(data)
        self._server.dismiss(self)

    def _shake_hands(self) -> None:
        """Take each step of the handshake once its bytes come, so a stranger's never pile up."""
        unread = self._unread
        if self._openings is None:
            if not handshake.GREETING.startswith(unread[: len(handshake.GREETING)]):
                self.close()
                return
            if len(unread) < handshake.OPENING_BYTES:
                return
            own_opening = handshake.new_opening()
            self._openings = bytes(unread[: handshake.OPENING_BYTES]) + own_opening
            del unread[: handshake.OPENING_BYTES]
            self._transport.write(own_opening)
        if len(unread) < handshake.PROOF_BYTES:
            return
        expected = handshake.proof(self._secret, "peer", self._openings)
        if not hmac.compare_digest(unread[: handshake.PROOF_BYTES], expected):
            self._transport.write(handshake.REFUSAL)
            self.close()
            return
        del unread[: handshake.PROOF_BYTES]
        self._server.peers.add(self)
        self._transport.write(handshake.proof(self._secret, "job", self._openings))


class Server:
    """Gives `receive` each message of a peer, and then None. It closes one that sends nonsense."""

    def __init__(self, receive: Callable[[Peer, wire.ToCoordinator | None], None]) -> None:
        self.peers: set[Peer] = set()  # those that have the secret; any thread may look
        self._receive = receive
        self._connected: set[Peer] = set()
        self._silent: dict[Peer, None] = {}

    async def serve(self, listening: socket.socket) -> None:
        """Accept connections until cancelled, and then close them all."""
        loop, secret = asyncio.get_running_loop(), handshake.secret_for(listening.family)
        server = await loop.create_server(
            lambda: Peer(self, secret), sock=listening, backlog=socket.SOMAXCONN
        )
        try:
            await loop.create_future()
        finally:
            server.close()
            for peer in tuple(self._connected):
                peer.close()
            with anyio.CancelScope(shield=True):
                await asyncio.sleep(0)  # in which they are closed

    def disown(self) -> None:
        """Close a forked child's copies of the sockets, which would hide the job's end."""
        with open(os.devnull) as nothing:
            for peer in self._connected:
                os.dup2(nothing.fileno(), peer.descriptor)

    def admit(self, peer: Peer) -> None:
        """Note a new connection, and close the oldest silent one if there are too many."""
        self._connected.add(peer)
        self._silent[peer] = None
        if len(self._silent) > _MAX_SILENT:
            oldest = next(iter(self._silent))
            del self._silent[oldest]
            oldest.close()

    def take(self, peer: Peer, message: wire.ToCoordinator) -> None:
        """Pass a peer's message on."""
        self._silent.pop(peer, None)
        self._receive(peer, message)

    def dismiss(self, peer: Peer) -> None:
        """Forget a connection that has ended, and say so if it had shaken hands."""
        self._connected.discard(peer)
        self._silent.pop(peer, None)
        if peer in self.peers:
            self._receive(peer, None)
            self.peers.remove(peer)
