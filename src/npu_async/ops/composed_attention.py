"""`scaled_dot_product_attention` as torch_npu has it: fused if it can be, and else step by step.

The fused form takes the device memory of `npu_fusion_attention`. It has kernels of its own only
because they can be quicker, with the CPU's flash attention.
"""

import math
from typing import Any

import torch
from torch import Tensor

from npu_async.errors import ErrCode, Failure, Module
from npu_async.ops import attention, cube_costs, dropout, workspaces
from npu_async.ops.attention import STATISTIC_WIDTH
from npu_async.ops.attention_masks import PATTERN_SIZE
from npu_async.ops.declare import kernel, need, refusing_as
from npu_async.ops.derivative import Derivative
from npu_async.ops.dtypes import FLOATS, wide
from npu_async.ops.kernel import Arguments, Outputs, has_values
from npu_async.ops.sharding import has_dtensors

_aten = torch.ops.aten
_MOST_HEADS, _WIDEST_HEAD = 2048, 512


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
    """Attend in one kernel if hardware does, and else by steps that hold the scores."""
    _check(query, key, value, attn_mask)
    if _is_fused(query, key, value, attn_mask):
        _check_fused(query, key, value, attn_mask, 1 - dropout_p, is_causal)
        options = 1 - dropout_p, is_causal, scale
        if has_dtensors(query, key, value, attn_mask):
            return _attend_to_shards(query, key, value, attn_mask, *options)
        return _attend_fused(query, key, value, attn_mask, *options)
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        attn_mask = _additive(attn_mask.logical_not(), query.dtype)
    return _aten._scaled_dot_product_attention_math(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )[0]


def _check(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> None:
    if not query.dtype == key.dtype == value.dtype:
        text = (
            "Expected query, key, and value to have the same dtype, but got query.dtype: "
            f"{query.dtype} key.dtype: {key.dtype} and value.dtype: {value.dtype} instead."
        )
    elif mask is not None and mask.dtype not in (torch.bool, query.dtype):
        text = (
            "Expected attn_mask dtype to be bool or to match query dtype, but got "
            f"attn_mask.dtype: {mask.dtype} and  query.dtype: {query.dtype} instead."
        )
    else:
        return
    raise Failure(text, ErrCode.NOT_SUPPORT, Module.OPS).as_raised(-1, -1, True)


def _is_fused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """Return whether torch_npu chooses the fused kernel, which may then refuse the call."""
    tensors = query, key, value
    # `torch.func` would see the kernel's steps, which are not written for it.
    if torch._C._are_functorch_transforms_active():
        return False
    if not all(t.dim() == 4 and not t.is_nested and t.numel() for t in tensors):
        return False
    if query.dtype is torch.float32 and any(tensor.shape[3] % 4 for tensor in tensors):
        return False
    heads, width = query.shape[1], query.shape[3]
    takes_heads = heads <= _MOST_HEADS and heads % key.shape[1] == 0 and width <= _WIDEST_HEAD
    takes_mask = mask is None or (mask.dtype is torch.bool and mask.dim() > 0)
    return bool(query.dtype in FLOATS and takes_mask and takes_heads)


@refusing_as("scaled_dot_product_attention")
def _check_fused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    keep_prob: float,
    is_causal: bool,
) -> None:
    """Refuse what the fused kernel does, although torch's own steps would broadcast some of it."""
    text = "The attn_mask should be none when is_causal is true"
    need(mask is None or not is_causal, text)
    need(0 < keep_prob <= 1, f"The keep_prob value must be in range of (0, 1], not {keep_prob}")
    options = attention.Options(query.shape[1], "BNSD")
    attention.check_batched(query.shape, key.shape, value.shape, options)
    attention.check_widths(key.shape[3], value.shape[3])
    if mask is not None:
        scores = (*query.shape[:3], key.shape[2])
        sizes = zip(reversed(mask.shape), reversed(scores), strict=False)
        fits = 2 <= mask.dim() <= 4 and all(size in (1, full) for size, full in sizes)
        need(fits, f"attn_mask has the shape {list(mask.shape)}, for scores of {list(scores)}")


def _attend_to_shards(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, keep_prob: float, *options: Any
) -> Any:
    from npu_async.ops.sharding.shards import attend_to_shards

    def attend_to_own(query: Tensor, key: Tensor, value: Tensor, atten_mask: Tensor | None) -> Any:
        return _attend_fused(query, key, value, atten_mask, keep_prob, *options)

    tensors = {"query": query, "key": key, "value": value, "atten_mask": mask}
    return attend_to_shards(attend_to_own, keep_prob, **tensors)


def _attend_fused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    keep_prob: float,
    is_causal: bool,
    scale: float | None,
) -> Any:
    """Make the mask that hardware makes and keeps for each call, and launch the kernel."""
    if is_causal:  # the kernel goes by the flag, so the pattern needs no values
        mask = query.new_empty((PATTERN_SIZE, PATTERN_SIZE), dtype=torch.bool)
    elif mask is not None:
        scores = (*query.shape[:3], key.shape[2])
        is_taken = mask.shape[:-2] in ((), (1, 1), (scores[0], 1), scores[:2])
        mask = (
            mask if is_taken and mask.shape[-2:] == scores[2:] else mask.expand(scores)
        ).logical_not()
    return _fused(
        query=query,
        key=key,
        value=value,
        left_out=mask,
        is_causal=is_causal,
        scale=1 / math.sqrt(query.shape[3]) if scale is None else scale,
        keep_prob=keep_prob,
        draw=dropout.draw_for(query) if keep_prob < 1 else None,
    )[0]


