"""The mathematics of `npu_fusion_attention`, for each layout."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from npu_async.ops import attention_masks, dropout
from npu_async.ops.declare import need, not_emulated, note
from npu_async.ops.dtypes import need_dtypes, need_floats, need_shape, wide, with_unwritten_rows
from npu_async.ops.kernel import has_values

NO_LIMIT = 2**31 - 1
STATISTIC_WIDTH = 8  # each row's maximum and sum are repeated this often
_WIDEST_HEAD = 768
_ROWS_OF_COMPRESSED_PSE = 1024
_ADD_THEN_SCALE, _ALIBI, _ALIBI_OF_ROOT = 1, 2, 3  # values of pse_type; 0 scales, then adds

Shape = tuple[int, ...]
Results = tuple[Tensor, Tensor, Tensor]  # the output, and each row's softmax maximum and sum


@dataclass(frozen=True)
class Options:
    """The arguments of attention other than query, key and value, under upstream's names."""

    head_num: int
    input_layout: str
    pse: Tensor | None = None
    atten_mask: Tensor | None = None  # true where a key is excluded
    sink: Tensor | None = None
    scale: float = 1.0
    keep_prob: float = 1.0
    pre_tokens: int = NO_LIMIT
    next_tokens: int = NO_LIMIT
    prefix: Sequence[int] | None = None
    actual_seq_qlen: Sequence[int] | None = None
    actual_seq_kvlen: Sequence[int] | None = None
    sparse_mode: int = 0
    pse_type: int = _ADD_THEN_SCALE
    q_start_idx: Sequence[int] | None = None
    kv_start_idx: Sequence[int] | None = None
    softmax_layout: str = ""
    dropout_mask: Tensor | None = None
    seed: int | Tensor = 0
    offset: int | Tensor = 0


