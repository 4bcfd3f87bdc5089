"""Patches of torch's own functions that know only CUDA and its kin, or must heed an NPU."""

import functools
import os
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from npu_async import patches
from npu_async.device.formats import Format
from npu_async.dropin.native.load import native
from npu_async.dropin.notes import note
from npu_async.dropin.process.storages import storages
from npu_async.errors import NotEmulatedError
from torch_npu import npu
from torch_npu._not_emulated import is_an_operator, stand_in
from torch_npu.dynamo._patches import patch_compiler
from torch_npu.utils._error_code import ErrCode, pta_error
from torch_npu.utils._module import _apply_module_patch

_FLEX_ATTENTION = "torch._higher_order_ops.flex_attention"


def patch_torch() -> None:
    """Apply them, each as soon as its module is imported."""
    for name in ("_scatter", "_gather", "_broadcast_coalesced"):
        if not hasattr(torch._C, name):  # CUDA builds have them
            patches.assign(f"torch._C:{name}", _no_data_parallel)
    allow = "torch.nn.parameter:UninitializedTensorMixin._allowed_methods.append"
    patches.call(allow, vars(torch.Tensor)["npu"])
    for target in ("torch.nn:DropoutWithByteMask", "torch.nn.functional:dropout_with_byte_mask"):
        patches.assign(target, stand_in(target.replace(":", ".")))
    for target, decorate in (
        ("torch:__getattr__", _refusing_operators),
        ("torch:Tensor.__repr__", _printing_from_the_host),
        ("torch._tensor_str:_Formatter.__init__", _formatting_on_the_host),
        ("torch:from_dlpack", _taking_npu_tensors),
        ("torch.utils.dlpack:from_dlpack", _taking_npu_tensors),
        ("torch.optim.optimizer:_get_foreach_kernels_supported_devices", _asking_the_chip),
        ("torch.utils.data.dataloader:_MultiProcessingDataLoaderIter.__init__", _synchronizing),
        ("torch.utils.deterministic:_Deterministic.fill_uninitialized_memory", _noting_no_fill),
        ("torch.nn.attention.flex_attention:_validate_device", _checking_only_npus),
    ):
        patches.wrap(target, decorate, lazily=True)
    patches.call("wrapt:register_post_import_hook", _autocast_flex_attention, _FLEX_ATTENTION)
    _apply_module_patch()
    patch_compiler()


def _no_data_parallel(*_: object) -> NoReturn:
    raise NotEmulatedError("nn.DataParallel")


def _refusing_operators(plain: Callable[[str], Any]) -> Callable[[str], Any]:
    """Wrap torch's lookup of missing names, so that it has torch_npu's operators, which raise."""

    def find(name: str) -> Any:
        if not is_an_operator(name):
            return plain(name)

        def refuse(*_: object, **__: object) -> NoReturn:
            text = f"torch.{name} is deprecated and will be removed in future version. "
            text += f"Use torch_npu.{name} instead."
            raise RuntimeError(text + pta_error(ErrCode.NOT_SUPPORT))

        return refuse

    return find


def _printing_from_the_host(plain: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a tensor's `repr`, so that one of another format than ND shows a copy on the host."""

    def show(self: torch.Tensor, **options: Any) -> Any:
        is_on_npu = type(self) is torch.Tensor and native.block_of(self)
        copies = is_on_npu and storages.held(self).descriptor.format is not Format.ND
        return plain(self.cpu() if copies else self, **options)

    return show


def _formatting_on_the_host(choose_format: Callable[..., None]) -> Callable[..., None]:
    """Wrap torch's formatter, whose cast to float64 would warn on an NPU."""

    def on_the_host(self: object, tensor: torch.Tensor) -> None:
        is_plain = type(tensor) is torch.Tensor and tensor.device.type == "npu"
        choose_format(self, tensor.cpu() if is_plain else tensor)

    return on_the_host


def _taking_npu_tensors(plain: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `from_dlpack`, so that it takes an NPU tensor, and none of torch's further options."""

    def from_dlpack(ext_tensor: Any) -> Any:
        is_on_npu = isinstance(ext_tensor, torch.Tensor) and ext_tensor.device.type == "npu"
        return plain(ext_tensor.__dlpack__() if is_on_npu else ext_tensor)

    return from_dlpack


def _asking_the_chip(plain: Callable[[], list[str]]) -> Callable[[], list[str]]:
    """Wrap the list of devices on which an optimizer steps whole lists, which a 310P is not on.

    Asking starts the runtime, even for an optimizer on the host.
    """

    def devices() -> list[str]:
        if not torch.compiler.is_compiling():
            npu.init()
        has_kernels = npu.get_device_name(0) > "Ascend910B"
        return [device for device in plain() if has_kernels or device != "npu"]

    return devices


def _synchronizing(start: Callable[..., None]) -> Callable[..., None]:
    """Wrap the start of a loader's workers, so that it first waits for the device.

    That starts the runtime, so a forked worker can never use a device.
    """

    @functools.wraps(start)
    def synchronize_and_start(*args: Any, **kwargs: Any) -> None:
        if os.environ.get("ASCEND_RT_VISIBLE_DEVICES") != "":
            try:
                npu.synchronize()
            except RuntimeError as error:
                print(error)
        start(*args, **kwargs)

    return synchronize_and_start


def _noting_no_fill(plain: Any) -> Any:
    """Wrap torch's switch for filling new tensors, which an NPU heeds once a program sets it."""

    def set_switch(module: object, is_on: bool) -> None:
        plain.fset(module, is_on)
        if is_on:
            note("fill_uninitialized_memory is not emulated: new NPU tensors are not filled")

    return plain.setter(set_switch)


def _checking_only_npus(_plain: object) -> Callable[..., None]:
    """Return a check for flex attention that takes any type of device, and no mix with an NPU."""

    def validate_device(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
        if query.device.type == "npu" and not query.device == key.device == value.device:
            devices = f"{query.device}, {key.device} and {value.device}"
            raise ValueError(f"Expected query, key, and value to have the same device: {devices}")

    return validate_device


def _autocast_flex_attention(module: Any) -> None:
    """Let flex attention run under autocast, which casts the three inputs of its forward pass."""
    key = torch._C.DispatchKey.AutocastPrivateUse1  # type: ignore[attr-defined]

    def without_autocast(operator: Any, *args: Any, **kwargs: Any) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(key)):
            return operator(*args, **kwargs)

    def forward(*args: Any, **kwargs: Any) -> Any:
        cast: Any = torch.amp.autocast_mode._cast
        inputs = cast(args[:3], "npu", torch.get_autocast_dtype("npu"))
        return without_autocast(module.flex_attention, *inputs, *args[3:], **kwargs)

    backward = functools.partial(without_autocast, module.flex_attention_backward)
    for name, kernel in (("flex_attention", forward), ("flex_attention_backward", backward)):
        if not getattr(module, name).has_kernel_for_dispatch_key(key):
            patches.call(f"{_FLEX_ATTENTION}:{name}.py_impl", key)(kernel)
