"""Sorting tokens by expert, and merging the experts' outputs."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from npu_async.ops import costs
from npu_async.ops.declare import need, operator
from npu_async.ops.derivative import Derivative, gradients, only_shapes
from npu_async.ops.dtypes import (
    FLOATS,
    INDICES,
    need_dims,
    need_dtypes,
    need_floats,
    need_shape,
    wide,
)
from npu_async.ops.kernel import Arguments, Outputs, ShapeOnly

_MOST_CHOICES = 512
_MAP_OPTIONS = "Tensor? probs=None, Tensor? routing_map=None, bool drop_and_pad=False"
_UNPERMUTE_BY_MAP = (
    "npu_moe_token_unpermute_with_routing_map(Tensor permuted_tokens, Tensor sorted_indices, "
    f"int[] restore_shape, *, {_MAP_OPTIONS})"
)


def _tokens_only_for_probs(arguments: Arguments, _: Outputs) -> Arguments:
    """Keep the tokens' values for the backward only with `probs`, whose gradient needs them."""
    if arguments["probs"] is not None:
        return {}
    return {"permuted_tokens": ShapeOnly.of(arguments["permuted_tokens"])}


_OF_UNPERMUTE = Derivative("permuted_tokens probs")


def stable_order(values: Tensor, descending: bool = False) -> Tensor:
    """Return the indices that sort the last dimension, with ties left in order."""
    return values.argsort(stable=True, dim=-1, descending=descending)


def rows_at(rows: Tensor, index: Tensor) -> Tensor:
    """Return the rows at `index`.

    An index that is out of range is a dropped token's, and gives zeros.
    """
    padded = torch.cat([rows, rows.new_zeros(1, *rows.shape[1:])])
    return padded[torch.where((index < 0) | (index > len(rows)), len(rows), index).long()]


def _check_tokens(tokens: Tensor, dtypes: tuple[torch.dtype, ...] = FLOATS) -> None:
    need_dtypes(dtypes, tokens)
    need(tokens.dim() == 2, f"The dims of input tokens should be 2 dimensional, not {tokens.dim()}")


