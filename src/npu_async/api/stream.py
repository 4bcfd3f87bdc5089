"""Streams, events and launches."""

import contextlib
import contextvars
import functools
import inspect
import types
from collections.abc import Callable, Generator
from typing import Any, Generic, NoReturn, TypeVar, final

import torch
from torch.utils._pytree import tree_leaves
from typing_extensions import Self

from npu_async.api.accesses import AccessRecorder
from npu_async.api.arguments import ByReference, converted, items_in
from npu_async.api.interpreter import Interpreter
from npu_async.api.loans import Loan
from npu_async.api.rank_client import RankClient
from npu_async.api.torch_state import Modes, current_modes, running_with
from npu_async.api.tracking import Tracker
from npu_async.api.unsafe_guard import UnsafeGuard
from npu_async.device.ops import Halted, Op
from npu_async.device.sharing import OTHER_SERVER, bad_handle
from npu_async.errors import loggable
from npu_async.events import inputs
from npu_async.ops.calls import tensors_of
from npu_async.ops.table import row_of
from npu_async.runtime.storage_calls import when_reached
from npu_async.settings.limits import MICROSECOND, MILLISECOND, seconds_to_ns

T = TypeVar("T")
_TORCH_OPS = (types.BuiltinFunctionType, types.MethodDescriptorType)
# Per task, as the current stream is per thread on hardware.
_ENTERED: contextvars.ContextVar[tuple["Stream", ...]] = contextvars.ContextVar(
    "npu_async streams", default=()
)


def current_stream_id(client: RankClient) -> int:
    for stream in reversed(_ENTERED.get()):
        if stream._client is client:
            return stream.id
    return 0


@final
class Event(ByReference):
    """A point in a stream, from `Stream.record_event`."""

    def __init__(
        self, client: RankClient, op_id: int, marker: Op, interprocess: bool = False
    ) -> None:
        self._client = client
        self._id = op_id
        self._marker = marker
        self._interprocess = interprocess

    def _seen_from(self, client: RankClient) -> "Event":
        """Return another rank's own stand-in for this event."""
        call = inputs.WatchEvent(client.next_id())
        foreign, loop = client.call(call), client.process.job.engine.loop

        def tell() -> None:
            if client.process.ended is None:
                client.process.call(inputs.EventReached(target=call.op), foreign)

        def tell_soon() -> None:  # as a program would, once the runtime has settled
            loop.call_soon(tell, context=contextvars.Context())

        owner = self._client.process
        if owner.ended is None or self._marker.state == "completed":
            when_reached(owner, self._marker, tell_soon)
        return Event(client, call.op, foreign)

    def query(self) -> bool:
        """Return whether its stream has reached it."""
        return bool(self._client.poll(inputs.QueryEvent(target=self._id), self._marker))

    async def synchronize(self) -> None:
        """Wait until its stream has reached it."""
        await self._client.wait(inputs.SynchronizeEvent(target=self._id), self._marker)

    async def recorded_time(self) -> int:
        """Return when it was reached, in microseconds on the clock of an ECC error's `time us=`."""
        return await self._time_ns() // MICROSECOND

    async def elapsed_time(self, end: "Event") -> float:
        """Wait for both events, and return the milliseconds between them."""
        start = await self._time_ns()
        return (await end._time_ns() - start) / MILLISECOND

    async def _time_ns(self) -> int:
        await self._client.wait(inputs.SynchronizeEvent(True, target=self._id), self._marker)
        return self._marker.ended_ns


@final
class Launch(Generic[T]):
    """A queued function. Await it for its result, or pass it as an argument to a later launch."""

    _kernel: Op

    def __init__(self, client: RankClient, op_id: int, name: str) -> None:
        self._client = client
        self._id = op_id
        self._name = name
        self._outcome: list[Any] = []  # what it returned, once it has

    def __await__(self) -> Generator[Any, None, T]:
        yield from self._client.wait(inputs.AwaitLaunch(target=self._id), self._kernel).__await__()
        return self._result()

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"the launch of {self._name} cannot be copied or sent; await its result")

    def _result(self) -> T:
        if not self._outcome:
            raise RuntimeError(
                f"the launch of {self._name} has no result: it raised, was dropped by a fault "
                "or a stop, or is still queued on a stream that was not waited for"
            )
        result: T = self._outcome[0]
        return result


def _resolved(argument: Any) -> Any:
    if isinstance(argument, Loan):
        return argument.tensor()
    return argument._result() if isinstance(argument, Launch) else argument


