"""Adam and its relatives."""

import math
from collections.abc import Callable, Iterable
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
    scale_down,
    with_decay,
    zeroed_state,
)

State = dict[str, Any]
Betas = tuple[float, float]
_LARGEST_TRUSTED_NORM = 10
# The learning rate's factor after the warm-up, from the progress and the warm-up's length.
_SCHEDULES: dict[str, Callable[[float, float], float]] = {
    "warmup_constant": lambda progress, warmup: 1.0,
    "warmup_cosine": lambda progress, warmup: (1 + math.cos(math.pi * progress)) / 2,
    "warmup_linear": lambda progress, warmup: max((1 - progress) / (1 - warmup), 0),
    "warmup_poly": lambda progress, warmup: math.sqrt(1 - progress),
}


class _WithMoments(NpuFusedOptimizerBase):
    """Keeps the two moments of each parameter's gradient, as Adam does."""

    def _new_state(self, param: Tensor, group: Group) -> State:
        names = ["exp_avg", "exp_avg_sq"]
        if group.get("amsgrad"):
            names.append("max_exp_avg_sq")
        return zeroed_state(param, names)


def _check_betas(betas: Betas) -> None:
    for index, beta in enumerate(betas):
        check_option(0 <= beta < 1, f"beta parameter at index {index}", beta)


def _move_moments(state: State, grad: Tensor, betas: Betas) -> None:
    """Move both moments towards the gradient."""
    state["exp_avg"].mul_(betas[0]).add_(grad, alpha=1 - betas[0])
    state["exp_avg_sq"].mul_(betas[1]).addcmul_(grad, grad, value=1 - betas[1])


def _corrected(state: State, group: Group) -> tuple[float, Tensor]:
    """Return the step size and the denominator, after bias correction."""
    variance = state["exp_avg_sq"]
    if group.get("amsgrad"):
        variance = torch.maximum(state["max_exp_avg_sq"], variance, out=state["max_exp_avg_sq"])
    first, second = (1 - beta ** state["step"] for beta in group["betas"])
    return group["lr"] / first, (variance.sqrt() / math.sqrt(second)).add_(group["eps"])


class NpuFusedAdam(_WithMoments):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
    ) -> None:
        options = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        check_not_negative(options, "lr eps weight_decay")
        _check_betas(betas)
        super().__init__(params, options | {"amsgrad": amsgrad})

    def _update(self, fused: Fused, group: Group) -> None:
        param, state = fused.param, fused.state
        grad = self._decay(fused.grad, param, group)
        _move_moments(state, grad, group["betas"])
        step_size, denominator = _corrected(state, group)
        param.addcdiv_(state["exp_avg"], denominator, value=-step_size)

    def _decay(self, grad: Tensor, param: Tensor, group: Group) -> Tensor:
        """Apply the weight decay, and return the gradient to step with."""
        return with_decay(grad, param, group)


