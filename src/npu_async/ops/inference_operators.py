"""The operators of attention for inference, and their forms for a captured graph.

A graph cannot allocate when it is updated, so those forms are given their results and workspace.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from npu_async.ops import inference_attention, workspaces
from npu_async.ops.costs import Cost, CostCall
from npu_async.ops.declare import kernel, need, operator
from npu_async.ops.dtypes import need_dtypes
from npu_async.ops.inference_attention import attend, attend_into
from npu_async.ops.inference_call import TAKEN, note_dtype, note_limits
from npu_async.ops.kernel import Arguments, Kernel, has_values
from npu_async.ops.workspaces import WorkspaceCall

_NAME = "npu_fused_infer_attention_score"
_ANY_NUMBER_OF_TOKENS = 2147483647
_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, *, Tensor? pse_shift=None, Tensor? atten_mask=None, "
    "SymInt[]? actual_seq_lengths=None, SymInt[]? actual_seq_lengths_kv=None, "
    "Tensor? dequant_scale1=None, Tensor? quant_scale1=None, Tensor? dequant_scale2=None, "
    "Tensor? quant_scale2=None, Tensor? quant_offset2=None, Tensor? antiquant_scale=None, "
    "Tensor? antiquant_offset=None, Tensor? key_antiquant_scale=None, "
    "Tensor? key_antiquant_offset=None, Tensor? value_antiquant_scale=None, "
    "Tensor? value_antiquant_offset=None, Tensor? block_table=None, "
    "Tensor? query_padding_size=None, Tensor? kv_padding_size=None, "
    "Tensor? key_shared_prefix=None, Tensor? value_shared_prefix=None, "
    "SymInt[]? actual_shared_prefix_len=None, Tensor? query_rope=None, Tensor? key_rope=None, "
    "Tensor? key_rope_antiquant_scale=None, int num_heads=1, float scale=1.0, "
    "int pre_tokens=2147483647, int next_tokens=2147483647, str input_layout='BSH', "
    "int num_key_value_heads=0, int sparse_mode=0, int inner_precise=0, int block_size=0, "
    "int antiquant_mode=0, int key_antiquant_mode=0, int value_antiquant_mode=0, "
    "bool softmax_lse_flag=False"
)
_ARGUMENTS_V2 = (
    "Tensor query, Tensor key, Tensor value, *, Tensor? query_rope=None, Tensor? key_rope=None, "
    "Tensor? pse_shift=None, Tensor? atten_mask=None, SymInt[]? actual_seq_qlen=None, "
    "SymInt[]? actual_seq_kvlen=None, Tensor? block_table=None, Tensor? dequant_scale_query=None, "
    "Tensor? dequant_scale_key=None, Tensor? dequant_offset_key=None, "
    "Tensor? dequant_scale_value=None, Tensor? dequant_offset_value=None, "
    "Tensor? dequant_scale_key_rope=None, Tensor? quant_scale_out=None, "
    "Tensor? quant_offset_out=None, Tensor? quant_scale_p=None, Tensor? learnable_sink=None, "
    "int num_query_heads=1, int num_key_value_heads=0, float softmax_scale=1.0, "
    "int pre_tokens=2147483647, int next_tokens=2147483647, str input_layout='BSH', "
    "int sparse_mode=0, int block_size=0, int query_quant_mode=0, int key_quant_mode=0, "
    "int value_quant_mode=0, int inner_precise=0, bool return_softmax_lse=False, "
    "int? query_dtype=None, int? key_dtype=None, int? value_dtype=None, "
    "int? query_rope_dtype=None, int? key_rope_dtype=None, int? key_shared_prefix_dtype=None, "
    "int? value_shared_prefix_dtype=None, int? dequant_scale_query_dtype=None, "
    "int? dequant_scale_key_dtype=None, int? dequant_scale_value_dtype=None, "
    "int? dequant_scale_key_rope_dtype=None, int? out_dtype=None"
)
_OUT = "Tensor? workspace=None, Tensor(a!)[] out"
_NAMES_IN_V2 = {
    "actual_seq_lengths": "actual_seq_qlen",
    "actual_seq_lengths_kv": "actual_seq_kvlen",
    "num_heads": "num_query_heads",
    "scale": "softmax_scale",
    "softmax_lse_flag": "return_softmax_lse",
    "quant_scale2": "quant_scale_out",
    "quant_offset2": "quant_offset_out",
    "key_antiquant_scale": "dequant_scale_key",
    "key_antiquant_offset": "dequant_offset_key",
    "key_antiquant_mode": "key_quant_mode",
    "value_antiquant_scale": "dequant_scale_value",
    "value_antiquant_offset": "dequant_offset_value",
    "value_antiquant_mode": "value_quant_mode",
}
_TAKEN_V2 = [_NAMES_IN_V2.get(name, name) for name in TAKEN]
_PAGED = (
    "Tensor query, Tensor key_cache, Tensor value_cache, int num_kv_heads, int num_heads, "
    "float scale_value, Tensor block_table, Tensor context_lens, Tensor(a!) out"
)

_on_host = functools.partial(operator, ignores="inner_precise", on_host=True)


def _from_v2(arguments: Arguments) -> Arguments:
    """Return the second version's arguments under the first one's names."""
    first_names = {second: first for first, second in _NAMES_IN_V2.items()}
    return {first_names.get(name, name): value for name, value in arguments.items()}


def _unless_given(call: WorkspaceCall) -> int:
    return 0 if call.arguments["has_workspace"] else workspaces.of_ascend_c(call)


def _into(has_workspace: bool, **arguments: Any) -> None:
    attend_into(**arguments)


def _kernels(name: str) -> tuple[Kernel, Kernel]:
    """Return the kernels that make their results, and that are given them."""
    cost = inference_attention.cost
    return kernel(name, attend, opaque=True, cost=cost), kernel(
        f"{name}.out", _into, writes=["out"], workspace=_unless_given, opaque=True, cost=cost
    )


_first, _first_into = _kernels(_NAME)
_second, _second_into = _kernels(f"{_NAME}_v2")


def _launch(launch: Kernel, arguments: Arguments) -> tuple[Tensor, ...]:
    results = tuple(launch(**arguments))
    note_limits(arguments)
    return results


def _launch_into(launch: Kernel, arguments: Arguments) -> tuple[Tensor, ...]:
    has_workspace = arguments.pop("workspace") is not None
    _launch(launch, arguments | {"has_workspace": has_workspace})
    return tuple(arguments["out"])


def _largest_workspace(query: Tensor) -> Tensor:
    """Return one element of the query's dtype for each byte that is needed, as upstream does."""
    return query.new_empty(workspaces.SYSTEM)


