"""The costs of the ops that run on the cube cores: matmuls, convolutions and attention."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from npu_async.ops.costs import Cost, CostCall, CostRule, bytes_of
from npu_async.ops.workspaces import is_tiled_first, is_transposed

_FRACTAL = 16  # a cube core multiplies blocks with so many rows and columns
_ROWS_OF_A_TILE = 128
_SLOWDOWN_BY_ITEMSIZE = {1: 0.5, 2: 1.0}
_SLOWDOWN_IN_FLOAT32 = 4.0
# Fitted: the share of a matmul's tensors that moves while its cube cores wait.
_EXPOSED_SHARE = 0.5
# A factor that has to be put into tiles is read and written once more.
_PASSES_TO_TILE = 2
# Fitted to one kernel: it is slower still if its rows are long and are what is summed over.
_PASSES_FOR_A_LONG_SUM = 6.5
_LONG_SUM = 1 << 16
# Assumed: a convolution reaches this share of a matmul's rate.
_EFFICIENCY_OF_A_CONVOLUTION = 0.6

# Fitted: the vector cores' work on one score takes as long as so many of the cube cores' FLOPs.
_FLOPS_OF_A_SOFTMAX = 830
_ATTENTION_BACKWARD = 2.5  # times the forward, since it has five products for the forward's two
_SCORE_BLOCK = 512  # a mask spares only whole blocks of so many keys
_ALL_SCORES, _TOP_LEFT_CAUSAL, _BAND = 1, 2, 4  # values of sparse_mode


def _padded(size: int) -> int:
    return math.ceil(size / _FRACTAL) * _FRACTAL


def _slowdown(itemsize: int) -> float:
    return _SLOWDOWN_BY_ITEMSIZE.get(itemsize, _SLOWDOWN_IN_FLOAT32)


def _on_the_cube(call: CostCall, flops: float, itemsize: int) -> Cost:
    """Return the cost of a call that makes products of so many FLOPs."""
    exposed = _EXPOSED_SHARE * (bytes_of(call.read) + bytes_of(call.written))
    return Cost("matmul", flops * _slowdown(itemsize), exposed + 2 * call.copied)


def _flops(rows: int, terms: int, columns: int) -> int:
    return 2 * _padded(rows) * _padded(terms) * _padded(columns)


def _bytes_to_tile(factor: Tensor, is_summed_along_rows: bool) -> float:
    """Return what is moved for a matrix whose rows in memory the kernel cannot read as they are."""
    if factor.dim() != 2 or not is_tiled_first(factor):
        return 0
    has_a_long_sum = (
        is_summed_along_rows and factor.shape[0 if is_transposed(factor) else 1] >= _LONG_SUM
    )
    return factor.nbytes * (_PASSES_FOR_A_LONG_SUM if has_a_long_sum else _PASSES_TO_TILE)


def product_of(call: CostCall, left: Tensor, right: Tensor) -> Cost:
    """Return the cost of a call that multiplies two matrices, vectors or batches of matrices."""
    terms, columns = left.shape[-1], right.shape[-1] if right.dim() > 1 else 1
    batch = math.prod(right.shape[:-2])
    rows = left.numel() // max(terms * batch, 1)
    cost = _on_the_cube(call, batch * _flops(rows, terms, columns), left.itemsize)
    tiled = _bytes_to_tile(left, not is_transposed(left))
    tiled += _bytes_to_tile(right, is_transposed(right))
    if call.is_backward:  # a product for each factor's gradient
        return cost._replace(flops=2 * cost.flops, nbytes=cost.nbytes + tiled, kernels=2)
    return cost._replace(nbytes=cost.nbytes + tiled)


def matmul(left: str, right: str, transposes: str = "") -> CostRule:
    """Return the cost of an op that multiplies the two named tensors, and may transpose one."""

    def cost(call: CostCall) -> Cost:
        factors = (
            call.arguments[name].mT if name == transposes else call.arguments[name]
            for name in (left, right)
        )
        return product_of(call, *factors)

    return cost


def grouped(call: CostCall, rows: int, groups: int, one_weight: int, itemsize: int) -> Cost:
    """Return the cost of multiplying each row by a weight of so many elements.

    How the rows are shared among the groups is not looked at. Each group leaves half a tile empty.
    """
    padded_rows = rows + min(groups, rows) * _ROWS_OF_A_TILE // 2
    cost = _on_the_cube(call, 2 * padded_rows * one_weight, itemsize)
    return cost._replace(family="grouped matmul")


def grouped_matmul(call: CostCall) -> Cost:
    """Its groups are either of the rows or, for a weight's gradient, of the terms of the sum."""
    inputs, weight = call.arguments["x"], call.arguments["weight"][0]
    group_list = call.arguments["group_list"]
    groups = len(inputs) if group_list is None else len(group_list)
    if call.arguments.get("group_type") == 2:
        rows, one_weight = inputs[0].shape[-1], inputs[0].shape[0] * weight.shape[-1]
    else:
        rows = sum(math.prod(part.shape[:-1]) for part in inputs)
        one_weight = math.prod(weight.shape[-2:])
    return grouped(call, rows, groups, one_weight, weight.itemsize)


