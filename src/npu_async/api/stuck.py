"""Says who waits for what."""

from collections.abc import Mapping, Sequence
from typing import Any

from npu_async.api.rank import Rank
from npu_async.api.run import summarise
from npu_async.events.derived import RankDied
from npu_async.settings.limits import SECOND


def stuck_report(reason: str, ranks: Sequence[Rank], running: Mapping[Any, Rank]) -> str:
    """Return the text of a `StuckError`: why nothing can happen, and each rank's state."""
    at_work = {rank.index for rank in running.values()}
    lines = []
    for rank in ranks:
        if not rank.alive:
            ended = rank._process.ended
            why = ended.text if isinstance(ended, RankDied) else "its cluster is closed"
            state = f"is dead: {why}".partition("\n")[0]
        elif waits := rank._process.waits():
            state = "; ".join(waits)
        elif rank.index in at_work:
            state = "its program waits for something outside the runtime"
        else:
            state = "has returned"
        lines.append((rank.index, state))
    now = ranks[0]._process.job.engine.now() / SECOND
    return f"the run is stuck at {now:.6f} s: {reason}{summarise(lines)}"
