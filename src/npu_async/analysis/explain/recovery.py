"""Checks one process's recovery calls against the order that hardware needs."""

from collections.abc import Mapping
from typing import NamedTuple

from npu_async import errors
from npu_async.events import derived, inputs
from npu_async.events.base import Event

ADVICE = {
    "no stop": "restart_device came without stop_device, so the fault stays and returns at the "
    "next call",
    "no restart": "stop_device was not followed by restart_device, so every call raises FORCE STOP",
    "no reinit": "a collective came after stop_device with no reinit_process_group, so its "
    "communicator is still suspended",
    "early check": "check_uce_in_memory came before stop_device, so it can raise the UCE again",
    "late check": "check_uce_in_memory came after restart_device, and so returns 0",
    "no check": "restart_device came without check_uce_in_memory, so damaged tensors are not "
    "marked and may be used silently",
    "unsafe": "a tensor that the UCE damaged was used before anything was copied into it",
    "no repair": "the check of a damaged tensor was lifted, but no data was received or loaded "
    "to repair it",
    "not stopped": "other ranks were stopped but this one was not, so it stayed blocked in its "
    "collective until a timer fired",
    "nothing": "stop_device was never called after the device's error",
}
_RECEIVING = ("broadcast", "recv", "batch_isend_irecv", "scatter")


class Mistake(NamedTuple):
    """A recovery step that was left out, or that came in the wrong order."""

    kind: str  # a key of `ADVICE`
    source: str | None

    def advice(self) -> str:
        return ADVICE[self.kind] + (f" ({self.source})" if self.source else "")


class Recovery(NamedTuple):
    """How far a process has come in its recovery."""

    error: derived.DeviceFailed | None  # that no stop has cleared
    stop: inputs.StopDevice | None  # that no restart has followed
    in_progress: inputs.ControlCall | None
    unrepaired: inputs.Call | None  # lifted the check of a tensor that is still damaged
    was_stopped: bool
    restarts: int
    mistakes: Mapping[str, str | None]  # so far, with the line of each

    @property
    def is_back(self) -> bool:
        """Whether the device is neither in error nor stopped."""
        return self.error is None and self.stop is None


def call_name(call: inputs.Call) -> str:
    """Return the name by which a program knows a call, such as `stop_device`."""
    return call.event.removeprefix("call.")


def mistakes_of(recovery: Recovery, has_failed: bool) -> dict[str, str | None]:
    """Return the mistakes made on the way, and the steps that had not come when the job ended."""
    mistakes = dict(recovery.mistakes)
    if has_failed and recovery.stop is not None and recovery.in_progress is None:
        mistakes["no restart"] = recovery.stop.source
    can_recover = recovery.error is not None and recovery.error.code != errors.VECTOR_CORE.number
    if has_failed and can_recover and not recovery.was_stopped and not mistakes:
        mistakes["nothing"] = None
    if recovery.unrepaired is not None:
        mistakes["no repair"] = recovery.unrepaired.source
    return mistakes


