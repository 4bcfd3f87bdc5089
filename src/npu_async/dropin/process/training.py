"""Watches a script's modules and optimizers: for `target=` and `step=`, and to check its state."""

import contextlib
import functools
import gc
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.modules import module as modules
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from npu_async.checks.silent_corruption import SilentCheck
from npu_async.checks.state.registry import Registry
from npu_async.dropin import environment
from npu_async.dropin.native import rules
from npu_async.dropin.native.load import native
from npu_async.errors import Failure
from npu_async.events.inputs import Phase
from npu_async.faults.trial import Trial
from npu_async.runtime.training import Located, Named, is_inner_step, named_tensors

if TYPE_CHECKING:
    from npu_async.checks.state.holders import Holders
    from npu_async.checks.state.saves import SaveWatch
    from npu_async.dropin.process.observer import ScriptObserver
    from npu_async.dropin.process.session import Session


class TrainingWatch:
    """Models exist before the runtime does, so this watches from the import of torch_npu on."""

    def __init__(self) -> None:
        self._session: Session | None = None
        self._silent_check: SilentCheck | None = None
        self._registry = Registry()
        self._trial: Trial | None = None
        # Only in a job that has faults, or whose result is wanted.
        self._holders: Holders | None = None
        self._observer: ScriptObserver | None = None
        self._saves: SaveWatch | None = None
        self._patches = contextlib.ExitStack()
        self._is_checked = False

    def watch(self) -> None:
        def note(module: torch.nn.Module, *_: object) -> None:
            self._registry.add_module(module)

        modules.register_module_parameter_registration_hook(note)
        modules.register_module_module_registration_hook(note)  # a copy registers no parameter
        register_optimizer_step_pre_hook(self._before_step)
        self._is_checked = bool(os.environ.get(environment.HAS_FAULTS) or Trial.wanting_a_result())
        if self._is_checked:
            modules.register_module_buffer_registration_hook(note)
            self._watch_lifetimes()

    def use(self, session: "Session") -> None:
        self._session, self._trial = session, Trial.wanting_a_result()
        if self._is_checked and (session.has_faults or self._trial):
            self._begin_checks(session)

    def after_fork(self) -> None:
        """A child has no part in the job, but may write a checkpoint of the host's tensors."""
        if self._observer is not None and self._saves is not None:
            self._saves.flow.after_fork()
            self._saves.after_save = self._observer.tell_of_saves_in_a_child
        self._session = None
        self.close()

    def at_end(self) -> None:
        """The program has ended with no exception."""
        if self._session is not None and self._observer is not None:
            self._session.bridge.do(self._observer.end)
            if self._trial is not None and self._holders is not None:
                with self._session.process.job.damage.paused():
                    parameters = self._holders.final_parameters()
                    self._trial.record(f"rank {self._observer.rank}", parameters)

    def close(self) -> None:
        """No op may call into Python while that shuts down."""
        self._holders = self._observer = None
        native.follow_damage(False)

    def tensors(self) -> Iterator[Located]:
        """Each one's block, label and place in the block."""
        for found in self._named_tensors():
            if native.block_of(found.tensor) is not None:
                block, start = native.place_of(found.tensor.untyped_storage())
                yield block, found.label, found.extent(start)

    def _named_tensors(self, with_wrappers: bool = True) -> Iterator[Named]:
        optimizers = self._registry.optimizers
        # Sharding optimizers wrap torch's, and keep the gradients. No hook tells of them.
        wrappers = gc.get_referrers(*optimizers) if optimizers and with_wrappers else []
        return named_tensors(self._registry.modules, optimizers, wrappers)

    def _begin_checks(self, session: "Session") -> None:
        from npu_async.checks.state.holders import Holders
        from npu_async.checks.state.saves import SaveWatch
        from npu_async.dropin.process.damage import on_host
        from npu_async.dropin.process.observer import ScriptObserver

        self._holders = Holders(self._registry, on_host)
        named = functools.partial(self._named_tensors, with_wrappers=False)
        observer = ScriptObserver(session.bridge, session.send, self._holders, named, self._trial)
        self._observer, flow = observer, session.process.job.damage
        self._saves = SaveWatch(flow, observer.exits, on_host, observer.watch.after_save)
        self._patches.enter_context(self._saves.watching())
        self._patches.enter_context(modules.register_module_forward_pre_hook(self._before_forward))
        self._patches.enter_context(register_optimizer_step_post_hook(self._after_step))
        _before_each_call(torch.autograd, "backward", self._before_backward)

    def _watch_lifetimes(self) -> None:
        """torch has no hook for a copy of a module, a new optimizer or scheduler, or their ends."""
        registry = self._registry

        def new_scheduler(kind: type[LRScheduler], *_: object, **__: object) -> LRScheduler:
            scheduler = object.__new__(kind)
            registry.add_scheduler(scheduler)
            return scheduler

        def note_death(dying: Any) -> None:
            if self._holders is not None and self._session is not None:
                with self._session.process.job.damage.paused():
                    self._holders.note_death(dying)

        _before_each_call(torch.nn.Module, "__setstate__", registry.add_module)
        _before_each_call(torch.optim.Optimizer, "__init__", registry.add_optimizer)
        for kind, name, function in (
            (LRScheduler, "__new__", staticmethod(new_scheduler)),
            (torch.nn.Module, "__del__", note_death),
            (torch.optim.Optimizer, "__del__", note_death),
        ):
            setattr(kind, name, function)

    def _before_forward(self, module: torch.nn.Module, _: object) -> None:
        if self._observer and not (torch.compiler.is_compiling() or torch._C._is_tracing()):
            self._observer.watch.before_forward(module)

    def _before_backward(self, _: object) -> None:
        if self._observer is not None and not torch.compiler.is_compiling():
            self._observer.watch.before_backward()
            self._enter("backward")

    def _before_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if self._session is None or torch.compiler.is_compiling():
            return
        self._registry.add_optimizer(optimizer)
        if not is_inner_step():
            if self._observer is not None:
                self._observer.watch.before_step(optimizer)
            self._session.launches.step(_device_of(optimizer))
        self._check_silently(optimizer)

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if self._observer is not None and not torch.compiler.is_compiling() and not is_inner_step():
            self._observer.watch.after_step()
            self._enter("forward")

    def _check_silently(self, optimizer: torch.optim.Optimizer) -> None:
        if self._silent_check is None:
            self._silent_check = SilentCheck(
                *rules.setting("NPU_ASD_ENABLE", "NPU_ASD_CONFIG").silent_check
            )
        if self._silent_check.is_on:
            try:
                self._silent_check.inspect(optimizer, rules.note)
            except Failure as failure:
                raise rules.to_exception(failure) from None

    def _enter(self, phase: str) -> None:
        if self._trial and self._session is not None:
            self._session.call(Phase(phase))


def _before_each_call(owner: object, name: str, note: Callable[[Any], None]) -> None:
    """`note` gets the first argument."""
    plain = getattr(owner, name)

    @functools.wraps(plain)
    def note_and_call(*args: Any, **options: Any) -> Any:
        note(args[0] if args else None)
        return plain(*args, **options)

    setattr(owner, name, note_and_call)


def _device_of(optimizer: torch.optim.Optimizer) -> int | None:
    devices = (tensor.device for group in optimizer.param_groups for tensor in group["params"])
    return next((device.index for device in devices if device.type == "npu"), None)
