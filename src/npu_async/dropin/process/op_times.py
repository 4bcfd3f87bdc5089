"""Says what each op would take on hardware, and logs the sums, in a job that runs by shapes."""

from collections.abc import Iterable
from typing import Any

import torch

from npu_async.checks.state.hooks import never_compiled
from npu_async.dropin.native.values import StreamTimes
from npu_async.events import inputs
from npu_async.ops.calls import op_named
from npu_async.ops.cost_of import OpTime, cost_of, device_ns, host_ns
from npu_async.runtime.process import Process


class OpTimer:
    """Implements `OpTimeHooks`."""

    def __init__(self, process: Process) -> None:
        self._process = process
        self._chip = process.job.topology.chip

    @never_compiled
    def time_of(
        self,
        op: str,
        overload: str,
        arguments: list[Any],
        results: list[Any],
        blocks: bool,
        is_pinned: bool,
    ) -> OpTime:
        found = op_named(f"{op}.{overload}")
        with torch._C.DisableTorchFunction():
            cost = cost_of(found, arguments, results, is_pinned)
        on_device = round(device_ns(cost, self._chip))
        return OpTime(host_ns(found, cost), on_device, blocks or cost.waits)

    def log(self, harvested: Iterable[StreamTimes]) -> None:
        """Log the times of the ops since the last harvest. This runs on the core's thread."""
        for times in harvested:
            sums = times.count, times.host_ns, times.device_ns, times.span_ns, times.waits
            self._process.call(inputs.OpTimes(*sums, device=times.device, stream=times.stream))
