"""The suffix of torch_npu's errors, and its hook for uncaught exceptions."""

import contextlib
import functools
import re
import sys
import threading
from collections.abc import Callable
from types import TracebackType

import torch.distributed as dist

from npu_async import patches
from npu_async.dropin.native.load import native
from npu_async.dropin.native.rules import errors_are_compact
from npu_async.dropin.notes import note
from npu_async.dropin.process.state import state
from npu_async.errors import FORCE_STOP, InputError, error_suffix, message_of, repeatable_text
from npu_async.errors import ErrCode as ErrCode
from npu_async.errors import Module as _SubModuleID
from npu_async.events.inputs import SetForceStop
from npu_async.events.source import raising_line
from npu_async.events.tracebacks import with_users_frames
from torch_npu._not_emulated import stand_ins

__getattr__ = stand_ins(__name__)


def _format_error_msg(submodule: _SubModuleID, error_code: ErrCode) -> str:
    """Return the suffix with the error's code, or nothing where torch_npu leaves it out."""
    if errors_are_compact() or hasattr(sys, "ps1"):
        return ""
    device = native.current_device() if state.is_initialized() else -1
    rank = dist.get_rank() if dist.is_initialized() else -1
    return error_suffix(submodule, error_code, device, rank)


pta_error = functools.partial(_format_error_msg, _SubModuleID.PTA)
ops_error = functools.partial(_format_error_msg, _SubModuleID.OPS)
dist_error = functools.partial(_format_error_msg, _SubModuleID.DIST)
graph_error = functools.partial(_format_error_msg, _SubModuleID.GRAPH)
prof_error = functools.partial(_format_error_msg, _SubModuleID.PROF)


def _force_stop() -> RuntimeError:
    return RuntimeError(f"{FORCE_STOP.tag}.{pta_error(ErrCode.ACL)}")


def _in_a_thread(hook: Callable[..., object], failure: threading.ExceptHookArgs) -> None:
    """Log a thread's uncaught exception, and pass it on with only the user's frames."""
    kind, error, trace, thread = failure
    trace = trace if error is None else with_users_frames(error).__traceback__
    if isinstance(error, Exception):
        where = f" at {line}" if (line := raising_line(error)) else ""
        with contextlib.suppress(InputError, ConnectionError):  # the job has ended
            note(f"thread {getattr(thread, 'name', '')} raised {repeatable_text(error)}{where}")
    hook(threading.ExceptHookArgs((kind, error, trace, thread)))


class _NPUExceptionHandler:
    """Holds the hook for uncaught exceptions, and the text of the one that it has seen."""

    def __init__(self) -> None:
        self.exception: str | None = None
        self._previous_hook = sys.excepthook

    @property
    def force_stop_flag(self) -> bool:
        return state.started is not None and state.started.process.force_stop

    def set_force_stop_exception(self, flag: bool) -> None:
        state.session().call(SetForceStop(bool(flag)))

    def patch_excepthook(self) -> None:
        if sys.excepthook != self._excepthook:
            self._previous_hook = sys.excepthook
            patches.assign("sys:excepthook", self._excepthook)
            patches.wrap("threading:excepthook", lambda hook: functools.partial(_in_a_thread, hook))

    def handle_exception(self) -> None:
        """At exit, follow an uncaught exception with `FORCE STOP`, or a code if it has none."""
        if self.exception is None:
            return
        if self.force_stop_flag:
            raise _force_stop()
        if not re.search(r"ERR\d{5}", self.exception):
            print(_format_error_msg(_SubModuleID.UNKNOWN, ErrCode.EXCEPT).lstrip("\n"))

    def _excepthook(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        """Log an uncaught exception, and print it, as `FORCE STOP` if the flag is set."""
        state.ending.note_uncaught(error)
        if trace is error.__traceback__:
            trace = with_users_frames(error).__traceback__
        if self.force_stop_flag:
            kind, error = RuntimeError, _force_stop().with_traceback(trace)
        self.exception = message_of(error)
        self._previous_hook(kind, error, trace)


_except_handler = _NPUExceptionHandler()
