"""Observes one rank's state around each step, and says where damage lies in it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple, Protocol

from msgspec.structs import replace
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from npu_async.checks.damage import ways
from npu_async.checks.damage.exits import Exits
from npu_async.checks.damage.flow import DamageFlow
from npu_async.checks.damage.messages import DamageLeft
from npu_async.checks.damage.stamps import UPDATED
from npu_async.checks.state import parts
from npu_async.checks.state.carried import CarriedTensors
from npu_async.checks.state.holders import HeldPart, Holder, Holders
from npu_async.checks.state.names import parameters_of
from npu_async.checks.state.observations import Moment, Observation, Progress, Reading
from npu_async.checks.state.parts import UNKNOWN, Part
from npu_async.checks.state.schedules import rounded
from npu_async.errors import loggable
from npu_async.events.checks import Damaged, Way

_MAX_FORWARDS = 8  # that are observed between two steps


class FrontDoor(Protocol):
    """Gives what differs between a script's rank and one of the async API."""

    @property
    def rank(self) -> int: ...
    @property
    def attempt(self) -> int: ...
    def now(self) -> int: ...
    def progress(self) -> Progress: ...
    def on_host(self, tensor: Tensor) -> Tensor: ...
    def gradients(self) -> Iterable[tuple[str, Tensor]]: ...
    def random_states(self) -> Mapping[str, object]: ...
    def tell(self, news: Observation | DamageLeft) -> None: ...

    def in_stream_order(self, action: Callable[[], None]) -> None:
        """Run the action once the ops issued so far have run, and never if a fault drops any."""


class _Hit(NamedTuple):
    """Names a damaged tensor of the state."""

    part: Part
    name: str
    way: Way


