"""For each fused operator: a call, and the same result by a formula written another way.

A case is a function of `npu`, which has the operators, and of its input tensors. It returns the
two results. Inputs are random floats of the given shapes, or the given tensors.
"""

import functools
import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from npu_async.ops.dtypes import UNWRITTEN

CASES = {}


@dataclass
class Case:
    function: object
    specs: tuple
    differentiable: bool

    def inputs(self, device="cpu"):
        torch.manual_seed(0)
        made = [torch.randn(spec) if isinstance(spec, tuple) else spec for spec in self.specs]
        made = [tensor.detach().to(device) for tensor in made]
        return [t.requires_grad_(self.differentiable and t.is_floating_point()) for t in made]


def case(*specs, differentiable=False):
    """Return a decorator that registers a case. Each spec is a tensor, or a random one's shape."""

    def register(function):
        CASES[function.__name__] = Case(function, specs, differentiable)
        return function

    return register


def ints(*values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype)


def gradient(function, given, *inputs):
    with torch.enable_grad():
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        return torch.autograd.grad(function(*leaves), leaves, given)


def tanh_gelu(x):
    return x / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def exact_gelu(x):
    return x / 2 * (1 + torch.erf(x / math.sqrt(2)))


# Norms, rotary embedding and activations.


@case((2, 3, 4), (4,), differentiable=True)
def rms_norm(npu, x, gamma):
    return npu.npu_rms_norm(x, gamma, 0.1)[0], F.rms_norm(x, (4,), gamma, 0.1)


@case((2, 3, 4), (2, 3, 4), (3, 4))
def rms_norm_backward(npu, dy, x, gamma):
    found = npu.npu_rms_norm_backward(dy, x, gamma, npu.npu_rms_norm(x, gamma, 0.1)[1])
    return found, gradient(lambda x, gamma: F.rms_norm(x, (3, 4), gamma, 0.1), dy, x, gamma)


@case((3, 4), (3, 4), (4,))
def other_rms_norms(npu, x1, x2, gamma):
    found = npu.npu_add_rms_norm(x1, x2, gamma)[::2], npu.npu_gemma_rms_norm(x1, gamma)[0]
    added = F.rms_norm(x1 + x2, (4,), gamma, 1e-6), x1 + x2
    return found, (added, F.rms_norm(x1, (4,), gamma + 1, 1e-6))


@case((3, 4), (3, 4), (4,), (4,), differentiable=True)
def add_layer_norm(npu, x1, x2, gamma, beta):
    found = npu.npu_add_layer_norm(x1, x2, gamma, beta, additional_output=True)[::3]
    return found, (F.layer_norm(x1 + x2, (4,), gamma, beta), x1 + x2)


def turned(x, cos, sin):
    return x * cos + x.roll(2, -1) * x.new_tensor([-1, -1, 1, 1]) * sin


@case((2, 3, 4), (2, 1, 4), (2, 1, 4), differentiable=True)
def rotary_mul(npu, *inputs):
    return npu.npu_rotary_mul(*inputs), turned(*inputs)


@case((2, 3, 4), (2, 3, 4), (2, 1, 4), (2, 1, 4))
def rotary_mul_backward(npu, grad, *inputs):
    return npu.npu_rotary_mul_backward(grad, *inputs), gradient(turned, grad, *inputs)


def glus(x):
    left, right = x[:, :2], x[:, 2:]
    return left * left.sigmoid() * right, left * tanh_gelu(right), exact_gelu(left) * right


@case((3, 4), differentiable=True)
def activations(npu, x):
    gated = npu.npu_swiglu(x), npu.npu_geglu(x)[0], npu.npu_geglu(x, 1, 0, True)[0]
    gelus = npu.npu_gelu(x), npu.npu_gelu(x, approximate="tanh"), npu.npu_silu(x)
    fast = [npu.fast_gelu(x), npu.npu_fast_gelu(x)]
    expected = exact_gelu(x), tanh_gelu(x), x * x.sigmoid()
    return (gated, gelus, fast), (glus(x), expected, [x / (1 + (-1.702 * x).exp())] * 2)


@case((3, 2), (3, 4), (3, 4))
def activations_backward(npu, half, whole, x):
    found = (
        npu.npu_swiglu_backward(half, x),
        npu.npu_geglu_grad(half, x, npu.npu_geglu(x)[1]),
        npu.npu_gelu_backward(whole, x),
        npu.npu_fast_gelu_backward(whole, x),
    )
    return found, (
        *gradient(lambda x: glus(x)[0], half, x),
        *gradient(lambda x: glus(x)[1], half, x),
        *gradient(exact_gelu, whole, x),
        *gradient(lambda x: x * (1.702 * x).sigmoid(), whole, x),
    )


@case((3, 4))
def gated_without_a_backward(npu, x):
    gate, value = x[:, ::2].clamp(max=0.5), x[:, 1::2].clamp(-0.5, 0.5)
    found = npu.npu_gelu_mul(x), npu.npu_clipped_swiglu(x, limit=0.5)
    return found, (glus(x)[2], gate * (1.702 * gate).sigmoid() * (value + 1))


