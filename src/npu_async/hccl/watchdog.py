"""A process group's watchdog, and its work-meta list."""

from collections.abc import Iterable
from enum import IntEnum

from msgspec import Struct

from npu_async.device.driver_error import DriverError
from npu_async.device.host import Interrupt
from npu_async.engine.actor import Actor, next_tick
from npu_async.engine.engine import Timer
from npu_async.events import derived
from npu_async.events.base import Event
from npu_async.hccl.backend import Backend
from npu_async.hccl.comm import Comm
from npu_async.hccl.fabric import DumpSignal
from npu_async.hccl.flight_recorder import GroupRecord
from npu_async.hccl.work import Work
from npu_async.settings.limits import SECOND

POLL_PERIOD = SECOND
_FOLD_EVERY = 8  # works


class WatchdogState(IntEnum):
    INIT = 0
    RUN = 1
    STOP = 2


class SetStatus(Struct):
    """Starts or stops a watchdog's passes."""

    status: WatchdogState
    cause: Event


class Clear(Struct):
    """Empties a watchdog's list of works."""

    cause: Event


class Poke:
    """Says that something has changed which the next pass would notice."""


class _Pass:
    """Says that a tick has come at which a pass may find something."""


class _Listed(Struct):
    """Holds a work on the list, and what the watchdog has done about it so far."""

    work: Work
    followed: bool = False
    warned: bool = False
    signalled: bool = False
    # The completed works after it that are only counted, and the last one's sequence number.
    folded: int = 0
    last_seq: int = 0


class _WorkError(Struct):
    """Holds a work's error, and is the message that the wait for a dump is over."""

    listed: _Listed
    text: str
    cause: Event


