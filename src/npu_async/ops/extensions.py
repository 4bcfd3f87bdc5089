"""C++ extensions that need CANN to compile, by the name that they are built under.

Each maps its functions' names to Python ones, which take the same arguments in the same order.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from npu_async.ops import attention_operators, matmul, moe_permute
from npu_async.ops.activations import npu_swiglu
from npu_async.ops.collective_matmul import Communicator, launch_matmul
from npu_async.ops.declare import kernel, need
from npu_async.ops.dtypes import need_dtypes
from npu_async.ops.norms import npu_rms_norm
from npu_async.ops.optimizers import adam_w
from npu_async.ops.rotary import npu_rotary_mul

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
        """Of the `size` consecutive ranks that include this one."""

    def point_into(self, tensor: Tensor, lender: Tensor, offset: int) -> None:
        """Makes `tensor`'s storage a part of `lender`'s, from this many of its own elements on."""


def _positional(function: Callable[..., Any], names: str, results: int) -> Callable[..., Any]:
    return lambda *args: function(**dict(zip(names.split(), args, strict=False)))[:results]


def _rotary(x: Tensor, cos: Tensor, sin: Tensor, mode: int) -> Any:
    need(x.dim() == 4, f"x should have 4 dimensions, not {x.dim()}")
    need(mode in (0, 1), f"mode should be 0 (half) or 1 (interleave), not {mode}")
    return npu_rotary_mul(x, cos, sin, "interleave" if mode else "half")


_grouped = kernel("npu_gmm", matmul.grouped_matmul)


def _gmm(x: Any, weight: Any, bias: Any, groups: Any, group_type: Any, list_type: Any) -> Any:
    options = {"group_list": groups, "group_type": group_type, "group_list_type": list_type}
    return _grouped(x=x, weight=weight, bias=bias, split_item=3, **options)


def _gmm_backward_fusion(grad: Any, weight: Any, groups: Any, list_type: Any) -> Any:
    return (
        _gmm(grad, [each.mT for each in weight], None, groups, matmul.SPLIT_ROWS, list_type),
        [],
        [],
    )


def _gmm_backward(grad: Any, x: Any, weight: Any, groups: Any, list_type: Any) -> Any:
    of_weight = _gmm([each.mT for each in x], grad, None, groups, matmul.SPLIT_INNER, list_type)
    of_x = _gmm_backward_fusion(grad, weight, groups, list_type)[0]
    return of_x, [of_weight[0].view(weight[0].shape)], []


def _add_product(x: Tensor, weight: Tensor, total: Tensor) -> Tensor:
    need_dtypes((torch.float32,), total)
    return total.add_(matmul.product(x.T, weight))


_matmul_add = kernel("npu_matmul_add_fp32", _add_product, writes=["total"])


def _adam_w_at_step(step: Tensor, beta1: float, beta2: float, **arguments: Any) -> None:
    powers: dict[str, Any] = {
        "beta1_power": beta1 ** (step - 1),
        "beta2_power": beta2 ** (step - 1),
    }
    variance = adam_w(**powers, beta1=beta1, beta2=beta2, **arguments)[2]
    if (largest := arguments["max_grad_norm"]) is not None:
        torch.maximum(largest, variance, out=largest)


_adam_w = kernel("npu_apply_fused_adamw_v2", _adam_w_at_step, writes=["out", "max_grad_norm"])


def _fused_adam_w(param: Tensor, grad: Tensor, mean: Tensor, variance: Tensor, *rest: Any) -> None:
    largest, step, *values = rest
    names = "lr beta1 beta2 weight_decay epsilon amsgrad maximize".split()
    options = dict(zip(names, values, strict=True))
    options |= {"max_grad_norm": largest if options["amsgrad"] else None, "step": step.reshape(())}
    _adam_w(out=[param.detach(), mean, variance], grad=grad, **options)


def _overlapped_matmuls(device: Device) -> Functions:
    """Each writes to `output`. The second matrix is transposed if only then it fits."""

    def multiplied(x1: Tensor, x2: Tensor, bias: Tensor | None = None) -> Tensor:
        return launch_matmul(x1, x2 if x1.shape[1] == len(x2) else x2.T, bias).detach()

    def finish(output: Tensor, result: Tensor, bias: Tensor | None) -> None:
        output.detach().copy_((result if bias is None else result + bias.detach()).view_as(output))

    def pure(x1: Tensor, x2: Tensor, bias: Any, output: Tensor, *_: object) -> None:
        finish(output, multiplied(x1, x2), bias)

    def all_reduce(x1: Tensor, x2: Tensor, bias: Any, output: Tensor, *ranks: Any) -> None:
        result = multiplied(x1, x2)
        device.neighbours(ranks[1]).all_reduce(result)
        finish(output, result, bias)

    def reduce_scatter(x1: Tensor, x2: Tensor, bias: Any, output: Tensor, *ranks: Any) -> None:
        result = torch.empty_like(output)
        device.neighbours(ranks[1]).reduce_scatter(result, multiplied(x1, x2))
        finish(output, result, bias)

    def all_gather_v2(x1: Tensor, x2: Tensor, bias: Any, output: Tensor, *rest: Any) -> None:
        gathered, _, size, _ = rest
        device.neighbours(size).all_gather(gathered.detach(), x1.detach().contiguous())
        pure(gathered.view(-1, x1.shape[1]), x2, bias, output)

    def all_gather(x1: Tensor, x2: Tensor, bias: Any, output: Tensor, *ranks: Any) -> None:
        all_gather_v2(x1, x2, bias, output, x1.new_empty(ranks[1] * len(x1), x1.shape[1]), *ranks)

    return {
        "pure_matmul": pure,
        "matmul_all_reduce": all_reduce,
        "matmul_reduce_scatter": reduce_scatter,
        "all_gather_matmul": all_gather,
        "all_gather_matmul_v2": all_gather_v2,
    }


def extensions(device: Device) -> dict[str, Functions]:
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
        "npu_groupmatmul_add_fp32": lambda x, weight, groups, total: matmul.npu_grouped_matmul_add_(
            total, x.detach(), weight.detach(), groups
        ),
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
