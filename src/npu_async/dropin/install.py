"""`npu_async.install()`: what `npu-async run` sets up, from inside the program."""

import importlib
import os
import shutil
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterable
from pathlib import Path

import torch.distributed as dist

from npu_async import patches
from npu_async.checks.flaws import WRONG_RESULT, flaws_in
from npu_async.dropin import environment
from npu_async.dropin.clock.joining import join_clock
from npu_async.dropin.clock.library import real_time
from npu_async.dropin.job.connection import Address, listen
from npu_async.dropin.job.coordinator import Coordinator
from npu_async.dropin.job.spec import DEFAULT_SKIP_AFTER, JobSpec, job_spec
from npu_async.dropin.launcher.timekeeper import Timekeeper, set_up_node, use_node
from npu_async.dropin.native.build import build
from npu_async.dropin.witness import witness
from npu_async.errors import say
from npu_async.events.base import Event
from npu_async.events.inputs import RunClose
from npu_async.events.sinks import FileSink
from npu_async.faults.fault import Fault, as_faults
from npu_async.settings.chips import DEFAULT_CHIP
from npu_async.settings.real_time import LIMITS

_INSTALLED = "NPU_ASYNC_INSTALLED"


def install(
    *,
    faults: Iterable[Fault | str] = (),
    seed: int = 0,
    log: str | os.PathLike[str] | None = None,
    devices: int = environment.DEFAULT_DEVICES,
    chip: str = DEFAULT_CHIP,
    skip_after: float | None = DEFAULT_SKIP_AFTER,
    unchecked: Iterable[str] = (),
) -> None:
    """Make `torch_npu` and `torch.npu` the emulator's, here and in the processes started from here.

    It cannot be undone. In a process that is already part of a job it changes no setting.
    """
    spec = job_spec(
        ranks=None,
        devices=devices,
        chip=chip,
        seed=seed,
        faults=as_faults(faults),
        log=None if log is None else Path(log),
        skip_after=skip_after,
        unchecked=unchecked,
    )
    present = getattr(sys.modules.get("torch_npu"), "__file__", None)
    if present and not Path(present).is_relative_to(environment.SHIM):
        raise RuntimeError(
            f"another torch_npu is already imported, from {present}. Call npu_async.install() "
            "before importing torch, or start the program with `npu-async run`"
        )
    if environment.JOB not in os.environ:
        library = build()
        address = _find_or_host(spec, library.parent)
        environment.enter_job(address, spec.settings, library)
        os.environ[_INSTALLED] = _settings_of(spec)
    elif (spec.faults or spec.log) and os.environ.get(_INSTALLED) != _settings_of(spec):
        text = "this process is already part of a job, so install() leaves out its faults and log"
        warnings.warn(text, stacklevel=2)
    join_clock()
    witness.watch_unless_watching()
    importlib.import_module("torch_npu")


def _settings_of(spec: JobSpec) -> str:
    """Return a text by which a child can tell that it asks for what its parent has set up."""
    return repr((spec.faults, spec.log))[:1000]


def _find_or_host(spec: JobSpec, cache: Path) -> str:
    """Return the job's address. torchrun's ranks have no parent in the job, so rank 0 hosts it."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return _host(spec, cache, wait=0)
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    key = f"npu_async job/{os.environ['TORCHELASTIC_RESTART_COUNT']}"
    os.environ[environment.NODE] = "torchrun"
    if environment.rank_id() == 0:
        store.set(key, _host(spec, cache, wait=LIMITS.others_end))
    address = store.get(key).decode()
    use_node(Path(address).parent, cache)
    return address


def _host(spec: JobSpec, cache: Path, wait: float) -> str:
    """Run the coordinator in this process until it exits, and return its address.

    At exit it gives the other processes `wait` seconds to leave.
    """
    folder = tempfile.mkdtemp(prefix="npu-")
    set_up_node(Path(folder), cache)
    join_clock()  # before the emulator's threads start, so that they can say which they are
    listener, address = listen(Address(f"{folder}/job"))
    owner, closing = os.getpid(), threading.Lock()

    def close() -> None:
        if os.getpid() != owner:
            return
        with closing, real_time():
            coordinator.wait_until_empty(0 if coordinator.problem else wait)
            timekeeper.close()
            coordinator.close()
            shutil.rmtree(folder, ignore_errors=True)
            if coordinator.problem is not None:
                say(coordinator.problem)
                os._exit(2)
        if unfired := coordinator.unfired():
            say(f"faults that never fired: {'; '.join(unfired)}")
        _exit_if_wrong(coordinator.merger.notable)

    def close_soon() -> None:
        threading.Thread(target=close, daemon=True).start()

    with closing:  # so that an early problem waits until there is something to close
        file = None if spec.log is None else FileSink(spec.log)
        coordinator = Coordinator(spec, listener, file, on_problem=close_soon)
        os.environ.setdefault(environment.NODE, "install")
        timekeeper = Timekeeper(address, Path(folder), os.getpid())
    patches.call("atexit:register", close)  # before torch_npu's hook, so that it runs after it
    return str(address)


def _exit_if_wrong(events: list[Event]) -> None:
    """Exit as `run` would if the checks have found a flaw. An exit hook cannot return a status."""
    closes = (event for event in events if isinstance(event, RunClose))
    flaws = [flaw for close in closes if close.checks for flaw in flaws_in(close.checks)]
    for flaw in flaws:
        say("\n  ".join((f"corrupted: {flaw.summary}", *flaw.details)))
    if flaws:
        sys.stdout.flush()
        os._exit(WRONG_RESULT)
