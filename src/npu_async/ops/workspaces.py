"""The scratch memory that CANN asks for while an op runs, by the shapes and dtypes of its call.

Sizes follow the operators' own source, in CANN's ops-math, ops-nn and ops-transformer. Those
marked as fitted follow a published profile of one training step. docs/operators.md has both.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

_MIB = 1 << 20
_FLOAT32 = 4
# Every kernel that is written in Ascend C asks for this much, besides what it needs itself.
SYSTEM = 16 * _MIB
_MATMUL_SYSTEM = 20 * _MIB
# Fitted: CANN has two matmul kernels, and the one that it uses for small products needs nothing.
_LEAST_LARGE_PRODUCT = 1 << 30
_LONGEST_ROW = 65_535  # in elements, for a factor that is read where it is
_ROW_ALIGNMENT = 256  # in bytes
_OTHER_READABLE_ROWS = (32, 64, 96, 128, 160, 192, 224, 384)
_LEAST_SPLIT_SUM = 27_392  # a sum of this many terms is added up in parts, in float32
_PROMOTED = ("self", "other", "tensor1", "tensor2", "exponent", "end")


class WorkspaceCall(NamedTuple):
    """A call whose workspace is asked for. Its tensors have shapes and strides, but no values."""

    arguments: Mapping[str, Any]
    vector_cores: int
    written: tuple[str, ...] = ()  # the arguments that it both reads and writes
    is_pointwise: bool = False

    def tensors(self, *names: str) -> list[Tensor]:
        """Return the device's tensors within the named arguments, or within all."""
        values = [self.arguments.get(name) for name in names or self.arguments]
        return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and leaf.is_meta]


Workspace = Callable[[WorkspaceCall], int]


def nothing(_: WorkspaceCall) -> int:
    """For an op that reads its arguments where they are, whatever their strides."""
    return 0


def packing(call: WorkspaceCall) -> int:
    """For most kernels, which get a contiguous copy of each tensor that is not contiguous.

    One that is changed in place is copied in, and its result is copied out of a second buffer.
    """
    tensors = call.tensors() + (call.tensors(*call.written) if call.written else [])
    return sum(tensor.nbytes for tensor in tensors if not tensor.is_contiguous())


def packing_and_casts(call: WorkspaceCall) -> int:
    """For torch's ops by default. A pointwise one also casts its operands to their common dtype."""
    operands = call.tensors(*_PROMOTED) if call.is_pointwise else []
    operands = [tensor for tensor in operands if tensor.dim()]
    if not operands:
        return packing(call)
    common = functools.reduce(torch.promote_types, (tensor.dtype for tensor in operands))
    operands += call.tensors(*call.written, "out")
    cast = sum(tensor.numel() for tensor in operands if tensor.dtype is not common)
    return packing(call) + cast * common.itemsize


def mixing_floats(call: WorkspaceCall) -> int:
    """For an op that has a kernel for float32 with half precision, and so casts neither."""
    dtypes = {tensor.dtype for tensor in call.tensors(*_PROMOTED)}
    is_mixed = dtypes in ({torch.float32, torch.float16}, {torch.float32, torch.bfloat16})
    gives_float32 = all(t.dtype is torch.float32 for t in call.tensors(*call.written, "out"))
    return packing(call) if is_mixed and gives_float32 else packing_and_casts(call)


# These give nothing for contiguous tensors of one dtype.
ONLY_FOR_COPIES = (nothing, packing, packing_and_casts, mixing_floats)


def of_ascend_c(call: WorkspaceCall) -> int:
    """For a kernel in Ascend C that needs next to nothing of its own, as most fused ones are."""
    return SYSTEM + packing(call)


def embedding_backward(call: WorkspaceCall) -> int:
    """A gradient in half precision is cast to float32, and summed in a table of that dtype."""
    gradient = call.arguments["grad_output"]
    if gradient.itemsize >= _FLOAT32:
        return of_ascend_c(call)
    table = int(call.arguments["num_weights"]) * int(gradient.shape[-1])
    return of_ascend_c(call) + (table + int(gradient.numel())) * _FLOAT32


