"""Finds where in a program a block is being allocated, and remembers that while the block lives."""

import functools
import os
import threading
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from types import FrameType
from typing import NamedTuple

import torch
from torch.autograd.graph import Node
from torch.nn import Module
from torch.optim import Optimizer

from npu_async.device.allocator import Allocator
from npu_async.events.memory import Role
from npu_async.events.source import (
    calling_line,
    is_the_emulators,
    line_of,
    name_unless_machinery,
    other_threads_frames,
    starts_the_program,
)

FORWARD, BACKWARD, STEP = "forward", "backward", "step"
_CALLING_A_MODULE = Module._wrapped_call_impl.__code__
_STEPPING = Optimizer.profile_hook_step(lambda: None).__code__
_TORCH = os.path.dirname(torch.__file__)
# These keep their tensors where no attribute leads, so only the place of the allocation tells.
_ROLES_BY_FOLDER: dict[str, Role] = {
    os.path.join(_TORCH, "nn", "parallel", "distributed"): "gradients",  # DDP's buckets
    os.path.join(_TORCH, "distributed", "fsdp", ""): "communication",
}
_ROLES_BY_PHASE: dict[str | None, Role] = {
    FORWARD: "activations",
    BACKWARD: "temporaries",
    STEP: "temporaries",
    None: "other",
}
_FEWEST_TO_PRUNE = 4096
# With a limit of 64 GiB, blocks from 4 MiB up are traced. An op that writes one takes far longer.
_TRACED_PART = 1 << 14
# Once 8 GiB are reserved, so are those from 4 KiB up, since a leak of small ones may be under way.
_CROWDED_PART, _TRACED_PART_IF_CROWDED = 8, 1 << 24

Site = tuple[int, int]  # an instruction, by the id of its code and its offset there


@dataclass(slots=True)
class Origin:
    """What is known of a block. Its role is a guess from where it was made, until it `is_found`."""

    role: Role = "other"
    source: str | None = None  # the innermost line of the program or of a library, but not torch's
    module: weakref.ref[Module] | None = None
    name: str | None = None  # of its parameter, or of the op that made it outside any module
    phase: str | None = None
    site: Site | None = None  # the innermost outside the emulator
    nbytes: int = 0
    step: int = 0  # of the training, from 1; only a plan counts them
    is_found: bool = False  # among the tensors of a module or an optimizer


def least_traced(allocator: Allocator) -> int:
    """Return the size from which a block weighs enough to be worth a look at the stack."""
    share = allocator.share
    is_crowded = allocator.reserved * _CROWDED_PART > share
    return share // (_TRACED_PART_IF_CROWDED if is_crowded else _TRACED_PART)


def modules_running(frame: FrameType | None, at_most: int) -> int:
    """Count the calls of modules that a frame lies within."""
    count = 0
    while frame is not None and count < at_most:
        if frame.f_code is _CALLING_A_MODULE:
            count += 1
        frame = frame.f_back
    return count