def grouped_matmul_add(call: CostCall) -> Cost:
    x, weight = call.arguments["x"], call.arguments["weight"]
    groups = len(call.arguments["group_list"])
    return grouped(call, len(x), groups, x.shape[-1] * weight.shape[-1], x.itemsize)


def convolution(call: CostCall) -> Cost:
    """For a convolution, or for its backward, which has a product for each gradient."""
    arguments = call.arguments
    input, weight = arguments["input"], arguments["weight"]
    output = arguments["grad_output"] if "grad_output" in arguments else call.written[0]
    # A transposed convolution applies the whole weight at each place of its input.
    placed = input if arguments["transposed"] else output
    places = placed.numel() // max(weight.shape[0], 1)
    terms = _padded(weight.shape[1]) * math.prod(weight.shape[2:])
    flops = _flops(places, terms, weight.shape[0])
    products = sum(arguments.get("output_mask", [True])[:2])
    return _on_the_cube(call, products * flops / _EFFICIENCY_OF_A_CONVOLUTION, weight.itemsize)


def _scores_up_to(diagonal: float, rows: int, columns: int) -> float:
    """Return how many scores have a key that is at most so far ahead of their query."""

    def integral(reach: float) -> float:
        within = min(max(reach, 0), columns)
        return within**2 / 2 + columns * max(reach - columns, 0)

    diagonal = min(max(diagonal, -rows), columns)
    return integral(rows + diagonal) - integral(diagonal)


def scores_in_band(rows: int, columns: int, before: float, after: float) -> float:
    """Return how many scores are computed if each query sees so many keys before and after it."""
    margin = _SCORE_BLOCK / 2
    up_to_the_last = _scores_up_to(after + margin, rows, columns)
    return max(0.0, up_to_the_last - _scores_up_to(-before - margin, rows, columns))


def computed_scores(arguments: Any, rows: int, columns: int) -> float:
    """Return how many scores of one head and one sequence the kernel cannot skip."""
    if arguments.get("is_causal"):
        return scores_in_band(rows, columns, math.inf, 0)
    mode = arguments.get("sparse_mode", 0)
    if arguments.get("atten_mask") is None or mode == _ALL_SCORES:
        return rows * columns
    has_a_window = mode in (0, _BAND)
    before = arguments["pre_tokens"] if has_a_window else math.inf
    after = arguments["next_tokens"] if has_a_window else 0
    shift = columns - rows if mode > _TOP_LEFT_CAUSAL else 0
    return scores_in_band(rows, columns, before - shift, after + shift)


def _lengths(ends: Sequence[int]) -> Iterator[int]:
    """Yield each packed sequence's length. The list of their ends may be padded with zeros."""
    return (max(end - start, 0) for start, end in itertools.pairwise([0, *ends]))


def attention_of(scores: float, widths: int, itemsize: int, is_backward: bool) -> Cost:
    """Return the cost of so many scores. `widths` is a head's width in a key plus in a value."""
    flops = scores * (2 * widths * _slowdown(itemsize) + _FLOPS_OF_A_SOFTMAX)
    return Cost("attention", flops * (_ATTENTION_BACKWARD if is_backward else 1))


def attention(call: CostCall) -> Cost:
    """For fused attention in any layout, and for its backward."""
    arguments = call.arguments
    query, key, value = (arguments[name] for name in ("query", "key", "value"))
    layout = arguments.get("input_layout", "BNSD")
    heads = arguments.get("head_num") or query.shape[1]
    width = query.shape[-1] // (heads if layout.endswith("H") else 1)
    widths = width + width * value.shape[-1] // max(key.shape[-1], 1)
    if (rope := arguments.get("query_rope")) is not None:
        widths += width * rope.shape[-1] // max(query.shape[-1], 1)
    if layout == "TND":
        lengths = (_lengths(arguments[name]) for name in ("actual_seq_qlen", "actual_seq_kvlen"))
        scores = sum(computed_scores(arguments, *sizes) for sizes in zip(*lengths, strict=True))
    else:
        rows, columns = (tensor.shape[layout.index("S")] for tensor in (query, key))
        scores = query.shape[layout.index("B")] * computed_scores(arguments, rows, columns)
    is_backward = call.is_backward or "dy" in arguments
    cost = attention_of(heads * scores, widths, query.itemsize, is_backward)
    # Short sequences take the time of moving their tensors. Of the mask, only a little is read.
    moved = bytes_of([query, key, value, *call.written])
    return cost._replace(nbytes=_EXPOSED_SHARE * moved + 2 * call.copied)
