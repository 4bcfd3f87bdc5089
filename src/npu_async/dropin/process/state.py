"""Initialises a process's runtime and starts its session, each when it is first needed.

`import torch` may load this while any module of the core is half imported, so none that imports
torch is imported here until it is needed.
"""

import multiprocessing.process
import multiprocessing.util
import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from npu_async import patches
from npu_async.dropin import environment, notes
from npu_async.dropin.clock.joining import join_clock, keep_torchrun_in_real_time
from npu_async.dropin.native import rules
from npu_async.dropin.native.load import native
from npu_async.dropin.own_rank import own_rank
from npu_async.dropin.process.ending import Ending
from npu_async.dropin.process.start_up import check_at_import, check_private_files, check_variables
from npu_async.dropin.process.training import TrainingWatch
from npu_async.dropin.process.visible_devices import VisibleDevices
from npu_async.dropin.process.workers import watch_workers
from npu_async.dropin.witness import witness
from npu_async.errors import invalid_device_failure
from npu_async.events.inputs import ProcessStart
from npu_async.events.source import calling_line
from npu_async.settings.variables.reading import emulated_variables

if TYPE_CHECKING:
    from npu_async.dropin.process.session import Session


class LazyInit:
    """Implements `StateHooks`. Any thread may call it.

    Initialising the runtime fixes the visible devices. The session, which joins the job and runs
    the core, starts later still.
    """

    def __init__(self) -> None:
        self.is_in_bad_fork = False
        self.started: Session | None = None
        self.devices = VisibleDevices()
        self.training = TrainingWatch()
        self.ending = Ending(lambda: self.started, self.training)
        self._first_use: str | None = None  # its source line
        self._has_chosen = False
        self._deferred: list[Callable[[], object]] = []
        self._inherited: list[object] = []
        self._lock = threading.RLock()

    def install(self) -> None:
        """Put in the hooks that must see the process from the import of torch_npu on."""
        check_at_import()
        self.training.watch()
        witness.tells_of_exceptions = False
        watch_workers(self.ending.note_uncaught)
        keep_torchrun_in_real_time()
        patches.call("os:register_at_fork", after_in_child=self._after_fork)
        patches.call("atexit:register", self.ending.exit)
        # multiprocessing removes its own folder only on a clean exit.
        if os.path.isdir(folder := os.environ.get(environment.TEMPORARY, "")):
            set_default = "multiprocessing.process:_current_process._config.setdefault"
            patches.call(set_default, "tempdir", folder)

    def device_count(self) -> int:
        return len(self.devices.current().physical_ids)

    def is_initialized(self) -> bool:
        return self.devices.is_fixed and not self.is_in_bad_fork

    def lazy_call(self, action: Callable[[], object]) -> None:
        """Run an action now if the runtime is initialised, and otherwise once it is."""
        with self._lock:
            if self.is_initialized():
                action()
            else:
                self._deferred.append(action)

    def lazy_init(self) -> None:
        """Initialise the runtime, unless that has been done. Raise if it cannot be."""
        if self.is_in_bad_fork:
            raise RuntimeError(
                "Cannot re-initialize NPU in forked subprocess. To use NPU with multiprocessing, "
                "you must use the 'spawn' start method"
            )
        with self._lock:
            if self.devices.is_fixed:
                return
            visible = self.devices.current()
            if not visible.physical_ids:
                raise rules.to_exception(invalid_device_failure())
            check_variables()
            self._first_use = calling_line()
            self.devices.fix(visible)
            native.set_device_count(len(visible.physical_ids))
            rules.set_gelu_is_tanh(rules.setting("TORCH_NPU_USE_COMPATIBLE_IMPL").gelu_is_tanh)
            while self._deferred:
                self._deferred.pop(0)()

    def note_chosen_device(self, index: int) -> None:
        """Take note of a call of `set_device`, and say if it comes too late."""
        if index and not self._has_chosen and self.started and 0 in self.started.process.devices:
            notes.note_late_choice(self._first_use)
        self._has_chosen = True
        native.note_chosen_device(index)

    def check_device(self, index: int) -> None:
        """Initialise the runtime, and raise if there is no device with this index."""
        self.lazy_init()
        if index >= self.device_count():
            self.devices.note_missing(index)
            raise rules.to_exception(invalid_device_failure())

    def session(self, rank: int | None = None, store: str | None = None) -> "Session":
        """Return the process's session. If there is none, start it as `rank` of that `store`.

        It is started as late as can be, when the rank is likeliest to be known.
        """
        if self.started is None:
            self.lazy_init()
            with self._lock:
                if self.started is None:
                    self.started = self._start(own_rank.current() if rank is None else rank, store)
                    if multiprocessing.parent_process():  # a forked one skips atexit
                        multiprocessing.util.Finalize(None, self.ending.exit, exitpriority=-1)
                    elif getattr(multiprocessing.current_process(), "_inheriting", False):
                        self._wait_for_process_object()
        return self.started

    def _start(self, rank: int, store: str | None) -> "Session":
        """Join the job as this rank, with the variables that the process has now."""
        from npu_async.dropin.process.session import Session

        if environment.is_shapes_only():
            check_private_files()
        join_clock()
        witness.watch_unless_watching()
        env = emulated_variables(os.environ)
        env.pop(environment.MASK, None)
        if self.devices.mask is not None:
            env[environment.MASK] = self.devices.mask
        device = native.current_device()
        start = ProcessStart(environment.node(), env, os.getpid(), rank=rank, device=device)
        session = Session(start, self.devices.current().physical_ids, self.training, store)
        self.training.use(session)
        return session

    def name_rank(self, rank: int) -> None:
        """Take the rank that the program gives, unless a process group has given one."""
        if rank >= 0 and not torch.distributed.is_initialized():
            own_rank.name(rank)
            if self.started is not None:
                self.started.be_rank(rank)

    def _wait_for_process_object(self) -> None:
        """Have a spawned process name its rank as it begins to run, and exit as it ends.

        A tensor among its arguments starts the runtime before its rank is known.
        """

        def run(process: multiprocessing.process.BaseProcess, *args: Any) -> Any:
            patch.close()
            self.name_rank(environment.likely_rank(process))
            try:
                return vars(multiprocessing.process.BaseProcess)["_bootstrap"](process, *args)
            finally:
                vars(process).update(_args=(), _kwargs={})  # counts its tensors' shares down
                self.ending.exit()

        patch = patches.assign("multiprocessing.process:BaseProcess._bootstrap", run)

    def _after_fork(self) -> None:
        """Give up the parent's runtime in a forked child, which may then use no device."""
        self._lock = threading.RLock()
        self.ending.after_fork()
        if self.devices.is_fixed:
            self.is_in_bad_fork = True
            self.devices.after_bad_fork()
            if self.started is not None:
                self.started.disown()
                own_rank.name(self.started.process.log.rank)
            self._inherited.append(self.started)  # its destructors would act on the parent's
            self.started = None
            self.training.after_fork()
            native.disown()


state = LazyInit()
