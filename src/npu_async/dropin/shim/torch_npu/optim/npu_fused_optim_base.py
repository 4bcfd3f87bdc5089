"""What the fused optimizers share: parameters and gradients move into flat buffers, once."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from npu_async.dropin.native.rules import warn_once
from torch_npu.utils._error_code import ErrCode, pta_error
from torch_npu.utils.combine_tensors import (
    get_part_combined_tensor,
    is_combined_tensor_valid,
    npu_combine_tensors,
)

Group = dict[str, Any]
_DTYPES = (torch.float32, torch.float16)
_OPTION_NAMES = {"lr": "learning rate", "eps": "epsilon value", "e": "epsilon value"}


@dataclass(frozen=True)
class Fused:
    """A parameter's memory, gradient and state, as they were when it was fused."""

    param: Tensor
    grad: Tensor
    state: dict[str, Any]


def check_option(holds: bool, what: str, value: object) -> None:
    if not holds:
        raise ValueError(f"Invalid {what}: {value}{pta_error(ErrCode.VALUE)}")


def check_not_negative(options: Group, names: str) -> None:
    for name in names.split():
        if isinstance(value := options[name], int | float):
            check_option(value >= 0, _OPTION_NAMES.get(name, f"{name} value"), value)


class NpuFusedOptimizerBase(torch.optim.Optimizer):
    """As on hardware, it keeps reading the gradients that it fused, and no later ones."""

    def __init__(self, params: Iterable[Any], default: Group) -> None:
        super().__init__(params, default)
        self.is_fused_optimizer = True
        self.is_params_grads_combined = self.is_states_combined = False
        self.params_all_group_combined: list[Tensor | None] = [None] * len(_DTYPES)
        self.grads_all_group_combined: list[Tensor | None] = [None] * len(_DTYPES)
        # By group, then by dtype.
        self.params_lists_indexed_by_group: list[list[list[Tensor]]] = []
        self.combined_params_indexed_by_group: list[list[Tensor | None]] = []
        self.combined_grads_indexed_by_group: list[list[Tensor | None]] = []
        self._grads: dict[Tensor, Tensor] = {}
        self._fused: list[list[Fused]] = []  # by group

    def get_combined_params(self) -> list[Tensor | None]:
        return self.params_all_group_combined

    def get_combined_grads(self) -> list[Tensor | None]:
        return self.grads_all_group_combined

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        self._maybe_init_combined_params_and_grads()
        self._maybe_init_combined_states()
        self._warn_of_replaced_gradients()
        for index in range(len(self.param_groups)):
            self._group_step(index)
        return loss

    @torch.no_grad()
    def zero_grad(self, set_to_none: bool = False) -> None:
        if set_to_none:
            text = "set_to_none is not supported in fused optimizers"
            raise ValueError(text + pta_error(ErrCode.VALUE))
        for grads in self._combined_grads():
            grads.zero_()

    @torch.no_grad()
    def clip_grad_norm_fused_(self, max_norm: float, norm_type: float = 2) -> Tensor:
        buffers = self._combined_grads()
        norm = torch.nn.utils.get_total_norm([each.float() for each in buffers], norm_type)
        scale_down(buffers, norm, max_norm)
        return norm

    def _new_state(self, param: Tensor, group: Group) -> dict[str, Any]:
        raise NotImplementedError(pta_error(ErrCode.NOT_SUPPORT))

    def _update(self, param: Tensor, grad: Tensor, state: dict[str, Any], group: Group) -> None:
        raise NotImplementedError(pta_error(ErrCode.NOT_SUPPORT))

    def _group_step(self, group_index: int) -> None:
        for each in self._fused[group_index]:
            self._update(each.param, each.grad, each.state, self.param_groups[group_index])

    def _combined_grads(self) -> list[Tensor]:
        self._maybe_init_combined_params_and_grads()
        return [each for each in self.grads_all_group_combined if each is not None]

    def _maybe_init_combined_params_and_grads(self) -> None:
        if self.is_params_grads_combined:
            return
        everyone = (each for group in self.param_groups for each in group["params"])
        self._grads = {each: each.grad.detach() for each in everyone if each.grad is not None}
        for dtype in {each.dtype for each in self._grads} - set(_DTYPES):
            text = "Fused optimizer's parameters must be either float32 or float16, but received"
            raise TypeError(f"{text} {dtype}{pta_error(ErrCode.TYPE)}")
        for index, dtype in enumerate(_DTYPES):
            params = [each for each in self._grads if each.dtype == dtype]
            self.params_all_group_combined[index] = npu_combine_tensors(params)
            self.grads_all_group_combined[index] = npu_combine_tensors(
                [self._grads[each] for each in params]
            )
        self.is_params_grads_combined = bool(self._grads)
        self.params_lists_indexed_by_group = [
            [[p for p in group["params"] if p in self._grads and p.dtype == d] for d in _DTYPES]
            for group in self.param_groups
        ]
        self.combined_params_indexed_by_group = self._by_group(self.params_all_group_combined)
        self.combined_grads_indexed_by_group = self._by_group(self.grads_all_group_combined)

    def _by_group(self, buffers: list[Tensor | None]) -> list[list[Tensor | None]]:
        columns = []
        for index, buffer in enumerate(buffers):
            lists = (each[index] for each in self.params_lists_indexed_by_group)
            sizes = [sum(map(torch.numel, params)) for params in lists]
            starts = itertools.accumulate(sizes, initial=0)
            pairs = zip(starts, sizes, strict=False)
            columns.append([get_part_combined_tensor(buffer, *pair) for pair in pairs])
        return list(map(list, zip(*columns, strict=True)))

    def _maybe_init_combined_states(self) -> None:
        if self.is_states_combined:
            return
        self._fused = [[] for _ in self.param_groups]
        for fused, group in zip(self._fused, self.param_groups, strict=True):
            for param in filter(self._grads.__contains__, group["params"]):
                state = self.state[param] = self.state[param] or self._new_state(param, group)
                fused.append(Fused(param.data, self._grads[param], state))
        self.is_states_combined = self.is_params_grads_combined

    def _warn_of_replaced_gradients(self) -> None:
        for dtype, buffer in zip(_DTYPES, self.grads_all_group_combined, strict=True):
            grads = [each.grad for each in self._grads if each.dtype == dtype]
            if not is_combined_tensor_valid(buffer, grads):
                warn_once(
                    f"{type(self).__name__} steps with stale gradients, as it would on hardware: "
                    "`.grad` was replaced after the first step, as by `model.zero_grad()`. "
                    "Use `optimizer.zero_grad()` or `zero_grad(set_to_none=False)`."
                )


def scale_down(grads: Iterable[Tensor], norm: Tensor, max_norm: float) -> None:
    factor = (max_norm / (norm + 1e-6)).clamp(max=1)
    for each in grads:
        each.mul_(factor)


def zeroed_state(param: Tensor, names: str) -> dict[str, Any]:
    return {"step": 0, **{name: torch.zeros_like(param) for name in names.split()}}


def with_decay(grad: Tensor, param: Tensor, group: Group) -> Tensor:
    return grad.add(param, alpha=group["weight_decay"]) if group["weight_decay"] else grad
