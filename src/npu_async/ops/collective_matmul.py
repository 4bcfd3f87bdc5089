"""Matmuls fused with a collective. Each takes a communicator in place of its name, `hcom`."""

import math
from typing import Any, Protocol

import torch
from torch import Tensor

from npu_async.ops import cube_costs, workspaces
from npu_async.ops.costs import FusedCollective, with_collective
from npu_async.ops.declare import kernel, need, not_emulated, operator
from npu_async.ops.dtypes import HALF, need_dtypes
from npu_async.ops.matmul import SPLIT_ROWS, check_product, grouped_matmul

_WORLD_SIZES = (2, 4, 8, 16, 32)
_HINTS = "comm_turn comm_mode"
_LAST_OPTIONS = "int comm_turn=0, ScalarType? output_dtype=None, str? comm_mode=None"
_WITH_EXPERTS = (
    "Tensor gmm_x, Tensor gmm_weight, str hcom, int ep_world_size, int[] send_counts, "
    "int[] recv_counts, *, Tensor? send_counts_tensor=None, Tensor? recv_counts_tensor=None, "
    "Tensor? mm_x=None, Tensor? mm_weight=None, bool trans_gmm_weight=False, "
    "bool trans_mm_weight=False"
)


class Communicator(Protocol):
    """The collectives of one group.

    Each is ordered on the caller's stream, and sums if it reduces.
    """

    size: int

    def all_gather(self, output: Tensor, input: Tensor) -> None: ...

    def reduce_scatter(self, output: Tensor, input: Tensor) -> None: ...

    def all_reduce(self, tensor: Tensor) -> None: ...

    def all_to_all(
        self, output: Tensor, input: Tensor, output_rows: list[int], input_rows: list[int]
    ) -> None: ...


def _matmul(x1: Tensor, x2: Tensor, bias: Tensor | None, beside: object) -> Tensor:
    """Multiply two matrices and add the bias.

    As on hardware, it has the very bits of `torch.matmul`.
    """
    check_product(x1, x2, bias)
    return x1 @ x2 if bias is None else (x1 @ x2 + bias).to(x1.dtype)


_matmul_kernel = kernel(
    "matmul_with_collective",
    _matmul,
    workspace=workspaces.grouped_matmul,
    cost=with_collective(cube_costs.matmul("x1", "x2")),
)


def launch_matmul(
    x1: Tensor, x2: Tensor, bias: Tensor | None, collective: str | None = None, ranks: int = 1
) -> Tensor:
    """Launch a matmul. It runs after or before its collective here, but beside that on hardware."""
    beside = None
    if collective is not None:
        columns = x1.shape[-1] if collective == "allgather" else x2.shape[-1]
        beside = FusedCollective(
            collective, ranks, math.prod(x1.shape[:-1]) * columns * x1.itemsize
        )
    result: Tensor = _matmul_kernel(x1=x1, x2=x2, bias=bias, beside=beside)[0]
    return result


def _check_matmul(x1: Tensor, x2: Tensor, reduce_op: str = "sum") -> None:
    """Refuse bad matrices before the collective, so that a bad call reaches no peer."""
    if not (x1.is_floating_point() and x2.is_floating_point()):
        raise not_emulated("quantized inputs")
    need_dtypes(HALF, x1, x2)
    need(x1.dtype == x2.dtype, f"the matrices are of {x1.dtype} and {x2.dtype}")
    text = f"The K-axis in the two inputs of Matmul must be equal: {x1.shape[-1]} and {len(x2)}"
    need(x2.dim() == 2 and x1.shape[-1] == len(x2), text)
    need(reduce_op == "sum", f"reduce_op should be sum, not {reduce_op!r}")


def _check_split(x1: Tensor, hcom: Communicator, world_size: int) -> None:
    """Refuse a world size or an input that cannot be split among the communicator's ranks."""
    text = f"world_size should be in {list(_WORLD_SIZES)}, but the actual value is {world_size}"
    need(world_size in _WORLD_SIZES, text)
    need(world_size == hcom.size, f"world_size is {world_size}, but hcom has {hcom.size} ranks")
    need(x1.dim() == 2, f"Both inputs of mm are required to be 2D, but the first is {x1.dim()}D")


