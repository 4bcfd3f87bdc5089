"""The commands that turn a log into a file to look at."""

import contextlib
import dataclasses
import json
import os
import secrets
import shutil
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, TextIO

import typer

from npu_async.analysis.explain import explain
from npu_async.analysis.explain.result import headline_of
from npu_async.analysis.report.page import write_report
from npu_async.analysis.trace import write_trace
from npu_async.errors import InputError, printable, say
from npu_async.events.files import check_replaceable

Log = Annotated[Path, typer.Argument(metavar="LOG", help="An event log.")]
Output = Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The file to write.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
_SAMPLE_BYTES = 4096


def report(log: Log, output: Output, as_json: AsJson = False) -> None:
    """Write one HTML page, usable offline: the verdict, a timeline and latency percentiles."""
    with _converting(log, output, "a report", _is_report) as file:
        explanation = explain(log)
        summary = write_report(log, explanation, file)
    if as_json:
        verdict = {key: getattr(explanation, key) for key in ("verdict", "culprits", "recovered")}
        print(json.dumps({"output": str(output), **verdict, **dataclasses.asdict(summary)}))
        return
    print(
        printable(f"{output}: {summary.events:,} events; the verdict is {headline_of(explanation)}")
    )
    if summary.folded_ranks or summary.merged_ops or summary.items_left_out:
        print("The log is large, so the page summarises it. `npu-async trace` keeps every op.")


def trace(log: Log, output: Output, as_json: AsJson = False) -> None:
    """Write every rank's ops, faults and cause arrows as a JSON trace for Perfetto."""
    with _converting(log, output, "a trace", _is_trace) as file:
        summary = write_trace(log, file)
    if as_json:
        print(json.dumps({"output": str(output), **dataclasses.asdict(summary)}))
        return
    left_out = f" ({summary.arrows_left_out:,} left out)" if summary.arrows_left_out else ""
    print(
        f"{printable(str(output))}: {summary.slices:,} slices and {summary.arrows:,} arrows"
        f"{left_out}; open it in Perfetto"
    )


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return b"npu-async report</title>" in file.read(_SAMPLE_BYTES)


def _is_trace(path: Path) -> bool:
    """Return whether a file ends with the note that ends one of our traces.

    Other profilers write the same format.
    """
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _SAMPLE_BYTES))
        return b'],"displayTimeUnit":"ns","otherData":{"note":"' in file.read()


@contextlib.contextmanager
def _converting(
    log: Path, output: Path, kind: str, is_of_kind: Callable[[Path], bool]
) -> Iterator[TextIO]:
    """Give a temporary file to write to, which takes the place of `output` once it is whole."""
    target = Path(os.path.realpath(output))  # writes through a link, as a plain open would
    partial = target.parent / f".npu-async-{secrets.token_hex(4)}.tmp"
    try:
        _check_paths(log, output)
        with (
            partial.open("x", encoding="utf-8", errors="replace") as file,
            warnings.catch_warnings(record=True) as caught,
        ):
            warnings.simplefilter("always")
            yield file
        # Only now, since another program may have made the file in the meantime.
        check_replaceable(output, kind, is_of_kind)
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
    except OSError as error:
        raise InputError(f"{output}: cannot be written: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
    for message in dict.fromkeys(str(warning.message) for warning in caught):  # once, not per pass
        say(f"warning: {message}")


def _check_paths(log: Path, output: Path) -> None:
    """Refuse a log that cannot be read twice, and an output that must not be replaced."""
    if os.path.exists(log) and not (log.is_file() or log.is_dir()):
        raise InputError(f"{log}: not a regular file; the log has to be read more than once")
    if not output.exists():
        return
    if os.path.exists(log) and output.samefile(log):
        raise InputError(f"{output}: that is the log itself; choose another file for -o")
    if not output.is_file():
        raise InputError(f"{output}: cannot be written: not a regular file")
    if not os.access(output, os.W_OK):
        raise InputError(f"{output}: cannot be written: Permission denied")
