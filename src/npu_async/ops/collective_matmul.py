"""Matmuls fused with a collective. Each takes a communicator in place of its name, `hcom`."""

import math
from typing import Any, Protocol

import torch
from torch import Tensor

from npu_async.ops import cube_costs, integers, workspaces
from npu_async.ops.costs import FusedCollective, with_collective
from npu_async.ops.declare import kernel, need, note, operator
from npu_async.ops.dtypes import HALF, need_dims, need_dtypes, need_shape
from npu_async.ops.matmul import check_product

_WORLD_SIZES = (2, 4, 8, 16, 32)
_TERMS = range(256, 65535)
_CHECKED = "reduce_op comm_turn comm_mode gather_index"
_LAST_OPTIONS = "int comm_turn=0, ScalarType? output_dtype=None, str? comm_mode=None"


class Communicator(Protocol):
    """The collectives of one group.

    Each is ordered on the caller's stream, and sums if it reduces.
    """

    size: int

    def all_gather(self, output: Tensor, input: Tensor) -> None: ...

    def reduce_scatter(self, output: Tensor, input: Tensor) -> None: ...

    def all_reduce(self, tensor: Tensor) -> None: ...

    def all_to_all(
        self, output: Tensor, input: Tensor, output_rows: list[int], input_rows: list[int]
    ) -> None: ...


def _matmul(
    x1: Tensor,
    x2: Tensor,
    bias: Tensor | None,
    beside: object,
    dtype: torch.dtype,
    scale: Tensor | None = None,
    offset: Tensor | None = None,
    of_tokens: Tensor | None = None,
) -> Tensor:
    """Multiply two matrices and add the bias. Integers are scaled.

    As on hardware, floats have the very bits of `torch.matmul`.
    """
    if scale is not None and x1.is_floating_point():
        x2 = integers.dequantized(x2, scale, offset).to(dtype)
    elif scale is not None:
        return integers.scaled(integers.exact_product(x1, x2), scale, of_tokens, bias).to(dtype)
    check_product(x1, x2, bias)
    return x1 @ x2 if bias is None else (x1 @ x2 + bias).to(dtype)


_matmul_kernel = kernel(
    "matmul_with_collective",
    _matmul,
    workspace=workspaces.grouped_matmul,
    cost=with_collective(cube_costs.matmul("x1", "x2")),
)


def launch_matmul(
    x1: Tensor,
    x2: Tensor,
    bias: Tensor | None,
    collective: str | None = None,
    ranks: int = 1,
    dtype: torch.dtype | None = None,
    **scales: Tensor | None,
) -> Tensor:
    """Launch a matmul. It runs after or before its collective here, but beside that on hardware."""
    beside, dtype = None, dtype or x1.dtype
    if collective is not None:
        is_before = collective == "allgather"
        row = x1.shape[-1] * x1.itemsize if is_before else x2.shape[-1] * dtype.itemsize
        beside = FusedCollective(collective, ranks, math.prod(x1.shape[:-1]) * row)
    results: list[Tensor] = _matmul_kernel(
        x1=x1, x2=x2, bias=bias, beside=beside, dtype=dtype, **scales
    )
    return results[0]


def _check_matmul(
    x1: Tensor, x2: Tensor, bias: Tensor | None, comm_turn: int, reduce_op: str = "sum", **_: object
) -> None:
    """Refuse bad matrices before the collective, so that a bad call reaches no peer."""
    if x1.dtype != torch.int8:
        need_dtypes(HALF, x1)
    text = f"The K-axis in the two inputs of Matmul must be equal: {x1.shape[-1]} and {len(x2)}"
    need(x2.dim() == 2 and x1.shape[-1] == len(x2), text)
    need(not workspaces.is_transposed(x1), "The x1 should not be transposed")
    need_dtypes((x1.dtype,) if x1.is_floating_point() else (torch.int32, *HALF), bias)
    need_shape("bias", bias, x2.shape[1:])
    need(reduce_op == "sum", f"reduce_op should be sum, not {reduce_op!r}")
    need(comm_turn == 0, f"comm_turn should be 0, not {comm_turn}")