@case((4, 2), ints(1, 2, dtype=torch.int64))
def clipped_swiglu_of_groups(npu, x, sizes):
    expected = npu.npu_clipped_swiglu(x)[:3]
    return npu.npu_clipped_swiglu(x, group_index=sizes), F.pad(
        expected, (0, 0, 0, 1), value=UNWRITTEN
    )


# Softmax, loss, optimizer and casts.


@case((1, 2, 32, 32), torch.eye(32, dtype=torch.bool), differentiable=True)
def scaled_masked_softmax(npu, x, mask):
    found = [npu.npu_scaled_masked_softmax(x, mask, 0.5, fixed) for fixed in (False, True)]
    masks = mask, torch.ones_like(mask).triu(1)
    return found, [torch.where(hidden, -math.inf, x / 2).softmax(-1) for hidden in masks]


@case((4, 5), ints(1, 0, 3, 4, dtype=torch.int64), differentiable=True)
def cross_entropy(npu, x, target):
    found = [
        npu.npu_cross_entropy_loss(x, target, None, reduction, 3)[0]
        for reduction in ("none", "mean")
    ]
    losses = (x.logsumexp(1) - x.gather(1, target[:, None])[:, 0]) * (target != 3)
    return found, [losses, losses.sum(0, keepdim=True) / 3]


@case((1,), (4, 5), ints(1, 0, 3, 4, dtype=torch.int64))
def cross_entropy_backward(npu, grad, x, target):
    found = npu.npu_cross_entropy_loss_backward(grad, x.log_softmax(1), target)
    return found, (x.softmax(1) - F.one_hot(target, 5)) * grad / 4


@case((5,), (5,))
def adam_w(npu, weights, grad):
    own, expected = [weights.clone(), weights * 0, weights * 0], weights.clone()
    optimizer = torch.optim.AdamW([expected], 0.1, (0.8, 0.9), 1e-3, 0.2)
    for step in range(2):
        expected.grad = grad + step
        optimizer.step()
        options = 0.8**step, 0.9**step, 0.1, 0.2, 0.8, 0.9, 1e-3
        found = npu.npu_apply_adam_w(*options, grad + step, None, False, False, out=own)
    return (found[0], own[0]), (expected, expected)


@case((2, 6), differentiable=True)
def casts(npu, x):
    halves = npu.npu_dtype_cast(x, torch.half), npu._npu_dtype_cast(x, torch.half)
    found = *halves, npu.npu_confusion_transpose(x, [1, 0], [3, 4], False)
    return found, (x.half(), x.half(), x.view(3, 4).T)


# Quantization and sampling.


@case(
    torch.tensor([[2, -1, 0.5], [0, 0, 0], [1, 3, -4]]).half(),
    torch.tensor([[1, 4, 1], [8, 1, 1]]).half(),
    ints(2, 3),
    ints(127, -64, 32, 0, 0, 0, 32, 95, -127, dtype=torch.int8).view(3, 3),
    ints(64, -127, 16, 0, 0, 0, 127, 48, -64, dtype=torch.int8).view(3, 3),
    torch.tensor([[2, 0, 4], [4, 0, 8]]) / 127,
)
def dynamic_quant(npu, x, smooth, ends, plain, smoothed, scales):
    by_expert = npu.npu_dynamic_quant(x, smooth_scales=smooth, group_index=ends)
    found = npu.npu_dynamic_quant(x, dst_type=torch.int8), by_expert
    return found, ((plain, scales[0]), (smoothed, scales[1]))


@case(
    torch.tensor([[1.2, -3], [100, 0.4]]),
    torch.tensor([2, 0.5]),
    ints(1, -1),
    ints(3, -2, 127, -1, dtype=torch.int8).view(2, 2),
    ints(2, 0, 199, 0, dtype=torch.uint8).view(2, 2),
)
def quantize(npu, x, scales, zeros, multiplied, divided):
    by_column = npu.npu_quantize(x, scales, zeros.float(), torch.qint8, -1, False)
    by_row = npu.npu_quantize(x, scales, zeros, torch.quint8, 0)
    return (by_column, by_row), (multiplied, divided)


@case(
    ints(1, 2, 100, -100, dtype=torch.int8).view(1, 2, 2),
    ints(3, -1, 1, 2, dtype=torch.int8).view(2, 2),
    torch.tensor([2, 0.5]),
    ints(1, -3),
    torch.tensor([[[5.0, 3], [200, -300]]]),
)
def quant_matmul(npu, x, weight, scale, bias, product):
    def call(dtype, **options):
        return npu.npu_quant_matmul(x, weight, scale, output_dtype=dtype, **options)

    found = (
        call(None, offset=scale * 2, bias=bias),
        call(torch.half, bias=bias),
        call(torch.bfloat16, pertoken_scale=scale, bias=scale),
    )
    scaled = (product + bias) * scale
    by_token = product * scale * scale.view(2, 1) + scale
    return found, (
        (scaled + scale * 2).clamp(-128, 127).to(torch.int8),
        scaled.half(),
        by_token.bfloat16(),
    )


# Eight values of int4, and the int32 that holds them.
NIBBLES = torch.tensor([[1.0, 2, 3, -1, -8, 7, 0, -2]])
PACKED = ints(0xE078F321 - 2**32).view(1, 1)


