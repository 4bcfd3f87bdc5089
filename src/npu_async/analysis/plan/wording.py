"""Puts a plan's answer into text, and into the fields of its JSON."""

from collections.abc import Iterator
from typing import Any

import msgspec

from npu_async.analysis.explain.shortages import (
    ROLE_WORDS,
    bytes_by_role,
    outside_parts,
    place_words,
)
from npu_async.analysis.folded import fold_fields
from npu_async.analysis.plan.answer import Answer, RankAnswer
from npu_async.events.memory import MemoryPeaks
from npu_async.events.ranks import ranks_named
from npu_async.events.sizes import size_in_words

_PHASES = {"forward": "forward pass", "backward": "backward pass", "step": "optimizer"}
_DETAILED_ROLES = {"activations": 5, "temporaries": 2, "other": 3}  # and how many lines each gets
_WORTH_A_LINE = 0.01  # of the peak
_MAX_RANK_LINES = 8
_MEASURED_ERROR = "Published runs peak within 1% of this model in the median, and 14% at worst"


def fields_of(answer: Answer) -> dict[str, Any]:
    """Return what `--json` prints: the worst rank's fields, and those of each rank."""
    worst = answer.worst
    return _fields_of_rank(worst) | {
        "holdings": msgspec.to_builtins(worst.peak.memory.holdings),
        "model_error": worst.model_error,
        "notes": list(_notes(answer)),
        "ranks": [_fields_of_rank(rank) for rank in answer.ranks],
        **fold_fields(answer.settings.fold),
    }


def _fields_of_rank(rank: RankAnswer) -> dict[str, Any]:
    """Return a rank's part of the JSON. All sizes are bytes."""
    peak, roles = rank.peak, bytes_by_role(rank.peak.memory.holdings)
    held = {role: roles.get(role, 0) for role in ROLE_WORDS} | {
        "fragmentation": rank.fragmentation,
        "hccl": peak.outside.buffers,
        "runtime": peak.outside.context,
        "other_processes": sum(nbytes for _, nbytes in peak.outside.others),
    }
    held["workspaces"] += peak.outside.workspaces
    return {
        "fits": rank.fits,
        "peak_allocated": peak.memory.allocated,
        "peak_reserved": peak.reserved,
        "rank": rank.rank,
        "device": peak.memory.device,
        "needed": rank.needed,
        "available": rank.available,
        "spare": peak.spare,
        "steps": rank.report.steps,
        "held": held,
    }


def lines_of(answer: Answer) -> list[str]:
    """Return the answer as text."""
    table = _table(answer.worst)
    return [headline_of(answer), "", *table, "", *_rank_lines(answer), *_notes(answer)]


def headline_of(answer: Answer) -> str:
    """Return the answer's first line."""
    worst = answer.worst
    needs = (
        f"rank {worst.rank} needs {size_in_words(worst.needed)} of "
        f"{size_in_words(worst.available)} on {answer.settings.chip}"
    )
    if worst.fits == "no":
        return f"Fits: no. It is {size_in_words(-worst.peak.spare)} short: {needs}."
    return f"Fits: {worst.fits}. It has {size_in_words(worst.peak.spare)} to spare: {needs}."


def _notes(answer: Answer) -> Iterator[str]:
    """Yield what the answer rests on, and what it leaves out."""
    worst = answer.worst
    error = f"{worst.model_error:.0%} of the peak, here {size_in_words(worst.margin)}"
    basis = f"{_MEASURED_ERROR}; the margin is {error}"
    if worst.fits == "marginal":
        yield f"{basis}, which is more than is to spare."
    elif worst.fits == "no" and -worst.peak.spare < worst.margin:
        yield f"{basis}, so hardware may just hold it."
    else:
        yield f"{basis}."
    yield from _notes_on_steps(answer)
    if (fold := answer.settings.fold) is not None and fold.has_played_ranks:
        played = fold.world_size - len(fold.real)
        yield f"The other {played:,} ranks were played, and are taken to be like those."
    if routed := [rank.rank for rank in answer.ranks if rank.report.has_made_up_routing]:
        skew = answer.settings.expert_skew
        share = "its fair share" if skew == 1 else f"{skew:g} times its fair share"
        yield (
            f"The choices of a top-k or a sort were made up on {ranks_named(routed)}. If they "
            f"route tokens, the busiest expert got {share}; --expert-skew gives it more."
        )
    if answer.unreported:
        yield f"Other processes that used a device and gave no peak: {answer.unreported}."
    if answer.caught:
        yield "The program met an out-of-memory error and went on; that request is left out."


