"""How `run` and `explore` give faults to a script that opens its own cluster, and learn its result.

They meet in a folder, which an environment variable names.
"""

import contextlib
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from npu_async.faults.fault import Fault

VARIABLE = "NPU_ASYNC_TRIAL"
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


class Plan(msgspec.Struct):
    faults: list[str]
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

    def begin(self, faults: Sequence[Fault], check_races: bool, wants_result: bool) -> None:
        plan = Plan(list(map(str, faults)), check_races, wants_result)
        (self.folder / "plan").write_bytes(msgspec.json.encode(plan))
        os.environ[VARIABLE] = str(self.folder)

    def plan(self) -> Plan:
        return msgspec.json.decode((self.folder / "plan").read_bytes(), type=Plan)

    def claim(self, ranks: int) -> Plan | None:
        """For the first cluster that has the ranks which the faults name."""
        plan = self.plan()
        faults = map(Fault.parse, plan.faults)
        if all(max(fault.rank, fault.peer or 0) < ranks for fault in faults):
            with contextlib.suppress(FileExistsError):
                self.cluster_log.touch(exist_ok=False)
                return plan
        return None

    def record(self, name: str, value: object) -> None:
        digest = hashlib.sha256()
        for part in _parts(value):
            digest.update(part)
        (self.folder / f"result of {name}").write_text(digest.hexdigest())

    def result(self) -> str | None:
        """Of the main function; or else of the cluster's last run, or of each rank's optimizers."""
        for name in ("main", "ranks", "rank *"):
            if files := sorted(self.folder.glob(f"result of {name}")):
                return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:16]
        return None


def _parts(value: Any) -> Iterator[bytes]:
    """The same for equal values in any process. It imports no torch unless it meets a tensor."""
    if hasattr(value, "state_dict"):
        value = value.state_dict()
    elif hasattr(value, "__dataclass_fields__"):
        value = [getattr(value, name) for name in value.__dataclass_fields__]
    if hasattr(value, "untyped_storage"):
        import torch

        yield f"{value.dtype}{list(value.shape)}".encode()
        yield value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
    elif hasattr(value, "tobytes"):
        yield value.tobytes()
    elif isinstance(value, Mapping | list | tuple):
        yield f"[{len(value)}".encode()
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _parts(item)
    else:
        shown = sorted(map(repr, value)) if isinstance(value, set | frozenset) else value
        yield _ADDRESS.sub("", f"{shown!r},").encode()
