"""The sharding rules that torch_npu has, as far as their ops are emulated.

A fused operator that is in neither table takes no DTensor, as on hardware.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from npu_async.ops.sharding import matmul_rules
from npu_async.ops.sharding.ways import REPLICATED, Rule, Way, alike


def _keeping_cuts(tensor: Any, below: int, names: str, results: int = 1) -> Iterator[Way]:
    """Yield the ways that keep the tensor's cuts of the dimensions below one, and make no other."""
    yield REPLICATED
    for placement in dict.fromkeys(tensor.placements):
        if placement.is_shard() and placement.dim < below:
            yield alike(placement, names, results)


def _pointwise(self: Any, **_: Any) -> Iterator[Way]:
    return _keeping_cuts(self, self.ndim, "self grad")


def _cast(self: Any, **_: Any) -> Iterator[Way]:
    yield from _pointwise(self)
    yield from (alike(placement, "self") for placement in self.placements if placement.is_partial())


def _rms_norm(self: Any, gamma: Any, **_: Any) -> Iterator[Way]:
    return _keeping_cuts(self, self.ndim - gamma.ndim, "self", results=2)


def _rms_norm_backward(self: Any, gamma: Any, **_: Any) -> Iterator[Way]:
    for way in _keeping_cuts(self, self.ndim - gamma.ndim, "dy self rstd"):
        yield way if way is REPLICATED else way._replace(results=[*way.results, Partial()])


def _add_rms_norm(x1: Any, gamma: Any, **_: Any) -> Iterator[Way]:
    return _keeping_cuts(x1, x1.ndim - gamma.ndim, "x1 x2", results=3)


def _rotary_mul(self: Any, r1: Any, rotate: Any = None, **_: Any) -> Iterator[Way]:
    """Yield the ways of the operator and of its backward, which has the factors' gradients too."""
    if rotate is not None:
        raise NotImplementedError("npu_rotary_mul takes no `rotate` with DTensors")
    yield REPLICATED
    for dim in range(self.ndim - 1):
        cut, own = Shard(dim), dim - self.ndim + r1.ndim
        is_broadcast = own < 0 or r1.shape[own] == 1
        factor: Placement = Replicate() if is_broadcast else Shard(own)
        gradient: Placement = Partial() if is_broadcast else factor
        yield Way({"grad": cut, "self": cut, "r1": factor, "r2": factor}, [cut, gradient, gradient])


def _swiglu(self: Any, dim: int, **_: Any) -> Iterator[Way]:
    yield REPLICATED
    for other in range(self.ndim):
        if other != dim % self.ndim:
            yield alike(Shard(other), "self grad_output")


def repeat_interleave(input: Any, dim: int | None) -> Iterator[Way]:
    """Yield its ways. With no `dim` the result is flat, and so only the rows can be cut."""
    yield REPLICATED
    for cut in range(min(input.ndim, 1) if dim is None else input.ndim):
        yield alike(Shard(cut), "input")


def _moe_permutation(**_: Any) -> Iterator[Way]:
    """Yield the ways to move tokens, in which only the tokens' width can be cut."""
    yield REPLICATED
    yield alike(Shard(1), "tokens permuted_tokens grad_permuted_tokens")


def _moe_unpermute_grad(**_: Any) -> Iterator[Way]:
    yield REPLICATED
    way = alike(Shard(1), "permuted_tokens grad_unpermuted_tokens")
    yield way._replace(results=[Shard(1), Partial()])


def _cross_entropy(target: Any, weight: Any, reduction: str, **_: Any) -> Iterator[Way]:
    """Yield its ways. As upstream, a mean of the ranks' means is blind to ignored targets."""
    yield REPLICATED
    rows = {"input": Shard(0), "target": Shard(0)}
    cuts = [dim for dim, placement in enumerate(target.placements) if placement.is_shard()]
    is_even = target.shape[0] % math.prod(map(target.device_mesh.size, cuts)) == 0
    if reduction == "none":
        yield Way(rows, [Shard(0), Shard(0)])
    elif reduction == "sum":
        yield Way(rows, [Partial(), Shard(0)])
    elif weight is None and is_even:
        yield Way(rows, [Partial("avg"), Shard(0)])


def _cross_entropy_backward(reduction: str, **_: Any) -> Iterator[Way]:
    yield REPLICATED
    if reduction == "none":
        yield alike(Shard(0), "grad_loss log_prob target")
    elif reduction == "sum":
        yield alike(Shard(0), "log_prob target")


_ONLY_UNCUT = "pse padding_mask prefix actual_seq_qlen actual_seq_kvlen sink dropout_mask".split()


def attention(
    input_layout: str, atten_mask: Any, keep_prob: float, is_backward: bool = False, **others: Any
) -> Iterator[Way]:
    """Yield the ways to cut attention by its batch or by its heads."""
    yield REPLICATED
    if keep_prob < 1 or any(others.get(name) is not None for name in _ONLY_UNCUT):
        return
    for among_scores, letter in enumerate("BN"):
        if letter not in input_layout.upper():
            continue
        cut, of_scores = Shard(input_layout.upper().index(letter)), Shard(among_scores)
        arguments = dict.fromkeys(("query", "key", "value", "dy", "attention_in"), cut)
        arguments |= dict.fromkeys(("softmax_max", "softmax_sum"), of_scores)
        if atten_mask is not None and atten_mask.ndim == 4 and atten_mask.shape[among_scores] > 1:
            arguments["atten_mask"] = of_scores
        yield Way(arguments, [cut] * 3 if is_backward else [cut, of_scores, of_scores])


_attention_backward = functools.partial(attention, is_backward=True)

# DTensor applies these itself, so a program can replace them or add to them.
RULES: dict[str, Rule] = {
    "npu_dtype_cast": _cast,
    "_npu_dtype_cast": _cast,
    "fast_gelu": _pointwise,
    "npu_fast_gelu": _pointwise,
    "npu_fast_gelu_backward": _pointwise,
    "npu_rms_norm": _rms_norm,
    "npu_rms_norm_backward": _rms_norm_backward,
    "npu_add_rms_norm": _add_rms_norm,
    "npu_rotary_mul": _rotary_mul,
    "npu_rotary_mul_backward": _rotary_mul,
    "npu_swiglu": _swiglu,
    "npu_swiglu_backward": _swiglu,
    "npu_moe_token_permute": _moe_permutation,
    "npu_moe_token_permute_grad": _moe_permutation,
    "npu_moe_token_unpermute": _moe_permutation,
    "npu_moe_token_unpermute_grad": _moe_unpermute_grad,
    "npu_cross_entropy_loss": _cross_entropy,
    "npu_cross_entropy_loss_backward": _cross_entropy_backward,
    "npu_grouped_matmul_add_": matmul_rules.grouped_matmul_add,
}

# DTensor cannot apply these, since it moves no keyword argument and knows no collective in an op.
OWN_RULES: dict[str, Rule] = {
    "npu_fusion_attention": attention,
    "npu_fusion_attention_v3": attention,
    "npu_fusion_attention_grad": _attention_backward,
    "npu_fusion_attention_grad_v3": _attention_backward,
    "npu_grouped_matmul": matmul_rules.grouped_matmul,
    "npu_grouped_matmul.List": matmul_rules.grouped_matmul,
    "npu_all_gather_base_mm": matmul_rules.all_gather_matmul,
    "npu_mm_reduce_scatter_base": matmul_rules.matmul_reduce_scatter,
}
