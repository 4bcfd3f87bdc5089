"""Turns an op's row into a ruling on one call: what is refused, and how the rest is run.

A ruling depends only on the call's signature, so both front doors remember it.
"""

from typing import NamedTuple, Protocol

import torch
from torch._ops import OpOverload

from npu_async.errors import ErrCode, Failure, Module, NotEmulatedError, host_tensor_failure
from npu_async.ops.device_rules import mixed_devices_error
from npu_async.ops.fallbacks import computing_overload, falls_back
from npu_async.ops.refusals import promoted_dtype, refusals_of
from npu_async.ops.row import UNSIGNED, Runs
from npu_async.ops.signature import Operand, Signature
from npu_async.ops.table import row_of
from npu_async.ops.torchs_steps import is_in_own_kernel
from npu_async.ops.workspaces import ONLY_FOR_COPIES

_LIST_OF_INDICES = torch._C.ListType(torch._C.OptionalType.ofTensor())
_NEEDING_THE_HOST = frozenset((torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output))
# The device has no channels-last layout, which takes four dimensions.
_MOST_DIMENSIONS_WITH_ANY_STRIDES = 3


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


def runs_on_the_cpu(op: OpOverload) -> bool:
    """Return whether hardware too would give this call to the CPU's kernel."""
    return falls_back(op) and not is_in_own_kernel()


def fall_back(op: OpOverload, context: RuleContext) -> None:
    """Warn of an op that has no kernel on hardware, or refuse it if the CPU is forbidden."""
    name = computing_overload(op).name()
    if not context.allows_fallback:
        text = (
            f"The operator '{name}' would execute its main computation on CPU through dispatcher "
            "backend fallback because no kernel is registered for the NPU PrivateUse1 backend, "
            "but CPU fallback is disabled by TORCH_NPU_FALLBACK_CPU_DISABLE=1."
        )
        raise Failure(text, ErrCode.NOT_SUPPORT, Module.OPS)
    context.warn(
        f"CAUTION: The operator '{name}' is not currently supported on the NPU backend and will "
        "fall back to run on the CPU. This may have performance implications."
    )


def rule_on_missing_kernel(op: OpOverload, has_cpu_kernel: bool, context: RuleContext) -> None:
    """Deal with an op for which the emulator's device has no kernel.

    If hardware has none either, the op goes to the CPU, and fails there as it does on hardware.
    """
    if falls_back(op):
        return  # Its ruling warns.
    if not has_cpu_kernel:
        raise NotEmulatedError(f"the operator '{op.name()}', which has no CPU kernel,")
    fall_back(op, context)


class _Case:
    """Applies each fact of a row to one call."""

    def __init__(self, op: OpOverload, signature: Signature, context: RuleContext) -> None:
        self._op, self._signature, self._context = op, signature, context
        self._row = row_of(op.name())
        self._formals = op._schema.arguments
        self._on_device = [operand for operand in signature.operands if operand.is_on_device]
        self._filled = [operand for operand in self._on_device if not operand.is_empty]
        self._is_lasting = True

    def decide(self) -> Ruling:
        if falls_back(self._op):
            self._is_lasting = False
            if runs_on_the_cpu(self._op):
                fall_back(self._op, self._context)
        else:
            self._check_what_is_accepted()
        self._check_layout()
        self._check_devices()
        mixes_floats = self._mixes_floats()
        is_pointwise = torch.Tag.pointwise in self._op.tags
        return Ruling(
            casts=(*self._widened(mixes_floats), *self._narrowed()),
            texts=self._texts(),
            result_dtype=self._result_dtype(mixes_floats),
            waits=self._waits_for_the_host(),
            packs_above=0 if is_pointwise else _MOST_DIMENSIONS_WITH_ANY_STRIDES,
            keeps_format=self._row.keeps_format,
            checks_indices_late=self._row.indices is not None and not self._runs_on_the_host(),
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
        return self._runs_on_the_host() or not _NEEDING_THE_HOST.isdisjoint(self._op.tags)

    def _runs_on_the_host(self) -> bool:
        on_the_device = self._row.on_the_host_but_for
        if on_the_device is not None and not any(formal.is_out for formal in self._formals):
            return self._signature.operands[0].dtype not in on_the_device
        return falls_back(self._op) or self._puts_into_a_host_tensor()

    def _puts_into_a_host_tensor(self) -> bool:
        """Return whether it is an `index_put` that only its indices have brought to the device."""
        takes_indices = any(formal.type == _LIST_OF_INDICES for formal in self._formals)
        is_in_place = takes_indices and self._formals[0].is_write
        return is_in_place and not self._signature.operands[0].is_on_device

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

    def _check_what_is_accepted(self) -> None:
        """Raise the first of hardware's refusals, or log them if refusals only warn."""
        for refusal in refusals_of(self._op, self._row, self._signature, self._context.chip_family):
            if not self._context.refusals_only_warn:
                raise refusal.as_failure(self._row)
            self._is_lasting = False
            self._context.note(refusal.as_note(self._row))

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
        # The fallback fetches each tensor from where it is, unless torch has looked at them first.
        is_fetched = falls_back(self._op) and computing_overload(self._op) is self._op
        if is_fetched or self._puts_into_a_host_tensor():
            return
        device, schema = self._signature.device, self._op._schema
        if self._row.device_error and not self._signature.stays_on_one_device:
            devices = (operand.device for operand in self._signature.operands)
            raise Failure(self._row.device_error.format(*devices), ErrCode.PARAM, Module.OPS)
        takes_indices = any(formal.type == _LIST_OF_INDICES for formal in self._formals)
        for operand in self._signature.operands:
            if operand.device == device or self._may_be_elsewhere(operand):
                continue
            is_unchecked = torch.Tag.pointwise in self._op.tags or takes_indices
            if is_unchecked and not operand.is_on_device:
                raise host_tensor_failure()
            method = f"wrapper_NPU_{schema.overload_name}_{schema.name.partition('::')[2]}"
            where = f"when checking argument in method {method}"
            raise mixed_devices_error(self._argument_of(operand), operand.device, device, where)

    def _may_be_elsewhere(self, operand: Operand) -> bool:
        """Return whether it is a host scalar that is only read, or one of a list of indices."""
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
            if self._is_a_narrow_index(operand) or self._is_unsigned(operand)
        ]

    def _is_a_narrow_index(self, operand: Operand) -> bool:
        is_narrow = operand.dtype is torch.int32 or (
            operand.dtype is torch.uint8 and self._row.takes_int32 == "target"
        )
        return is_narrow and self._argument_of(operand) == self._row.takes_int32

    def _is_unsigned(self, operand: Operand) -> bool:
        """Return whether the op takes its dtype, which the CPU's kernel lacks."""
        if self._row.widens and operand.dtype in UNSIGNED - self._row.widens:
            raise NotEmulatedError(f"{self._row.op_name} on a tensor of {operand.dtype}")
        return operand.dtype in self._row.widens and not self._op._schema.is_mutable

    def _result_dtype(self, mixes_floats: bool) -> torch.dtype | None:
        """Return the dtype that the result has on hardware, if casts make it another here."""
        if mixes_floats:  # Autograd casts each of a backward's results by itself.
            return self._filled[0].dtype if len(self._op._schema.returns) == 1 else None
        if self._row.compares or not any(map(self._is_unsigned, self._on_device)):
            return None
        if torch.Tag.pointwise in self._op.tags:
            return promoted_dtype(self._signature.operands)
        return self._on_device[0].dtype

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
