"""C++ extensions that need CANN to compile, by the name that they are built under.

Each maps its functions' names to Python ones, which take the same arguments in the same order.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from npu_async.ops import (
    attention_operators,
    cube_costs,
    grouped_matmul,
    grouped_products,
    matmul,
    moe_permute,
    workspaces,
)
from npu_async.ops.activations import npu_swiglu
from npu_async.ops.collective_matmul import Communicator, launch_matmul
from npu_async.ops.declare import kernel, need
from npu_async.ops.grouped_products import SPLIT_INNER, SPLIT_ROWS
from npu_async.ops.norms import npu_rms_norm
from npu_async.ops.optimizers import adam_w
from npu_async.ops.rotary import rotary_position_embedding

Functions = dict[str, Callable[..., Any]]

_ATTENTION_OPTIONS = """
    prefix actual_seq_qlen actual_seq_kvlen sparse_mode gen_mask_parallel sync pse_type
    q_start_idx kv_start_idx
"""
_ATTENTION = f"""
    query key value head_num input_layout pse padding_mask atten_mask scale keep_prob pre_tokens
    next_tokens inner_precise {_ATTENTION_OPTIONS}
"""
_ATTENTION_GRAD = f"""
    query key value dy head_num input_layout pse padding_mask atten_mask softmax_max softmax_sum
    softmax_in attention_in scale_value keep_prob pre_tokens next_tokens inner_precise seed offset
    numels {_ATTENTION_OPTIONS}
"""
_RING_UPDATE = """
    prev_attn_out prev_softmax_max prev_softmax_sum cur_attn_out cur_softmax_max cur_softmax_sum
    actual_seq_qlen input_layout
"""


class Device(Protocol):
    """What some extensions need beyond arithmetic."""

    def neighbours(self, size: int) -> Communicator:
        """Return the communicator of the `size` consecutive ranks that include this one."""

    def point_into(self, tensor: Tensor, lender: Tensor, offset: int) -> None:
        """Make `tensor`'s storage a part of `lender`'s, from this many of its own elements on."""


def _positional(function: Callable[..., Any], names: str, results: int) -> Callable[..., Any]:
    """Wrap an operator to take the named arguments by position, and to return its first results."""
    return lambda *args: function(**dict(zip(names.split(), args, strict=False)))[:results]


def _rotary(x: Tensor, cos: Tensor, sin: Tensor, mode: int) -> Any:
    """Apply the rotary embedding, with its mode given as a number."""
    need(x.dim() == 4, f"x should have 4 dimensions, not {x.dim()}")
    need(mode in (0, 1), f"mode should be 0 (half) or 1 (interleave), not {mode}")
    named_mode = "interleave" if mode else "half"
    return rotary_position_embedding(x=x, r1=cos, r2=sin, mode=named_mode, rotate=None)[0]


_grouped = kernel(
    "npu_gmm",
    grouped_products.grouped_matmul,
    workspace=workspaces.grouped_matmul,
    cost=cube_costs.grouped_matmul,
)


def _gmm(x: Any, weight: Any, bias: Any, groups: Any, group_type: Any, list_type: Any) -> Any:
    """Launch a grouped matmul whose results are joined into one tensor."""
    options = {"group_list": groups, "group_type": group_type, "group_list_type": list_type}
    return _grouped(x=x, weight=weight, bias=bias, split_item=3, **options)


def _gmm_backward_fusion(grad: Any, weight: Any, groups: Any, list_type: Any) -> Any:
    """Return the gradient of a grouped matmul's input, and none for its weight or bias."""
    transposed = [matrix.mT for matrix in weight]
    return _gmm(grad, transposed, None, groups, SPLIT_ROWS, list_type), [], []


def _gmm_backward(grad: Any, x: Any, weight: Any, groups: Any, list_type: Any) -> Any:
    """Return the gradients of a grouped matmul's input and weight, and none for its bias."""
    of_weight = _gmm([part.mT for part in x], grad, None, groups, SPLIT_INNER, list_type)
    of_x = _gmm_backward_fusion(grad, weight, groups, list_type)[0]
    return of_x, [of_weight[0].view(weight[0].shape)], []


_matmul_add = kernel(
    "npu_matmul_add_fp32",
    matmul.add_product,
    writes=["total"],
    cost=cube_costs.matmul("x", "weight", transposes="x"),
)


def _adam_w_at_step(step: Tensor, beta1: float, beta2: float, **arguments: Any) -> None:
    """Take an AdamW step given by its number, and keep AMSGrad's largest variance up to date."""
    powers: dict[str, Any] = {
        "beta1_power": beta1 ** (step - 1),
        "beta2_power": beta2 ** (step - 1),
    }
    variance = adam_w(**powers, beta1=beta1, beta2=beta2, **arguments)[2]
    if (largest := arguments["max_grad_norm"]) is not None:
        torch.maximum(largest, variance, out=largest)


_adam_w = kernel("npu_apply_fused_adamw_v2", _adam_w_at_step, writes=["out", "max_grad_norm"])


