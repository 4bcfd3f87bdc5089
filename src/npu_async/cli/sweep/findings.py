"""Saves a sweep's failures as scenario files, and says what it found and covered."""

import json
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from npu_async.analysis.explain import Explanation
from npu_async.analysis.explore.points import PHASES
from npu_async.analysis.explore.search import FREE_PORT, NEW_FOLDER, RERUNS, Failure, Search
from npu_async.cli.render import printable
from npu_async.errors import InputError
from npu_async.faults.scenario import Scenario

_IN_A_SHELL = {NEW_FOLDER: """'"$(mktemp -d)"'""", FREE_PORT: "29500"}


def save(
    failure: Failure, expected: str | None, out: Path, options: list[str], words: list[str]
) -> dict[str, Any]:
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
    return {
        "how": failure.how,
        "error": failure.error,
        "count": failure.runs,
        "repeats": failure.repeats,
        "faults": list(map(str, failure.faults)),
        "explanation": failure.explanation,
        "scenario": str(path),
        "command": command,
    }


def _write_beside_others(out: Path, stem: str, text: str) -> Path:
    """An earlier file may be someone's regression test by now."""
    number = 1
    while (path := out / f"{stem}-{number}.toml").exists() and path.read_bytes() != text.encode():
        number += 1
    path.write_bytes(text.encode())
    return path


def report(search: Search, rate: float, saved: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        fields = {name: getattr(search, name) for name in ("runs", "with_two_faults", "void_runs")}
        coverage = [
            {"kind": kind, "phase": phase, "runs": runs, "failed": search.failed[kind, phase]}
            for (kind, phase), runs in sorted(search.covered.items())
        ]
        fields |= {"runs_per_second": rate, "failures": saved, "coverage": coverage}
        print(json.dumps(fields, default=Explanation.to_dict))
        return
    for each in saved:
        error = f": {each['error']}" if each["error"] else ""
        print(printable(f"{each['how']}{error} (in {each['count']} of the runs)"))
        lines = [
            f"smallest: {' and '.join(each['faults'])}",
            *each["explanation"].lines(short=True),
        ]
        if not each["repeats"]:
            lines.append(
                f"it did not fail so in each of {RERUNS} reruns, as real time has a part in it"
            )
        print(printable("".join(f"  {line}\n" for line in (*lines, each["command"]))))
    void = f", {search.void_runs} with nothing to damage" if search.void_runs else ""
    print(
        f"{search.runs} runs ({search.with_two_faults} with two faults{void}) at {rate:.2g} a "
        f"second; {len(saved) or 'no'} distinct failure{'' if len(saved) == 1 else 's'}"
    )
    print("", *_coverage(search), sep="\n")


def _coverage(search: Search) -> Iterator[str]:
    has_steps = all(phase != "no step" for _, phase in search.covered)
    phases = PHASES[:-1] if has_steps else PHASES[-2:]
    rows = [["runs (failed)", *phases]]
    for kind in search.kinds:
        counts = ((search.covered[kind, phase], search.failed[kind, phase]) for phase in phases)
        rows.append(
            [kind, *(f"{runs} ({failed})" if failed else str(runs) for runs, failed in counts)]
        )
    for kind, *cells in rows:
        yield f"{kind:<15}" + "".join(f"{cell:>11}" for cell in cells)
