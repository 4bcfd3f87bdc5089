"""What the fused operators refuse, note, change and leave unwritten, as hardware's do."""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close

import torch_npu as npu
from npu_async.ops import declare
from npu_async.ops.dtypes import UNWRITTEN

HALF, BFLOAT, FLOAT = torch.float16, torch.bfloat16, torch.float32
attend = F.scaled_dot_product_attention


def ones(*shape, dtype=HALF):
    return torch.ones(shape, dtype=dtype, device="npu")


def flags(*shape):
    return ones(*shape, dtype=torch.bool)


def ends(*values):
    return torch.tensor(values).npu()


def rotated(x, factors, mode="half"):
    return npu.npu_rotary_mul(ones(*x), ones(*factors), ones(*factors), mode)


def padded(width=8, value_width=8, **options):
    query, value = ones(2, 2, 4, width), ones(2, 2, 4, value_width)
    return npu.npu_fusion_attention(query, query, value, 2, "BNSD", **options)


def packed(queries, keys=None, **options):
    x = ones(16, 2, 8)
    lengths = {"actual_seq_qlen": queries, "actual_seq_kvlen": keys or queries}
    return npu.npu_fusion_attention(x, x, x, 2, "TND", **lengths, **options)[0]


def grouped(x=None, weight=None, **options):
    x, weight = ones(4, 3) if x is None else x, ones(2, 3, 5) if weight is None else weight
    options = {"group_list": ends(1, 4), "split_item": 3, "group_type": 0} | options
    return npu.npu_grouped_matmul([x], [weight], **options)[0]


def merged(output=None, statistic=None, **options):
    output = ones(3, 1, 8) if output is None else output
    statistic = ones(1, 2, 3, 8, dtype=FLOAT) if statistic is None else statistic
    return npu.npu_ring_attention_update(*[output, statistic, statistic] * 2, **options)


def finalized(skip1=None, skip2=None, dtype=torch.int32, mode=0):
    places = ones(4, dtype=dtype)
    return npu.npu_moe_finalize_routing(
        ones(4, 3), skip1, skip2, None, ones(2, 2), places, None, mode
    )


def gathered(terms, has_bias=False, **options):
    """Call the operator on fake tensors, for which it needs no peer."""
    with FakeTensorMode():
        factors, bias = (ones(2, terms), ones(terms, 2)), ones(2) if has_bias else None
        return npu.npu_all_gather_base_mm(*factors, "any", 2, bias=bias, **options)


def heads(batch=2, count=2, width=8):
    return ones(batch, count, 4, width)


