"""The three versions of `npu_fusion_attention`, their gradients, and ring attention's merge."""

from typing import Any

import torch
from torch import Tensor

from npu_async.ops import attention, cube_costs, dropout, workspaces
from npu_async.ops.attention import Options, Results
from npu_async.ops.declare import kernel, need, operator
from npu_async.ops.derivative import Derivative, gradients
from npu_async.ops.dtypes import (
    need_dims,
    need_dtypes,
    need_floats,
    need_shape,
    unwritten_like,
    wide,
)
from npu_async.ops.kernel import Arguments, Outputs, has_values

_DIFFERENTIABLE = "query key value pse query_rope key_rope sink"
_HINTS = "inner_precise gen_mask_parallel sync numels softmax_in"
_RENAMED = {"pre_tockens": "pre_tokens", "next_tockens": "next_tokens", "scale_value": "scale"}

_INPUTS = "Tensor query, Tensor key, Tensor value"
_LAYOUT = "int head_num, str input_layout"
_MASKS = "Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None"
_SAVED = (
    "Tensor? softmax_max=None, Tensor? softmax_sum=None, Tensor? softmax_in=None, "
    "Tensor? attention_in=None"
)
_ROPE = "Tensor? query_rope=None, Tensor? key_rope=None"
_WINDOW = "float keep_prob=1., int pre_{0}=2147483647, int next_{0}=2147483647, int inner_precise=0"
_WINDOW_V1, _WINDOW_V2 = _WINDOW.format("tockens"), _WINDOW.format("tokens")
_SPARSE = (
    "{0}[]? prefix=None, {1}? actual_seq_qlen=None, {1}? actual_seq_kvlen=None, "
    "int sparse_mode=0, bool gen_mask_parallel=True, bool sync=False"
)
_SPARSE_V1, _SPARSE_V3 = _SPARSE.format("int", "int[]"), _SPARSE.format("SymInt", "Tensor")
_PSE = "int pse_type=1, int[]? q_start_idx=None, int[]? kv_start_idx=None"
_SINK = 'str softmax_layout="", Tensor? sink=None'
_SEED = "int seed=0, int offset=0"
_RETURNS = "(Tensor, Tensor, Tensor, Tensor, int, int, int)"


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    given: Results | None = None,
    **options: Any,
) -> Outputs:
    """Compute attention, after joining any rotary parts to the query and the key."""
    if query_rope is not None and key_rope is not None:
        query, key = torch.cat([query, query_rope], -1), torch.cat([key, key_rope], -1)
    return [*attention.attend(query, key, value, Options(**options), given), query.new_empty(0)]


def _differentiate(dy: Tensor, outputs: list[str], **arguments: Any) -> Outputs:
    """Return the gradient of each input in `outputs`, or an empty one if it was not given.

    CANN has an output for the gradient of `pse`, but does not write it.
    """
    names = [name for name in outputs if arguments.get(name) is not None and name != "pse"]
    found = dict(zip(names, gradients(_attend, names, [dy], **arguments), strict=True))
    if arguments["pse"] is not None:
        found["pse"] = unwritten_like(arguments["pse"])
    return [found.get(name, dy.new_empty(0)) for name in outputs]


def _backward_of_output(given: Outputs, **arguments: Any) -> Outputs:
    """Return the inputs' gradients. As on hardware, those of the statistics are dropped."""
    need(given[0] is not None, "its backward needs a gradient for the first output")
    return _differentiate(given[0], _DIFFERENTIABLE.split(), **arguments)


_DERIVATIVE = Derivative(
    _DIFFERENTIABLE,
    outputs=(0, 1, 2, 3),
    # The backward makes its dropout mask anew from the seed, even if the forward was given one.
    saved=lambda *_: {"dropout_mask": None},
    keeps=(0, 1, 2, 3),
    function=_backward_of_output,
    workspace=workspaces.attention_backward,
)
_forward = kernel(
    "npu_fusion_attention",
    _attend,
    _DERIVATIVE,
    workspace=workspaces.attention,
    opaque=True,
    cost=cube_costs.attention,
)
_backward = kernel(
    "npu_fusion_attention_grad",
    _differentiate,
    workspace=workspaces.attention_backward,
    opaque=True,
    cost=cube_costs.attention,
)


