"""The start of RPC: all ranks meet, and each checks everyone's device maps."""

import asyncio
from collections.abc import Iterable, Mapping

from npu_async.api.rpc import Rpc
from npu_async.errors import Failure, InputError
from npu_async.events import inputs
from npu_async.hccl.comm import name_ranks
from npu_async.runtime import device_maps
from npu_async.runtime.device_maps import DeviceLike, Worker


class _Round:
    """The ranks that have come to one `init_rpc`, and what came of it."""

    def __init__(self) -> None:
        self.present: dict[int, tuple[Rpc, Worker]] = {}  # by rank
        self.is_complete = asyncio.Event()
        self.peers: dict[str | int, Rpc] = {}  # by name and by rank
        self.problem: Failure | None = None

    def complete(self) -> None:
        """Check all workers' names and maps, and let the ranks go on."""
        workers: dict[str, Worker] = {}
        try:
            for index, (rpc, worker) in sorted(self.present.items()):
                if rpc.name in workers:
                    raise Failure(f"RPC worker name {rpc.name} is not unique.")
                workers[rpc.name] = worker
                self.peers[index] = self.peers[rpc.name] = rpc
            device_maps.validate(workers)
            self._check_reach(workers)
        except Failure as failure:
            self.problem = failure
        self.is_complete.set()

    def _check_reach(self, workers: dict[str, Worker]) -> None:
        """Refuse a map that names a device other than its worker's one."""
        for caller, worker in workers.items():
            for callee, device_map in worker.maps.items():
                for name, used in ((caller, device_map.keys()), (callee, device_map.values())):
                    own = f"npu:{self.peers[name]._device.index}"
                    if others := sorted(set(used) - {own, device_maps.CPU}):
                        text = (
                            f"{caller}'s device map for {callee} names {others[0]} of {name}, but "
                            f"in the async API a rank has one device, and {name}'s is {own}"
                        )
                        raise Failure(text, kind=InputError)


class RpcMeeting:
    """The place where a cluster's ranks wait for each other in `init_rpc`."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._round: _Round | None = None

    async def join(
        self,
        rpc: Rpc,
        maps: Mapping[str, Mapping[DeviceLike, DeviceLike]],
        devices: Iterable[DeviceLike],
    ) -> None:
        """Wait until all ranks have come, and give `rpc` its peers. Raise what the checks found."""
        client = rpc._client
        process, rank = client.process, client.process.log.rank
        try:
            own_maps = {name: device_maps.to_device_map(given) for name, given in maps.items()}
            listed = device_maps.to_device_list(devices, "devices")
        except Failure as failure:
            raise process.host.to_exception(failure) from None
        current = self._round = self._round or _Round()
        current.present[rank] = (rpc, Worker(len(process.job.topology.visible), own_maps, listed))
        if len(current.present) == self._ranks:
            self._round = None
            current.complete()
        try:
            await asyncio.wait_for(current.is_complete.wait(), rpc._timeout or None)
        except asyncio.TimeoutError:
            absent = name_ranks(
                [peer for peer in range(self._ranks) if peer not in current.present]
            )
            raise RuntimeError(f"init_rpc waited {rpc._timeout} s in vain for {absent}") from None
        finally:
            if not current.is_complete.is_set() and current.present[rank][0] is rpc:
                asyncio.get_running_loop().call_soon(current.present.pop, rank, None)
        if current.problem is not None:
            raise process.host.to_exception(current.problem)
        rpc._peers = current.peers
        client.call(inputs.RpcInit(rpc.name, own_maps))
