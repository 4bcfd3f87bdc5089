"""Which tensors have values by shapes, and what a program reads from those that have none."""

import ctypes
import math
import time

import psutil
import pytest
import torch
from torch import nn

import torch_npu
from npu_async.dropin.shapes.stand_ins import choices
from npu_async.dropin.shapes.storages import values_of
from npu_async.ops.values import Values

GIB = 1 << 30
on_both = pytest.mark.parametrize("device", ["npu", "cpu"])


def resident():
    return psutil.Process().memory_info().rss


@pytest.fixture(autouse=True)
def takes_no_memory():
    torch.ones(1 << 20, device="npu").sum()  # The first op by shapes imports much of torch.
    before = resident()
    yield
    assert resident() - before < GIB / 4


@on_both
def test_a_large_model_trains_in_no_memory(device):
    model = nn.Sequential(nn.Embedding(50_000, 8192), nn.Linear(8192, 65_536), nn.LayerNorm(65_536))
    optimizer = torch.optim.AdamW(model.to(device).parameters())
    tokens = torch.randint(50_000, (4096,)).to(device)
    loss = nn.functional.cross_entropy(model(tokens), tokens)
    loss.backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
    optimizer.step()
    assert loss.item() == 1
    assert 0 < norm.item() < math.inf
    assert values_of(model[1].weight) is Values.ABSENT
    assert values_of(loss) is Values.STAND_IN
    assert optimizer.state[model[1].weight]["step"].item() == 1


@on_both
def test_small_tensors_and_integers_are_computed(device):
    assert torch.arange(4.0, device=device).square().tolist() == [0, 1, 4, 9]
    counted = torch.arange(1_000_000, device=device)
    assert counted.sum().item() == 499_999_500_000
    assert counted.flip(0).float().argsort()[0].item() == 999_999
    assert values_of(counted.sum()) is Values.KNOWN


@on_both
def test_a_huge_mask_from_small_tensors_has_no_values(device):
    positions = torch.arange(65_536, device=device)
    mask = positions[:, None] >= positions
    assert values_of(mask) is Values.ABSENT
    of_each_layer = ~mask[:2048, :2048].clone().fill_(True).expand(2, 1, -1, -1)
    assert values_of(of_each_layer) is Values.ABSENT
    assert values_of(torch.outer(torch.ones(30_000), torch.ones(30_000))) is Values.ABSENT


@on_both
@pytest.mark.parametrize(
    "has_overflowed",
    [
        lambda x: x.isnan().any(),
        lambda x: not x.isfinite().all(),
        lambda x: x.float().isinf().logical_or(x.isnan()).float().max(),
        lambda x: (x != x).sum(),
        lambda x: not math.isfinite(x.norm()),
        lambda x: not math.isfinite((x.sum() - x.mean()).log()),
        lambda x: x[3, :4].isnan().tolist()[0],
    ],
)
def test_no_way_to_look_for_an_overflow_finds_one(device, has_overflowed):
    assert not has_overflowed(torch.randn(4096, 4096, dtype=torch.float16, device=device))


@pytest.mark.filterwarnings("ignore:Device do not support double")
def test_the_scaler_skips_no_step_and_a_small_parameter_is_computed():
    weight = nn.Parameter(torch.randn(4096, 4096, device="npu"))
    bias = nn.Parameter(torch.zeros(2, device="npu"))
    optimizer = torch.optim.AdamW([weight, bias], lr=0.5, fused=True)
    scaler = torch.amp.GradScaler("npu", init_scale=8)
    scaler.scale(weight.sum() + bias.sum()).backward()
    scaler.unscale_(optimizer)
    assert bias.grad.tolist() == [1, 1]
    scaler.step(optimizer)
    assert bias.tolist() == pytest.approx([-0.5, -0.5])
    scaler.update()
    assert scaler.get_scale() == 8
    assert optimizer.state[weight]["step"] == 1


def test_the_bytes_of_weights_that_were_never_initialised_have_no_values():
    assert values_of(torch.empty(4096, 4096, device="npu").view(torch.uint8)) is Values.ABSENT


def test_a_stand_in_is_known_again_once_it_is_overwritten():
    total = torch.zeros(2, device="npu")
    total[0] = torch.randn(4096, 4096, device="npu").sum()
    total[1] = 5
    assert values_of(total) is Values.STAND_IN
    assert values_of(total.fill_(3)) is Values.KNOWN


