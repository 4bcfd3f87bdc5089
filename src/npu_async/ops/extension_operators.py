"""The operators that a compiled extension adds to `torch.ops` as it is imported.

These are vllm-ascend's, in `_C_ascend`. Most are its own builds of operators of torch_npu.
"""

import functools
from typing import Any

from torch import Tensor

from npu_async.ops import costs, moe_gating, moe_routing, norms
from npu_async.ops.declare import need, operator

_of_vllm = functools.partial(operator, library="_C_ascend")


@_of_vllm(
    "npu_add_rms_norm_bias(Tensor x1, Tensor x2, Tensor gamma, Tensor? beta=None, "
    "float epsilon=1e-06) -> (Tensor y, Tensor rstd, Tensor x)",
    cost=costs.norm,
)
def npu_add_rms_norm_bias(
    x1: Tensor, x2: Tensor, gamma: Tensor, beta: Tensor | None, epsilon: float
) -> tuple[Tensor, ...]:
    """Return what `npu_add_rms_norm` does, with `beta` added to the norm."""
    need(beta is None or beta.shape == gamma.shape, "beta and gamma differ in shape")
    return norms.add_rms_norm(x1, x2, gamma, beta, epsilon)


@_of_vllm(
    "npu_gemma_rms_norm(Tensor x, Tensor gamma, float epsilon=1e-06) -> (Tensor y, Tensor rstd)",
    on_host=True,
)
def npu_gemma_rms_norm(x: Tensor, gamma: Tensor, epsilon: float) -> Any:
    return norms.npu_gemma_rms_norm(x, gamma, epsilon)


@_of_vllm(
    "moe_gating_top_k(Tensor x, int k, int k_group, int group_count, int group_select_mode, "
    "int renorm, int norm_type, bool out_flag, float routed_scaling_factor, float eps, "
    "Tensor? bias_opt=None) -> (Tensor y, Tensor expert_idx, Tensor out)",
    on_host=True,
)
def moe_gating_top_k(x: Tensor, bias_opt: Tensor | None, **same: Any) -> Any:
    return moe_gating.npu_moe_gating_top_k(x, bias=bias_opt, **same)


@_of_vllm(
    "npu_moe_init_routing_custom(Tensor x, Tensor expert_idx, *, Tensor? scale=None, "
    "Tensor? offset=None, int active_num=-1, int expert_capacity=-1, int expert_num=-1, "
    "int drop_pad_mode=0, int expert_tokens_num_type=0, bool expert_tokens_num_flag=False, "
    "int quant_mode=0, int[2] active_expert_range=[], int row_idx_type=0) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    on_host=True,
)
def npu_moe_init_routing_custom(**same: Any) -> Any:
    return moe_routing.npu_moe_init_routing_v2(**same)
