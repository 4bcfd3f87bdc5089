"""Compares the kernels of a user's profile with their modelled times, family by family."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from npu_async.errors import InputError
from npu_async.ops import costs, cube_costs
from npu_async.ops.attention import STATISTIC_WIDTH
from npu_async.ops.attention_masks import PATTERN_SIZE
from npu_async.ops.cost_of import device_ns
from npu_async.ops.costs import Cost, CostCall, CostRule
from npu_async.ops.profile import ProfiledKernel, ProfiledTensor, read_profile
from npu_async.settings.chips import Chip
from npu_async.settings.limits import MICROSECOND
from npu_async.settings.rates import Calibrated, Family

_MOST_FACTOR = 20  # Beyond it, the file is of another kind of chip or in other units.
_MOST_ELEMENTS = 1 << 40
_DTYPES = {
    "FLOAT": torch.float32,
    "FLOAT16": torch.float16,
    "BF16": torch.bfloat16,
    "DOUBLE": torch.float64,
    **{name.upper(): getattr(torch, name) for name in "int8 uint8 int32 int64 bool".split()},
}

Tensors = list[Tensor]
# Takes a kernel's inputs and outputs. It gives None if their shapes do not tell the cost.
Reader = Callable[[Tensors, Tensors], Cost | None]


def calibrate(path: Path, chip: Chip) -> tuple[Calibrated, ...]:
    """Return how much longer than modelled each family's kernels took, all taken together."""
    measured: defaultdict[Family, float] = defaultdict(float)
    modelled: defaultdict[Family, float] = defaultdict(float)
    counts = Counter[Family]()
    for kernel, durations in read_profile(path).items():
        if (cost := cost_of_profiled(kernel)) is not None:
            counts[cost.family] += len(durations)
            measured[cost.family] += len(durations) * statistics.median(durations) * MICROSECOND
            modelled[cost.family] += len(durations) * device_ns(cost, chip)
    if not counts:
        raise InputError(
            f"the profile {path} has no matmul, attention or vector kernel whose shapes are known"
        )
    factors = {family: measured[family] / modelled[family] for family in sorted(counts)}
    for family, factor in factors.items():
        if not 1 / _MOST_FACTOR <= factor <= _MOST_FACTOR:
            raise InputError(
                f"the {family} kernels in {path} took {factor:.2g} times as long as they would on "
                f"{chip.name}; check --chip, and that the durations are in microseconds"
            )
    return tuple(
        Calibrated(family, round(factor, 3), counts[family]) for family, factor in factors.items()
    )


def cost_of_profiled(kernel: ProfiledKernel) -> Cost | None:
    """Return a kernel's cost, or None if it is of no use for calibration."""
    if kernel.type not in _READERS or kernel.has_tiled_inputs or not kernel.inputs:
        return None
    shapes = [tensor.shape for tensor in (*kernel.inputs, *kernel.outputs)]
    if not all(0 < math.prod(shape) <= _MOST_ELEMENTS for shape in shapes):
        return None
    return _READERS[kernel.type](_as_meta(kernel.inputs), _as_meta(kernel.outputs))


def _as_meta(tensors: Sequence[ProfiledTensor]) -> Tensors:
    return [
        torch.empty(shape, dtype=_DTYPES.get(dtype, torch.uint8), device="meta")
        for shape, dtype in tensors
    ]


def _matmul(inputs: Tensors, outputs: Tensors) -> Cost | None:
    """A profile has the factors' shapes in memory, so the result's shows which are transposed."""
    if len(inputs) < 2 or not outputs or min(t.dim() for t in (*inputs[:2], outputs[0])) < 2:
        return None
    for left in (inputs[0], inputs[0].mT):
        for right in (inputs[1].mT, inputs[1]):
            fits = left.shape[-1] == right.shape[-2]
            if fits and (left.shape[-2], right.shape[-1]) == outputs[0].shape[-2:]:
                return cube_costs.product_of(CostCall({}, inputs, outputs), left, right)
    return None


