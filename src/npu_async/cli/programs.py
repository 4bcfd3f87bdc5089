"""Checks the program that a command is given, and sets up its environment."""

import importlib.util
import os
import shutil
import sys
from collections.abc import Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Annotated

import typer

import npu_async as npu
from npu_async.dropin.environment import MODULE_FLAG, NODE
from npu_async.faults import trial

Words = Annotated[
    list[str], typer.Argument(metavar="SCRIPT [ARGS] | -m MODULE [ARGS] | -- COMMAND...")
]
IsAModule = Annotated[
    bool, typer.Option(MODULE_FLAG, "--module", help="Run a module, as python -m does.")
]


def is_a_script(words: list[str]) -> bool:
    """Return whether the words name a script, as opposed to a command that follows `--`."""
    return sys.argv[-len(words) - 1] != "--"


def prepare_environment(nproc: int | None) -> None:
    """Leave any enclosing job, and set the ranks' threads. Call it before torch is imported."""
    for name in (NODE, trial.VARIABLE):
        os.environ.pop(name, None)
    if nproc is not None and nproc > 1:
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # as torchrun does


def check_program(words: Sequence[str], is_script: bool) -> None:
    """Refuse a script, a module or a command that does not exist."""
    word = words[0]
    # `python`, `torchrun` and `pytest` are to be those of an environment that has npu_async.
    own = str(Path(sys.executable).parent)
    os.environ["PATH"] = os.pathsep.join((own, os.environ.get("PATH", os.defpath)))
    if not is_script:
        if shutil.which(word) is None:
            hint = "; a script needs no --" if word.endswith(".py") else ""
            raise npu.InputError(f"{word}: no such command{hint}")
    elif word == MODULE_FLAG:
        _check_module(words[1])
    elif not os.path.isfile(word):
        hint = f"; to run a command, put -- before it: run -- {word}" if shutil.which(word) else ""
        raise npu.InputError(f"{word}: no such script{hint}")
    elif word.endswith(".sh"):
        raise npu.InputError(f"{word}: a script is Python; run a shell's as -- bash {word}")


def _check_module(name: str) -> None:
    """Look only for the outermost package, since finding an inner module would run its code."""
    if name.endswith(".py") and os.path.isfile(name):
        raise npu.InputError(f"{name} is a script, and needs no {MODULE_FLAG}")
    package = name.partition(".")[0]
    is_found = package and (
        PathFinder.find_spec(package, [os.getcwd()]) or importlib.util.find_spec(package)
    )
    if not is_found:
        raise npu.InputError(f"{name}: no such module")
