"""The mathematics of `npu_fusion_attention`."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from npu_async.errors import NotEmulatedError, need_of_operator

_PATTERN_SIZE = 2048
_STATISTIC_WIDTH = 8


def _need(holds: object, text: str) -> None:
    need_of_operator(holds, "npu_fusion_attention", text)


@dataclass(frozen=True)
class Options:
    heads: int
    pse: Tensor | None = None
    mask: Tensor | None = None  # true where a key is excluded
    sink: Tensor | None = None
    scale: float = 1.0
    keep_prob: float = 1.0
    sparse_mode: int = 0
    window: tuple[int, int] = (2**31 - 1, 2**31 - 1)  # keys before and after the diagonal


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: str,
    options: Options,
    ends: tuple[Sequence[int] | None, Sequence[int] | None] = (None, None),
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and each row's softmax maximum and sum."""
    known = layout in ("BSH", "SBH", "BSND", "BNSD", "TND")
    _need(known, f"input_layout should be BSH, SBH, BSND, BNSD or TND, not {layout!r}")
    dims = [query.dim(), key.dim(), value.dim()]
    _need(dims == [len(layout)] * 3, f"{layout} needs {len(layout)} dimensions, not {dims}")
    _need(options.heads > 0, f"head_num should be above 0, not {options.heads}")
    _need(0 < options.keep_prob <= 1, f"keep_prob should be in (0, 1], not {options.keep_prob}")
    if layout == "TND":
        return _packed(query, key, value, options, *ends)
    if layout in ("BSH", "SBH"):
        query, key, value = _split_heads(query, key, value, options.heads)
    order = {"BNSD": (0, 1, 2, 3), "SBH": (1, 2, 0, 3)}.get(layout, (0, 2, 1, 3))
    query, key, value = (tensor.permute(order) for tensor in (query, key, value))
    output, largest, total = _batched(query, key, value, options)
    output = output.permute([order.index(dim) for dim in range(4)]).contiguous()
    return output.flatten(2) if layout.endswith("H") else output, largest, total


def _split_heads(query: Tensor, key: Tensor, value: Tensor, heads: int) -> list[Tensor]:
    width = query.shape[-1] // heads
    fits = width and query.shape[-1] % heads == 0 and key.shape[-1] % width == 0
    _need(fits, f"the hidden sizes do not divide into {heads} heads")
    key_heads = key.shape[-1] // width
    _need(key_heads and value.shape[-1] % key_heads == 0, "value has another number of heads")
    pairs = ((query, heads), (key, key_heads), (value, key_heads))
    return [tensor.unflatten(-1, (count, -1)) for tensor, count in pairs]


def _packed(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    options: Options,
    query_ends: Sequence[int] | None,
    key_ends: Sequence[int] | None,
) -> tuple[Tensor, Tensor, Tensor]:
    _need(query_ends and key_ends, "TND needs actual_seq_qlen and actual_seq_kvlen")
    if options.pse is not None:
        raise NotEmulatedError("npu_fusion_attention with pse in the layout TND")
    spans = [_spans(query_ends or (), len(query)), _spans(key_ends or (), len(key))]
    _need(len(spans[0]) == len(spans[1]), "the two lists of lengths differ in length")
    parts = []
    for rows, columns in zip(*spans, strict=True):
        pieces = [t.transpose(0, 1)[None] for t in (query[rows], key[columns], value[columns])]
        own = options
        if options.mask is not None and options.sparse_mode < 2:  # it fits the longest sequence
            mask = options.mask[..., : pieces[0].shape[2], : pieces[1].shape[2]]
            own = replace(options, mask=mask)
        results = _batched(pieces[0], pieces[1], pieces[2], own)
        parts.append([each[0].transpose(0, 1) for each in results])
    output, largest, total = (torch.cat(column) for column in zip(*parts, strict=True))
    return output, largest, total


def _spans(ends: Sequence[int], length: int) -> list[slice]:
    starts = [0, *ends]
    fits = starts == sorted(starts) and starts[-1] == length
    _need(fits, f"lengths should be cumulative and end at {length}, not {list(ends)[:20]}")
    return list(itertools.starmap(slice, itertools.pairwise(starts)))


def _batched(
    query: Tensor, key: Tensor, value: Tensor, options: Options
) -> tuple[Tensor, Tensor, Tensor]:
    """In the layout BNSD."""
    batch, heads, rows, width = query.shape
    _need(heads == options.heads, f"head_num is {options.heads}, but query has {heads} heads")
    fits = key.shape[:3] == value.shape[:3] and (key.shape[0], key.shape[3]) == (batch, width)
    _need(fits, "the shapes of query, key and value do not fit each other")
    _need(key.shape[1] and heads % key.shape[1] == 0, "key's heads should divide head_num")
    dtype = torch.promote_types(query.dtype, torch.float32)
    keys, values = (t.to(dtype).repeat_interleave(heads // key.shape[1], 1) for t in (key, value))
    scores = query.to(dtype) @ keys.mT
    scores = options.scale * (scores if options.pse is None else scores + options.pse)
    if (excluded := _excluded(options, scores.shape)) is not None:
        scores = scores.masked_fill(excluded, -math.inf)
    # One more logit, which is dropped again. Where no key is left it takes all the weight.
    extra = scores.new_full((batch, heads, rows, 1), torch.finfo(dtype).min)
    if options.sink is not None:
        _need(options.sink.shape == (heads,), f"sink should have the shape [{heads}]")
        extra = options.sink.to(dtype).view(1, heads, 1, 1).expand_as(extra)
    scores = torch.cat([scores, extra], -1)
    largest = scores.detach().amax(-1, keepdim=True)
    total = (scores.detach() - largest).exp().sum(-1, keepdim=True)
    weights = torch.dropout(scores.softmax(-1)[..., :-1], 1 - options.keep_prob, True)
    largest, total = (t.float().repeat(1, 1, 1, _STATISTIC_WIDTH) for t in (largest, total))
    return (weights @ values).to(query.dtype), largest, total


def _excluded(options: Options, shape: torch.Size) -> Tensor | None:
    mask, mode = options.mask, options.sparse_mode
    batch, heads, rows, columns = shape
    if mask is None:
        return None
    _need(mask.dtype in (torch.bool, torch.uint8), "atten_mask should be bool or uint8")
    _need(0 <= mode <= 8, f"sparse_mode should be 0 to 8, not {mode}")
    if mode > 4:
        raise NotEmulatedError(f"npu_fusion_attention with sparse_mode={mode}")
    row, column = (torch.arange(count, device=mask.device) for count in (rows, columns))
    ahead = column - row[:, None] - (columns - rows if mode > 2 else 0)
    before, after = options.window
    if mode < 2:
        fits = mask.shape[:-2] in ((), (1, 1), (batch, 1), (batch, heads))
        text = f"atten_mask has the shape {list(mask.shape)}, for scores of {list(shape)}"
        _need(fits and mask.shape[-2:] == (rows, columns), text)
        return mask.bool() if mode else mask.bool() | (ahead < -before) | (ahead > after)
    text = f"sparse_mode={mode} needs an atten_mask of [2048, 2048], not {list(mask.shape)}"
    _need(mask.shape == (_PATTERN_SIZE, _PATTERN_SIZE), text)
    # The mask's own diagonals give the pattern, so that an inverted one gives wrong values.
    diagonals, last = torch.cat([mask[1:, 0].flip(0), mask[0]]).bool(), _PATTERN_SIZE - 1
    distances = (ahead - after, -before - ahead) if mode == 4 else (ahead,)
    return torch.stack([diagonals[each.clamp(-last, last) + last] for each in distances]).any(0)
