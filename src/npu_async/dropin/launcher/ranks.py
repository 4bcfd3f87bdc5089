"""What each rank is given as it starts, be it by `--nproc` or by a folded job's own torchrun."""

import ctypes
import os

from torch.distributed import TCPStore
from torch.distributed.elastic.rendezvous import RendezvousInfo
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

from npu_async.dropin.job.connection import LOOPBACK
from npu_async.dropin.name_lookup import without_dns
from npu_async.dropin.store_socket import listening_on_loopback

RENDEZVOUS = "npu_async"


class LoopbackRendezvous(StaticTCPRendezvous):
    """Makes a new store for each attempt, or a restarted rank would read dead addresses."""

    def __init__(self, run_id: str = "npu_async") -> None:
        super().__init__(LOOPBACK, 0, 0, 1, run_id, 600)

    def get_backend(self) -> str:
        return RENDEZVOUS

    @without_dns()
    def next_rendezvous(self) -> RendezvousInfo:
        own_socket = listening_on_loopback(0)
        self.master_port = own_socket["port"]
        self._store = TCPStore(LOOPBACK, is_master=True, wait_for_workers=False, **own_socket)
        # A worker that destroyed its copy would wait for a thread that it does not have.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._store))
        return super().next_rendezvous()


def placement_variables(rank: int, nodes: int, per_node: int) -> dict[str, str]:
    """Return the variables by which torchrun on the rank's own node would say where it is."""
    node, local_rank = divmod(rank, per_node)
    numbers = {
        **dict.fromkeys(("RANK", "ROLE_RANK"), rank),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), nodes * per_node),
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": per_node,
        "GROUP_RANK": node,
        "GROUP_WORLD_SIZE": nodes,
    }
    if nodes > 1 and "NODE_RANK" in os.environ:  # Each node's script would have set its own.
        numbers["NODE_RANK"] = node
    return {name: str(number) for name, number in numbers.items()}
