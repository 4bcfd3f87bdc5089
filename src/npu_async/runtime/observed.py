"""What the checks of a rank's state need of its process, behind either front door."""

import abc

import torch
from msgspec.structs import replace

from npu_async.checks.damage.exits import Exits
from npu_async.checks.damage.messages import DamageLeft
from npu_async.checks.state.holders import Holders
from npu_async.checks.state.observations import Observation, Progress, Reading
from npu_async.checks.state.parts import digest
from npu_async.checks.state.watch import FrontDoor, StateWatch
from npu_async.errors import loggable
from npu_async.faults.result import FinalPart, Opening, placed
from npu_async.faults.trial import Trial
from npu_async.hccl.group import Group
from npu_async.runtime.process import Process

_OPENING_STEPS = 2  # by then the first weights, the data and dropout have all had an effect


class ObservedProcess(FrontDoor):
    """Connects a process to the watch on its state. With a `trial`, it records its result."""

    def __init__(
        self, process: Process, holders: Holders, exits: Exits, trial: Trial | None
    ) -> None:
        self.process = process
        self.watch = StateWatch(self, holders, process.job.damage, exits)
        self._trial = trial
        self._openings_left = 0 if process.log.attempt else _OPENING_STEPS
        self._before_restart: dict[Group, int] = {}

    @abc.abstractmethod
    def send(self, news: Observation | DamageLeft) -> None:
        """Pass news to the job's `StateCheck`."""

    @property
    def rank(self) -> int:
        return self.process.log.rank

    @property
    def attempt(self) -> int:
        return self.process.log.attempt

    def now(self) -> int:
        return self.process.job.engine.now()

    def progress(self) -> Progress:
        """Return how far the rank has come in each of its groups.

        This counts from the last restart, since a stop finds the ranks at different calls.
        """
        groups = [group for group in tuple(self.process.groups.values()) if len(group.ranks) > 1]
        collectives = {
            group.name: group.record.collectives - self._before_restart.get(group, 0)
            for group in groups
        }
        has_messages = any(group.record.p2p_calls for group in groups)
        return Progress(collectives, has_messages, torch.initial_seed())

    def tell(self, news: Observation | DamageLeft) -> None:
        """Send news on, and give a trial the digest of the weights at each of the first steps."""
        self.send(news)
        is_a_step = isinstance(news, Observation) and news.moment in ("step", "backward")
        if self._trial is not None and self._openings_left and is_a_step:
            assert isinstance(news, Observation)
            self._openings_left -= 1
            weights = [
                reading.value
                for reading in news.readings
                if reading.kind == "weights" and reading.is_needed and reading.aspect == "values"
            ]
            if None not in weights:
                opening = Opening(
                    self.rank,
                    self._openings_left,
                    news.t_ns,
                    digest(weights),
                    self.process.log.role,
                )
                self._trial.record_opening(opening)

    def end(self) -> None:
        """Check the final state of a program that has ended well, and record it for a trial."""
        is_sound = all(device.is_healthy for device in self.process.devices.values())
        # A stamp counts the steps since a restart, and so is not that of a fault-free run.
        final = [found for found in self.watch.at_end(is_sound) if found.aspect != "stamps"]
        if self._trial is not None:
            parts = [*map(self._final_part, final), *self._carried()]
            self._trial.record_parts(self.rank, parts, self.process.log.role)

    def _final_part(self, reading: Reading) -> FinalPart:
        key = reading.part if reading.aspect == "values" else reading.key
        value = f"{digest((self.rank, key, reading.value)):08x}"
        part = FinalPart(self.rank, value, reading.label, reading.is_needed)
        if reading.kind == "scaler":
            return replace(part, digest=placed(digest((self.rank, key)), value))
        has_tensors = reading.kind in ("weights", "buffers", "optimizer")
        if self.process.job.damage.contents.is_by_shapes and has_tensors and key == reading.part:
            # Two runs can be compared only where they know the same tensors.
            place = digest((self.rank, key, reading.unknown))
            return replace(part, digest=placed(place, value), unknown=reading.unknown)
        return part

    def _carried(self) -> list[FinalPart]:
        """Return a part for each variable that holds device tensors of no module or optimizer."""
        if self.watch.carried is None:
            return []
        parts = []
        with self.process.job.damage.paused():
            for name, shapes, value, is_state in self.watch.carried.final():
                whole = placed(digest((self.rank, name, shapes)), f"{value:08x}")
                parts.append(FinalPart(self.rank, whole, f"`{loggable(name)}`", is_state))
        return parts

    def after_restart(self) -> None:
        """Note that the device has been restarted, and count the collectives anew."""
        self.watch.at_restart()
        groups = self.process.groups.values()
        self._before_restart = {group: group.record.collectives for group in groups}
