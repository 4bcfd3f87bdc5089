"""Starts the tracer that gives a node's processes their private view of all files.

A mount namespace with overlays would need no tracer. But containers and several distributions
forbid one, and an ordinary user's overlay can neither rename a real folder nor write below one of
another owner. A preloaded library would miss the calls that Rust and Go make without libc.
"""

import contextlib
import os
import shutil
from pathlib import Path

from npu_async.dropin.compiler import compiled
from npu_async.dropin.files import confinement
from npu_async.dropin.files.discarded import Discarded
from npu_async.dropin.files.scratch import Scratch
from npu_async.errors import InputError, say
from npu_async.faults.trial import Trial

VIEW = "NPU_ASYNC_VIEW"  # names the view that a process has, if it has one
_SOURCE = Path(__file__).with_name("tracer") / "main.cpp"
_KERNELS_OWN = (Path("/proc"), Path("/sys"))
_REFUSAL = (
    "cannot keep your files safe from a run by shapes, so the program was not started: {cause}. "
    "It needs ptrace and seccomp: run it outside any debugger, strace or other run by shapes, "
    "with kernel.yama.ptrace_scope at 0 or 1, and in a container allow ptrace and process_vm_readv"
)


def build_tracer(cache: Path) -> Path:
    """Return the tracer, after building it if the folder has no sound one."""
    return compiled(_SOURCE, ("-std=c++17", "-O2"), cache / "tracer", "the tracer of files")


class PrivateFiles:
    """Starts the tracer on creation. A fork then calls `enter`, and the host uses the rest."""

    def __init__(self, folder: Path, cache: Path, leftover: Path | None) -> None:
        """Keep the job's files in the node's `folder`.

        If the host is killed, the tracer removes that and the `leftover` folder.
        """
        folder = folder.resolve()
        self._scratch = Scratch(folder / "files")
        self._shared = [path.resolve() for path in (folder, _builds(cache), *_files_of_trial())]
        tracer = build_tracer(cache)
        words = (tracer, self._scratch.tree, self._scratch.limit, leftover or folder)
        their_input, self._to_tracer = os.pipe()
        self._from_tracer, their_output = os.pipe()
        try:
            self._tracer = os.posix_spawn(
                tracer,
                list(map(str, (*words, *self._shared, *_KERNELS_OWN))),
                {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"},
                file_actions=[
                    (os.POSIX_SPAWN_DUP2, their_input, 0),
                    (os.POSIX_SPAWN_DUP2, their_output, 1),
                ],
                setpgroup=0,  # It then outlives a kill of the job's group, and cleans up.
            )
        except OSError as error:
            raise InputError(f"cannot start {tracer}: {error.strerror}") from None
        finally:
            os.close(their_input)
            os.close(their_output)

    # In the fork.

    def enter(self) -> None:
        """Give this process and its descendants the private view for good, or raise."""
        outputs = confinement.inherited_outputs()
        try:
            confinement.allow_tracing_by(self._tracer)
            with open(self._to_tracer, "w") as request:
                print(os.getpid(), file=request)
            with open(self._from_tracer, "rb") as answer:
                error, instructions = answer.read(1), answer.read()
            if not instructions:
                cause = os.strerror(error[0]) if error else "it has ended"
                raise InputError(_REFUSAL.format(cause=f"the tracer could not attach ({cause})"))
            confinement.filter_system_calls(instructions)
            confinement.forbid_writes_outside(self._shared, [*_KERNELS_OWN, Path("/dev"), *outputs])
            os.stat("/proc/self/cwd")  # This fails if the tracer cannot look into the process.
        except OSError as error:
            cause = f"the kernel would not confine it ({error.strerror})"
            raise InputError(_REFUSAL.format(cause=cause)) from None
        os.environ[VIEW] = str(self._scratch.tree)

    # In the host.

    def excess(self) -> str | None:
        """Say why the job has to end at once, if its files take too much space."""
        if not self._scratch.is_full():
            return None
        return f"it has written too much: by shapes {self._scratch.advice}"

    def close(self) -> None:
        """Wait for the tracer, which ends with the job's last process, and say what it dropped."""
        with contextlib.suppress(BrokenPipeError), open(self._to_tracer, "w") as farewell:
            print("end", file=farewell)
        os.close(self._from_tracer)
        os.waitpid(self._tracer, 0)
        report = self._scratch.tree.with_suffix(".report")
        if not report.exists():
            shutil.rmtree(self._scratch.tree, ignore_errors=True)
            return
        discarded = Discarded.read(report)
        if discarded.too_large:
            say(f"{discarded.too_large[0]} was too large to write to: {self._scratch.advice}")
        if line := discarded.line():
            say(line)


def _builds(cache: Path) -> Path:
    """Return the folder of all builds, or only this build's if the user may keep more in that."""
    root = cache.parent
    has_only_builds = all(path.name.startswith("torch-") for path in root.iterdir())
    return root if root.name == "npu_async" and has_only_builds else cache


def _files_of_trial() -> list[Path]:
    """Return the files through which the job's processes report to the host."""
    if (trial := Trial.current()) is None:
        return []
    trial.cluster_log.touch()
    return [trial.path, trial.cluster_log]
