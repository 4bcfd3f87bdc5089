"""The facts that a row of the op table can hold."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import torch

from npu_async.ops.costs import CostRule, by_bytes
from npu_async.ops.workspaces import Workspace, packing_and_casts

NO_BFLOAT16 = frozenset((torch.float32, torch.float16))
FLOATS = NO_BFLOAT16 | {torch.bfloat16}
DOUBLE = frozenset((torch.float64,))
WIDE_INTS = frozenset((torch.int32, torch.int64))
INTS = WIDE_INTS | {torch.int8, torch.uint8, torch.int16}
BOOL = frozenset((torch.bool,))
COMPLEX = frozenset((torch.complex64, torch.complex128))
REAL = FLOATS | DOUBLE | INTS
# All of the common dtypes. Few ops take the ones below, and none takes any other.
ALL = REAL | BOOL | COMPLEX
UNSIGNED = frozenset((torch.uint16, torch.uint32, torch.uint64))
FLOAT8 = frozenset((torch.float8_e5m2, torch.float8_e4m3fn, torch.float8_e8m0fnu))


def base_name(op: str) -> str:
    """Return `add` for `aten::add_.Tensor`: the name that all forms of an op have in common."""
    name = op.removeprefix("aten::").partition(".")[0]
    return name if name.endswith("__") else name.removesuffix("_")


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


class Judged(Enum):
    """What has to have a dtype from an op's list."""

    FIRST = auto()  # its first tensor, or the one that it makes if it is given none
    EACH = auto()  # each tensor on the device that it is given
    MADE = auto()  # the dtype that it is asked for, or else its first tensor's
    PROMOTED = auto()  # the dtype to which its arguments are promoted


class Accepts(NamedTuple):
    """What the function of CANN that runs an op checks of its arguments."""

    dtypes: frozenset[torch.dtype]
    judged: Judged = Judged.FIRST
    dimensions: int | None = 8  # the most that a tensor may have
    aclnn: str | None = None  # the function's name, where that is not the op's in camel case
    own_error: str | None = None  # op-plugin's text, if it refuses a `{dtype}` before CANN can


class Bound(Enum):
    """What an op's indices have to stay below."""

    DIMENSION = auto()  # the size of the dimension `dim`, or of the first ones
    ELEMENTS = auto()  # the number of elements
    OUTPUT_SIZE = auto()  # the product of its argument `output_size`
    CLASSES = auto()  # a loss's number of classes, unless they are its `ignore_index`
    LABELS = auto()  # the size of the last dimension, and -1 ends a sample's labels


class Indices(NamedTuple):
    """Names an op's argument of indices, whose bounds the device checks, and what they index."""

    argument: str = "index"
    into: str = "self"
    may_be_negative: bool = False
    bound: Bound = Bound.DIMENSION


@dataclass(frozen=True)
class Row:
    """All that the emulator knows of one of torch's ops. The defaults are the CPU's behaviour."""

    # It stands for all overloads and the in-place form, unless it names one, as `to.dtype` does.
    name: str
    runs: Runs = Runs.AS_ON_THE_CPU
    # Computes the overload that the row names from other ops, where the CPU's kernel cannot.
    composed: Callable[..., Any] | None = None
    # For any other dtype, its kernel copies the tensors to the host without a word and runs there.
    on_the_host_but_for: frozenset[torch.dtype] | None = None
    # The scratch memory that it takes while it runs.
    workspace: Workspace = packing_and_casts
    # The work from which its time on hardware is predicted.
    cost: CostRule = by_bytes
    # It runs as other ops here, but as one kernel on hardware, and so has that kernel's cost.
    is_one_kernel: bool = False
    # Hardware records it as one op, and so saves its arguments and not what its steps make of them.
    has_own_derivative: bool = False

    # The dtypes and dimensions that it takes, if they are known.
    accepts: Accepts | None = None
    # It refuses more than 8 dimensions only if it has to reorder elements on the device.
    limits_reordering: bool = False
    # The error's text if the program asks it for a channels-last result.
    channels_last_error: str | None = None
    # op-plugin's text if its two tensors are on different devices, with a place for each.
    device_error: str | None = None

    # It takes int32 in this argument, where the CPU takes only int64.
    takes_int32: str | None = None
    # It takes these dtypes, which the CPU computes only as int64.
    widens: frozenset[torch.dtype] = frozenset()
    # Its result is a mask, whatever it has widened.
    compares: bool = False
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
    autocast_overloads: tuple[str, ...] = ()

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
    def aclnn(self) -> str:
        """The name of CANN's function, as errors give it."""
        in_camel_case = "".join(word.capitalize() for word in self.op_name.split("_"))
        return f"aclnn{(self.accepts and self.accepts.aclnn) or in_camel_case}"

    @property
    def has_rules_on_formats(self) -> bool:
        """Whether a ruling on it may depend on a tensor's internal format."""
        return self.multiplies

    @property
    def allocates(self) -> bool:
        """Whether it may make a tensor out of none, and so reach no kernel of the device."""
        is_judged_by_its_result = self.accepts is not None and self.accepts.judged is Judged.MADE
        return self.runs is Runs.ON_MEMORY or is_judged_by_its_result

    @property
    def is_a_copy_in_place(self) -> bool:
        """Whether it makes its first argument safe again, by writing all of it from another."""
        return self.copies is not None and self.overwrites
