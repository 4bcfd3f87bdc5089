"""Ops on DTensors, compared with the same ops on whole tensors."""

import itertools
import warnings

import torch
import torch.distributed as dist
import torch.nn.functional as F
from rank_kit import RANK, SIZE, join, main, raises, say
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.experimental import context_parallel, register_sharding

import torch_npu as npu


def drawn(*shape):
    return torch.randn(shape).npu()


def attention(operator, layout="BNSD"):
    return lambda q, k, v: operator(q, k, v, 4, layout, atten_mask=causal(4), scale=0.5)[:3]


def causal(size):
    return torch.ones(size, size, dtype=torch.bool, device="npu").triu(1)


def attention_grad(q, k, v, dy):
    output, largest, total = npu.npu_fusion_attention(q, k, v, 4, "BSND")[:3]
    saved = {"softmax_max": largest, "softmax_sum": total, "attention_in": output}
    return npu.npu_fusion_attention_grad(q, k, v, dy, 4, "BSND", **saved)[:3]


def round_trip(tokens, experts, probs):
    permuted, places = npu.npu_moe_token_permute(tokens, experts)
    return npu.npu_moe_token_unpermute(permuted, places, probs)


def cross_entropy(reduction):
    return lambda x, target: npu.npu_cross_entropy_loss(x, target, reduction=reduction)[:2]


def grouped(x, weight, bias, ends):
    options = {"group_list": ends, "split_item": 3, "group_type": 0}
    with torch.no_grad():
        return npu.npu_grouped_matmul([x], [weight], bias=[bias], **options)


def adam_w(weights, gradient):
    with torch.no_grad():
        out = weights.clone(), weights * 0, weights * 0
        scalars = 0.9, 0.99, 0.1, 0.01, 0.9, 0.99, 1e-8
        return npu.npu_apply_adam_w(*scalars, gradient, None, False, False, out=out)


def cases():
    """Yield each op with its arguments."""
    for left, right in (
        [(4,), (4,)],
        [(4,), (2, 4, 6)],
        [(2, 6, 4), (4,)],
        [(2, 6, 4), (4, 6)],
        [(6, 4), (2, 4, 6)],
        [(2, 1, 6, 4), (2, 4, 6)],
    ):
        yield torch.matmul, drawn(*left), drawn(*right)
    x, heads = drawn(2, 3, 8), [drawn(2, 4, 4, 4) for _ in range(4)]
    yield npu.npu_rms_norm, x, drawn(8)
    yield torch.no_grad()(npu.npu_add_rms_norm), x, x + 1, drawn(8)
    yield npu.npu_swiglu, x
    yield npu.npu_fast_gelu, x
    yield lambda x: npu.npu_dtype_cast(x, torch.bfloat16).float(), x
    yield npu.npu_rotary_mul, heads[0], drawn(1, 4, 1, 4), drawn(1, 4, 1, 4)
    yield attention(npu.npu_fusion_attention), *heads[:3]
    yield attention(npu.npu_fusion_attention_v3, "BSND"), *heads[:3]
    yield torch.no_grad()(attention_grad), *heads
    yield lambda *qkv: F.scaled_dot_product_attention(*qkv, ~causal(4)), *heads[:3]
    yield round_trip, drawn(4, 6), torch.randint(3, (4, 2)).npu(), drawn(4, 2)
    for reduction in ("mean", "sum", "none"):
        yield cross_entropy(reduction), drawn(4, 6), torch.randint(6, (4,)).npu()
    yield grouped, drawn(6, 4), drawn(2, 4, 6), drawn(2, 6), torch.tensor([2, 6]).npu()
    yield adam_w, drawn(5, 4), drawn(5, 4)
    yield lambda x: x.repeat_interleave(2, 1), drawn(2, 3)
    yield lambda x: x.repeat_interleave(2), drawn(2, 4)
    yield lambda x, y: F.kl_div(x, y, reduction="sum"), x, x.exp()
    yield lambda x, index: x.gather(1, index), drawn(4, 4), torch.randint(4, (4, 2)).npu()
    yield lambda x, y: (x.isclose(y), x.isfinite()), x, x.relu()


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def results_and_gradients(op, arguments):
    leaves = [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in arguments]
    results = op(*leaves)
    results = list(map(whole, results if isinstance(results, list | tuple) else [results]))
    if results[0].requires_grad:
        results[0].sin().sum().backward()
    return [*results, *(whole(leaf.grad) for leaf in leaves if leaf.grad is not None)]


def some_placements(arguments):
    """Yield placements that cut all arguments alike, and some that cut only the first or second."""
    for dim in range(max(tensor.dim() for tensor in arguments)):
        cuts = [Shard(dim) if dim < tensor.dim() else Replicate() for tensor in arguments]
        yield tuple(cuts)
        for only in range(min(2, len(arguments))):
            yield tuple(cut if index == only else Replicate() for index, cut in enumerate(cuts))


