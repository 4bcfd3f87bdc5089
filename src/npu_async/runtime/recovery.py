"""The recovery calls of `torch_npu.npu`, and `reinit_process_group`. None checks their order."""

from npu_async.device.device import Abort, Device
from npu_async.device.driver_error import DriverError
from npu_async.device.host import Steps, Wait
from npu_async.device.stream_calls import SYNC_DEVICE
from npu_async.engine.actor import Signal
from npu_async.errors import FORCE_STOP
from npu_async.events.derived import DeviceRestarted, DeviceStopped, StreamsRebuilt, UceChecked
from npu_async.events.inputs import Call, CheckUce, ReinitGroup, RestartDevice, StopDevice
from npu_async.hccl.watchdog import Clear, WatchdogState
from npu_async.runtime.process import Process
from npu_async.settings.limits import MILLISECOND

CALL_TIME = MILLISECOND
REPAIR_TIME = 10 * MILLISECOND


def _begin(process: Process, call: RestartDevice | CheckUce | ReinitGroup, work: int) -> Steps:
    """Take the call's time, and fail if a fault that it triggers hits the device."""
    struck = yield from process.injector.on_call(call)
    yield process.host.sleep(work, "the driver")
    if struck:
        process.device_at(call.device).check(call.event.removeprefix("call."))


def stop_device(process: Process, call: StopDevice) -> Steps:
    """Abort all that the device holds and stop the watchdogs. Return 0, or 1 if it failed."""
    host, device, log = process.host, process.device_at(call.device), process.log
    host.hold_gil(call)
    device.stopped = DriverError(FORCE_STOP, "", call)
    if device.queue.enabled:
        device.queue.close_over(device.stopped)
    struck = yield from process.injector.on_call(call)
    over = Signal()
    device.send(Abort(device.stopped, over, fails=struck))
    for comm in process.groups.comms():
        if comm.device == device.index:
            comm.suspend(call)
    yield Wait(lambda: "the driver to abort its tasks", over)
    result = int(device.error is not None)
    stopped = log.begin_outage(DeviceStopped(result), device.error.event if device.error else call)
    if not call.device_only:
        process.force_stop = True
        for group in process.groups.values():
            group.set_watchdog_status(WatchdogState.STOP, stopped)
    host.nudge()
    return result


def rebuild_streams(process: Process, call: Call) -> None:
    process.log.emit(StreamsRebuilt(process.device_at(call.device).rebuild_streams()), call)


def restart_device(process: Process, call: RestartDevice) -> Steps:
    """Repair the memory that was noticed as bad, reopen the queue and run the watchdogs again."""
    host, device, noticed = process.host, process.device_at(call.device), process.host.noticed
    host.hold_gil(call)
    if call.rebuild_all_resources:
        if not call.disable_tensor_unsafe_check:
            process.unsafe.mark(device.allocator.live)
            process.unsafe.check_enabled = True
        rebuild_streams(process, call)
    yield from _begin(process, call, REPAIR_TIME if noticed.uce_ranges else CALL_TIME)
    repaired = len(noticed.uce_ranges)
    for used in process.devices.values():
        used.bad_pages.repair(noticed.uce_ranges)
    noticed.uce_ranges, noticed.ecc = [], False
    device.queue.reopen(call)
    device.stopped = None
    process.job.program.on_restart(process.log.rank)
    for used in process.devices.values():
        used.allocator.drop_stream_events()
    if not call.device_only:
        process.force_stop = False
        for group in process.groups.values():
            group.watchdog.send(Clear(call))
            group.set_watchdog_status(WatchdogState.RUN, call)
    yield host.sleep(2 * host.lag, "its watchdogs")
    process.log.recovery_step(DeviceRestarted(repaired), call)
    if device.error is None:
        process.log.back_in_service()


def check_uce_in_memory(process: Process, call: CheckUce) -> Steps:
    """Return where an uncorrectable error lies, and mark the tensors that it has hit."""
    yield from _begin(process, call, CALL_TIME)
    result, marked = _classify(process, process.device_at(call.device))
    process.log.recovery_step(UceChecked(result, marked), call)
    return result


def _classify(process: Process, device: Device) -> tuple[int, tuple[int, ...]]:
    """Return the result of `check_uce_in_memory`, and the blocks that have been hit.

    0: no error is known. 1: outside the allocator. 2: temporary memory. 3: a live tensor.
    """
    allocator, noticed = device.allocator, process.host.noticed
    if noticed.ecc:
        return 3, ()
    if not noticed.uce_ranges:
        return 0, ()
    if not any(map(allocator.overlapping, noticed.uce_ranges)):
        noticed.uce_ranges = []
        return 1, ()
    device.check(SYNC_DEVICE)  # emptying the cache synchronises
    for used in process.devices.values():
        used.allocator.empty_cache()
    process.unsafe.check_enabled = True
    noticed.uce_ranges = [span for span in noticed.uce_ranges if allocator.overlapping(span)]
    hit = (block.allocation for span in noticed.uce_ranges for block in allocator.overlapping(span))
    marked = tuple(dict.fromkeys(allocation.id for allocation in hit if allocation))
    process.unsafe.mark(block for block in marked if block in allocator.live)
    return 3 if noticed.uce_ranges else 2, marked


def reinit_process_group(process: Process, call: ReinitGroup) -> Steps:
    """Have a group connect anew at its next call, or else resume all groups' communicators."""
    # The name is looked up only now: the group may have been destroyed during the call's wait.
    for group in process.groups.values():
        if not call.rebuild_link:
            group.resume_comms(call)
        elif group.name == call.group:
            group.delete_store_keys()
            group.abort_comms(call)
    yield from _begin(process, call, CALL_TIME)
