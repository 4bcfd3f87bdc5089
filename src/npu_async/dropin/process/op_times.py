"""Says what each op would take on hardware, and logs the sums, in a job that runs by shapes."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.optim import Optimizer

from npu_async.checks.state.hooks import never_compiled
from npu_async.checks.state.names import own_shard, parameters_of
from npu_async.dropin.native.load import native
from npu_async.dropin.native.values import StreamTimes
from npu_async.dropin.process.bridge import Bridge, thread_name
from npu_async.events import inputs
from npu_async.hccl.cost import collective_cost, levels_of
from npu_async.ops.calls import op_named
from npu_async.ops.cost_of import OpTime, cost_of, device_ns, host_ns, host_step_ns
from npu_async.ops.costs import Cost, FusedCollective
from npu_async.settings.rates import RATES, factor_of


class OpTimer:
    """Implements `OpTimeHooks`."""

    def __init__(self, bridge: Bridge) -> None:
        self._bridge, self._process = bridge, bridge.process
        self._topology, self._run = bridge.process.job.topology, bridge.process.job.run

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
        return OpTime(host_ns(found, cost), round(self._device_ns(cost)), blocks or cost.waits)

    def before_step(self, optimizer: Optimizer) -> None:
        """Log the host's time for updating the parameters that it holds, as with offloading."""
        if not self._run.shapes_only:
            return
        stepped = (tensor for tensor in parameters_of(optimizer) if tensor.is_cpu)
        nbytes = sum(own_shard(tensor).nbytes for tensor in stepped if tensor.grad is not None)
        if duration := host_step_ns(nbytes):
            device = self._process.log.device
            times = inputs.OpTimes(count=0, host_ns=duration, device_ns=0, span_ns=duration)
            times.device, times.stream = device, native.current_stream(device)
            self._bridge.call(times)

    @never_compiled
    def name_of_thread(self) -> str | None:
        return thread_name()

    def log(self, harvested: Iterable[StreamTimes]) -> None:
        """Log the times of the ops since the last harvest. This runs on the core's thread."""
        for times in harvested:
            sums = times.count, times.host_ns, times.device_ns, times.span_ns, times.waits
            run = inputs.OpTimes(*sums, device=times.device, stream=times.stream)
            run.thread = times.thread
            self._process.call(run)

    def _device_ns(self, cost: Cost) -> float:
        """Return a kernel's time, less what a collective that is logged apart from it hides."""
        factor = factor_of(cost.family, self._run.calibration)
        alone = device_ns(cost, self._topology.chip) * factor
        if cost.beside is None:
            return alone
        return alone - RATES.fused_overlap * min(alone, self._duration_of(cost.beside))

    def _duration_of(self, collective: FusedCollective) -> int:
        """Return its time among ranks that are neighbours, which the fused kernels are made for."""
        levels = levels_of(self._topology.spread(range(collective.ranks)), self._topology.chip, {})
        return collective_cost(collective.kind, levels, collective.nbytes).duration