class Watchdog(Actor):
    """Polls a group's works for errors and timeouts.

    The real one wakes every second. This one skips the ticks at which it would find nothing.
    """

    sleeps_on = True

    def __init__(
        self, backend: Backend, group: str, index: int, record: GroupRecord, comms: Iterable[Comm]
    ) -> None:
        super().__init__(backend.host.engine, f"rank {backend.log.rank} watchdog {group}")
        self.status = WatchdogState.INIT
        self._group = group
        self._index = index
        self._record = record
        self._comms = comms  # a live view of the group's
        self._backend = backend
        self._settings = backend.settings
        self._log = backend.log
        self._listed: list[_Listed] = []
        self._fold_at = _FOLD_EVERY
        self._origin = self.engine.now()
        self._timer: Timer | None = None
        self._waiting_for_dump = False
        self._status_due = self._origin + self._settings.status_interval

    def handle(self, message: object) -> None:
        if self._closed:
            return
        match message:
            case Work() if self.status is not WatchdogState.STOP:
                self._listed.append(_Listed(message, last_seq=message.seq))
                if len(self._listed) >= self._fold_at:
                    self._fold()
                if not self._is_due_within_a_tick():
                    self._pass_at(0)
            case Poke():
                self._pass_at(0)
            case _Pass():
                self._timer = None
                if self.status is not WatchdogState.STOP and not self._waiting_for_dump:
                    self._run_pass()
            case SetStatus(status, cause):
                self.status = status
                self._log.emit(derived.WatchdogStatus(status.name, group=self._group), cause)
                self._pass_at(0)
            case Clear(cause):
                self._clear(cause)
            case _WorkError():
                self._waiting_for_dump = False
                self._handle_work_error(message)
                self._listed = [kept for kept in self._listed if kept is not message.listed]
                self._pass_at(0)

    def can_wait(self, message: object) -> bool:
        """Return whether it is a new work, and the watchdog will wake at the next tick anyway."""
        is_few = len(self._inbox or ()) < _FOLD_EVERY
        return type(message) is Work and is_few and self._is_due_within_a_tick()

    def _is_due_within_a_tick(self) -> bool:
        return self._timer is not None and self._timer[0] - self.engine.now() <= POLL_PERIOD

    def _fold(self) -> None:
        """Shorten the list, by letting the first of a run of completed works stand for the rest.

        Nothing can tell, unless the works are recorded: the first meets any timeout or error before
        the others do, and in a fatal mode that ends the process.
        """
        settings, backend = self._settings, self._backend
        is_recorded = (
            backend.recorder.size or backend.status_file.folder or settings.dump_on_timeout
        )
        if settings.error_mode.is_fatal and not is_recorded:
            kept = self._listed[:1]
            for listed in self._listed[1:]:
                first, work = kept[-1].work, listed.work
                is_alike = work.comm is first.comm and work.timeout == first.timeout
                if is_alike and work.state == first.state == "completed":
                    kept[-1].folded += 1 + listed.folded
                    kept[-1].last_seq = listed.last_seq
                else:
                    kept.append(listed)
            self._listed = kept
        self._fold_at = max(_FOLD_EVERY, 2 * len(self._listed))

    def close(self, error: str = "") -> None:
        if not self._closed:
            self._save_status(error, has_ended=True)
        self.engine.cancel(self._timer)
        super().close()

    def _pass_at(self, earliest: int) -> None:
        """Make sure of a pass no later than the first tick from `earliest` on."""
        if self._timer is not None and self._timer[0] <= earliest:
            return
        when = next_tick(self._origin, POLL_PERIOD, max(earliest, self.engine.now() + 1))
        if not self._closed and (self._timer is None or when < self._timer[0]):
            self.engine.cancel(self._timer)
            self._timer = self.send_at(when, _Pass())

    def _clear(self, cause: Event) -> None:
        works = [listed.work for listed in self._listed]
        count = sum(1 + listed.folded for listed in self._listed)
        pending = tuple(work.call.op for work in works if work.state != "completed")
        self._log.emit(derived.WorkmetaCleared(count, pending, group=self._group), cause)
        self._listed = []

    def _run_pass(self) -> None:
        """Poll the communicators and then each work, and log how many works have been retired."""
        if self._settings.error_mode:
            self._poll_comms()
            if self._closed:
                return
        self._save_status()
        self._fold_at = _FOLD_EVERY
        now = self.engine.now()
        before = self._listed
        self._listed = [
            listed
            for listed in before
            if self._closed or self._waiting_for_dump or self._stays_listed(listed, now)
        ]
        retired = sum(1 + listed.folded for listed in before if listed.work.retired_ns is not None)
        if retired:
            self._log.emit(derived.WatchdogRetired(retired, group=self._group))

    def _poll_comms(self) -> None:
        """Look for asynchronous errors, the first of which ends the process in a fatal mode."""
        for comm in self._comms:
            if error := comm.poll("watchdog"):
                if self._settings.error_mode.is_fatal:
                    text = f"got ERROR via HcclGetCommAsyncError : {error.text}"
                    self._tear_down(text, error.event)
                    return
                if isinstance(error.event, derived.CommPollFailed):
                    self._pass_at(0)

    def _save_status(self, error: str = "", has_ended: bool = False) -> None:
        """Note the latest work that has begun, and write the status file if that is due."""
        status = self._backend.status_file
        if status.folder is not None:
            works = [listed.work for listed in self._listed]
            if works:
                begun = [work for work in works if work.started is not None]
                status.note(begun[-1] if begun else works[0])
            if has_ended or self.engine.now() > self._status_due:
                self._status_due = self.engine.now() + self._settings.status_interval
                status.save(error, has_ended)
            else:
                self._pass_at(self._status_due + 1)

    def _stays_listed(self, listed: _Listed, now: int) -> bool:
        """Act on one work's error, timeout or completion, and return whether to keep it listed."""
        work, settings = listed.work, self._settings
        if work.state == "withdrawn":
            return False
        error = work.comm.poll("watchdog")
        if (
            not work.launched
            and not listed.warned
            and self._has_reached_age(work, settings.launch_warning_after)
        ):
            listed.warned = True
            text = f"{work.plan.op_type}, seq_num {work.seq} dispatch timeout"
            self._log.emit(derived.Notice(text, group=self._group), work.request)
        dump_early = settings.dump_on_timeout and not listed.signalled
        if dump_early and self._has_reached_age(work, settings.early_dump_after):
            self._signal_dump(listed, self._log.chain or work.request)
        if error:
            return self._on_work_error(_WorkError(listed, error.text, error.event))
        # Before completion, as upstream: a work that was left on the list too long times out.
        if work.timeout is not None and self._has_reached_age(work, work.timeout):
            event = derived.WatchdogTimeout(work.call.op, work.timeout_text(now), group=self._group)
            self._log.begin_outage(event, self._log.chain or work.request)
            if settings.desync_debug:
                work.comm.report_desync(f"{work.plan.op_type}, #{work.seq}")
            return self._on_work_error(_WorkError(listed, event.text, event))
        record = self._record
        if settings.monitoring and work.started is not None:
            record.last_started = max(record.last_started, listed.last_seq)
        if work.state == "completed":
            work.retired_ns = now
            record.last_completed = listed.last_seq
            return False
        if (fault := work.device.error) is not None:
            self._on_failed_query(work, fault)
        if not work.done and not listed.followed:
            listed.followed = True
            work.subscribe(self, Poke())
        return True

    def _has_reached_age(self, work: Work, age: int) -> bool:
        """Return whether a work is so old. If it is not, there will be a pass when it is."""
        if self.engine.now() >= work.created_ns + age:
            return True
        if work.state != "completed":
            self._pass_at(work.created_ns + age)
        return False

    def _on_failed_query(self, work: Work, fault: DriverError) -> None:
        """End the process over an untagged fault, or have the host stash a tagged one."""
        backend, group = self._backend, self._group
        if not fault.code.tag:
            self._tear_down(f"an event query failed: {fault.queue_text()}", fault.event)
        else:
            backend.host.send(Interrupt(lambda: backend.stash(work.device, fault, group)))

    def _signal_dump(self, listed: _Listed, cause: Event) -> None:
        listed.signalled = True
        event = derived.DumpSignalled(listed.work.call.op, group=self._group)
        self._backend.fabric.send(DumpSignal(self._log.emit(event, cause)._reference()))

    def _on_work_error(self, work_error: _WorkError) -> bool:
        """Handle a work's error, now or after a dump. Return whether the work stays listed."""
        if not self._settings.dump_on_timeout:
            self._handle_work_error(work_error)
            return False
        self._signal_dump(work_error.listed, work_error.cause)
        self._waiting_for_dump = True
        self.send_after(self._settings.heartbeat_timeout, work_error)
        return True

    def _handle_work_error(self, work_error: _WorkError) -> None:
        """End the process in a fatal mode, or else only log that the work is dropped."""
        if self._settings.error_mode.is_fatal:
            self._tear_down(work_error.text, work_error.cause)
        else:  # despite the name of mode 2, no communicator is aborted
            text = f"Some HCCL operations have failed or timed out. {work_error.text}"
            op = work_error.listed.work.call.op
            self._log.emit(derived.WatchdogDropped(op, text, group=self._group), work_error.cause)

    def _tear_down(self, text: str, cause: Event) -> None:
        self.close(text)
        self._backend.tear_down(
            f"[Rank {self._index}] HCCL watchdog thread terminated with exception: {text}",
            cause,
        )
