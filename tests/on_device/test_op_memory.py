"""What ops take from the device while they run, and what they keep for the backward."""

import contextlib
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close

import torch_npu

MIB = 1 << 20
K = 1 << 16  # terms in a product, so that its factors are large


class Cost(NamedTuple):
    """MiB above what was allocated before a call: while its result lives, and at the most."""

    kept: float
    peak: float


def requested(which):
    """Return bytes as they were asked for, which does not depend on the blocks in the cache."""
    return torch.npu.memory_stats()[f"requested_bytes.all.{which}"]


def cost_of(function):
    torch.npu.reset_peak_memory_stats()
    before = requested("current")
    result = function()
    kept, peak = requested("current") - before, requested("peak") - before
    del result
    return Cost(round(kept / MIB, 1), round(peak / MIB, 1))


def leaf(*shape):
    return torch.randn(shape).npu().requires_grad_()


@contextlib.contextmanager
def room_for(mebibytes):
    torch.npu.empty_cache()
    total = torch.npu.get_device_properties(0).total_memory
    torch.npu.set_per_process_memory_fraction(
        (torch.npu.memory_reserved() + mebibytes * MIB) / total
    )
    try:
        yield
    finally:
        torch.npu.set_per_process_memory_fraction(1.0)


def test_a_workspace_lives_beside_the_results_and_only_while_the_op_runs(either_way):
    x = torch.ones(1024, 512).npu()
    assert cost_of(lambda: torch_npu.npu_swiglu(x)) == Cost(kept=1, peak=17)
    assert cost_of(lambda: x + x) == Cost(kept=2, peak=2)
    assert cost_of(lambda: x.T.exp()) == Cost(kept=2, peak=4)
    mask = x > 0
    assert cost_of(lambda: x * mask) == Cost(kept=2, peak=4)


def test_an_op_with_no_room_for_its_workspace_changes_nothing():
    weights = torch.nn.Parameter(torch.ones(4).npu())
    weights.grad = torch.ones(4).npu()
    optimizer = torch.optim.AdamW([weights], fused=True)
    square = torch.zeros(4096, 2048).npu()
    with room_for(4), pytest.raises(torch.OutOfMemoryError, match="Tried to allocate 66"):
        square.T.add_(1)
    assert not square.any()
    assert cost_of(optimizer.step).peak == 16


def test_the_second_level_of_the_task_queue_keeps_workspaces_apart(workspaces_apart):
    x = torch.ones(1024, 512).npu()
    torch.npu.empty_cache()

    def outside():
        free, total = torch.npu.mem_get_info()
        return total - free - torch.npu.memory_reserved()

    before = outside()
    assert cost_of(lambda: torch_npu.npu_swiglu(x)) == Cost(kept=1, peak=1)
    assert outside() - before == 18 * MIB
    torch.npu.empty_cache()
    assert outside() == before
    with pytest.raises(torch.OutOfMemoryError, match="NPUWorkspaceAllocator tried to allocate"):
        x[:1, :1].expand(1 << 20, 1 << 20).zero_()


