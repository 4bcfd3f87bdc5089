"""The facts that a row of the op table can hold."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import torch

from npu_async.ops.costs import CostRule, by_bytes
from npu_async.ops.workspaces import Workspace, packing_and_casts

FLOATS = frozenset((torch.float32, torch.float16, torch.bfloat16))
DOUBLE = frozenset((torch.float64,))
INTS = frozenset((torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64))
BOOL = frozenset((torch.bool,))
COMPLEX = frozenset((torch.complex64, torch.complex128))
REAL = FLOATS | DOUBLE | INTS
# The dtypes that CANN's lists are known for. No rule refuses any other.
ALL = REAL | BOOL | COMPLEX


class Runs(Enum):
    """How the device runs an op."""

    AS_ON_THE_CPU = auto()  # one launch if the CPU has a kernel, or else the ops that it calls
    WHOLE = auto()  # one launch, since its parts would go another way on seeing this device
    BY_STEPS = auto()  # as the ops that it calls, which autograd follows; its rules come first
    ON_MEMORY = auto()  # it allocates or copies, which each front door does in its own way
    AS_A_VIEW = auto()  # with no launch, and so with no rules
    AS_AN_ALIAS = auto()  # as a view that the device does not even see
    NEVER = auto()  # it needs no kernel of the device


class Autocast(Enum):
    """The precision in which an op runs under autocast."""

    LOW = auto()
    FLOAT32 = auto()
    FLOAT32_UNLESS_GIVEN = auto()
    WIDEST = auto()
    REFUSED = auto()


class Spreads(Enum):
    """Which elements of an op's results depend on a damaged element of its arguments."""

    BY_ITS_TAGS = auto()  # the same element if torch calls it pointwise, or else all
    ELEMENTWISE = auto()
    BY_LIST = auto()  # elementwise, and the n-th result comes from the n-th tensor of each list
    AS_AN_OPTIMIZER = auto()  # by list, and its state does not depend on the weights
    NOWHERE = auto()  # a program finds NaN with it, and what it then decides is not damage


class Indices(NamedTuple):
    """Names an op's argument of indices, whose bounds the device checks, and what they index."""

    argument: str = "index"
    into: str = "self"
    may_be_negative: bool = False
    are_classes: bool = False  # they are a loss's, which skips those equal to its `ignore_index`


@dataclass(frozen=True)
class Row:
    """All that the emulator knows of one of torch's ops. The defaults are the CPU's behaviour."""

    # It stands for all overloads and the in-place form, unless it names one, as `to.dtype` does.
    name: str
    runs: Runs = Runs.AS_ON_THE_CPU
    # Computes the overload that the row names from other ops, where the CPU's kernel cannot.
    composed: Callable[..., Any] | None = None
    # It has no kernel on hardware, so it warns, waits for its stream and runs on the CPU.
    falls_back: bool = False
    # The scratch memory that it takes while it runs.
    workspace: Workspace = packing_and_casts
    # The work from which its time on hardware is predicted.
    cost: CostRule = by_bytes
    # It runs as other ops here, but as one kernel on hardware, and so has that kernel's cost.
    is_one_kernel: bool = False
    # Hardware records it as one op, and so saves its arguments and not what its steps make of them.
    has_own_derivative: bool = False

    # The dtypes that its first tensor may have, if they are known.
    accepts: frozenset[torch.dtype] | None = None
    # It refuses a tensor of more than 8 dimensions.
    limits_dimensions: bool = False
    # It does so only if it has to reorder elements on the device.
    limits_reordering: bool = False
    # The error's text if the program asks it for a channels-last result.
    channels_last_error: str | None = None
    # CANN's name for it in an error, where that is not its own name in camel case.
    aclnn: str | None = None

    # It takes int32 in this argument, where the CPU takes only int64.
    takes_int32: str | None = None
    # It takes factors of different floating dtypes, and gives the first one's.
    multiplies: bool = False
    # Asked to cast to float64, it warns and gives float32.
    narrows_double: bool = False
    # It takes the tanh form whatever `approximate` says, unless a setting turns that off.
    approximates: bool = False
    # A bad value in this argument does not fail the call, but later the device.
    indices: Indices | None = None
    # It makes the host wait only to count a mask, although torch tags it as always doing so.
    waits_for_masks: bool = False
    # Its result has its first input's internal format. What the other ops do is unknown.
    keeps_format: bool = False

    # It gives the indices of the largest or smallest values, with which a router chooses experts.
    chooses: bool = False
    # It copies its result into `out=`, so an empty one does not get that result's strides.
    copies_to_out: bool = False

    autocast: Autocast | None = None
    autocast_overloads: tuple[str, ...] = ("default",)

    spreads: Spreads = Spreads.BY_ITS_TAGS
    # It only moves or adds up the elements of these arguments, and so can be run on masks.
    moves: tuple[str, ...] = ()
    # Its in-place form does not read what it writes over.
    overwrites: bool = False
    # A factor of zero clears the damage in the other, unless that is a NaN.
    is_cleared_by_zero: bool = False
    # It writes its running statistics even with no `training` argument, and its schema omits that.
    updates_statistics: bool = False
    # As an optimizer, it applies weight decay to the weights and not through its state.
    decouples_decay: bool = False
    # It copies this argument, which may be on another device.
    copies: str | None = None

    @property
    def op_name(self) -> str:
        return self.name.partition(".")[0]

    @property
    def overload(self) -> str:
        return self.name.partition(".")[2] or "default"

    @property
    def has_rules_on_formats(self) -> bool:
        """Whether a ruling on it may depend on a tensor's internal format."""
        return self.multiplies

    @property
    def is_a_copy_in_place(self) -> bool:
        """Whether it makes its first argument safe again, by writing all of it from another."""
        return self.copies is not None and self.overwrites
