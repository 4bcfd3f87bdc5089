"""Hooks on forward passes, and on the calls by which tensors leave torch.

They are in place whether or not a job has faults, and pass straight through while nothing listens.
`import torch` may load this module, so it imports no other part of the core.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Protocol, TypeVar

import torch
from torch._C._dynamo import eval_frame

from npu_async import patches

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Listener = TypeVar("_Listener")
ForwardListener = Callable[[torch.nn.Module, object], None]

# Each with its parameters for what is saved and for where, if that is a file.
_SAVERS = {
    "torch.serialization:save": ("obj", "f"),
    "safetensors.torch:save_file": ("tensors", "filename"),
    "safetensors.torch:save": ("tensors", None),
}
# These give the program, or another process, the elements of the object that they are called on.
_READERS = (
    "torch:Tensor.numpy",
    "torch:Tensor.tolist",
    "torch:UntypedStorage._share_fd_cpu_",
    "torch:UntypedStorage._share_filename_cpu_",
)
# torch pickles a tensor's attributes, and sets them again even under `weights_only`.
_ORIGIN = "_npu_async_origin"


class Carrier(Protocol):
    """Writes and reads a text that travels in a tensor's pickle."""

    def describe(self, tensor: torch.Tensor) -> str | None: ...
    def restore(self, tensor: torch.Tensor, text: str) -> None: ...


class SaveListener(Protocol):
    """Hears of each call that has taken tensors out of torch. `how` is the function's name."""

    def note_save(self, how: str, value: object, file: object) -> None: ...
    def note_read(self, how: str, value: object) -> None: ...


# The patches are the whole process's, and so these are.
_forward_listeners: list[ForwardListener] = []
_save_listeners: list[SaveListener] = []
_carriers: list[Carrier] = []
_users: list[object] = []
_undo = contextlib.ExitStack()


@contextlib.contextmanager
def in_place() -> Iterator[None]:
    """Keep the hooks in place meanwhile. Several users can do so at once, and end in any order."""
    if not _users:
        _apply()
    try:
        with _listed(_users, object()):
            yield
    finally:
        if not _users:
            _undo.close()


def before_forwards(listener: ForwardListener) -> contextlib.AbstractContextManager[None]:
    """Return a context in which `listener` gets each module about to run eagerly, and its input."""
    return _listed(_forward_listeners, listener)


def is_a_forward(frame: FrameType) -> bool:
    """Return whether a frame is that of the hook around a module's call."""
    return frame.f_code.co_name == "tell_and_run" and frame.f_globals is globals()


def after_saves(listener: SaveListener) -> contextlib.AbstractContextManager[None]:
    """Return a context in which `listener` hears of each save, and each read of elements."""
    return _listed(_save_listeners, listener)


def carrying(carrier: Carrier) -> contextlib.AbstractContextManager[None]:
    """Return a context in which `carrier` says what travels with a tensor that is saved."""
    return _listed(_carriers, carrier)


def origin_of(tensor: torch.Tensor) -> str | None:
    """Return the text that is to be saved with a tensor, if there is any."""
    return _carriers[0].describe(tensor) if _carriers else None


def restore_origin(tensor: torch.Tensor, text: str) -> None:
    """Give a loaded tensor what `origin_of` has said of the saved one."""
    if _carriers:
        _carriers[0].restore(tensor, text)


def carry_in_pickles() -> None:
    """Have each tensor's origin travel in its pickle."""

    def with_origin(reduce: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(reduce)
        def reduce_with_origin(tensor: torch.Tensor, protocol: int) -> Any:
            rebuild, arguments = reduce(tensor, protocol)
            if (text := origin_of(tensor)) is None:
                return rebuild, arguments
            state = {_ORIGIN: text}
            return torch._tensor._rebuild_from_type_v2, (rebuild, type(tensor), arguments, state)

        return never_compiled(reduce_with_origin)

    patches.wrap("torch:Tensor.__reduce_ex__", with_origin)
    patches.assign(f"torch:Tensor.{_ORIGIN}", property(fset=restore_origin))


def never_compiled(function: _Function, with_callees: bool = True) -> _Function:
    """Keep `torch.compile` from compiling the function when it meets it between two graphs.

    A wrapper's code is shared by all that it wraps, so it would soon reach the limit of recompiles.
    `torch.compiler.disable` would import the compiler, which takes seconds, and break the graph.
    """
    skip, default = eval_frame._FrameAction.SKIP, eval_frame._FrameAction.DEFAULT
    strategy = eval_frame._FrameExecStrategy(skip, skip if with_callees else default)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


@contextlib.contextmanager
def _listed(listeners: list[_Listener], listener: _Listener) -> Iterator[None]:
    listeners.append(listener)
    try:
        yield
    finally:
        listeners.remove(listener)


def _apply() -> None:
    _undo.enter_context(patches.wrap("torch.nn:Module._call_impl", _hooked_forward))
    for target, (what, where) in _SAVERS.items():
        hooked = functools.partial(_hooked_saver, what=what, where=where)
        _undo.enter_context(patches.wrap(target, hooked, lazily=True, everywhere=True))
    for target in _READERS:
        _undo.enter_context(patches.wrap(target, _hooked_reader))


def _hooked_forward(run_module: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(run_module)
    def tell_and_run(module: torch.nn.Module, /, *args: Any, **options: Any) -> Any:
        if _forward_listeners:
            _tell_of_forward(module, (args, options))
        return run_module(module, *args, **options)

    return never_compiled(tell_and_run, with_callees=False)


@never_compiled
def _tell_of_forward(module: torch.nn.Module, arguments: object) -> None:
    if not (torch.compiler.is_compiling() or torch._C._is_tracing()):
        for listener in tuple(_forward_listeners):
            listener(module, arguments)


def _hooked_saver(save: Callable[..., Any], what: str, where: str | None) -> Callable[..., Any]:
    @functools.wraps(save)
    def save_and_tell(*args: Any, **options: Any) -> Any:
        result = save(*args, **options)
        for listener in tuple(_save_listeners):
            given = inspect.signature(save).bind(*args, **options).arguments
            listener.note_save(save.__name__, given[what], given[where] if where else None)
        return result

    return never_compiled(save_and_tell)


def _hooked_reader(read: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(read)
    def read_and_tell(value: object, /, *args: Any, **options: Any) -> Any:
        result = read(value, *args, **options)
        if _save_listeners and not torch.compiler.is_compiling():
            for listener in tuple(_save_listeners):
                listener.note_read(read.__name__, value)
        return result

    return never_compiled(read_and_tell)
