"""Ops cost what published profiles show, and what their shapes and options imply."""

import pytest
import torch

from npu_async.ops.calls import op_named
from npu_async.ops.cost_of import cost_of, device_ns
from npu_async.ops.kernel import listed, pack
from npu_async.settings.chips import find_chip

SMALL_CHIP, LARGE_CHIP = find_chip("Ascend910B4"), find_chip("Ascend910B2")
TOKENS, HIDDEN, WORDS = 4096, 1024, 151_936
NO_LIMIT = 2**31 - 1


def half(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def ints(*shape):
    return half(*shape).long()


def aten(name, *arguments):
    """Return the cost of a call with these first arguments, and with defaults for the others."""
    op = op_named(f"aten::{name}")
    defaults = [formal.default_value for formal in op._schema.arguments[len(arguments) :]]
    return cost_of(op, [*arguments, *defaults], listed(op(*arguments)))


def fused(name, results, **arguments):
    return cost_of(op_named(f"npu_async::{name}"), pack(arguments), results)


def attention(length=TOKENS, name="npu_fusion_attention", **options):
    query, key = half(length, 1, 2048), half(length, 1, 1024)
    arguments = {"query": query, "key": key, "value": key, "head_num": 16, "input_layout": "SBH"}
    arguments |= {"atten_mask": half(2048, 2048).bool(), "sparse_mode": 2}
    arguments |= {"pre_tokens": NO_LIMIT, "next_tokens": NO_LIMIT}
    return fused(name, [query], **arguments | options)


def grouped(x, weight, result, group_type):
    options = {"group_list": ints(8), "group_type": group_type}
    return fused("npu_grouped_matmul", [result], x=[x], weight=[weight], **options)


MEASURED_MICROSECONDS = {
    "a matmul": (238, SMALL_CHIP, lambda: aten("mm", half(TOKENS, HIDDEN), half(6144, HIDDEN).T)),
    "the logits": (
        7403,
        SMALL_CHIP,
        lambda: aten("mm", half(TOKENS, HIDDEN), half(WORDS, HIDDEN).T),
    ),
    "their gradient times the weights": (
        18_409,
        SMALL_CHIP,
        lambda: aten("mm", half(TOKENS, WORDS), half(WORDS, HIDDEN)),
    ),
    "their gradient times the input": (
        10_684,
        SMALL_CHIP,
        lambda: aten("mm", half(TOKENS, WORDS).T, half(TOKENS, HIDDEN)),
    ),
    "a large matmul": (
        2048,
        LARGE_CHIP,
        lambda: aten("mm", half(TOKENS, 12_288), half(6144, 12_288).T),
    ),
    "causal attention": (877, SMALL_CHIP, attention),
    "its backward": (
        2250,
        SMALL_CHIP,
        lambda: attention(name="npu_fusion_attention_grad", dy=half(TOKENS, 1, 2048)),
    ),
    "an exponential": (8026, SMALL_CHIP, lambda: aten("exp", half(TOKENS, WORDS).float())),
    "a sum of two": (
        221,
        LARGE_CHIP,
        lambda: aten("add.Tensor", half(TOKENS, 12_288), half(TOKENS, 12_288)),
    ),
    "an embedding": (
        42,
        SMALL_CHIP,
        lambda: aten("embedding", half(WORDS, HIDDEN), ints(1, TOKENS)),
    ),
    "its gradient": (
        2578,
        SMALL_CHIP,
        lambda: aten(
            "embedding_dense_backward", half(1, TOKENS, HIDDEN), ints(1, TOKENS), WORDS, -1, False
        ),
    ),
}


@pytest.mark.parametrize("name", MEASURED_MICROSECONDS)
def test_a_kernel_takes_about_as_long_as_was_measured(name):
    microseconds, chip, cost = MEASURED_MICROSECONDS[name]
    assert device_ns(cost(), chip) / 1000 == pytest.approx(microseconds, rel=0.3)


def test_a_matmul_pays_for_float32_and_for_rows_that_do_not_fill_a_block():
    x, weight = half(TOKENS, HIDDEN), half(HIDDEN, HIDDEN)
    assert aten("mm", x, weight).flops == 2 * TOKENS * HIDDEN**2
    assert aten("mm", x.float(), weight.float()).flops == 8 * TOKENS * HIDDEN**2
    assert aten("mm", x[:1], weight).flops == aten("mm", x[:16], weight).flops
    assert (
        aten("bmm", x.view(4, -1, HIDDEN), half(4, HIDDEN, HIDDEN)).flops == 2 * TOKENS * HIDDEN**2
    )


def test_attention_pays_only_for_the_scores_that_its_mask_leaves():
    length = 1 << 16
    whole = attention(length, atten_mask=None).flops
    assert attention(length, sparse_mode=0).flops == whole
    assert attention(length).flops == pytest.approx(whole / 2, rel=0.02)
    assert attention(length, sparse_mode=0, next_tokens=0).flops == attention(length).flops
    window = attention(length, sparse_mode=4, pre_tokens=length // 8, next_tokens=0)
    assert window.flops == pytest.approx(whole / 8, rel=0.05)


def test_packed_sequences_cost_as_much_as_each_by_itself():
    query, key, ends = half(3 * TOKENS, 16, 128), half(3 * TOKENS, 8, 128), [TOKENS, 3 * TOKENS, 0]
    tensors = {"query": query, "key": key, "value": key, "input_layout": "TND"}
    packed = attention(**tensors, actual_seq_qlen=ends, actual_seq_kvlen=ends)
    assert packed.flops == attention(TOKENS).flops + attention(2 * TOKENS).flops


def test_a_wider_query_costs_the_same_whether_its_rotary_part_is_joined_or_apart():
    narrow, wide, rope = (half(TOKENS, 1, 16 * width) for width in (128, 192, 64))
    joined = attention(query=wide, key=wide, value=narrow)
    apart = attention(query=narrow, key=narrow, value=narrow, query_rope=rope, key_rope=rope)
    assert joined.flops == apart.flops > attention().flops


def test_a_grouped_matmul_costs_by_its_rows_and_so_does_its_weights_gradient():
    x, weights, y = half(1 << 16, HIDDEN), half(8, HIDDEN, 512), half(1 << 16, 512)
    forward = grouped(x, weights, y, group_type=0)
    assert forward.flops == pytest.approx(aten("mm", x, weights[0]).flops, rel=0.01)
    assert grouped(x.T, y, weights, group_type=2).flops == forward.flops


def test_a_convolution_and_its_transpose_cost_the_same():
    weight, options = half(64, 32, 3, 3), ([1, 1], [1, 1], [1, 1])
    plain = aten("convolution", half(8, 32, 56, 56), weight, None, *options, False, [0, 0], 1)
    transposed = aten("convolution", half(8, 64, 56, 56), weight, None, *options, True, [0, 0], 1)
    assert plain.flops == transposed.flops > 2 * 8 * 56 * 56 * weight.numel()


@pytest.mark.parametrize(
    "call",
    [
        lambda table: aten("index_select", table, 0, ints(64)),
        lambda table: aten("index.Tensor", table, [ints(64)]),
        lambda table: aten("gather", table, 0, ints(64, HIDDEN)),
        lambda table: aten("index_add_", table, 0, ints(64), half(64, HIDDEN)),
        lambda table: aten("scatter_add_", table, 0, ints(64, HIDDEN), half(64, HIDDEN)),
        lambda table: aten("_index_put_impl_", table, [ints(64)], half(64, HIDDEN)),
    ],
)
def test_a_gather_or_scatter_pays_for_what_it_touches(call):
    assert call(half(WORDS, HIDDEN)) == call(half(64, HIDDEN))
    assert call(half(WORDS, HIDDEN)).nbytes >= 2 * half(64, HIDDEN).nbytes


def test_copies_and_casts_that_a_kernel_needs_are_paid_for():
    x = half(TOKENS, TOKENS)
    assert aten("relu", x).nbytes == 2 * x.nbytes
    assert aten("relu", x.T).nbytes == 4 * x.nbytes
    assert aten("mm", x.T, x).nbytes == aten("mm", x, x).nbytes
    assert aten("sub.Tensor", x.float(), x).nbytes > aten("sub.Tensor", x.float(), x.float()).nbytes


def test_putting_a_tensor_where_a_mask_is_set_makes_the_host_wait():
    x, mask = half(TOKENS), half(TOKENS).bool()
    op = op_named("aten::_index_put_impl_")
    assert cost_of(op, [x, [mask], half(7), False, False], [x]).waits
    assert not cost_of(op, [x, [mask], torch.tensor(0.0), False, False], [x]).waits