@pytest.mark.parametrize("experts", [8, 128])
def test_a_router_gives_each_expert_an_equal_share(experts):
    hidden = torch.randn(8192, 4096, device="npu")
    scores = (hidden @ torch.randn(4096, experts, device="npu")).softmax(-1)
    chosen = scores.topk(4).indices
    share = [8192 * 4 // experts] * experts
    routing = torch.zeros_like(scores).int().scatter(1, chosen, 1).bool()
    assert routing.sum(0).tolist() == share
    assert (
        torch.histc(chosen.repeat(4, 1), experts, 0, experts - 1).tolist()
        == [4 * share[0]] * experts
    )
    assert hidden[routing[:, 1]].shape == (share[0], 4096)
    assert scores.masked_select(routing).shape == (8192 * 4,)
    _, fused, _ = torch_npu.npu_moe_gating_top_k_softmax(scores, k=4)
    assert fused.flatten().bincount().tolist() == share


def test_a_mask_with_no_values_counts_as_many_elements_as_it_selects():
    scores = torch.randn(1024, 512, device="npu")
    for mask, count in ((scores > 0, 1024 * 512), (scores.isnan(), 0)):
        assert (len(scores[mask]), len(mask.nonzero()), mask.sum().item()) == (count,) * 3


def test_a_remembered_result_follows_the_default_dtype():
    mask = torch.randn(1024, 512) > 0
    assert (mask * 0.5).dtype is torch.float32
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert (mask * 0.5).dtype is torch.bfloat16
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("k", [1, 2, 8])
def test_a_skew_gives_the_busiest_expert_that_many_shares(k):
    chosen = choices((4032, k), -1, candidates=64, skew=3)
    busiest, *others = chosen.flatten().bincount().tolist()
    assert busiest == 3 * 4032 * k // 64
    assert max(others) == min(others)
    assert all(len(set(row)) == k for row in chosen.tolist())


@on_both
def test_a_wrong_call_fails_as_it_does_with_values(device):
    large = torch.empty(4096, 4096, device=device).normal_()
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        large @ large[:100]
    with pytest.raises(RuntimeError, match="must match the size"):
        large + large[:, :100]
    with pytest.raises(RuntimeError, match="can't be cast"):
        large.long().add_(large)


def test_a_token_or_a_label_beyond_the_vocabulary_is_found():
    with pytest.raises(IndexError):
        nn.Embedding(50_000, 4096)(torch.tensor([7, 50_000]))
    logits = torch.randn(2, 50_000)
    assert nn.functional.cross_entropy(logits, torch.tensor([-100, 49_999])) == 1
    with pytest.raises(IndexError):
        nn.functional.cross_entropy(logits, torch.tensor([-100, 50_000]))


def test_the_device_still_refuses_and_runs_out_of_memory():
    with pytest.raises(RuntimeError, match="DT_DOUBLE"):
        torch.ones(4096, 4096, dtype=torch.float64, device="npu").relu()
    kept = torch.ones(40 * GIB, dtype=torch.uint8, device="npu")
    with pytest.raises(torch.OutOfMemoryError, match="Tried to allocate 40"):
        kept + 1


def test_offloaded_state_takes_no_memory_even_if_native_code_writes_it():
    state = torch.zeros(GIB // 4, pin_memory=True)
    state.copy_(torch.ones(GIB // 4, device="npu"), non_blocking=True)
    torch.npu.synchronize()
    assert values_of(state.to("npu", non_blocking=True)) is Values.ABSENT
    before = resident()
    ctypes.memset(state.data_ptr(), 1, GIB)
    until = time.process_time() + 0.1  # Its pages are looked at as the process uses CPU time.
    while time.process_time() < until:
        pass
    assert resident() - before < GIB / 8


@on_both
def test_a_repeated_call_on_integers_follows_every_argument(device):
    counts = torch.arange(1 << 16, device=device) % 7
    first, again = counts.cumsum(0), counts.cumsum(0)
    assert first.equal(again)
    again.zero_()
    assert counts.cumsum(0)[-1].item() == first[-1].item() == 196_603
    counts[-1] += 1
    assert counts.cumsum(0)[-1].item() == 196_604
    for _ in range(2):
        assert torch.histc(counts.float(), 2, 0, 3.5).tolist() == [18_725, 18_725]
        assert torch.histc(counts.float(), 2, 0, 5.5).tolist() == [28_088, 28_086]


def test_a_repeated_fused_operator_follows_its_routing():
    tokens = torch.randn(2048, 4096, device="npu")
    experts = (torch.arange(2048, device="npu") % 4).int()
    for last, place in [(3, 2047), (3, 2047), (0, 512)]:
        experts[-1] = last
        rows, places = torch_npu.npu_moe_token_permute(tokens, experts)
        assert values_of(rows) is Values.ABSENT
        assert values_of(places) is Values.KNOWN
        assert places[-1].item() == place


def test_a_large_tensor_shows_nothing_of_the_one_that_had_its_pages():
    torch.arange(1 << 17).add(1)
    assert not torch.randn(1 << 18).numpy().any()


def test_packed_attention_has_its_shapes_and_checks_each_sequence():
    query, value = (torch.randn(4096, 8, width, device="npu").half() for width in (192, 128))
    ends = {"actual_seq_qlen": [96, 4096], "actual_seq_kvlen": [96, 4096]}
    output, largest, *_ = torch_npu.npu_fusion_attention(query, query, value, 8, "TND", **ends)
    assert output.shape == (4096, 8, 128)
    assert (largest.shape, largest.dtype) == ((4096, 8, 8), torch.float32)
    with pytest.raises(RuntimeError, match="do not fit each other"):
        torch_npu.npu_fusion_attention(query, query, value[:4000], 8, "TND", **ends)
