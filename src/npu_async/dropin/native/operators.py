"""Gives each ATen op that the CPU has a kernel on the device, and says how each is to be run."""

import torch

from npu_async.dropin.native.composed import register_composed
from npu_async.dropin.native.load import native
from npu_async.ops.kernel import on_each_kernel

_VIEWS = ("_reshape_alias", "unfold", "view", "view_as_complex", "view_as_real")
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
_KEEPING_THE_FORMAT = ("add.Tensor", "relu")  # of an input; what the others do is unknown
# `index` waits only for a mask. The other would read out of bounds on a rehearsal's pivots.
_BLOCKING = ("index", "linalg_ldl_solve")
_NEEDING_THE_HOST = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


def register_operators() -> None:
    register_composed()
    on_each_kernel(lambda name: native.register_launch(name, False, False, False, False))
    registered = torch._C._dispatch_get_registrations_for_dispatch_key
    names = set(registered("CPU")) - set(registered("PrivateUse1"))
    for name in registered("PrivateUse1"):
        if name.startswith("c10d::"):
            native.watch_collective(name)
    names = {name.removeprefix("aten::") for name in names if name.startswith("aten::")}
    for name in sorted((names | set(_RUN_WHOLE)) - set(_LEFT_OUT)):
        base, _, overload = name.partition(".")
        if base in _WITHOUT_A_LAUNCH:
            native.register_view(name)
            continue
        tags = torch._C._get_operation_overload(f"aten::{base}", overload)[2]
        blocking = base in _BLOCKING or not _NEEDING_THE_HOST.isdisjoint(tags)
        tanh_form = base.startswith("gelu")
        pointwise = torch.Tag.pointwise in tags
        native.register_launch(name, blocking, pointwise, tanh_form, name in _KEEPING_THE_FORMAT)
