"""What hardware refuses in a call of one of torch's ops: dtypes, dimensions and formats."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch._ops import OpOverload

from npu_async.errors import ErrCode, Failure, Module
from npu_async.ops.row import FLOAT8, Judged, Row
from npu_async.ops.signature import Operand, Signature

_FRACTAL_NZ = 29
_MOST_DIMENSIONS_TO_REORDER = 8
_BAD_ARGUMENT, _NO_KERNEL = 161002, 561103
# The dtypes that no op accepts on a family of chips.
_LACKING = {"310P": frozenset((torch.bfloat16,))}
# The dtypes that CANN has, in the order in which its errors list them, with its names for them.
CANN_DTYPES = {
    getattr(torch, ours): f"DT_{theirs or ours.upper()}"
    for ours, _, theirs in (
        name.partition("=")
        for name in """
            float32=FLOAT float16 bfloat16 float64=DOUBLE int8 uint8 int16 int32 int64 bool
            complex64 complex128 uint16 uint32 uint64 complex32 float8_e5m2 float8_e4m3fn
            float8_e8m0fnu=FLOAT8_E8M0 float4_e2m1fn_x2=FLOAT4_E2M1
        """.split()
    )
    if hasattr(torch, ours)
}
# torch's C++ has these names, and for the other dtypes Python's with a capital.
_CPP_DTYPES = {
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
    torch.float64: "Double",
    torch.complex32: "ComplexHalf",
    torch.complex64: "ComplexFloat",
    torch.complex128: "ComplexDouble",
}


class Refusal(NamedTuple):
    """One thing that hardware would refuse in a call."""

    why: str
    rule: str  # what it is about, such as "dtypes"
    code: int | ErrCode = _BAD_ARGUMENT  # CANN's number, or the kind of torch_npu's own error

    def as_note(self, row: Row) -> str:
        return f"hardware would refuse {row.op_name}, in {row.aclnn}: {self.why}"

    def as_failure(self, row: Row) -> Failure:
        name = row.op_name
        advice = (
            f"\nThis is npu_async's rule on the {self.rule} of {name}. If hardware accepts the "
            "call, set NPU_ASYNC_OPERATOR_REFUSALS=warn."
        )
        if isinstance(self.code, ErrCode):
            return Failure(self.why, self.code, Module.OPS, tail=advice)
        text = f"{name}: NPU function error: call {row.aclnn} failed, error code is {self.code}"
        kind = "EZ1001" if self.code == _BAD_ARGUMENT else "EZ9999"
        return Failure(text, ErrCode.ACL, tail=f"\n{kind}: {self.why}.{advice}")


def refusals_of(
    op: OpOverload, row: Row, signature: Signature, chip_family: str
) -> Iterator[Refusal]:
    """Yield what hardware would refuse in a call, in the order in which it looks."""
    if row.accepts is None or (row.copies and not signature.stays_on_one_device):
        return
    accepted = row.accepts.dtypes - _LACKING.get(chip_family, frozenset())
    for argument, dtype in _judged_dtypes(op, row.accepts.judged, signature):
        if dtype not in accepted:
            yield _of_dtype(argument, dtype, accepted, row.accepts.own_error)
    # No check of CANN's looks at a tensor with no elements.
    filled = [one for one in signature.operands if one.is_on_device and not one.is_empty]
    dtypes = {operand.dtype for operand in filled}
    if row.copies and len(dtypes) > 1 and dtypes & FLOAT8:
        yield Refusal("This chip has no cast to or from float8", "dtypes", _NO_KERNEL)
    limit = row.accepts.dimensions
    if row.limits_reordering and not all(operand.is_contiguous for operand in filled):
        limit = _MOST_DIMENSIONS_TO_REORDER
    if limit is not None and any(operand.dimensions > limit for operand in filled):
        yield Refusal(f"The self tensor cannot be larger than {limit} dimensions", "dimensions")
    if row.multiplies and any(_is_a_vector_in_nz(op, one) for one in signature.operands):
        yield Refusal("Not support mat2 n = 1 or k = 1 when format is FRACTAL_NZ", "formats")


def _judged_dtypes(
    op: OpOverload, judged: Judged, signature: Signature
) -> list[tuple[str, torch.dtype]]:
    """Return the dtypes that have to be in the op's list, each with its argument's name."""
    formals = op._schema.arguments
    inputs = [one for one in signature.operands if not formals[one.position].is_out]
    if judged is Judged.MADE and signature.wanted_dtype is not None:
        return [("self", signature.wanted_dtype)]
    if not inputs:  # It makes a tensor, and has yet to give `out=` its size.
        return [("out", operand.dtype) for operand in signature.operands[:1]]
    on_device = [operand for operand in inputs if operand.is_on_device]
    if judged is Judged.PROMOTED:
        # A signature has no numbers. Such a call is judged in its step that takes two tensors.
        takes_a_number = any(formal.type == torch._C.NumberType.get() for formal in formals)
        if takes_a_number or any(one.is_empty for one in inputs):
            return []
        return [("self", promoted_dtype(inputs))]
    return [
        (formals[operand.position].name if operand.position else "self", operand.dtype)
        for operand in (on_device if judged is Judged.EACH else on_device[:1])
        if not operand.is_empty
    ]


def promoted_dtype(operands: Sequence[Operand]) -> torch.dtype:
    """Return the dtype that torch computes in. A scalar counts only if it is of a higher kind."""

    def kind_of(dtype: torch.dtype) -> tuple[bool, ...]:
        return dtype.is_complex, dtype.is_floating_point, dtype is not torch.bool

    highest = max(kind_of(operand.dtype) for operand in operands)
    of_that_kind = [operand for operand in operands if kind_of(operand.dtype) == highest]
    deciding = [operand for operand in of_that_kind if operand.dimensions] or of_that_kind
    return functools.reduce(torch.promote_types, (operand.dtype for operand in deciding))


def _of_dtype(
    argument: str, dtype: torch.dtype, accepted: frozenset[torch.dtype], own_error: str | None
) -> Refusal:
    in_python = str(dtype).removeprefix("torch.")
    in_cpp = _CPP_DTYPES.get(dtype) or in_python.capitalize().replace("Uint", "UInt")
    if own_error is not None:
        return Refusal(own_error.format(dtype=in_cpp), "dtypes", ErrCode.TYPE)
    if dtype not in CANN_DTYPES:
        return Refusal(f"{in_cpp} has not been supported", "dtypes", ErrCode.NOT_SUPPORT)
    names = "".join(f"{name}," for known, name in CANN_DTYPES.items() if known in accepted)
    why = f"Tensor {argument} not implemented for {CANN_DTYPES[dtype]}"
    return Refusal(f"{why}, should be in dtype support list [{names}]", "dtypes")


def _is_a_vector_in_nz(op: OpOverload, operand: Operand) -> bool:
    is_the_second = op._schema.arguments[operand.position].name == "mat2"
    is_thin = operand.format == _FRACTAL_NZ and 1 in operand.shape[-2:]
    return is_the_second and is_thin and not op._schema.is_mutable