@final
class Stream:
    """Runs what is queued on it in order. `with stream:` makes it this task's current stream."""

    def __init__(self, client: RankClient, tracker: Tracker, stream_id: int) -> None:
        self._client = client
        self._tracker = tracker
        self._id = stream_id

    @property
    def id(self) -> int:
        """Its number on the device, which is 0 for the default stream."""
        return self._id

    def launch(
        self, function: Callable[..., T], /, *args: Any, duration: float = 10e-6, **kwargs: Any
    ) -> Launch[T]:
        """Queue `function(*args, **kwargs)`, to take `duration` emulated seconds.

        It runs with the grad mode and autocast state of this call. Tensors that it returns are on
        the device. If it raises, what was queued after it is withdrawn and the next call raises.
        """
        if not callable(function) or inspect.iscoroutinefunction(function):
            raise TypeError(f"launch needs a plain function and its arguments, not {function!r}")
        name = loggable(str(getattr(function, "__name__", type(function).__name__)))
        bound_to = getattr(function, "__self__", None)
        operands = (bound_to, *args) if isinstance(bound_to, torch.Tensor) else args
        everything = (*operands, *kwargs.values())
        tensors = tensors_of(*everything)
        chained = any(type(item) is Launch for item in items_in(*everything))
        is_a_copy = name.endswith("_") and row_of(name).is_a_copy_in_place
        call = inputs.LaunchCall(
            self._client.next_id(),
            name,
            tuple(map(self._client.describe, tensors)),
            seconds_to_ns("duration", duration),
            opaque=chained or not isinstance(function, _TORCH_OPS),
            copies=len(tensors_of(*operands[:1])) if is_a_copy else 0,
            stream=self._id,
        )
        if any(tensor.block is None for tensor in call.tensors) and not kwargs.get("non_blocking"):
            written = int(bool(call.copies) and operands is args)
            args = (*args[:written], *(converted(arg, self._as_of_now) for arg in args[written:]))
            kwargs = {key: converted(value, self._as_of_now) for key, value in kwargs.items()}
        if self._client.race_watch.is_checking:
            function, args = self._on_loan(call, function, args)

        def run() -> T:
            keywords = {key: converted(value, _resolved) for key, value in kwargs.items()}
            return function(*(converted(arg, _resolved) for arg in args), **keywords)

        self._tracker.before_launch(call.op, tensors)
        launch: Launch[T] = Launch(self._client, call.op, name)
        body = functools.partial(self._execute, call, run, current_modes(), launch._outcome)
        launch._kernel = self._client.call(call, body)
        return launch

    def _on_loan(
        self, call: inputs.LaunchCall, function: Any, args: tuple[Any, ...]
    ) -> tuple[Any, tuple[Any, ...]]:
        """Hold other streams' tensors loosely, so that it shows when the program drops one."""
        if isinstance(function, _TORCH_OPS) and Loan.is_possible(getattr(function, "__self__", 0)):
            function, args = getattr(torch.Tensor, call.name), (function.__self__, *args)
        client = self._client
        return function, tuple(
            client.race_watch.lend(call, arg, client.block_of(arg))
            if Loan.is_possible(arg)
            else arg
            for arg in args
        )

    def _as_of_now(self, argument: Any) -> Any:
        """Copy a host tensor, since hardware has read it by the time that the call returns."""
        on_host = isinstance(argument, torch.Tensor) and self._client.block_of(argument) is None
        if not on_host:
            return argument
        self._client.refuse_overrun("launch", argument)
        return argument.clone()

    def _execute(
        self, call: inputs.LaunchCall, run: Callable[[], Any], modes: Modes, outcome: list[Any]
    ) -> None:
        """Run a launched function on the stream's task, and put its result in `outcome`."""
        client, kernel = self._client, self._client.process.running
        guard = UnsafeGuard(client) if kernel and kernel.guarded else contextlib.nullcontext()
        may_race = client.checks_races or client.race_watch.may_race(call)
        recorder = AccessRecorder(client) if may_race else None
        interpreter = Interpreter(client)
        try:
            with (
                self._tracker.gradients.hiding_unset() if call.opaque else contextlib.nullcontext(),
                running_with(client.tasks.rng, modes),
                self._tracker.settings.as_of(call.op),
                interpreter.applied(),
                guard,
                recorder or contextlib.nullcontext(),
            ):
                result = run()
            if call.opaque:
                with recorder or contextlib.nullcontext():  # it writes the gradients
                    self._tracker.after_launch(self._id)
            # A copy returns its destination, which may be on the host.
            for leaf in () if call.copies else tree_leaves(result):
                if isinstance(leaf, torch.Tensor):
                    is_new = client.block_of(leaf) is None
                    client.adopt(leaf, self._id)
                    if recorder and is_new:
                        recorder.note(leaf, is_written=True)
            if recorder:
                recorder.log(call)
        except Halted:
            raise
        except BaseException as error:  # it is the program's, and must not end the stream's task
            is_bad_index = interpreter.bad_index is error
            client.call_from_kernel(inputs.kernel_error(error, is_bad_index), error)
        else:
            outcome.append(result)

    def record_event(self, *, interprocess: bool = False) -> Event:
        """Mark this point. Other ranks on this server may wait for an `interprocess` event."""
        call = inputs.RecordEvent(self._client.next_id(), stream=self._id)
        return Event(self._client, call.op, self._client.call(call), interprocess)

    def wait_event(self, event: Event) -> None:
        """Hold back what is queued from now on until the event is reached. Returns at once."""
        if not isinstance(event, Event) or not (
            event._client is self._client or event._interprocess
        ):
            raise ValueError("a stream can only wait for an event of its own device")
        if event._client is not self._client:
            if not self._client.shares_a_server_with(event._client):
                raise self._client.process.host.to_exception(bad_handle(OTHER_SERVER))
            event = event._seen_from(self._client)
        self._client.call(inputs.WaitEvent(target=event._id, stream=self._id), event._marker)

    def wait_stream(self, stream: "Stream") -> None:
        """Hold this stream's later ops until the other's present ones are over."""
        self.wait_event(stream.record_event())

    def query(self) -> bool:
        """Return whether all that was queued on it is over."""
        return bool(self._client.poll(inputs.QueryStream(stream=self._id)))

    async def synchronize(self) -> None:
        """Wait for all that was queued on it, and raise the device's error if it has one."""
        await self._client.wait(inputs.Synchronize(stream=self._id))

    def __enter__(self) -> Self:
        _ENTERED.set((*_ENTERED.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        _ENTERED.set(_ENTERED.get()[:-1])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and (other._client, other._id) == (self._client, self._id)

    def __hash__(self) -> int:
        return hash((self._client, self._id))

    def __repr__(self) -> str:
        return f"<Stream {self._id} of rank {self._client.process.log.rank}>"
