"""torch_npu's scaler of the loss, as far as it differs from torch's."""

import inspect
import warnings
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.amp.grad_scaler import OptState, _MultiDeviceReplicator

from npu_async.dropin.notes import note
from torch_npu._not_emulated import stand_ins
from torch_npu.npu import utils
from torch_npu.npu.amp.common import amp_definitely_not_available
from torch_npu.utils._error_code import ErrCode, pta_error

__getattr__ = stand_ins(__name__)


class GradScaler(torch.amp.GradScaler):
    """Scales as torch's does, but one overflow skips all later steps of the iteration.

    The host decides each step and each change of the scale, and so waits for the device. Without
    `dynamic` the scale never changes, and no step is skipped.
    """

    _scale: Any
    _growth_tracker: Any

    def __init__(
        self,
        init_scale: float = 65536.0,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        dynamic: bool = True,
        enabled: bool = True,
    ) -> None:
        if enabled and amp_definitely_not_available():
            warnings.warn("GradScaler is enabled, but NPU is not available.", stacklevel=2)
            enabled = False
        if enabled and growth_factor <= 1:
            raise ValueError(f"The growth factor must be > 1.0.{pta_error(ErrCode.VALUE)}")
        if enabled and backoff_factor >= 1:
            raise ValueError(f"The backoff factor must be < 1.0.{pta_error(ErrCode.VALUE)}")
        super().__init__("npu", init_scale, growth_factor, backoff_factor, growth_interval, enabled)
        self._dynamic = dynamic
        self._has_overflow = False
        self._clear_overflow_flag = False  # whether that has been done in this iteration
        self._dist_initialized = False
        self._dist_overflow_count: Tensor | None = None

    def scale(self, outputs: Any) -> Any:
        if not self._enabled:
            return outputs
        self._begin_iteration()
        return self._scaled(outputs)

    def unscale_(self, optimizer: Any) -> None:
        if not self._enabled:
            return
        self._check_scale_growth_tracker("unscale_")
        state = self._per_optimizer_states[id(optimizer)]
        if state["stage"] is OptState.UNSCALED:
            text = "unscale_() has already been called on this optimizer since the last update()."
            raise RuntimeError(text + pta_error(ErrCode.INTERNAL))
        if state["stage"] is OptState.STEPPED:
            text = "unscale_() is being called after step()."
            raise RuntimeError(text + pta_error(ErrCode.INTERNAL))
        state["found_inf_per_device"] = self._unscale(optimizer)
        state["stage"] = OptState.UNSCALED

    def step(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """Step as torch's does, but hand itself to an optimizer that unscales by itself."""
        unscales_itself = getattr(optimizer, "_step_supports_amp_scaling", False)
        if not (self._enabled and unscales_itself) or "closure" in kwargs:
            return super().step(optimizer, *args, **kwargs)
        self._check_scale_growth_tracker("step")
        state = self._per_optimizer_states[id(optimizer)]
        if state["stage"] is OptState.STEPPED:
            text = "step() has already been called since the last update()."
            raise RuntimeError(text + pta_error(ErrCode.INTERNAL))
        if "grad_scaler" not in inspect.signature(type(optimizer).step).parameters:
            note(
                f"torch_npu's scalers pass grad_scaler= to the step of {type(optimizer).__name__}, "
                "which torch's optimizers refuse; drop fused=True, or use torch.amp.GradScaler"
            )
        result = optimizer.step(*args, **kwargs | {"grad_scaler": self})
        state["stage"] = OptState.STEPPED
        return result

    def update(self, new_scale: float | Tensor | None = None) -> None:
        if not self._enabled:
            return
        self._check_scale_growth_tracker("update")
        if new_scale is not None:
            self._set_scale(_checked_scale(new_scale, self._scale.device))
        elif self._dynamic:
            self._npu_update_scale()
        self._per_optimizer_states.clear()
        self._has_overflow = self._clear_overflow_flag = False

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "dynamic": self._dynamic} if self._enabled else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if self._enabled:
            self._dynamic = state_dict["dynamic"]

    @staticmethod
    def get_npu_overflow_flag() -> bool:
        return bool(torch.ops.npu.npu_get_float_status(torch.zeros(8, device="npu")).cpu()[0])

    @staticmethod
    def clear_npu_overflow_flag() -> None:
        torch.ops.npu.npu_clear_float_status(torch.zeros(8, device="npu"))

    def _begin_iteration(self) -> None:
        """Prepare for an overflow. Whether ranks share one is settled at the very first call."""
        if self._dist_overflow_count is None:
            self._dist_initialized = dist.is_initialized()
            self._dist_overflow_count = torch.zeros(1, dtype=torch.float32, device="npu")
        if self._dynamic and not self._clear_overflow_flag:
            if not utils.is_support_inf_nan():
                self.clear_npu_overflow_flag()
            self._clear_overflow_flag = True

    def _scaled(self, outputs: object) -> Any:
        if isinstance(outputs, Tensor):
            return self._scaled_tensor(outputs)
        if not isinstance(outputs, Iterable):
            text = "outputs must be a Tensor or an iterable of Tensors"
            raise TypeError(text + pta_error(ErrCode.TYPE))
        scaled = map(self._scaled, outputs)
        return type(outputs)(scaled) if isinstance(outputs, list | tuple) else scaled

    def _scaled_tensor(self, tensor: Tensor) -> Tensor:
        if tensor.device.type != "npu":
            raise ValueError(f"Device type of outputs should be npu.{pta_error(ErrCode.VALUE)}")
        return super().scale(tensor)

    def _unscale(self, optimizer: Any) -> dict[torch.device, Tensor]:
        """Unscale the optimizer's gradients, and return each device's flag of an overflow."""
        found_inf = torch.zeros_like(self._scale)
        return self._unscale_grads_(optimizer, self._scale.reciprocal(), found_inf, False)

    @torch.no_grad()
    def _unscale_grads_(
        self, optimizer: Any, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool
    ) -> dict[torch.device, Tensor]:
        """Unscale, and report an overflow if any optimizer has had one in this iteration."""
        flags, factors = _MultiDeviceReplicator(found_inf), _MultiDeviceReplicator(inv_scale)
        if hasattr(optimizer, "is_fused_optimizer"):
            optimizer._maybe_init_combined_params_and_grads()
            lists = [[flat] for flat in optimizer.grads_all_group_combined if flat is not None]
        else:
            lists = gradients_by_kind(optimizer, allow_fp16)
        for grads in lists:
            flag, factor = flags.get(grads[0].device), factors.get(grads[0].device)
            if self._dynamic:
                torch._amp_foreach_non_finite_check_and_unscale_(grads, flag, factor)
                self._has_overflow |= flag.item() > 0
            else:
                for grad in grads:
                    grad.mul_(factor)
        self._sync_dist_overflow_count()
        own_flag = flags.get(found_inf.device)
        if self._has_overflow:
            own_flag.add_(1)
        return flags._per_device_tensors

    def _sync_dist_overflow_count(self) -> None:
        """Share an overflow among the ranks, in saturation mode, where no gradient carries it."""
        if self._dynamic and self._dist_initialized and not utils.is_support_inf_nan():
            assert self._dist_overflow_count is not None
            dist.all_reduce(self._dist_overflow_count.fill_(self._has_overflow))
            self._has_overflow = self._has_overflow or bool(self._dist_overflow_count)

    def _maybe_opt_step(
        self, optimizer: Any, optimizer_state: Any, *args: Any, **kwargs: Any
    ) -> Any:
        flags = optimizer_state["found_inf_per_device"].values()
        if self._dynamic and (any(flag.item() for flag in flags) or self._has_overflow):
            print("Gradient overflow. Skipping step")
            return None
        return optimizer.step(*args, **kwargs)

    def _set_scale(self, scale: Tensor) -> None:
        self._scale = scale

    def _npu_update_scale(self) -> None:
        if self._has_overflow:
            self._scale.mul_(self._backoff_factor)
            self._growth_tracker.zero_()
            print(f"Loss scaler reducing loss scale to {self._scale.item()}")
        elif self._growth_tracker.add_(1).item() == self._growth_interval:
            if not (grown := self._scale * self._growth_factor).isinf():
                self._scale = grown
            self._growth_tracker.zero_()
            print(f"Loss scaler increasing loss scale to {self._scale.item()}")


