"""Process groups and works."""

import operator
from collections.abc import Generator, Sequence
from typing import Any, Literal, final

from torch import Tensor
from torch.distributed import ReduceOp

from npu_async.api.rank_client import RankClient
from npu_async.api.stream import current_stream_id
from npu_async.events import inputs
from npu_async.hccl.buffers import Buffers
from npu_async.hccl.comm import position
from npu_async.hccl.group import Group as CoreGroup
from npu_async.hccl.watchdog import WatchdogState
from npu_async.hccl.work import Work as CoreWork
from npu_async.runtime.describe import access_of, reduction_of

Reduction = Literal["sum", "avg", "product", "max", "min"] | ReduceOp | ReduceOp.RedOpType
Tensors = Sequence[Tensor]
Splits = Sequence[int] | None


def _as_sizes(splits: Splits) -> tuple[int, ...]:
    return () if splits is None else tuple(map(operator.index, splits))


@final
class Work:
    """A queued collective. Awaiting it blocks until it ends, and raises what the device raised."""

    def __init__(self, client: RankClient, work: CoreWork) -> None:
        self._client = client
        self._work = work

    def __await__(self) -> Generator[Any, None, None]:
        yield from self._client.wait(self._wait_call(host=True), self._work).__await__()

    def wait(self) -> None:
        """Make the current stream wait for it. As on hardware, the host goes on at once."""
        self._client.call(self._wait_call(host=False), self._work)

    def is_completed(self) -> bool:
        """Return whether it has ended, or its communicator has an asynchronous error."""
        return bool(self._client.poll(inputs.QueryWork(target=self._work.call.op), self._work))

    def _wait_call(self, host: bool) -> inputs.WaitWork:
        """Return the input event by which the host, or else the current stream, waits for it."""
        stream = current_stream_id(self._client)
        return inputs.WaitWork(host, target=self._work.call.op, stream=stream)