REFUSED = {
    "takes float16, not torch.float32": lambda: npu.npu_add_rms_norm(
        ones(2), ones(2), ones(2, dtype=FLOAT)
    ),
    "takes float16, not torch.bfloat16": lambda: npu.npu_gemma_rms_norm(
        ones(2), ones(2, dtype=BFLOAT)
    ),
    "does not go with x2": lambda: npu.npu_add_layer_norm(
        ones(2), ones(2, dtype=BFLOAT), ones(2), ones(2)
    ),
    "epsilon should not be below": lambda: npu.npu_rms_norm(ones(2), ones(2), -1.0),
    "1 to 8 dimensions, not 9": lambda: npu.npu_swiglu(ones(2).view(*[1] * 8, 2)),
    "grad_output should have the shape": lambda: npu.npu_swiglu_backward(ones(4), ones(4)),
    "rows of 1024": lambda: npu.npu_gelu_mul(ones(2, 1026)),
    "3 to 4 dimensions, not 2": lambda: rotated((3, 8), (3, 8)),
    "r1 should have 4 dimensions": lambda: rotated((2, 3, 5, 8), (5, 8)),
    "at most 896": lambda: rotated((1, 1, 898), (1, 1, 898)),
    "half has no layout": lambda: rotated((2, 3, 5, 8), (1, 3, 5, 8)),
    "interleave has no layout": lambda: rotated((2, 3, 5, 8), (2, 3, 1, 8), "interleave"),
    "N is large": lambda: rotated((4, 5, 2, 32), (1, 1, 2, 32)),
    "does not broadcast": lambda: npu.npu_scaled_masked_softmax(
        ones(1, 1, 32, 32), flags(2, 1, 32, 32)
    ),
    "takes float32, not torch.float16": lambda: npu.npu_cross_entropy_loss(
        ones(1, 2), ends(0), ones(2)
    ),
    "Head dim must <= 768": lambda: padded(width=776),
    "kD >= vD": lambda: padded(value_width=16),
    "pse should have the shape": lambda: padded(pse=ones(4, 4)),
    "is not TND": lambda: padded(actual_seq_qlen=[4, 8], actual_seq_kvlen=[4, 8]),
    "no valid data": lambda: padded(atten_mask=flags(4, 4), pre_tockens=0, next_tockens=-1),
    "or else with a 0": lambda: packed([4, 11]),
    "end within 16": lambda: packed([4, 17]),
    "atten_mask has the shape": lambda: packed([4, 16], atten_mask=flags(13, 13)),
    "as many keys as queries": lambda: packed(
        [4, 16], [5, 16], atten_mask=flags(2048, 2048), sparse_mode=3
    ),
    "actual_seq_qlen is required": lambda: merged(
        statistic=ones(3, 1, 8, dtype=FLOAT), input_layout="TND"
    ),
    "prev_attn_out should have 3": lambda: merged(output=ones(3, 1, 2, 4)),
    "do not fit each other": lambda: attend(heads(), heads(batch=1), heads(batch=1)),
    "kD=8 vD=16": lambda: attend(heads(), heads(), heads(width=16)),
    "keep_prob value": lambda: attend(heads(), heads(), heads(), dropout_p=1.0),
    "should be none when is_causal": lambda: attend(
        heads(), heads(), heads(), flags(4, 4), is_causal=True
    ),
    "attn_mask has the shape": lambda: attend(heads(), heads(), heads(), flags(4)),
    "split_item should be 2 or 3": lambda: grouped(split_item=0),
    "groupType can not be -1": lambda: grouped(group_type=-1, group_list=None),
    "x can not be transposed": lambda: grouped(ones(3, 4).T),
    "x should be transposed": lambda: grouped(ones(3, 4), ones(4, 5), group_type=2),
    "cannot give torch.float32": lambda: grouped(output_dtype=FLOAT),
    "takes float32, not torch.bfloat16": lambda: grouped(
        ones(4, 3, dtype=BFLOAT), ones(2, 3, 5, dtype=BFLOAT), bias=[ones(2, 5, dtype=BFLOAT)]
    ),
    "a weight of its own": lambda: grouped(group_list=[1, 4], group_type=None),
    "takes int64 or uint64": lambda: grouped(
        ones(4, 3, dtype=torch.int8), ones(2, 3, 5, dtype=torch.int8), scale=[ones(2, 5)]
    ),
    "float16 or bfloat16, not torch.float32": lambda: npu.npu_grouped_matmul_add(
        *[ones(2, 2, dtype=FLOAT)] * 3, ends(2)
    ),
    "k-axis should be in range": lambda: gathered(65535),
    "comm_turn should be 0": lambda: gathered(256, comm_turn=1),
    "x and bias should be same": lambda: npu.npu_moe_gating_top_k(
        ones(2, 4), 1, bias=ones(4, dtype=FLOAT)
    ),
    "k should be 1 to 2": lambda: npu.npu_moe_gating_top_k(ones(2, 4), 3, group_count=2),
    "finished should have the shape": lambda: npu.npu_moe_gating_top_k_softmax(
        ones(2, 4), flags(1)
    ),
    "takes int32, not torch.int64": lambda: finalized(dtype=torch.int64),
    "skip2 needs skip1": lambda: finalized(skip2=ones(2, 3)),
    "skip1 should have the shape": lambda: finalized(skip1=ones(1, 3)),
    "should have 3 dimensions, not 2": lambda: finalized(mode=1),
    "divided by 8": lambda: npu.npu_dynamic_quant(ones(2, 4), dst_type=torch.quint4x2),
    "need their scales": lambda: npu.npu_fused_infer_attention_score(
        ones(1, 2, 8), *[ones(1, 2, 8, dtype=torch.int8)] * 2
    ),
}