class Origins:
    """Keeps the origins of a process's blocks. Any thread may call it."""

    def __init__(self) -> None:
        self.by_block: dict[int, Origin] = {}
        self._gathered: set[tuple[Site | None, int]] = set()  # where and how large
        self._prune_at = _FEWEST_TO_PRUNE
        self._latest = Origin()
        self._backward: tuple[int, str | None] = (-1, None)  # a graph task, and who waits for it

    def here(self, frame: FrameType | None, is_recorded: bool = False) -> Origin:
        """Return the origin of a block that this thread allocates now.

        `is_recorded` says that autograd has recorded an op since the thread's last allocation.
        """
        origin, role = _read_stack(frame)
        latest, task = self._latest, torch._C._current_graph_task_id()
        is_same_op = origin.site == latest.site and origin.source == latest.source
        if origin.phase is None and task < 0 and is_same_op and latest.phase == FORWARD:
            is_recorded = True  # as for the second result of an op
        if origin.phase is None and is_recorded:
            origin.phase = FORWARD  # a loss, or a model that is a plain function
        origin.role = role or _ROLES_BY_PHASE[origin.phase or (BACKWARD if task >= 0 else None)]
        if origin.phase == STEP:
            origin.name = "the optimizer's step"
        elif task >= 0:
            origin.phase = BACKWARD
            origin.source = origin.source or self._line_waiting_for(task)
            if origin.module is None and (node := torch._C._current_autograd_node()) is not None:
                origin.name = _name_of_node(node)
        self._latest = origin
        return origin

    def keep(self, block: int, origin: Origin, allocators: Iterable[Allocator]) -> None:
        """Remember a block's origin, and now and then forget those of freed blocks."""
        self.by_block[block] = origin
        if len(self.by_block) < self._prune_at:
            return
        live = {block for allocator in allocators for block in tuple(allocator.live)}
        newest = max(live, default=0)  # The allocator may have yet to hear of later ones.
        for known in tuple(self.by_block):
            if known < newest and known not in live:
                self.by_block.pop(known, None)
        self._prune_at = max(_FEWEST_TO_PRUNE, 2 * len(self.by_block))

    def note_role(self, block: int, role: Role, name: str) -> None:
        """Give a block the role of a tensor in it, unless another tensor has done so."""
        origin = self.by_block.setdefault(block, Origin())
        if not origin.is_found:
            origin.role, origin.name, origin.is_found = role, name, True
            if role == "weights" and origin.phase in (FORWARD, BACKWARD):
                self._gathered.add((origin.site, origin.nbytes))

    def is_found(self, block: int | None) -> bool:
        """Return whether a tensor has given the block its role."""
        origin = self.by_block.get(block or 0)
        return origin is not None and origin.is_found

    def role_of(self, origin: Origin) -> Role:
        """Return a block's role.

        Sharded weights are gathered for a moment, often when no module refers to them. Such a block
        is known by its size and its site, which it shares with one that was found in a module.
        """
        is_gathered = not origin.is_found and (origin.site, origin.nbytes) in self._gathered
        return "weights" if is_gathered else origin.role

    def _line_waiting_for(self, task: int) -> str | None:
        """Return the line that waits in `backward`. It looks once, as that reads every thread.

        A program that calls autograd's engine by itself leaves no frame of torch's to look for.
        """
        if self._backward[0] != task:
            main = threading.main_thread().ident or 0
            self._backward = task, calling_line() or line_of(other_threads_frames().get(main))
        return self._backward[1]


def _name_of_node(node: Node) -> str:
    """Name a step of a backward pass. The emulator's own classes would tell the user nothing."""
    function = getattr(node, "_forward_cls", None)
    is_own = function is not None and function.__module__.startswith("npu_async.")
    return "a fused operator's backward" if is_own else node.name()


class _File(NamedTuple):
    """What a source file says of the blocks that its code allocates."""

    name: str | None  # for the log, if it is the program's or a library's
    role: Role | None
    is_the_emulators: bool
    starts_the_program: bool


@functools.cache
def _file_at(path: str) -> _File:
    role = next((role for start, role in _ROLES_BY_FOLDER.items() if path.startswith(start)), None)
    return _File(
        name_unless_machinery(path), role, is_the_emulators(path), starts_the_program(path)
    )


def _read_stack(frame: FrameType | None) -> tuple[Origin, Role | None]:
    """Return what the frames say of a block, and its role if the torch code that runs has one."""
    origin, role = Origin(), None
    while frame is not None and (origin.source is None or origin.phase is None):
        code = frame.f_code
        if origin.phase is None and code is _CALLING_A_MODULE:
            origin.phase, origin.module = FORWARD, weakref.ref(frame.f_locals["self"])
        elif origin.phase is None and code is _STEPPING:
            origin.phase = STEP
        elif origin.source is None:
            file = _file_at(code.co_filename)
            if file.starts_the_program:
                break
            if origin.site is None and not file.is_the_emulators:
                origin.site = id(code), frame.f_lasti
            if file.name is not None:
                origin.source = f"{file.name}:{frame.f_lineno}"
            elif origin.phase is None:
                role = role or file.role
        if origin.source is not None and code.co_name == "<module>":  # Beyond it is the launcher.
            break
        frame = frame.f_back
    return origin, role