@final
class Group:
    """One rank's view of a process group.

    Calls are named and ordered as in `torch.distributed`, and `src` and `dst` are global ranks.
    Each is queued behind the current stream and returns its `Work` at once.
    """

    def __init__(self, client: RankClient, core: CoreGroup) -> None:
        self._client = client
        self._core = core

    @property
    def name(self) -> str:
        """The group's name, as in the log's `group` field."""
        return self._core.name

    @property
    def ranks(self) -> Sequence[int]:
        """Its members' global ranks."""
        return self._core.ranks

    @property
    def size(self) -> int:
        """The number of members."""
        return len(self._core.ranks)

    @property
    def index(self) -> int:
        """This rank's position in the group."""
        return self._core.index

    def all_reduce(self, tensor: Tensor, op: Reduction = "sum") -> Work:
        """Replace each member's tensor with the reduction of all."""
        return self._queue("all_reduce", [tensor], op=op)

    def all_reduce_coalesced(self, tensors: Tensors, op: Reduction = "sum") -> Work:
        """Do an `all_reduce` of several tensors, as one call."""
        return self._queue("all_reduce_coalesced", tensors, op=op)

    def reduce(self, tensor: Tensor, dst: int, op: Reduction = "sum") -> Work:
        """Leave the reduction of all members' tensors in that of `dst`."""
        return self._queue("reduce", [tensor], op=op, root=self._index_of(dst))

    def broadcast(self, tensor: Tensor, src: int) -> Work:
        """Copy the tensor of `src` to every member."""
        return self._queue("broadcast", [tensor], root=self._index_of(src))

    def barrier(self) -> Work:
        """Return a work that completes once every member has called this."""
        return self._queue("barrier", [])

    def all_gather(self, outputs: Tensors, input: Tensor) -> Work:
        """Fill `outputs` with each member's input, in rank order."""
        return self._queue("all_gather", [input], outputs)

    def all_gather_into_tensor(self, output: Tensor, input: Tensor) -> Work:
        """Fill `output` with the members' inputs, one after another."""
        return self._queue("all_gather_into_tensor", [input], [output])

    def all_gather_into_tensor_coalesced(self, outputs: Tensors, inputs: Tensors) -> Work:
        """Do an `all_gather_into_tensor` of several pairs, as one call."""
        return self._queue("all_gather_into_tensor_coalesced", inputs, outputs)

    def all_gather_into_tensor_uneven(
        self, output: Tensor, input: Tensor, output_split_sizes: Splits = None
    ) -> Work:
        """Do an `all_gather_into_tensor` whose inputs differ in their first size."""
        splits = (None, output_split_sizes)
        return self._queue("all_gather_into_tensor_uneven", [input], [output], splits=splits)

    def reduce_scatter(self, output: Tensor, inputs: Tensors, op: Reduction = "sum") -> Work:
        """Give each member the reduction of all members' inputs at its own index."""
        return self._queue("reduce_scatter", inputs, [output], op=op)

    def reduce_scatter_tensor(self, output: Tensor, input: Tensor, op: Reduction = "sum") -> Work:
        """Give each member its slice of the reduction of all members' inputs."""
        return self._queue("reduce_scatter_tensor", [input], [output], op=op)

    def reduce_scatter_tensor_coalesced(
        self, outputs: Tensors, inputs: Tensors, op: Reduction = "sum"
    ) -> Work:
        """Do a `reduce_scatter_tensor` of several pairs, as one call."""
        return self._queue("reduce_scatter_tensor_coalesced", inputs, outputs, op=op)

    def reduce_scatter_tensor_uneven(
        self, output: Tensor, input: Tensor, input_split_sizes: Splits = None, op: Reduction = "sum"
    ) -> Work:
        """Do a `reduce_scatter_tensor` whose slices differ in their first size."""
        splits = (input_split_sizes, None)
        return self._queue("reduce_scatter_tensor_uneven", [input], [output], op=op, splits=splits)

    def all_to_all(self, outputs: Tensors, inputs: Tensors) -> Work:
        """Send input N to member N, and receive output N from it."""
        return self._queue("all_to_all", inputs, outputs)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: Splits = None,
        input_split_sizes: Splits = None,
    ) -> Work:
        """Do an `all_to_all` on slices of the first dimension, which are equal by default."""
        splits = (input_split_sizes, output_split_sizes)
        return self._queue("all_to_all_single", [input], [output], splits=splits)

    def scatter(self, output: Tensor, inputs: Tensors | None = None, src: int = 0) -> Work:
        """Give member N input N of `src`."""
        sent = () if inputs is None else inputs
        return self._queue("scatter", sent, [output], root=self._index_of(src))

    def gather(self, input: Tensor, outputs: Tensors | None = None, dst: int = 0) -> Work:
        """Fill the `outputs` of `dst` with each member's input."""
        received = () if outputs is None else outputs
        return self._queue("gather", [input], received, root=self._index_of(dst))

    def send(self, tensor: Tensor, dst: int) -> Work:
        """Send the tensor to `dst`. The work completes only once `dst` receives it."""
        return self._queue("send", [tensor], peers=[dst])

    def recv(self, tensor: Tensor, src: int) -> Work:
        """Fill the tensor with what `src` sends."""
        return self._queue("recv", [], [tensor], peers=[src])

    def batch_isend_irecv(
        self, sends: Sequence[tuple[Tensor, int]] = (), recvs: Sequence[tuple[Tensor, int]] = ()
    ) -> Work:
        """Send and receive lists of (tensor, peer) together, so that no order can deadlock."""
        sent, received = ([tensor for tensor, _ in pairs] for pairs in (sends, recvs))
        peers = [peer for _, peer in (*sends, *recvs)]
        return self._queue("batch_isend_irecv", sent, received, peers=peers)

    def async_error(self) -> int:
        """Poll the communicators, and return an `HcclResult`, which is 0 if all is well."""
        return int(self._client.poll(inputs.PollAsyncError(group=self._live_name())))

    async def comm_name(self, init_comm: bool = True) -> str:
        """Return the communicator's name. With `init_comm=False`, it is "" until there is one."""
        return str(await self._client.wait(inputs.GetCommName(init_comm, group=self._live_name())))

    def set_comm_name(self, name: str) -> None:
        """Name the group's communicator. It can be named only once."""
        self._client.call(inputs.SetCommName(str(name), group=self._live_name()))

    def set_watchdog_status(self, status: Literal["RUN", "STOP"] | int) -> None:
        """Run or stop the group's watchdog, by name or by torch_npu's 1 for RUN and 2 for STOP."""
        known = WatchdogState.__members__.get(status) if isinstance(status, str) else status
        if known not in tuple(WatchdogState):
            raise ValueError(f"status must be 'RUN' (1) or 'STOP' (2), not {status!r}")
        self._client.call(inputs.SetWatchdogStatus(int(known or 0), group=self._live_name()))

    def clear_workmeta_list(self) -> None:
        """Make the group's watchdog forget the works that it is watching."""
        self._client.call(inputs.ClearWorkmetaList(group=self._live_name()))

    async def destroy(self) -> None:
        """Wait for its streams, then release its communicators. A second call does nothing."""
        if not self._core.destroyed:
            await self._client.wait(inputs.DestroyGroup(group=self.name))

    def _live_name(self) -> str:
        """Return the group's name, or raise if it has been destroyed."""
        if self._core.destroyed:
            self._client.check_reachable()
            raise ValueError(f"group {self.name} has been destroyed")
        return self._core.name

    def _index_of(self, rank: int) -> int:
        """Return a global rank's position in the group."""
        index = position(self._core.ranks, operator.index(rank))
        if index is None:
            raise ValueError(f"rank {rank} is not in group {self.name}")
        return index

    def _queue(
        self,
        name: str,
        sent: Tensors,
        received: Tensors = (),
        *,
        op: Reduction | None = None,
        root: int | None = None,
        splits: tuple[Splits, Splits] | None = None,
        peers: Sequence[int] = (),
    ) -> Work:
        """Queue the named collective behind the current stream, and return its work."""
        client = self._client
        if isinstance(sent, Tensor) or isinstance(received, Tensor):
            raise TypeError(f"{name} takes a list of tensors where it was given one tensor")
        buffers = Buffers(name, tuple(sent), tuple(received))
        call = inputs.Collective(
            client.next_id(),
            name,
            tuple(map(client.describe, buffers.inputs)),
            tuple(map(client.describe, buffers.outputs)),
            root=root,
            group=self._live_name(),
            stream=current_stream_id(client),
        )
        if "reduce" in name:
            call.reduce_op, buffers.factor = reduction_of(op)
        if splits:
            call.input_splits, call.output_splits = map(_as_sizes, splits)
        if peers:
            call.peers = tuple(map(self._index_of, peers))
        work = client.call(call, buffers)
        if client.checks_races:
            client.call(access_of(call, self.index, buffers.inputs, buffers.outputs))
        return Work(client, work)

    def __repr__(self) -> str:
        return f"<Group {self.name} of {self.size} ranks>"