def _checked(given: Arguments) -> tuple[Arguments, int]:
    """Check a call. Return its arguments under one set of names, and the number of scores."""
    arguments = {_RENAMED.get(name, name): value for name, value in given.items()}
    need(arguments.pop("padding_mask") is None, "padding_mask is not supported")
    arguments["input_layout"] = arguments["input_layout"].upper()
    for name in ("actual_seq_qlen", "actual_seq_kvlen"):
        if isinstance(ends := arguments[name], Tensor):
            need(ends.device.type == "cpu", f"{name} should be on the CPU")
            need_dims(name, ends, 1, 1)
            arguments[name] = ends.tolist()
    for name in ("seed", "offset"):
        if isinstance(arguments.get(name), Tensor):
            arguments[name] = arguments[name].reshape(())  # so it may stay on the host
    fields = {name: arguments[name] for name in arguments.keys() & Options.__annotations__}
    options, query, key = Options(**fields), arguments["query"], arguments["key"]
    attention.check(query, key, arguments["value"], options)
    return arguments, attention.score_count(query, key, options)


def fusion_attention(**given: Any) -> tuple[Any, ...]:
    """Compute attention, with a new seed for dropout if no mask is given.

    Return the output, each row's softmax maximum and sum, an empty tensor, and the seed, offset and
    number of scores that dropout used.
    """
    arguments, scores = _checked(given)
    query, seed, offset = arguments["query"], arguments["seed"], arguments["offset"]
    if arguments["keep_prob"] < 1 and arguments["dropout_mask"] is None:
        if has_values(query):
            seed, offset = arguments["seed"], arguments["offset"] = dropout.draw_seed(query.device)
        else:
            arguments["seed"], arguments["offset"] = dropout.draw_for(query)
    return *_forward(**arguments), seed, offset, scores


def _fusion_attention_v3(**given: Any) -> tuple[Any, ...]:
    """Compute attention, with dropout's seed and offset as tensors so that graphs can hold them."""
    if given["keep_prob"] < 1:
        seed, offset = torch.ops.npu_async.draw_seed(given["query"].detach())
    else:
        seed, offset = (torch.zeros(1, dtype=torch.int64, device="cpu") for _ in range(2))
    return *_forward(**_checked(given | {"seed": seed, "offset": offset})[0]), seed, offset


def _fusion_attention_grad(
    softmax_max: Tensor | None,
    softmax_sum: Tensor | None,
    attention_in: Tensor | None,
    **given: Any,
) -> tuple[Tensor, ...]:
    """Return the gradients of attention's inputs, from the results that its forward gave."""
    saved = [attention_in, softmax_max, softmax_sum]
    text = "it needs the forward's softmax_max, softmax_sum and attention_in"
    need(all(tensor is not None for tensor in saved), text)
    ropes = ["query_rope", "key_rope"] if "query_rope" in given else []
    outputs = ["query", "key", "value", "pse", *ropes, "sink"]
    return tuple(_backward(**_checked(given)[0], given=saved, outputs=outputs))


npu_fusion_attention = operator(
    f"npu_fusion_attention({_INPUTS}, {_LAYOUT}, {_MASKS}, float scale=1., {_WINDOW_V1}, "
    f"{_SPARSE_V1}, {_SINK}, Tensor? dropout_mask=None, {_SEED}) -> {_RETURNS}",
    _DERIVATIVE,
    _HINTS,
    on_host=True,
)(fusion_attention)
npu_fusion_attention_v2 = operator(
    f"npu_fusion_attention_v2({_INPUTS}, {_LAYOUT}, *, {_MASKS}, {_ROPE}, float scale=1., "
    f"{_WINDOW_V2}, {_SPARSE_V1}, {_PSE}, {_SINK}, Tensor? dropout_mask=None, {_SEED}) "
    f"-> {_RETURNS}",
    _DERIVATIVE,
    _HINTS,
    on_host=True,
)(fusion_attention)
_V3 = f"{_INPUTS}, {_LAYOUT}, {_MASKS}, float scale=1., {_WINDOW_V1}, {_SPARSE_V3}, {_SINK}"
_RETURNS_V3 = "(Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
operator(
    f"npu_fusion_attention_v3({_V3}) -> {_RETURNS_V3}",
    _DERIVATIVE,
    _HINTS,
    on_host=True,
)(_fusion_attention_v3)


