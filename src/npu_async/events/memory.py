"""Who holds a device's memory, as the log has it at a peak or when the memory runs out."""

from typing import ClassVar, Literal

from msgspec import Struct

from npu_async.events.base import MemoryHolders
from npu_async.events.inputs import Call
from npu_async.events.training import Training

Role = Literal[
    "weights",
    "gradients",
    "optimizer",
    "activations",
    "temporaries",  # of a backward pass or an optimizer's step
    "communication",  # what torch gathers into and scatters from
    "workspaces",
    "other",
]


class Holding(Struct, frozen=True, omit_defaults=True):
    """The live blocks that have the same role, name and source line."""

    role: Role
    nbytes: int
    blocks: int
    name: str | None = None  # of their module, parameter or op, with `*` for a layer's number
    source: str | None = None  # the line that made them


class DeviceMemory(Struct, frozen=True, omit_defaults=True):
    """One process's use of one device, at one moment. All sizes are bytes."""

    device: int
    capacity: int
    limit: int  # the most that the allocator can reserve
    allocated: int
    reserved: int
    outside: MemoryHolders
    holdings: tuple[Holding, ...]  # the largest first; they add up to `allocated`


class Peak(Struct, frozen=True, omit_defaults=True):
    """The most that one process has used of one device."""

    memory: DeviceMemory  # when the most was allocated
    reserved: int
    spare: int  # the least that any request left of what it could use; negative if it did not fit
    outside: MemoryHolders  # at that moment, as is the limit
    limit: int
    step: int  # during which the most was allocated, from 1
    phase: str | None = None  # "forward", "backward" or "step"
    source: str | None = None


class MemoryRanOut(Call, tag="memory.ran_out"):
    """Follows the `host.raised` of an out-of-memory error, with what held the memory then."""

    _routine: ClassVar[bool] = False
    has_source: ClassVar[bool] = True

    requested: int
    memory: DeviceMemory
    name: str | None = None  # of the module or op that asked
    inner_source: str | None = None  # a library's line, if the request came from within one


class MemoryPeaks(Call, tag="memory.peaks"):
    """A process of `npu-async plan` has made its steps, or has ended sooner."""

    _routine: ClassVar[bool] = False

    peaks: tuple[Peak, ...]  # one for each device that it has used
    steps: int
    has_ended: bool = False
    idle_optimizers: int = 0  # how many have never stepped, and so may have no state yet
    world_size: int = 0  # as its launcher has said
    has_had_a_pass: bool = True  # forward or backward
    has_made_up_routing: bool = False  # a top-k or a sort has chosen among unknown values
    training: Training | None = None  # once an optimizer has stepped
    # If only the beginning of a long second step was needed: its backward passes, and the first's.
    passes_run: int = 0
    passes_of_a_step: int = 0