@operator(
    "npu_all_gather_base_mm(Tensor self, Tensor x2, str hcom, int world_size, *, "
    "Tensor? bias=None, Tensor? x1_scale=None, Tensor? x2_scale=None, int gather_index=0, "
    f"bool gather_output=True, {_LAST_OPTIONS}) -> (Tensor, Tensor)",
    ignores=_HINTS,
    on_host=True,
)
def npu_all_gather_base_mm(
    self: Tensor,
    x2: Tensor,
    hcom: Communicator,
    world_size: int,
    bias: Tensor | None,
    gather_output: bool,
) -> tuple[Tensor, Tensor]:
    """Gather all ranks' rows and multiply them. Return the product and, if wanted, the rows."""
    _check_split(self, hcom, world_size)
    _check_matmul(self, x2)
    gathered = self.new_empty(world_size * len(self), self.shape[1])
    hcom.all_gather(gathered, self.detach().contiguous())
    output = launch_matmul(gathered, x2, bias, "allgather", world_size)
    return output, gathered if gather_output else self.new_empty(0)


@operator(
    "npu_mm_reduce_scatter_base(Tensor self, Tensor x2, str hcom, int world_size, *, "
    "str reduce_op='sum', Tensor? bias=None, Tensor? x1_scale=None, Tensor? x2_scale=None, "
    f"{_LAST_OPTIONS}) -> Tensor",
    ignores=_HINTS,
    on_host=True,
)
def npu_mm_reduce_scatter_base(
    self: Tensor,
    x2: Tensor,
    hcom: Communicator,
    world_size: int,
    reduce_op: str,
    bias: Tensor | None,
) -> Tensor:
    """Multiply, and return this rank's rows of the sum of all ranks' products."""
    _check_split(self, hcom, world_size)
    _check_matmul(self, x2, reduce_op)
    text = f"The M-axis in input of Matmul should be divisible by world_size, but is {len(self)}"
    need(len(self) % world_size == 0, text)
    output = self.new_empty(len(self) // world_size, x2.shape[1])
    hcom.reduce_scatter(
        output, launch_matmul(self, x2, bias, "reduce_scatter", world_size).detach()
    )
    return output


@operator(
    "npu_mm_all_reduce_base(Tensor x1, Tensor x2, str hcom, *, str reduce_op='sum', "
    "Tensor? bias=None, Tensor? antiquant_scale=None, Tensor? antiquant_offset=None, "
    "Tensor? x3=None, Tensor? dequant_scale=None, Tensor? pertoken_scale=None, "
    "Tensor? comm_quant_scale_1=None, Tensor? comm_quant_scale_2=None, "
    "int antiquant_group_size=0, int comm_turn=0, int[]? group_sizes=None, int? y_dtype=None, "
    "int? x1_dtype=None, int? x2_dtype=None, int? dequant_scale_dtype=None, "
    "int? pertoken_scale_dtype=None, int comm_quant_mode=0, str? comm_mode=None) -> Tensor",
    ignores=_HINTS,
    on_host=True,
)
def npu_mm_all_reduce_base(
    x1: Tensor,
    x2: Tensor,
    hcom: Communicator,
    reduce_op: str,
    bias: Tensor | None,
    x3: Tensor | None,
) -> Tensor:
    """Multiply, add `x3`, and return the sum of that over all ranks."""
    need(x1.dim() in (2, 3), f"x1 should have 2 or 3 dimensions, not {x1.dim()}")
    _check_matmul(x1, x2, reduce_op)
    output = launch_matmul(x1, x2, bias, "allreduce", hcom.size).detach()
    hcom.all_reduce(output if x3 is None else output.add_(x3.detach()))
    return output


def _counts(counts: list[int], ranks: int, weights: Tensor) -> Tensor:
    """Return the counts of tokens, with a row for each rank and a column for each expert."""
    text = f"{len(counts)} counts do not fit {ranks} ranks of {len(weights)} experts"
    need(weights.dim() == 3 and len(counts) == ranks * len(weights), text)
    return torch.tensor(counts, device="cpu").view(ranks, -1)


def _transposed(rows: Tensor, counts: Tensor) -> Tensor:
    """Reorder groups of tokens from the order of `counts`' rows to that of its columns."""
    parts = rows.split(counts.flatten().tolist())
    order = torch.arange(counts.numel(), device="cpu").view(counts.shape).T.flatten().tolist()
    return torch.cat([parts[index] for index in order])


def _exchanged(rows: Tensor, hcom: Communicator, sent: Tensor, received: Tensor) -> Tensor:
    """Send each rank its tokens, and return those that this rank receives."""
    need(len(sent) == hcom.size, f"ep_world_size is {len(sent)}, but hcom has {hcom.size} ranks")
    need(sent.sum() == len(rows), f"send_counts add up to {sent.sum()}, not to {len(rows)} rows")
    output = rows.new_empty(int(received.sum()), rows.shape[1])
    hcom.all_to_all(output, rows.contiguous(), received.sum(1).tolist(), sent.sum(1).tolist())
    return output


def _grouped(beside: object, **arguments: Any) -> list[Tensor]:
    return grouped_matmul(bias=None, split_item=3, group_list_type=1, **arguments)


_grouped_kernel = kernel(
    "grouped_matmul_with_collective",
    _grouped,
    workspace=workspaces.grouped_matmul,
    cost=with_collective(cube_costs.grouped_matmul),
)


def _by_expert(rows: Tensor, weights: Tensor, counts: Tensor, exchanged_width: int) -> Tensor:
    """Multiply each expert's tokens by its weights. Tokens of that width travel beside this."""
    # An even all-to-all loads each link as an all-gather of the same buffer does.
    beside = FusedCollective("allgather", len(counts), len(rows) * exchanged_width * rows.itemsize)
    groups = {"group_list": counts.sum(0).tolist(), "group_type": SPLIT_ROWS}
    output: Tensor = _grouped_kernel(x=[rows], weight=[weights.detach()], beside=beside, **groups)[
        0
    ]
    return output


def _shared_expert(x: Tensor | None, weight: Tensor | None, transpose: bool) -> Tensor | None:
    """Return the product of the expert that all tokens share, or None if there is none."""
    if x is None or weight is None:
        return None
    return launch_matmul(x, weight.T if transpose else weight, None)


@operator(
    f"npu_alltoallv_gmm({_WITH_EXPERTS}, bool permute_out_flag=False, str? comm_mode=None) "
    "-> (Tensor, Tensor, Tensor)",
    ignores=_HINTS,
    on_host=True,
)
def npu_alltoallv_gmm(
    gmm_x: Tensor,
    gmm_weight: Tensor,
    hcom: Communicator,
    ep_world_size: int,
    send_counts: list[int],
    recv_counts: list[int],
    mm_x: Tensor | None,
    mm_weight: Tensor | None,
    trans_gmm_weight: bool,
    trans_mm_weight: bool,
    permute_out_flag: bool,
) -> tuple[Any, ...]:
    """Send tokens to their experts' ranks, and apply the experts."""
    need_dtypes(HALF, gmm_x, gmm_weight)
    sent, received = (
        _counts(counts, ep_world_size, gmm_weight) for counts in (send_counts, recv_counts)
    )
    rows = _transposed(_exchanged(gmm_x.detach(), hcom, sent, received), received)
    weights = gmm_weight.mT if trans_gmm_weight else gmm_weight
    output = _by_expert(rows, weights, received, exchanged_width=rows.shape[1])
    shared = _shared_expert(mm_x, mm_weight, trans_mm_weight)
    return output, shared, rows if permute_out_flag else None


@operator(
    f"npu_gmm_alltoallv({_WITH_EXPERTS}, str? comm_mode=None) -> (Tensor, Tensor)",
    ignores=_HINTS,
    on_host=True,
)
def npu_gmm_alltoallv(
    gmm_x: Tensor,
    gmm_weight: Tensor,
    hcom: Communicator,
    ep_world_size: int,
    send_counts: list[int],
    recv_counts: list[int],
    mm_x: Tensor | None,
    mm_weight: Tensor | None,
    trans_gmm_weight: bool,
    trans_mm_weight: bool,
) -> tuple[Any, ...]:
    """Apply the experts, and send the tokens back."""
    need_dtypes(HALF, gmm_x, gmm_weight)
    sent, received = (
        _counts(counts, ep_world_size, gmm_weight) for counts in (send_counts, recv_counts)
    )
    weights = gmm_weight.mT if trans_gmm_weight else gmm_weight
    rows = _by_expert(gmm_x.detach(), weights, sent, exchanged_width=weights.shape[2])
    rows = _transposed(rows, sent.T)
    return _exchanged(rows, hcom, sent, received), _shared_expert(mm_x, mm_weight, trans_mm_weight)
