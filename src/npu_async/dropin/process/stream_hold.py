"""Keeps a stream from starting what is queued on it, by calls that a replay makes too."""

from npu_async.dropin.native.load import native
from npu_async.events import inputs
from npu_async.runtime.process import Process


class StreamHold:
    """Holds a stream from its making until its release. Only the core's thread may use it."""

    def __init__(self, process: Process, device: int | None, stream: int | None) -> None:
        self._process = process
        self._watch = watch = inputs.WatchEvent(native.new_handle(), device=device)
        self._event = process.call(watch)
        process.call(inputs.WaitEvent(target=watch.op, device=device, stream=stream), self._event)

    def release(self) -> None:
        if self._process.ended is None:
            reached = inputs.EventReached(target=self._watch.op, device=self._watch.device)
            self._process.call(reached, self._event)
