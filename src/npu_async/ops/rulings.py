"""Turns an op's row into a ruling on one call: what is refused, and how the rest is run.

A ruling depends only on the call's signature, so both front doors remember it.
"""

from typing import NamedTuple, Protocol

import torch
from torch._ops import OpOverload

from npu_async.errors import ErrCode, Failure, Module, NotEmulatedError, host_tensor_failure
from npu_async.ops.device_rules import mixed_devices_error
from npu_async.ops.row import ALL, Runs
from npu_async.ops.table import LACKING, row_of
from npu_async.ops.workspaces import ONLY_FOR_COPIES

MAX_DIMENSIONS = 8
_FRACTAL_NZ = 29
_LIST_OF_INDICES = torch._C.ListType(torch._C.OptionalType.ofTensor())
_NEEDING_THE_HOST = frozenset((torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output))
# The device has no channels-last layout, which takes four dimensions.
_MOST_DIMENSIONS_WITH_ANY_STRIDES = 3
# CANN's names, in the order in which its errors list them.
_CANN_DTYPES = {
    torch.float32: "FLOAT",
    torch.float16: "FLOAT16",
    torch.bfloat16: "BFLOAT16",
    torch.float64: "DOUBLE",
    **{
        getattr(torch, name): name.upper()
        for name in "int8 uint8 int16 int32 int64 bool complex64 complex128".split()
    },
}


class Operand(NamedTuple):
    """What the rules may know of one tensor among a call's arguments."""

    position: int  # of its argument in the schema
    device: str
    dtype: torch.dtype
    dimensions: int
    is_empty: bool
    is_contiguous: bool
    # Only a tensor in an internal format has these two, since shapes seldom repeat.
    format: int | None = None
    shape: tuple[int, ...] = ()


class Signature(NamedTuple):
    """What the rules may know of a call."""

    device: str  # where it runs
    operands: tuple[Operand, ...]
    wanted_dtype: torch.dtype | None  # its `dtype` argument
    wants_channels_last: bool
    is_nested: bool  # torch makes it on behalf of an op that allocates or copies


class Cast(NamedTuple):
    """A dtype to which a tensor argument is cast, or which replaces a dtype argument."""

    position: int
    dtype: torch.dtype


class TextArgument(NamedTuple):
    """A text that replaces an argument."""

    position: int
    text: str


class Ruling(NamedTuple):
    """How to run a call that was not refused."""

    casts: tuple[Cast, ...]
    texts: tuple[TextArgument, ...]
    result_dtype: torch.dtype | None
    waits: bool  # the host waits for it, since it needs the result's shape or value
    packs_above: int  # a new result with more dimensions than this is made contiguous
    keeps_format: bool
    checks_indices_late: bool
    may_need_workspace: bool  # only then are its shapes looked at, to find the size
    keeps_its_arguments: bool  # for the backward, in place of the copies that its steps would make
    is_lasting: bool  # if not, each such call has to ask again, since it may be refused


class RuleContext(Protocol):
    """The process that makes a call, as each front door knows it."""

    @property
    def chip_family(self) -> str: ...

    @property
    def gelu_is_tanh(self) -> bool: ...

    @property
    def refusals_only_warn(self) -> bool: ...

    @property
    def allows_fallback(self) -> bool: ...

    def warn(self, text: str) -> None:
        """Show the program a warning that hardware gives, once."""

    def note(self, text: str) -> None:
        """Log a remark of the emulator's own, once."""


def ruling_for(op: OpOverload, signature: Signature, context: RuleContext) -> Ruling:
    """Return how to run a call. Raise what hardware would, as a `Failure` if it has a code."""
    return _Case(op, signature, context).decide()


def is_a_mask(dtype: torch.dtype) -> bool:
    """Return whether an index of this dtype selects elements, and does not number them."""
    return dtype in (torch.bool, torch.uint8)


def fall_back(op: str, has_cpu_kernel: bool, context: RuleContext) -> None:
    """Warn of an op that has no kernel on hardware, or refuse it."""
    if not has_cpu_kernel:
        raise NotEmulatedError(f"the operator '{op}', which has no CPU kernel,")
    text = f"The operator '{op}' is not currently supported on the NPU backend"
    if not context.allows_fallback:
        text += ", and TORCH_NPU_FALLBACK_CPU_DISABLE forbids the CPU."
        raise Failure(text, ErrCode.NOT_SUPPORT, Module.OPS)
    context.warn(f"CAUTION: {text} and will fall back to run on the CPU.")


