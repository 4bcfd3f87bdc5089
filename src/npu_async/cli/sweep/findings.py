"""Saves a sweep's failures as scenario files, and says what it found and covered."""

import json
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from npu_async.analysis.explain import Explanation
from npu_async.analysis.explore.points import PHASES
from npu_async.analysis.explore.search import FREE_PORT, NEW_FOLDER, RERUNS, Failure, Search
from npu_async.errors import InputError, printable
from npu_async.faults.scenario import Scenario

_IN_A_SHELL = {NEW_FOLDER: """'"$(mktemp -d)"'""", FREE_PORT: "29500"}


class Saved(NamedTuple):
    """A failure that has its scenario file."""

    how: str
    error: str
    runs: int
    repeats: bool
    faults: list[str]
    explanation: Explanation
    scenario: str
    command: str

    def as_json(self) -> dict[str, Any]:
        return {"count" if key == "runs" else key: value for key, value in self._asdict().items()}


def save(
    failure: Failure, expected: str | None, out: Path, options: list[str], words: list[str]
) -> Saved:
    """Write a failure's scenario file, and make the command that repeats it."""
    what = f"{failure.how}: {failure.error}" if failure.error else failure.how
    lines = failure.explanation.lines(short=True)
    text = Scenario(list(failure.faults), expected).as_toml([what, *lines])
    try:
        out.mkdir(parents=True, exist_ok=True)
        path = _write_beside_others(out, failure.how, text)
    except OSError as error:
        raise InputError(
            f"cannot write to {out}: {error.strerror}; the scenario is\n{text}"
        ) from None
    command = shlex.join(["npu-async", "run", *options, f"--scenario={path}", *words])
    for placeholder, value in _IN_A_SHELL.items():
        command = command.replace(placeholder, value)
    return Saved(
        how=failure.how,
        error=failure.error,
        runs=failure.runs,
        repeats=failure.repeats,
        faults=list(map(str, failure.faults)),
        explanation=failure.explanation,
        scenario=str(path),
        command=command,
    )


def _write_beside_others(out: Path, stem: str, text: str) -> Path:
    """Write a file under the first number that is free, or that has the same text.

    None is overwritten, since an earlier file may be someone's regression test by now.
    """
    number = 1
    while (path := out / f"{stem}-{number}.toml").exists() and path.read_bytes() != text.encode():
        number += 1
    path.write_bytes(text.encode())
    return path


def report(search: Search, rate: float, saved: list[Saved], as_json: bool) -> None:
    """Print what was tried, the failures and the coverage. `rate` is in runs a second."""
    if as_json:
        fields = {name: getattr(search, name) for name in ("runs", "with_two_faults", "void_runs")}
        coverage = [
            {"kind": kind, "phase": phase, "runs": runs, "failed": search.failed[kind, phase]}
            for (kind, phase), runs in sorted(search.covered.items())
        ]
        failures = [failure.as_json() for failure in saved]
        tried = [
            {"faults": list(map(str, faults)), "outcome": outcome}
            for faults, outcome in search.tried.items()
        ]
        fields |= {"runs_per_second": rate, "failures": failures, "coverage": coverage}
        print(json.dumps(fields | {"tried": tried}, default=Explanation.to_dict))
        return
    print("tried:")
    for faults, outcome in search.tried.items():
        print(printable(f"  {outcome:<14}{' and '.join(map(str, faults))}"))
    print()
    for failure in saved:
        error = f": {failure.error}" if failure.error else ""
        print(printable(f"{failure.how}{error} (in {failure.runs} of the runs)"))
        lines = [
            f"smallest: {' and '.join(failure.faults)}",
            *failure.explanation.lines(short=True),
        ]
        if not failure.repeats:
            lines.append(
                f"it did not fail so in each of {RERUNS} reruns; timing or a hash seed has a part"
            )
        print(printable("".join(f"  {line}\n" for line in (*lines, failure.command))))
    void = f", {search.void_runs} with nothing to damage" if search.void_runs else ""
    print(
        f"{search.runs} runs ({search.with_two_faults} with two faults{void}) at {rate:.2g} a "
        f"second; {len(saved) or 'no'} distinct failure{'' if len(saved) == 1 else 's'}"
    )
    if not saved:
        print("a sweep only samples the points at which a fault can strike; --budget tries more")
    print("", *_coverage(search), sep="\n")


def _coverage(search: Search) -> Iterator[str]:
    """Yield the lines of the table of runs, by kind of fault and phase."""
    struck = {phase for _, phase in search.covered}
    phases: tuple[str, ...] = PHASES[:-1]
    if "no step" in struck:  # One role may have steps, and another none.
        phases = PHASES[-2:] if struck <= set(PHASES[-2:]) else PHASES
    rows = [["runs (failed)", *phases]]
    for kind in search.kinds:
        counts = ((search.covered[kind, phase], search.failed[kind, phase]) for phase in phases)
        rows.append(
            [kind, *(f"{runs} ({failed})" if failed else str(runs) for runs, failed in counts)]
        )
    for kind, *cells in rows:
        yield f"{kind:<15}" + "".join(f"{cell:>11}" for cell in cells)
