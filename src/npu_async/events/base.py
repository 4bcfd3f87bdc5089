"""What every line of the log has."""

import functools
from typing import Any, ClassVar

import msgspec

from npu_async.settings.fold import Fold
from npu_async.settings.rates import Calibrated
from npu_async.settings.real_time import RealTimeLimits
from npu_async.settings.version import VERSION

FORMAT = 2


class Event(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False, tag_field="event"):
    """One line of the event log. `event` is its name; each name adds fields of its own."""

    # Healthy, frequent events may wait in the write buffer. Any other is flushed at once.
    _routine: ClassVar[bool] = False

    seq: int = -1
    t_ns: int = -1
    rank: int | None = None
    attempt: int | None = None
    world: int = 0  # Each of a job's worlds numbers its ranks and their attempts by itself.
    device: int | None = None
    stream: int | None = None
    group: str | None = None
    cause: int | None = None
    latency_ns: int | None = None
    wall_ns: int = -1
    wall_latency_ns: int | None = None

    @property
    def event(self) -> str:
        return str(self.__struct_config__.tag)

    def _reference(self) -> "Event":
        """Return a stand-in that has just enough to be a cause in another process."""
        return Event(seq=self.seq, t_ns=self.t_ns, wall_ns=self.wall_ns)

    def to_dict(self, *, wall: bool = True) -> dict[str, Any]:
        """Return the line as a dict; with `wall=False`, only what identical runs have in common."""
        fields: dict[str, Any] = msgspec.to_builtins(self)
        # msgspec omits a default by identity, and Python 3.10 has more than one empty tuple.
        for name in _empty_by_default(type(self)):
            if fields.get(name) == ():
                del fields[name]
        if wall:
            return fields
        return {key: value for key, value in fields.items() if not key.startswith("wall_")}

    def _comparable_fields(self) -> dict[str, Any]:
        """Return the fields that identical runs share, whichever release made them."""
        return self.to_dict(wall=False)


@functools.cache
def _empty_by_default(kind: type[Event]) -> tuple[str, ...]:
    """Return the fields of an event whose default is the empty tuple."""
    fields = msgspec.structs.fields(kind)
    return tuple(field.encode_name for field in fields if field.default == ())


class TensorMeta(msgspec.Struct, omit_defaults=True, gc=False, frozen=True):
    """All that the core knows of a tensor."""

    block: int | None  # None unless it is on this rank's device
    dtype: str
    shape: tuple[int, ...]
    layout: str = "contiguous"  # or "channels_last", "permuted", "gapped" or "sparse"
    format: str | None = None  # an internal one
    offset: int = 0  # in its storage, if that has an internal format
    storage_bytes: int | None = None  # only if they are too few for it, as after a `resize_`

    @property
    def is_integer(self) -> bool:
        """Whether it holds whole numbers or booleans."""
        return "float" not in self.dtype and "complex" not in self.dtype


class Span(msgspec.Struct, array_like=True, gc=False, frozen=True):
    """The bytes of a block that a view covers. A negative block is pinned host memory."""

    block: int
    start: int
    end: int
    steps: tuple[int, ...]  # if it has gaps: each dimension's length and stride, in bytes


class Placement(msgspec.Struct, frozen=True):
    """Where each rank sits, by rank."""

    devices: tuple[int, ...]
    servers: tuple[int, ...]
    pods: tuple[int, ...]
    has_host_ips: bool = True  # Op retry needs them of a rank table.


class MemoryHolders(msgspec.Struct, frozen=True):
    """The bytes of a device that are outside one process's allocator."""

    context: int
    communicators: int  # how many it has
    buffers: int  # theirs
    others: tuple[tuple[int, int], ...]  # each other process's rank and bytes
    workspaces: int = 0  # its streams', if TASK_QUEUE_ENABLE is 2


class RunSettings(msgspec.Struct, frozen=True, omit_defaults=True):
    """All that a replay needs to set up the same job."""

    ranks: int  # 0 if the program starts its own
    chip: str
    timeout_ns: int
    clock: str  # "virtual"; "real" on a stock loop; "paced" for a job of real processes
    env: dict[str, str]
    rank_table: Placement | None = None
    rank_table_problem: str | None = None
    devices: int | None = None  # per server, if not the chip's usual number
    check_races: bool = False
    shapes_only: bool = False  # large tensors have no values
    expert_skew: float = 1.0  # by shapes, how many fair shares of tokens the busiest expert gets
    is_a_plan: bool = False  # a device lets the job take more memory than it has
    fold: Fold | None = None  # which ranks are real, if a few processes stand for all
    calibration: tuple[Calibrated, ...] = ()  # from the user's profile, for the times of ops


class RunStart(Event, tag="run.start"):
    format: int
    seed: int
    settings: RunSettings
    limits: RealTimeLimits | None = None  # only a job of real processes has them
    version: str = ""  # of the package that wrote the log

    def _comparable_fields(self) -> dict[str, Any]:
        fields = self.to_dict(wall=False)
        return {key: value for key, value in fields.items() if key not in ("format", "version")}


def run_start(seed: int, settings: RunSettings, limits: RealTimeLimits | None = None) -> RunStart:
    """Return the first event of a log that this release writes."""
    return RunStart(FORMAT, seed, settings, limits, VERSION)
