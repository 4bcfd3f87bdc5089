"""Records what a script's process imports, so that a sweep can import it once for all its runs."""

import inspect
import os
import sys
import traceback
from pathlib import Path
from typing import Any

import msgspec

from npu_async import patches
from npu_async.events.source import is_the_users

_PREFIX = "imports-"


class Imported(msgspec.Struct, frozen=True, tag=True):
    """Says that the import of an installed module has begun."""

    module: str


class Changed(msgspec.Struct, frozen=True, tag=True):
    """Says that a variable has been given another value, other than by a library as it loads."""

    variable: str


class ImportRecord(msgspec.Struct, frozen=True):
    """Holds what one process has imported. It has only the names of variables, and no values."""

    variables: list[str]  # that it began with
    steps: list[Imported | Changed]  # in their order
    own_modules: list[str]  # the program's, as opposed to the installed ones


class _Recorder:
    """Is an import hook that finds nothing, and an audit hook for the environment."""

    def __init__(self) -> None:
        self._variables = list(os.environ)
        self._steps: dict[Imported | Changed, None] = {}
        self._pid = os.getpid()

    def find_spec(self, name: str, *_: object) -> None:
        """Keep the last search for a name, since the earlier ones have imported nothing."""
        self._steps.pop(Imported(name), None)
        self._steps[Imported(name)] = None

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("os.putenv", "os.unsetenv"):
            name, *values = map(os.fsdecode, arguments)
            if os.environ.get(name) != next(iter(values), None) and not _is_a_library_loading():
                self._steps[Changed(name)] = None

    def write(self, folder: Path) -> None:
        if os.getpid() != self._pid:  # A forked child has inherited the exit hook.
            return
        record = ImportRecord(self._variables, [], [])
        for step in tuple(self._steps):
            if isinstance(step, Changed):
                record.steps.append(step)
            elif (path := _file_of(step.module)) and is_the_users(path):
                record.own_modules.append(step.module)
            elif path:
                record.steps.append(step)
        (folder / f"{_PREFIX}{self._pid}").write_bytes(msgspec.json.encode(record))


def _is_a_library_loading() -> bool:
    """Return whether the innermost module that is running its own body is an installed one."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "<module>":
            is_the_script = frame.f_globals.get("__name__") == "__main__"
            return not is_the_script and not is_the_users(frame.f_code.co_filename)
    return False


def _file_of(module: str) -> str | None:
    """Return a loaded module's file. A lazy module would load itself if it were asked as usual."""
    path = inspect.getattr_static(sys.modules.get(module), "__file__", None)
    return path if isinstance(path, str) else None


def record_imports(folder: Path) -> None:
    """Record this process's imports from now on, and write them to the folder as it exits."""
    recorder = _Recorder()
    patches.call("sys:meta_path.insert", 0, recorder)
    patches.call("sys:addaudithook", recorder.audit)
    patches.call("atexit:register", recorder.write, folder)


def common_imports(folder: Path) -> ImportRecord | None:
    """Return the imports that all of a run's records have, or None if the run has left none."""
    paths = sorted(folder.glob(f"{_PREFIX}*"))
    records = [msgspec.json.decode(path.read_bytes(), type=ImportRecord) for path in paths]
    if not records:
        return None
    first, *others = records
    of_all = set(first.steps).intersection(*(record.steps for record in others))
    # There is no telling when another rank has changed a variable that the first has not.
    of_others = {step for record in others for step in record.steps} - set(first.steps)
    changes = [step for step in of_others if isinstance(step, Changed)]
    steps = [step for step in first.steps if step in of_all or isinstance(step, Changed)]
    own_modules = {name for record in records for name in record.own_modules}
    return ImportRecord(first.variables, [*changes, *steps], sorted(own_modules))
