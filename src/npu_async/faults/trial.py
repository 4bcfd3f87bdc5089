"""How `run` and `explore` give a plan to the processes of a program, and learn its result.

The program may be any command, so they meet in a file that an environment variable names. Its first
line is the `Plan`. Each later line is a record, which one of the processes has appended.
"""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec
from msgspec.structs import replace

from npu_async.faults.digest import VERSION, digest_of
from npu_async.faults.fault import Fault
from npu_async.faults.result import Download, FinalPart, Opening, Result

VARIABLE = "NPU_ASYNC_TRIAL"
Returner = Literal["main", "ranks"]  # the function given to `npu.run`, or to `cluster.run`


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    """What one run of a program is to do."""

    faults: tuple[str, ...] | None  # as specs; None if no cluster is to take them, or to log here
    check_races: bool
    wants_result: bool
    unchecked: tuple[str, ...]
    wants_imports: bool = False  # Each rank then writes down what it has imported.


class _Claimed(msgspec.Struct, tag=True):
    """A cluster has taken the faults."""


class _Returned(msgspec.Struct, tag=True):
    """A function of the program has returned. A digest of None withdraws an earlier one."""

    by: Returner
    digest: str | None


class _Parameters(msgspec.Struct, tag=True):
    """A rank's final parameters, which a scenario of version 1 may expect."""

    rank: int
    digest: str | None


class _FinalState(msgspec.Struct, tag=True):
    rank: int
    parts: tuple[FinalPart, ...]
    role: str | None


class _Opened(msgspec.Struct, tag=True):
    opening: Opening


class _Downloaded(msgspec.Struct, tag=True):
    download: Download


class _Trains(msgspec.Struct, tag=True):
    """A process has made an optimizer or a backward pass."""


class _Raised(msgspec.Struct, tag=True):
    """An exception has ended a program that ran with no coordinator to log it."""

    error: str


_Record = (
    _Claimed | _Returned | _Parameters | _FinalState | _Opened | _Downloaded | _Trains | _Raised
)
_DECODER = msgspec.json.Decoder(_Record)


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """Make a folder for one run. A forked rank would remove a TemporaryDirectory as it exits."""
    folder = Path(tempfile.mkdtemp(prefix="npu-"))
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@dataclass(frozen=True)
class Trial:
    """One run of a program under a plan, as its host and each of its processes see it."""

    path: Path
    plan: Plan

    @classmethod
    def create(cls, folder: Path, plan: Plan) -> "Trial":
        """Write the plan to a new file in the folder."""
        trial = cls(folder / "trial.jsonl", plan)
        trial.path.write_bytes(msgspec.json.encode(plan) + b"\n")
        return trial

    @classmethod
    def current(cls) -> "Trial | None":
        """Return the trial that this process is part of, unless there is none or it is over."""
        if not (path := os.environ.get(VARIABLE)):
            return None
        try:
            with open(path, "rb") as file:
                return cls(Path(path), msgspec.json.decode(file.readline(), type=Plan))
        except FileNotFoundError:
            return None

    @classmethod
    def wanting_a_result(cls) -> "Trial | None":
        """Return the current trial, but only if its host will compare the final state."""
        trial = cls.current()
        return trial if trial and trial.plan.wants_result else None

    def enter(self) -> None:
        """Make this the current trial of this process, and of those that it starts."""
        os.environ[VARIABLE] = str(self.path)

    @property
    def cluster_log(self) -> Path:
        """Where the cluster that takes the faults writes a copy of its log."""
        return self.path.with_name("cluster.jsonl")

    @property
    def is_claimed(self) -> bool:
        """Whether a cluster has taken the faults."""
        return any(isinstance(record, _Claimed) for record in self._records())

    @property
    def has_cluster_log(self) -> bool:
        return self.cluster_log.exists() and self.cluster_log.stat().st_size > 0

    def claim(self, ranks: int) -> list[Fault] | None:
        """Give the faults to the first cluster that has the ranks they name, and None to others."""
        if self.plan.faults is None:
            return None
        faults = [Fault.parse(spec) for spec in self.plan.faults]
        if any(max(fault.rank, fault.peer or 0) >= ranks for fault in faults):
            return None
        with self.path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)  # Two processes may open clusters at the same time.
            if self.is_claimed:
                return None
            self._append(_Claimed())
        return faults

    def record_returned(self, by: Returner, value: object) -> None:
        self._append(_Returned(by, digest_of(value)))

    def record_parameters(self, rank: int, parameters: object) -> None:
        self._append(_Parameters(rank, digest_of(parameters)))

    def record_parts(self, rank: int, parts: Sequence[FinalPart], role: str | None = None) -> None:
        """Record the digests of a rank's final state."""
        self._append(_FinalState(rank, tuple(parts), role))

    def record_opening(self, opening: Opening) -> None:
        """Record the digest of a rank's weights at one of its first steps."""
        self._append(_Opened(opening))

    def record_download(self, download: Download) -> None:
        self._append(_Downloaded(download))

    def record_training(self) -> None:
        """Record that the job trains, so that its result is its final state alone."""
        self._append(_Trains())

    def record_error(self, error: str) -> None:
        """Record the exception that has ended the program."""
        self._append(_Raised(error))

    def result(self) -> Result:
        """Gather the records into the run's result. A later one replaces an earlier of its kind."""
        returned: dict[Returner, str | None] = {}
        parameters: dict[int, str | None] = {}
        states: dict[tuple[str, int], tuple[FinalPart, ...]] = {}
        openings: dict[object, Opening] = {}
        downloads: list[Download] = []
        error, trains = None, False
        for record in self._records():
            match record:
                case _Returned():
                    returned[record.by] = record.digest
                case _Parameters():
                    parameters[record.rank] = record.digest
                case _FinalState():
                    states[record.role or "", record.rank] = record.parts
                case _Opened(opening):
                    openings[opening.place] = opening
                case _Downloaded(download):
                    downloads.append(download)
                case _Trains():
                    trains = True
                case _Raised():
                    error = record.error
        has_roles = len({role for role, _ in states}) > 1
        parts = [
            replace(part, role=role) if has_roles else part
            for (role, _), own in sorted(states.items())
            for part in own
        ]
        value = _combined([returned.get("main") or returned.get("ranks")])
        if value is not None:
            label = "what the program returned"
            parts.append(FinalPart(None, value.removeprefix(VERSION), label, is_needed=True))
        # Scenarios of version 1 hold a digest that has the ranks in the order of their digits.
        first_version = value or _combined(parameters[rank] for rank in sorted(parameters, key=str))
        return Result(
            tuple(parts),
            first_version,
            tuple(openings.values()),
            error,
            () if trains else tuple(downloads),
        )

    def _append(self, record: _Record) -> None:
        """Add a record in one write, so that those of several processes cannot mix."""
        with self.path.open("ab", buffering=0) as file:
            file.write(b"\n" + msgspec.json.encode(record))

    def _records(self) -> Iterator[_Record]:
        _plan, *lines = self.path.read_bytes().splitlines()
        for line in filter(None, lines):
            with contextlib.suppress(msgspec.DecodeError):  # Its process was killed as it wrote.
                yield _DECODER.decode(line)


def _combined(digests: Iterable[str | None]) -> str | None:
    """Return one digest of those that are known, or None if none is."""
    return digest_of([digest for digest in digests if digest is not None])