def _fused_adam_w(param: Tensor, grad: Tensor, mean: Tensor, variance: Tensor, *rest: Any) -> None:
    """Launch an AdamW step from the extension's positional arguments."""
    largest, step, *values = rest
    names = "lr beta1 beta2 weight_decay epsilon amsgrad maximize".split()
    options = dict(zip(names, values, strict=True))
    options |= {"max_grad_norm": largest if options["amsgrad"] else None, "step": step.reshape(())}
    _adam_w(out=[param.detach(), mean, variance], grad=grad, **options)


def _overlapped_matmuls(device: Device) -> Functions:
    """Return the matmuls that overlap with a collective, each of which writes to `output`."""

    def multiplied(x1: Tensor, x2: Tensor, collective: str | None = None, size: int = 1) -> Tensor:
        """Multiply two matrices. The second is transposed if only then it fits."""
        fitting = x2 if x1.shape[1] == len(x2) else x2.T
        return launch_matmul(x1, fitting, None, collective, size).detach()

    def write_result(output: Tensor, result: Tensor, bias: Tensor | None) -> None:
        """Write the result, plus any bias, to `output`."""
        output.detach().copy_((result if bias is None else result + bias.detach()).view_as(output))

    def pure(x1: Tensor, x2: Tensor, bias: Any, output: Tensor, *_: object) -> None:
        write_result(output, multiplied(x1, x2), bias)

    def all_reduce(
        x1: Tensor, x2: Tensor, bias: Any, output: Tensor, _rank: int, size: int, *_: object
    ) -> None:
        result = multiplied(x1, x2, "allreduce", size)
        device.neighbours(size).all_reduce(result)
        write_result(output, result, bias)

    def reduce_scatter(
        x1: Tensor, x2: Tensor, bias: Any, output: Tensor, _rank: int, size: int, *_: object
    ) -> None:
        result = torch.empty_like(output)
        device.neighbours(size).reduce_scatter(result, multiplied(x1, x2, "reduce_scatter", size))
        write_result(output, result, bias)

    def all_gather_v2(x1: Tensor, x2: Tensor, bias: Any, output: Tensor, *rest: Any) -> None:
        gathered, _, size, _ = rest
        device.neighbours(size).all_gather(gathered.detach(), x1.detach().contiguous())
        rows = gathered.view(-1, x1.shape[1])
        write_result(output, multiplied(rows, x2, "allgather", size), bias)

    def all_gather(
        x1: Tensor, x2: Tensor, bias: Any, output: Tensor, rank: int, size: int, domain: object
    ) -> None:
        gathered = x1.new_empty(size * len(x1), x1.shape[1])
        all_gather_v2(x1, x2, bias, output, gathered, rank, size, domain)

    return {
        "pure_matmul": pure,
        "matmul_all_reduce": all_reduce,
        "matmul_reduce_scatter": reduce_scatter,
        "all_gather_matmul": all_gather,
        "all_gather_matmul_v2": all_gather_v2,
    }


def extensions(device: Device) -> dict[str, Functions]:
    """Return the functions of each extension, by the extension's name and their own."""
    grouped: Functions = {
        "npu_gmm": _gmm,
        "npu_gmm_backward": _gmm_backward,
        "npu_gmm_backward_fusion": _gmm_backward_fusion,
    }
    named_after_their_function: Functions = {
        "npu_rotary_position_embedding": _rotary,
        "npu_moe_token_permute": moe_permute.npu_moe_token_permute,
        "npu_moe_token_unpermute": moe_permute.npu_moe_token_unpermute,
        "npu_ring_attention_update": _positional(
            attention_operators.npu_ring_attention_update, _RING_UPDATE, 3
        ),
        "npu_matmul_add_fp32": lambda x, weight, total: _matmul_add(
            x=x.detach(), weight=weight.detach(), total=total
        ),
        "npu_groupmatmul_add_fp32": lambda x, weight, groups, total: grouped_matmul.add_in_place(
            self=total, x=x.detach(), weight=weight.detach(), group_list=groups
        )[0],
        "rms_norm": lambda x, gamma, epsilon=1e-6: npu_rms_norm(x, gamma, epsilon)[0],
        "npu_apply_fused_adamw_v2": _fused_adam_w,
        "swiglu": npu_swiglu,
    }
    return {name: {name: function} for name, function in named_after_their_function.items()} | {
        "algorithm": {"reuse_data_ptr": lambda *args: device.point_into(*args)},
        "grouped_matmul": grouped,
        "grouped_matmul_v2": grouped,
        "fusion_attention_v2": {
            "npu_fusion_attention_v2": _positional(
                attention_operators.npu_fusion_attention_v2, _ATTENTION, 7
            ),
            "npu_fusion_attention_grad_v2": _positional(
                attention_operators.npu_fusion_attention_grad_v2, _ATTENTION_GRAD, 4
            ),
        },
        "lcal": _overlapped_matmuls(device),
    }
