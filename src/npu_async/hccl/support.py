"""Which dtypes and reductions are supported: torch_npu's late checks, and HCCL's own limits."""

import operator
from dataclasses import dataclass
from typing import NoReturn

from npu_async.errors import ErrCode, Failure, dist_failure
from npu_async.events.inputs import Collective
from npu_async.hccl.dtypes import hccl_type, scalar_type_name
from npu_async.hccl.lowering import Plan, Primitive
from npu_async.hccl.topology import Spread
from npu_async.hccl.work_memory import Copies

REDUCE_OPS = ("sum", "avg", "product", "max", "min", "premul_sum", "band", "bor", "bxor")
# These average with a true division, and the others round an integer toward zero.
_TRUE_DIVISION = (
    "all_reduce_coalesced",
    "reduce_scatter_tensor_coalesced",
    "reduce_scatter_tensor_uneven",
)


# Returns all the fields of a call that its checks depend on.
arguments_of = operator.attrgetter(
    "name",
    "inputs",
    "outputs",
    "reduce_op",
    "root",
    "input_splits",
    "output_splits",
    "peers",
    "spans_devices",
)


@dataclass(slots=True)
class Checked:
    """Holds what the checks made of one rank's call, so that a repeat need not be checked."""

    plan: Plan
    peers: tuple[int, ...]  # as global ranks
    copies: Copies | None  # if it makes any
    spread: Spread | None = None  # for which the late checks have passed
    hccl_limit: str | None = None

    def check_against(self, call: Collective, spread: Spread, family: str) -> None:
        """Run torch_npu's late checks, and note what HCCL would refuse for this spread."""
        _check_supported(call, self.plan)
        limits = (_hccl_limit(primitive, spread, family) for primitive in self.plan.primitives)
        self.hccl_limit = next(filter(None, limits), None)
        self.spread = spread


def _check_supported(call: Collective, plan: Plan) -> None:
    """Raise for a dtype or a reduction that torch_npu does not support.

    It checks these only once the communicator exists and the sequence number has advanced.
    """
    for primitive in plan.primitives:
        kind = hccl_type(primitive.dtype)
        if plan.reduces_as and not kind.reducible:
            text = f"HCCL {plan.reduces_as}: Unsupported data type {kind.serial}"
            raise dist_failure(text, ErrCode.NOT_SUPPORT)
        if call.reduce_op in ("band", "bor", "bxor"):
            text = f"Cannot use ReduceOp.{call.reduce_op.upper()} with HCCL"
            raise dist_failure(text, ErrCode.NOT_SUPPORT)
        if call.reduce_op == "premul_sum" and not kind.is_float:
            text = "PreMulSum Data type must be half, float, bfloat16 or double"
            raise dist_failure(text, ErrCode.TYPE)
        if call.reduce_op == "avg" and not kind.is_float and call.name in _TRUE_DIVISION:
            name = scalar_type_name(call.inputs[0].dtype)
            raise Failure(f"result type Float can't be cast to the desired output type {name}")


def refuse_collective(name: str) -> NoReturn:
    """Raise for a call that the backend lacks: its own gather, or a receive from any rank."""
    raise dist_failure(f"ProcessGroupHCCL does not support {name}", ErrCode.NOT_SUPPORT)


def _hccl_limit(primitive: Primitive, spread: Spread, family: str) -> str | None:
    """Return why HCCL refuses at launch what torch_npu has not checked, or None."""
    dtype, is_product = primitive.dtype, primitive.reduce_op == "product"
    if dtype.startswith("float8"):
        return f"{family} devices have no {dtype}"
    if is_product and dtype in ("int16", "bfloat16"):
        return f"there is no product of {dtype}"
    # An all-gather with an empty share runs as broadcasts, which have no such limits.
    if not primitive.shares or (primitive.kind == "allgather" and 0 in primitive.shares):
        return None
    if primitive.kind == "reduce_scatter":
        if is_product:
            return "ReduceScatterV has no product"
        if not hccl_type(dtype).reducible or (dtype == "int64" and family == "A2"):
            return f"ReduceScatterV has no {dtype} on {family}"
    if family == "A3" and spread.servers > 1:
        return "unequal shares work only within one server on A3"
    return None if spread.even else "unequal shares need the same number of ranks on each server"
