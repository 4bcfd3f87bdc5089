"""`npu-async upstream`: runs torch_npu's own tests, from the user's checkout, on the emulator."""

import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Annotated
from xml.etree import ElementTree

import typer

from npu_async.cli import isolation
from npu_async.dropin.environment import COMMAND, UPSTREAM
from npu_async.errors import InputError, printable, say

_PYTEST = (
    *("-m", "pytest", "-q", "--noconftest", "-c", os.devnull),
    *("-p", "no:cacheprovider", "-p", "npu_async.cli.upstream_plugin"),
)


def upstream(
    names: Annotated[
        list[str], typer.Argument(metavar="NAME... | @FILE", help="Such as npu/test_stream.")
    ],
    src: Annotated[Path, typer.Option(metavar="DIR", help="A checkout of Ascend/pytorch.")],
    ops: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A checkout of Ascend/op-plugin.")
    ] = None,
    keep: Annotated[Path | None, typer.Option(metavar="DIR", help="Keep pytest's output.")] = None,
    timeout: Annotated[int, typer.Option(metavar="SECONDS", min=1, help="For each file.")] = 900,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Run files of torch_npu's own test suite, unmodified. Exit 1 unless every test passes."""
    roots = [root.resolve() for root in (src, ops) if root is not None]
    files = {name: _find(name, roots) for given in names for name in _listed(given)}
    # Some of those tests listen on every interface, and one ends processes by their name.
    can_isolate = isolation.can_isolate()
    if not can_isolate and not isolation.has_only_loopback():
        raise InputError(
            "these tests must be kept off the network, and `unshare` cannot make a namespace here. "
            "Allow user namespaces, or use a container with no network (docker run --network none)"
        )
    results: dict[str, Counter[str]] = {}
    for name, file in files.items():
        if not can_isolate and b"kill" in file.read_bytes():
            say(f"{name} is left out: it may end other processes, and `unshare` cannot isolate it")
            continue
        results[name], output = _run(file, roots[0], timeout, can_isolate)
        if keep is not None:
            keep.mkdir(parents=True, exist_ok=True)
            (keep / f"{name.replace('/', '-')}.txt").write_bytes(output)
        if not as_json:
            print(printable(f"{name}: {_words(results[name])}"), flush=True)
    total = sum(results.values(), Counter[str]())
    print(json.dumps({"files": results, "total": total}) if as_json else f"all: {_words(total)}")
    raise typer.Exit(1 if total["failed"] or total["unfinished"] else 0)


def _listed(given: str) -> list[str]:
    """Return the names that an argument stands for: itself, or those in the file after an `@`."""
    if not given.startswith("@"):
        return [given]
    try:
        return Path(given[1:]).read_text("utf-8-sig").split()
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot read the list {given[1:]}: {error}") from None


def _find(name: str, roots: list[Path]) -> Path:
    """Return a test's file, from the first checkout that has it."""
    for root in roots:
        if (file := root / "test" / f"{name.removesuffix('.py')}.py").is_file():
            return file
    raise InputError(f"there is no test/{name}.py in {' or '.join(map(str, roots))}")


def _run(file: Path, src: Path, timeout: int, isolated: bool) -> tuple[Counter[str], bytes]:
    """Run one file of tests. Return the count of each outcome, and pytest's output."""
    prefix = isolation.ISOLATED if isolated else ()
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        pytest = (sys.executable, *_PYTEST, "--tb=short", f"--junitxml={report}", str(file))
        done = subprocess.run(
            [*prefix, *COMMAND, "run", f"--timeout={timeout}", "--", *pytest],
            cwd=folder,
            env=os.environ | {UPSTREAM: str(src)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            check=False,
        )
        if not report.exists():
            return Counter(unfinished=1), done.stdout
        cases = ElementTree.parse(report).iter("testcase")
        return Counter(_outcome({child.tag for child in case}) for case in cases), done.stdout


def _outcome(tags: set[str]) -> str:
    """Return how a test ended, from the tags within its element of the JUnit report."""
    if tags & {"failure", "error"}:
        return "failed"
    return "skipped" if "skipped" in tags else "passed"


def _words(counts: Counter[str]) -> str:
    """Write the counts of outcomes, such as "1 failed, 2 passed"."""
    return (
        ", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items())) or "no tests"
    )