class _Case:
    """Applies each fact of a row to one call."""

    def __init__(self, op: OpOverload, signature: Signature, context: RuleContext) -> None:
        self._op, self._signature, self._context = op, signature, context
        self._row = row_of(op.name())
        self._formals = op._schema.arguments
        self._on_device = [
            operand for operand in signature.operands if operand.device.startswith("npu")
        ]
        # No check of CANN's looks at a tensor with no elements.
        self._filled = [operand for operand in self._on_device if not operand.is_empty]
        self._is_lasting = True

    def decide(self) -> Ruling:
        if self._row.falls_back:
            self._is_lasting = False
            fall_back(self._op.name(), True, self._context)
        self._check_dtypes()
        self._check_dimensions()
        self._check_second_factor()
        self._check_layout()
        self._check_devices()
        mixes_floats = self._mixes_floats()
        is_pointwise = torch.Tag.pointwise in self._op.tags
        return Ruling(
            casts=(*self._widened(mixes_floats), *self._narrowed()),
            texts=self._texts(),
            result_dtype=self._filled[0].dtype if mixes_floats else None,
            waits=self._waits_for_the_host(),
            packs_above=0 if is_pointwise else _MOST_DIMENSIONS_WITH_ANY_STRIDES,
            keeps_format=self._row.keeps_format,
            checks_indices_late=self._row.indices is not None,
            may_need_workspace=self._may_need_workspace(),
            keeps_its_arguments=self._row.has_own_derivative and self._has_batches_to_copy(),
            is_lasting=self._is_lasting,
        )

    def _waits_for_the_host(self) -> bool:
        """Return whether an op that is no copy blocks its caller until its stream has run it."""
        indices = [
            operand
            for operand in self._signature.operands
            if self._formals[operand.position].type == _LIST_OF_INDICES
        ]
        if any(index.device == "cpu" and index.dimensions for index in indices):
            return True  # They go to the device first, by a blocking copy.
        if self._row.waits_for_masks:
            return any(is_a_mask(index.dtype) for index in indices)
        return self._row.falls_back or not _NEEDING_THE_HOST.isdisjoint(self._op.tags)

    def _may_need_workspace(self) -> bool:
        """Return False where the signature is enough to tell that the call needs none."""
        if self._op.namespace == "aten" and self._row.workspace in ONLY_FOR_COPIES:
            dtypes = {operand.dtype for operand in self._filled if operand.dimensions}
            casts = len(dtypes) > 1 and torch.Tag.pointwise in self._op.tags
            return casts or not all(operand.is_contiguous for operand in self._filled)
        return True

    def _has_batches_to_copy(self) -> bool:
        """Return whether a matmul's steps may copy a factor, to fold or to broadcast its batch."""
        return not self._op._schema.is_mutable and any(
            operand.dimensions > 2 and (operand.position == 1 or not operand.is_contiguous)
            for operand in self._filled
        )

    def _argument_of(self, operand: Operand) -> str:
        return str(self._formals[operand.position].name)

    def _position_of(self, argument: str) -> int:
        return [formal.name for formal in self._formals].index(argument)

    def _check_dtypes(self) -> None:
        if self._row.accepts is None:
            return
        accepted = self._row.accepts - LACKING.get(self._context.chip_family, frozenset())
        for operand in self._filled if self._row.multiplies else self._filled[:1]:
            if operand.dtype in ALL - accepted:
                names = (f"DT_{name}," for dtype, name in _CANN_DTYPES.items() if dtype in accepted)
                why = (
                    f"Tensor self not implemented for DT_{_CANN_DTYPES[operand.dtype]}, "
                    f"should be in dtype support list [{''.join(names)}]"
                )
                self._refuse(why, "dtypes")

    def _check_dimensions(self) -> None:
        reorders = (
            self._row.limits_reordering
            and len(self._on_device) == len(self._signature.operands)
            and not all(operand.is_contiguous for operand in self._on_device)
        )
        has_too_many = any(operand.dimensions > MAX_DIMENSIONS for operand in self._filled)
        if has_too_many and (self._row.limits_dimensions or reorders):
            why = f"The self tensor cannot be larger than {MAX_DIMENSIONS} dimensions"
            self._refuse(why, "dimensions")

    def _check_second_factor(self) -> None:
        if not self._row.multiplies or self._op._schema.is_mutable:
            return
        for operand in self._on_device:
            is_the_second = self._argument_of(operand) == "mat2"
            if is_the_second and operand.format == _FRACTAL_NZ and 1 in operand.shape[-2:]:
                self._refuse("Not support mat2 n = 1 or k = 1 when format is FRACTAL_NZ", "formats")

    def _check_layout(self) -> None:
        text, signature = self._row.channels_last_error, self._signature
        if text is None or not signature.wants_channels_last or signature.is_nested:
            return
        self._is_lasting = False
        # A derivative may ask for it, since it is unknown which of those upstream replaces.
        if torch._C._current_graph_task_id() == -1:
            raise Failure(text, ErrCode.NOT_SUPPORT, Module.OPS)

    def _check_devices(self) -> None:
        """Refuse a tensor on another device. An op that runs by steps leaves that to them."""
        if self._row.runs in (Runs.ON_MEMORY, Runs.BY_STEPS):
            return
        device, schema = self._signature.device, self._op._schema
        for operand in self._signature.operands:
            if operand.device == device or self._may_stay_on_host(operand):
                continue
            if torch.Tag.pointwise in self._op.tags and operand not in self._on_device:
                raise host_tensor_failure()
            method = f"wrapper_NPU_{schema.overload_name}_{schema.name.partition('::')[2]}"
            where = f"when checking argument in method {method}"
            raise mixed_devices_error(self._argument_of(operand), operand.device, device, where)

    def _may_stay_on_host(self, operand: Operand) -> bool:
        """Return whether it is a scalar that is only read, or one of a list of indices."""
        formal = self._formals[operand.position]
        if operand.device != "cpu" or formal.is_write:
            return False
        return operand.dimensions == 0 or formal.type == _LIST_OF_INDICES

    def _mixes_floats(self) -> bool:
        if not self._row.multiplies or self._op._schema.is_mutable:
            return False
        dtypes = {operand.dtype for operand in self._filled}
        return len(dtypes) > 1 and all(dtype.is_floating_point for dtype in dtypes)

    def _widened(self, mixes_floats: bool) -> list[Cast]:
        """Return the casts after which the CPU's kernel takes what the device's does."""
        if mixes_floats:
            return [Cast(operand.position, torch.float32) for operand in self._on_device]
        return [
            Cast(operand.position, torch.int64)
            for operand in self._signature.operands
            if operand.dtype is torch.int32 and self._argument_of(operand) == self._row.takes_int32
        ]

    def _narrowed(self) -> list[Cast]:
        """Return float32 for the `dtype` argument of a cast to float64, and warn of that."""
        wants_double = self._signature.wanted_dtype is torch.float64
        is_a_change = any(operand.dtype is not torch.float64 for operand in self._on_device)
        if not (self._row.narrows_double and wants_double and is_a_change):
            return []
        self._is_lasting = False
        self._context.warn("Device do not support double dtype now, dtype cast replace with float.")
        return [Cast(self._position_of("dtype"), torch.float32)]

    def _texts(self) -> tuple[TextArgument, ...]:
        if self._row.approximates and self._context.gelu_is_tanh:
            return (TextArgument(self._position_of("approximate"), "tanh"),)
        return ()

    def _refuse(self, why: str, rule: str) -> None:
        """Raise CANN's error, or log it if refusals only warn."""
        name = self._row.op_name
        call = f"aclnn{self._row.aclnn or name.title().replace('_', '')}"
        if self._context.refusals_only_warn:
            self._is_lasting = False
            self._context.note(f"hardware would refuse {name}, in {call}: {why}")
            return
        raise Failure(
            f"{name}: NPU function error: call {call} failed, error code is 161002",
            ErrCode.ACL,
            tail=f"\nEZ1001: {why}.\nThis is npu_async's rule on the {rule} of {name}. If hardware "
            "accepts the call, set NPU_ASYNC_OPERATOR_REFUSALS=warn.",
        )
