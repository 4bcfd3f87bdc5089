"""Watches a script's modules and optimizers: for `target=` and `step=`, and to check its state."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from npu_async import patches
from npu_async.checks.silent_corruption import SilentCheck
from npu_async.checks.state import hooks
from npu_async.checks.state.registry import Registry
from npu_async.dropin.environment import is_shapes_only
from npu_async.dropin.native import rules
from npu_async.dropin.native.load import native
from npu_async.dropin.notes import note
from npu_async.dropin.process.inference import InferenceSteps
from npu_async.errors import Failure
from npu_async.events.inputs import InferenceStep, Phase
from npu_async.faults.trial import Trial
from npu_async.runtime.training import Located, Named, is_inner_step, named_tensors

if TYPE_CHECKING:
    from npu_async.checks.state.holders import Holders
    from npu_async.checks.state.saves import SaveWatch
    from npu_async.dropin.process.observer import ScriptObserver
    from npu_async.dropin.process.session import Session


class TrainingWatch:
    """Finds a script's modules and optimizers, and reports its steps.

    Models exist before the runtime does, so this watches from the import of torch_npu on.
    """

    def __init__(self) -> None:
        self._session: Session | None = None
        self._silent_check: SilentCheck | None = None
        self.registry = Registry()
        self._trial: Trial | None = None
        # Only in a job that has faults, or whose result is wanted.
        self._holders: Holders | None = None
        self._observer: ScriptObserver | None = None
        self._saves: SaveWatch | None = None
        self._inference = InferenceSteps(self._begin_inference_step)
        self._has_trained = False
        self._hooks = contextlib.ExitStack()  # never closed, since they last as long as the process

    def watch(self) -> None:
        """Put in every patch, so that a program meets the same torch with and without faults."""
        self._watch_births()
        self._watch_deaths()
        self._hooks.enter_context(hooks.in_place())
        patches.wrap("torch.autograd:backward", _calling_first(self._before_backward))
        patches.wrap("torch.optim:Optimizer.zero_grad", _calling_first(self._before_zero_grad))
        patches.call("torch.optim.optimizer:register_optimizer_step_pre_hook", self._before_step)
        patches.call("torch.optim.optimizer:register_optimizer_step_post_hook", self._after_step)
        if is_shapes_only():
            hooks.carry_in_pickles()

    def use(self, session: "Session") -> None:
        """Begin to report to the session, and to check the state if anything depends on that."""
        self._session, self._trial = session, Trial.wanting_a_result()
        if session.has_faults or self._trial:
            self._begin_checks(session)

    def after_fork(self) -> None:
        """Leave the job in a forked child, which may still write a checkpoint of host tensors."""
        if self._observer is not None and self._saves is not None:
            self._saves.flow.after_fork()
            self._saves.after_save = self._observer.tell_of_saves_in_a_child
        self._session = None
        self.close()

    def after_restart(self) -> None:
        """Tell the checks that the device has been restarted."""
        if self._observer is not None:
            self._observer.after_restart()

    def before_replay(self, graph: int) -> None:
        """Count a graph's replay as a forward pass, for a process that has no optimizer."""
        if self._observer is not None:
            self._inference.before_replay(graph)

    def at_end(self) -> None:
        """Check and record the final state, once the program has ended with no exception."""
        if self._session is not None and self._observer is not None:
            self._session.bridge.do(self._observer.end)
            if self._trial is not None and self._holders is not None:
                flow = self._session.process.job.damage
                with flow.paused():
                    parameters = self._holders.final_parameters()
                    if all(map(flow.contents.is_known, parameters)):
                        self._trial.record_parameters(self._observer.rank, parameters)

    def close(self) -> None:
        """Stop the checks, since no op may call into Python while that shuts down."""
        self._holders = self._observer = None
        native.follow_damage(False)

    def tensors(self) -> Iterator[Located]:
        """Yield the block, label and place in the block of each tensor that a fault can target."""
        for found in self._named_tensors():
            if native.block_of(found.tensor) is not None:
                block, start = native.place_of(found.tensor.untyped_storage())
                yield block, found.label, found.extent(start)

    def _named_tensors(self, with_wrappers: bool = True) -> Iterator[Named]:
        optimizers = self.registry.optimizers
        # Sharding optimizers wrap torch's, and keep the gradients. No hook tells of them.
        wrappers = gc.get_referrers(*optimizers) if optimizers and with_wrappers else []
        return named_tensors(self.registry.modules, optimizers, wrappers)

    def _begin_checks(self, session: "Session") -> None:
        from npu_async.checks.state.holders import Holders
        from npu_async.checks.state.pickles import PickleWatch
        from npu_async.checks.state.saves import SaveWatch
        from npu_async.dropin.process.damage import on_host
        from npu_async.dropin.process.observer import ScriptObserver

        self._holders = Holders(self.registry, on_host)
        named = functools.partial(self._named_tensors, with_wrappers=False)
        observer = ScriptObserver(session.bridge, session.send, self._holders, named, self._trial)
        self._observer, flow = observer, session.process.job.damage
        self._saves = SaveWatch(flow, observer.exits, on_host, observer.watch.after_save)
        self._hooks.enter_context(hooks.carrying(PickleWatch(observer, flow, observer.exits)))
        self._hooks.enter_context(self._saves.watching())
        self._hooks.enter_context(hooks.before_forwards(self._before_forward))
        observer.note_whether_training(self._has_trained)

    def _note_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        self.registry.add_optimizer(optimizer)
        self._note_training()

    def _note_training(self) -> None:
        """Stop taking this process for one that only infers."""
        if not self._has_trained:
            self._has_trained = True
            self._inference.stop()
            if self._observer is not None:
                self._observer.note_whether_training(True)

    def _begin_inference_step(self) -> None:
        if self._session is not None and self._observer is not None:
            self._observer.watch.before_inference_step()
            self._session.call(InferenceStep())

    def _watch_births(self) -> None:
        """Enter each new module, optimizer, scheduler and scaler in the registry."""
        registry = self.registry

        def note_module(module: torch.nn.Module, *_: object) -> None:
            registry.add_module(module)

        def new_scheduler(kind: type[LRScheduler], *_: object, **__: object) -> LRScheduler:
            scheduler = object.__new__(kind)
            registry.add_scheduler(scheduler)
            return scheduler

        for member in ("parameter", "buffer", "module"):
            register = f"torch.nn.modules.module:register_module_{member}_registration_hook"
            patches.call(register, note_module)
        patches.wrap("torch.nn:Module.__setstate__", _calling_first(registry.add_module))
        patches.wrap("torch.optim:Optimizer.__init__", _calling_first(self._note_optimizer))
        patches.wrap("torch.amp:GradScaler.__init__", _calling_first(registry.add_scaler))
        patches.assign("torch.optim.lr_scheduler:LRScheduler.__new__", staticmethod(new_scheduler))

    def _watch_deaths(self) -> None:
        """Let the checks keep the tensors of a module, optimizer or scaler that is being freed."""

        @hooks.never_compiled
        def note_death(dying: Any) -> None:
            if self._session is not None:
                self._session.holders.note_death(dying)
            if self._holders is not None and self._session is not None:
                with self._session.process.job.damage.paused():
                    self._holders.note_death(dying)

        patches.assign("torch.nn:Module.__del__", note_death)
        patches.assign("torch.optim:Optimizer.__del__", note_death)
        patches.assign("torch.amp:GradScaler.__del__", note_death)

    def _before_forward(self, module: torch.nn.Module, _: object) -> None:
        if self._observer is not None and self._is_capturing():
            self._inference.end_step()
        elif self._observer is not None:
            self._observer.watch.before_forward(module)
            self._inference.before_forward(module)

    def _before_backward(self, _: object) -> None:
        if not torch.compiler.is_compiling():
            self._note_training()
        if self._session is not None and not torch.compiler.is_compiling():
            self._session.holders.before_backward()
        if self._observer is not None and not (
            torch.compiler.is_compiling() or self._is_capturing()
        ):
            self._observer.watch.before_backward()
            self._log_phase("backward")

    def _before_zero_grad(self, _: object) -> None:
        if self._session is not None:
            self._session.holders.before_zero_grad()

    def _before_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if self._session is None or torch.compiler.is_compiling():
            return
        self._note_optimizer(optimizer)
        if self._is_capturing():  # Nothing runs, so there is no state to check.
            if not is_inner_step():
                self._session.launches.step(_device_of(optimizer))
            return
        if not is_inner_step():
            if self._observer is not None:
                self._observer.watch.before_step(optimizer)
            if (fold_watch := self._session.groups.fold_watch) is not None:
                fold_watch.before_step()
            self._session.launches.step(_device_of(optimizer))
            self._session.op_times.before_step(optimizer)
        self._session.holders.before_step(optimizer)
        self._check_silently(optimizer)

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if not torch.compiler.is_compiling() and self._is_capturing():
            return
        if self._observer is not None and not torch.compiler.is_compiling() and not is_inner_step():
            self._observer.watch.after_step(optimizer)
            self._log_phase("forward")
        if self._session is not None and not torch.compiler.is_compiling():
            self._session.holders.after_step(optimizer)

    def _is_capturing(self) -> bool:
        return self._session is not None and self._session.graphs.is_capturing()

    def _check_silently(self, optimizer: torch.optim.Optimizer) -> None:
        """Run torch_npu's check for silent corruption of gradients, if it is turned on."""
        if self._silent_check is None:
            self._silent_check = SilentCheck(
                *rules.setting("NPU_ASD_ENABLE", "NPU_ASD_CONFIG").silent_check
            )
        if self._silent_check.is_on:
            try:
                self._silent_check.inspect(optimizer, note)
            except Failure as failure:
                raise rules.to_exception(failure) from None

    def _log_phase(self, phase: str) -> None:
        """Log that the forward or backward pass begins, which only a trial needs to know."""
        if self._trial and self._session is not None:
            self._session.call(Phase(phase))


def _calling_first(note: Callable[[Any], None]) -> Callable[[Any], Any]:
    """Return a decorator that gives `note` the first argument of each call, before the call."""

    def decorate(plain: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(plain)
        def note_and_call(*args: Any, **options: Any) -> Any:
            note(args[0] if args else None)
            return plain(*args, **options)

        return hooks.never_compiled(note_and_call)

    return decorate


def _device_of(optimizer: torch.optim.Optimizer) -> int | None:
    """Return the index of the first NPU that has one of the optimizer's parameters."""
    devices = (tensor.device for group in optimizer.param_groups for tensor in group["params"])
    return next((device.index for device in devices if device.type == "npu"), None)
