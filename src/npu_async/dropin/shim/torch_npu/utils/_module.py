"""How torch_npu moves a module to a device, and which weights it gives an internal format."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from npu_async import patches
from npu_async.device.formats import Format
from npu_async.dropin.process.storages import storages
from torch_npu._not_emulated import stand_ins
from torch_npu.npu import npu_config

__getattr__ = stand_ins(__name__)


def _apply_module_patch() -> None:
    patches.assign("torch.nn:Module.cast_weight", cast_weight)
    patches.assign("torch.nn:Module.npu", npu)
    patches.wrap("torch.nn:Module.to", _casting_weights)


def npu(self: nn.Module, device: int | None = None) -> Any:
    """Move the module to an NPU. Unlike a tensor's method, this takes only the device's number."""
    target = torch.device("npu") if device is None else torch.device("npu", device)
    cast_weight(self, target)
    return self._apply(lambda tensor: tensor.npu(target))


def cast_weight(self: nn.Module, device: torch.device | None) -> None:
    """Move to the device each weight that the options give an internal format, and cast it."""
    if device is None or "npu" not in str(device):
        return
    if npu_config.get_mm_bmm_format_nd() and npu_config.is_jit_compile_false():
        return
    for module in self.modules():
        for weight, format in _formats_of_weights(module):
            if weight is not None:
                weight.data = storages.cast(weight.data.to(device), int(format))


def _formats_of_weights(module: nn.Module) -> list[tuple[Any, Format]]:
    """Return the module's own tensors that the options ask to cast, each with its format."""
    if not npu_config.get_mm_bmm_format_nd():
        if isinstance(module, nn.Linear):
            return [(module.weight, Format.FRACTAL_NZ)]
        if isinstance(module, nn.MultiheadAttention):
            weights = module.q_proj_weight, module.k_proj_weight, module.v_proj_weight
            return [(weight, Format.FRACTAL_NZ) for weight in weights]
    if npu_config.is_jit_compile_false():
        return []
    if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
        tensors = module.weight, module.bias, module.running_mean, module.running_var
        return [(tensor, Format.NC1HWC0) for tensor in tensors]
    if isinstance(module, nn.Conv2d) and module.groups == 1:
        return [(module._parameters.get("weight"), Format.FRACTAL_Z)]
    if isinstance(module, nn.Conv3d) and not isinstance(module, nn.LazyConv3d):
        return [(module.weight, Format.FRACTAL_Z_3D)]
    return []


def _casting_weights(plain: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `Module.to`, so that it casts weights, and reorders only tensors of 4 dimensions."""

    @functools.wraps(plain)
    def to(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
        cast_weight(self, device)
        if memory_format is None:
            return plain(self, *args, **kwargs)

        def reorder(tensor: Tensor) -> Tensor:
            return tensor.to(memory_format=memory_format) if tensor.dim() == 4 else tensor

        return plain(self, device, dtype, non_blocking)._apply(reorder)

    return to
