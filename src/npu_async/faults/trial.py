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

from npu_async.faults.digest import digest_of
from npu_async.faults.fault import Fault

VARIABLE = "NPU_ASYNC_TRIAL"


class Plan(msgspec.Struct):
    faults: list[str] | None  # None if no cluster is to take them, or to log here
    check_races: bool
    wants_result: bool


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

    def begin(self, faults: Sequence[Fault] | None, check_races: bool, wants_result: bool) -> None:
        plan = Plan(None if faults is None else list(map(str, faults)), check_races, wants_result)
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

    def result(self) -> str | None:
        """Of the main function; or else of the cluster's last run, or of each rank's parameters."""
        for name in ("main", "ranks", "rank *"):
            if files := sorted(self.folder.glob(f"result of {name}")):
                return digest_of(list(map(Path.read_text, files)))
        return None
