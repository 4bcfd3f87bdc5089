"""Over OpInfo's samples, an op by shapes gives the shapes, dtypes and strides that it computes.

The samples are small, so their floats are marked as absent to send them that way.
"""

import pytest
import torch
from opinfo import OPS, dtype_of, evaluate, is_listed, samples_of
from torch.utils._pytree import tree_map

from npu_async.dropin.shapes.storages import mark
from npu_async.ops.values import Values

pytestmark = pytest.mark.filterwarnings("ignore")
SAMPLES_PER_OP = 3
# Of these, all is compared but what they do to an empty `out=`.
OTHER_OUT = {"the CPU's kernel refuses one": "normal normal.number_mean"}


def forget_floats(tensor):
    if tensor.is_floating_point() or tensor.is_complex():
        mark(tensor.untyped_storage(), Values.ABSENT)


def outline(value):
    """Return what shapes can say of a result. The stride of a length of one means nothing."""
    if not isinstance(value, torch.Tensor):
        return type(value)
    strides = [stride for size, stride in zip(value.shape, value.stride(), strict=True) if size > 1]
    return f"{value.dtype} {list(value.shape)} {strides if value.numel() else ''}"


def cases():
    for op in OPS:
        yield pytest.param(op, dtype_of(op), id=op.full_name)
        if op.name.startswith(("nn.functional", "native_")) and op.supports_dtype(
            torch.bfloat16, "cpu"
        ):
            yield pytest.param(op, torch.bfloat16, id=f"{op.full_name}-bfloat16")


@pytest.mark.parametrize(("op", "dtype"), list(cases()))
def test_an_op_by_shapes_agrees_with_the_computed_one(op, dtype, monkeypatch):
    monkeypatch.setenv("NPU_ASYNC_OPERATOR_REFUSALS", "warn")
    compared = 0
    for sample in samples_of(op, dtype):
        try:
            evaluate(op, sample, "cpu")
        except Exception:  # a form that this op lacks on the CPU too
            continue
        computed, _ = evaluate(op, sample, "npu")
        by_shapes, _ = evaluate(op, sample, "npu", forget_floats)
        if is_listed(op, OTHER_OUT):
            by_shapes["out"] = computed["out"] = None
        assert by_shapes["views"] == computed["views"]
        assert tree_map(outline, by_shapes) == tree_map(outline, computed)
        if (compared := compared + 1) == SAMPLES_PER_OP:
            break
    assert compared, "no sample ran on the CPU"
