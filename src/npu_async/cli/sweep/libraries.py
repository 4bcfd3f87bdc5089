"""Imports a job's libraries ahead of its ranks, up to the first that would notice the difference.

A library notices if, as it loads, it asks for something that only a rank has, or leaves something
behind that a fork does not get. The libraries after it may rely on it, so they are left as well.
"""

import contextlib
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from npu_async import patches
from npu_async.dropin.launcher.import_record import Changed, Imported, ImportRecord
from npu_async.dropin.launcher.preload import preload
from npu_async.dropin.launcher.ranks import placement_variables
from npu_async.dropin.launcher.run import STOP_SIGNALS


class Obstacle(msgspec.Struct, frozen=True):
    """Says which import each rank has to make itself, and why."""

    module: str
    reason: str


class _WatchedArguments(list[str]):
    """Stands in for `sys.argv`, and notes a look at more than the program's name."""

    was_read = False

    def __getitem__(self, index: Any) -> Any:
        self.was_read |= index != 0
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[str]:
        self.was_read = True
        return super().__iter__()

    def __contains__(self, word: object) -> bool:
        self.was_read = True
        return super().__contains__(word)


def has_new_modules(record: ImportRecord) -> bool:
    """Return whether the record has a module that this process has not imported."""
    modules = (step.module for step in record.steps if isinstance(step, Imported))
    return any(module not in sys.modules for module in modules)


def up_to(obstacle: Obstacle, record: ImportRecord) -> ImportRecord:
    """Return the part of the record that comes before the obstacle."""
    end = record.steps.index(Imported(obstacle.module))
    return msgspec.structs.replace(record, steps=record.steps[:end])


def import_libraries(record: ImportRecord, folder: str) -> Obstacle | None:
    """Make the record's imports in their order, with that folder for their temporary files.

    After an obstacle, this process is of no use.
    """
    of_a_rank = set(record.variables) - os.environ.keys()
    of_a_rank |= {"MASTER_ADDR", "MASTER_PORT", *placement_variables(rank=0, nodes=1, per_node=1)}
    own_modules = set(record.own_modules) - sys.modules.keys()
    with _without_output(), patches.assign("tempfile:tempdir", folder):
        for step in record.steps:
            if isinstance(step, Changed):
                of_a_rank.add(step.variable)
            elif step.module in sys.modules:
                continue
            elif reason := _import_or_object(step.module, of_a_rank, own_modules):
                return Obstacle(step.module, reason)
    return None


def _unshared_state() -> dict[str, object]:
    """Return what a forked rank would lose or have to share, by the words for a change of it."""
    return {
        "starts a thread": threading.active_count(),
        "uses a device": sys.modules["torch_npu"].npu.is_initialized(),
        "sets a signal's handler": [signal.getsignal(number) for number in STOP_SIGNALS],
        "makes a temporary file": set(os.listdir(tempfile.gettempdir())),
    }


def _import_or_object(module: str, of_a_rank: set[str], own_modules: set[str]) -> str | None:
    """Import a module, and return what it did that only a rank may do, if anything."""
    variables: set[str] = set()
    arguments, before = _WatchedArguments(sys.argv), _unshared_state()

    def noting(read: Callable[[Any, str], str]) -> Callable[[Any, str], str]:
        def note_and_read(environment: Any, name: str) -> str:
            variables.add(name)
            return read(environment, name)

        return note_and_read

    failure = None
    try:
        with patches.wrap("os:_Environ.__getitem__", noting), patches.assign("sys:argv", arguments):
            preload([module])
    except (Exception, SystemExit) as error:
        failure = f"raises {type(error).__name__} outside a rank"
    if read := variables & of_a_rank:
        return f"reads {min(read)} as it loads"
    if arguments.was_read:
        return "reads the program's arguments as it loads"
    for change, state in _unshared_state().items():
        if state != before[change]:
            return f"{change} as it loads"
    if own := own_modules & sys.modules.keys():
        return f"imports the program's own {min(own)}"
    return failure


@contextlib.contextmanager
def _without_output() -> Iterator[None]:
    """Discard what is written meanwhile. A library may keep `sys.stdout`, so that stays as is."""
    kept = {number: os.dup(number) for number in (1, 2)}
    try:
        with open(os.devnull, "wb") as nowhere:
            for number in kept:
                os.dup2(nowhere.fileno(), number)
        yield
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        for number, copy in kept.items():
            os.dup2(copy, number)
            os.close(copy)