def is_transposed(matrix: Tensor) -> bool:
    return matrix.dim() > 1 and not matrix.is_contiguous() and matrix.mT.is_contiguous()


def packing_factors(call: WorkspaceCall) -> int:
    """For a matmul, which reads a transposed factor where it is."""
    copied = (t for t in call.tensors() if not t.is_contiguous() and not is_transposed(t))
    return sum(tensor.nbytes for tensor in copied)


def grouped_matmul(call: WorkspaceCall) -> int:
    return SYSTEM + packing_factors(call)


def is_tiled_first(factor: Tensor) -> bool:
    """Return whether a factor's rows in memory are so long or odd that it is copied into tiles."""
    row = factor.shape[0 if is_transposed(factor) else 1]
    nbytes = row * factor.itemsize
    is_odd = nbytes % _ROW_ALIGNMENT != 0 and nbytes not in _OTHER_READABLE_ROWS
    return row > _LONGEST_ROW or (is_odd and factor.itemsize < _FLOAT32)


def product_of(left: Tensor, right: Tensor) -> int:
    """Return what the kernel for a product of two matrices needs."""
    rows, terms, columns = left.shape[0], left.shape[1], right.shape[1]
    if rows * terms * columns < _LEAST_LARGE_PRODUCT:
        return 0
    if is_transposed(left) and rows > _LONGEST_ROW:
        # Fitted: this goes to the other kernel, with both factors and the result in tiles.
        return left.nbytes + right.nbytes + rows * columns * left.itemsize
    tiles = sum(factor.nbytes for factor in (left, right) if is_tiled_first(factor))
    partial_sums = rows * columns * _FLOAT32 if terms >= _LEAST_SPLIT_SUM else 0
    return _MATMUL_SYSTEM + tiles + partial_sums


def matmul(left: str, right: str) -> Workspace:
    """Return the workspace of an op that multiplies the two named matrices."""

    def workspace(call: WorkspaceCall) -> int:
        factors = call.tensors(left, right)
        are_matrices = [factor.dim() for factor in factors] == [2, 2]
        return packing_factors(call) + (product_of(*factors) if are_matrices else 0)

    return workspace


def _attention_sizes(call: WorkspaceCall) -> tuple[int, int, int, int]:
    """Return the lengths of the queries and keys, a head's width, and all heads' queries."""
    query, key = call.arguments["query"], call.arguments["key"]
    layout = call.arguments.get("input_layout", "BNSD")
    along = max(layout.find("S"), 0)  # a packed layout has the tokens first
    width = query.shape[-1] // (call.arguments["head_num"] if layout.endswith("H") else 1)
    return query.shape[along], key.shape[along], width, query.numel() // max(width, 1)


def _dropout_mask(call: WorkspaceCall) -> int:
    """Return the bytes of attention's mask. It is drawn anew for the backward, and not kept."""
    arguments = call.arguments
    if arguments["keep_prob"] == 1 or arguments.get("dropout_mask") is not None:
        return 0
    _, columns, _, queries = _attention_sizes(call)
    if sequences := len(arguments.get("actual_seq_kvlen") or ()):
        columns = math.ceil(columns / sequences)
    return queries * columns // 8


def attention(call: WorkspaceCall) -> int:
    """Each core has two blocks of scores and four of outputs, in float32."""
    rows, columns, width, _ = _attention_sizes(call)
    blocks_of_scores = 4 if call.arguments["query"].itemsize == _FLOAT32 else 2
    of_a_core = min(rows, 128) * (blocks_of_scores * min(columns, 1024) + 4 * width) * _FLOAT32
    return of_ascend_c(call) + call.vector_cores * of_a_core + _dropout_mask(call)


def attention_backward(call: WorkspaceCall) -> int:
    """The gradients are summed in float32, and each core has two blocks of scores."""
    rows, columns, _, queries = _attention_sizes(call)
    gradients = sum(tensor.numel() for tensor in call.tensors("query", "key", "value"))
    scores = call.vector_cores * 2 * min(rows, 512) * min(columns, 512)
    own = (gradients + 8 * queries + scores) * _FLOAT32
    return _MATMUL_SYSTEM + own + packing(call) + _dropout_mask(call)