def _copied_into(out: list[Tensor], results: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    need(len(out) == len(results), f"expected tuple of {len(results)} elements but got {len(out)}")
    for target, result in zip(out, results, strict=True):
        if result.numel():
            need_shape("a tensor of out", target, result.shape)
            need_dtypes((result.dtype,), target)
            target.detach().copy_(result.detach())
    return tuple(out)


@operator(
    f"npu_fusion_attention_v3.out({_V3}, Tensor? workspace=None, *, Tensor(a!)[] out) "
    f"-> {_RETURNS_V3}",
    ignores=f"{_HINTS} workspace",
    on_host=True,
)
def _v3_with_out(out: list[Tensor], **given: Any) -> tuple[Tensor, ...]:
    need(given["input_layout"].upper() == "TND", "with `out`, it takes only the layout TND")
    return _copied_into(out, _fusion_attention_v3(**given))


def _gradient_with_out(out: list[Tensor], **given: Any) -> tuple[Tensor, ...]:
    return _copied_into(out, _fusion_attention_grad(**given))


def _declare_gradient(version: str, options: str, results: int) -> Any:
    """Declare one version of `npu_fusion_attention_grad`, which returns `results` tensors."""
    has_out = version.endswith(".out")
    last = f"{_SINK}, Tensor? workspace=None, Tensor(a!)[] out" if has_out else _SINK
    schema = (
        f"npu_fusion_attention_grad{version}({_INPUTS}, Tensor dy, {_LAYOUT}, *, {_MASKS}, "
        f"{_SAVED}, {options}, {last}) -> ({', '.join(['Tensor'] * results)})"
    )
    declare = operator(schema, ignores=f"{_HINTS} workspace", on_host=True)
    return declare(_gradient_with_out if has_out else _fusion_attention_grad)


_declare_gradient("", f"float scale_value=1., {_WINDOW_V1}, {_SEED}, int numels=0, {_SPARSE_V1}", 5)
npu_fusion_attention_grad_v2 = _declare_gradient(
    "_v2",
    f"{_ROPE}, float scale_value=1., {_WINDOW_V2}, {_SEED}, int numels=0, {_SPARSE_V1}, {_PSE}",
    7,
)
for _version in ("_v3", "_v3.out"):
    _declare_gradient(
        _version,
        f"float scale_value=1., {_WINDOW_V1}, Tensor? seed=None, Tensor? offset=None, {_SPARSE_V3}",
        5,
    )


def _check_ring_update(
    prev_attn_out: Tensor,
    cur_attn_out: Tensor,
    actual_seq_qlen: Tensor | None,
    input_layout: str,
    input_softmax_layout: str,
    **statistics: Tensor,
) -> None:
    need(input_layout in ("SBH", "TND"), f"input_layout should be SBH or TND, not {input_layout!r}")
    text = f"input_softmax_layout should be empty, SBH or TND, not {input_softmax_layout!r}"
    need(input_softmax_layout in ("", "SBH", "TND"), text)
    need_floats(prev_attn_out)
    need_dtypes((prev_attn_out.dtype,), cur_attn_out)
    need_dims("prev_attn_out", prev_attn_out, 3, 3)
    need_shape("cur_attn_out", cur_attn_out, prev_attn_out.shape)
    need_dtypes((torch.float32,), *statistics.values())
    dims = 4 if input_layout == "SBH" else 3
    shape = (*statistics["prev_softmax_max"].shape[:-1], attention.STATISTIC_WIDTH)
    for name, statistic in statistics.items():
        need_dims(name, statistic, dims, dims)
        need_shape(name, statistic, shape)
    text = "actual_seq_qlen is required when input_layout is 'TND'."
    need(input_layout == "SBH" or actual_seq_qlen is not None, text)
    need_dtypes((torch.int64,), actual_seq_qlen)


@operator(
    "npu_ring_attention_update(Tensor prev_attn_out, Tensor prev_softmax_max, "
    "Tensor prev_softmax_sum, Tensor cur_attn_out, Tensor cur_softmax_max, Tensor cur_softmax_sum, "
    '*, Tensor? actual_seq_qlen=None, str input_layout="SBH", str input_softmax_layout="") '
    "-> (Tensor, Tensor, Tensor)",
    ignores="actual_seq_qlen input_softmax_layout",
    check=_check_ring_update,
)
def npu_ring_attention_update(
    prev_attn_out: Tensor,
    prev_softmax_max: Tensor,
    prev_softmax_sum: Tensor,
    cur_attn_out: Tensor,
    cur_softmax_max: Tensor,
    cur_softmax_sum: Tensor,
    input_layout: str,
) -> Results:
    """Merge the results of attending to two sets of keys."""
    largest = torch.maximum(prev_softmax_max, cur_softmax_max)
    earlier = prev_softmax_sum * (prev_softmax_max - largest).exp()
    later = cur_softmax_sum * (cur_softmax_max - largest).exp()
    total = earlier + later

    def weighted(output: Tensor, share: Tensor) -> Tensor:
        share = (share.permute(2, 0, 1, 3) if input_layout == "SBH" else share)[..., :1]
        return (wide(output).reshape(*share.shape[:-1], -1) * share).reshape(output.shape)

    merged = weighted(prev_attn_out, earlier / total) + weighted(cur_attn_out, later / total)
    return merged.to(prev_attn_out.dtype), largest, total
