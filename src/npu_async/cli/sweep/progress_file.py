"""Keeps each outcome of a sweep as it comes, so that an interrupted one can go on."""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from npu_async.analysis.explore.ran import Ran, Schedule
from npu_async.analysis.explore.search import Runner
from npu_async.cli.sweep.target import Target
from npu_async.dropin.environment import MODULE_FLAG
from npu_async.errors import InputError
from npu_async.settings.version import VERSION


class ProgressFile:
    """Runs schedules, and keeps their outcomes in a file that is named after the program."""

    def __init__(self, out: Path, target: Target, run: Runner, resume: bool) -> None:
        is_a_file = target.is_script and target.words[0] != MODULE_FLAG
        script = Path(target.words[0]).read_bytes() if is_a_file else b""
        identity = hashlib.sha256(f"{VERSION} {target!r}".encode() + script).hexdigest()[:12]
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
        """Yield the outcomes that are known, and then run and store the others."""
        new = [faults for faults in schedules if _key_of(faults) not in self.known]
        for faults in schedules:
            if faults not in new:
                yield faults, self.known[_key_of(faults)]
        for faults, ran in self._run(new):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open(self._mode) as file:
                file.write(b"\n" + msgspec.json.encode((_key_of(faults), ran)))
            self.known[_key_of(faults)], self._mode = ran, "ab"
            yield faults, ran

    def remove(self) -> None:
        """Remove the file once the sweep is over, and its folder if that was made for it."""
        self.path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # only if it is empty
            if self._made_folder:
                self.path.parent.rmdir()


def _key_of(faults: Schedule) -> str:
    return " ".join(map(str, faults))
