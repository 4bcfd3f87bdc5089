"""`torch.npu.FloatTensor` and its kin."""

from typing import Any

import torch


class _TensorType(type):
    """Makes classes such as `FloatTensor`, whose calls and instances are plain NPU tensors."""

    dtype: torch.dtype
    host_type: Any

    def __call__(cls, *args: Any, device: Any = None) -> torch.Tensor:
        target = torch.device("npu", device) if isinstance(device, int) else device or "npu"
        if args and all(isinstance(size, int) for size in args):
            return torch.empty(args, dtype=cls.dtype, device=target)
        tensor: torch.Tensor = cls.host_type(*args).to(target)
        return tensor

    def __instancecheck__(cls, value: object) -> bool:
        is_on_npu = isinstance(value, torch.Tensor) and value.device.type == "npu"
        return is_on_npu and getattr(value, "dtype", None) is cls.dtype


def _tensor_type(name: str) -> _TensorType:
    host_type = getattr(torch, name)
    fields = {"dtype": host_type.dtype, "host_type": host_type, "layout": torch.strided}
    return _TensorType(f"torch.npu.{name}", (), fields)  # `Tensor.type` goes by the name


_KINDS = ("Bool", "Byte", "Char", "Short", "Int", "Long", "Half", "Float", "Double", "BFloat16")
TENSOR_TYPES = {f"{kind}Tensor": _tensor_type(f"{kind}Tensor") for kind in _KINDS}


class _StorageType(type):
    """Makes classes such as `FloatStorage`, whose calls and instances are typed NPU storages."""

    dtype: torch.dtype

    def __call__(cls, *args: Any) -> Any:
        return TENSOR_TYPES[cls.__name__.replace("Storage", "Tensor")](*args)._typed_storage()

    def __instancecheck__(cls, value: object) -> bool:
        is_on_npu = isinstance(value, torch.TypedStorage) and value.device.type == "npu"
        return is_on_npu and getattr(value, "dtype", None) is cls.dtype


STORAGE_TYPES = {
    f"{kind}Storage": _StorageType(
        f"{kind}Storage", (), {"dtype": TENSOR_TYPES[f"{kind}Tensor"].dtype}
    )
    for kind in _KINDS
}
