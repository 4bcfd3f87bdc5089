"""A long-lived task with a queue, and a way to be told that something has happened."""

import asyncio
from typing import Generic, TypeVar

from npu_async.engine.engine import HOST_LAG, Engine, Timer, wake

T = TypeVar("T")


class Actor:
    """A task that handles its messages one at a time, in order.

    It starts with the first message.
    """

    lag = 0  # how long its own messages take
    sleeps_on = False  # whether to ask `can_wait`

    def __init__(self, engine: Engine, name: str) -> None:
        self.engine = engine
        self._name = f"npu_async {name}"
        self._inbox: list[object] | None = None  # an empty deque is 14 times its size
        self._wake: asyncio.Future[None] | None = None
        self._closed = False

    def handle(self, message: object) -> None:
        """Act on one message. Each kind of actor defines this."""
        raise NotImplementedError

    def send(self, message: object) -> None:
        """Send a message to this actor. It arrives after the sender's lag."""
        engine = self.engine
        if engine.lag:
            engine.send_at(engine.now() + engine.lag, self, message)
        else:
            self.deliver(message)

    def send_at(self, when: int, message: object) -> Timer:
        return self.engine.send_at(when, self, message)

    def send_after(self, delay: int | None, message: object) -> Timer | None:
        """Send a message that arrives after `delay`, or never if that is None."""
        return None if delay is None else self.send_at(self.engine.now() + delay, message)

    def deliver(self, message: object) -> None:
        """Put a message in the queue now, and start or wake the task."""
        if self._closed:
            return
        if self._inbox is None:
            self._inbox = []
            self.engine.spawn(self._serve(self._inbox), self._name, self.close)
        self._inbox.append(message)
        if (asleep := self._wake) is not None and not (self.sleeps_on and self.can_wait(message)):
            self._wake = None
            wake(asleep)

    def can_wait(self, message: object) -> bool:
        """Return whether the message may lie in the queue until something else wakes the task."""
        return False

    def close(self) -> None:
        """Take no more messages, and end once those in the queue are handled."""
        self._closed = True
        wake(self._wake)
        self._wake = None

    async def _serve(self, inbox: list[object]) -> None:
        """Handle the queued messages and sleep until more come, until the actor is closed."""
        engine = self.engine
        while True:
            engine.lag = self.lag
            try:
                for message in inbox:  # also those that come meanwhile
                    self.handle(message)
            finally:
                message = None
                inbox.clear()
                engine.lag = HOST_LAG
            if self._closed:
                return
            self._wake = asyncio.Future(loop=engine.loop)
            await self._wake


class Signal:
    """Something that happens once, and then sends each subscriber the message that it left."""

    __slots__ = ("_subscribers", "done")

    def __init__(self) -> None:
        self.done = False
        self._subscribers: tuple[tuple[Actor, object], ...] = ()

    def subscribe(self, actor: Actor, message: object) -> None:
        """Have `message` sent to `actor` when the signal is set."""
        self._subscribers += ((actor, message),)

    def set(self) -> None:
        self.done = True
        subscribers, self._subscribers = self._subscribers, ()
        for actor, message in subscribers:
            actor.send(message)


class Answer(Signal, Generic[T]):
    """A signal that brings a value: how a task replies to a message."""

    __slots__ = ("value",)

    def __init__(self) -> None:
        super().__init__()
        self.value: T | None = None

    def give(self, value: T | None) -> None:
        """Store the reply, and tell the subscribers."""
        self.value = value
        self.set()


def next_tick(origin: int, period: int, earliest: int) -> int:
    """Return the first `origin + n * period`, with n of 1 or more, from `earliest` on."""
    periods_rounded_up = (earliest - origin + period - 1) // period
    return origin + max(1, periods_rounded_up) * period
