"""Remote calls between ranks."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any, final

import torch

from npu_async.api.arguments import ByReference
from npu_async.api.device import Device
from npu_async.api.rpc_message import Message
from npu_async.runtime.storages import may_hold_tensors
from npu_async.settings.limits import seconds_to_ns

_LATENCY = 100e-6
_BYTES_PER_SECOND = 10e9


@final
class Rpc:
    """A rank's RPC agent, from `Rank.init_rpc`.

    `to` is a worker's name or rank. It runs `function(rank, *args, **kwargs)`, plain or async, as a
    task of its own. A `timeout` is in seconds, and 0 is none.
    """

    def __init__(self, rank: object, device: Device, name: str, timeout: float) -> None:
        seconds_to_ns("timeout", timeout)
        if not isinstance(name, str):
            raise TypeError(f"a worker's name is a string, not {type(name).__name__}")
        self._rank = rank
        self._device = device
        self._client = device._client
        self._name = name
        self._timeout = timeout
        self._peers: Mapping[str | int, Rpc] = {}

    @property
    def name(self) -> str:
        """This worker's name."""
        return self._name

    async def rpc_sync(
        self,
        to: str | int,
        function: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Call the function on another worker, and wait for its result."""
        return await self.rpc_async(to, function, args, kwargs, timeout)

    def rpc_async(
        self,
        to: str | int,
        function: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> asyncio.Future[Any]:
        """Send the call at once, and return a future of its result."""
        seconds = self._seconds(timeout)
        return self._start(self._fetch(self.remote(to, function, args, kwargs, 0), seconds))

    def remote(
        self,
        to: str | int,
        function: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> RRef:
        """Send the call at once, and return a reference to its result.

        The result stays with the callee, which has `timeout` to make it.
        """
        self._client.check_reachable()
        seconds = self._seconds(timeout)
        if not callable(function):
            raise TypeError("function should be callable.")
        if not isinstance(to, str | int) or to not in self._peers:
            raise RuntimeError(f"Unknown destination worker {to!r}")
        callee = self._peers[to]
        request = Message(self._client, self.name, callee.name, True, (args, dict(kwargs or {})))
        sent = self._start(_carry(request))
        value = callee._start(callee._serve(function, request, sent))
        if seconds:
            value = callee._start(_outcome(value, callee.name, seconds))
        return RRef(self, callee, value)

    def _seconds(self, timeout: float | None) -> float:
        """Check a call's timeout and return it, or the agent's own if it has none."""
        seconds_to_ns("timeout", timeout or 0)
        return self._timeout if timeout is None else timeout

    def _start(self, body: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Start a task that belongs to this worker's rank."""
        task = self._client.tasks.start(body, f"npu_async rank {self._client.process.log.rank} rpc")
        # A result that no one fetches is no error, even if it is an exception.
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        return task

    async def _serve(
        self, function: Callable[..., Any], request: Message, sent: asyncio.Task[None]
    ) -> Any:
        """Run a request's function on this worker, on a stream of its own, once it has arrived."""
        await _outcome(sent, "the caller")
        with (
            self._device.new_stream() as stream,
            torch.inference_mode(False),  # the task has begun with its caller's modes
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
        ):
            args, kwargs = request.open(self._client)
            result = function(self._rank, *args, **kwargs)
            result = await result if inspect.isawaitable(result) else result
        if may_hold_tensors(result):  # even if the stream is idle, since only a wait orders
            await stream.synchronize()
        return result

    async def _respond(self, value: asyncio.Task[Any], caller: str) -> Message:
        """Wait for a result on this worker, and send a copy of it to `caller`."""
        result = await _outcome(value, self.name)
        with self._device.new_stream():
            response = Message(self._client, self.name, caller, False, result)
        await _carry(response)
        return response

    async def _fetch(self, reference: RRef, seconds: float) -> Any:
        """Have a value's owner send it to this worker, and return the copy."""
        owner = reference._owner
        response = owner._start(owner._respond(reference._value, self.name))
        await _wait(response, seconds)
        if not response.cancelled() and (error := response.exception()) is not None:
            raise _as_remote(error, owner.name) from error
        message: Message = await _outcome(response, owner.name)
        return message.open(self._client)

    def __repr__(self) -> str:
        return f"<Rpc {self.name}>"


@final
class RRef(ByReference):
    """A value that stays with its owner. It can be an argument or a result of a call."""

    def __init__(self, creator: Rpc, owner: Rpc, value: asyncio.Task[Any]) -> None:
        self._creator = creator
        self._owner = owner
        self._value = value

    @property
    def owner(self) -> str:
        """The name of the worker that holds the value."""
        return self._owner.name

    async def to_here(self, timeout: float | None = None) -> Any:
        """Return a copy, by the inverse of this rank's map for the owner; on the owner, the value.

        Outside any rank's task, it is fetched to the rank that made the call.
        """
        peers = self._owner._peers.values()
        here = next((rpc for rpc in peers if rpc._client.tasks.is_current()), self._creator)
        if here is self._owner:
            return await _outcome(self._value, self.owner, here._seconds(timeout))
        return await here._fetch(self, here._seconds(timeout))

    def __repr__(self) -> str:
        return f"<RRef on {self.owner}>"


async def _carry(message: Message) -> None:
    """Wait for as long as a message takes to be copied from the device and to travel."""
    await message.ready()
    await asyncio.sleep(_LATENCY + message.nbytes / _BYTES_PER_SECOND)


async def _wait(task: asyncio.Task[Any], seconds: float) -> None:
    """Wait for a task, or raise RPC's timeout error after `seconds`, unless that is 0."""
    done, _ = await asyncio.wait([task], timeout=seconds or None)
    if not done:
        raise RuntimeError(
            f"RPC ran for more than set timeout ({round(seconds * 1000)} ms) "
            "and will now be marked with an error"
        )


async def _outcome(task: asyncio.Task[Any], whose: str, seconds: float = 0) -> Any:
    """Return the result of another rank's task, which is cancelled if that rank dies."""
    await _wait(task, seconds)
    if task.cancelled():
        raise RuntimeError(f"EOF: end of file; the connection to {whose} has closed")
    return task.result()


def _as_remote(error: BaseException, worker: str) -> BaseException:
    """Return the exception that a caller sees for one that was raised on `worker`."""
    text = f"On {worker}:\n{type(error).__name__}: {error}"
    try:
        return type(error)(text)
    except Exception:
        return RuntimeError(text)
