"""Shows the core's saturation mode each op of a script, and serves the overflow flag."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npu_async.dropin.native.load import native
from npu_async.dropin.native.values import IssuedOp
from npu_async.dropin.notes import note
from npu_async.dropin.process.bridge import Bridge
from npu_async.dropin.process.launches import Launches
from npu_async.dropin.process.streams import takes_tasks
from npu_async.errors import NotEmulatedError
from npu_async.ops.calls import OpCall, op_named
from npu_async.ops.saturation import UNSCALE, Saturation


class Saturating:
    """Implements `SaturationHooks`, which are called on the thread that runs an op."""

    def __init__(self, bridge: Bridge, launches: Launches) -> None:
        self._process, self._launches = bridge.process, launches
        native.set_saturates(self._process.saturation is not None)

    @property
    def _saturation(self) -> Saturation:
        assert self._process.saturation is not None
        return self._process.saturation

    def replace_kernel(self, op: str, arguments: list[Any], device: int) -> bool:
        """Run an op that has another kernel in this mode, or else return False."""
        if op == UNSCALE:
            gradients, found_inf, inv_scale = arguments
            self._saturation.unscale(gradients, found_inf, inv_scale, device)
        return op == UNSCALE

    def saturate(
        self,
        op: str,
        overload: str,
        arguments: list[Any],
        results: list[Any],
        device: int,
        is_host_copy: bool,
    ) -> None:
        """Clamp what the op has computed."""
        if overload == "triton":
            note("a Triton kernel's results do not saturate here, and set no overflow flag")
            return
        call = OpCall(op_named(f"{op}.{overload}"), tuple(arguments), {})
        is_cast_by_the_host = is_host_copy and not call.by_name()["non_blocking"]
        if not is_cast_by_the_host:
            self._saturation.after_op(call, results, device)

    def read_flag(self, status: Tensor) -> None:
        """Launch an op that sets a tensor's first element if its device has had an overflow."""
        device, on_host = status.device.index, native.on_host(status)

        def read(saturation: Saturation) -> None:
            if saturation.has_overflowed(device):
                with torch.inference_mode():
                    on_host[(0,) * on_host.dim()] = 1

        self._launch("npu_get_float_status", device, read)

    def clear_flag(self, device: int) -> None:
        """Launch an op that clears the device's flag."""
        self._launch("npu_clear_float_status", device, lambda saturation: saturation.clear(device))

    def _launch(self, name: str, device: int, action: Callable[[Saturation], None]) -> None:
        """Run an action in the current stream's order. Outside the mode, no flag is ever set."""
        if (saturation := self._process.saturation) is None:
            return
        issued = IssuedOp(name, device, native.current_stream(device))
        if takes_tasks(self._process, device, issued.stream):
            raise NotEmulatedError(f"a capture of {name}")
        self._launches.run_in_order(issued, lambda: action(saturation))
