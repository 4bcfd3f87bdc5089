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
    """Holds the flat buffers of one group's parameters of one dtype, and those parameters."""

    param: Tensor
    grad: Tensor
    state: dict[str, Any]  # flat too
    members: list[Tensor]
    member_states: list[dict[str, Any]]
    scratch: list[Tensor]  # flat buffers that last, but are no state

    def parts_of(self, flat: Tensor) -> list[Tensor]:
        """Return each member's part of a flat tensor, in the member's shape."""
        parts = flat.split([member.numel() for member in self.members])
        return [part.view_as(member) for part, member in zip(parts, self.members, strict=True)]


def check_option(holds: bool, what: str, value: object) -> None:
    """Raise upstream's error for an invalid option, unless the condition holds."""
    if not holds:
        raise ValueError(f"Invalid {what}: {value}{pta_error(ErrCode.VALUE)}")


def check_not_negative(options: Group, names: str) -> None:
    for name in names.split():
        if isinstance(value := options[name], int | float):
            check_option(value >= 0, _OPTION_NAMES.get(name, f"{name} value"), value)


class NpuFusedOptimizerBase(torch.optim.Optimizer):
    """Fuses parameters and gradients at its first use.

    As on hardware, it keeps reading the gradients that it fused, and no later ones. It steps whole
    flat buffers, with as many temporaries of their size as upstream's makes.
    """

    _scratch_buffers = 0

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
        norm = torch.nn.utils.get_total_norm([buffer.float() for buffer in buffers], norm_type)
        scale_down(buffers, norm, max_norm)
        return norm

    def _new_state(self, param: Tensor, group: Group) -> dict[str, Any]:
        """Return a parameter's state before its first step."""
        raise NotImplementedError(pta_error(ErrCode.NOT_SUPPORT))

    def _update(self, fused: Fused, group: Group) -> None:
        """Step the flat parameters and their state in place. The step has been counted."""
        raise NotImplementedError(pta_error(ErrCode.NOT_SUPPORT))

    def _group_step(self, group_index: int) -> None:
        for fused in self._fused[group_index]:
            for state in (fused.state, *fused.member_states):
                if "step" in state:
                    state["step"] += 1
            self._update(fused, self.param_groups[group_index])

    def _combined_grads(self) -> list[Tensor]:
        """Return the flat buffer of gradients of each dtype that has any."""
        self._maybe_init_combined_params_and_grads()
        return [buffer for buffer in self.grads_all_group_combined if buffer is not None]

    def _maybe_init_combined_params_and_grads(self) -> None:
        """Move the parameters that have gradients into flat buffers, unless that is done."""
        if self.is_params_grads_combined:
            return
        everyone = (param for group in self.param_groups for param in group["params"])
        self._grads = {param: param.grad.detach() for param in everyone if param.grad is not None}
        for dtype in {param.dtype for param in self._grads} - set(_DTYPES):
            text = "Fused optimizer's parameters must be either float32 or float16, but received"
            raise TypeError(f"{text} {dtype}{pta_error(ErrCode.TYPE)}")
        for index, dtype in enumerate(_DTYPES):
            params = [param for param in self._grads if param.dtype == dtype]
            self.params_all_group_combined[index] = npu_combine_tensors(params)
            self.grads_all_group_combined[index] = npu_combine_tensors(
                [self._grads[param] for param in params]
            )
        self.is_params_grads_combined = bool(self._grads)
        self.params_lists_indexed_by_group = [
            [self._fused_params(group, dtype) for dtype in _DTYPES] for group in self.param_groups
        ]
        self.combined_params_indexed_by_group = self._by_group(self.params_all_group_combined)
        self.combined_grads_indexed_by_group = self._by_group(self.grads_all_group_combined)

    def _fused_params(self, group: Group, dtype: torch.dtype) -> list[Tensor]:
        return [param for param in group["params"] if param in self._grads and param.dtype == dtype]

    def _by_group(self, buffers: list[Tensor | None]) -> list[list[Tensor | None]]:
        """Cut each dtype's buffer into the groups' parts. Return them by group, then by dtype."""
        columns = []
        for index, buffer in enumerate(buffers):
            lists = (by_dtype[index] for by_dtype in self.params_lists_indexed_by_group)
            sizes = [sum(map(torch.numel, params)) for params in lists]
            starts = itertools.accumulate(sizes, initial=0)
            pairs = zip(starts, sizes, strict=False)
            columns.append([get_part_combined_tensor(buffer, *pair) for pair in pairs])
        return list(map(list, zip(*columns, strict=True)))

    def _maybe_init_combined_states(self) -> None:
        """Give each fused parameter its state, unless that is done."""
        if self.is_states_combined:
            return
        self._fused = [[] for _ in self.param_groups]
        for index, lists in enumerate(self.params_lists_indexed_by_group):
            params = self.combined_params_indexed_by_group[index]
            grads = self.combined_grads_indexed_by_group[index]
            for members, param, grad in zip(lists, params, grads, strict=True):
                if param is not None and grad is not None:
                    state = self._flat_state(members, self.param_groups[index])
                    states = [self.state[member] for member in members]
                    scratch = [torch.zeros_like(param) for _ in range(self._scratch_buffers)]
                    self._fused[index].append(Fused(param, grad, state, members, states, scratch))
        self.is_states_combined = self.is_params_grads_combined

    def _flat_state(self, members: list[Tensor], group: Group) -> dict[str, Any]:
        """Give each parameter its state, move that into flat buffers, and return those.

        A state that was loaded is copied, so that the tensors of its source stay as they are.
        """
        tensors: dict[str, list[Tensor]] = {}
        was_loaded = False
        for member in members:
            state = self.state[member]
            for name, value in self._new_state(member, group).items():
                if not isinstance(value, Tensor):
                    state.setdefault(name, value)
                    continue
                if state.get(name) is not None:
                    value.copy_(state[name])
                    was_loaded = True
                state[name] = value
                tensors.setdefault(name, []).append(value)
        # A state with no count of its own tells by this one whether it has been stepped.
        step = int(self.state[members[0]].get("step", was_loaded))
        return {"step": step} | {name: npu_combine_tensors(tensors[name]) for name in tensors}

    def _warn_of_replaced_gradients(self) -> None:
        for dtype, buffer in zip(_DTYPES, self.grads_all_group_combined, strict=True):
            grads = [param.grad for param in self._grads if param.dtype == dtype]
            if not is_combined_tensor_valid(buffer, grads):
                warn_once(
                    f"{type(self).__name__} steps with stale gradients, as it would on hardware: "
                    "`.grad` was replaced after the first step, as by `model.zero_grad()`. "
                    "Use `optimizer.zero_grad()` or `zero_grad(set_to_none=False)`."
                )


def scale_down(grads: Iterable[Tensor], norm: Tensor, max_norm: float) -> None:
    """Scale gradients whose total norm is `norm`, so that it is at most `max_norm`."""
    factor = (max_norm / (norm + 1e-6)).clamp(max=1)
    for grad in grads:
        grad.mul_(factor)


def zeroed_state(param: Tensor, names: Iterable[str]) -> dict[str, Any]:
    """Return a state at step 0, with zeros like the parameter under each name."""
    return {"step": 0, **{name: torch.zeros_like(param) for name in names}}


def with_decay(grad: Tensor, param: Tensor, group: Group) -> Tensor:
    """Return the gradient with the group's weight decay added."""
    return grad.add(param, alpha=group["weight_decay"]) if group["weight_decay"] else grad