def check(query: Tensor, key: Tensor, value: Tensor, options: Options) -> None:
    """Refuse the inputs and options that the operator does not take."""
    layout = options.input_layout
    need_floats(query)
    need(query.dtype == key.dtype == value.dtype, "the inputs' dtypes differ")
    known = layout in ("BSH", "SBH", "BSND", "BNSD", "TND")
    need(known, f"input_layout should be BSH, SBH, BSND, BNSD or TND, not {layout!r}")
    dims = [query.dim(), key.dim(), value.dim()]
    need(dims == [len(layout)] * 3, f"{layout} needs {len(layout)} dimensions, not {dims}")
    need(options.head_num > 0, f"head_num should be above 0, not {options.head_num}")
    need(0 < options.keep_prob <= 1, f"keep_prob should be in (0, 1], not {options.keep_prob}")
    text = f"softmax_layout should be empty, or TND with that input: {options.softmax_layout!r}"
    need(options.softmax_layout in ("", "TND" if layout == "TND" else ""), text)
    need(0 <= options.pse_type <= 3, f"pse_type should be 0 to 3, not {options.pse_type}")
    attention_masks.check_mode(options.sparse_mode, layout == "TND")
    need_dtypes((torch.float32,), options.sink)
    is_packed = options.actual_seq_qlen and options.actual_seq_kvlen
    if layout == "TND":
        need(is_packed, "TND needs actual_seq_qlen and actual_seq_kvlen")
        sequences = _sequences(query, key, options)
        _check_packed_mask([(_count(rows), _count(keys)) for rows, keys in sequences], options)
    else:
        need(not is_packed, f"Layout {layout} is not TND, and so takes no lengths")
    key_width = query.shape[-1] // (options.head_num if layout.endswith("H") else 1)
    check_widths(key_width, key_width * value.shape[-1] // max(key.shape[-1], 1))
    if options.atten_mask is not None:
        attention_masks.check_window(options.sparse_mode, options.pre_tokens, options.next_tokens)
    if options.pse is not None:
        _check_pse(options.pse, query, key, options)


def check_widths(of_key: int, of_value: int) -> None:
    """Refuse heads that the kernel for training does not take."""
    need(of_key <= _WIDEST_HEAD, f"Head dim must <= {_WIDEST_HEAD}, but got {of_key}")
    need(of_value <= of_key, f"only support kD >= vD, but got kD={of_key} vD={of_value}")


def _check_packed_mask(sizes: list[tuple[int, int]], options: Options) -> None:
    """Refuse a mask that does not suit sequences with these numbers of queries and keys."""
    if (mask := options.atten_mask) is None:
        return
    if options.sparse_mode == attention_masks.RIGHT_DOWN_CAUSAL:
        text = "sparse_mode=3 needs at least as many keys as queries in each packed sequence"
        need(all(rows <= columns for rows, columns in sizes), text)
    if attention_masks.is_whole(options.sparse_mode):
        longest = tuple(map(max, zip(*sizes, strict=True)))
        if longest != mask.shape == tuple(map(sum, zip(*sizes, strict=True))):
            raise not_emulated("one atten_mask over all packed tokens")
        scores = (len(sizes), options.head_num, *longest)
        attention_masks.check_mask(mask, options.sparse_mode, options.prefix, scores)


def _check_pse(pse: Tensor, query: Tensor, key: Tensor, options: Options) -> None:
    """Refuse a positional bias that does not suit the scores."""
    if pse.requires_grad and torch.is_grad_enabled():
        note("writes no gradient for pse, as on hardware, so what it gets is meaningless")
    heads, layout = options.head_num, options.input_layout
    if options.pse_type >= _ALIBI:
        need_dtypes((torch.float32,), pse)
        need(pse.dim() in (1, 2) and pse.shape[-1] == heads, "pse needs a slope for each head")
    elif layout == "TND":
        raise not_emulated("pse in the layout TND")
    else:
        need_dtypes((query.dtype,), pse)
        rows, columns = (tensor.shape[layout.index("S")] for tensor in (query, key))
        batches = 1, query.shape[layout.index("B")]
        counts = (1, rows, _ROWS_OF_COMPRESSED_PSE) if rows > _ROWS_OF_COMPRESSED_PSE else (1, rows)
        need_shape("pse", pse, *itertools.product(batches, [heads], counts, [columns]))


def score_count(query: Tensor, key: Tensor, options: Options) -> int:
    """Return how many attention weights there are, and so how long a dropout mask is."""
    layout = options.input_layout
    if layout == "TND":
        sequences = _sequences(query, key, options)
        return options.head_num * sum(_count(rows) * _count(keys) for rows, keys in sequences)
    batch, sequence = layout.index("B"), layout.index("S")
    return options.head_num * query.shape[batch] * query.shape[sequence] * key.shape[sequence]


def attend(
    query: Tensor, key: Tensor, value: Tensor, options: Options, given: Results | None = None
) -> Results:
    """Compute attention in any layout.

    With `given`, the output serves only for its gradient, which is that of the given results. Ring
    attention needs that: it passes results that were merged over more keys than these.
    """
    layout, kept = options.input_layout, _kept_by_dropout(query, key, options)
    if layout == "TND":
        return _attend_packed(query, key, value, options, kept, given)
    if layout in ("BSH", "SBH"):
        query, key, value = _split_heads(query, key, value, options.head_num)
    order = {"BNSD": (0, 1, 2, 3), "SBH": (1, 2, 0, 3)}.get(layout, (0, 2, 1, 3))
    if given is not None:
        given = (given[0].reshape(*query.shape[:3], -1).permute(order), *given[1:])
    query, key, value = (tensor.permute(order) for tensor in (query, key, value))
    output, largest, total = _attend_batched(query, key, value, options, kept, given)
    output = output.permute([order.index(dim) for dim in range(4)])
    return output.flatten(2) if layout.endswith("H") else output, largest, total


def _kept_by_dropout(query: Tensor, key: Tensor, options: Options) -> Tensor | None:
    """Return a flag for each attention weight that dropout keeps, or None without dropout."""
    if options.keep_prob == 1 or not has_values(query):
        return None
    count, mask = score_count(query, key, options), options.dropout_mask
    if mask is None:
        seed, offset = int(options.seed), int(options.offset)
        mask = dropout.packed_mask(count, options.keep_prob, seed, offset, query)
    return dropout.unpacked(mask, count)


def _split_heads(query: Tensor, key: Tensor, value: Tensor, heads: int) -> list[Tensor]:
    """Split the hidden dimension of each input into its heads and their width."""
    width = query.shape[-1] // heads
    fits = width and query.shape[-1] % heads == 0 and key.shape[-1] % width == 0
    need(fits, f"the hidden sizes do not divide into {heads} heads")
    key_heads = key.shape[-1] // width
    need(key_heads and value.shape[-1] % key_heads == 0, "value has another number of heads")
    pairs = ((query, heads), (key, key_heads), (value, key_heads))
    return [tensor.unflatten(-1, (count, -1)) for tensor, count in pairs]


def spans(ends: Sequence[int], length: int) -> list[slice]:
    """Return the slice of each packed sequence, given where each ends.

    Zeros at the end of the list stand for sequences that take no part, and these are empty.
    """
    edges = [0, *ends]
    while len(edges) > 1 and edges[-1] == 0:
        edges.pop()
    fits = edges == sorted(edges) and edges[-1] <= length
    need(fits, f"lengths should be cumulative and end within {length}, not {list(ends)[:20]}")
    edges += edges[-1:] * (len(ends) + 1 - len(edges))
    return list(itertools.starmap(slice, itertools.pairwise(edges)))


def _count(span: slice) -> int:
    return int(span.stop - span.start)


def _sequences(query: Tensor, key: Tensor, options: Options) -> list[tuple[slice, slice]]:
    """Return each packed sequence's slice of the queries and its slice of the keys."""
    of_queries, of_keys = options.actual_seq_qlen or (), options.actual_seq_kvlen or ()
    need(len(of_queries) == len(of_keys), "the two lists of lengths differ in length")
    rows, columns = spans(of_queries, len(query)), spans(of_keys, len(key))
    if rows[-1].stop < len(query) and columns[-1].stop < len(key):
        text = f"lengths should end at {len(query)} and {len(key)}, or else with a 0"
        need(of_queries[-1] == of_keys[-1] == 0, text)
    return list(zip(rows, columns, strict=True))


def statistic_by_head(statistic: Tensor, softmax_layout: str) -> Tensor:
    """Return one packed sequence's softmax maximum or sum as [N, S, 8].

    Unless TND was asked for, its memory is in that order already.
    """
    rows, heads, width = statistic.shape
    return statistic.transpose(0, 1) if softmax_layout else statistic.reshape(heads, rows, width)


def _attend_packed(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    options: Options,
    kept: Tensor | None,
    given: Results | None,
) -> Results:
    """Compute attention in the layout TND, one sequence at a time."""
    need(len(key) == len(value), "the shapes of query, key and value do not fit each other")
    parts, scores_before, heads = [], 0, query.shape[1]
    sequences = _sequences(query, key, options)
    if _needs_only_shapes(query, options):
        return _shapes_of_packed(query, key, value, options, sequences)
    for index, (rows, columns) in enumerate(sequences):
        q, k, v = (t.transpose(0, 1)[None] for t in (query[rows], key[columns], value[columns]))
        own, own_given = _for_sequence(options, index, q.shape[2], k.shape[2]), None
        own_kept = None if kept is None else kept[scores_before:]
        scores_before += heads * q.shape[2] * k.shape[2]
        if given is not None:
            by_head = [statistic_by_head(t[rows], options.softmax_layout)[None] for t in given[1:]]
            own_given = (given[0][rows].transpose(0, 1)[None], by_head[0], by_head[1])
        output, *statistics = (
            result[0] for result in _attend_batched(q, k, v, own, own_kept, own_given)
        )
        if options.softmax_layout:
            statistics = [statistic.transpose(0, 1) for statistic in statistics]
        shape = (q.shape[2], heads, STATISTIC_WIDTH)
        parts.append(
            [output.transpose(0, 1), *(statistic.reshape(shape) for statistic in statistics)]
        )
    output, largest, total = (
        with_unwritten_rows(torch.cat(column), len(query)) for column in zip(*parts, strict=True)
    )
    return output, largest, total


def _needs_only_shapes(query: Tensor, options: Options) -> bool:
    """Return whether the steps can be left out, each of which is slow on a fake tensor."""
    return not has_values(query) and not torch.is_grad_enabled() and options.pse is None


def _shapes_of_packed(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    options: Options,
    sequences: list[tuple[slice, slice]],
) -> Results:
    """Check each packed sequence, of which a batch may have hundreds, and return empty results."""
    (tokens, heads, width), key_shape, value_shape = query.shape, key.shape, value.shape
    for index, (rows, columns) in enumerate(sequences):
        queries, keys = _count(rows), _count(columns)
        check_batched(
            (1, heads, queries, width),
            (1, key_shape[1], keys, key_shape[2]),
            (1, value_shape[1], keys, value_shape[2]),
            _for_sequence(options, index, queries, keys),
        )
    statistic = query.new_empty(tokens, heads, STATISTIC_WIDTH, dtype=torch.float32)
    return query.new_empty(tokens, heads, value_shape[2]), statistic, statistic.clone()


def _for_sequence(options: Options, index: int, rows: int, columns: int) -> Options:
    """Return the options with the mask, bias and prefix of one packed sequence."""
    mask, pse = options.atten_mask, options.pse
    if mask is not None and attention_masks.is_whole(options.sparse_mode):
        mask = mask[..., :rows, :columns]  # it fits the longest sequence
        if mask.dim() == 4 and len(mask) > 1:
            mask = mask[index : index + 1]
    if pse is not None and pse.dim() == 2:
        pse = pse[index]
    prefix = options.prefix and options.prefix[index : index + 1]
    return replace(options, atten_mask=mask, pse=pse, prefix=prefix)


def _biased(scores: Tensor, options: Options) -> Tensor:
    """Scale the scores and add the positional bias, `pse`, in the way that `pse_type` says."""
    pse, (rows, columns) = options.pse, scores.shape[2:]
    if pse is None:
        return scores * options.scale
    if options.pse_type < _ALIBI:
        if pse.shape[2] == _ROWS_OF_COMPRESSED_PSE < rows:
            raise not_emulated("a compressed pse")
        is_scaled = options.pse_type == _ADD_THEN_SCALE
        return (scores + pse) * options.scale if is_scaled else scores * options.scale + pse
    row = torch.arange(rows, device=scores.device) + (options.q_start_idx or [0])[0]
    column = torch.arange(columns, device=scores.device) + (options.kv_start_idx or [0])[0]
    distance = (row[:, None] - column).abs().float()
    distance = distance.sqrt() if options.pse_type == _ALIBI_OF_ROOT else distance
    return scores * options.scale - pse[..., None, None] * distance


def check_batched(query: Shape, key: Shape, value: Shape, options: Options) -> None:
    """Refuse shapes that do not fit each other, in the layout BNSD."""
    batch, heads, rows, width = query
    need(heads == options.head_num, f"head_num is {options.head_num}, but query has {heads} heads")
    fits = key[:3] == value[:3] and (key[0], key[3]) == (batch, width)
    need(fits, "the shapes of query, key and value do not fit each other")
    need(key[1] and heads % key[1] == 0, "key's heads should divide head_num")
    if (mask := options.atten_mask) is not None:
        scores = batch, heads, rows, key[2]
        attention_masks.check_mask(mask, options.sparse_mode, options.prefix, scores)
    if options.sink is not None:
        need(options.sink.shape == (heads,), f"sink should have the shape [{heads}]")


def _attend_batched(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    options: Options,
    kept: Tensor | None,
    given: Results | None,
) -> Results:
    """Compute attention in the layout BNSD."""
    check_batched(query.shape, key.shape, value.shape, options)
    batch, heads, rows, _ = query.shape
    if _needs_only_shapes(query, options):
        statistic = query.new_empty(batch, heads, rows, STATISTIC_WIDTH, dtype=torch.float32)
        return query.new_empty(batch, heads, rows, value.shape[3]), statistic, statistic.clone()
    keys, values = (wide(t).repeat_interleave(heads // key.shape[1], 1) for t in (key, value))
    scores = _biased(wide(query) @ keys.mT, options)
    if (mask := options.atten_mask) is not None:
        window, mode = (options.pre_tokens, options.next_tokens), options.sparse_mode
        left_out = attention_masks.excluded(mask, mode, window, options.prefix, scores.shape)
        scores = scores.masked_fill(left_out, -math.inf)
    # One more logit, which is dropped again. Where no key is left it takes all the weight.
    extra = scores.new_full((batch, heads, rows, 1), torch.finfo(scores.dtype).min)
    if options.sink is not None:
        extra = wide(options.sink).view(1, heads, 1, 1).expand_as(extra)
    scores = torch.cat([scores, extra], -1)
    largest = scores.detach().amax(-1, keepdim=True) if given is None else given[1][..., :1]
    powers = (scores - largest).exp()
    total = powers.sum(-1, keepdim=True) if given is None else given[2][..., :1]
    weights = (powers / total)[..., :-1]
    if kept is not None:
        weights = weights * kept[: weights.numel()].view(weights.shape) / options.keep_prob
    output = weights @ values
    if given is not None:  # the sum is a constant here, so its part of the gradient is added
        output = output - given[0] * (powers / total).sum(-1, keepdim=True)
    largest, total = (t.detach().float().repeat(1, 1, 1, STATISTIC_WIDTH) for t in (largest, total))
    return output.to(query.dtype), largest, total
