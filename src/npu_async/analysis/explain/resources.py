"""Words for who holds what a process could not get."""

from npu_async.events.base import MemoryHolders
from npu_async.events.derived import HostRaised

_WORTH_NAMING = 1 << 30  # of its own communicators' buffers


def _gibibytes(nbytes: int) -> str:
    return f"{nbytes / (1 << 30):,.2f} GiB"


def shortage(raised: HostRaised, memory_fraction: float | None) -> str | None:
    """Say who held the memory or the port that a call failed for, if that is why it failed."""
    if raised.reason == "out-of-memory":
        return _out_of_memory_words(raised.memory, memory_fraction)
    return _port_in_use_words(raised.holder) if raised.reason == "port-in-use" else None


def _out_of_memory_words(holders: MemoryHolders | None, fraction: float | None) -> str:
    parts = ["ran out of device memory"]
    if fraction is not None and fraction < 1:
        parts.append(f"torch.npu.set_per_process_memory_fraction allows it {fraction:g} of that")
    if holders is not None and holders.buffers >= _WORTH_NAMING:
        parts.append(
            f"its {holders.communicators} communicators hold {_gibibytes(holders.buffers)}, twice "
            "HCCL_BUFFSIZE each, so share groups or lower that"
        )
    for rank, nbytes in holders.others if holders else ():
        parts.append(
            f"another process, of rank {rank}, holds {_gibibytes(nbytes)} of the same device"
        )
    return "; ".join(parts)


def _port_in_use_words(holder: int | None) -> str:
    return (
        f"could not connect, since another process, of rank {holder}, has communicators on one of "
        "the same devices; set HCCL_HOST_SOCKET_PORT_RANGE and HCCL_NPU_SOCKET_PORT_RANGE to auto"
    )
