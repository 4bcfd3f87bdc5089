"""Keeps each outcome of a sweep as it comes, so that an interrupted one can go on."""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from npu_async.analysis.explore.ran import Ran, Schedule
from npu_async.analysis.explore.search import Runner
from npu_async.cli.sweep.target import Target
from npu_async.errors import InputError


class ProgressFile:
    """It is named after the program, and removed once the sweep is over."""

    def __init__(self, out: Path, target: Target, run: Runner, resume: bool) -> None:
        script = Path(target.words[0]).read_bytes() if target.is_script else b""
        identity = hashlib.sha256(repr(target).encode() + script).hexdigest()[:12]
        self.path = out / f"unfinished-{identity}.jsonl"
        self._made_folder = resume or not out.exists()
        self._run = run
        self.known: dict[str, Ran] = {}
        if resume and not self.path.exists():
            raise InputError(
                f"{out} has no unfinished sweep of this very program with these options"
            )
        for line in self.path.read_bytes().splitlines() if resume else ():
            with contextlib.suppress(msgspec.DecodeError):  # cut short, and so it is run again
                name, ran = msgspec.json.decode(line, type=tuple[str, Ran])
                if not ran.is_timed_out:  # the limit may be another one now
                    self.known[name] = ran
        self._mode = "ab" if resume else "wb"

    def run(self, schedules: Sequence[Schedule]) -> Iterator[tuple[Schedule, Ran]]:
        new = [faults for faults in schedules if _name(faults) not in self.known]
        yield from ((each, self.known[_name(each)]) for each in schedules if each not in new)
        for faults, ran in self._run(new):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open(self._mode) as file:
                file.write(b"\n" + msgspec.json.encode((_name(faults), ran)))
            self.known[_name(faults)], self._mode = ran, "ab"
            yield faults, ran

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # only if it is empty
            if self._made_folder:
                self.path.parent.rmdir()


def _name(faults: Schedule) -> str:
    return " ".join(map(str, faults))
