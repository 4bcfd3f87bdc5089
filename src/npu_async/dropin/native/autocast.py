"""Autocast on the device: which ops run in which precision."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from npu_async.dropin.native.load import native

_LOW_PRECISION = """
    _convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d.input
    conv_transpose3d.input convolution prelu addmm addmv addr matmul einsum mm mv linear addbmm
    baddbmm bmm chain_matmul linalg_multi_dot linalg_vecdot lstm_cell gru_cell rnn_tanh_cell
    rnn_relu_cell _thnn_fused_lstm_cell _thnn_fused_gru_cell scaled_dot_product_attention
"""
_FLOAT32 = """
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow.Tensor_Scalar
    pow.Tensor_Tensor pow.Scalar softplus layer_norm native_layer_norm group_norm frobenius_norm.dim
    nuclear_norm nuclear_norm.dim cosine_similarity poisson_nll_loss cosine_embedding_loss nll_loss
    nll_loss2d hinge_embedding_loss kl_div l1_loss smooth_l1_loss huber_loss mse_loss
    margin_ranking_loss multilabel_margin_loss soft_margin_loss triplet_margin_loss
    multi_margin_loss binary_cross_entropy_with_logits dist pdist cdist renorm logsumexp norm.Scalar
    norm.ScalarOpt_dim
"""
_FLOAT32_UNLESS_GIVEN = """
    prod prod.dim_int softmax.int log_softmax.int cumprod cumsum sum sum.dim_IntList
    linalg_vector_norm linalg_matrix_norm linalg_matrix_norm.str_ord
"""
_WIDEST = "addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put tensordot scatter_add"
_KEY = "AutocastPrivateUse1"
_WITHOUT_AUTOCAST = torch._C.DispatchKeySet(torch._C._dispatch_key_parse(_KEY))
_aten = torch.library.Library("aten", "IMPL")
_everything = torch.library.Library("_", "IMPL")

Policy = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


def _is_castable(value: object) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.device.type == "npu"
        and value.is_floating_point()
        and value.dtype is not torch.float64
    )


def _cast(dtype: torch.dtype, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    cast = functools.partial(native.cached_cast, dtype)
    args, kwargs = tree_map_only(_is_castable, cast, (args, kwargs))
    return op(*args, **kwargs)


def _low_precision(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _cast(torch.get_autocast_dtype("npu"), op, args, kwargs)


def _widest(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    dtypes = {each.dtype for each in tree_leaves(args) if _is_castable(each)}
    wide = torch.float32 in dtypes
    return _cast(torch.float32, op, args, kwargs) if wide else _low_precision(op, args, kwargs)


def _float32_unless_given(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given = any(isinstance(each, torch.dtype) for each in (*args, *kwargs.values()))
    if not given and _is_castable(args[0]):
        kwargs = {**kwargs, "dtype": torch.float32}
    return op(*args, **kwargs)


def _banned(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    raise RuntimeError(
        "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast. "
        "Use binary_cross_entropy_with_logits or BCEWithLogitsLoss, with no sigmoid before it."
    )


def _kernel(name: str, policy: Policy) -> Callable[..., Any]:
    base, _, overload = name.partition(".")

    def run(*args: Any, **kwargs: Any) -> Any:
        op = getattr(getattr(torch.ops.aten, base), overload or "default")
        with torch._C._ExcludeDispatchKeyGuard(_WITHOUT_AUTOCAST):
            return policy(op, args, kwargs)

    return run


def register_autocast() -> None:
    _everything.fallback(torch.library.fallthrough_kernel, _KEY)
    policies: dict[str, Policy] = {
        _LOW_PRECISION: _low_precision,
        _FLOAT32: functools.partial(_cast, torch.float32),
        _FLOAT32_UNLESS_GIVEN: _float32_unless_given,
        _WIDEST: _widest,
        "binary_cross_entropy": _banned,
    }
    for names, policy in policies.items():
        for name in names.split():
            _aten.impl(name, _kernel(name, policy), _KEY)
