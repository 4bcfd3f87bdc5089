"""Runs an op in the precision that its row gives it under autocast."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only

from npu_async.ops.calls import op_named
from npu_async.ops.row import Autocast
from npu_async.ops.table import ROWS, row_of


def autocast_ops() -> Iterator[OpOverload]:
    """Yield each overload that autocast acts on."""
    for row in ROWS:
        if row.autocast is not None:
            for overload in row.autocast_overloads:
                yield op_named(f"aten::{row.op_name}.{overload}")


class Autocaster(NamedTuple):
    """Autocast for the type of device that a front door's tensors have."""

    device_type: str
    key: str  # its dispatch key
    cast: Callable[[torch.dtype, Tensor], Tensor]

    def run(self, op: OpOverload, *args: Any, **kwargs: Any) -> Any:
        """Cast the arguments, and run the op with autocast off."""
        keys = torch._C.DispatchKeySet(torch._C._dispatch_key_parse(self.key))
        with torch._C._ExcludeDispatchKeyGuard(keys):
            args, kwargs = self._cast_arguments(row_of(op.name()).autocast, args, kwargs)
            return op(*args, **kwargs)

    def _cast_arguments(
        self, policy: Autocast | None, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if policy is Autocast.REFUSED:
            raise RuntimeError(
                "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to "
                "autocast. Use binary_cross_entropy_with_logits or BCEWithLogitsLoss, with no "
                "sigmoid before it."
            )
        if policy is Autocast.FLOAT32_UNLESS_GIVEN:
            is_given = any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values()))
            if is_given or not self._is_castable(args[0]):
                return args, kwargs
            return args, {**kwargs, "dtype": torch.float32}
        is_wide = policy is Autocast.FLOAT32 or (policy is Autocast.WIDEST and self._has_wide(args))
        dtype = torch.float32 if is_wide else torch.get_autocast_dtype(self.device_type)
        return tree_map_only(
            self._is_castable, lambda tensor: self.cast(dtype, tensor), (args, kwargs)
        )

    def _has_wide(self, args: tuple[Any, ...]) -> bool:
        castable = filter(self._is_castable, tree_leaves(args))
        return any(tensor.dtype is torch.float32 for tensor in castable)

    def _is_castable(self, value: object) -> bool:
        return (
            isinstance(value, Tensor)
            and value.device.type == self.device_type
            and value.is_floating_point()
            and value.dtype is not torch.float64
        )
