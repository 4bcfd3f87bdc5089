"""Filters on logits, ahead of the drawing of a token."""

import math

import torch
from torch import Tensor

from npu_async.ops import costs
from npu_async.ops.declare import need, operator
from npu_async.ops.dtypes import need_dtypes, need_floats, wide


@operator(
    "npu_top_k_top_p(Tensor logits, Tensor? p=None, Tensor? k=None) -> Tensor", cost=costs.softmax
)
def npu_top_k_top_p(logits: Tensor, p: Tensor | None, k: Tensor | None) -> Tensor:
    """Keep each row's `k` largest logits, and of those the fewest whose probabilities reach `p`.

    The others become minus infinity. Logits that tie with the k-th are all kept.
    """
    need_floats(logits)
    need(logits.dim() == 2, f"logits should have 2 dimensions, not {logits.dim()}")
    text = "The inputs, p and k, should not be nullptr at the same time."
    need(p is not None or k is not None, text)
    need_dtypes((logits.dtype,), p)
    need_dtypes((torch.int32,), k)
    rows, width = logits.shape
    for name, limit in (("p", p), ("k", k)):
        if limit is not None:
            text = f"{name} should have the shape [{rows}], not {list(limit.shape)}"
            need(limit.shape == (rows,), text)
    ascending, places = logits.sort(stable=True, dim=1)
    if k is not None:
        kth = ascending.gather(1, (width - k.long()).clamp(0, width - 1)[:, None])
        ascending = ascending.masked_fill(ascending < kth, -math.inf)
    if p is not None:
        is_dropped = wide(ascending).softmax(1).cumsum(1) <= 1 - wide(p)[:, None]
        is_dropped[:, -1] = False
        ascending = ascending.masked_fill(is_dropped, -math.inf)
    return ascending.scatter(1, places, ascending)