def _check_split(
    self: Tensor,
    x2: Tensor,
    hcom: Communicator,
    world_size: int,
    x1_scale: Tensor | None,
    x2_scale: Tensor | None,
    comm_mode: str | None,
    gather_index: int = 0,
    **same: Any,
) -> None:
    """Refuse a call of an operator whose rows are split among the communicator's ranks."""
    text = f"world_size should be in {list(_WORLD_SIZES)}, but the actual value is {world_size}"
    need(world_size in _WORLD_SIZES, text)
    need(world_size == hcom.size, f"world_size is {world_size}, but hcom has {hcom.size} ranks")
    need(self.dim() == 2, f"Both inputs of mm are required to be 2D, but one is {self.dim()}D")
    need(gather_index == 0, f"gather_index should be 0, not {gather_index}")
    need(comm_mode in (None, "ai_cpu", "aiv"), f"comm_mode should be ai_cpu or aiv: {comm_mode}")
    _check_matmul(self, x2, **same)
    need(self.dtype == x2.dtype, f"the matrices are of {self.dtype} and {x2.dtype}")
    if x2_scale is not None:
        need(comm_mode == "aiv", "When comm_mode is ai_cpu, quantization not supported.")
    if self.dtype == torch.int8:
        need(x2_scale is not None, "int8 needs x2_scale")
        need_dtypes((torch.float32,), x1_scale)
        need_dtypes((torch.float32, torch.int64), x2_scale)
        need_shape("x1_scale", x1_scale, (len(self), 1), (len(self),))
        need_shape("x2_scale", x2_scale, (1, x2.shape[1]), x2.shape[1:])
    else:
        need(x2_scale is None, "x2_scale is for matrices of int8")
    text = f"The k-axis should be in range[{_TERMS.start}, {_TERMS.stop}), but it is {len(x2)}"
    need(len(x2) < _TERMS.stop, text)
    if len(x2) < _TERMS.start:
        note(f"was given a k-axis of less than {_TERMS.start}, which hardware refuses")
    if same["bias"] is not None:
        note("was given a bias, and hardware supports only one of zeros")


def _dtype_of_result(x1: Tensor, scale: Tensor | None, asked: torch.dtype | None) -> torch.dtype:
    if scale is None:
        return x1.dtype
    dtype = torch.float16 if scale.dtype == torch.int64 else asked or torch.bfloat16
    need(dtype in HALF, f"int8 cannot give {dtype}")
    return dtype


def _gathered(rows: Tensor, hcom: Communicator) -> Tensor:
    gathered = rows.new_empty(hcom.size * len(rows), rows.shape[1])
    hcom.all_gather(gathered, rows.detach().contiguous())
    return gathered


def _gathered_with_scales(rows: Tensor, scales: Tensor, hcom: Communicator) -> tuple[Tensor, ...]:
    """Gather rows of int8 and their scales side by side, since it is one collective on hardware."""
    as_bytes = scales.detach().reshape(-1).contiguous().view(torch.int8).view(len(rows), 4)
    gathered, width = _gathered(torch.cat([rows, as_bytes], 1), hcom), rows.shape[1]
    of_tokens = gathered[:, width:].clone(memory_format=torch.contiguous_format)
    return gathered[:, :width].contiguous(), of_tokens.view(torch.float32)


@operator(
    "npu_all_gather_base_mm(Tensor self, Tensor x2, str hcom, int world_size, *, "
    "Tensor? bias=None, Tensor? x1_scale=None, Tensor? x2_scale=None, int gather_index=0, "
    f"bool gather_output=True, {_LAST_OPTIONS}) -> (Tensor, Tensor)",
    ignores=_CHECKED,
    on_host=True,
    check=_check_split,
)
def npu_all_gather_base_mm(
    self: Tensor,
    x2: Tensor,
    hcom: Communicator,
    world_size: int,
    bias: Tensor | None,
    x1_scale: Tensor | None,
    x2_scale: Tensor | None,
    gather_output: bool,
    output_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor]:
    """Gather all ranks' rows and multiply them. Return the product and, if wanted, the rows."""
    dtype = _dtype_of_result(self, x2_scale, output_dtype)
    if x1_scale is None or x2_scale is None:
        gathered, of_tokens = _gathered(self, hcom), None
    else:
        gathered, of_tokens = _gathered_with_scales(self, x1_scale, hcom)
    scales = {"scale": x2_scale, "of_tokens": of_tokens}
    output = launch_matmul(gathered, x2, bias, "allgather", world_size, dtype, **scales)
    return output, gathered if gather_output else self.new_empty(0)


