"""The links on which an earlier release's log is replayed."""

from collections.abc import Iterable

from npu_async.engine.engine import Engine
from npu_async.events.base import Event
from npu_async.events.derived import WorkEnded
from npu_async.hccl.traffic import Flow, Traffic


class LoggedTraffic(Traffic):
    """Gives each transfer the time that it took in the log, since that release had other rates."""

    def __init__(self, engine: Engine, events: Iterable[Event]) -> None:
        super().__init__(engine)
        ends = (event for event in events if isinstance(event, WorkEnded))
        self._ends = {(end.rank, end.attempt, end.op): end for end in ends}

    def start(self, flow: Flow) -> None:
        """End a transfer with the first of its works to complete, or else after all have failed."""
        keys = ((work.log.rank, work.log.attempt, work.call.op) for work in flow.works)
        ends = [self._ends[key] for key in keys if key in self._ends]
        completions = [end.t_ns for end in ends if end.state == "completed"]
        modelled = self.engine.now() + flow.cost.duration
        when = min(completions, default=max((end.t_ns + 1 for end in ends), default=modelled))
        flow.timer = flow.owner.send_at(when, flow.arrival)

    def end(self, flow: Flow) -> None:
        self.engine.cancel(flow.timer)
