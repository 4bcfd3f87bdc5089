"""Decides that a job has to start again, with other ranks real."""

from npu_async.dropin.job import wire
from npu_async.dropin.job.likeness import Difference, Likeness
from npu_async.dropin.job.spec import JobSpec
from npu_async.errors import InputError
from npu_async.events.base import Event
from npu_async.events.derived import FaultInjected, Notice
from npu_async.events.journal import Journal
from npu_async.faults.fault import SLOWDOWNS


class Refolding:
    """Hears the processes' requests for another fold, and compares the ranks that run."""

    def __init__(self, spec: JobSpec, journal: Journal) -> None:
        self.wanted: wire.Refold | None = None  # The launcher polls this.
        self._spec = spec
        self._journal = journal
        self._fold = fold = spec.settings.fold
        self._likeness = Likeness(fold) if fold is not None and fold.has_played_ranks else None
        self._unlike: set[int] = set()

    def hear(self, request: wire.AboutTheFold) -> None:
        """Take the first request, or raise if no fold can meet it."""
        match request:
            case wire.FoldNodes(nodes, per_node):
                why = f"the launcher asks for {nodes} nodes of {per_node} ranks"
                if self._spec.is_compared:
                    raise InputError(
                        f"{why}, most of which would be played, and explore and --compare need "
                        "every rank; give it one node"
                    )
                request = wire.Refold(self._spec.first_fold(nodes, per_node), why)
            case wire.Unfoldable(why):
                raise InputError(why)
        self.wanted = self.wanted or request

    def see(self, event: Event) -> None:
        """Take a process's event. After a fault, ranks may rightly differ."""
        if type(event) is FaultInjected and event.kind not in SLOWDOWNS:
            self._likeness = None
        if self._likeness is not None:
            for difference in self._likeness.see(event):
                self._act_on(difference)

    def _act_on(self, difference: Difference) -> None:
        """Give each of those groups a second real rank, so that a true mismatch shows.

        If they have one, the difference is harmless among the real ranks, and is only noted.
        """
        assert self._fold is not None
        fold = self._fold.with_partners(difference.groups)
        why = f"ranks {difference.model} and {difference.rank} make different collectives"
        if fold is not self._fold:
            self.hear(wire.Refold(fold, why))
        elif difference.rank not in self._unlike:
            self._unlike.add(difference.rank)
            text = (
                f"its collectives differ from those of rank {difference.model}, so played ranks "
                "may differ too; --real-ranks runs more"
            )
            self._journal.emit(Notice(text, rank=difference.rank))
