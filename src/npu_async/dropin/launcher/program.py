"""Turns a process into the user's program."""

import builtins
import ctypes
import importlib.machinery
import importlib.util
import os
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NoReturn

import numpy
import torch

from npu_async.dropin.clock.joining import join_clock
from npu_async.dropin.environment import MODULE_FLAG
from npu_async.dropin.launcher.import_record import record_imports
from npu_async.dropin.witness import witness
from npu_async.errors import say
from npu_async.faults.trial import Trial

_NOT_RUNNABLE = 126


@dataclass(frozen=True)
class Program:
    """Holds the words of a script or a command, and the ways to become it."""

    words: tuple[str, ...]
    is_script: bool  # Its words are then Python's own, be they a path's or a module's.

    def execute(self) -> NoReturn:
        """Replace this process with the program."""
        _default_signals()
        words = (sys.executable, *self.words) if self.is_script else self.words
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and exec keeps that
            signal.signal(number, signal.SIG_DFL)
        try:
            os.execvp(words[0], words)
        except OSError as error:
            say(f"cannot run {words[0]}: {error.strerror}")
        os._exit(_NOT_RUNNABLE)

    def run_as_rank(self) -> NoReturn:
        """Run the script in this interpreter, as one of several that share their output."""
        write_whole_lines()
        self.run_here()

    def run_here(self) -> NoReturn:
        """Run the script in this interpreter, and exit as Python would."""
        join_clock()
        witness.watch()
        if (trial := Trial.current()) and trial.plan.wants_imports:
            record_imports(trial.path.parent)
        # The interpreter's own exit: it joins threads, runs atexit and flushes open files.
        ctypes.pythonapi.Py_Exit(self.run_as_main())
        raise AssertionError("Py_Exit has returned")

    def run_as_main(self) -> int:
        """Run it as `python WORDS` would, but with torch imported. Return its exit status."""
        _default_signals()
        # Or every rank would draw the same numbers, and hide a missing broadcast.
        torch.default_generator.seed()
        numpy.random.seed()
        main = sys.modules["__main__"] = ModuleType("__main__")
        vars(main).update(__builtins__=builtins, __annotations__={}, __cached__=None)
        sys.argv[:] = self.words
        sys.orig_argv[:] = sys.executable, *self.words
        return _run(_load_module if self.words[0] == MODULE_FLAG else _load_script, main)


def write_whole_lines() -> None:
    """Make one write of each line, even with PYTHONUNBUFFERED, or the ranks' lines would mix."""
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(line_buffering=True, write_through=False)  # type: ignore[union-attr]


def _load_script(main: ModuleType) -> CodeType:
    """Set `main` and the search path up for the script in `sys.argv`, and return its code."""
    path = Path(sys.argv[0]).absolute()
    loader = importlib.machinery.SourceFileLoader("__main__", str(path))
    vars(main).update(__file__=str(path), __loader__=loader)
    sys.path.insert(0, str(path.resolve().parent))
    return compile(path.read_bytes(), path, "exec", dont_inherit=True)


def _load_module(main: ModuleType) -> CodeType:
    """Do the same for a module. runpy's public calls would drop its variables when it ends."""
    name = sys.argv.pop(1)
    sys.path.insert(0, os.getcwd())
    spec = importlib.util.find_spec(name)
    if spec is not None and spec.submodule_search_locations is not None:
        name += ".__main__"
        spec = importlib.util.find_spec(name)
    loader: Any = spec and spec.loader
    code: CodeType | None = loader and loader.get_code(name)
    if spec is None or code is None:
        raise SystemExit(f"{sys.executable}: No module named {name}")
    vars(main).update(
        __file__=spec.origin,
        __cached__=spec.cached,
        __loader__=loader,
        __package__=spec.parent,
        __spec__=spec,
    )
    sys.argv[0] = spec.origin or name
    return code


def _default_signals() -> None:
    """Take the launcher's signal handlers out."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def _run(load: Callable[[ModuleType], CodeType], main: ModuleType) -> int:
    """Execute the program in `main`, and turn its end into a status as the interpreter does."""
    try:
        exec(load(main), vars(main))
    except SystemExit as leaving:
        if leaving.code is None or isinstance(leaving.code, int):
            return leaving.code or 0
        print(leaving.code, file=sys.stderr)
    except BaseException as error:
        trace = error.__traceback__
        while trace is not None and trace.tb_frame.f_code.co_filename == __file__:
            trace = trace.tb_next
        sys.last_value, sys.last_traceback = error, trace
        try:
            sys.excepthook(type(error), error.with_traceback(trace), trace)
        except Exception as in_the_hook:
            sys.__excepthook__(type(in_the_hook), in_the_hook, in_the_hook.__traceback__)
        return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    else:
        return 0
    return 1
