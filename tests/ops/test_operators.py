"""The fused operators as plain functions. tests/on_device runs the same cases on a device."""

import re
from collections import defaultdict

import pytest
import torch
from operator_cases import CASES, CHOICES, check
from support import ROOT, TESTS
from torch.utils._pytree import tree_leaves

from npu_async.ops import catalog


class Operators:
    """Picks an overload by the arguments that tell them apart."""

    def __init__(self):
        self.overloads = defaultdict(list)
        for row in catalog.operators():
            self.overloads[row.name].append(row.function)

    def __getattr__(self, name):
        def call(*args, **kwargs):
            is_second = "out" in kwargs or isinstance(kwargs.get("group_list"), list)
            return self.overloads[name][is_second](*args, **kwargs)

        return call


npu = Operators()


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name):
    check(name, npu, "cpu")


@pytest.mark.parametrize("name", CASES)
def test_meta_tensors_get_the_same_shapes_and_dtypes(name):
    def described(device):
        found, _ = CASES[name].function(npu, *CASES[name].inputs(device))
        return [(tensor.shape, tensor.dtype) for tensor in tree_leaves(found)]

    assert described("meta") == described("cpu")


def test_each_operator_has_a_case():
    files = "operator_cases.py", "programs/fused_collectives.py"
    source = "".join((TESTS / name).read_text() for name in files)
    assert [name for name in npu.overloads if not re.search(rf"npu\.{name}\b", source)] == []


def test_the_list_in_the_docs_is_the_catalog(request):
    page = ROOT / "docs/operators.md"
    before, _, after = page.read_text().split("<!-- generated -->\n")
    text = "<!-- generated -->\n".join([before, catalog.as_markdown(), after])
    if request.config.getoption("--update-golden"):
        page.write_text(text)
    assert page.read_text() == text


def test_on_the_cpu_they_are_plain_compositions():
    x = torch.randn(3, 4)
    gradient = torch.func.grad(lambda x: npu.npu_swiglu(x).sum())
    torch.testing.assert_close(
        torch.vmap(gradient)(x), npu.npu_swiglu_backward(x[:, :2] * 0 + 1, x)
    )


X, GROUPS = torch.ones(4, 4), torch.tensor([2, 4])
BYTES = X.to(torch.int8)


def infer(**changes):
    options = {"input_layout": "TND", "actual_seq_lengths": [1, 4], "actual_seq_lengths_kv": [1, 4]}
    return npu.npu_fused_infer_attention_score(*[X[:, None]] * 3, **options | changes)


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: npu.npu_grouped_matmul([X], [X]), "Requires manual passing group_type"),
        (lambda: npu.npu_grouped_matmul([], [X], group_type=0), "neither x nor weight"),
        (lambda: npu.npu_grouped_matmul([X], [X], group_type=1), r"but now is \[1\]"),
        (
            lambda: npu.npu_grouped_matmul([X], [X], group_list=GROUPS, group_type=0, split_item=3),
            "2 groups",
        ),
        (lambda: npu.npu_grouped_matmul([X], [X, X], group_list=[3, 9], group_type=0), "4 rows"),
        (
            lambda: npu.npu_grouped_matmul([X], [X.half()], group_type=-1),
            "float32 and torch.float16",
        ),
        (lambda: npu.npu_moe_token_permute(X[None], CHOICES), "2 dimensional"),
        (lambda: npu.npu_moe_token_unpermute(X, GROUPS), "takes int32, not torch.int64"),
        (lambda: npu.npu_scaled_masked_softmax(X[None, None], X > 0), "multiples of 32"),
        (lambda: npu.npu_cross_entropy_loss(X, GROUPS), r"\[N, C\] and \[N\]"),
        (lambda: npu.npu_moe_gating_top_k_softmax(X, None, 5), "k should be 0 to 4"),
        (lambda: npu.npu_gelu(X, approximate="fast"), "none or tanh"),
        (lambda: npu.npu_dynamic_quant(X), "float16 or bfloat16, not torch.float32"),
        (lambda: npu.npu_dynamic_quant(X[0].half()), "greater than 1"),
        (lambda: npu.npu_dynamic_quant(X.half(), smooth_scales=X.half()), r"the shape \[4\]"),
        (lambda: npu.npu_quant_matmul(X, X, X[0]), "takes int8"),
        (lambda: npu.npu_quant_matmul(BYTES, BYTES[:3], X[0]), "k-axes"),
        (lambda: npu.npu_quant_matmul(BYTES, BYTES, X[0, :2]), r"\[1\] or \[4\], not \[2\]"),
        (lambda: npu.npu_quant_matmul(BYTES, BYTES, X[0], bias=X[0]), "takes int32"),
        (lambda: npu.npu_quant_matmul(BYTES, BYTES, X[0], pertoken_scale=X[0]), "cannot give"),
        (lambda: infer(actual_seq_lengths=[1, 3]), r"queryT\(4\) must be equal to the last"),
        (lambda: infer(actual_seq_lengths_kv=[1, 3]), r"keyT\(4\) must be equal to the last"),
        (lambda: infer(num_heads=2), "does not have 2 heads"),
        (lambda: infer(sparse_mode=3), "needs an atten_mask"),
        (lambda: infer(sparse_mode=3, atten_mask=X > 0), r"atten_mask of \[2048, 2048\]"),
        (lambda: infer(block_table=CHOICES.int(), block_size=10), "a multiple of 16"),
        (lambda: infer(block_table=CHOICES.int(), block_size=16, atten_mask=X > 0), "32 keys"),
        (lambda: npu._npu_matmul_add_fp32(X[:, :1], X, X), r"C should have the shape \[1, 4\]"),
        (lambda: npu.npu_top_k_top_p(X), "not be nullptr at the same time"),
        (lambda: npu.npu_top_k_top_p(X, X[0].half()), "takes float32"),
        (lambda: npu.npu_top_k_top_p(X, None, GROUPS.int()), r"k should have the shape \[4\]"),
    ],
)
def test_bad_arguments(call, text):
    with pytest.raises(RuntimeError, match=f"(?s)^_?npu_.*{text}.*ERR01001"):
        call()


def test_a_row_of_inference_with_no_keys_is_zeros_and_marked_as_invalid():
    output, sums = infer(actual_seq_lengths_kv=[0, 4], softmax_lse_flag=True)
    assert output[:, 0, 0].tolist() == [0, 1, 1, 1]
    assert sums.isposinf().flatten().tolist() == [True, False, False, False]


def test_an_argument_that_is_not_emulated_says_so():
    with pytest.raises(
        NotImplementedError, match="npu_grouped_matmul with `offset` is not emulated"
    ):
        npu.npu_grouped_matmul([X], [X], offset=[X], group_type=-1)
