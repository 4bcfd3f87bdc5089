"""Says which ranks of a folded job ran."""

from typing import Any

from npu_async.events.ranks import ranks_named
from npu_async.settings.fold import Fold


def fold_fields(fold: Fold | None) -> dict[str, Any]:
    """Return the fields of `--json`, which only a folded job has."""
    return {} if fold is None else {"world_size": fold.world_size, "real_ranks": fold.real}


def fold_lines(fold: Fold | None, verdict: str) -> list[str]:
    """Return the lines that say which ranks ran, and what a failure may have to do with that."""
    if fold is None or not fold.has_played_ranks:
        return []
    lines = [
        f"of {fold.world_size:,} ranks, {ranks_named(fold.real)} ran and the others were played "
        "from those; --real-ranks runs more"
    ]
    if verdict in ("diverged", "mismatch"):
        lines.append("only real ranks are named below, and each may stand for many played ones")
    if verdict == "error":
        lines.append(
            "a played rank gives copies of a real one's values; if the program needs them to "
            "differ, try it on fewer nodes with --real-ranks all"
        )
    return lines
