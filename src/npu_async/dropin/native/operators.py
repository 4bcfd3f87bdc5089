"""Gives each ATen op that the CPU has a kernel on the device, and says how each is to be run."""

import torch

from npu_async.dropin import environment
from npu_async.dropin.native.composed import register_composed
from npu_async.dropin.native.load import native
from npu_async.ops.acceptance import rule_for
from npu_async.ops.kernel import on_each_kernel

_VIEWS = ("_reshape_alias", "unfold", "view", "view_as_complex", "view_as_real")
_WITHOUT_A_LAUNCH = (*_VIEWS, "is_set_to")
# Composite ops that would go another way, or ask for a refused layout, on seeing this device.
_RUN_WHOLE = (
    "convolution",
    "_convolution",
    "convolution_backward",
    "constant_pad_nd",
    "embedding",  # so that a bad index is logged under this name
    "mode.values",
)
# These use no kernel of the device, or get one elsewhere.
_LEFT_OUT = ("_fused_sdp_choice", "from_file", "_nested_view_from_buffer")
_KEEPING_THE_FORMAT = ("add.Tensor", "relu")  # of an input; what the others do is unknown
_NEEDING_THE_HOST = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


def register_operators() -> None:
    register_composed()
    on_each_kernel(lambda name: native.register_launch(name, native.Traits()))
    registered = torch._C._dispatch_get_registrations_for_dispatch_key
    names = set(registered("CPU")) - set(registered("PrivateUse1"))
    for name in registered("PrivateUse1"):
        if name.startswith("c10d::"):
            native.watch_collective(name)
    names = {name.removeprefix("aten::") for name in names if name.startswith("aten::")}
    for name in sorted((names | set(_RUN_WHOLE)) - set(_LEFT_OUT)):
        if name.partition(".")[0] in _WITHOUT_A_LAUNCH:
            native.register_view(name)
        else:
            native.register_launch(name, _traits_of(name))


def _traits_of(name: str) -> native.Traits:
    base, _, overload = name.partition(".")
    tags = torch._C._get_operation_overload(f"aten::{base}", overload)[2]
    traits, rule = native.Traits(), rule_for(name, environment.chip().family)
    traits.blocking = base == "index" or rule.falls_back or not _NEEDING_THE_HOST.isdisjoint(tags)
    traits.contiguous = torch.Tag.pointwise in tags
    traits.tanh_form = base.startswith("gelu")
    traits.keeps_format = name in _KEEPING_THE_FORMAT
    traits.limits_dimensions, traits.falls_back = rule.limits_dimensions, rule.falls_back
    traits.indexes, traits.multiplies = rule.indexes, rule.multiplies
    traits.takes_int32_indices = rule.takes_int32_indices
    for dtype in rule.refused:
        traits.refuse(dtype)
    return traits
