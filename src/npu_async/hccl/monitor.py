"""The thread that dumps the flight recorder when any rank's watchdog asks."""

from msgspec import Struct

from npu_async.engine.actor import Actor, next_tick
from npu_async.engine.engine import Engine
from npu_async.errors import repeatable_text
from npu_async.events.base import Event
from npu_async.events.derived import DumpWritten
from npu_async.events.rank_log import RankLog
from npu_async.hccl.fabric import DumpSignal
from npu_async.hccl.flight_recorder import FlightRecorder


class _Poll(Struct):
    """Says that the monitor now polls the store, and so finds the signal."""

    cause: Event


class Monitor(Actor):
    """Writes a rank's dump at its first poll after a dump signal."""

    def __init__(self, engine: Engine, log: RankLog, recorder: FlightRecorder, period: int) -> None:
        super().__init__(engine, f"rank {log.rank} monitor")
        self._log = log
        self._recorder = recorder
        self._period = period
        self._origin = engine.now()

    def handle(self, message: object) -> None:
        now = self.engine.now()
        match message:
            case DumpSignal(cause):
                self.send_at(next_tick(self._origin, self._period, now + 1), _Poll(cause))
            case _Poll(cause):
                written = DumpWritten(len(self._recorder))
                try:
                    self._recorder.writer().write(self._recorder.dump(now))
                except Exception as error:  # torch_npu only logs it, too
                    written.wall_error = repeatable_text(error)
                self._log.emit(written, cause)
