"""The host's calls on a work."""

from npu_async.device import stream_calls
from npu_async.device.host import Steps, Wait
from npu_async.device.ops import Op
from npu_async.device.stream import Stream
from npu_async.engine.actor import next_tick
from npu_async.errors import ErrCode, Failure, dist_failure
from npu_async.events.derived import WatchdogTimeout
from npu_async.events.inputs import WaitWork
from npu_async.hccl.backend import Backend
from npu_async.hccl.work import Work
from npu_async.settings.limits import MILLISECOND


def wait(backend: Backend, work: Work, call: WaitWork, current: Stream) -> Steps:
    """Make the current stream wait for a work, and the host if the call or a setting says so."""
    device = work.device
    device.note_wait(is_of_the_host=work.name == "barrier" or backend.settings.blocking_wait)
    if work.memory is not None:
        work.memory.after_wait()
    if work.state == "withdrawn":
        device.queue.check()
        return
    if call.host:
        device.queue.check()
    else:
        yield from stream_calls.enqueue(device, Op(backend.log, call, after=work), current)
    if backend.settings.blocking_wait:
        yield from _poll_until_done(backend, work, call)
    if work.name == "barrier":
        yield from stream_calls.synchronize_device(device)
    elif call.host:
        yield from stream_calls.wait_for(device, [work], stream_calls.SYNC_STREAM)


def is_completed(backend: Backend, work: Work) -> bool:
    """Return whether a work has completed. As upstream, an error of its communicator counts too."""
    backend.host.raise_late_error()
    if work.worker is not None and work.comm.poll("host"):
        return True
    return _end_event_fired(backend, work)


def _end_event_fired(backend: Backend, work: Work) -> bool:
    """Query the work's end event, which raises an untagged fault and stashes a tagged one."""
    fault = work.device.error
    if work.state == "completed" or fault is None:
        return work.state == "completed"
    if not fault.code.tag:
        failure = dist_failure("", ErrCode.INTERNAL)
        failure.cause = fault.event
        raise failure
    backend.stash(work.device, fault, work.call.group)
    return False


def _poll_until_done(backend: Backend, work: Work, call: WaitWork) -> Steps:
    """Do the watchdog's job every millisecond, as TORCH_HCCL_BLOCKING_WAIT has the caller do."""
    engine, device = backend.host.engine, work.device
    began = engine.now()
    was_pending = not work.done
    deadline = None if work.timeout is None else work.created_ns + work.timeout
    while not (error := work.comm.poll("wait")):
        if was_pending and device.stopped is not None and work.state != "completed":
            raise device.failure(device.stopped, stream_calls.SYNC_STREAM)
        # Awaiting a work also synchronises, which raises what a mere poll would swallow.
        if (work.done and (call.host or not was_pending)) or _end_event_fired(backend, work):
            return
        if work.state == "withdrawn":
            return
        if deadline is not None and engine.now() >= deadline:
            text = work.timeout_text(engine.now())
            event = WatchdogTimeout(work.call.op, text, group=work.call.group)
            backend.log.begin_outage(event, backend.log.chain or work.request)
            work.comm.destroy("blocking wait", event)
            raise Failure(event.text, cause=event)
        yield Wait(work.describe, None if work.done else work, deadline, polling=True)
        if device.stopped is None:
            tick = next_tick(began, MILLISECOND, engine.now())
            yield Wait(work.describe, until=tick)
    work.comm.destroy("blocking wait", error.event)  # and it stays cached
    raise Failure(error.text, cause=error.event)
