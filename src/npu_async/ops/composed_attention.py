"""`scaled_dot_product_attention` as one kernel, which holds no score matrix in device memory."""

from typing import Any

import torch
from torch import Tensor

_aten = torch.ops.aten
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Attend in one kernel if that can take the arguments, and else step by step."""
    given = query, key, value, attn_mask, dropout_p, is_causal
    if enable_gqa and query.dim() == key.dim() == value.dim() == 4 and key.shape[1]:
        key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
        value = value.repeat_interleave(query.shape[1] // value.shape[1], 1)
    if (
        dropout_p
        or not _fits(query, key, value, attn_mask)
        or (is_causal and attn_mask is not None)
    ):
        composite = _aten.scaled_dot_product_attention.default.decompose
        return composite(*given, scale=scale, enable_gqa=enable_gqa)
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(
            ~attn_mask, -torch.inf
        )
    query, key, value = (tensor.contiguous() for tensor in (query, key, value))
    flash = _aten._scaled_dot_product_flash_attention_for_cpu
    return flash(query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=scale)[0]


def _fits(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """Return whether the fused kernel takes these shapes and dtypes."""
    tensors = query, key, value
    if not all(
        type(tensor) is Tensor and tensor.dim() == 4 and tensor.numel() for tensor in tensors
    ):
        return False
    batch, heads, rows, width = query.shape
    scores = batch, heads, rows, key.shape[2]
    has_plain_mask = mask is None or (
        mask.dim() in (2, 4)
        and not mask.requires_grad
        and mask.dtype in (torch.bool, query.dtype)
        and all(
            size in (1, full) for size, full in zip(mask.shape[::-1], scores[::-1], strict=False)
        )
    )
    is_alike = key.shape == value.shape == (batch, heads, key.shape[2], width)
    has_one_dtype = query.dtype == key.dtype == value.dtype and query.dtype in _DTYPES
    return has_plain_mask and is_alike and has_one_dtype
