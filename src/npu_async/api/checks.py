"""The async API's side of the checks of damage and of what a recovery restores."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from npu_async import patches
from npu_async.api.following import following_ops
from npu_async.api.rank import Rank
from npu_async.checks.damage.exits import Exits
from npu_async.checks.damage.messages import DamageLeft
from npu_async.checks.flaws import flaws_in
from npu_async.checks.state import hooks
from npu_async.checks.state.holders import Holders
from npu_async.checks.state.observations import Observation
from npu_async.checks.state.restores import StateCheck
from npu_async.checks.state.saves import SaveWatch
from npu_async.checks.state.watch import StateWatch
from npu_async.errors import RunError
from npu_async.events.checks import Checks
from npu_async.faults.fault import Fault, does_damage
from npu_async.faults.trial import Trial
from npu_async.runtime.job import Job
from npu_async.runtime.observed import ObservedProcess
from npu_async.runtime.training import is_inner_step, named_tensors


class _RankObserver(ObservedProcess):
    """Shows one rank's state to the checks.

    Its hooks run within the rank's launches, and so are in stream order already.
    """

    def __init__(self, rank: Rank, check: StateCheck, exits: Exits, trial: Trial | None) -> None:
        self._check, self._registry = check, rank._tracker.registry
        super().__init__(rank._client.process, Holders(self._registry, self.on_host), exits, trial)
        if steps := self.process.injector.steps:
            check.begin_late(self.rank, self.process.log.attempt, steps)

    def on_host(self, tensor: Tensor) -> Tensor:
        return tensor.data

    def gradients(self) -> Iterable[tuple[str, Tensor]]:
        named = named_tensors(self._registry.modules, self._registry.optimizers)
        return [(found.name, found.tensor) for found in named if found.label == "grad"]

    def random_states(self) -> Mapping[str, object]:
        is_in_a_launch = self.process.running is not None
        state = torch.get_rng_state().numpy().tobytes()
        return {"the random state of torch": state} if is_in_a_launch else {}

    def send(self, news: Observation | DamageLeft) -> None:
        self._check.see(self.rank, self.process.log.attempt, news)

    def in_stream_order(self, action: Callable[[], None]) -> None:
        action()


class ClusterChecks:
    """Runs the checks of one cluster.

    Its hooks are in place for every cluster, so that a program meets the same torch with and
    without faults. They pass straight through until there is a fault, or the result is wanted.
    """

    def __init__(
        self,
        job: Job,
        ranks: Sequence[Rank],
        unchecked: tuple[str, ...],
        trial: Trial | None,
    ) -> None:
        """Keep `ranks`, which has each rank's latest process, also after a respawn."""
        self._job, self._ranks = job, ranks
        self._cleanup = contextlib.ExitStack()
        self._trial = trial
        self._check = StateCheck(unchecked)
        self._exits = Exits(job.damage)
        self._observers: dict[Rank, _RankObserver] = {}
        self._is_watching = self._follows_ops = self._is_closed = False
        self._cleanup.enter_context(hooks.in_place())
        for moment, hook in (("pre", self._before_step), ("post", self._after_step)):
            register = f"torch.optim.optimizer:register_optimizer_step_{moment}_hook"
            self._cleanup.enter_context(patches.call(register, hook))
        if trial is not None:
            self._watch_steps()

    def prepare_for(self, fault: Fault) -> None:
        """Start the checks that a fault calls for.

        If it damages memory, ops are followed from now on, since it may fire within any of them.
        """
        if self._is_closed:
            return
        self._watch_steps()
        if does_damage(fault) and not self._follows_ops:
            self._follows_ops, flow = True, self._job.damage
            self._cleanup.enter_context(following_ops(self._job, self._exits))
            saves = SaveWatch(flow, self._exits, lambda tensor: tensor, lambda _: None)
            self._cleanup.enter_context(saves.watching())

    def note_fault(self) -> None:
        """Tell the check of the job's state that a fault has fired."""
        self._check.note_fault()

    def after_restart(self, rank: Rank) -> None:
        """Tell a rank's observer, if it has one, that its device has been restarted."""
        if rank in self._observers:
            self._observers[rank].after_restart()

    def close(self) -> None:
        self._is_closed = True
        self._cleanup.close()

    def conclude(self, has_ended_well: bool) -> Checks | None:
        """Check each rank's final state. Return the outcome, or None if nothing was watched."""
        if not self._is_watching:
            return None
        has_damage = self._job.damage.is_active
        if has_ended_well:
            for rank in self._ranks:
                if not rank.alive:
                    self._check.forget(rank.index)
                elif has_damage or rank._tracker.registry.modules:
                    self._observer_of(rank).end()
        if news := self._exits.take_news(self._job.engine.now()):
            self._check.note_exits(news)
        return self._check.conclude(has_ended_well)

    def _watch_steps(self) -> None:
        """Read the state at each forward pass and each step from now on."""
        if not self._is_watching:
            self._is_watching = True
            self._cleanup.enter_context(hooks.before_forwards(self._before_forward))

    def _running_watch(self) -> StateWatch | None:
        """Return the watch of the rank whose launch is running, if one is and it is watched."""
        kernel = self._job.running
        if kernel is None or not self._is_watching:
            return None
        return self._observer_of(self._ranks[kernel.log.rank]).watch

    def _observer_of(self, rank: Rank) -> _RankObserver:
        if rank not in self._observers:
            self._observers[rank] = _RankObserver(rank, self._check, self._exits, self._trial)
        return self._observers[rank]

    def _before_forward(self, module: torch.nn.Module, _: object) -> None:
        if watch := self._running_watch():
            watch.before_forward(module)

    def _before_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if (watch := self._running_watch()) and not is_inner_step():
            watch.before_step(optimizer)

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if (watch := self._running_watch()) and not is_inner_step():
            watch.after_step(optimizer)


def raise_corruption(checks: Checks | None) -> None:
    """Raise `RunError` if the checks have found a flaw in the job's state."""
    if checks is not None and (flaws := flaws_in(checks)):
        lines = (line for flaw in flaws for line in (flaw.summary, *flaw.details))
        raise RunError("the state is corrupted: " + "\n  ".join(lines))