def _permute(tokens: Tensor, indices: Tensor, num_out_tokens: int | None) -> tuple[Tensor, Tensor]:
    """Return a row for each choice of each token, sorted by expert, and where each choice went."""
    _check_tokens(tokens, (*FLOATS, torch.int8))
    need_dtypes(INDICES, indices)
    need(indices.dim() in (1, 2), f"indices should have 1 or 2 dimensions, not {indices.dim()}")
    need(len(indices) == len(tokens), f"there are {len(tokens)} tokens, for {len(indices)} indices")
    order = stable_order(indices.flatten())
    choices = indices.shape[1] if indices.dim() == 2 else 1
    need(choices <= _MOST_CHOICES, f"a token has at most {_MOST_CHOICES} choices, not {choices}")
    permuted = wide(tokens)[order[: num_out_tokens or None] // choices]
    return permuted.to(tokens.dtype), stable_order(order).int()


def _unpermute(permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor | None) -> Tensor:
    """Put the rows back in token order. With `probs`, merge each token's rows by those weights."""
    _check_tokens(permuted_tokens)
    need_dtypes((torch.int32,), sorted_indices)
    need_dims("sorted_indices", sorted_indices, 1, 1)
    rows = rows_at(permuted_tokens, sorted_indices)
    if probs is None:
        return rows
    need_floats(probs)
    fits = probs.dim() == 2 and probs.numel() == len(rows)
    need(fits, f"probs has the shape {list(probs.shape)}, for {len(rows)} sorted_indices")
    return (wide(rows).view(*probs.shape, rows.shape[1]) * probs[..., None]).sum(1).to(rows.dtype)


def _places_alone(arguments: Arguments, outputs: Outputs) -> Arguments:
    """Keep where each choice went, and of the arguments only how many tokens there were."""
    return {"tokens": len(arguments["tokens"]), "indices": outputs[1]}


def _permute_backward(given: Outputs, tokens: int, indices: Tensor, **_: object) -> Outputs:
    return [_summed_by_token(given[0], indices, tokens)]


npu_moe_token_permute = operator(
    "npu_moe_token_permute(Tensor tokens, Tensor indices, int? num_out_tokens=None, "
    "bool padded_mode=False) -> (Tensor, Tensor)",
    Derivative("tokens", saved=_places_alone, function=_permute_backward),
    cost=costs.permute,
)(_permute)
npu_moe_token_unpermute = operator(
    "npu_moe_token_unpermute(Tensor permuted_tokens, Tensor sorted_indices, Tensor? probs=None, "
    "bool padded_mode=False, int[]? restore_shape=None) -> Tensor",
    Derivative("permuted_tokens probs", saved=_tokens_only_for_probs),
    ignores="restore_shape",
    cost=costs.permute,
)(_unpermute)


def _summed_by_token(gradient: Tensor, sorted_indices: Tensor, tokens: int) -> Tensor:
    """Return each token's gradient: the sum over the rows that were copied from it."""
    rows = wide(rows_at(gradient, sorted_indices))
    return rows.view(tokens, len(rows) // max(tokens, 1), rows.shape[1]).sum(1).to(gradient.dtype)


@operator(
    "npu_moe_token_permute_grad(Tensor tokens, Tensor grad_permuted_tokens, Tensor indices, "
    "Tensor sorted_indices, bool padded_mode=False) -> Tensor",
    ignores="tokens",
    cost=costs.permute,
)
def npu_moe_token_permute_grad(
    grad_permuted_tokens: Tensor, indices: Tensor, sorted_indices: Tensor
) -> Tensor:
    return _summed_by_token(grad_permuted_tokens, sorted_indices, len(indices))


def _unpermute_gradients(
    function: Callable[..., object], gradient: Tensor, **arguments: object
) -> Outputs:
    """Return the gradients of an unpermute's tokens and of its `probs`, or None without those."""
    if arguments["probs"] is None:
        return [*gradients(function, ["permuted_tokens"], [gradient], **arguments), None]
    return [*gradients(function, ["permuted_tokens", "probs"], [gradient], **arguments)]


@operator(
    "npu_moe_token_unpermute_grad(Tensor permuted_tokens, Tensor grad_unpermuted_tokens, "
    "Tensor sorted_indices, Tensor? probs=None, bool padded_mode=False, "
    "int[]? restore_shape=None) -> (Tensor, Tensor)",
    ignores="restore_shape",
    cost=costs.permute,
)
def npu_moe_token_unpermute_grad(
    permuted_tokens: Tensor,
    grad_unpermuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None,
) -> Outputs:
    arguments = {"permuted_tokens": permuted_tokens, "sorted_indices": sorted_indices}
    return _unpermute_gradients(_unpermute, grad_unpermuted_tokens, **arguments, probs=probs)


def _routed_pairs(routing_map: Tensor, rows: int, drop_and_pad: bool) -> tuple[Tensor, Tensor]:
    """Return the token and the expert of each permuted row."""
    tokens, experts = routing_map.shape
    by_expert = routing_map.T.to(torch.int8)
    if not drop_and_pad:
        chosen = stable_order(by_expert.flatten(), descending=True)[:rows]
        return chosen % max(tokens, 1), chosen // max(tokens, 1)
    token = stable_order(by_expert, descending=True)[:, : rows // experts]
    return token.flatten(), _expert_of_padded(token.numel(), experts, token.device)


def _expert_of_padded(rows: int, experts: int, device: torch.device) -> Tensor:
    """Return each row's expert, where all experts have the same number of rows."""
    return torch.arange(rows, device=device) // max(rows // experts, 1)


@operator(
    "npu_moe_token_permute_with_routing_map(Tensor tokens, Tensor routing_map, *, "
    "Tensor? probs=None, int? num_out_tokens=None, bool drop_and_pad=False) "
    "-> (Tensor, Tensor, Tensor)",
    Derivative("tokens probs", outputs=(0, 1), saved=only_shapes("tokens", "probs"), keeps=(2,)),
    cost=costs.permute,
)
def npu_moe_token_permute_with_routing_map(
    tokens: Tensor,
    routing_map: Tensor,
    probs: Tensor | None,
    num_out_tokens: int | None,
    drop_and_pad: bool,
) -> Outputs:
    """Return the rows that a map routes, sorted by expert, with their probs and indices."""
    _check_tokens(tokens)
    need_dtypes((torch.bool, torch.int8), routing_map)
    fits = routing_map.dim() == 2 and len(routing_map) == len(tokens)
    need(fits, f"routing_map has the shape {list(routing_map.shape)}, for {len(tokens)} tokens")
    need_floats(probs)
    need_shape("probs", probs, routing_map.shape)
    rows = len(tokens) if num_out_tokens is None else num_out_tokens
    need(0 <= rows <= routing_map.numel(), f"num_out_tokens should be 0 to {routing_map.numel()}")
    if not drop_and_pad:
        rows -= rows % max(len(tokens), 1)
    token, expert = _routed_pairs(routing_map, rows, drop_and_pad)
    sorted_indices = token if drop_and_pad else stable_order(token)
    permuted_probs = None if probs is None else probs[token, expert]
    return [wide(tokens)[token].to(tokens.dtype), permuted_probs, sorted_indices.int()]


@operator(
    "npu_moe_token_permute_with_routing_map_grad(Tensor permuted_token_out_grad, "
    "Tensor? probs_grad, Tensor sorted_indices, Tensor routing_map, SymInt experts_num, "
    "SymInt tokens_num, bool drop_and_pad) -> (Tensor, Tensor)",
    cost=costs.permute,
)
def npu_moe_token_permute_with_routing_map_grad(
    permuted_token_out_grad: Tensor,
    probs_grad: Tensor | None,
    sorted_indices: Tensor,
    routing_map: Tensor,
    experts_num: int,
    tokens_num: int,
    drop_and_pad: bool,
) -> Outputs:
    """Return the gradients of the tokens and of their probs, from those of the routed rows."""
    gradient = permuted_token_out_grad
    token, expert = _routed_pairs(routing_map, len(sorted_indices), drop_and_pad)
    of_tokens = _added_by_token(gradient, token, tokens_num).to(gradient.dtype)
    if probs_grad is None:
        return [of_tokens, None]
    of_probs = probs_grad.new_zeros(tokens_num, experts_num).index_put((token, expert), probs_grad)
    return [of_tokens, of_probs]


def _added_by_token(rows: Tensor, token: Tensor, tokens: int) -> Tensor:
    """Add up the rows that belong to each token, in float32."""
    return wide(rows.new_zeros(tokens, rows.shape[1])).index_add(0, token.long(), wide(rows))


def _unpermute_by_map(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    restore_shape: Sequence[int],
    probs: Tensor | None,
    routing_map: Tensor | None,
    drop_and_pad: bool,
) -> Outputs:
    """Merge the experts' rows into tokens, by a routing map.

    Return the tokens and, for the backward, the rows in token order, their tokens and their probs.
    """
    _check_tokens(permuted_tokens)
    need(len(restore_shape) == 2, f"restore_shape should have 2 sizes, not {list(restore_shape)}")
    need_dtypes((torch.int32,), sorted_indices)
    need_dims("sorted_indices", sorted_indices, 1, 1)
    need_floats(probs)
    tokens, rows = restore_shape[0], len(sorted_indices)
    if drop_and_pad:
        token = sorted_indices.long()
    else:
        token = stable_order(sorted_indices) // max(rows // max(tokens, 1), 1)
    weighted, weights = wide(permuted_tokens), None
    if probs is not None:
        if drop_and_pad:
            expert = _expert_of_padded(rows, probs.shape[1], probs.device)
        else:
            need(routing_map is not None, "probs need a routing_map")
            assert routing_map is not None
            expert = _routed_pairs(routing_map, rows, drop_and_pad)[1]
        weights = probs[token, expert]
        weighted = weighted * weights[:, None]
    merged = _added_by_token(weighted, token, tokens).to(permuted_tokens.dtype)
    order = stable_order(token)
    return [merged, order.int(), token[order].int(), weights]


operator(
    f"_{_UNPERMUTE_BY_MAP} -> (Tensor, Tensor, Tensor, Tensor)",
    Derivative(_OF_UNPERMUTE.inputs, keeps=(1, 2)),
    cost=costs.permute,
)(_unpermute_by_map)


@operator(f"{_UNPERMUTE_BY_MAP} -> Tensor", _OF_UNPERMUTE, cost=costs.permute)
def npu_moe_token_unpermute_with_routing_map(**arguments: Tensor) -> Outputs:
    return _unpermute_by_map(**arguments)[:1]  # type: ignore[arg-type]


@operator(
    "npu_moe_token_unpermute_with_routing_map_grad(Tensor unpermuted_tokens_grad, "
    "Tensor out_index, Tensor permuted_token_id, Tensor? routing_map, Tensor? permuted_tokens, "
    "Tensor? probs, bool drop_and_pad, int[] restore_shape) -> (Tensor, Tensor)",
    cost=costs.permute,
)
def npu_moe_token_unpermute_with_routing_map_grad(
    unpermuted_tokens_grad: Tensor,
    out_index: Tensor,
    permuted_token_id: Tensor,
    permuted_tokens: Tensor | None,
    drop_and_pad: bool,
    **arguments: object,
) -> Outputs:
    """Return the gradients of the experts' rows and of the probs, from that of the tokens."""
    gradient = unpermuted_tokens_grad
    if permuted_tokens is None:
        permuted_tokens = gradient.new_zeros(len(out_index), gradient.shape[1])
    return _unpermute_gradients(
        _unpermute_by_map,
        gradient,
        permuted_tokens=permuted_tokens,
        sorted_indices=permuted_token_id[stable_order(out_index)] if drop_and_pad else out_index,
        drop_and_pad=drop_and_pad,
        **arguments,
    )