def packed(scale):
    """Return float32 scales as the low words of int64."""
    return scale.view(torch.int32).long()


@case(NIBBLES, PACKED, torch.tensor([0.5]))
def int4(npu, values, words, half):
    within = values.clamp(min=-7)
    found = (
        npu.npu_quantize(values / 2, half * 4, None, torch.quint4x2, -1, False),
        npu.npu_dynamic_quant((within / 2).half(), dst_type=torch.quint4x2),
        npu.npu_quant_matmul(words, words.expand(8, 1).contiguous(), half, output_dtype=torch.half),
    )
    return found, (words, (words + (1 << 16), half), (values.sum() * values / 2).half())


@case(
    torch.tensor([0.5, 1 + 2**-10 - 2**-20]),
    torch.tensor([-3.2, 900]),
    ints(2, 4, dtype=torch.int8).view(1, 2),
    ints(0x3F000000, 0x3F800000, dtype=torch.int64),
)
def packed_scales(npu, scale, offset, x, cut):
    both = npu.npu_trans_quant_param(scale, offset)
    found = (
        npu.npu_trans_quant_param(scale),
        npu.npu_trans_quant_param(scale, None, 1)[1],
        npu.npu_quant_matmul(x, torch.cat([x, x]), both),
    )
    return found, (cut + 2**46, cut[1] + 2**46 + 2**13, x.new_tensor([[3, 127]]))


@case(
    torch.tensor([[0.1, 0.4, 0.2, 0.3], [0.3, 0.1, 0.3, 0.3]]).log(),
    torch.tensor([0.75, 0]),
    ints(3, 2),
    torch.tensor([[[0, 1, 1, 1], [1, 0, 1, 1]], [[0, 1, 1, 1], [0, 0, 0, 1]]]).bool(),
    torch.tensor([[0, 1, 0, 1], [0, 0, 0, 1]]).bool(),
)
def top_k_top_p(npu, logits, p, k, kept_by_one, kept_by_both):
    found = [npu.npu_top_k_top_p(logits, *limits) for limits in ((None, k), (p, None), (p, k))]
    kept = *kept_by_one, kept_by_both
    return found, [logits.masked_fill(~mask, -math.inf) for mask in kept]


# Matmuls.


@case((3, 4), (2, 4), (2,), differentiable=True)
def linear(npu, x, weight, bias):
    return npu.npu_linear(x, weight, bias), x @ weight.T + bias


@case((5, 3), (5, 2), (3, 2))
def matmul_add(npu, x, dy, total):
    found = total.clone()
    npu._npu_matmul_add_fp32(x, dy, found)
    return found, total + x.T @ dy


@case((5, 3), (3, 3, 4), (3, 4), ints(2, 0, 3, dtype=torch.int64))
def grouped_by_rows(npu, x, weight, bias, sizes):
    def call(groups, kind=0):
        options = {"group_list_type": kind, "split_item": 3, "group_type": 0}
        return npu.npu_grouped_matmul([x], [weight], bias=[bias], group_list=groups, **options)

    parts = [x[:2] @ weight[0] + bias[0], x[2:] @ weight[2] + bias[2]]
    apart = npu.npu_grouped_matmul([x[:2], x], [weight[0], weight[1]], group_type=-1)
    by_list = npu.npu_grouped_matmul([x], list(weight), bias=list(bias), group_list=[2, 2, 5])
    found = call(sizes, 1), call(sizes.cumsum(0)), by_list[::2], apart, call(sizes.clamp(max=2), 1)
    whole = torch.cat(parts)
    short = F.pad(whole[:4], (0, 0, 0, 1), value=UNWRITTEN)
    return found, ([whole], [whole], parts, [x[:2] @ weight[0], x @ weight[1]], [short])


@case(
    ints(1, 2, -3, 4, 5, -6, dtype=torch.int8).view(3, 2),
    ints(1, 0, 0, 1, 2, 1, -1, 3, dtype=torch.int8).view(2, 2, 2),
    ints(1, -1, 2, 0).view(2, 2),
    torch.tensor([[2, 0.5], [1, 4]]),
    torch.tensor([1, 0.5, 2]),
    ints(1, 3, dtype=torch.int64),
    ints(1, 2, 0, 1, dtype=torch.int64).view(2, 2),
)
def grouped_in_int8(npu, x, weight, bias, scale, of_tokens, ends, pairs):
    def call(x, dtype, group_list=ends, **options):
        options = {
            name: [value] if torch.is_tensor(value) else value for name, value in options.items()
        }
        return npu.npu_grouped_matmul(
            [x],
            [weight],
            group_list=group_list,
            split_item=3,
            group_type=0,
            output_dtype=dtype,
            **options,
        )[0]

    found = (
        call(x, torch.int32, bias=bias),
        call(x, None, bias=bias, scale=packed(scale)),
        call(x, torch.half, scale=scale, per_token_scale=of_tokens, act_type=1),
        call(x, torch.bfloat16, pairs, scale=scale.bfloat16(), group_list_type=2),
        call(x.half(), None, antiquant_scale=scale.half(), antiquant_offset=bias.half()),
    )

    def product(weights, experts):
        return (x.float()[:, None] @ weights.float()[experts])[:, 0]

    own, swapped = [0, 1, 1], [1, 1, 0]
    return found, (
        (product(weight, own) + bias[own]).int(),
        ((product(weight, own) + bias[own]) * scale[own]).round().to(torch.int8),
        (product(weight, own) * scale[own] * of_tokens[:, None]).relu().half(),
        (product(weight, swapped) * scale[swapped]).bfloat16(),
        product((weight + bias[:, None]) * scale[:, None], own).half(),
    )


