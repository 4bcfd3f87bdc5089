"""What a process's data planes may ask of the job."""

from collections.abc import Callable

from npu_async.dropin.job import wire
from npu_async.dropin.job.connection import Connection
from npu_async.dropin.process.direct.meetings import DirectMeetings
from npu_async.hccl.plane import Transfer
from npu_async.hccl.work import Work


class JobLink:
    """Reaches the coordinator for one process. Other threads than the core's may only `submit`."""

    def __init__(
        self,
        connection: Connection,
        process_id: int,
        send: Callable[[wire.FromProcess], None],
        submit: Callable[[Callable[[], object]], None],
        direct: DirectMeetings,
    ) -> None:
        self.direct = direct
        self.connection = connection
        self.process_id = process_id
        self.send = send  # to the coordinator
        self.submit = submit  # to the core's thread
        self._after_meeting: dict[int, Callable[[], None]] = {}  # by op

    def meet_again(
        self, work: Work, transfer: Transfer[wire.Offer], go_on: Callable[[], None]
    ) -> None:
        """Call `go_on` once every side of the transfer has come this far, unless the work ends."""

        def unless_ended() -> None:
            if not work.done:
                go_on()

        if transfer.is_direct:
            self.direct.meet_again(work, unless_ended)
            return
        self._after_meeting[work.call.op] = unless_ended
        self.send(wire.Arrived(transfer.number, len(transfer.sides), work.call.op))

    def all_have_arrived(self, op: int) -> None:
        if go_on := self._after_meeting.pop(op, None):
            go_on()

    def forget(self, op: int) -> None:
        """Let go of a work that has left, and so of its tensors."""
        self._after_meeting.pop(op, None)
