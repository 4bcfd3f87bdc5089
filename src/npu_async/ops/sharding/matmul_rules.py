"""The sharding rules of matmuls."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from npu_async.ops.sharding.ways import REPLICATED, Way


class _Axis(NamedTuple):
    """Where each tensor of a matmul has one of its axes, or None if it lacks that axis."""

    left: int | None
    right: int | None
    product: int | None
    left_gradient: int | None
    right_gradient: int | None


def _axes(left: int, right: int) -> Iterator[_Axis]:
    """Yield the axes of a product whose factors have these numbers of dimensions."""
    batch = max(left, right, 2) - 2
    for dim in reversed(range(batch)):
        own = [dim - batch + ndim - 2 for ndim in (left, right)]
        in_left, in_right = (index if index >= 0 else None for index in own)
        # The gradient of a batched factor has the whole batch, and autograd sums what is too much.
        yield _Axis(in_left, in_right, dim, dim if left > 2 else None, dim if right > 2 else None)
    left_batch, right_batch = (batch if ndim > 2 else 0 for ndim in (left, right))
    has_rows = int(left > 1)
    if has_rows:
        yield _Axis(left - 2, None, batch, left_batch, None)
    if right > 1:
        yield _Axis(None, right - 1, batch + has_rows, None, right_batch + 1)
    if left > 1 or right > 1:
        yield _Axis(left - 1, max(right - 2, 0), None, left_batch + has_rows, right_batch)


def _even_axes(left: Any, right: Any) -> Iterator[_Axis]:
    """Yield the axes that can be cut. As upstream, only the mesh's first dimension is asked."""
    for axis in _axes(left.ndim, right.ndim):
        factors = (left, axis.left), (right, axis.right)
        sizes = {factor.shape[dim] for factor, dim in factors if dim is not None}
        if len(sizes) == 1 and sizes.pop() % left.device_mesh.size(0) == 0:
            yield axis


def _given(dim: int | None) -> Placement:
    return Replicate() if dim is None else Shard(dim)


def _summed(dim: int | None) -> Placement:
    return Partial() if dim is None else Shard(dim)


def matmul(self: Any, other: Any) -> Iterator[Way]:
    yield REPLICATED
    for axis in _even_axes(self, other):
        yield Way({"self": _given(axis.left), "other": _given(axis.right)}, [_summed(axis.product)])


def matmul_backward(self: Any, other: Any, **_: Any) -> Iterator[Way]:
    yield REPLICATED
    for axis in _even_axes(self, other):
        yield Way(
            {"grad": _given(axis.product), "self": _given(axis.left), "other": _given(axis.right)},
            [_summed(axis.left_gradient), _summed(axis.right_gradient)],
        )


def grouped_matmul(
    x: list[Any],
    weight: list[Any],
    bias: list[Any] | None,
    split_item: int | None,
    group_type: int | None,
    **others: Any,
) -> Iterator[Way]:
    """Yield the ways to cut every group's product alike. The groups themselves are never cut."""
    if group_type is not None and group_type > 0:
        raise NotImplementedError(f"npu_grouped_matmul does not support group_type={group_type}")
    yield REPLICATED
    if any(others.get(name) for name in ("scale", "antiquant_scale", "per_token_scale")):
        return
    last, columns = x[0].ndim - 1, weight[0].ndim - 1
    if not bias:  # Each rank would add it to its part of the sum.
        yield Way({"weight": Partial()}, [Partial()])
        yield Way({"x": Partial()}, [Partial()])
        yield Way({"x": Shard(last), "weight": Shard(columns - 1)}, [Partial()])
    if len(x) > 1 and split_item in (None, 0, 1):
        yield from (Way({"x": Shard(dim)}, [Shard(dim)]) for dim in range(last))
    yield Way({"weight": Shard(columns), "bias": Shard(columns - 1)}, [Shard(last)])


def grouped_matmul_add(self: Any, **_: Any) -> Iterator[Way]:
    yield REPLICATED
    columns = Shard(self.ndim - 1)
    yield Way({"self": columns, "weight": Shard(1)}, [columns])


def all_gather_matmul(**_: Any) -> Iterator[Way]:
    """Yield ways that all cut the rows, since the operator itself gathers those."""
    rows: dict[str, Placement] = {"self": Shard(0), "x1_scale": Shard(0)}
    yield Way(rows, ())
    yield Way(rows | {"x2": Shard(1), "x2_scale": Shard(1), "bias": Shard(0)}, [Shard(1)])


def matmul_reduce_scatter(**_: Any) -> Iterator[Way]:
    """Yield the one way. Each rank has a bias and scales of its own, which lie end to end."""
    scales: dict[str, Placement] = {"x1_scale": Shard(1), "x2_scale": Shard(0)}
    yield Way(scales | {"self": Shard(1), "x2": Shard(0), "bias": Shard(0)}, [Shard(0)])
