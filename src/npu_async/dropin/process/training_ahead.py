"""Looks ahead in a program's code for signs that it is going to train.

A training script may evaluate its model before it builds an optimizer, and until then it behaves
just like one that only infers. A doubt counts as training, which merely leaves it without steps.
"""

import dis
import sys
from collections.abc import Iterator
from multiprocessing.process import BaseProcess
from types import CodeType, FrameType, FunctionType
from typing import Any

from torch.optim import Optimizer

from npu_async.events.source import is_the_users, name_unless_machinery

_SIGNS = frozenset({"backward", "optim", "train", "fit"})
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_ALWAYS_JUMPS = ("JUMP_FORWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
_Globals = dict[str, Any]


def is_training_ahead() -> bool:
    """Return whether the code that the calling thread has yet to run may train."""
    seen: set[CodeType] = set()
    return any(
        _may_train(_reachable(frame), frame.f_globals, seen)
        for frame in _frames_of_the_program(sys._getframe())
    )


def _frames_of_the_program(innermost: FrameType) -> Iterator[FrameType]:
    """Yield the frames of the program and its libraries, but not those from before a fork."""
    frame: FrameType | None = innermost
    while frame is not None and frame.f_code is not BaseProcess.run.__code__:
        if name_unless_machinery(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def _reachable(frame: FrameType) -> Iterator[dis.Instruction]:
    """Yield the instructions that a frame can still come to, unless it raises."""
    instructions = list(dis.get_instructions(frame.f_code))
    places = {instruction.offset: place for place, instruction in enumerate(instructions)}
    pending = [max(place for offset, place in places.items() if offset <= frame.f_lasti)]
    visited = set()
    while pending:
        if (place := pending.pop()) in visited or place == len(instructions):
            continue
        visited.add(place)
        yield (instruction := instructions[place])
        if instruction.opcode in (*dis.hasjrel, *dis.hasjabs):
            pending.append(places[instruction.argval])
        if instruction.opname not in (*_ENDS, *_ALWAYS_JUMPS):
            pending.append(place + 1)


def _may_train(
    instructions: Iterator[dis.Instruction], names: _Globals, seen: set[CodeType]
) -> bool:
    """Return whether these instructions, or the functions that they name, have a sign of it."""
    for instruction in instructions:
        callees: list[tuple[CodeType, _Globals]] = []
        if isinstance(instruction.argval, CodeType):
            callees.append((instruction.argval, names))
        elif instruction.opcode in dis.hasname:
            named = names.get(instruction.argval)
            is_an_optimizer = issubclass(type(named), type) and Optimizer in getattr(
                named, "__mro__", ()
            )
            if is_an_optimizer or _SIGNS.intersection(instruction.argval.split(".")):
                return True
            callees += [(own.__code__, own.__globals__) for own in _users_functions(named)]
        for code, own_names in callees:
            if code not in seen:
                seen.add(code)
                if _may_train(dis.get_instructions(code), own_names, seen):
                    return True
    return False


def _users_functions(named: object) -> list[FunctionType]:
    """Return a function, or those of a class or an instance, if the user has written them."""
    kind = named if issubclass(type(named), type) else type(named)
    found = (named, *vars(kind).values())
    functions = (function for function in found if type(function) is FunctionType)
    return [function for function in functions if is_the_users(function.__code__.co_filename)]