def _grouped_matmul(inputs: Tensors, outputs: Tensors) -> Cost | None:
    """The groups are the first dimension of the weight, or of the result for its gradient."""
    if len(inputs) < 2 or not outputs or inputs[0].dim() != 2:
        return None
    if {inputs[1].dim(), outputs[0].dim()} != {2, 3}:
        return None
    by_row, stacked = sorted((inputs[1], outputs[0]), key=Tensor.dim)
    call, one_weight = CostCall({}, inputs, outputs), math.prod(stacked.shape[1:])
    return cube_costs.grouped(call, len(by_row), len(stacked), one_weight, inputs[0].itemsize)


def _attention(inputs: Tensors, outputs: Tensors, is_backward: bool = False) -> Cost | None:
    """A profile lacks the options, so this takes only calls with no mask or a compressed one.

    That mask is taken to be causal. The statistics of the softmax give the layout away.
    """
    others = inputs[4:] if is_backward else outputs
    statistic = next((t for t in others if t.shape[3:] == (STATISTIC_WIDTH,)), None)
    masks = [t.shape for t in inputs if t.dtype in (torch.bool, torch.uint8) and t.dim() > 1]
    if len(inputs) < 3 or statistic is None or masks not in ([], [(PATTERN_SIZE, PATTERN_SIZE)]):
        return None
    batch, heads, rows, _ = statistic.shape
    query, key, value = inputs[:3]
    layouts = {
        (batch, rows): "BSH",
        (rows, batch): "SBH",
        (batch, heads, rows): "BNSD",
        (batch, rows, heads): "BSND",
    }
    layout = layouts.get(tuple(query.shape[:-1]))
    if layout is None or not query.dim() == key.dim() == value.dim():
        return None
    arguments = {"query": query, "key": key, "value": value, "is_causal": bool(masks)}
    arguments |= {"head_num": heads, "input_layout": layout}
    return cube_costs.attention(CostCall(arguments, inputs, outputs, is_backward=is_backward))


def _by_rule(rule: CostRule) -> Reader:
    return lambda inputs, outputs: rule(CostCall({}, inputs, outputs)) if outputs else None


def _adam(inputs: Tensors, _: Tensors) -> Cost:
    """It writes the weights and the two moments, which a profile may not list as outputs."""
    return costs.by_bytes(CostCall({}, inputs, inputs[:3]))


_BY_BYTES = """
    Add AddV2 Sub Mul Muls RealDiv Exp Sqrt Square Neg Cos Sin Pow Pows Cast TensorMove ConcatD
    Transpose ReduceSum ReduceSumD ReduceMean LpNormV2 LpNormReduceV2 Gelu GeluGrad FastGelu Swish
    SwishGrad SiluGrad SwiGlu SwiGluGrad RotaryMul RotaryMulGrad RotaryPositionEmbedding
    RotaryPositionEmbeddingGrad DropOutDoMask
"""
_KERNEL_TYPES: dict[str, Reader] = {
    "MatMul MatMulV2 MatMulV3 BatchMatMul BatchMatMulV2 BatchMatMulV3": _matmul,
    "GroupedMatmul": _grouped_matmul,
    "FlashAttentionScore": _attention,
    "FlashAttentionScoreGrad": lambda inputs, outputs: _attention(inputs, outputs, True),
    "RmsNorm AddRmsNorm LayerNormV3 LayerNormV4": _by_rule(costs.norm),
    "RmsNormGrad LayerNormGradV3": _by_rule(costs.norm_backward),
    "SoftmaxV2 SoftmaxGrad LogSoftmaxV2 LogSoftmaxGrad": _by_rule(costs.softmax),
    "ZerosLike OnesLike Fill": _by_rule(costs.results_only),
    "ApplyAdamW ApplyAdamWV2": _adam,
    _BY_BYTES: _by_rule(costs.by_bytes),
}
_READERS = {kind: reader for kinds, reader in _KERNEL_TYPES.items() for kind in kinds.split()}
