"""The scaler that torch_npu puts in the place of FSDP's, which would turn itself off."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.amp.grad_scaler import _MultiDeviceReplicator

from torch_npu._not_emulated import stand_ins
from torch_npu.npu.amp.grad_scaler import GradScaler, gradients_by_kind
from torch_npu.npu.utils import npu_check_overflow
from torch_npu.utils._error_code import ErrCode, pta_error

__getattr__ = stand_ins(__name__)


class _ShardedGradScaler(GradScaler):
    """Skips a step on all ranks if any rank's shard has an overflow.

    Gradients may be in float16, and on the host. Each optimizer is judged by its own gradients.
    """

    def __init__(
        self,
        device: str = "npu",
        init_scale: float = 65536.0,
        backoff_factor: float = 0.5,
        growth_factor: float = 2.0,
        growth_interval: int = 2000,
        enabled: bool = True,
        process_group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__(init_scale, growth_factor, backoff_factor, growth_interval, True, enabled)
        self._device = device
        self.process_group = process_group

    def _begin_iteration(self) -> None:
        """Leave the overflow flag as it is, since upstream's sharded scaler never clears it."""

    def _scaled_tensor(self, tensor: Tensor) -> Tensor:
        if tensor.device.type not in ("npu", "cpu"):
            raise ValueError(f"Device type of outputs is not supported.{pta_error(ErrCode.VALUE)}")
        return torch.amp.GradScaler.scale(self, tensor).to(tensor.dtype)

    def _unscale(self, optimizer: Any) -> dict[torch.device, Tensor]:
        found_inf = self._scale.new_zeros(1)
        flags = self._unscale_grads_(optimizer, self._scale.reciprocal(), found_inf, True)
        sent = [
            flag.to(self._device) if flag.device.type == "cpu" else flag for flag in flags.values()
        ]
        works = [dist.all_reduce(flag, group=self.process_group, async_op=True) for flag in sent]
        for work in works:
            work.wait()
        for flag, total in zip(flags.values(), sent, strict=True):
            if flag is not total:
                flag.copy_(total)
        return flags

    @torch.no_grad()
    def _unscale_grads_(
        self, optimizer: Any, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool = True
    ) -> dict[torch.device, Tensor]:
        flags, factors = _MultiDeviceReplicator(found_inf), _MultiDeviceReplicator(inv_scale)
        for grads in gradients_by_kind(optimizer, allow_fp16):
            device = grads[0].device
            if device.type == "cpu":
                flag = flags._per_device_tensors.setdefault(device, torch.zeros(1, device=device))
                _unscale_on_the_host(grads, flag, inv_scale.item())
            else:
                flag, factor = flags.get(device), factors.get(device)
                torch._amp_foreach_non_finite_check_and_unscale_(grads, flag, factor)
        if not flags._per_device_tensors:  # a rank with no shard takes part in the sum too
            flags.get(found_inf.device)
        return flags._per_device_tensors

    def _set_scale(self, scale: Tensor) -> None:
        self._scale.copy_(scale)

    def _npu_update_scale(self) -> None:
        states = self._per_optimizer_states.values()
        flags = [flag for state in states for flag in state["found_inf_per_device"].values()]
        if not flags:
            text = "No inf checks were recorded prior to update."
            raise RuntimeError(text + pta_error(ErrCode.INTERNAL))
        if any(flag.item() for flag in flags):
            self._scale.mul_(self._backoff_factor)
            self._growth_tracker.zero_()
        elif self._growth_tracker.add_(1).item() == self._growth_interval:
            self._scale.mul_(self._growth_factor)
            self._growth_tracker.zero_()


def _unscale_on_the_host(grads: list[Tensor], found_inf: Tensor, factor: float) -> None:
    """Unscale up to the first gradient that has an overflow, and then set the flag."""
    for grad in grads:
        if npu_check_overflow(grad):
            found_inf.fill_(1)
            return
        grad.mul_(factor)