@operator(
    "npu_mm_reduce_scatter_base(Tensor self, Tensor x2, str hcom, int world_size, *, "
    "str reduce_op='sum', Tensor? bias=None, Tensor? x1_scale=None, Tensor? x2_scale=None, "
    f"{_LAST_OPTIONS}) -> Tensor",
    ignores=_CHECKED,
    on_host=True,
    check=_check_split,
)
def npu_mm_reduce_scatter_base(
    self: Tensor,
    x2: Tensor,
    hcom: Communicator,
    world_size: int,
    bias: Tensor | None,
    x1_scale: Tensor | None,
    x2_scale: Tensor | None,
    output_dtype: torch.dtype | None,
) -> Tensor:
    """Multiply, and return this rank's rows of the sum of all ranks' products."""
    text = f"The M-axis in input of Matmul should be divisible by world_size, but is {len(self)}"
    need(len(self) % world_size == 0, text)
    dtype = _dtype_of_result(self, x2_scale, output_dtype)
    output = self.new_empty(len(self) // world_size, x2.shape[1], dtype=dtype)
    scales = {"scale": x2_scale, "of_tokens": None if x1_scale is None else x1_scale.view(-1, 1)}
    product = launch_matmul(self, x2, bias, "reduce_scatter", world_size, dtype, **scales)
    hcom.reduce_scatter(output, product.detach())
    return output


def _dtype_of_sum(x1: Tensor, dequant_scale: Tensor | None) -> torch.dtype:
    if dequant_scale is None:
        return x1.dtype
    return torch.bfloat16 if dequant_scale.dtype == torch.bfloat16 else torch.float16


def _check_all_reduce(
    x1: Tensor,
    x2: Tensor,
    x3: Tensor | None,
    antiquant_scale: Tensor | None,
    antiquant_offset: Tensor | None,
    dequant_scale: Tensor | None,
    pertoken_scale: Tensor | None,
    **same: Any,
) -> None:
    need_dims("x1", x1, 2, 3)
    _check_matmul(x1, x2, **same)
    need(x2.dtype in (x1.dtype, torch.int8), f"the matrices are of {x1.dtype} and {x2.dtype}")
    is_quantized, columns = x1.dtype == torch.int8, x2.shape[1]
    text = "dequant_scale is needed for two matrices of int8, and is only for those"
    need((dequant_scale is not None) == is_quantized, text)
    text = "antiquant_scale is needed if x2 alone is of int8, and is only for that"
    need((antiquant_scale is not None) == (x1.dtype != x2.dtype), text)
    for name, scale in (("antiquant_scale", antiquant_scale), ("dequant_scale", dequant_scale)):
        need_shape(name, scale, [1], [columns], [1, columns])
    if antiquant_offset is not None:
        fits = antiquant_scale is not None and antiquant_scale.shape == antiquant_offset.shape
        need(fits, "antiquant_offset needs an antiquant_scale of its shape")
    need_dtypes((x1.dtype,), antiquant_scale, antiquant_offset)
    need(pertoken_scale is None or is_quantized, "pertoken_scale needs dequant_scale")
    to_float16 = integers.PACKED_SCALES if pertoken_scale is None else (torch.float32,)
    need_dtypes((*to_float16, torch.bfloat16), dequant_scale)
    need_dtypes((torch.float32,), pertoken_scale)
    need_shape("pertoken_scale", pertoken_scale, [math.prod(x1.shape[:-1])])
    need_dtypes((_dtype_of_sum(x1, dequant_scale),), x3)
    need_shape("x3", x3, (*x1.shape[:-1], columns))


@operator(
    "npu_mm_all_reduce_base(Tensor x1, Tensor x2, str hcom, *, str reduce_op='sum', "
    "Tensor? bias=None, Tensor? antiquant_scale=None, Tensor? antiquant_offset=None, "
    "Tensor? x3=None, Tensor? dequant_scale=None, Tensor? pertoken_scale=None, "
    "Tensor? comm_quant_scale_1=None, Tensor? comm_quant_scale_2=None, "
    "int antiquant_group_size=0, int comm_turn=0, int[]? group_sizes=None, int? y_dtype=None, "
    "int? x1_dtype=None, int? x2_dtype=None, int? dequant_scale_dtype=None, "
    "int? pertoken_scale_dtype=None, int comm_quant_mode=0, str? comm_mode=None) -> Tensor",
    ignores=_CHECKED,
    on_host=True,
    check=_check_all_reduce,
)
def npu_mm_all_reduce_base(
    x1: Tensor,
    x2: Tensor,
    hcom: Communicator,
    bias: Tensor | None,
    antiquant_scale: Tensor | None,
    antiquant_offset: Tensor | None,
    x3: Tensor | None,
    dequant_scale: Tensor | None,
    pertoken_scale: Tensor | None,
) -> Tensor:
    """Multiply, add `x3`, and return the sum of that over all ranks."""
    scales = {
        "scale": antiquant_scale if dequant_scale is None else dequant_scale,
        "offset": antiquant_offset,
        "of_tokens": None if pertoken_scale is None else pertoken_scale.view(*x1.shape[:-1], 1),
    }
    dtype = _dtype_of_sum(x1, dequant_scale)
    output = launch_matmul(x1, x2, bias, "allreduce", hcom.size, dtype, **scales).detach()
    hcom.all_reduce(output if x3 is None else output.add_(x3.detach()))
    return output
