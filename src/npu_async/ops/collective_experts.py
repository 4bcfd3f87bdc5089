"""Grouped matmuls fused with the all-to-all that takes tokens to their experts or back."""

from typing import Any

import torch
from torch import Tensor

from npu_async.ops import cube_costs, workspaces
from npu_async.ops.collective_matmul import Communicator, launch_matmul
from npu_async.ops.costs import FusedCollective, with_collective
from npu_async.ops.declare import kernel, need, note, operator
from npu_async.ops.dtypes import HALF, need_dims, need_dtypes
from npu_async.ops.grouped_products import SIZES, SPLIT_ROWS, grouped_matmul

_WORLD_SIZES = (8, 16, 32, 64, 128)
_MOST_EXPERTS_OF_A_RANK, _MOST_EXPERTS = 32, 256
_WITH_EXPERTS = (
    "Tensor gmm_x, Tensor gmm_weight, str hcom, int ep_world_size, int[] send_counts, "
    "int[] recv_counts, *, Tensor? send_counts_tensor=None, Tensor? recv_counts_tensor=None, "
    "Tensor? mm_x=None, Tensor? mm_weight=None, bool trans_gmm_weight=False, "
    "bool trans_mm_weight=False"
)


def _check(
    gmm_x: Tensor,
    gmm_weight: Tensor,
    ep_world_size: int,
    mm_x: Tensor | None,
    mm_weight: Tensor | None,
    **_: object,
) -> None:
    """Refuse bad matrices before the collective, so that a bad call reaches no peer."""
    need_dtypes(HALF, gmm_x)
    need_dtypes((gmm_x.dtype,), gmm_weight, mm_x, mm_weight)
    need_dims("gmm_x", gmm_x, 2, 2)
    need_dims("gmm_weight", gmm_weight, 3, 3)
    experts = len(gmm_weight)
    text = f"it takes {_MOST_EXPERTS_OF_A_RANK} experts on a rank, and {_MOST_EXPERTS} in all"
    need(experts <= _MOST_EXPERTS_OF_A_RANK and experts * ep_world_size <= _MOST_EXPERTS, text)
    if ep_world_size not in _WORLD_SIZES:
        note(f"was given {ep_world_size} ranks, and hardware takes only {_WORLD_SIZES}")


def _counts(counts: list[int], ranks: int, weights: Tensor) -> Tensor:
    """Return the counts of tokens, with a row for each rank and a column for each expert."""
    text = f"{len(counts)} counts do not fit {ranks} ranks of {len(weights)} experts"
    need(len(counts) == ranks * len(weights), text)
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
    return grouped_matmul(split_item=3, group_list_type=SIZES, **arguments)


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
    factors = {"x": [rows], "weight": [weights.detach()]}
    output: Tensor = _grouped_kernel(beside=beside, **factors, **groups)[0]
    return output


def _shared_expert(x: Tensor | None, weight: Tensor | None, transpose: bool) -> Tensor | None:
    """Return the product of the expert that all tokens share, or None if there is none."""
    if x is None or weight is None:
        return None
    return launch_matmul(x, weight.T if transpose else weight, None)


@operator(
    f"npu_alltoallv_gmm({_WITH_EXPERTS}, bool permute_out_flag=False, str? comm_mode=None) "
    "-> (Tensor, Tensor, Tensor)",
    ignores="comm_mode",
    check=_check,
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
    ignores="comm_mode",
    check=_check,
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
    sent, received = (
        _counts(counts, ep_world_size, gmm_weight) for counts in (send_counts, recv_counts)
    )
    weights = gmm_weight.mT if trans_gmm_weight else gmm_weight
    rows = _by_expert(gmm_x.detach(), weights, sent, exchanged_width=weights.shape[2])
    rows = _transposed(rows, sent.T)
    return _exchanged(rows, hcom, sent, received), _shared_expert(mm_x, mm_weight, trans_mm_weight)