def gradients_by_kind(optimizer: Any, allow_fp16: bool) -> list[list[Tensor]]:
    """Return the values of an optimizer's gradients, in one list for each device and dtype."""
    lists = defaultdict(list)
    for group in optimizer.param_groups:
        for grad in (param.grad for param in group["params"] if param.grad is not None):
            if grad.dtype is torch.float16 and not allow_fp16:
                raise TypeError(f"Attempting to unscale FP16 gradients.{pta_error(ErrCode.TYPE)}")
            lists[grad.device, grad.dtype].append(grad._values() if grad.is_sparse else grad)
    return list(lists.values())


def _checked_scale(scale: object, device: torch.device) -> Tensor:
    """Return a scale that the program has given as a tensor, or raise as torch_npu does."""
    if isinstance(scale, float):
        return torch.full((), scale, dtype=torch.float32, device=device)
    text = (
        "new_scale should be a float or a 1-element torch.npu.FloatTensor with requires_grad=False."
    )
    if not isinstance(scale, Tensor) or (scale.device.type, scale.dtype) != ("npu", torch.float32):
        raise TypeError(text + pta_error(ErrCode.TYPE))
    if scale.numel() != 1 or scale.requires_grad:
        raise ValueError(text + pta_error(ErrCode.VALUE))
    return scale
