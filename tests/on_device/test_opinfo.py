"""PyTorch's own OpInfo samples give the same on the device as on the CPU."""

import pytest
import torch
from opinfo import LEFT_OUT, OPS, dtype_of, evaluate, is_listed, op_db, samples_of, tensors
from torch.utils._pytree import tree_map

pytestmark = pytest.mark.filterwarnings("ignore")
SAMPLES_PER_OP = 4
# Of these, only shapes, dtypes and aliasing are compared.
OTHER_VALUES = {
    "the device has its own generator": """
        bernoulli cauchy exponential geometric log_normal multinomial normal normal.in_place
        normal.number_mean rand_like randint randint_like randn randn_like uniform svd_lowrank
        pca_lowrank nn.functional.rrelu nn.functional.dropout nn.functional.dropout2d
        nn.functional.dropout3d nn.functional.alpha_dropout
        nn.functional.feature_alpha_dropout.with_train nn.functional.multi_head_attention_forward
        nn.functional.scaled_dot_product_attention nn.functional.fractional_max_pool2d
        nn.functional.fractional_max_pool3d
    """,
    "the memory is not initialised": """
        empty empty_like empty_permuted empty_strided new_empty new_empty_strided
    """,
    "torch_npu always takes the tanh form": "nn.functional.gelu",
}


def without_values(value):
    return torch.zeros_like(value) if isinstance(value, torch.Tensor) else value


@pytest.fixture(autouse=True)
def every_dtype(monkeypatch):
    """Let refused dtypes through, since these tests are about values."""
    monkeypatch.setenv("NPU_ASYNC_OPERATOR_REFUSALS", "warn")


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.full_name)
def test_op_agrees_with_the_cpu(op, either_way):
    compared = 0
    for sample in samples_of(op, dtype_of(op)):
        try:
            expected, _ = evaluate(op, sample, "cpu")
        except Exception:  # a form that this op lacks on the CPU too
            continue
        got, devices = evaluate(op, sample, "npu:1")
        torch.npu.synchronize(1)
        on_host = tree_map(lambda x: x.detach().cpu() if tensors([x]) else x, got)
        if is_listed(op, OTHER_VALUES):
            on_host, expected = tree_map(without_values, (on_host, expected))
        torch.testing.assert_close(on_host, expected, equal_nan=True, rtol=1e-4, atol=1e-4)
        if tensors(sample.input):
            assert set(devices) <= {"npu"}
        if (compared := compared + 1) == SAMPLES_PER_OP:
            break
    assert compared, "no sample ran on the CPU"


def test_every_exception_names_an_op():
    named = " ".join((*OTHER_VALUES.values(), *LEFT_OUT.values())).split()
    assert set(named) <= {op.full_name for op in op_db}