@pytest.mark.parametrize("text", REFUSED)
def test_a_call_that_hardware_refuses(text):
    with pytest.raises(RuntimeError, match=f"(?s){text}.*ERR01001"):
        REFUSED[text]()


def stepped_in_bfloat16():
    gradient, *state = ones(4, 2, dtype=BFLOAT)
    scalars = 0.9, 0.999, 0.1, 0.0, 0.9, 0.999, 1e-8
    npu.npu_apply_adam_w(*scalars, gradient, None, False, False, out=state)


NOTED = {
    "rounds beta2 to 1": stepped_in_bfloat16,
    "k-axis of less than 256": lambda: gathered(8),
    "only one of zeros": lambda: gathered(256, has_bias=True),
    "no multiple of 32 bytes": lambda: rotated((2, 2, 4, 8), (1, 1, 4, 8)),
    "backward ignores `rotate`": lambda: npu.npu_rotary_mul(
        ones(1, 1, 2).requires_grad_(), ones(1, 1, 2), ones(1, 1, 2), rotate=ones(2, 2)
    ),
    "no gradient for pse": lambda: padded(pse=ones(1, 2, 4, 4).requires_grad_()),
    "ignores group_list_type": lambda: npu.npu_grouped_matmul_add_(
        ones(2, 2, dtype=FLOAT), ones(2, 2), ones(2, 2), ends(2), group_list_type=1
    ),
}


@pytest.mark.parametrize("text", NOTED)
def test_a_call_that_goes_on_with_a_note(text, monkeypatch):
    notes = []
    monkeypatch.setattr(declare, "_note_takers", [notes.append])
    NOTED[text]()
    assert [text in note for note in notes] == [True]


@pytest.mark.parametrize("x", [HALF, BFLOAT, FLOAT])
@pytest.mark.parametrize("gamma", [HALF, BFLOAT, FLOAT])
def test_rms_norm_has_five_pairs_of_dtypes(x, gamma):
    if gamma in (x, FLOAT):
        assert npu.npu_rms_norm(ones(2, 4, dtype=x), ones(4, dtype=gamma))[0].dtype == x
    else:
        with pytest.raises(RuntimeError, match="does not go with a gamma"):
            npu.npu_rms_norm(ones(2, 4, dtype=x), ones(4, dtype=gamma))


def test_add_layer_norm_widens_mixed_inputs_and_writes_the_sum_only_if_asked():
    weights = ones(4, dtype=FLOAT)
    y, *_, total = npu.npu_add_layer_norm(ones(2, 4), ones(2, 4, dtype=FLOAT), weights, weights)
    assert y.dtype == FLOAT
    assert total.unique().tolist() == [UNWRITTEN]


@pytest.mark.usefixtures("either_way")
def test_packed_lengths_may_end_in_zeros_and_leave_a_tail():
    output = packed([2, 5, 9, 0, 0])
    assert output[:9].unique().tolist() == [1]
    assert output[9:].unique().tolist() == [UNWRITTEN]


def test_attention_gives_its_bias_no_gradient_and_drops_that_of_its_statistics():
    query, pse = (torch.randn(1, 1, 4, 4).npu().requires_grad_() for _ in range(2))
    output, largest, *_ = npu.npu_fusion_attention(query, query, query, 1, "BNSD", pse)
    alone = torch.autograd.grad(output.sum(), query, retain_graph=True)[0]
    (output.sum() + largest.sum()).backward()
    assert largest.requires_grad
    assert_close(query.grad, alone)
    assert pse.grad.unique().tolist() == [UNWRITTEN]


def test_the_backward_of_attention_draws_from_the_seed_and_not_from_a_given_mask():
    x = torch.randn(1, 1, 8, 4).npu().requires_grad_()

    def gradient(seed_of_mask):
        mask = npu._npu_dropout_gen_mask(x, [64], 0.5, seed_of_mask, 0)
        options = {"keep_prob": 0.5, "dropout_mask": mask, "seed": 7}
        zeros = x.detach() * 0
        output = npu.npu_fusion_attention(zeros, zeros, x, 1, "BNSD", **options)[0]
        return output, torch.autograd.grad(output.sum(), x)

    (output, of_matching), (other_output, of_other) = gradient(7), gradient(8)
    assert not torch.allclose(output, other_output)
    assert_close(of_matching, of_other)