def _notes_on_steps(answer: Answer) -> Iterator[str]:
    """Yield a line on how far the ranks ran, one for all that ran alike."""
    ranks: dict[str, list[int]] = {}
    for rank in answer.ranks:
        ranks.setdefault(_steps_words(rank.report), []).append(rank.rank)
    for text, who in ranks.items():
        yield f"{ranks_named(who).capitalize()} {text}."


def _rank_lines(answer: Answer) -> list[str]:
    """Return a line for each set of ranks whose figures read the same."""
    ranks: dict[str, list[int]] = {}
    for rank in sorted(answer.ranks, key=lambda rank: rank.peak.spare):
        text = (
            f"{rank.fits}; at most {size_in_words(rank.peak.memory.allocated)} allocated and "
            f"{size_in_words(rank.peak.reserved)} reserved"
        )
        ranks.setdefault(text, []).append(rank.rank)
    lines = [f"{ranks_named(sorted(who)).capitalize()}: {text}." for text, who in ranks.items()]
    if len(lines) > _MAX_RANK_LINES:
        lines[_MAX_RANK_LINES:] = ["The other ranks have more to spare; --json lists them."]
    return lines


def _steps_words(report: MemoryPeaks) -> str:
    """Say how far a rank ran, as the rest of a sentence that begins with the rank."""
    steps = f"{report.steps} optimizer step{'' if report.steps == 1 else 's'}"
    if report.steps and not report.has_had_a_pass:
        text = f"made {steps} with no forward or backward pass; the answer is only for what ran"
    elif not report.has_ended and report.steps == 0:
        text = "had no torch optimizer after many backward passes; the answer is only for what ran"
    elif report.passes_run:
        text = (
            f"ran {steps} of {report.passes_of_a_step:,} backward passes by shapes, and "
            f"{report.passes_run:,} of the next, whose rest would peak no higher if it is like the "
            "first; what comes later, such as an evaluation, was not seen"
        )
    elif not report.has_ended:
        text = f"ran {steps} by shapes; what comes later, such as an evaluation, was not seen"
    elif report.steps == 0:
        text = "ended with no step of a torch optimizer, so the answer is only for what ran"
    elif report.steps == 1:
        text = "ended after 1 optimizer step; a second would peak higher, with the state in place"
    else:
        text = f"ended after {steps}, so the answer is for all that ran"
    if report.steps and report.idle_optimizers:
        text += f"; optimizers that never stepped: {report.idle_optimizers}"
    return text


def _table(rank: RankAnswer) -> list[str]:
    """Return the lines that say what holds a rank's memory. The unindented sizes add up."""
    peak, holdings = rank.peak, rank.peak.memory.holdings
    when = f", in the {_PHASES[peak.phase]} of step {peak.step}" if peak.phase in _PHASES else ""
    where = f" ({peak.source})" if peak.source else ""
    lines = [f"At the peak{when}{where}:"]
    for role, nbytes in bytes_by_role(holdings).items():
        lines.append(f"{size_in_words(nbytes):>12}  {ROLE_WORDS[role]}")
        named = [holding for holding in holdings if holding.role == role and place_words(holding)]
        lines += [
            f"{size_in_words(holding.nbytes):>26}  {place_words(holding)}"
            for holding in named[: _DETAILED_ROLES.get(role, 0)]
            if holding.nbytes >= _WORTH_A_LINE * peak.memory.allocated
        ]
    rest = {"fragmentation": rank.fragmentation, **outside_parts(peak.outside)}
    return lines + [f"{size_in_words(nbytes):>12}  {who}" for who, nbytes in rest.items()]
