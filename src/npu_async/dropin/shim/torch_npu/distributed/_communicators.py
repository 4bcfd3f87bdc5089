"""Finds a communicator by the name that `get_hccl_comm_name` gave, for fused operators."""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from npu_async.dropin.process.state import state
from npu_async.ops.declare import need
from npu_async.ops.kernel import has_values


class Communicator:
    """Runs the collectives of a fused operator on a group, and has the stream wait for each."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self.size: int = backend.size()

    def all_gather(self, output: Tensor, input: Tensor) -> None:
        self._backend._allgather_base(output, input).wait()

    def reduce_scatter(self, output: Tensor, input: Tensor) -> None:
        self._backend._reduce_scatter_base(output, input).wait()

    def all_reduce(self, tensor: Tensor) -> None:
        self._backend.allreduce([tensor]).wait()

    def all_to_all(
        self, output: Tensor, input: Tensor, output_rows: list[int], input_rows: list[int]
    ) -> None:
        self._backend.alltoall_base(output, input, output_rows, input_rows).wait()


class _ShapesOnly:
    """Stands in for a communicator during tracing, when nothing is sent and none need exist."""

    def __init__(self, size: int) -> None:
        self.size = size

    def __getattr__(self, name: str) -> Any:
        return lambda *_: None


def named(name: str, tensor: Tensor, world_size: int) -> Any:
    """Return the communicator of that name, or a stand-in if the tensor has no values."""
    if not has_values(tensor):
        return _ShapesOnly(world_size)
    backend = state.session().groups.owner_of(lambda group: group.connected_name() == name)
    need(backend is not None, f"no communicator has the name {name!r}")
    return Communicator(backend)


def of_neighbours(size: int) -> Communicator:
    """Return the communicator of the block of `size` consecutive ranks that has this rank."""
    first = dist.get_rank() // size * size
    ranks = tuple(range(first, first + size))
    backend = state.session().groups.owner_of(lambda group: tuple(group.ranks) == ranks)
    need(backend is not None, f"no process group has the ranks {list(ranks)}")
    return Communicator(backend)
