"""SGD, Adadelta and the two kinds of RMSprop."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.optim.optimizer import required

from torch_npu.optim.npu_fused_optim_base import (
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
        return {}

    def _update(self, param: Tensor, grad: Tensor, state: State, group: Group) -> None:
        step, momentum = with_decay(grad, param, group), group["momentum"]
        if momentum:
            if (buffer := state.get("momentum_buffer")) is None:
                buffer = state["momentum_buffer"] = step.clone()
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

    def _update(self, param: Tensor, grad: Tensor, state: State, group: Group) -> None:
        grad, rho, eps = with_decay(grad, param, group), group["rho"], group["eps"]
        state["step"] += 1
        state["square_avg"].mul_(rho).addcmul_(grad, grad, value=1 - rho)
        step = (state["acc_delta"] + eps).sqrt() / (state["square_avg"] + eps).sqrt() * grad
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
        """Count a step, and return the gradient's moving mean square, or its variance."""
        state["step"] += 1
        alpha = group["alpha"]
        square: Tensor = state["square_avg"].mul_(alpha).addcmul_(grad, grad, value=1 - alpha)
        if not group["centered"]:
            return square
        mean = state["grad_avg"].mul_(alpha).add_(grad, alpha=1 - alpha)
        return square.addcmul(mean, mean, value=-1)

    def _with_momentum(self, step: Tensor, state: State, group: Group) -> Tensor:
        """Return the step after passing it through the momentum, if there is any."""
        if group["momentum"] > 0:
            step = state["momentum_buffer"].mul_(group["momentum"]).add_(step)
        return step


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

    def _update(self, param: Tensor, grad: Tensor, state: State, group: Group) -> None:
        grad = with_decay(grad, param, group)
        step = grad / (self._variance(grad, state, group).sqrt() + group["eps"])
        param.add_(self._with_momentum(step, state, group), alpha=-group["lr"])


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

    def _update(self, param: Tensor, grad: Tensor, state: State, group: Group) -> None:
        if group["decoupled_decay"]:
            param.mul_(1 - group["weight_decay"])
        else:
            grad = with_decay(grad, param, group)
        step = grad / (self._variance(grad, state, group) + group["eps"]).sqrt()
        inner, outer = (group["lr"], 1) if group["lr_in_momentum"] else (1, group["lr"])
        param.add_(self._with_momentum(step * inner, state, group), alpha=-outer)
