"""The structs that cross between Python and the native module.

Each has a twin in csrc/values.h. The module refuses to load if their fields differ.
"""

from typing import NamedTuple

import msgspec
import torch

from npu_async.device.allowance import Allowance, CachedRoom
from npu_async.device.block_sizes import BlockRounding
from npu_async.events.base import Span, TensorMeta
from npu_async.events.inputs import BlockRequest
from npu_async.ops.cost_of import OpTime
from npu_async.ops.rulings import Cast, Ruling, TextArgument
from npu_async.ops.signature import Operand, Signature
from npu_async.ops.workspace_of import OpWorkspace

__all__ = [
    "Allowance",
    "BlockDescriptor",
    "BlockPlace",
    "BlockRequest",
    "BlockRounding",
    "CachedRoom",
    "Cast",
    "DescribedUse",
    "Harvest",
    "IssuedOp",
    "OpFacts",
    "OpTime",
    "OpWorkspace",
    "Operand",
    "PackedBlocks",
    "PredictedTensor",
    "Prediction",
    "Ruling",
    "Signature",
    "SizeLimits",
    "Span",
    "StreamCount",
    "StreamTimes",
    "TensorMeta",
    "TextArgument",
]


class _Value(msgspec.Struct, frozen=True, gc=False):
    """Is quick to make, and is of no concern to the garbage collector."""


class IssuedOp(_Value, frozen=True):
    """An op that the program has issued, and that has not passed the gate."""

    name: str
    device: int
    stream: int
    tensors: tuple[TensorMeta, ...] = ()  # its arguments that are on the device
    destinations: int = 0  # how many of those, from the first on, a copy writes to
    graph: int | None = None  # whose replay issues it


class StreamCount(_Value, frozen=True):
    """The number of ops that have passed the gate on one stream."""

    device: int
    stream: int
    ops: int


class StreamTimes(_Value, frozen=True):
    """What consecutive ops of one stream would take on hardware, as `OpTimes` has it."""

    device: int
    stream: int
    count: int
    host_ns: int
    device_ns: int
    span_ns: int
    waits: bool
    thread: str | None


class PackedBlocks(_Value, frozen=True):
    """Allocations and frees that the allocator has yet to hear of, as `BlockBatch` has them."""

    device: int
    first_block: int
    requests: tuple[BlockRequest, ...]
    changes: tuple[int, ...]
    repeats: int


class Harvest(_Value, frozen=True):
    """All that the native side has done without a call into Python, since the last harvest."""

    passed: tuple[StreamCount, ...]
    blocks: tuple[PackedBlocks, ...]
    dropped_handles: tuple[int, ...]  # of events and works
    times: tuple[StreamTimes, ...]  # only in a job that runs by shapes


class BlockPlace(NamedTuple):
    """The block that owns a storage's bytes, and the byte at which they start in it."""

    block: int
    offset: int


class BlockDescriptor(_Value, frozen=True):
    """A `device.formats.Descriptor` as the native side keeps it with each block."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    format: int
    is_internal: bool


class DescribedUse(_Value, frozen=True):
    """One op's access to one span, which the native side suspects of a race."""

    op: str
    source: str | None  # the line of the program, if it was looked for
    lane: tuple[int, int]  # a `checks.order.Lane`
    span: Span
    writes: bool
    was_freed: bool  # its block has since gone to another tensor


class SizeLimits(_Value, frozen=True):
    """The bytes from which a tensor counts as large, and so has no values by shapes."""

    floats: int
    integers: int  # and booleans
    mask_dimensions: int  # booleans with so many dimensions have the limit of floats


class OpFacts(_Value, frozen=True):
    """What decides whether an op is computed in a job that runs by shapes."""

    overwrites: bool  # its in-place form does not read what it writes
    # On equal stand-ins it would send every token to the same experts, or find a matrix singular.
    needs_true_values: bool
    checks_indices: bool
    gathers: bool  # it reads only the elements that its indices name, however large their source
    runs_its_steps: bool  # its kernel may be made of other ops, which can go by shapes
    works_by_list: bool  # it updates the n-th tensor of each list from the n-th of the others
    # Its results depend only on its arguments, and copying them is quicker than computing them.
    is_worth_repeating: bool


class PredictedTensor(_Value, frozen=True):
    """A tensor that an op writes or returns."""

    position: int  # among the schema's arguments or results; the items of a list share theirs
    dtype: torch.dtype | None = None  # None if it is not defined
    sizes: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    is_zero: bool = False  # its elements stand for zero, and not for one
    stand_ins: torch.Tensor | None = None  # its elements, if they differ from each other


class Prediction(_Value, frozen=True):
    """What a call gives by shapes."""

    written: tuple[PredictedTensor, ...] = ()
    results: tuple[PredictedTensor, ...] = ()
    number: float | None = None  # the result of an op that returns no tensor
    must_run: bool = False  # only its kernel can tell, and so runs on stand-ins
    is_lasting: bool = True  # it holds for every call with the same shapes