@case(NIBBLES, PACKED, torch.full((1, 2, 8), 0.5), ints(1, dtype=torch.int64))
def grouped_in_int4(npu, values, words, scale, ends):
    weight = [words.expand(1, 8, 1).contiguous()]
    options = {"group_list": ends, "split_item": 3, "group_type": 0, "output_dtype": torch.half}
    found = [
        *npu.npu_grouped_matmul([words], weight, scale=[packed(scale)], **options),
        *npu.npu_grouped_matmul([values.half()], weight, antiquant_scale=[scale.half()], **options),
    ]
    return found, [(values.sum() * values / 2).half()] * 2


@case((5, 3), (5, 4), (2, 3, 4), ints(2, 5, dtype=torch.int64))
def grouped_by_inner(npu, x, dy, total, ends):
    x, dy = x.half().float(), dy.half().float()
    expected = torch.stack([x[:2].T @ dy[:2], x[2:].T @ dy[2:]])
    found = npu.npu_grouped_matmul([x.T], [dy], group_list=ends, group_type=2, split_item=3)[0]
    in_place, also_in_place = total.clone(), total.clone()
    npu.npu_grouped_matmul_add_(in_place, x.half(), dy.half(), ends)
    copy = npu.npu_grouped_matmul_add(also_in_place, x.half(), dy.half(), ends)
    return [found, in_place, also_in_place, copy], [expected] + [total + expected] * 3


# Mixture of experts. Three tokens each choose two of three experts.

CHOICES = ints([2, 0], [0, 1], [1, 2])
TOKEN_OF_ROW, ROW_OF_CHOICE = [0, 1, 1, 2, 0, 2], [4, 0, 1, 2, 3, 5]
ROUTED = torch.tensor([[1, 0, 1], [1, 1, 0], [0, 1, 1]], dtype=torch.bool)
EXPERT_OF_ROW = [0, 0, 1, 1, 2, 2]


def merged(rows, probs):
    return (rows[ROW_OF_CHOICE].view(3, 2, -1) * probs[..., None]).sum(1)


@case((3, 4), (6, 4), (3, 2), CHOICES, differentiable=True)
def permute(npu, tokens, rows, probs, choices):
    permuted, places = npu.npu_moe_token_permute(tokens, choices)
    kept = npu.npu_moe_token_permute(tokens, choices, 4)[0]
    back = [npu.npu_moe_token_unpermute(given, places, probs) for given in (rows, rows[:4])]
    found = permuted, places, kept, *back, npu.npu_moe_token_unpermute(rows, places)
    by_expert, dropped = tokens[TOKEN_OF_ROW], F.pad(rows[:4], (0, 0, 0, 2))
    sorting = by_expert, choices.new_tensor(ROW_OF_CHOICE), by_expert[:4]
    return found, (*sorting, merged(rows, probs), merged(dropped, probs), rows[ROW_OF_CHOICE])


@case((3, 4), (6, 4), (3, 2), CHOICES, ints(*ROW_OF_CHOICE))
def permute_backward(npu, tokens, rows, probs, choices, places):
    of_tokens = npu.npu_moe_token_permute_grad(tokens, rows, choices, places)
    found = of_tokens, *npu.npu_moe_token_unpermute_grad(rows, tokens, places, probs)
    expected = gradient(lambda tokens: tokens[TOKEN_OF_ROW], rows, tokens)
    return found, (*expected, *gradient(merged, tokens, rows, probs))


def sorted_by_map(tokens, probs):
    return tokens[TOKEN_OF_ROW], probs[TOKEN_OF_ROW, EXPERT_OF_ROW]


def merged_by_map(rows, probs):
    owner = F.one_hot(torch.tensor(TOKEN_OF_ROW), 3).T.to(rows)
    return owner @ (rows * probs[TOKEN_OF_ROW, EXPERT_OF_ROW][:, None])


@case((3, 4), (6, 4), (3, 3), ROUTED, differentiable=True)
def permute_by_map(npu, tokens, rows, probs, routed):
    found = []
    for pads in (False, True):
        options = {"probs": probs, "drop_and_pad": pads}
        *sorting, places = npu.npu_moe_token_permute_with_routing_map(
            tokens, routed, num_out_tokens=6, **options
        )
        back = npu.npu_moe_token_unpermute_with_routing_map
        found.append((*sorting, back(rows, places, [3, 4], routing_map=routed, **options)))
    return found, [(*sorted_by_map(tokens, probs), merged_by_map(rows, probs))] * 2