def _additive(left_out: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(left_out, dtype=dtype).masked_fill_(left_out, -math.inf)


def _with_packed_rows(tensor: Tensor) -> Tensor:
    """Return the tensor as the CPU's flash attention can read it."""
    return tensor if tensor.stride(-1) == 1 and all(tensor.stride()) else tensor.contiguous()


class _Call:
    """One call of the fused kernel or its backward, with a key and a value for each head."""

    def __init__(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> None:
        self.group = query.shape[1] // key.shape[1]
        self.query = _with_packed_rows(query)
        self.key, self.value = (
            _with_packed_rows(t) if self.group == 1 else t.repeat_interleave(self.group, 1)
            for t in (key, value)
        )
        self.is_causal, self.scale = options["is_causal"], options["scale"]
        self.keep_prob, self.draw = options["keep_prob"], options["draw"]
        left_out = None if self.is_causal else options["left_out"]
        self.mask = None if left_out is None else _additive(left_out, query.dtype)
        self.is_flash = self.keep_prob == 1 and key.shape == value.shape

    def scores(self) -> Tensor:
        scores: Tensor = (wide(self.query) * self.scale) @ wide(self.key).mT
        if self.is_causal:
            return scores.add_(scores.new_full(scores.shape[2:], -math.inf).triu_(1))
        return scores if self.mask is None else scores.add_(self.mask)

    def dropped(self, weights: Tensor) -> Tensor:
        """Apply dropout to the weights, with the same mask each time."""
        if self.keep_prob == 1:
            return weights
        kept = dropout.kept(weights.numel(), self.keep_prob, *map(int, self.draw))
        flags = torch.from_numpy(kept.view("uint8")).view(weights.shape)
        return flags.to(weights.dtype).mul_(weights).mul_(1 / self.keep_prob)


def _forward(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Outputs:
    """Return the output and the two statistics of each row's softmax.

    The first is the logarithm of the row's sum, next to which the second is always 1.
    """
    statistic = query.new_ones((*query.shape[:3], STATISTIC_WIDTH), dtype=torch.float32)
    if not has_values(query):
        return [query.new_empty(*query.shape[:3], value.shape[3]), statistic, statistic.clone()]
    call = _Call(query, key, value, **options)
    if call.is_flash:
        output, log_sum = _aten._scaled_dot_product_flash_attention_for_cpu(
            *(call.query, call.key, call.value, 0.0, call.is_causal),
            attn_mask=call.mask,
            scale=call.scale,
        )
    else:
        scores = call.scores()
        log_sum = scores.logsumexp(-1).nan_to_num_(nan=math.nan, neginf=0.0)  # no key is left
        weights = scores.sub_(log_sum[..., None]).exp_()
        output = (call.dropped(weights) @ wide(call.value)).to(query.dtype)
    return [output, statistic * log_sum[..., None], statistic]


def _backward(
    given: Outputs, query: Tensor, key: Tensor, value: Tensor, output: Tensor, **options: Any
) -> Outputs:
    """Return the gradients of the query, the key and the value."""
    if not has_values(query):
        return [tensor.new_empty(tensor.shape) for tensor in (query, key, value)]
    call, gradient = _Call(query, key, value, **options), _with_packed_rows(given[0])
    log_sum = options["log_sum"][..., 0].contiguous()
    if call.is_flash:
        of_query, *others = _aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *(gradient, call.query, call.key, call.value, output, log_sum, 0.0, call.is_causal),
            attn_mask=call.mask,
            scale=call.scale,
        )
    else:
        weights, gradient = call.scores().sub_(log_sum[..., None]).exp_(), wide(gradient)
        applied = call.dropped(weights)
        of_scores = (gradient @ wide(call.value).mT).mul_(applied)
        of_scores -= weights * of_scores.sum(-1, keepdim=True)
        of_query = (of_scores @ wide(call.key)).mul_(call.scale)
        others = [(of_scores.mT @ wide(call.query)).mul_(call.scale), applied.mT @ gradient]
    if call.group > 1:
        others = [tensor.unflatten(1, (-1, call.group)).sum(2) for tensor in others]
    return [tensor.to(query.dtype) for tensor in (of_query, *others)]


def _with_results(_: Arguments, outputs: Outputs) -> Arguments:
    return {"output": outputs[0], "log_sum": outputs[1]}


_DERIVATIVE = Derivative(
    "query key value",
    saved=_with_results,
    keeps=(2,),
    function=_backward,
    workspace=workspaces.attention_backward,
)
_fused = kernel(
    "scaled_dot_product_attention",
    _forward,
    _DERIVATIVE,
    workspace=workspaces.attention,
    opaque=True,
    cost=cube_costs.attention,
)