# The output takes 0.25 MiB, each statistic 0.125, and the scores 16.
HEADS, LENGTH, WIDTH = 4, 1024, 16
ATTENTIONS = {
    "plain": (0.5, {}),
    "causal": (4.5, {"is_causal": True}),
    "with dropout": (0.5, {"dropout_p": 0.1}),
    "with a mask": (1.5, {"attn_mask": torch.ones(LENGTH, LENGTH, dtype=torch.bool)}),
    "with a mask to expand": (4.5, {"attn_mask": torch.ones(1, 1, 1, LENGTH, dtype=torch.bool)}),
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_fused_attention_keeps_its_statistics_and_its_mask_and_copies_no_input(name):
    kept, options = ATTENTIONS[name]
    options = {
        name: value.npu() if name == "attn_mask" else value for name, value in options.items()
    }
    query = leaf(1, LENGTH, HEADS, WIDTH).transpose(1, 2)
    key = leaf(1, LENGTH, 1, WIDTH).transpose(1, 2)
    assert cost_of(lambda: F.scaled_dot_product_attention(query, key, key, **options)).kept == kept


def test_attention_holds_the_scores_only_where_hardware_cannot_fuse_it():
    attend = F.scaled_dot_product_attention
    query, bias = leaf(1, HEADS, LENGTH, WIDTH), torch.zeros(LENGTH, LENGTH).npu()
    odd = leaf(1, HEADS, LENGTH, 6)
    assert cost_of(lambda: attend(query, query, query, bias)).kept > 16
    assert cost_of(lambda: attend(odd, odd, odd)).kept > 16
    assert cost_of(lambda: attend(query, query, query[..., :8])).kept == 0.4
    parameter = torch.nn.Parameter(query)
    assert cost_of(lambda: attend(parameter, parameter, parameter)).kept == 0.5
    with FakeTensorMode() as mode:
        fake = mode.from_tensor(query)
        output = attend(fake, fake, fake)
        saved = output.grad_fn.saved_tensors
    assert max(tensor.numel() for tensor in saved) == query.numel()
    with pytest.raises(RuntimeError, match="attn_mask dtype to be bool or to match query dtype"):
        attend(query.half(), query.half(), query.half(), bias)


@pytest.mark.parametrize("value_width", [8, 4])
@pytest.mark.parametrize("masking", ["causal", "mask"])
def test_fused_attention_agrees_with_the_cpu(masking, value_width):
    torch.manual_seed(0)
    inputs = torch.randn(2, 4, 5, 8), torch.randn(2, 2, 7, 8), torch.randn(2, 2, 7, value_width)
    mask = torch.rand(2, 1, 5, 7) > 0.3
    mask[0, 0, 0] = False

    def results(device):
        leaves = [tensor.to(device).detach().requires_grad_() for tensor in inputs]
        options = {"is_causal": True} if masking == "causal" else {"attn_mask": mask.to(device)}
        output = F.scaled_dot_product_attention(*leaves, **options, enable_gqa=True)
        return [t.cpu() for t in (output, *torch.autograd.grad(output.sin().sum(), leaves))]

    assert_close(results("npu"), results("cpu"))


def test_the_backward_of_attention_drops_what_its_forward_dropped():
    query, key, identity = leaf(1, 2, 8, 8), leaf(1, 2, 8, 8), torch.eye(8).expand(1, 2, 8, 8).npu()
    applied = F.scaled_dot_product_attention(query, key, identity, dropout_p=0.5)
    expected = (query @ key.mT / 8**0.5).softmax(-1) * (applied != 0) * 2
    assert 0.3 < (applied == 0).float().mean() < 0.7
    assert_close(applied, expected)
    found, wanted = (torch.autograd.grad(t.sin().sum(), [query, key]) for t in (applied, expected))
    assert_close(found, wanted)


def test_matmul_saves_views_and_not_copies():
    query, key = (leaf(2, 256, 4, 512).transpose(1, 2) for _ in range(2))
    weight = leaf(512, 256)
    assert cost_of(lambda: query @ key.mT).kept == 2
    assert cost_of(lambda: query @ weight).kept == 2


@pytest.mark.parametrize(
    "shapes",
    [((2, 1, 3, K), (5, K, 2)), ((3, K), (2, K, 5)), ((K,), (2, K, 5)), ((2, 3, K), (K,))],
    ids=str,
)
def test_matmul_as_one_op_has_both_derivatives(shapes):
    torch.manual_seed(0)
    inputs = [(torch.randn(shape[::-1]) / 16).permute(*range(len(shape))[::-1]) for shape in shapes]

    def derivatives(device):
        leaves = [tensor.to(device).detach().requires_grad_() for tensor in inputs]
        product = torch.matmul(*leaves)
        assert (product.grad_fn.name() == "MatmulBackward0") == (device == "npu")
        first = torch.autograd.grad(product.sin().sum(), leaves, create_graph=True)
        second = torch.autograd.grad(sum(t.square().sum() for t in first), leaves)
        return [tensor.cpu() for tensor in (*first, *second)]

    assert_close(derivatives("npu"), derivatives("cpu"), rtol=1e-3, atol=1e-2)


def test_dropout_keeps_one_bit_for_each_value():
    x = leaf(1024, 1024)
    assert cost_of(lambda: F.dropout(x, 0.25)) == Cost(kept=4.1, peak=4.1)
    dropped = F.dropout(x, 0.25)
    dropped.sum().backward()
    assert_close(x.grad * x, dropped)
    assert (x.grad == 0).float().mean().item() == pytest.approx(0.25, abs=0.005)


def saved_by(function, *arguments):
    """Return which of a call's arguments and results autograd keeps, by position."""
    saved = set()

    def note(tensor):
        saved.add(tensor.data_ptr())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        results = function(*arguments)
    results = results if isinstance(results, tuple) else (results,)
    return tuple(
        [at for at, t in enumerate(values) if torch.is_tensor(t) and t.data_ptr() in saved]
        for values in (arguments, results)
    )


def test_fused_operators_save_what_their_derivatives_name():
    def flags(*shape):
        return torch.ones(shape, dtype=torch.bool).npu()

    def by_map(tokens, routing_map, probs):
        return torch_npu.npu_moe_token_permute_with_routing_map(
            tokens, routing_map, probs=probs, num_out_tokens=8
        )

    query, key, value, scores = (leaf(1, 1, 32, 32) for _ in range(4))
    x, y, gamma, beta = leaf(4, 8), leaf(4, 8), leaf(8), leaf(8)
    choices = torch.zeros(4, 2, dtype=torch.int32).npu()
    npu = torch_npu
    assert saved_by(npu.npu_fusion_attention, query, key, value, 1, "BNSD") == (
        [0, 1, 2],
        [0, 1, 2, 3],
    )
    assert saved_by(npu.npu_scaled_masked_softmax, scores, flags(1, 1, 32, 32)) == ([1], [0])
    assert saved_by(npu.npu_rms_norm, x, gamma) == ([0, 1], [1])
    assert saved_by(npu.npu_add_layer_norm, x, y, gamma, beta) == ([0, 1, 2], [1, 2])
    assert saved_by(npu.npu_geglu, x) == ([0], [1])
    assert saved_by(npu.npu_silu, x) == ([0], [0])
    assert saved_by(npu.npu_swiglu, x) == ([0], [])
    assert saved_by(npu.npu_linear, x, y, leaf(4)) == ([0, 1], [])
    assert saved_by(npu.npu_confusion_transpose, x, [1, 0], [32], True) == ([], [])
    assert saved_by(npu.npu_moe_gating_top_k, x, 2) == ([], [1, 2])
    assert saved_by(npu.npu_moe_token_permute, x, choices) == ([], [1])
    assert saved_by(by_map, x, flags(4, 2), leaf(4, 2)) == ([1], [2])


def test_changing_a_kept_output_in_place_breaks_the_backward():
    x = leaf(1, 1, 32, 32)
    output = torch_npu.npu_fusion_attention(x, x, x, 1, "BNSD")[0]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.mul_(2).sum().backward()


def test_the_older_adam_w_steps_a_part_of_a_buffer_in_a_copy():
    buffer, gradient, mean, variance = (torch.ones(size << 18).npu() for size in (2, 1, 1, 1))

    def step(weights, gradient=gradient):
        options = 1, 1, 0.5, 0, 0.9, 0.99, 1e-8, gradient, None, False, False
        return torch_npu.npu_apply_adam_w(*options, out=(weights, mean, variance))

    whole = gradient.clone()
    assert cost_of(lambda: step(whole)).peak == 0
    assert cost_of(lambda: step(buffer[: 1 << 18])).peak == 1
    assert cost_of(lambda: step(whole, buffer[1 << 18 :])).peak == 1
    assert buffer[0] < buffer[-1] == 1