@case((3, 4), (6, 4), (3, 3), (6,), ROUTED)
def permute_by_map_backward(npu, tokens, rows, probs, row_probs, routed):
    found = []
    for pads in (False, True):
        sort = npu.npu_moe_token_permute_with_routing_map
        places = sort(tokens, routed, num_out_tokens=6, drop_and_pad=pads)[2]
        _, *saved, _ = npu._npu_moe_token_unpermute_with_routing_map(
            rows, places, [3, 4], probs=probs, routing_map=routed, drop_and_pad=pads
        )
        saved = saved if pads else (places, places)
        unsort = npu.npu_moe_token_permute_with_routing_map_grad
        unmerge = npu.npu_moe_token_unpermute_with_routing_map_grad
        found.append(unsort(rows, row_probs, places, routed, 3, 3, pads))
        found.append(unmerge(tokens, *saved, routed, rows, probs, pads, [3, 4]))
    of_sorting = gradient(sorted_by_map, (rows, row_probs), tokens, probs)
    return found, [of_sorting, gradient(merged_by_map, tokens, rows, probs)] * 2


@case(torch.tensor([[3.0, 0, 0, 2, 1.9, 0], [0, 1, 2, 0, 0, 1]]), differentiable=True)
def gating_by_groups(npu, x):
    options = {"group_count": 2, "group_select_mode": 1, "routed_scaling_factor": 2.0}
    weights, experts, _ = npu.npu_moe_gating_top_k(x, 2, norm_type=1, **options)
    chosen = ints([3, 4], [2, 1]).to(x.device)  # the first token's best expert is in a poor group
    expected = 2 * F.normalize(x.sigmoid().gather(1, chosen.long()), 1)
    return (weights, experts), (expected, chosen)


@case((3, 4), (3, 3), (3, 4))
def routing(npu, x, logits, skip):
    weights, experts, rows = npu.npu_moe_gating_top_k_softmax(logits, None, 2)
    expanded, places, expert_of_row = npu.npu_moe_init_routing(x, rows, experts, 3)
    outputs = expanded * (expert_of_row[:, None] + 1)
    found = npu.npu_moe_finalize_routing(outputs, skip, None, None, weights, places, experts)
    best = logits.softmax(1).topk(2)
    expected = skip + x * (best.values * (best.indices + 1)).sum(1, keepdim=True)
    ends = torch.stack([(best.indices <= expert).sum() for expert in range(3)]).int()
    return (found, npu.npu_moe_compute_expert_tokens(expert_of_row, 3)), (expected, ends)


@case((3, 4), CHOICES)
def routing_v2(npu, x, choices):
    route = functools.partial(npu.npu_moe_init_routing_v2, expert_tokens_num_flag=True)
    found = (
        route(x, choices, expert_num=3)[:3],
        route(x, choices, active_expert_range=[1, 3], expert_tokens_num_type=1)[1:3],
        route(x, choices, expert_num=3, drop_pad_mode=1, expert_capacity=1)[:2],
    )
    new = choices.new_tensor
    return found, (
        (x[TOKEN_OF_ROW], new(ROW_OF_CHOICE), new([2, 4, 6]).long()),
        (new([2, -1, -1, 0, 1, 3]), new([2, 2]).long()),
        (x[[0, 1, 0]][:, None], new([2, 0, -1, 1, -1, -1])),
    )


@case(torch.tensor([[1.0, -4], [2, 1], [8, 2]]), torch.tensor([1.0, 2, 3]), CHOICES)
def routing_v2_with_scales(npu, x, scale, choices):
    route = functools.partial(npu.npu_moe_init_routing_v2, x, choices, expert_num=4)
    last = {"active_expert_range": [2, 4], "expert_tokens_num_type": 2}
    rows, _, pairs, scales = route(scale=scale, expert_tokens_num_flag=True, **last)
    static, _, no_counts, _ = route(scale=scale[1:2], offset=scale[:1], quant_mode=0)
    dynamic, *_, of_rows = route(scale=scale[None, :2], quant_mode=1)
    smoothed = (x * scale[:2])[TOKEN_OF_ROW]
    largest = smoothed.abs().amax(1)
    return (rows, scales, pairs, static, no_counts, dynamic, of_rows), (
        F.pad(x[::2], (0, 0, 0, 4), value=UNWRITTEN),
        F.pad(scale[::2], (0, 4), value=UNWRITTEN),
        F.pad(pairs.new_tensor([[2, 2], [0, 0]]), (0, 0, 0, 2), value=UNWRITTEN),
        (2 * x + 1)[TOKEN_OF_ROW].to(torch.int8),
        pairs.new_full((4,), UNWRITTEN),
        (smoothed / (largest[:, None] / 127)).round().to(torch.int8),
        largest / 127,
    )


# Attention.

HOST_LENGTHS = ints(19, 3)
TRIANGLE = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
QKV = (2, 4, 3, 6), (2, 2, 5, 6), (2, 2, 5, 6)


def attended(query, key, value, bias=0.0, kept=1.0, sink=None):
    key, value = (tensor[:, [0, 0, 1, 1]] for tensor in (key, value))
    powers = (query @ key.mT + bias).exp()
    total = powers.sum(-1, keepdim=True) + (0 if sink is None else sink.exp().view(4, 1, 1))
    return powers / total * kept @ value


