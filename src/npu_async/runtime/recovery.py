"""The recovery calls of `torch_npu.npu`, and `reinit_process_group`. None checks their order."""

from __future__ import annotations

from typing import TYPE_CHECKING

from npu_async.device.device import Abort
from npu_async.device.driver_error import DriverError
from npu_async.device.host import Steps, Wait
from npu_async.device.stream_calls import SYNC_DEVICE
from npu_async.engine.actor import Signal
from npu_async.errors import FORCE_STOP
from npu_async.events.derived import DeviceRestarted, DeviceStopped, StreamsRebuilt, UceChecked
from npu_async.events.inputs import CheckUce, ReinitGroup, RestartDevice, StopDevice
from npu_async.hccl.watchdog import Clear, Status
from npu_async.settings.limits import MILLISECOND

if TYPE_CHECKING:
    from npu_async.runtime.process import Process

CALL_TIME = MILLISECOND
REPAIR_TIME = 10 * MILLISECOND


def _begin(process: Process, call: RestartDevice | CheckUce | ReinitGroup, work: int) -> Steps:
    """Take the call's time, and fail if a fault that it triggers hits the device."""
    struck = yield from process.injector.on_call(call)
    yield process.host.sleep(work, "the driver")
    if struck:
        process.device.check(call.event.removeprefix("call."))


def stop_device(process: Process, call: StopDevice) -> Steps:
    host, device, log = process.host, process.device, process.log
    host.hold_gil(call)
    device.stopped = DriverError(FORCE_STOP, "", call)
    if device.queue.enabled:
        device.queue.close_over(device.stopped)
    struck = yield from process.injector.on_call(call)
    over = Signal()
    device.send(Abort(device.stopped, over, fails=struck))
    for comm in process.backend.comms():
        comm.suspend(call)
    yield Wait(lambda: "the driver to abort its tasks", over)
    result = int(device.error is not None)
    stopped = log.trouble(DeviceStopped(result), device.error.event if device.error else call)
    process.force_stop = True
    for group in process.backend.groups.values():
        group.set_watchdog_status(Status.STOP, stopped)
    host.nudge()
    return result


def restart_device(process: Process, call: RestartDevice) -> Steps:
    host, device, noticed = process.host, process.device, process.host.noticed
    host.hold_gil(call)
    if call.rebuild_all_resources:
        if not call.disable_tensor_unsafe_check:
            process.unsafe.mark_all()
            process.unsafe.check_enabled = True
        process.log.emit(StreamsRebuilt(device.rebuild_streams()), call)
    yield from _begin(process, call, REPAIR_TIME if noticed.uce_ranges else CALL_TIME)
    repaired = len(noticed.uce_ranges)
    noticed.uce_ranges, noticed.ecc = [], False
    device.queue.reopen(call)
    device.stopped = None
    process.allocator.drop_stream_events()
    process.force_stop = False
    for group in process.backend.groups.values():
        group.watchdog.send(Clear(call))
        group.set_watchdog_status(Status.RUN, call)
    yield host.sleep(2 * host.lag, "its watchdogs")
    process.log.recovery_step(DeviceRestarted(repaired), call)
    if device.error is None:
        process.log.back_in_service()


def check_uce_in_memory(process: Process, call: CheckUce) -> Steps:
    yield from _begin(process, call, CALL_TIME)
    result, marked = _classify(process)
    process.log.recovery_step(UceChecked(result, marked), call)
    return result


def _classify(process: Process) -> tuple[int, tuple[int, ...]]:
    allocator, noticed = process.allocator, process.host.noticed
    if noticed.ecc:
        return 3, ()
    if not noticed.uce_ranges:
        return 0, ()
    if not any(map(allocator.overlapping, noticed.uce_ranges)):
        noticed.uce_ranges = []
        return 1, ()
    process.device.check(SYNC_DEVICE)  # emptying the cache synchronises
    allocator.empty_cache()
    process.unsafe.check_enabled = True
    noticed.uce_ranges = [span for span in noticed.uce_ranges if allocator.overlapping(span)]
    hit = (block.tenant for span in noticed.uce_ranges for block in allocator.overlapping(span))
    tenants = list(dict.fromkeys(filter(None, hit)))
    for tenant in tenants:
        tenant.unsafe = True
    return 3 if noticed.uce_ranges else 2, tuple(tenant.id for tenant in tenants)


def reinit_process_group(process: Process, call: ReinitGroup) -> Steps:
    # By name only now: the group may have been destroyed while this call was held back.
    for group in process.backend.groups.values():
        if not call.rebuild_link:
            group.resume_comms(call)
        elif group.name == call.group:
            group.forget_comms(call)
    yield from _begin(process, call, CALL_TIME)
