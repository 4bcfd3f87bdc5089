"""What torch_npu knows in a process before the core starts, and the one way to start it.

`import torch` may load this while any module of the core is half imported, so none that imports
torch is imported here until it is needed.
"""

import multiprocessing.process
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from npu_async import patches
from npu_async.dropin import environment
from npu_async.dropin.clock.joining import join_clock, keep_torchrun_in_real_time
from npu_async.dropin.native import rules
from npu_async.dropin.native.load import native
from npu_async.dropin.process.start_up import check_variables
from npu_async.dropin.process.training import TrainingWatch
from npu_async.dropin.process.workers import watch_workers
from npu_async.dropin.witness import witness
from npu_async.errors import invalid_device_failure, loggable, repeatable_text
from npu_async.events.inputs import ProcessStart
from npu_async.events.source import calling_line, raising_line
from npu_async.settings.environment import emulated_variables, read_settings
from npu_async.settings.visible import Visible

if TYPE_CHECKING:
    from npu_async.dropin.process.session import Session


class LazyInit:
    """Fixes the visible devices and starts the session, each on first use, from any thread."""

    def __init__(self) -> None:
        self.is_in_bad_fork = False
        self._has_raised = False
        self.after_exit: Callable[[], None] = lambda: None
        self.started: Session | None = None
        self.training = TrainingWatch()
        self._visible: Visible | None = None  # fixed once the runtime is initialised
        self.first_use: str | None = None  # its source line
        self._has_chosen = False
        self._mask: str | None = None
        self._named_rank: int | None = None
        self._deferred: list[Callable[[], object]] = []
        self._noted: set[str] = set()
        self._inherited: list[object] = []
        self._lock = threading.RLock()

    def install(self) -> None:
        rules.note = self.note
        self.training.watch()
        witness.tells_of_exceptions = False
        watch_workers(self.note_uncaught)
        keep_torchrun_in_real_time()
        patches.call("os:register_at_fork", after_in_child=self._after_fork)
        patches.call("atexit:register", self.exit)
        # multiprocessing removes its own folder only on a clean exit.
        if os.path.isdir(folder := os.environ.get(environment.TEMPORARY, "")):
            set_default = "multiprocessing.process:_current_process._config.setdefault"
            patches.call(set_default, "tempdir", folder)

    def visible(self) -> Visible:
        mask = os.environ.get(environment.MASK)
        if self._visible is not None:
            if mask not in (None, self._mask) and not self.is_in_bad_fork:  # Ray reuses workers
                self.note(
                    f"{environment.MASK}={str(mask)[:200]} was set after the first use of a "
                    f"device, so this process keeps {_mapping(self._visible)}"
                )
            return self._visible
        visible = environment.visible()
        if mask == "":
            self.note(f"{environment.MASK} is set but empty, which gives no device; unset it")
        elif visible.problem and mask:
            self.note(
                f"{environment.MASK}={mask[:200]} gives {_mapping(visible)}: {visible.problem}"
            )
        return visible

    def device_count(self) -> int:
        return len(self.visible().physical_ids)

    def is_initialized(self) -> bool:
        return self._visible is not None and not self.is_in_bad_fork

    def lazy_call(self, action: Callable[[], object]) -> None:
        with self._lock:
            if self.is_initialized():
                action()
            else:
                self._deferred.append(action)

    def lazy_init(self) -> None:
        if self.is_in_bad_fork:
            raise RuntimeError(
                "Cannot re-initialize NPU in forked subprocess. To use NPU with multiprocessing, "
                "you must use the 'spawn' start method"
            )
        with self._lock:
            if self._visible is not None:
                return
            visible = self.visible()
            if not visible.physical_ids:
                raise rules.to_exception(invalid_device_failure())
            check_variables()
            self.first_use = calling_line()
            self._visible, self._mask = visible, os.environ.get(environment.MASK)
            native.set_device_count(len(visible.physical_ids))
            rules.set_gelu_is_tanh(rules.setting("TORCH_NPU_USE_COMPATIBLE_IMPL").gelu_is_tanh)
            while self._deferred:
                self._deferred.pop(0)()

    def note_chosen_device(self, index: int) -> None:
        if index and not self._has_chosen and self.started and 0 in self.started.process.devices:
            where = f" at {self.first_use}" if self.first_use else ""
            self.note(
                f"a device was used{where} before set_device, which leaves a context on npu:0 "
                "that takes some of its memory; call set_device first"
            )
        self._has_chosen = True
        native.note_chosen_device(index)

    def check_device(self, index: int) -> None:
        self.lazy_init()
        if index >= self.device_count():
            why = (
                "see --devices" if self._mask is None else f"{environment.MASK}={self._mask[:200]}"
            )
            self.note(f"there is no npu:{index} ({why}); it has {_mapping(self.visible())}")
            raise rules.to_exception(invalid_device_failure())

    def session(self, rank: int | None = None) -> "Session":
        """Started as late as can be, when the rank is likeliest to be known."""
        if self.started is None:
            self.lazy_init()
            with self._lock:
                if self.started is None:
                    self.started = self._start(self._rank() if rank is None else rank)
                    if multiprocessing.parent_process():  # a forked one skips atexit
                        multiprocessing.util.Finalize(None, self.exit, exitpriority=-1)
                    elif getattr(multiprocessing.current_process(), "_inheriting", False):
                        self._wait_for_process_object()
        return self.started

    def _start(self, rank: int) -> "Session":
        from npu_async.dropin.process.session import Session

        join_clock()
        witness.watch_unless_watching()
        env = emulated_variables(os.environ)
        read_settings(env)  # a bad value is the caller's error, not the core thread's
        env.pop(environment.MASK, None)
        env |= {} if self._mask is None else {environment.MASK: self._mask}
        device = native.current_device()
        start = ProcessStart(environment.node(), env, os.getpid(), rank=rank, device=device)
        session = Session(start, self.visible().physical_ids, self.training.tensors)
        self.training.use(session)
        return session

    def name_rank(self, rank: int) -> None:
        """A process group has the last word."""
        if rank >= 0 and not torch.distributed.is_initialized():
            self._named_rank = rank
            if self.started is not None:
                self.started.be_rank(rank)

    def _wait_for_process_object(self) -> None:
        """A tensor among a new process's arguments starts the runtime before its rank is known."""

        def run(process: multiprocessing.process.BaseProcess, *args: Any) -> Any:
            patch.close()
            self.name_rank(environment.likely_rank(process))
            try:
                return vars(multiprocessing.process.BaseProcess)["_bootstrap"](process, *args)
            finally:
                vars(process).update(_args=(), _kwargs={})  # counts its tensors' shares down
                self.exit()

        patch = patches.assign("multiprocessing.process:BaseProcess._bootstrap", run)

    def note(self, text: str) -> None:
        """Log it once, without starting the runtime."""
        if text not in self._noted:
            from npu_async.dropin.job import wire
            from npu_async.dropin.job.connection import ask_job

            self._noted.add(text)
            ask_job(wire.Note(self._rank(), loggable(text)))

    def note_missing_backend(self, device_type: str) -> None:
        if device_type == "cpu":
            self.note("hccl takes no CPU tensors; move them to the NPU, or use a gloo group")
        elif "ray" in sys.modules:
            self.note(
                "only hccl takes NPU tensors, but Ray Train's default is gloo; give the trainer "
                'torch_config=TorchConfig(backend="hccl")'
            )
        else:
            self.note('only hccl takes NPU tensors; make the group with backend="hccl"')

    def note_default_device(self, chosen: int) -> None:
        where = f" at {line}" if (line := calling_line()) else ""
        self.note(
            f"a thread that has not called set_device allocates on npu:0{where}"
            f", although another chose npu:{chosen}; the current device belongs to each thread"
        )

    def note_uncaught(self, error: BaseException, worker: str | None = None) -> None:
        """Log it at once, since the launcher may end this process before its exit hook runs."""
        from npu_async.dropin.process import uncaught

        self._has_raised = True
        if self.started is not None and not self.started.bridge.closed and worker is None:
            self.started.end_program(repeatable_text(error), raising_line(error))
            return
        is_spawned = witness.is_a_rank and multiprocessing.parent_process() is not None
        is_known = is_spawned or self._named_rank is not None or torch.distributed.is_initialized()
        uncaught.tell_of(error, witness.is_a_rank, self._rank() if is_known else None, worker)

    def exit(self) -> None:
        if not self._has_raised and (error := _ended_by()) is not None:
            self.note_uncaught(error)
        if self.started is not None and not self.started.bridge.closed:
            self.started.close(self.training.at_end)
            self.training.close()
        after, self.after_exit = self.after_exit, lambda: None
        after()

    def _rank(self) -> int:
        if torch.distributed.is_initialized():
            return torch.distributed.get_rank()
        if self._named_rank is not None:
            return self._named_rank
        return environment.likely_rank(multiprocessing.current_process())

    def _after_fork(self) -> None:
        self._lock, self._has_raised = threading.RLock(), False
        if self._visible is not None:
            self.is_in_bad_fork = True
            if self.started is not None:
                self.started.disown()
                self._named_rank = self.started.process.log.rank
            self._inherited.append(self.started)  # its destructors would act on the parent's
            self.started = None
            self.training.after_fork()
            native.disown()


def _ended_by() -> BaseException | None:
    """Return the exception that ended the program, even if a hook of the program's own took it."""
    error: BaseException | None = getattr(sys, "last_value", None)
    trace = getattr(sys, "last_traceback", None)  # pytest sets both for a test that has failed
    is_from_the_top = trace and trace.tb_frame.f_globals.get("__name__") in ("__main__", "runpy")
    return error if is_from_the_top else None


def tell_of_exit(rank: int, status: int, lived_seconds: float) -> None:
    from npu_async.dropin.job import wire
    from npu_async.dropin.job.connection import tell_job

    tell_job(wire.Exited(rank, status, lived_seconds))


def _mapping(visible: Visible) -> str:
    pairs = (f"npu:{n} = device {physical}" for n, physical in enumerate(visible.physical_ids))
    return ", ".join(pairs) or "no device"


state = LazyInit()
