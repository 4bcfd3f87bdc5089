"""What surrounds each kernel of a launch: the check of its tensors' bounds, and saturation."""

from typing import Any

from torch import Tensor
from torch._ops import OpOverload

from npu_async.api import resizes
from npu_async.api.host_kernels import run_kernel
from npu_async.api.rank_client import RankClient
from npu_async.device.block_sizes import ROUNDING
from npu_async.errors import Failure
from npu_async.ops import overruns
from npu_async.ops.calls import OpCall, tensors_of
from npu_async.ops.saturation import UNSCALE
from npu_async.ops.table import touches_data

_RESIZED_EARLY = (
    "a launch finds a storage as it is when the stream gets there; so resize one within a launch, "
    "or after a synchronize"
)


def run_on_device(
    client: RankClient,
    op: OpOverload,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    packs_above: int,
) -> Any:
    """Return an op's results as the rank's device would have them."""
    if resizes.has_shrunk_a_storage:
        short = list(filter(overruns.overruns, tensors_of(*args, *kwargs.values())))
        if short and touches_data(name := op.overloadpacket.__name__):
            return _run_past_the_end(client, name, args, short)
    if (saturation := client.process.saturation) is None:
        return run_kernel(op, args, kwargs, packs_above)
    device = client.process.log.device
    if op.name() == UNSCALE:
        gradients, found_inf, inv_scale = args
        return saturation.unscale(gradients, found_inf, inv_scale, device)
    results = run_kernel(op, args, kwargs, packs_above)
    saturation.after_op(OpCall(op, args, kwargs), results, device)
    return results


def _run_past_the_end(
    client: RankClient, name: str, args: tuple[Any, ...], short: list[Tensor]
) -> Any:
    """Make a copy that does no harm, and raise for any other op on these tensors."""
    is_harmless = all(overruns.stays_in_its_block(tensor, _reach_of(tensor)) for tensor in short)
    try:
        overruns.check_at_the_call(name, short)
        if name != "copy_" or not is_harmless:
            raise overruns.device_failure(name, short[0])
    except Failure as failure:
        client.note_once(_RESIZED_EARLY)
        raise client.process.host.to_exception(failure) from None
    launch = client.process.running
    source_line = getattr(launch.request, "source", None) if launch else None
    client.note_once(overruns.remark_on_copy(short[0], source_line))
    overruns.copy_within_blocks(args[0], args[1], _reach_of)
    return args[0]


def _reach_of(tensor: Tensor) -> overruns.Reach:
    storage = tensor.untyped_storage()
    return overruns.Reach(storage, 0, ROUNDING.size_of(storage.nbytes()))
