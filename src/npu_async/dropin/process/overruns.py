"""Applies the core's rules to a script's op on a tensor that overruns its storage."""

from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import Tensor

from npu_async.device.block_sizes import ROUNDING
from npu_async.dropin.native import rules
from npu_async.dropin.native.load import native
from npu_async.dropin.native.values import IssuedOp
from npu_async.dropin.notes import note
from npu_async.dropin.process.bridge import Bridge
from npu_async.dropin.process.launches import Launches
from npu_async.dropin.process.streams import takes_tasks
from npu_async.errors import Failure
from npu_async.events.source import calling_line
from npu_async.ops import overruns

_COPY = "copy_"


class Overruns:
    """Implements `OverrunHooks`. The program's threads call it."""

    def __init__(self, bridge: Bridge, launches: Launches) -> None:
        self._process, self._launches = bridge.process, launches

    def stand_ins_for(self, op: str, overload: str, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Raise, or have the device fail. Return the tensors that the op may run on instead."""
        if overload == "triton":  # Such a kernel's every address is checked as it runs.
            return tensors
        name = op.rpartition(":")[2]
        _check_at_the_call(name, tensors)
        stand_ins = [torch.empty_like(tensor) for tensor in tensors]
        self._fail_the_device(name, tensors[0])
        return stand_ins

    def copy_past_the_end(self, target: Tensor, source: Tensor, non_blocking: bool) -> None:
        """Make the copy if it does no harm on hardware, and else raise or have the device fail."""
        if not target.numel():
            return
        tensors = list(filter(overruns.overruns, (source, target)))
        _check_at_the_call(_COPY, tensors)
        is_harmless = all(overruns.stays_in_its_block(one, _reach_of(one)) for one in tensors)
        if is_harmless and not target.is_cpu:
            note(overruns.remark_on_copy(tensors[0], calling_line()))
            overruns.copy_within_blocks(target, source, _reach_of)
            return
        issued = self._fail_the_device(_COPY, tensors[0])
        if (target.is_cpu or source.is_cpu) and not non_blocking:
            self._launches.admit(issued, blocking=True)

    def _fail_the_device(self, name: str, tensor: Tensor) -> IssuedOp:
        """Queue a launch that fails as its stream reaches it, and return that."""
        error = rules.to_exception(overruns.device_failure(name, tensor))
        device = tensor.device.index
        issued = IssuedOp(name, device, native.current_stream(device))
        if takes_tasks(self._process, device, issued.stream):  # Each replay would fail.
            raise error

        def fail() -> NoReturn:
            raise error

        self._launches.queue(issued, fail, 0)
        return issued


def _check_at_the_call(name: str, tensors: Sequence[Tensor]) -> None:
    """Raise what torch_npu would, and for a host tensor, which on hardware may crash the host."""
    try:
        overruns.check_at_the_call(name, tensors)
    except Failure as failure:
        raise rules.to_exception(failure) from None
    for tensor in tensors:
        if tensor.is_cpu:
            raise RuntimeError(f"{overruns.use_in_words(name, tensor)}, on the host")


def _reach_of(tensor: Tensor) -> overruns.Reach:
    storage = tensor.untyped_storage()
    lender = native.lender_of(storage)
    owner = storage if lender is None else lender
    return overruns.Reach(owner, native.place_of(storage).offset, ROUNDING.size_of(owner.nbytes()))
