"""Judges the accesses that the native side suspects of a race, and logs the races.

With --check-races it also logs what each op reads and writes, and watches the host's own accesses.
"""

import functools
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from npu_async import patches
from npu_async.checks.order import HOST, Lane
from npu_async.checks.races import (
    MAX_RACES,
    Use,
    only_warns,
    race_between,
    stale_address_text,
    warning_of,
)
from npu_async.device import graph
from npu_async.dropin.native.load import native
from npu_async.dropin.native.values import DescribedUse
from npu_async.dropin.notes import note
from npu_async.dropin.process.bridge import Bridge
from npu_async.dropin.process.native_order import NativeOrder
from npu_async.dropin.process.writer_search import search_for_writer
from npu_async.events import inputs
from npu_async.events.base import Span
from npu_async.events.source import calling_line
from npu_async.ops.table import touches_data

_BEFORE_ANY_DEVICE = 1
# Finding an op's line costs about as much as a small op, and with one stream no race needs it.
# A short program gets its lines all the same, as it may make a second stream only later.
_FIRST_OPS_WITH_LINES = 5_000


def find_every_line() -> None:
    """From now on, note the line of each op, since any may be the first of a race."""
    native.find_lines_of(sys.maxsize)


class Accesses:
    """Implements `AccessHooks`.

    The program's threads call it. `note_changed_upload` also runs on the core's.
    """

    def __init__(self, bridge: Bridge, order: NativeOrder) -> None:
        self._bridge = bridge
        self._logged: set[tuple[str | None, str | None]] = set()
        process = bridge.process
        self._only_warns = only_warns(process.backend.settings, process.job.run)
        self._order = order
        self._deferred: list[tuple[inputs.RaceFound, set[Lane]]] = []
        native.find_lines_of(_FIRST_OPS_WITH_LINES)
        if process.job.run.check_races:
            find_every_line()
            native.start_logging_accesses()
            for name in ("tolist", "numpy"):
                patches.wrap(f"torch:Tensor.{name}", _noting_the_read)
            patches.call(
                "torch.serialization:register_package",
                _BEFORE_ANY_DEVICE,
                _note_saved,
                lambda *_: None,
            )

    def current_line(self) -> str | None:
        return calling_line()

    def judge_uses(self, earlier: DescribedUse, current: DescribedUse) -> bool:
        """Log their race, if they have one. Return whether the current op reads undefined data."""
        first, second = _use_of(earlier), _use_of(current)
        if second.lane == HOST and not touches_data(second.name):
            return False
        second = second._replace(source=second.source or calling_line())
        if (race := race_between(first, second, self._order)) is None:
            return False
        if self._order.awaits_a_record:
            self._deferred.append((race, {first.lane, second.lane}))
            return False
        self._log(race)
        return not (second.writes or first.was_freed or self._only_warns)

    def judge_deferred(self) -> None:
        """Once each external wait has its record, log the races that those records do not order."""
        if self._deferred and not self._order.awaits_a_record:
            deferred, self._deferred = self._deferred, []
            for race, lanes in deferred:
                if lanes.isdisjoint(self._order.releasing_lanes):
                    self._log(race)

    def note_changed_upload(self, upload: DescribedUse, writer: str | None) -> None:
        """Log that the host has changed a pinned buffer before its upload was over."""
        read = _use_of(upload)
        race = race_between(read, Use("", writer, HOST, read.span, writes=True), self._order)
        if race is not None:
            self._log(race)

    def judge_freed(self, use: graph.Use, freed_at: str | None, replay: inputs.Call) -> bool:
        """Log that a replay uses a freed block. Return whether its op reads undefined data."""
        race = inputs.RaceFound(
            inputs.RacingAccess(use.op.name, False, use.op.source, use.op.stream),
            inputs.RacingAccess("", True, freed_at),
            replay=inputs.RacingAccess("replay", False, replay.source, replay.stream),
        )
        if use.held.is_lost:
            self._log(race)
        else:
            note(f"a graph is right only until freed memory is reused: {stale_address_text(race)}")
        return use.held.is_lost and not self._only_warns

    def log_access(
        self, op: str, lane: Lane, blocks: bool, reads: Sequence[Span], writes: Sequence[Span]
    ) -> None:
        """Log the spans that one op has used, and begin to watch a buffer that it uploads."""
        read, written = tuple(reads), tuple(dict.fromkeys(writes))
        call = inputs.Access(_short_name(op), read, written, is_checked=True)
        if lane != HOST:
            call.device, call.stream = lane
            call.blocks = blocks
        if lane != HOST or touches_data(call.name):
            self._bridge.call(call)
        if lane != HOST and any(span.block < 0 for span in read):
            search_for_writer()

    def _log(self, race: inputs.RaceFound) -> None:
        """Log a race, or a warning of it, unless its two lines have had one."""
        bridge, sources = self._bridge, (race.first.source, race.second.source)
        if sources in self._logged or len(self._logged) >= MAX_RACES or bridge.closed:
            return
        self._logged.add(sources)

        def log() -> None:
            if bridge.process.ended is None:
                bridge.process.call(warning_of(race) if self._only_warns else race)

        if threading.current_thread() is bridge.thread:
            bridge.loop.submit(log)  # the core is in the midst of another call
        else:
            bridge.do(log)


def _short_name(op: str) -> str:
    return op.rpartition(":")[2]


def _use_of(use: DescribedUse) -> Use:
    return Use(_short_name(use.op), use.source, use.lane, use.span, use.writes, use.was_freed)


def _note_saved(storage: Any) -> None:
    """Check `torch.save`'s read of a host storage, as it asks every device whose that is."""
    if storage.device.type == "cpu":
        whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage.untyped())
        native.note_host_read("torch.save", whole)


def _noting_the_read(read: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a tensor's method that reads its memory without any op."""

    def note_and_read(self: torch.Tensor, **options: Any) -> Any:
        native.note_host_read(read.__name__, self)
        return read(self, **options)

    return functools.update_wrapper(note_and_read, read)
