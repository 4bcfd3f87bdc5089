"""The fused operators, against formulas written another way."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import npu_async as npu

TRIANGLE = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
TO_LAYOUT = {
    "BNSD": lambda t: t,
    "BSND": lambda t: t.transpose(1, 2),
    "BSH": lambda t: t.transpose(1, 2).flatten(2),
    "SBH": lambda t: t.permute(2, 0, 1, 3).flatten(2),
}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def doubles(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def heads(rows=3, columns=5):
    """Return a query with four heads, and a key and a value with two, in the layout BNSD."""
    return torch.randn(2, 4, rows, 6), torch.randn(2, 2, columns, 6), torch.randn(2, 2, columns, 6)


def sdpa(query, key, value, allowed=None, scale=1.0):
    return F.scaled_dot_product_attention(query, key, value, allowed, scale=scale, enable_gqa=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_rms_norm_swiglu_and_rotary_mul(dtype):
    x, gamma = torch.randn(2, 3, 4).to(dtype), torch.randn(3, 4)
    y, rstd = npu.ops.npu_rms_norm(x, gamma, 0.01)
    assert_close(y, F.rms_norm(x.float(), (3, 4), gamma, 0.01).to(dtype))
    assert_close(rstd, 1 / (x.float().norm(dim=(1, 2), keepdim=True) ** 2 / 12 + 0.01).sqrt())
    first, second = x.float().unbind(0)
    expected = first / (1 + torch.exp(-first)) * second
    assert_close(npu.ops.npu_swiglu(x, 0), expected[None].to(dtype))

    angle = torch.randn(2, 1, 2)
    cos, sin = angle.cos(), angle.sin()
    turn = torch.complex(cos.to(dtype).float(), sin.to(dtype).float())  # as torch_npu rounds them
    pairs = torch.view_as_real(torch.view_as_complex(x.float().view(2, 3, 2, 2)) * turn)
    by_pairs = [factor.repeat_interleave(2, -1) for factor in (cos, sin)]
    assert_close(npu.ops.npu_rotary_mul(x, *by_pairs, "interleave"), pairs.flatten(2).to(dtype))
    halves = torch.complex(x[..., :2].float(), x[..., 2:].float()) * turn
    by_halves = [factor.repeat(1, 1, 2) for factor in (cos, sin)]
    expected = torch.cat([halves.real, halves.imag], -1).to(dtype)
    assert_close(npu.ops.npu_rotary_mul(x, *by_halves), expected)
    rotate = torch.tensor([[0.0, 0, 1, 0], [0, 0, 0, 1], [-1, 0, 0, 0], [0, -1, 0, 0]])
    assert_close(npu.ops.npu_rotary_mul(x, *by_halves, rotate=rotate), expected)


@pytest.mark.parametrize("layout", TO_LAYOUT)
def test_attention_in_each_layout(layout):
    query, key, value = heads()
    mask, bias = torch.rand(2, 1, 3, 5) < 0.3, torch.randn(2, 4, 3, 5)
    mask[..., 0] = False
    given = [TO_LAYOUT[layout](tensor) for tensor in (query, key, value)]
    output, largest, total, empty, *numbers = npu.ops.npu_fusion_attention(
        *given, 4, layout, bias, atten_mask=mask.to(torch.uint8), scale=0.5
    )
    added = (0.5 * bias).masked_fill(mask, -math.inf)
    assert_close(output, TO_LAYOUT[layout](sdpa(query, key, value, added, 0.5)))
    scores = 0.5 * torch.einsum("bnid,bnjd->bnij", query, key[:, [0, 0, 1, 1]]) + added
    assert_close(largest, scores.amax(-1, keepdim=True).expand(2, 4, 3, 8))
    assert_close((largest + total.log())[..., 7], scores.logsumexp(-1))
    assert empty.numel() == 0
    assert numbers == [0, 0, 2 * 4 * 3 * 5]


@pytest.mark.parametrize(
    ("mode", "mask", "attends"),
    [
        (3, None, lambda i, j: True),
        (2, TRIANGLE, lambda i, j: j <= i),
        (3, TRIANGLE, lambda i, j: j <= i + 2),
        (4, TRIANGLE, lambda i, j: i + 1 <= j <= i + 2),
    ],
)
def test_sparse_modes(mode, mask, attends):
    inputs = heads()
    allowed = torch.tensor([[attends(i, j) for j in range(5)] for i in range(3)])
    output = npu.ops.npu_fusion_attention(
        *inputs, 4, "BNSD", atten_mask=mask, sparse_mode=mode, pre_tockens=1, next_tockens=0
    )[0]
    assert_close(output, sdpa(*inputs, allowed))


def test_a_wrong_mask_or_window_gives_wrong_values():
    inputs = heads(3, 3)
    attend = functools.partial(npu.ops.npu_fusion_attention, *inputs, 4, "BNSD")
    causal = attend(atten_mask=TRIANGLE, sparse_mode=2)[0]
    assert not torch.allclose(attend(atten_mask=~TRIANGLE, sparse_mode=2)[0], causal)
    assert_close(attend(atten_mask=torch.zeros(3, 3, dtype=torch.bool), next_tockens=0)[0], causal)


def test_packed_sequences_a_sink_and_dropout():
    query, key, value = (tensor[0].transpose(0, 1) for tensor in heads(5, 5))
    lengths = {"actual_seq_qlen": [2, 5], "actual_seq_kvlen": [2, 5]}
    attend = functools.partial(npu.ops.npu_fusion_attention, query, key, value, 4, "TND", **lengths)
    output, largest, *_ = attend(atten_mask=TRIANGLE, sparse_mode=3)
    allowed = torch.block_diag(torch.ones(2, 2), torch.ones(3, 3)).tril().bool()
    by_head = [tensor.transpose(0, 1)[None] for tensor in (query, key, value)]
    assert_close(output, sdpa(*by_head, allowed)[0].transpose(0, 1))
    assert largest.shape == (5, 4, 8)

    zeros, ones = torch.zeros(1, 1, 3, 2), torch.ones(1, 1, 3, 2)
    sunk = npu.ops.npu_fusion_attention(zeros, zeros, ones, 1, "BNSD", sink=torch.zeros(1))[0]
    assert_close(sunk, ones * 3 / 4)
    many, one = torch.zeros(1, 1, 4000, 1), torch.ones(1, 1, 1, 1)
    dropped = npu.ops.npu_fusion_attention(many, one, one, 1, "BNSD", keep_prob=0.8)[0]
    assert set(dropped.flatten().tolist()) == {0, 1.25}
    assert dropped.mean().item() == pytest.approx(1, abs=0.04)


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda q: npu.ops.npu_swiglu(q.double()), "not torch.float64"),
        (lambda q: npu.ops.npu_swiglu(q, 2), "an even size, not 3"),
        (lambda q: npu.ops.npu_rms_norm(q, torch.ones(1)), "gamma's shape"),
        (lambda q: npu.ops.npu_rotary_mul(q, q, q, "third"), "rotary_mode"),
        (lambda q: npu.ops.npu_rotary_mul(q[:1], q, q), "do not broadcast"),
        (lambda q: npu.ops.npu_fusion_attention(q, q, q, 3, "BNSD"), "head_num is 3"),
        (lambda q: npu.ops.npu_fusion_attention(q, q, q, 4, "BSH"), "3 dimensions"),
        (lambda q: npu.ops.npu_fusion_attention(q, q, q, 4, "NBSD"), "input_layout"),
        (lambda q: npu.ops.npu_fusion_attention(q[0], q[0], q[0], 3, "TND"), "actual_seq_qlen"),
        (lambda q: npu.ops.npu_fusion_attention(q, q, q, 4, "BNSD", atten_mask=q), "bool or uint8"),
        (
            lambda q: npu.ops.npu_fusion_attention(q, q, q, 4, "BNSD", atten_mask=TRIANGLE),
            "atten_mask has the shape",
        ),
        (
            lambda q: npu.ops.npu_fusion_attention(
                q, q, q, 4, "BNSD", atten_mask=TRIANGLE[:3, :3], sparse_mode=2
            ),
            "2048, 2048",
        ),
    ],
)
def test_bad_arguments(call, text):
    with pytest.raises(RuntimeError, match=f"(?s){text}.*ERR01001"):
        call(heads()[0])


async def test_they_can_be_launched(single):
    async with single() as (rank, _):
        x, gamma = rank.device.tensor([[3.0, 3.0]]), rank.device.tensor([2.0, 1.0])
        y, _ = await rank.stream.launch(npu.ops.npu_rms_norm, x, gamma, epsilon=0)
        assert_close(y, torch.tensor([[2.0, 1.0]]))
