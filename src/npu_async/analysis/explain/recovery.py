"""Checks one process's recovery calls against the order that hardware needs."""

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
_RETURNS = {
    inputs.StopDevice: derived.DeviceStopped,
    inputs.RestartDevice: derived.DeviceRestarted,
    inputs.CheckUce: derived.UceChecked,
}
_RECEIVING = ("broadcast", "recv", "batch_isend_irecv", "scatter")


class RecoverySteps:
    __slots__ = (
        "_checked", "_connected", "_damaged", "_has_new_data", "_has_uce", "_lifted",
        "_sees_all_ops", "_stop", "_suspended", "error", "in_progress", "is_watching", "mistakes",
        "restarts", "was_stopped",
    )  # fmt: skip

    def __init__(self, sees_all_ops: bool) -> None:
        self.mistakes: dict[str, str | None] = {}  # with the line of each
        self.error: derived.DeviceFailed | None = None  # that no stop has cleared
        self.in_progress: inputs.ControlCall | None = None
        self.was_stopped = False
        self.restarts = 0
        self.is_watching = False  # whether ordinary calls matter just now
        self._sees_all_ops = sees_all_ops
        self._stop: inputs.StopDevice | None = None
        self._has_uce = self._checked = False
        self._connected: set[str | None] = set()
        self._suspended: set[str | None] = set()
        self._damaged: set[int | None] = set()
        self._lifted: inputs.Call | None = None
        self._has_new_data = False  # which a launched function may have put anywhere

    @property
    def is_back(self) -> bool:
        return self.error is None and self._stop is None

    def see(self, event: Event) -> None:
        if type(event) in _RETURNS:
            assert isinstance(event, inputs.ControlCall)
            self.in_progress = event
        elif isinstance(event, (*_RETURNS.values(), derived.HostRaised)):
            is_other_call = getattr(event, "call", None) not in (None, *_NAMES)
            self.in_progress = self.in_progress if is_other_call else None
        self._follow(event)
        self.is_watching = bool(self._suspended or self._damaged)

    def finish(self, failed: bool) -> None:
        if failed and self._stop is not None and self.in_progress is None:
            self._note("no restart", self._stop)
        can_recover = self.error is not None and self.error.code != errors.VECTOR_CORE.number
        if failed and can_recover and not self.was_stopped and not self.mistakes:
            self.mistakes["nothing"] = None
        if self._damaged and self._lifted and self._sees_all_ops and not self._has_new_data:
            self._note("no repair", self._lifted)

    def _follow(self, event: Event) -> None:
        match event:
            case derived.DeviceFailed(code=code) if code not in errors.TIMEOUTS:
                self.error = event
                self._has_uce |= code == errors.UCE.number
                self._checked = False
            case inputs.StopDevice():
                self._stop, self.was_stopped = event, True
                self._suspended |= self._connected
            case derived.DeviceStopped(result=0):
                self.error = None
            case inputs.CheckUce():
                self._check(event)
            case derived.UceChecked(unsafe_blocks=blocks):
                self._damaged.update(blocks)
                self._has_new_data &= not blocks
            case inputs.RestartDevice():
                self._restart(event)
            case derived.CommCreated():
                self._connected.add(event.group)
            case derived.CommResumed():
                self._suspended.discard(event.group)
            case derived.CommDestroyed():
                self._suspended.discard(event.group)
                self._connected.discard(event.group)
            case derived.HostRaised(error=text) | inputs.KernelError(error=text):
                if "There is unsafe data" in text and self._damaged:
                    self.mistakes.setdefault("unsafe", None)
            case inputs.Call():
                self._use(event)

    def _check(self, call: inputs.CheckUce) -> None:
        if self.error is not None and self._stop is None and self._has_uce:
            self._note("early check", call)
        elif self._stop is None and self.mistakes.pop("no check", False) is not False:
            self._note("late check", call)
        self._checked = True

    def _restart(self, call: inputs.RestartDevice) -> None:
        if self.error is not None and self._stop is None:
            self._note("no stop", call)
        elif self._has_uce and not self._checked and not call.rebuild_all_resources:
            self._note("no check", call)
        self._stop, self._has_uce = None, False
        self.restarts += 1

    def _use(self, call: inputs.Call) -> None:
        match call:
            case inputs.Collective():
                if call.group in self._suspended and self._stop is None:
                    self._note("no reinit", call)
                self._has_new_data |= call.name in _RECEIVING or bool(call.outputs)
            case inputs.LoadStorage():
                self._has_new_data = True
            case inputs.Launch():
                self._damaged -= {each.block for each in call.tensors[: call.copies]}
            case inputs.Free() | inputs.MarkSafe(inside=int()):
                self._damaged.discard(call.block)
            case inputs.MarkSafe() if call.block in self._damaged:
                self._lifted = call
            case inputs.SetUnsafeCheck(enabled=False) if self._damaged:
                self._lifted = call

    def _note(self, mistake: str, call: inputs.Call) -> None:
        self.mistakes.setdefault(mistake, call.source)


_NAMES = tuple(str(kind.__struct_config__.tag).removeprefix("call.") for kind in _RETURNS)
