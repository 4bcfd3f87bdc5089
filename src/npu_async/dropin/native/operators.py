"""Gives each ATen op that the CPU has a kernel on the device, and says how each is to be run."""

from typing import Any

import torch
from torch import Tensor

from npu_async.dropin.native.load import native

_VIEWS = ("_reshape_alias", "as_strided", "unfold", "view", "view_as_complex", "view_as_real")
_WITHOUT_A_LAUNCH = (*_VIEWS, "is_set_to")
# Composite ops that would go another way, or ask for a refused layout, on seeing this device.
_RUN_WHOLE = (
    "convolution",
    "_convolution",
    "convolution_backward",
    "constant_pad_nd",
    "mode.values",
)
# These use no kernel of the device, or get one elsewhere.
_LEFT_OUT = ("_fused_sdp_choice", "from_file", "_nested_view_from_buffer")
_NEEDING_THE_HOST = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_library = torch.library.Library("aten", "IMPL")


def _dropout(input: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """The CPU's kernel takes no generator, and so would draw from the CPU's."""
    if train is False:
        return input.clone(), torch.ones_like(input, dtype=torch.bool)
    kept = torch.empty_like(input).bernoulli_(1 - p)
    return (input * kept).mul_(0.0 if p == 1 else 1 / (1 - p)), kept.bool()


def _zeros(size: list[int], **options: Any) -> Tensor:
    return torch.zeros(size, **options)


def _gates(hidden: Tensor, bias: Tensor | None) -> Tensor:
    return hidden if bias is None else hidden + bias


def _lstm_cell(
    input: Tensor,
    hidden: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    enter, forget, new, out = (_gates(input, input_bias) + _gates(hidden, hidden_bias)).chunk(4, 1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * new.tanh()
    return out.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def _gru_cell(
    input: Tensor,
    hidden: Tensor,
    state: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    given, own = _gates(input, input_bias).chunk(3, 1), _gates(hidden, hidden_bias).chunk(3, 1)
    reset, keep = (given[0] + own[0]).sigmoid(), (given[1] + own[1]).sigmoid()
    new = (given[2] + reset * own[2]).tanh()
    return (state - new) * keep + new, new.new_empty(0)


def register_operators() -> None:
    _library.impl("native_dropout", _dropout, "PrivateUse1")
    _library.impl("_efficientzerotensor", _zeros, "PrivateUse1")
    # TransformerEncoder then takes its ordinary path, which needs no nested tensors.
    _library.impl("_nested_tensor_from_mask_left_aligned", lambda *_: False, "PrivateUse1")
    # torch calls these for any accelerator, but has only CUDA kernels for them.
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        _library.impl("_thnn_fused_lstm_cell", _lstm_cell, key)
        _library.impl("_thnn_fused_gru_cell", _gru_cell, key)
    registered = torch._C._dispatch_get_registrations_for_dispatch_key
    names = set(registered("CPU")) - set(registered("PrivateUse1"))
    names = {name.removeprefix("aten::") for name in names if name.startswith("aten::")}
    for name in sorted((names | set(_RUN_WHOLE)) - set(_LEFT_OUT)):
        base, _, overload = name.partition(".")
        if base in _WITHOUT_A_LAUNCH:
            native.register_view(name)
            continue
        tags = torch._C._get_operation_overload(f"aten::{base}", overload)[2]
        blocking = base == "index" or not _NEEDING_THE_HOST.isdisjoint(tags)
        tanh_form = base.startswith("gelu")
        native.register_launch(name, blocking, torch.Tag.pointwise in tags, tanh_form)