class StateWatch:
    """Observes one rank's state. The front door calls it as the program gets to each point."""

    def __init__(self, door: FrontDoor, holders: Holders, flow: DamageFlow, exits: Exits) -> None:
        self._door, self._holders, self._flow, self._exits = door, holders, flow, exits
        self.carried: CarriedTensors | None = None  # only where final states are compared
        self._steps = 0
        self._restarts = 0
        self._steps_issued = 0  # since the last restart, which all ranks count alike
        self._is_in_a_step = False  # as far as the device has come
        self._entry: int | None = None  # the module that the forward passes of this step begin in
        self._forwards = 0
        self._saves: set[str | None] = set()  # the lines that have saved since the last step
        # By shapes, the positions of the weights that each optimizer has changed since a restart.
        self._trained: dict[int, set[int]] = {}
        self._training: tuple[int, set[int]] = 0, set()  # the same, for the step under way

    def begin_recovery(self) -> None:
        """Follow, by shapes, which tensors are made from nothing until the next step."""
        self._trained.clear()
        if self._flow.contents.is_by_shapes:
            self._flow.fresh.begin()

    def before_forward(self, module: Module) -> None:
        """Observe all of the state at a step's first forward pass, and buffers at later ones."""
        self._holders.note_forward(module)
        if self._entry in (None, id(module)) and self._forwards < _MAX_FORWARDS:
            is_first = self._entry is None
            self._entry, self._forwards = id(module), self._forwards + 1
            found = self._read()
            buffers = [held for held in found if held.part.kind == "buffers"]
            if not buffers:  # Later passes would have nothing to observe.
                self._forwards = _MAX_FORWARDS
            if is_first or buffers:
                self._observe("forward", found if is_first else buffers)

    def before_inference_step(self) -> None:
        """Tell where damage lies, since a server is often ended with no chance to say so."""
        found = self._read() if self._flow.is_active else []
        progress = self._door.progress()

        def tell() -> None:
            with self._flow.paused():
                damaged = self._damage_in(found, is_the_end=False)
            self._door.tell(Observation("inference", self._door.now(), [], progress, None, damaged))

        self._door.in_stream_order(tell)

    def before_backward(self) -> None:
        """Take a backward pass for a step, in a program that has had no optimizer."""
        if not self._holders.registry.has_had_an_optimizer:
            self._holders.note_step(None)
            found = self._read()
            self._find_carried(found)
            self._observe("backward", found)
            self._begin_interval()

    def before_step(self, optimizer: Optimizer) -> None:
        """Observe the state that the optimizer is about to step from."""
        self._holders.note_step(optimizer)
        found = self._read()
        states = (part for holder, part in found if holder.anchor() is optimizer)
        stepping = next((part.shapes for part in states if part.kind == "optimizer"), None)
        with self._flow.paused():
            shards = (
                parts.local(tensor.grad) for tensor in parameters_of(optimizer) if tensor.is_leaf
            )
            gradients = [self._door.on_host(shard) for shard in shards if shard is not None]
            rates = rounded(group.get("lr") for group in optimizer.param_groups)
            is_by_shapes = self._flow.contents.is_by_shapes
            in_training = parts.positions_in_training(optimizer) if is_by_shapes else set()
        number = next((holder.number for holder, _ in found if holder.anchor() is optimizer), 0)
        # Gradients whose values are unknown are zeros, if there is no rate and no forward pass.
        may_train = any(map(float, rates)) or self._entry is not None
        self._find_carried(found)

        def note_whether_real() -> None:
            # A step with no gradient only makes the optimizer create its state, for a load.
            with self._flow.paused():
                is_known = self._flow.contents.is_known
                are_real = (tensor.any() if is_known(tensor) else may_train for tensor in gradients)
                self._is_in_a_step = not gradients or any(are_real)
            if self._is_in_a_step:
                self._training = number, in_training

        self._observe("step", found, stepping, first=note_whether_real)

    def after_step(self, optimizer: Optimizer) -> None:
        """Observe the state that a step has made."""
        found = self._read()
        self._observe("stepped", found, first=self._prepare_stamping(optimizer, found))
        self._begin_interval()

    def after_save(self, source: str | None) -> None:
        """Observe the state at a save, since a checkpoint may hold one that no step has seen."""
        if source not in self._saves:
            self._saves.add(source)
            self._observe("saved", self._read())
        self._door.in_stream_order(self._tell_of_exits)

    def at_restart(self) -> None:
        """Observe the state before a recovery repairs it.

        A step that the stop has cut in two leaves weights that belong to no step, so those are left
        out.
        """
        found = self._read()
        if self._is_in_a_step:
            found = [held for held in found if held.part.kind == "buffers"]
        self._is_in_a_step = False
        self._restarts, self._steps_issued = self._restarts + 1, 0
        self._flow.stamps.restart()
        self._begin_interval()
        if self.carried is not None:
            self.carried.forget()
        self._flow.restart(self._door.rank)
        self._prepare_observation("restart", found)()
        self.begin_recovery()

    def at_end(self, is_sound: bool) -> list[Reading]:
        """Observe and return the final state.

        A device that is not sound has an error that the log shows, so its state is not told.
        """
        found = self._read(with_the_dead=True)
        self._prepare_observation("end", found if is_sound else None)()
        with self._flow.paused():
            if self.carried is not None:
                self.carried.find_at_end([part for _, part in found])
            return self._readings(found, skips_damage=False)

    def _prepare_stamping(
        self, optimizer: Optimizer, found: list[HeldPart]
    ) -> Callable[[], None] | None:
        """Return a function that stamps the tensors of a step, in a job that runs by shapes."""
        flow = self._flow
        if not flow.contents.is_by_shapes:
            return None
        self._steps_issued += 1
        stamp = 1 + parts.digest((self._door.attempt, self._restarts, self._steps_issued))
        own = (part for holder, part in found if holder.anchor() is optimizer)
        tensors = [tensor for part in own for tensor in part.tensors.values()]
        flow.stamps.promise(tensors, stamp)

        def stamp_if_unknown() -> None:
            if self._is_in_a_step and not all(map(flow.contents.is_known, tensors)):
                number, positions = self._training
                self._trained.setdefault(number, set()).update(positions)
                flow.stamps.put(tensors, stamp)
                flow.stamps.promise(tensors, stamp)

        return stamp_if_unknown

    def _find_carried(self, found: list[HeldPart]) -> None:
        """Find the program's other tensors, and read the new ones once the device is that far."""
        if (carried := self.carried) is None:
            return
        with self._flow.paused():
            new = carried.find([part for _, part in found], self._holders.gradients())

        def read_first_values() -> None:
            with self._flow.paused():
                carried.note_first_values(new)

        if new:
            self._door.in_stream_order(read_first_values)

    def _tell_of_exits(self) -> None:
        if news := self._exits.take_news(self._door.now()):
            self._door.tell(news)

    def _begin_interval(self) -> None:
        """Forget the forward passes and saves of the interval between steps that has ended."""
        self._entry, self._forwards, self._saves = None, 0, set()

    def _read(self, with_the_dead: bool = False) -> list[HeldPart]:
        with self._flow.paused():
            return self._holders.read(with_the_dead)

    def _observe(
        self,
        moment: Moment,
        found: list[HeldPart],
        stepping: int | None = None,
        first: Callable[[], None] | None = None,
    ) -> None:
        """Observe these parts in stream order, unless the device is then at the wrong point.

        A step's two moments count only within a real step, and the others only outside one. `first`
        runs at that point in any case.
        """
        observe = self._prepare_observation(moment, found, stepping)

        def observe_if_due() -> None:
            if first is not None:
                first()
            is_due = self._is_in_a_step == (moment in ("step", "stepped"))
            if moment == "stepped":
                self._is_in_a_step = False
            if is_due:
                observe()

        self._door.in_stream_order(observe_if_due)

    def _prepare_observation(
        self, moment: Moment, found: list[HeldPart] | None, stepping: int | None = None
    ) -> Callable[[], None]:
        """Read what the host has now. Return a function that reads the tensors and tells all."""
        progress = self._door.progress()
        with self._flow.paused():
            gradients = list(self._door.gradients()) if self._flow.marks.by_storage else []
            for _, part in found or ():
                part.digest_host_tensors(self._flow.contents)
            states = {} if moment == "restart" else self._door.random_states()
        random = [
            Reading("random", parts.digest(label), 0, parts.digest(state), label, is_needed=True)
            for label, state in states.items()
        ]

        def observe() -> None:
            with self._flow.paused():
                self._flow.name(gradients)
                readings = self._readings(found or [], skips_damage=True)
                damaged = None if found is None else self._damage_in(found, moment == "end")
            if damaged is not None:
                damaged = replace(damaged, is_by_shapes=self._flow.contents.is_by_shapes)
            now = self._door.now()
            self._door.tell(
                Observation(moment, now, readings + random, progress, stepping, damaged)
            )
            if moment in ("step", "backward"):
                self._flow.fresh.end()
                self._steps += 1
                self._flow.begin_step(self._steps)
            self._tell_of_exits()

        return observe

    def _readings(self, found: list[HeldPart], skips_damage: bool) -> list[Reading]:
        """Return a reading of each part. With `skips_damage`, a damaged one gets no value."""
        digested = []
        for holder, part in sorted(found, key=lambda held: held.holder.is_a_model):
            if part.kind is not None:
                digests = part.digests(self._flow.contents)
                if self.carried is not None:
                    self.carried.note_originals(digests.values())
                self._holders.note_value(holder, part, self._contents_of(part, digests))
                digested.append((holder, part, digests))
        readings = []
        for holder, part, digests in digested:
            aspects = list(self._aspects_of(holder, part, digests))
            if skips_damage and any(map(self._flow.way_to, part.tensors.values())):
                aspects = [replace(reading, value=None) for reading in aspects]
            readings += aspects
        return readings

    def _contents_of(self, part: Part, digests: Mapping[str, int]) -> int:
        """Return a number that changes when a part is written to, and that its copies share."""
        unknown = (part.tensors[name] for name in digests if digests[name] == UNKNOWN)
        return sum(digests.values()) + sum(map(self._flow.stamps.last_write, unknown))

    def _aspects_of(
        self, holder: Holder, part: Part, digests: Mapping[str, int]
    ) -> Iterator[Reading]:
        """Yield the reading of a part's values, and by shapes those of its counts and stamps."""
        assert part.kind is not None
        unknown = part.unknown_tensors(digests)
        value, is_needed = parts.value_of(part, digests), self._holders.is_needed(holder)
        whole = Reading(
            part.kind, part.shapes, holder.number, value, loggable(part.label), is_needed
        )
        if not self._flow.contents.is_by_shapes:
            yield whole
            return
        writes = {self._flow.stamps.last_write(part.tensors[name]) for name in unknown}
        raw = parts.bytes_of(part, digests, self._flow.contents)
        is_updated, is_stamped = UPDATED in writes, min(writes, default=0) > 0
        values = replace(
            whole, unknown=len(unknown), is_updated=is_updated, is_stamped=is_stamped, bytes=raw
        )
        is_stepped = part.kind == "weights" and not holder.is_a_model
        yield self._with_origins(values, part) if is_stepped else values
        if holder.is_a_model:
            return
        if part.kind == "optimizer":
            yield replace(whole, aspect="counts", value=parts.counts_of(part, digests))
        # A right recovery may leave a tensor that has not changed, with the stamp of a later step.
        if is_stamped:
            yield replace(whole, aspect="stamps", value=parts.digest(sorted(writes)))

    def _with_origins(self, reading: Reading, weights: Part) -> Reading:
        """Add which of an optimizer's weights have been trained, and which are fresh."""
        flow, changed = self._flow, self._trained.get(reading.holder, set())
        trained, fresh = [], []
        for position, (name, tensor) in enumerate(weights.tensors.items()):
            # Native code may write the host's weights with no op, and small ones may have values.
            if name in weights.of_the_host or not flow.contents.is_absent(tensor):
                continue
            if flow.fresh.is_random(tensor):
                fresh.append(position)
            elif position in changed and flow.stamps.of(tensor):
                trained.append(position)
        return replace(reading, trained=tuple(trained), fresh=tuple(fresh))

    def _damage_in(self, found: list[HeldPart], is_the_end: bool) -> Damaged | None:
        """Return the most telling damage in these parts, or at the end in nameless tensors."""
        if not self._flow.is_active:
            return None
        flow, rank = self._flow, self._door.rank
        hits: list[_Hit] = []
        for holder, part in found:
            flow.name((loggable(name), tensor) for name, tensor in part.tensors.items())
            if self._holders.is_needed(holder):
                for name, tensor in part.tensors.items():
                    if way := flow.way_to(tensor):
                        hits.append(_Hit(part, loggable(name), way))
        if hits:
            part, name, way = min(hits, key=lambda hit: (hit.part.kind != "weights", len(hit.way)))
            others = len({hit.name for hit in hits}) - 1
            return Damaged(
                rank, self._door.now(), name, way, others, is_compared=part.kind is not None
            )
        nameless = flow.nameless_state(rank, has_a_model=bool(found)) if is_the_end else []
        return Damaged(rank, self._door.now(), None, ways.shortest(nameless)) if nameless else None
