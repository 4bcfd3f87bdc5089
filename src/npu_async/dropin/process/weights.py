"""In a job with faults, logs what `explain` needs to tell whether the weights came out right."""

import contextlib
import threading
from collections.abc import Callable, Iterator

import torch
from torch.utils._pytree import tree_leaves

from npu_async.checks.damage import DamageTrail, Used, checksums
from npu_async.device.ops import Op
from npu_async.dropin.native.load import native
from npu_async.dropin.process.bridge import Bridge
from npu_async.dropin.process.trained import (
    Optimizers,
    Tensors,
    Trained,
    device_tensors,
    has_bytes,
    on_host,
)
from npu_async.events.inputs import Weights
from npu_async.events.source import calling_line
from npu_async.faults.fault import ALWAYS_DAMAGING

_FIRST_STEPS = 4  # are logged, and then each power of two


class WeightsWatch:
    """The program's threads call it. A step's tensors are read on the core's, in stream order."""

    def __init__(self, bridge: Bridge, optimizers: Optimizers) -> None:
        self._bridge, self._process = bridge, bridge.process
        self._optimizers = optimizers
        self._trail = DamageTrail(self._process.injector.damaged)
        self._restarts_seen: dict[str, int] = {}
        self._lasts: dict[str, tuple[int, Weights]] = {}  # with the restarts before each
        self._lock = threading.Lock()
        self._in_step: list[Used] = []
        self._unconfirmed: list[tuple[list[Used], Op | None]] = []  # with each step's last op
        waiting = self._process.job.plan.waiting.values()
        faults = (armed.fault for of_rank in waiting for armed in of_rank)
        self._may_be_damaged = any(each.target or each.kind in ALWAYS_DAMAGING for each in faults)

    def around_step(
        self, optimizer: torch.optim.Optimizer, trained: Trained, names: Callable[[], list[str]]
    ) -> Callable[[int], contextlib.AbstractContextManager[None]]:
        name, step, restarts = trained.name or "", trained.steps, self._process.restarts
        if restarts:
            is_logged = self._restarts_seen.get(name) != restarts
            self._restarts_seen[name] = restarts
        else:
            is_logged = step <= _FIRST_STEPS or step.bit_count() == 1
        tensors = device_tensors(optimizer)
        event = Weights(name, "resumed" if restarts else "step", step, {})
        event.names = tuple(names()) if step == 1 else ()
        used = self._in_step = []

        @contextlib.contextmanager
        def around(op: int) -> Iterator[None]:
            event.checksums, event.inside = self._note_state(name, tensors), op
            self._lasts[name] = restarts, Weights(name, "last", step, event.checksums)
            if is_logged and tensors:
                self._process.call(event)
            yield
            used.extend(self._trail.about_to_use(name, tensors, bool(restarts)))

        return around

    def after_step(self, index: int | None) -> None:
        """The step counts once its last op has run, which a stop may prevent."""
        device = self._process.devices.get(-1 if index is None else index)
        if self._may_be_damaged and device is not None and device.is_healthy:
            stream = device.streams[native.current_stream(device.index)]
            self._unconfirmed.append((self._in_step, stream.unfinished()))

    def check_checkpoint(self, value: object) -> None:
        if self._process.injector.damaged:
            leaves = (each for each in tree_leaves(value) if isinstance(each, torch.Tensor))
            saved = list(map(on_host, filter(has_bytes, leaves)))
            for each in self._optimizers.final():
                self._note_state(each.name or "", each.tensors()[1])
            for kept in self._trail.kept_in("checkpoint", saved):
                kept.source = calling_line()
                self._bridge.call(kept)

    def at_end(self) -> None:
        if not all(device.is_healthy for device in self._process.devices.values()):
            return  # the log shows that already
        for restarts, last in tuple(self._lasts.values()):
            if restarts == self._process.restarts:
                self._bridge.call(last)
        parameters: list[torch.Tensor] = []
        for each in self._optimizers.final():
            own, tensors = each.tensors()
            parameters += own
            tensors = {key: tensors[key] for key in tensors if not key.endswith(".grad")}
            sums = self._note_state(each.name or "", tensors)
            self._bridge.call(Weights(each.name or "", "end", each.steps, sums))
        for kept in self._trail.kept_in("weights", parameters):
            self._bridge.call(kept)

    def _note_state(self, optimizer: str, tensors: Tensors) -> dict[str, int]:
        sums = checksums(tensors)
        with self._lock:
            while self._unconfirmed and ((last := self._unconfirmed[0][1]) is None or last.done):
                used, _ = self._unconfirmed.pop(0)
                if last is None or last.state == "completed":
                    self._trail.note_used(used)
            self._trail.note_state(optimizer, sums)
        return sums