@_on_host(f"{_NAME}({_ARGUMENTS}) -> (Tensor, Tensor)", takes=TAKEN)
def npu_fused_infer_attention_score(**arguments: Any) -> tuple[Tensor, ...]:
    """Return the attention, and if it is asked for, the logarithm of each softmax's sum."""
    return _launch(_first, arguments)


@_on_host(
    f"{_NAME}.out({_ARGUMENTS}, {_OUT}) -> (Tensor, Tensor)", takes=[*TAKEN, "workspace", "out"]
)
def _with_out(**arguments: Any) -> tuple[Tensor, ...]:
    return _launch_into(_first_into, arguments)


@_on_host(f"_{_NAME}_get_max_workspace({_ARGUMENTS}) -> Tensor", takes=TAKEN)
def _get_max_workspace(query: Tensor, **_: Any) -> Tensor:
    return _largest_workspace(query)


@_on_host(f"{_NAME}_v2({_ARGUMENTS_V2}) -> (Tensor, Tensor)", takes=_TAKEN_V2)
def npu_fused_infer_attention_score_v2(**arguments: Any) -> tuple[Tensor, ...]:
    """Return what `npu_fused_infer_attention_score` does, which has other names for some."""
    return _launch(_second, _from_v2(arguments))


@_on_host(
    f"{_NAME}_v2.out({_ARGUMENTS_V2}, {_OUT}) -> (Tensor, Tensor)",
    takes=[*_TAKEN_V2, "workspace", "out"],
)
def _v2_with_out(**arguments: Any) -> tuple[Tensor, ...]:
    return _launch_into(_second_into, _from_v2(arguments))


@_on_host(f"_{_NAME}_v2_get_max_workspace({_ARGUMENTS_V2}) -> Tensor", takes=_TAKEN_V2)
def _v2_get_max_workspace(query: Tensor, **_: Any) -> Tensor:
    return _largest_workspace(query)


def _as_packed(
    query: Tensor, key_cache: Tensor, value_cache: Tensor, lengths: list[int], **same: Any
) -> Arguments:
    """Describe a call of paged attention as one of packed sequences with one query each."""
    shapes = f"{list(query.shape)}, {list(key_cache.shape)} and {list(value_cache.shape)}"
    text = f"query and the caches should be [T, N, D] and [P, S, N, D], not {shapes}"
    need(query.dim() == 3 and key_cache.dim() == value_cache.dim() == 4, text)
    need(len(lengths) == len(query), f"context_lens should have {len(query)} lengths")
    return dict.fromkeys(TAKEN) | {
        "query": query,
        "key": key_cache.transpose(1, 2),
        "value": value_cache.transpose(1, 2),
        "actual_seq_lengths": list(range(1, len(query) + 1)),
        "actual_seq_lengths_kv": lengths,
        "pre_tokens": _ANY_NUMBER_OF_TOKENS,
        "next_tokens": _ANY_NUMBER_OF_TOKENS,
        "input_layout": "TND",
        "sparse_mode": 0,
        "block_size": key_cache.shape[1],
        **same,
    }


def _attend_to_pages(out: Tensor, has_workspace: bool, **arguments: Any) -> None:
    output, _ = attend(**_as_packed(**arguments))
    text = f"out should hold {list(output.shape)} in {output.dtype}"
    need((out.numel(), out.dtype) == (output.numel(), output.dtype), text)
    out.copy_(output.view(out.shape))


def _cost_of_pages(call: CostCall) -> Cost:
    return inference_attention.cost(call._replace(arguments=_as_packed(**call.arguments)))


_paged = kernel(
    "_npu_paged_attention",
    _attend_to_pages,
    writes=["out"],
    workspace=_unless_given,
    opaque=True,
    cost=_cost_of_pages,
)


@operator(
    f"_npu_paged_attention({_PAGED}, *, Tensor? workspace=None) -> ()", on_host=True, library="atb"
)
def _npu_paged_attention(
    num_kv_heads: int,
    scale_value: float,
    context_lens: Tensor,
    workspace: Tensor | None,
    **same: Any,
) -> None:
    """Attend from each sequence's one new token to its pages. The host reads the lengths."""
    need_dtypes((torch.int32,), context_lens)
    if not has_values(context_lens):
        return
    _paged(
        lengths=context_lens.tolist(),
        num_key_value_heads=num_kv_heads,
        scale=scale_value,
        has_workspace=workspace is not None,
        **same,
    )
    note_dtype(same["query"])


@operator(f"_npu_paged_attention_get_workspace({_PAGED}) -> Tensor", on_host=True, library="atb")
def _npu_paged_attention_get_workspace(query: Tensor, **_: Any) -> Tensor:
    return query.new_empty(workspaces.SYSTEM, dtype=torch.uint8)