@case(*QKV, (4,), TRIANGLE, differentiable=True)
def attention(npu, query, key, value, sink, mask):
    pse = torch.linspace(-1, 1, 120, device=query.device).view(2, 4, 3, 5)
    options = {"pse": pse, "sink": sink, "atten_mask": mask, "sparse_mode": 3}
    versions = npu.npu_fusion_attention, npu.npu_fusion_attention_v2, npu.npu_fusion_attention_v3
    found = [version(query, key, value, 4, "BNSD", **options)[0] for version in versions]
    return found, [attended(query, key, value, pse.masked_fill(mask[2:5, :5], -99), sink=sink)] * 3


@case(*QKV, torch.rand(4), torch.cat([TRIANGLE, TRIANGLE[:1024]]))
def attention_with_alibi_and_a_prefix(npu, query, key, value, slopes, mask):
    attend = npu.npu_fusion_attention_v2
    found = (
        attend(query, key, value, 4, "BNSD", pse=slopes, pse_type=2, q_start_idx=[2])[0],
        attend(query, key, value, 4, "BNSD", atten_mask=mask, sparse_mode=6, prefix=[4, 0])[0],
    )
    distances = query.new_tensor([[abs(i + 2 - j) for j in range(5)] for i in range(3)])
    hidden = query.new_tensor(
        [[[j > max(i + 2, n) for j in range(5)] for i in range(3)] for n in (3, 0)]
    )
    biases = -slopes.view(4, 1, 1) * distances, -99 * hidden[:, None]
    return found, tuple(attended(query, key, value, bias) for bias in biases)


