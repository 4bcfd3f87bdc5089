"""What is wrong with a job's state, in words, and what would mend it. It needs no torch."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from npu_async.events.checks import Checks, Damaged, Hop, Lost, Resume, Way, check_of
from npu_async.events.ranks import ranks_named

WRONG_RESULT = 5  # the exit status
_NOT_RESTORED = {
    "weights": "the weights were not restored",
    "buffers": "the buffers were not restored",
    "optimizer": "the optimizer's state was not restored",
    "lr": "the learning rate or its schedule was not restored",
    "scaler": "the GradScaler was not restored",
}


class Flaw(NamedTuple):
    """One thing that is wrong with a job's state, and the ranks that it began on."""

    culprits: list[int]
    t_ns: int
    summary: str
    details: Sequence[str] = ()
    sources: Sequence[str] = ()


def flaws_in(checks: Checks) -> list[Flaw]:
    """Return the flaws that the checks found: first damage, then wrong resumes."""
    return [*_damage_flaws(checks.damaged), *_resume_flaws(checks.resumes)]


def advice_on(checks: Checks) -> Iterator[str]:
    """Yield a sentence for each thing that the recovery left undone."""
    for origin in dict.fromkeys(where.way[0] for where in checks.damaged):
        tensor = origin.tensor or "the damaged tensor"
        yield f"on rank {origin.rank}, {tensor} was not overwritten with good data before its use"
    if any(where.is_by_shapes for where in checks.damaged):
        yield "by shapes no NaN or spike shows, so a recovery that waits for one needs real values"
    ranks: defaultdict[str, list[int]] = defaultdict(list)
    for (_, lost), who in _losses(checks.resumes).items():
        ranks[check_of(lost.kind)] += who
    for kind, who in ranks.items():
        on_purpose = "" if kind == "weights" else f"; if that is meant, say --unchecked {kind}"
        yield f"on {ranks_named(who)}, {_NOT_RESTORED[kind]}{on_purpose}"


def _damage_flaws(damaged: Sequence[Damaged]) -> Iterator[Flaw]:
    """Yield a flaw for each fault's damage to the final state, and one for that to checkpoints."""
    alike: defaultdict[tuple[Hop, bool], list[Damaged]] = defaultdict(list)
    for where in damaged:
        alike[where.way[0], where.file is not None].append(where)
    for (origin, is_in_a_file), places in alike.items():
        first = places[0]
        tensor = first.tensor or "a tensor that the program keeps"
        if first.others:
            tensor += f" and {first.others} more"
        ranks = ranks_named(where.rank for where in places)
        if is_in_a_file:
            source = f" at {first.source}" if first.source else ""
            held = f" in {tensor}" if first.tensor else ""
            text = f"reached a checkpoint{source}"
            detail = f"{first.file}, which rank {first.rank} wrote, has it{held}"
            if len(places) > 1:
                detail += f"; so do {len(places) - 1} more files"
        else:
            text, detail = "reached the final state", f"{ranks} ended with it in {tensor}"
        longest = max(places, key=lambda where: len(where.way))
        yield Flaw(
            [origin.rank],
            first.t_ns,
            f"the damage to {origin.tensor or 'a tensor'} on rank {origin.rank} {text}",
            [
                detail,
                f"its way: {_way_taken(longest.way, None if is_in_a_file else longest.tensor)}",
            ],
            sources=[first.source] if first.source else [],
        )


def _way_taken(way: Way, last_tensor: str | None) -> str:
    """Describe the ops that carried damage, as a chain of arrows that ends at `last_tensor`."""
    words, former = [], None
    for hop in way:
        text = f"{hop.op} in {hop.tensor}" if hop.tensor else hop.op
        if former is None or hop.rank != former.rank:
            text += f" on rank {hop.rank}"
        if former is not None and hop.is_on_host != former.is_on_host:
            text += " to the host" if hop.is_on_host else " to the device"
        words.append(text)
        former = hop
    if last_tensor is not None and last_tensor != way[-1].tensor:
        words.append(last_tensor)
    return " -> ".join(words)


def _resume_flaws(resumes: Sequence[Resume]) -> Iterator[Flaw]:
    """Yield a flaw for each recovery whose ranks resumed from different steps or lost state."""
    recoveries: defaultdict[int, list[Resume]] = defaultdict(list)
    for resume in resumes:
        recoveries[resume.recovery].append(resume)
    for together in recoveries.values():
        t_ns = min(resume.t_ns for resume in together)
        if any(resume.apart_from for resume in together):
            yield _different_steps(together, t_ns)
        if losses := _losses(together):
            ranks = sorted({rank for who in losses.values() for rank in who})
            step, first = next(iter(losses))
            labels = dict.fromkeys(lost.label for _, lost in losses)
            more = f", nor {' nor '.join(list(labels)[1:])}" if len(labels) > 1 else ""
            summary = f"{ranks_named(ranks)} resumed from step {step} without {first.label}{more}"
            details = [
                f"on {ranks_named(who)}, {_describe_loss(lost, step)}"
                for (step, lost), who in losses.items()
            ]
            yield Flaw(ranks, t_ns, summary, details)


def _losses(resumes: Sequence[Resume]) -> dict[tuple[int | None, Lost], list[int]]:
    """Return the ranks that have each loss, by the step that they resumed from and the loss."""
    ranks: defaultdict[tuple[int | None, Lost], list[int]] = defaultdict(list)
    for resume in resumes:
        for lost in resume.lost:
            if lost.kind != "random" and not lost.is_excused:
                ranks[resume.step, lost].append(resume.rank)
    return ranks


def _describe_loss(lost: Lost, step: int | None) -> str:
    """Say where a part came from, on a rank that resumed from `step`."""
    if lost.is_from_rank is not None:
        return f"{lost.label} came from rank {lost.is_from_rank}, which is no replica in that"
    if lost.is_from_step == 0:
        return f"{lost.label} went back to the start"
    if lost.is_from_step is not None and lost.is_from_step == step:
        return f"{lost.label} lacked an update that followed that step"
    if lost.is_from_step is not None:
        return f"{lost.label} came from step {lost.is_from_step}"
    return f"{lost.label} had values that the job never had at that step"


def _different_steps(resumes: Sequence[Resume], t_ns: int) -> Flaw:
    """Return the flaw of ranks that resumed from different steps.

    It blames all but the largest group.
    """
    ranks: defaultdict[int, list[int]] = defaultdict(list)
    for resume in resumes:
        if resume.step is not None:
            ranks[resume.step].append(resume.rank)
    *odd, _ = sorted(ranks, key=lambda step: (len(ranks[step]), step))
    steps = ", ".join(f"{ranks_named(ranks[step])} from step {step}" for step in sorted(ranks))
    culprits = sorted(rank for step in odd for rank in ranks[step])
    return Flaw(culprits, t_ns, f"the ranks resumed from different steps: {steps}")
