"""Writes to the paged cache of keys and values that inference keeps."""

import torch
from torch import Tensor

from npu_async.ops import workspaces
from npu_async.ops.costs import Cost, CostCall, bytes_of
from npu_async.ops.declare import need, operator
from npu_async.ops.dtypes import FLOATS, need_dtypes
from npu_async.ops.kernel import has_values


def _cost(call: CostCall) -> Cost:
    """Only the new tokens are read and written, however large the cache is."""
    return Cost(nbytes=2 * bytes_of([call.arguments["key"], call.arguments["value"]]))


@operator(
    "_npu_reshape_and_cache(Tensor key, Tensor value, Tensor(a!) key_cache, "
    "Tensor(b!) value_cache, Tensor slot_indices) -> ()",
    workspace=workspaces.packing,
    cost=_cost,
    library="atb",
)
def _npu_reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_indices: Tensor
) -> None:
    """Put each token in its slot, counted through all pages. A negative slot marks padding."""
    need_dtypes((*FLOATS, torch.int8), key)
    need_dtypes((key.dtype,), value, key_cache, value_cache)
    need_dtypes((torch.int32,), slot_indices)
    pairs = (key, key_cache), (value, value_cache)
    for tokens, cache in pairs:
        shapes = f"{list(tokens.shape)}, {list(cache.shape)} and {list(slot_indices.shape)}"
        text = f"tokens, cache and slots should be [T, N, D], [P, S, N, D] and [T], not {shapes}"
        is_paged = tokens.dim() == 3 and cache.shape[2:] == tokens.shape[1:]
        need(is_paged and slot_indices.shape == tokens.shape[:1], text)
    if not has_values(slot_indices):
        return
    is_a_token = slot_indices >= 0
    slots = slot_indices[is_a_token]
    for tokens, cache in pairs:
        cache[slots // cache.shape[1], slots % cache.shape[1]] = tokens[is_a_token]