@case(*QKV, (2, 4, 3, 6))
def attention_with_dropout(npu, query, key, value, dy):
    inputs = query, key, value
    output, largest, total, _, seed, offset, count = npu.npu_fusion_attention(
        *inputs, 4, "BNSD", keep_prob=0.7
    )
    saved = {"softmax_max": largest, "softmax_sum": total, "attention_in": output, "keep_prob": 0.7}
    numbers = {"seed": seed, "offset": offset}
    tensors = {name: torch.tensor([number]) for name, number in numbers.items()}
    found = [
        npu.npu_fusion_attention_grad(*inputs, dy, 4, "BNSD", **saved, **numbers)[:3],
        npu.npu_fusion_attention_grad_v2(*inputs, dy, 4, "BNSD", **saved, **numbers)[:3],
        npu.npu_fusion_attention_grad_v3(*inputs, dy, 4, "BNSD", **saved, **tensors)[:3],
    ]
    packed = npu._npu_dropout_gen_mask(query, [count], 0.3, seed, offset)
    kept = torch.stack([packed.int() // 2**bit % 2 for bit in range(8)], 1).flatten()[:count]

    def dropped(*inputs):
        return attended(*inputs, kept=kept.view(2, 4, 3, 5) / 0.7)

    return (output, found), (dropped(*inputs), [gradient(dropped, dy, *inputs)] * 3)


@case((3, 2, 24), (6, 2, 12), (6, 2, 12), (3, 2, 24))
def ring_attention(npu, query, key, value, dy):
    """Attend to each half of the keys and merge, then take each half's gradient from that."""
    halves = [(query, key[part], value[part]) for part in (slice(3), slice(3, 6))]
    first, second = (npu.npu_fusion_attention(*half, 4, "SBH")[:3] for half in halves)
    output, largest, total = npu.npu_ring_attention_update(*first, *second)
    saved = {"softmax_max": largest, "softmax_sum": total, "attention_in": output}
    one, two = (npu.npu_fusion_attention_grad(*half, dy, 4, "SBH", **saved) for half in halves)
    found = one[0] + two[0], torch.cat([one[1], two[1]]), torch.cat([one[2], two[2]])

    def whole(*inputs):
        by_head = [tensor.unflatten(2, (-1, 6)).permute(1, 2, 0, 3) for tensor in inputs]
        return attended(*by_head).permute(2, 0, 1, 3).flatten(2)

    return (output, found), (whole(query, key, value), gradient(whole, dy, query, key, value))


@case((5, 4, 6), (5, 2, 6), (5, 2, 6), (5, 4, 6))
def packed_attention_backward(npu, query, key, value, dy):
    found = []
    for layout in ("", "TND"):
        options = {"actual_seq_qlen": [2, 5], "actual_seq_kvlen": [2, 5], "softmax_layout": layout}
        results = npu.npu_fusion_attention(query, key, value, 4, "TND", **options)
        options |= dict(zip(("attention_in", "softmax_max", "softmax_sum"), results, strict=False))
        found.append(npu.npu_fusion_attention_grad(query, key, value, dy, 4, "TND", **options)[:3])
    apart = 99 * torch.block_diag(torch.ones(2, 2), torch.ones(3, 3)).to(query.device) - 99

    def whole(*inputs):
        return attended(*(tensor.transpose(0, 1)[None] for tensor in inputs), apart)[0].transpose(
            0, 1
        )

    return found, [gradient(whole, dy, query, key, value)] * 2


@case((6, 4, 6), (6, 2, 6), (6, 2, 6), (6, 4, 6))
def packed_attention_with_a_tail(npu, query, key, value, dy):
    def results(rows, ends):
        inputs = query[:rows], key[:rows], value[:rows]
        options = {"actual_seq_qlen": ends, "actual_seq_kvlen": ends}
        results = npu.npu_fusion_attention(*inputs, 4, "TND", **options)
        options |= dict(zip(("attention_in", "softmax_max", "softmax_sum"), results, strict=False))
        return results[0], npu.npu_fusion_attention_grad(*inputs, dy[:rows], 4, "TND", **options)[0]

    output, of_query = results(5, [2, 5])
    tail = (0, 0, 0, 0, 0, 1)
    return results(6, [2, 5, 0, 0]), (F.pad(output, tail, value=UNWRITTEN), F.pad(of_query, tail))


def causal(query, key, value):
    """Attend within one sequence of [S, N, D], whose queries are its last tokens."""
    rows, columns = len(query), len(key)
    bias = torch.full((rows, columns), -1e4, device=query.device).triu(columns - rows + 1)
    by_head = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    return attended(*by_head, bias)[0].transpose(0, 1)


@case((5, 4, 6), (7, 2, 6), (7, 2, 6), TRIANGLE)
def packed_inference(npu, query, key, value, mask):
    lengths = {"actual_seq_lengths": [2, 5], "actual_seq_lengths_kv": [4, 7]}
    options = {"num_heads": 4, "num_key_value_heads": 2, "input_layout": "TND", **lengths}
    found, _ = npu.npu_fused_infer_attention_score(
        query, key, value, atten_mask=mask.to(torch.int8), sparse_mode=3, **options
    )
    parts = causal(query[:2], key[:4], value[:4]), causal(query[2:], key[4:], value[4:])
    return found, torch.cat(parts)


@case((3, 4, 6), (3, 16, 12), (3, 16, 12), ints(2, 0, 1, -1).view(2, 2), TRIANGLE)
def paged_inference(npu, query, key, value, table, mask):
    """The second sequence fills only one page, so the rest of its row is never read."""
    options = {"num_heads": 4, "num_key_value_heads": 2, "block_table": table, "block_size": 16}
    options["actual_seq_lengths_kv"] = [19, 3]
    packed = {"input_layout": "TND", "actual_seq_lengths": [2, 3], "sparse_mode": 3}
    found = [
        npu.npu_fused_infer_attention_score(
            query, key, value, atten_mask=mask, **packed, **options
        ),
        npu.npu_fused_infer_attention_score(query[1:].view(2, 1, 24), key, value, **options),
    ]
    first = [torch.cat([pages[2], pages[0, :3]]).view(19, 2, 6) for pages in (key, value)]
    second = [pages[1, :3].view(3, 2, 6) for pages in (key, value)]
    whole = torch.cat([causal(query[:2], *first), causal(query[2:], *second)])
    return [output for output, _ in found], [whole, whole[1:].view(2, 1, 24)]


@case((2, 3, 4), (2, 3, 4))
def inference_into_given_tensors(npu, query, key):
    output = torch.zeros_like(query)
    out = [output, query.new_zeros(1)]
    workspace = npu._npu_fused_infer_attention_score_get_max_workspace(query, key, key)
    npu.npu_fused_infer_attention_score(query, key, key, scale=0.5, workspace=workspace, out=out)
    return output, (query @ key.mT / 2).softmax(-1) @ key


@case((2, 3, 4), (2, 5, 4))
def inference_in_its_second_version(npu, query, key):
    options = {"softmax_scale": 0.5, "actual_seq_kvlen": [4], "return_softmax_lse": True}
    made = npu.npu_fused_infer_attention_score_v2(query, key, key, **options)
    given = [torch.zeros_like(result) for result in made]
    workspace = npu._npu_fused_infer_attention_score_v2_get_max_workspace(query, key, key)
    npu.npu_fused_infer_attention_score_v2(
        query, key, key, **options, workspace=workspace, out=given
    )
    scores = query @ key[:, :4].mT / 2
    expected = scores.softmax(-1) @ key[:, :4], scores.logsumexp(-1)[:, None, :, None]
    return [made, given], [expected, expected]


BYTES = torch.arange(128).view(1, 2, 16, 4).mul(7).remainder(11).sub(5).to(torch.int8)


@case((1, 4, 2, 4), BYTES, torch.linspace(0.1, 0.4, 8).view(2, 1, 4), ints(0).view(1, 1))
def inference_with_int8(npu, query, key, scale, table):
    layout = {"input_layout": "BNSD", "num_key_value_heads": 2}
    first = functools.partial(npu.npu_fused_infer_attention_score, num_heads=4, **layout)
    second = functools.partial(npu.npu_fused_infer_attention_score_v2, num_query_heads=4, **layout)
    one, by_token = scale[0, 0, :1], scale.flatten().repeat(4).view(2, 1, 16)
    paged = {"block_table": table, "block_size": 16, "actual_seq_kvlen": [16]}
    in_strips, whole = key.unflatten(3, (2, 2)).transpose(2, 3), key[:, [0, 1, 0, 1], :2]
    of_int8 = {"dequant_scale1": one, "quant_scale1": one * 10, "dequant_scale2": one * 20}
    found = [
        first(query, key, key, antiquant_scale=torch.stack([scale, scale * 2])),
        first(query, key, key, antiquant_scale=by_token, antiquant_mode=1),
        second(
            query[:, :, :1],
            in_strips,
            in_strips,
            dequant_scale_key=one,
            dequant_scale_value=scale,
            **paged,
        ),
        first(whole, key, key * 0 + 3, **of_int8),
        first(whole, key, key * 0 + 3, quant_scale2=one * 50, quant_offset2=one * 10, **of_int8),
    ]
    of_tokens = key * by_token[0].view(16, 1)
    return [output for output, _ in found], [
        attended(query, key * scale, key * scale * 2),
        attended(query, of_tokens, of_tokens),
        attended(query[:, :, :1], key * one, key * scale),
        torch.full_like(query, 6).half(),
        torch.full_like(whole, 31),
    ]


@case(*QKV, (1, 2, 3, 6), (4,))
def inference_with_a_prefix_or_a_sink(npu, query, key, value, prefix, sink):
    layout = {"input_layout": "BNSD", "num_key_value_heads": 2}
    shared = {"key_shared_prefix": prefix, "value_shared_prefix": -prefix}
    found = (
        npu.npu_fused_infer_attention_score(
            query, key, value, num_heads=4, actual_shared_prefix_len=[2], **shared, **layout
        )[0],
        npu.npu_fused_infer_attention_score_v2(
            query, key, value, num_query_heads=4, learnable_sink=sink, **layout
        )[0],
    )
    start = prefix[:, :, :2].expand(2, -1, -1, -1)
    longer = torch.cat([start, key], 2), torch.cat([-start, value], 2)
    return found, (attended(query, *longer), attended(query, key, value, sink=sink))


@case((2, 4, 6), (3, 16, 2, 6), (3, 16, 2, 5), ints(2, 0, 1, -1).view(2, 2))
def paged_attention(npu, query, key, value, table):
    out = query.new_zeros(2, 4, 5)
    arguments = query, key, value, 2, 4, 1.0, table, HOST_LENGTHS, out
    workspace = npu._npu_paged_attention_get_workspace(*arguments)
    npu._npu_paged_attention(*arguments, workspace=workspace)
    first = [torch.cat([pages[2], pages[0, :3]]) for pages in (key, value)]
    return out, torch.cat([causal(query[:1], *first), causal(query[1:], key[1, :3], value[1, :3])])


@case((2, 8), (2, 4), ints(3, 1))
def rotary_embedding_in_place(npu, query, key, positions):
    angles = torch.arange(10.0, device=query.device).view(5, 2)
    cache = torch.cat([angles.cos(), angles.sin()], 1)
    by_halves, by_pairs = query.clone(), query.clone()
    npu._npu_rotary_embedding(positions, by_halves, key.clone(), 4, cache, True)
    npu._npu_rotary_embedding(positions, key.clone(), by_pairs, 4, cache, False)
    cos, sin = angles[positions].cos()[:, None], angles[positions].sin()[:, None]

    def turned(heads, dim):
        x, y = heads.unbind(dim)
        return torch.stack([x * cos - y * sin, y * cos + x * sin], dim).view(2, 8)

    return (by_halves, by_pairs), [turned(query.view(2, 2, 2, 2), dim) for dim in (2, 3)]


@case((3, 2, 4), (3, 2, 5), ints(5, -1, 2))
def reshape_and_cache(npu, key, value, slots):
    caches = key.new_zeros(2, 4, 2, 4), key.new_zeros(2, 4, 2, 5)
    npu._npu_reshape_and_cache(key, value, *caches, slots)
    expected = [torch.zeros_like(cache) for cache in caches]
    for cache, tokens in zip(expected, (key, value), strict=True):
        cache[1, 1], cache[0, 2] = tokens[0], tokens[2]
    return caches, expected


@case((2, 4, 3, 6), (2, 4, 5, 6), (2, 4, 5, 4))
def padded_inference_with_rotary_parts(npu, query, key, value):
    output, sums = npu.npu_fused_infer_attention_score(
        query[..., :4],
        key[..., :4],
        value,
        query_rope=query[..., 4:],
        key_rope=key[..., 4:],
        num_heads=4,
        input_layout="BNSD_BSND",
        actual_seq_lengths=[3, 1],
        actual_seq_lengths_kv=[4],
        softmax_lse_flag=True,
    )
    scores = query @ key[:, :, :4].mT
    whole = (scores.softmax(-1) @ value[:, :, :4]).transpose(1, 2)
    found = output[0], output[1, :1], output[1, 1:], sums[0, ..., 0]
    return found, (whole[0], whole[1, :1], whole[1, 1:] * 0, scores[0].logsumexp(-1))


def check(name, npu, device):
    """Compare a case's two results, and the gradients of a random weighting of them."""
    inputs = CASES[name].inputs(device)
    results = CASES[name].function(npu, *inputs)
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    if CASES[name].differentiable:
        leaves, found = [tensor for tensor in inputs if tensor.requires_grad], []
        for side in results:
            torch.manual_seed(1)
            outputs = [
                output for output in torch.utils._pytree.tree_leaves(side) if output.requires_grad
            ]
            total = sum(
                (output * torch.randn(output.shape).to(output)).float().sum() for output in outputs
            )
            found.append(torch.autograd.grad(total, leaves, retain_graph=True))
        torch.testing.assert_close(*found, rtol=2e-3, atol=2e-3)
