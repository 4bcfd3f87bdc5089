"""Optimizer steps."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from npu_async.ops import workspaces
from npu_async.ops.declare import kernel, need, note, operator
from npu_async.ops.dtypes import HALF, need_floats, wide

_SCALARS = "beta1_power beta2_power lr weight_decay beta1 beta2 epsilon".split()
_ADAM_W = (
    "Scalar beta1_power, Scalar beta2_power, Scalar lr, Scalar weight_decay, Scalar beta1, "
    "Scalar beta2, Scalar epsilon, Tensor grad, Tensor? max_grad_norm, bool? amsgrad, "
    "bool? maximize"
)


@operator(f"npu_apply_adam_w({_ADAM_W}) -> (Tensor, Tensor, Tensor)", on_host=True)
def _without_out(**_: object) -> NoReturn:
    """Refuse the overload that has no `out`, as torch_npu does."""
    raise RuntimeError("npu_apply_adam_w is not implemented for Tensor")


def adam_w(
    beta1_power: float,
    beta2_power: float,
    lr: float,
    weight_decay: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    grad: Tensor,
    max_grad_norm: Tensor | None,
    amsgrad: bool | None,
    maximize: bool | None,
    out: list[Tensor],
) -> list[Tensor]:
    """Take one AdamW step on the weights, mean and variance in `out`.

    The powers are those of the step before. `max_grad_norm` is AMSGrad's largest variance.
    """
    need_floats(grad, *out)
    need(all(tensor.shape == grad.shape for tensor in out), "var, m, v and grad differ in shape")
    need(max_grad_norm is not None or not amsgrad, "if amsgrad is true, max_grad_norm is needed")
    weights, mean, variance = map(wide, out)
    gradient = -wide(grad) if maximize else wide(grad)
    mean = mean * beta1 + gradient * (1 - beta1)
    largest = variance = variance * beta2 + gradient.square() * (1 - beta2)
    if amsgrad and max_grad_norm is not None:
        largest = torch.maximum(variance, max_grad_norm)
    spread = (largest / (1 - beta2_power * beta2)).sqrt() + epsilon
    weights = weights * (1 - lr * weight_decay) - lr / (1 - beta1_power * beta1) * mean / spread
    return [target.copy_(new) for target, new in zip(out, (weights, mean, variance), strict=True)]


def _with_rounded_scalars(out: list[Tensor], **arguments: Any) -> list[Tensor]:
    """Take the step as torch_npu does, which gives the kernel each scalar in the weights' dtype."""
    need(len(out) == 3, f"out should hold var, m and v, not {len(out)} tensors")
    if out[0].dtype in HALF:
        for name in _SCALARS:
            arguments[name] = out[0].new_full((), arguments[name]).float()
    return adam_w(out=out, **arguments)


_launch = kernel(
    "npu_apply_adam_w.out", _with_rounded_scalars, writes=["out"], workspace=workspaces.packing
)


def _fills_its_storage(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()


@operator(
    f"npu_apply_adam_w.out({_ADAM_W}, *, Tensor(a!)[] out) -> (Tensor, Tensor, Tensor)",
    on_host=True,
)
def _with_out(out: list[Tensor], grad: Tensor, **arguments: Any) -> tuple[Tensor, ...]:
    """Take the step. As on hardware, a part of a larger buffer is stepped in a copy."""
    if out and torch.tensor(arguments["beta2"], dtype=out[0].dtype, device="cpu") == 1:
        note(f"rounds beta2 to 1 in {out[0].dtype}, as on hardware, so the variance stays as it is")
    with torch.no_grad():
        stepped = [
            tensor
            if _fills_its_storage(tensor)
            else tensor.clone(memory_format=torch.contiguous_format)
            for tensor in out
        ]
        if not _fills_its_storage(grad):
            # torch_npu allocates a copy of such an input too, before it finds that it needs none.
            grad.new_empty(grad.shape)
        _launch(out=stepped, grad=grad, **arguments)
        for tensor, copy in zip(out, stepped, strict=True):
            if copy is not tensor:
                tensor.copy_(copy)
    return tuple(out)