class NpuFusedAdamW(NpuFusedAdam):
    """Decays the weights themselves, and not through the gradient."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad)

    def _decay(self, grad: Tensor, param: Tensor, group: Group) -> Tensor:
        param.mul_(1 - group["lr"] * group["weight_decay"])
        return grad


def _unit_rows(matrix: Tensor, eps: float) -> Tensor:
    """Return the matrix with each row scaled to a length of one."""
    unit: Tensor = matrix / (matrix.norm(dim=1, keepdim=True) + eps)
    return unit


def _project(step: Tensor, param: Tensor, grad: Tensor, group: Group) -> bool:
    """Take the part along a scale-invariant weight out of its step. Return whether it is one."""
    row_counts = (len(param), 1) if param.dim() > 1 else ()  # by channel, then as a whole
    for rows in row_counts:
        weights = param.reshape(rows, -1)
        unit = _unit_rows(weights, group["eps"])
        slope = _unit_rows(grad.reshape(rows, -1), group["eps"])
        if (unit * slope).sum(1).abs().max() < group["delta"] / math.sqrt(weights.shape[1]):
            along = (unit * step.reshape(rows, -1)).sum(1, keepdim=True)
            step.sub_((unit * along).view_as(step))
            return True
    return False


class NpuFusedAdamP(_WithMoments):
    """Drops the part of a step that would only rescale a scale-invariant weight."""

    _scratch_buffers = 2

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        delta: float = 0.1,
        wd_ratio: float = 0.1,
        nesterov: bool = False,
    ) -> None:
        options = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(
            params, options | {"delta": delta, "wd_ratio": wd_ratio, "nesterov": nesterov}
        )

    def _update(self, fused: Fused, group: Group) -> None:
        param, grad, state = fused.param, fused.grad, fused.state
        step, decay_ratio = fused.scratch
        _move_moments(state, grad, group["betas"])
        step_size, denominator = _corrected(state, group)
        mean = state["exp_avg"]
        if group["nesterov"]:
            mean = grad.lerp(mean, group["betas"][0])
        step.copy_(mean / denominator)
        parts = zip(*map(fused.parts_of, (step, param, grad, decay_ratio)), strict=True)
        for own_step, weights, own_grad, ratio in parts:
            ratio.fill_(group["wd_ratio"] if _project(own_step, weights, own_grad, group) else 1)
        if group["weight_decay"]:
            param.mul_(1 - group["lr"] * group["weight_decay"] * decay_ratio)
        param.add_(step, alpha=-step_size)


class NpuFusedLamb(_WithMoments):
    """Scales each parameter's step by the ratio of the parameter's norm to the step's."""

    _scratch_buffers = 3  # one has the ratios; upstream keeps squares in the other two

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0,
        adam: bool = False,
        use_global_grad_norm: bool = False,
    ) -> None:
        options = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        check_not_negative(options, "lr eps")
        _check_betas(betas)
        super().__init__(params, options)
        self.adam, self.use_global_grad_norm = adam, use_global_grad_norm
        self.global_grad_norm: Tensor | float = 1.0

    def _group_step(self, group_index: int) -> None:
        if self.use_global_grad_norm and not group_index:
            grads = [grad.float() for grad in self._combined_grads()]
            self.global_grad_norm = torch.nn.utils.get_total_norm(grads).clamp(min=1)
        super()._group_step(group_index)

    def _update(self, fused: Fused, group: Group) -> None:
        param, grad, state = fused.param, fused.grad, fused.state
        if self.use_global_grad_norm:
            grad = grad / self.global_grad_norm
        _move_moments(state, grad, group["betas"])
        step = state["exp_avg"] / (state["exp_avg_sq"].sqrt() + group["eps"])
        if group["weight_decay"]:
            step.add_(param, alpha=group["weight_decay"])
        trust = fused.scratch[0].fill_(1)
        if not self.adam:
            parts = zip(*map(fused.parts_of, (param, step, trust)), strict=True)
            for weights, own_step, ratio in parts:
                trusted, length = weights.norm().clamp(max=_LARGEST_TRUSTED_NORM), own_step.norm()
                ratio.fill_(torch.where((trusted == 0) | (length == 0), 1, trusted / length))
        param.addcmul_(step, trust, value=-group["lr"])


class NpuFusedBertAdam(_WithMoments):
    """Steps with no bias correction, and with its own clipping and schedule."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: Any = required,
        warmup: float = -1,
        t_total: int = -1,
        schedule: str = "warmup_linear",
        b1: float = 0.9,
        b2: float = 0.999,
        e: float = 1e-6,
        weight_decay: float = 0.01,
        max_grad_norm: float = 1.0,
    ) -> None:
        options = {"lr": lr, "schedule": schedule, "warmup": warmup, "t_total": t_total, "b1": b1}
        options |= {"b2": b2, "e": e, "weight_decay": weight_decay, "max_grad_norm": max_grad_norm}
        check_not_negative(options, "lr e")
        check_option(0 <= warmup < 1 or warmup == -1, "warmup", warmup)
        check_option(schedule in _SCHEDULES, "schedule parameter", schedule)
        _check_betas((b1, b2))
        super().__init__(params, options)
        self.max_grad_norm = max_grad_norm

    def _update(self, fused: Fused, group: Group) -> None:
        param, grad, state = fused.param, fused.grad, fused.state
        if self.max_grad_norm > 0:
            scale_down([grad], grad.float().norm(), self.max_grad_norm)
        lr, warmup = group["lr"], group["warmup"]
        if group["t_total"] != -1:
            progress = (state["step"] - 1) / group["t_total"]
            after_warmup = _SCHEDULES[group["schedule"]]
            lr *= progress / warmup if progress < warmup else after_warmup(progress, warmup)
        _move_moments(state, grad, (group["b1"], group["b2"]))
        step = state["exp_avg"] / (state["exp_avg_sq"].sqrt() + group["e"])
        step = with_decay(step, param, group)
        param.sub_(step * lr)
