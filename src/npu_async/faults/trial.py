"""How `run` and `explore` give faults to a script that opens its own cluster, and learn its result.

They meet in a folder, which an environment variable names.
"""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from npu_async.faults.digest import VERSION, digest_of
from npu_async.faults.fault import Fault
from npu_async.faults.result import FinalPart, Opening, Result

VARIABLE = "NPU_ASYNC_TRIAL"


class Plan(msgspec.Struct):
    faults: list[str] | None  # None if no cluster is to take them, or to log here
    check_races: bool
    wants_result: bool
    unchecked: tuple[str, ...]


class Trial(NamedTuple):
    folder: Path

    @classmethod
    @contextlib.contextmanager
    def temporary(cls) -> Iterator["Trial"]:
        """A TemporaryDirectory would be removed by the first forked rank to exit."""
        folder = Path(tempfile.mkdtemp(prefix="npu-"))
        try:
            yield cls(folder)
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    @classmethod
    def current(cls) -> "Trial | None":
        folder = os.environ.get(VARIABLE)
        return cls(Path(folder)) if folder and Path(folder, "plan").exists() else None

    @classmethod
    def wanting_a_result(cls) -> "Trial | None":
        trial = cls.current()
        return trial if trial and trial.plan().wants_result else None

    @property
    def cluster_log(self) -> Path:
        return self.folder / "cluster.jsonl"

    @property
    def has_a_cluster(self) -> bool:
        return self.cluster_log.exists() and self.cluster_log.stat().st_size > 0

    def begin(
        self,
        faults: Sequence[Fault] | None,
        check_races: bool,
        wants_result: bool,
        unchecked: tuple[str, ...],
    ) -> None:
        specs = None if faults is None else list(map(str, faults))
        plan = Plan(specs, check_races, wants_result, unchecked)
        (self.folder / "plan").write_bytes(msgspec.json.encode(plan))
        os.environ[VARIABLE] = str(self.folder)

    def plan(self) -> Plan:
        return msgspec.json.decode((self.folder / "plan").read_bytes(), type=Plan)

    def claim(self, ranks: int) -> list[Fault] | None:
        """For the first cluster that has the ranks which the faults name."""
        specs = self.plan().faults
        faults = list(map(Fault.parse, specs or ()))
        if specs is not None and all(max(each.rank, each.peer or 0) < ranks for each in faults):
            with contextlib.suppress(FileExistsError):
                self.cluster_log.touch(exist_ok=False)
                return faults
        return None

    def record(self, name: str, value: object) -> None:
        file = self.folder / f"result of {name}"
        if (digest := digest_of(value)) is None:
            file.unlink(missing_ok=True)
        else:
            file.write_text(digest)

    def record_parts(self, rank: int, parts: Sequence[FinalPart]) -> None:
        (self.folder / f"state of {rank}").write_bytes(msgspec.json.encode(parts))

    def record_opening(self, opening: Opening) -> None:
        file = self.folder / f"opening {opening.step} of {opening.rank}"
        file.write_bytes(msgspec.json.encode(opening))

    def record_error(self, error: str) -> None:
        """Record the exception that has ended the program."""
        (self.folder / "error").write_bytes(error.encode())

    def error(self) -> str | None:
        """Return the exception that `record_error` was given, if any."""
        file = self.folder / "error"
        return file.read_bytes().decode() if file.exists() else None

    def result(self) -> Result:
        """Each rank's final state, and what a program of the async API has returned."""
        states = (file.read_bytes() for file in sorted(self.folder.glob("state of *")))
        parts = [
            part for data in states for part in msgspec.json.decode(data, type=list[FinalPart])
        ]
        returned = self._digest_of("main") or self._digest_of("ranks")
        if returned is not None:
            digest = returned.removeprefix(VERSION)
            parts.append(FinalPart(None, digest, "what the program returned", is_needed=True))
        written = filter(None, map(Path.read_bytes, self.folder.glob("opening *")))
        openings = tuple(msgspec.json.decode(data, type=Opening) for data in written)
        return Result(tuple(parts), returned or self._digest_of("rank *"), openings)

    def _digest_of(self, name: str) -> str | None:
        files = sorted(self.folder.glob(f"result of {name}"))
        return digest_of(list(map(Path.read_text, files))) if files else None
