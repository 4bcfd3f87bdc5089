"""torch_npu's scaler of the loss, as far as it differs from torch's."""

from typing import Any

import torch

from torch_npu._not_emulated import stand_ins
from torch_npu.npu.utils import is_support_inf_nan

__getattr__ = stand_ins(__name__)


class GradScaler(torch.amp.GradScaler):
    """Scales as torch's does, but one overflow skips all later steps of the iteration.

    Without `dynamic` the scale never changes, and no step is skipped.
    """

    def __init__(
        self,
        init_scale: float = 65536.0,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        dynamic: bool = True,
        enabled: bool = True,
    ) -> None:
        super().__init__("npu", init_scale, growth_factor, backoff_factor, growth_interval, enabled)
        self._dynamic = dynamic
        self._has_overflow = False

    def _unscale_grads_(self, *args: Any, **kwargs: Any) -> Any:
        """Unscale, and report an overflow if any optimizer has had one in this iteration."""
        found = super()._unscale_grads_(*args, **kwargs)
        if self._dynamic and found:
            device = self._scale.device  # type: ignore[union-attr]
            flag = torch.stack([overflow.to(device) for overflow in found.values()]).sum()
            if not is_support_inf_nan() and torch.distributed.is_initialized():
                torch.distributed.all_reduce(flag)
            self._has_overflow |= bool(flag)
        for overflow in found.values():
            overflow.fill_(self._has_overflow)
        return found

    def _maybe_opt_step(
        self, optimizer: Any, optimizer_state: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if self._has_overflow:
            print("Gradient overflow. Skipping step")
            return None
        return optimizer.step(*args, **kwargs)

    def update(self, new_scale: float | torch.Tensor | None = None) -> None:
        if self._enabled and not self._dynamic and new_scale is None:
            new_scale = self.get_scale()
        super().update(new_scale)
        self._has_overflow = False

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "dynamic": self._dynamic} if self._enabled else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if self._enabled:
            self._dynamic = state_dict["dynamic"]