def test_the_third_version_of_attention_writes_to_given_tensors():
    x, lengths = torch.randn(5, 2, 8).npu(), torch.tensor([2, 5])
    options = {"actual_seq_qlen": lengths, "actual_seq_kvlen": lengths}

    def both_ways(operator, *arguments):
        made = operator(*arguments, 2, "TND", **options)
        given = [torch.zeros_like(result) for result in made]
        operator(*arguments, 2, "TND", **options, out=given)
        assert_close(given, list(made))
        return made

    results = both_ways(npu.npu_fusion_attention_v3, x, x, x)
    options |= dict(zip(("attention_in", "softmax_max", "softmax_sum"), results, strict=False))
    both_ways(npu.npu_fusion_attention_grad_v3, x, x, x, x)


def test_sdpa_takes_fewer_key_heads_without_being_told():
    query, key = torch.randn(1, 4, 3, 8), torch.randn(1, 2, 5, 8)
    expected = attend(query, key, key, enable_gqa=True)
    assert_close(attend(query.npu(), key.npu(), key.npu()).cpu(), expected)


def test_masked_softmax_needs_its_result_for_the_backward_and_not_its_input():
    leaf = torch.randn(1, 1, 32, 32).npu().requires_grad_()
    scores = leaf * 1
    output = npu.npu_scaled_masked_softmax(scores, ~flags(1, 1, 32, 32))
    scores.zero_()
    found = torch.autograd.grad(output.square().sum(), leaf, retain_graph=True)
    assert_close(found, torch.autograd.grad(leaf.softmax(-1).square().sum(), leaf))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.mul_(2).sum().backward()


def test_rotary_mul_rounds_its_factors_to_the_dtype_of_its_input():
    cos, sin = (ones(1, 1, 2, dtype=FLOAT) * value for value in (1 + 2**-10, -1))
    assert npu.npu_rotary_mul(ones(1, 1, 2, dtype=BFLOAT), cos, sin).tolist() == [[[2, 0]]]


def test_the_backward_of_rotary_mul_goes_by_the_mode_and_not_by_the_matrix():
    x, cos, sin = torch.randn(3, 2, 1, 4).npu().unbind()
    x.requires_grad_()
    found, expected = (
        torch.autograd.grad(npu.npu_rotary_mul(x, cos, sin, rotate=matrix).sum(), x)
        for matrix in (torch.eye(4).npu(), None)
    )
    assert_close(found, expected)


def test_a_list_of_ends_needs_no_group_type():
    weights = [ones(3, 5), 2 * ones(3, 5)]
    [output] = npu.npu_grouped_matmul([ones(4, 3)], weights, group_list=[1, 4], split_item=3)
    assert output[:, 0].tolist() == [3, 6, 6, 6]


@pytest.mark.parametrize("cast", [npu.npu_dtype_cast, npu._npu_dtype_cast])
@pytest.mark.parametrize("dtype", [FLOAT, torch.float64])
def test_a_cast_makes_a_new_tensor_of_the_dtype_that_is_asked_for(cast, dtype):
    x = ones(2, dtype=FLOAT).requires_grad_()
    result = cast(x, dtype)
    assert result.dtype == dtype
    assert result.data_ptr() != x.data_ptr()
    result.backward(result.detach())
    assert x.grad.tolist() == [1, 1]


def test_adam_w_has_its_scalars_in_the_dtype_of_the_weights():
    weights, mean, variance = (ones(2, dtype=BFLOAT) * value for value in (1, 0, 0))
    scalars = 0.9, 0.999, 0.1, 0.0, 0.9, 0.999, 1e-8
    gradient = ones(2, dtype=BFLOAT)
    npu.npu_apply_adam_w(*scalars, gradient, None, False, False, out=(weights, mean, variance))
    assert variance.tolist() == [0, 0]  # 0.999 is 1 in bfloat16


def test_linear_takes_mixed_floats_as_mm_does():
    assert npu.npu_linear(ones(1, 2), ones(3, 2, dtype=FLOAT)).tolist() == [[2, 2, 2]]
