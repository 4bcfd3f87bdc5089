"""SGD, Adadelta and the two kinds of RMSprop."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import required

from torch_npu.optim.npu_fused_optim_base import (
    Fused,
    Group,
    NpuFusedOptimizerBase,
    check_not_negative,
    check_option,
    with_decay,
    zeroed_state,
)
from torch_npu.utils._error_code import ErrCode, pta_error

State = dict[str, Any]


class NpuFusedSGD(NpuFusedOptimizerBase):
    def __init__(
        self,
        params: Iterable[Any],
        lr: Any = required,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        options = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        check_not_negative(options, "lr momentum weight_decay")
        if nesterov and (not momentum or dampening):
            text = "Nesterov momentum requires a momentum and zero dampening"
            raise ValueError(text + pta_error(ErrCode.VALUE))
        super().__init__(params, options | {"dampening": dampening, "nesterov": nesterov})

    def _new_state(self, param: Tensor, group: Group) -> State:
        return {"momentum_buffer": torch.zeros_like(param)} if group["momentum"] else {}

    def _update(self, fused: Fused, group: Group) -> None:
        param, grad, state = fused.param, fused.grad, fused.state
        step, momentum = with_decay(grad, param, group), group["momentum"]
        if momentum:
            buffer = state["momentum_buffer"]
            if state["step"] == 1:
                buffer.copy_(step)
            else:
                buffer.mul_(momentum).add_(step, alpha=1 - group["dampening"])
            step = step.add(buffer, alpha=momentum) if group["nesterov"] else buffer
        param.add_(step, alpha=-group["lr"])


class NpuFusedAdadelta(NpuFusedOptimizerBase):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
    ) -> None:
        options = {"lr": lr, "rho": rho, "eps": eps, "weight_decay": weight_decay}
        check_not_negative(options, "lr eps weight_decay")
        check_option(0 <= rho <= 1, "rho value", rho)
        super().__init__(params, options)

    def _new_state(self, param: Tensor, group: Group) -> State:
        return zeroed_state(param, ["square_avg", "acc_delta"])

    def _update(self, fused: Fused, group: Group) -> None:
        param, grad, state = fused.param, fused.grad, fused.state
        grad, rho, eps = with_decay(grad, param, group), group["rho"], group["eps"]
        state["square_avg"].mul_(rho).addcmul_(grad, grad, value=1 - rho)
        root = (state["square_avg"] + eps).sqrt_()
        step = (state["acc_delta"] + eps).sqrt_().div_(root).mul_(grad)
        state["acc_delta"].mul_(rho).addcmul_(step, step, value=1 - rho)
        param.add_(step, alpha=-group["lr"])


class _RMSprop(NpuFusedOptimizerBase):
    """Has what both kinds of RMSprop share."""

    def __init__(self, params: Iterable[Any], **options: Any) -> None:
        check_not_negative(options, "lr eps momentum weight_decay alpha")
        super().__init__(params, options)

    def _new_state(self, param: Tensor, group: Group) -> State:
        names = ["square_avg"]
        if group["momentum"] > 0:
            names.append("momentum_buffer")
        if group["centered"]:
            names.append("grad_avg")
        return zeroed_state(param, names)

    def _variance(self, grad: Tensor, state: State, group: Group) -> Tensor:
        """Return a new tensor with the gradient's moving mean square, or with its variance."""
        square: Tensor = state["square_avg"]
        if not group["centered"]:
            return square.clone()
        mean = state["grad_avg"].lerp_(grad, 1 - group["alpha"])
        return square.addcmul(mean, mean, value=-1)

    def _descend(self, fused: Fused, grad: Tensor, root: Tensor, group: Group) -> None:
        """Step by the gradient over the root, through the momentum if there is any."""
        if group["momentum"] > 0:
            buffer = fused.state["momentum_buffer"].mul_(group["momentum"])
            inner, outer = (group["lr"], 1) if group.get("lr_in_momentum") else (1, group["lr"])
            fused.param.add_(buffer.addcdiv_(grad, root, value=inner), alpha=-outer)
        else:
            fused.param.addcdiv_(grad, root, value=-group["lr"])


class NpuFusedRMSprop(_RMSprop):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
    ) -> None:
        options = {"lr": lr, "alpha": alpha, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, **options, momentum=momentum, centered=centered)

    def _update(self, fused: Fused, group: Group) -> None:
        param, grad, state = fused.param, fused.grad, fused.state
        grad = with_decay(grad, param, group)
        state["square_avg"].mul_(group["alpha"]).addcmul_(grad, grad, value=1 - group["alpha"])
        root = self._variance(grad, state, group).sqrt_().add_(group["eps"])
        self._descend(fused, grad, root, group)


class NpuFusedRMSpropTF(_RMSprop):
    """Steps as TensorFlow's does: the mean square starts at one, and epsilon is under the root."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        alpha: float = 0.9,
        eps: float = 1e-10,
        weight_decay: float = 0,
        momentum: float = 0.0,
        centered: bool = False,
        decoupled_decay: bool = False,
        lr_in_momentum: bool = True,
    ) -> None:
        options = {"lr": lr, "alpha": alpha, "eps": eps, "weight_decay": weight_decay}
        options |= {"decoupled_decay": decoupled_decay, "lr_in_momentum": lr_in_momentum}
        super().__init__(params, **options, momentum=momentum, centered=centered)

    def _new_state(self, param: Tensor, group: Group) -> State:
        state = super()._new_state(param, group)
        state["square_avg"].fill_(1)
        return state

    def _update(self, fused: Fused, group: Group) -> None:
        param, grad, state = fused.param, fused.grad, fused.state
        if group["decoupled_decay"]:
            param.mul_(1 - group["weight_decay"])
        else:
            grad = with_decay(grad, param, group)
        state["square_avg"].add_(grad.square() - state["square_avg"], alpha=1 - group["alpha"])
        root = self._variance(grad, state, group).add_(group["eps"]).sqrt_()
        self._descend(fused, grad, root, group)
