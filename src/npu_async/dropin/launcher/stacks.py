"""Asks each Python process of a node where its threads stand."""

import contextlib
import re
import time
from pathlib import Path

import msgspec
import psutil

from npu_async.dropin import witness
from npu_async.dropin.job import wire
from npu_async.errors import loggable
from npu_async.events.source import Place, outline
from npu_async.settings.real_time import LIMITS

# faulthandler has no output but this text.
_THREAD = re.compile(r"(?:Current thread|Thread) 0x([0-9a-f]+)")
_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_PAUSE_SECONDS = 0.1


class _Fact(msgspec.Struct):
    """Holds one line that a process's witness has written: its rank, or a thread's name."""

    is_a_rank: bool = False
    rank: wire.Rank | None = None
    thread: int | None = None
    name: str = ""


def collect_stacks(folder: Path) -> list[wire.ProcessStacks]:
    """Signal every process that has a file in the folder, and read what it writes there."""
    dumps = list(filter(_ask, folder.glob(f"*{witness.DUMP}")))
    give_up_at, sizes = time.monotonic() + LIMITS.stacks, [0] * len(dumps)
    while time.monotonic() < give_up_at:
        time.sleep(_PAUSE_SECONDS)
        earlier, sizes = sizes, [dump.stat().st_size for dump in dumps]
        if all(sizes) and sizes == earlier:
            break
    return list(map(_read, dumps))


def _ask(dump: Path) -> bool:
    """Signal the file's process to dump its stacks, and return whether it lives.

    Another process that has taken its pid does not hold the file open.
    """
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(int(dump.stem))
        if any(dump.resolve() == Path(file.path) for file in process.open_files()):
            process.send_signal(witness.DUMP_SIGNAL)
            return True
    return False


def _read(dump: Path) -> wire.ProcessStacks:
    """Return the stacks that one process has dumped, without the emulator's own threads."""
    facts = []
    for line in dump.with_suffix(witness.FACTS).read_bytes().splitlines():
        with contextlib.suppress(msgspec.DecodeError):  # it is still being written
            facts.append(msgspec.json.decode(line, type=_Fact))
    names = {fact.thread: fact.name for fact in facts}
    threads: dict[str, tuple[str, ...]] = {}
    for thread, places in _places(dump).items():
        name = loggable(names.get(thread, "a native thread"))
        if places and not name.startswith("npu_async"):
            threads[f"{name} ({len(threads)})" if name in threads else name] = outline(places)
    role = next((fact for fact in reversed(facts) if fact.is_a_rank), _Fact())
    return wire.ProcessStacks(int(dump.stem), role.rank, role.is_a_rank, threads)


def _places(dump: Path) -> dict[int, list[Place]]:
    """Return the frames of each thread, innermost first, and the oldest thread first."""
    threads: dict[int, list[Place]] = {}
    places: list[Place] = []
    for line in dump.read_bytes().decode("unicode_escape", "replace").splitlines():
        if thread := _THREAD.match(line):
            places = threads[int(thread[1], 16)] = []
        elif frame := _FRAME.match(line):
            places.append(Place(loggable(frame[1]), int(frame[2]), loggable(frame[3])))
    return dict(reversed(threads.items()))
