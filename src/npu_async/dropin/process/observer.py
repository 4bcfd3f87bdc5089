"""A script's side of the checks of its state: stream order, and the way to the coordinator."""

import random
from collections.abc import Callable, Iterable, Mapping

import numpy
import torch
from torch import Tensor

from npu_async.checks.damage.exits import Exits
from npu_async.checks.damage.marks import has_bytes
from npu_async.checks.damage.messages import DamageLeft
from npu_async.checks.state.carried import CarriedTensors
from npu_async.checks.state.holders import Holders
from npu_async.checks.state.observations import Observation
from npu_async.checks.state.parts import digest, digest_of_tensor
from npu_async.dropin.job import wire
from npu_async.dropin.job.connection import tell_job
from npu_async.dropin.native.load import native
from npu_async.dropin.process.bridge import Bridge
from npu_async.dropin.process.damage import DamageHooks, on_host
from npu_async.events.source import calling_line
from npu_async.faults.result import Download
from npu_async.faults.trial import Trial
from npu_async.runtime.observed import ObservedProcess
from npu_async.runtime.training import Named


class ScriptObserver(ObservedProcess):
    """Shows a script's state to the checks.

    The program's threads call it. Tensors are read on the core's.
    """

    def __init__(
        self,
        bridge: Bridge,
        send: Callable[[wire.FromProcess], None],
        holders: Holders,
        named_tensors: Callable[[], Iterable[Named]],
        trial: Trial | None,
    ) -> None:
        self.exits = Exits(bridge.process.job.damage)
        super().__init__(bridge.process, holders, self.exits, trial)
        self._bridge, self._send, self._named_tensors = bridge, send, named_tensors
        self._hooks = DamageHooks(bridge, self.exits)
        if self.attempt:
            self.watch.begin_recovery()
        if trial is not None:
            self.watch.carried = CarriedTensors(on_host, bridge.process.job.damage.contents)

    def note_whether_training(self, is_training: bool) -> None:
        """Give a trial the process's downloads, which are the result of a job that never trains."""
        if self._trial is None or self.process.job.run.shapes_only:
            return
        self._hooks.watch_downloads(None if is_training else self._record_download)
        if is_training:
            self._trial.record_training()

    def _record_download(self, tensor: Tensor) -> None:
        assert self._trial is not None
        flow = self.process.job.damage
        with flow.paused():
            value = digest(
                (tensor.dtype, tuple(tensor.shape), digest_of_tensor(tensor, flow.contents))
            )
        self._trial.record_download(Download(f"{value:08x}", self.now(), calling_line()))

    def gradients(self) -> Iterable[tuple[str, Tensor]]:
        named = (found for found in self._named_tensors() if found.label == "grad")
        return [(found.name, on_host(found.tensor)) for found in named if has_bytes(found.tensor)]

    def on_host(self, tensor: Tensor) -> Tensor:
        return on_host(tensor)

    def random_states(self) -> Mapping[str, object]:
        device = native.default_generator(self.process.log.device)
        _, numbers, position, *_ = numpy.random.get_state()
        states: dict[str, object] = {
            "the random state of torch on the CPU": torch.get_rng_state().numpy().tobytes(),
            "the random state of NumPy": (bytes(numbers), position),  # type: ignore[arg-type]
            "the random state of Python": hash(random.getstate()[1]),
        }
        if device.get_offset():  # or else it has only been seeded
            states["the random state of the NPU"] = device.get_state().tolist()
        return states

    def send(self, news: Observation | DamageLeft) -> None:
        self._send(wire.StateNews(news))
        self._hooks.rest_if_clean()

    def tell_of_saves_in_a_child(self, _source: str | None) -> None:
        """Report damaged files from a forked child, which has no session of its own."""
        if news := self.exits.take_news(self.now()):
            tell_job(wire.StateNews(news, self.process.log.world))

    def in_stream_order(self, action: Callable[[], None]) -> None:
        """Run the action after the stream's last op. An op of its own would move the faults."""
        index = self.process.log.device
        stream = native.current_stream(index)

        def run_or_attach() -> None:
            device = self.process.devices.get(index)
            last = device.streams[stream].last if device else None
            if last is not None and not last.done:
                last.on_completion += (action,)
            elif last is None or last.state == "completed" or (device and device.is_healthy):
                action()

        if not self._bridge.closed:
            self._bridge.do(run_or_attach)
