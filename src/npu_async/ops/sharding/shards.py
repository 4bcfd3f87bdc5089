"""Runs a function on each rank's shards of DTensors, in the cheapest way that a rule allows."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate
from torch.distributed.tensor._collective_utils import redistribute_cost
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.utils._pytree import tree_map_only

from npu_async.errors import NotEmulatedError
from npu_async.ops.kernel import Arguments, listed
from npu_async.ops.sharding import rules
from npu_async.ops.sharding.ways import Way


def run_on_shards(
    name: str,
    function: Callable[..., Any],
    arguments: Arguments,
    ways: Iterable[Way],
    replicates_plain_tensors: bool = False,
) -> Any:
    """Call the function with local tensors, and return its results as DTensors.

    Autograd follows this. That is right only if whatever needs a gradient is cut in every way that
    cuts anything, since the gradient of a replicated argument is taken to be whole.
    """
    mesh = next(t for t in listed([*arguments.values()]) if isinstance(t, DTensor)).device_mesh
    accepts_plain = replicates_plain_tensors or DTensor._op_dispatcher._allow_implicit_replication

    def distributed(tensor: Tensor) -> Tensor:
        if isinstance(tensor, DTensor) or tensor.is_cpu:  # Seeds and lengths stay on the host.
            return tensor
        if not accepts_plain and tensor.numel() != 1:
            raise RuntimeError(f"{name}: got mixed torch.Tensor and DTensor")
        return DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)

    arguments = tree_map_only(Tensor, distributed, arguments)
    chosen = _cheapest(name, arguments, list(ways), mesh)
    local = {
        argument: shards_of(value, [way.of_argument(argument) for way in chosen])
        for argument, value in arguments.items()
    }

    def joined(index: int, result: Any) -> Any:
        placements = [way.of_result(index) for way in chosen]
        if not isinstance(result, Tensor) or result.is_cpu:
            return result
        return DTensor.from_local(result, mesh, placements)

    results = function(**local)
    if isinstance(results, tuple):
        return tuple(itertools.starmap(joined, enumerate(results)))
    return tree_map_only(Tensor, lambda result: joined(0, result), results)


def shards_of(value: Any, placements: Sequence[Placement]) -> Any:
    """Return the value with this rank's shard, under those placements, for each DTensor in it."""

    def shard_of(tensor: DTensor) -> Tensor:
        if tensor.placements != tuple(placements):
            tensor = tensor.redistribute(placements=placements)
        return tensor.to_local()

    return tree_map_only(DTensor, shard_of, value)


def _cheapest(name: str, arguments: Arguments, ways: list[Way], mesh: DeviceMesh) -> Sequence[Way]:
    """Return a way for each dimension of the mesh, such that the least has to be sent."""
    tensors = [
        (argument, tensor)
        for argument, value in arguments.items()
        for tensor in listed(value)
        if isinstance(tensor, DTensor)
    ]
    if any(tensor.device_mesh != mesh for _, tensor in tensors):
        raise ValueError(f"{name}: all DTensors have to be on the same mesh")

    def cost(choice: Sequence[Way]) -> float:
        return sum(
            _cost_of_moving(tensor, tuple(way.of_argument(argument) for way in choice))
            for argument, tensor in tensors
        )

    chosen = min(itertools.product(ways, repeat=mesh.ndim), key=cost)
    if cost(chosen) == math.inf:
        raise RuntimeError(f"{name}: its arguments cannot be cut evenly over {mesh}")
    return chosen


def _cost_of_moving(tensor: DTensor, placements: tuple[Placement, ...]) -> float:
    """Return torch's cost of giving it those placements, which is infinite if they are uneven."""
    mesh, parts = tensor.device_mesh, [1] * tensor.ndim
    for mesh_dim, (old, new) in enumerate(zip(tensor.placements, placements, strict=True)):
        if new.is_partial() and new != old:
            return math.inf
        if (dim := getattr(new, "dim", None)) is not None:
            parts[dim] *= mesh.size(mesh_dim)
    if any(size % count for size, count in zip(tensor.shape, parts, strict=True)):
        return math.inf
    return redistribute_cost(tensor._spec, DTensorSpec(mesh, placements, tensor._spec.tensor_meta))


def attend_to_shards(attend: Callable[..., Any], keep_prob: float, **tensors: Tensor | None) -> Any:
    """Run the fused kernel of `scaled_dot_product_attention` by `npu_fusion_attention`'s rule."""
    # `context_parallel` hands that function DTensors whose rows it has reordered.
    flash = torch.ops.aten._scaled_dot_product_flash_attention.default
    if flash in DTensor._op_dispatcher._custom_op_handlers:
        raise NotEmulatedError("attention under torch's context_parallel")
    ways = rules.attention("BNSD", tensors["atten_mask"], keep_prob)
    name = "scaled_dot_product_attention"
    return run_on_shards(name, attend, tensors, ways, replicates_plain_tensors=True)
