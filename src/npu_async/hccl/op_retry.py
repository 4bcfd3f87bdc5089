"""Which failures HCCL's op retry can rescue, by the conditions in its guide."""

from collections.abc import Iterable

import msgspec

from npu_async.events.base import Placement
from npu_async.events.inputs import Collective
from npu_async.settings.execution import Execution

# torch_npu gives HCCL these calls' own tensors. Those on lists go through flat buffers.
_MAY_BE_IN_PLACE = ("all_gather_into_tensor", "reduce_scatter_tensor", "all_to_all_single")


class OpRetry(msgspec.Struct, array_like=True, frozen=True):
    """Holds the op retry that one end of a communicator has asked for."""

    levels: tuple[str, ...]
    wait: int  # from a failure to the last try
    has_zero_copy: bool
    why_off: str  # empty if it is on

    def obstacle_between(self, placement: Placement, rank: int, peers: Iterable[int]) -> str:
        """Say why nothing is retried on the links from a rank to these peers, or return ""."""
        if self.why_off:
            return self.why_off
        for peer in sorted(peers):
            if placement.servers[peer] == placement.servers[rank]:
                return f"the link to rank {peer} is within a server"
            level = "L1" if placement.pods[peer] == placement.pods[rank] else "L2"
            if level not in self.levels:
                return f"the link to rank {peer} needs {level}:1 in HCCL_OP_RETRY_ENABLE"
        return ""

    def spoiled_input(self, call: Collective) -> str:
        """Say why a call's first try may have overwritten its input, or return ""."""
        inputs = {tensor.block for tensor in call.inputs}
        if call.name.startswith(_MAY_BE_IN_PLACE) and any(
            tensor.block in inputs for tensor in call.outputs
        ):
            return "its input and its output share a storage"
        if self.has_zero_copy and call.name.startswith(("all_reduce", "reduce_scatter")):
            return "with zero copy it changes its input"
        if call.replay_of is not None and call.name.startswith("all_reduce"):
            return "in a graph it changes its input"
        return ""


def retry_for(
    execution: Execution, chip_family: str, knows_host_ips: bool, has_zero_copy: bool
) -> OpRetry | None:
    """Return a new communicator's op retry, or None if none has been asked for."""
    if not execution.retry_levels:
        return None
    why_off = ""
    if chip_family != "A3":
        why_off = "only an A3 has it"
    elif execution.mode in ("AIV", "HOST"):
        why_off = f"it is off in the expansion mode {execution.mode}"
    elif not knows_host_ips:
        why_off = "the rank table lacks a host_ip"
    return OpRetry(execution.retry_levels, execution.retry_wait, has_zero_copy, why_off)