class RecoverySteps:
    """Folds a process's events into its `Recovery`."""

    def __init__(self, sees_all_ops: bool) -> None:
        self.is_watching = False  # whether ordinary calls matter just now
        self._sees_all_ops = sees_all_ops
        self._mistakes: dict[str, str | None] = {}
        self._error: derived.DeviceFailed | None = None
        self._stop: inputs.StopDevice | None = None
        self._in_progress: inputs.ControlCall | None = None
        self._restarts = 0
        self._was_stopped = False
        self._has_uce = False
        self._checked = False
        self._connected: set[str | None] = set()
        self._suspended: set[str | None] = set()
        self._damaged: set[int | None] = set()
        self._lifted: inputs.Call | None = None
        self._has_new_data = False  # which a launched function may have put anywhere

    def snapshot(self) -> Recovery:
        """Return how far the process has come so far."""
        is_damaged = self._damaged and self._sees_all_ops and not self._has_new_data
        return Recovery(
            self._error,
            self._stop,
            self._in_progress,
            self._lifted if is_damaged else None,
            self._was_stopped,
            self._restarts,
            dict(self._mistakes),
        )

    def see(self, event: Event) -> None:
        """Take the process's next event."""
        match event:
            case inputs.StopDevice() | inputs.RestartDevice() | inputs.CheckUce():
                self._in_progress = event
            case derived.DeviceStopped() | derived.DeviceRestarted() | derived.UceChecked():
                self._in_progress = None
            case derived.HostRaised(call="stop_device" | "restart_device" | "check_uce_in_memory"):
                self._in_progress = None
        self._follow(event)
        self.is_watching = bool(self._suspended or self._damaged)

    def _follow(self, event: Event) -> None:
        """Update what is known of the device, its communicators and its damaged blocks."""
        match event:
            case derived.DeviceFailed(code=code) if code not in errors.TIMEOUTS:
                self._error = event
                self._has_uce |= code == errors.UCE.number
                self._checked = False
            case inputs.StopDevice():
                self._stop, self._was_stopped = event, True
                self._suspended |= self._connected
            case derived.DeviceStopped(result=0):
                self._error = None
            case inputs.CheckUce():
                self._on_check(event)
            case derived.UceChecked(unsafe_blocks=blocks):
                self._damaged.update(blocks)
                if blocks:
                    self._has_new_data = False
            case inputs.RestartDevice():
                self._on_restart(event)
            case derived.CommCreated():
                self._connected.add(event.group)
            case derived.CommResumed():
                self._suspended.discard(event.group)
            case derived.CommDestroyed():
                self._suspended.discard(event.group)
                self._connected.discard(event.group)
            case derived.HostRaised() | inputs.KernelError():
                if self._damaged and event.reason == "unsafe-data":
                    self._mistakes.setdefault("unsafe", None)
            case inputs.Call():
                self._on_ordinary_call(event)

    def _on_check(self, call: inputs.CheckUce) -> None:
        """Note a `check_uce_in_memory`, which has to come between the stop and the restart."""
        if self._error is not None and self._stop is None and self._has_uce:
            self._note_mistake("early check", call)
        elif self._stop is None and "no check" in self._mistakes:
            del self._mistakes["no check"]
            self._note_mistake("late check", call)
        self._checked = True

    def _on_restart(self, call: inputs.RestartDevice) -> None:
        """Note a `restart_device`, which has to follow a stop and, after a UCE, a check."""
        if self._error is not None and self._stop is None:
            self._note_mistake("no stop", call)
        elif self._has_uce and not self._checked and not call.rebuild_all_resources:
            self._note_mistake("no check", call)
        self._stop, self._has_uce = None, False
        self._restarts += 1

    def _on_ordinary_call(self, call: inputs.Call) -> None:
        """Note an ordinary call, which may use a suspended group or repair a damaged block."""
        match call:
            case inputs.Collective():
                if call.group in self._suspended and self._stop is None:
                    self._note_mistake("no reinit", call)
                self._has_new_data |= call.name in _RECEIVING or bool(call.outputs)
            case inputs.LoadStorage():
                self._has_new_data = True
            case inputs.LaunchCall():
                self._damaged -= {tensor.block for tensor in call.tensors[: call.copies]}
            case inputs.Free() | inputs.MarkSafe(inside=int()):
                self._damaged.discard(call.block)
            case inputs.BlockBatch() if self._damaged:
                self._damaged -= call._freed_older_blocks()
            case inputs.MarkSafe() if call.block in self._damaged:
                self._lifted = call
            case inputs.SetUnsafeCheck(enabled=False) if self._damaged:
                self._lifted = call

    def _note_mistake(self, mistake: str, call: inputs.Call) -> None:
        self._mistakes.setdefault(mistake, call.source)