def compare(mesh):
    for number, (op, *arguments) in enumerate(cases()):
        expected = results_and_gradients(op, arguments)
        choices = list(dict.fromkeys(some_placements(arguments)))
        for choice in itertools.combinations_with_replacement(choices, mesh.ndim):
            placements = list(zip(*choice, strict=True))
            cut = [
                distribute_tensor(tensor, mesh, own, src_data_rank=None)
                for tensor, own in zip(arguments, placements, strict=True)
            ]
            try:
                torch.testing.assert_close(results_and_gradients(op, cut), expected)
            except Exception as error:
                raise AssertionError(f"case {number} with {placements}") from error


def cut(mesh, placement, *shape):
    return distribute_tensor(drawn(*shape), mesh, [placement]).requires_grad_()


def needs_no_collective(mesh):
    """Check that matmul and the norm keep a cut of the sequence, in the backward too."""
    x, gamma = cut(mesh, Shard(1), 3, 4, 8), cut(mesh, Replicate(), 8)
    weight = cut(mesh, Replicate(), 8, 6)
    with CommDebugMode() as seen:
        product = npu.npu_rms_norm(x, gamma)[0] @ weight
        product.backward(torch.ones_like(product))
    assert seen.get_total_counts() == 0
    assert product.grad_fn.name() == "MatmulBackward0"
    assert product.placements == x.grad.placements == (Shard(1),)
    assert gamma.grad.placements == weight.grad.placements == (Partial(),)


def dropout_keeps_its_mask(mesh):
    for placement, other in itertools.permutations((Shard(0), Shard(1), Replicate()), 2):
        x = cut(mesh, placement, 4, 64)
        dropped = F.dropout(x, 0.5)
        dropped.backward(distribute_tensor(torch.ones(4, 64).npu(), mesh, [other]))
        assert 0 < whole(dropped).count_nonzero() < x.numel()
        torch.testing.assert_close(whole(x.grad) * whole(x), whole(dropped))


def fused_collectives(mesh):
    name = mesh.get_group()._get_backend(torch.device("npu")).get_hccl_comm_name(RANK)
    x, weight = (torch.randint(4, shape).half().npu() for shape in ((4, 8), (8, 6)))
    left, right = (distribute_tensor(tensor, mesh, [Shard(1)]) for tensor in (x, weight))
    gathered = npu.npu_all_gather_base_mm(left, right, name, SIZE)[0]
    scattered = npu.npu_mm_reduce_scatter_base(left, right, name, SIZE)
    assert (gathered.placements, scattered.placements) == ((Shard(1),), (Shard(0),))
    torch.testing.assert_close([whole(gathered), whole(scattered)], [x @ weight] * 2)


def works_for_inference(mesh):
    """Check the ops where no autograd kernel sees them first."""
    heads = drawn(2, 4, 4, 4)

    def layer(x):
        return npu.npu_swiglu(npu.npu_fusion_attention(x, x, x, 4, "BNSD")[0] @ x)

    with torch.inference_mode():
        found = layer(distribute_tensor(heads, mesh, [Shard(1)]))
        assert found.placements == (Shard(1),)
        torch.testing.assert_close(whole(found), layer(heads))


def needs_a_rule(mesh):
    x = cut(mesh, Shard(0), 4, 8)
    with raises("npu_gelu.default does not have a sharding strategy", NotImplementedError):
        npu.npu_gelu(x)

    register_sharding(torch.ops.npu.npu_gelu.default)(lambda *_, **__: [([Shard(0)], [Shard(0)])])
    result = npu.npu_gelu(x)
    torch.testing.assert_close(whole(result), npu.npu_gelu(whole(x)))
    with raises("npu_gelu_backward.default does not have a sharding", NotImplementedError):
        result.sum().backward()

    heads = [drawn(2, 4, 4, 4) for _ in range(3)]
    with (
        raises("context_parallel is not emulated"),
        context_parallel(mesh, buffers=heads, buffer_seq_dims=[2] * 3),
    ):
        F.scaled_dot_product_attention(*heads, is_causal=True)


def check():
    join()
    warnings.filterwarnings("ignore", "While redistributing")
    torch.manual_seed(0)
    mesh = init_device_mesh("npu", (2,) * (SIZE // 2))
    compare(mesh)
    if mesh.ndim == 1:
        needs_no_collective(mesh)
        dropout_keeps_its_mask(mesh)
        fused_collectives(mesh)
        works_for_inference(mesh)
        needs_a_rule(mesh)
    say("checked")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(globals())
