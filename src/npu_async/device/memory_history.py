"""Records an allocator's steps and their stacks, as `_record_memory_history` asks."""

import functools
from collections import deque
from types import FrameType
from typing import Any, NamedTuple

from npu_async.device.allocator import Allocator
from npu_async.device.blocks import Action, Block, Watcher
from npu_async.events.source import is_the_emulators

# A block's stack is filled in by the program's thread, perhaps after the allocator has seen it.
Frames = list[dict[str, Any]]


class Recording(NamedTuple):
    """Says what to record."""

    max_entries: int  # for each device
    has_block_frames: bool
    has_entry_frames: bool


class _Entry(NamedTuple):
    action: str
    address: int  # or for "oom" the device's free bytes
    size: int
    stream: int
    frames: Frames


class MemoryHistory:
    """Keeps the traces of a process's devices. Only `note_stack` is for the program's threads."""

    def __init__(self) -> None:
        self.recording: Recording | None = None
        self._traces: dict[int, deque[_Entry]] = {}
        self._watchers: dict[Allocator, Watcher] = {}
        self._frames: dict[int, Frames] = {}  # by live block

    def record(self, recording: Recording | None, allocators: list[Allocator]) -> None:
        """Begin new traces that are recorded in this way, or with None stop."""
        self.recording = recording
        for allocator, watcher in self._watchers.items():
            allocator.watchers.remove(watcher)
        self._watchers.clear()
        self._traces.clear()
        if recording is None:
            self._frames.clear()
        for allocator in allocators:
            self.watch(allocator)

    def watch(self, allocator: Allocator) -> None:
        """Follow an allocator, if a recording is under way."""
        if self.recording is not None:
            trace = self._traces[allocator.device_index] = deque(maxlen=self.recording.max_entries)
            self._watchers[allocator] = functools.partial(self._see, trace)
            allocator.watchers.append(self._watchers[allocator])

    def note_stack(self, block: int, frame: FrameType | None) -> None:
        """Take the stack of the thread that has allocated a block."""
        if self.recording is not None and self.recording.has_block_frames:
            self._frames.setdefault(block, []).extend(stack_from(frame))

    def note_refusal(self, allocator: Allocator, nbytes: int, stream: int, frames: Frames) -> None:
        if (trace := self._traces.get(allocator.device_index)) is not None:
            trace.append(_Entry("oom", allocator.free_bytes, nbytes, stream, frames))

    def frames_of(self, block: int) -> Frames:
        return self._frames.get(block, [])

    def trace_of(self, device: int) -> list[dict[str, Any]]:
        """Return a device's entries as a snapshot has them, and then note that one was taken."""
        if self.recording is None or (trace := self._traces.get(device)) is None:
            return []
        has_frames = self.recording.has_entry_frames
        entries = [
            {
                "action": entry.action,
                "device_free" if entry.action == "oom" else "addr": entry.address,
                "size": entry.size,
                "stream": entry.stream,
                "pool_id": (0, 0),
                "frames": list(entry.frames) if has_frames else [],
            }
            for entry in trace
        ]
        allocator = next(found for found in self._watchers if found.device_index == device)
        trace.append(_Entry("snapshot", 0, allocator.stats.current("active_bytes"), 0, []))
        return entries

    def _see(self, trace: deque[_Entry], action: Action, block: Block) -> None:
        if action.startswith("segment") or block.allocation is None:
            trace.append(_Entry(action, block.address, block.size, block.stream, []))
            return
        block_id = block.allocation.id
        if action == "free_completed":
            frames = self._frames.pop(block_id, [])
        else:
            frames = self._frames.setdefault(block_id, [])
        trace.append(_Entry(action, block.address, block.allocation.nbytes, block.stream, frames))


def stack_from(frame: FrameType | None) -> Frames:
    """Describe the frames outside the emulator, the innermost first."""
    frames = []
    while frame is not None:
        code = frame.f_code
        if not is_the_emulators(code.co_filename):
            frames.append(_frame(code.co_filename, frame.f_lineno, code.co_name))
        frame = frame.f_back
    return frames


@functools.lru_cache(maxsize=1 << 14)  # Stacks then share their frames, in a pickle too.
def _frame(filename: str, line: int, name: str) -> dict[str, Any]:
    return {"filename": filename, "line": line, "name": name}
