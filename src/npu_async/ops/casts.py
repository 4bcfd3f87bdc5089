"""Casts and reshapes that torch_npu offers under names of its own."""

import torch
from torch import Tensor

from npu_async.ops import workspaces
from npu_async.ops.declare import operator
from npu_async.ops.derivative import Derivative, only_shapes

_OF_SELF = Derivative("self", saved=only_shapes("self"))


def _cast(self: Tensor, dtype: torch.dtype | int) -> Tensor:
    """Return a new tensor. Unlike `to`, this never returns its input, and it can give float64."""
    new: Tensor = torch.ops.aten.new_empty(self, self.shape, dtype=dtype)  # it takes a number too
    return new.copy_(self)


for _schema in (
    "npu_dtype_cast(Tensor self, int dtype, int? input_dtype=None) -> Tensor",
    "_npu_dtype_cast(Tensor self, ScalarType dtype) -> Tensor",
):
    operator(_schema, _OF_SELF, on_host=True)(_cast)


@operator(
    "npu_confusion_transpose(Tensor self, int[] perm, int[] shape, bool transpose_first) -> Tensor",
    _OF_SELF,
    workspace=workspaces.packing,
)
def npu_confusion_transpose(
    self: Tensor, perm: list[int], shape: list[int], transpose_first: bool
) -> Tensor:
    """Permute and reshape a tensor, in the order that `transpose_first` gives."""
    if transpose_first:
        return self.permute(perm).reshape(shape)
    return self.reshape(shape).permute(perm)
