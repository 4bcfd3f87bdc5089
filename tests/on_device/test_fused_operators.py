"""Fused operators, CANN extensions, graphs and compile backends on a device."""

import pytest
import torch
from operator_cases import CASES, CHOICES, check
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close
from torch.utils import cpp_extension
from torch.utils._pytree import tree_leaves

import torch_npu


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name):
    check(name, torch_npu, "npu")


@pytest.mark.parametrize("name", CASES)
def test_tracing_gives_the_same_shapes_and_draws_nothing(name):
    def described(inputs):
        found, _ = CASES[name].function(torch_npu, *inputs)
        return [(leaf.shape, leaf.dtype, leaf.device) for leaf in tree_leaves(found)]

    inputs = CASES[name].inputs("npu")
    rng = torch.npu.get_rng_state()
    with FakeTensorMode(allow_non_fake_inputs=True) as mode, enable_python_dispatcher():
        traced = described(map(mode.from_tensor, inputs))
    assert torch.equal(torch.npu.get_rng_state(), rng)
    assert traced == described(inputs)


@pytest.mark.usefixtures("either_way")
def test_a_bad_argument_names_the_device_and_the_rank(monkeypatch):
    monkeypatch.setenv("RANK", "5")
    with torch.npu.device(1), pytest.raises(RuntimeError, match=r"Device:1, RankID:5\) ERR01001"):
        torch_npu.npu_gelu(torch.ones(2).npu(), approximate="fast")


def test_an_operator_takes_device_memory_for_its_results_alone(workspaces_apart):
    x = torch.randn(1, 1, 1024, 8, device="npu", requires_grad=True)
    torch.npu.reset_peak_memory_stats()
    before = torch.npu.memory_allocated()
    torch_npu.npu_fusion_attention(x, x, x, 1, "BNSD")[0].sum().backward()
    assert torch.npu.max_memory_allocated() - before < 1024 * 1024  # the scores would take 4 MiB


def test_inputs_that_hardware_does_not_keep_may_be_freed_before_the_backward():
    leaf = torch.randn(3, 4, device="npu", requires_grad=True)
    tokens = leaf * 1
    rows, places = torch_npu.npu_moe_token_permute(tokens, CHOICES.npu())
    logits = torch_npu.npu_moe_token_unpermute(rows, places)
    loss = torch_npu.npu_cross_entropy_loss(logits, torch.zeros(6, dtype=torch.int64).npu())[0]
    for tensor in (tokens, rows, logits):
        tensor.untyped_storage().resize_(0)
    loss.backward()
    torch.testing.assert_close(leaf.grad, (leaf.detach().softmax(1) - torch.eye(4).npu()[0]) / 3)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_repeats_the_dropout(reentrant):
    def gradient(wrap):
        torch.manual_seed(0)
        x = torch.randn(1, 2, 8, 4, device="npu", requires_grad=True)
        wrap(
            lambda x: torch_npu.npu_fusion_attention(x, x, x, 2, "BNSD", keep_prob=0.5)[0], x
        ).sum().backward()
        return x.grad

    checkpoint = torch.utils.checkpoint.checkpoint
    recomputed = gradient(lambda function, x: checkpoint(function, x, use_reentrant=reentrant))
    assert torch.equal(recomputed, gradient(lambda function, x: function(x)))


def test_a_backward_through_an_operator_that_has_none_warns_and_gives_nothing():
    x = torch.ones(2, 4, device="npu", requires_grad=True)
    with pytest.warns(UserWarning, match="npu_add_rms_norm: an autograd kernel was not registered"):
        (torch_npu.npu_add_rms_norm(x, x, x[0])[0] + 3 * x).sum().backward()
    assert x.grad.unique().tolist() == [3]


def test_a_tensor_on_the_host_is_refused():
    with pytest.raises(RuntimeError, match="same device, but got gamma is on cpu"):
        torch_npu.npu_rms_norm(torch.ones(2, 4).npu(), torch.ones(4))


def test_tracing_a_fused_collective_sends_nothing():
    with FakeTensorMode():
        x = torch.ones(4, 8, dtype=torch.half, device="npu")
        output, gathered = torch_npu.npu_all_gather_base_mm(x, x.T, "any", 2)
    assert output.shape == (8, 4)
    assert gathered.shape == (8, 8)


@pytest.mark.filterwarnings("ignore:npu_async generates no code", "ignore::DeprecationWarning")
@pytest.mark.parametrize("backend", ["npu", "torchair", "aot_eager"])
def test_compile_backends(backend):
    if backend == "torchair":
        import torchair
        from torchair.ge_concrete_graph.fx2ge_converter import register_fx_node_ge_converter

        from torch_npu.dynamo.torchair import CompilerConfig

        assert register_fx_node_ge_converter(torch.ops.npu.npu_swiglu.default)(len) is len
        config = CompilerConfig()
        config.experimental_config.frozen_parameter = True
        backend = torchair.get_npu_backend(compiler_config=config)

    def model(x):
        y = torch_npu.npu_swiglu(torch_npu.npu_rms_norm(x, x[0])[0])[None]
        y = torch_npu.npu_fusion_attention(y, y, y, 1, "BSH", keep_prob=0.5)[0]
        return torch_npu.npu_cross_entropy_loss(y[0], y[0].argmax(1))[0]

    def gradients(function):
        torch.manual_seed(0)
        return [torch.autograd.grad(function(given), given) for given in (x, x, longer)]

    torch.compiler.reset()
    x, longer = (torch.randn(rows, 4, device="npu", requires_grad=True) for rows in (3, 5))
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    assert_close(gradients(compiled), gradients(model))


@pytest.fixture
def load(tmp_path):
    """Give a function that loads an extension by name, from a source that needs CANN."""
    source = tmp_path / "op.cpp"
    source.write_text("#include <torch_npu/csrc/framework/OpCommand.h>\n")
    return lambda name: cpp_extension.load(name, [str(source)], build_directory=str(tmp_path))


def test_an_unknown_extension_says_its_name(load):
    with pytest.raises(NotImplementedError, match="extension 'made_up' is not emulated"):
        load("made_up")
    with pytest.raises(NotImplementedError, match="other of the CANN extension 'swiglu'"):
        load("swiglu").other()


def test_extensions_are_served_by_name(load):
    x, dy, weight = torch.randn(5, 3).npu(), torch.randn(5, 4).npu(), torch.randn(2, 3, 4).npu()
    grouped = load("grouped_matmul")
    [output] = grouped.npu_gmm([x], [weight], [], [2, 5], 0, 0)
    assert_close(output, torch.cat([x[:2] @ weight[0], x[2:] @ weight[1]]))
    [dx], [dw], _ = grouped.npu_gmm_backward([dy], [x], [weight], [2, 5], 0)
    assert_close((dx[2:], dw[0]), (dy[2:] @ weight[1].T, x[:2].T @ dy[:2]))

    total, ends = torch.ones(2, 3, 4).npu(), torch.tensor([2, 5]).npu()
    load("npu_groupmatmul_add_fp32").npu_groupmatmul_add_fp32(x, dy, ends, total)
    load("npu_matmul_add_fp32").npu_matmul_add_fp32(x, dy, total[0])
    assert_close(total - 1, torch.stack([dw[0] + x.T @ dy, dw[1]]))

    q = weight[None]
    rotary = load("npu_rotary_position_embedding").npu_rotary_position_embedding
    row = q[:, :1]
    assert_close(rotary(q, row, row, 1), torch_npu.npu_rotary_mul(q, row, row, "interleave"))
    attend = load("fusion_attention_v2").npu_fusion_attention_v2
    expected = torch_npu.npu_fusion_attention(q, q, q, 2, "BNSD", scale=0.5)[0]
    assert_close(attend(q, q, q, 2, "BNSD", None, None, None, 0.5)[0], expected)


def test_the_fused_adam_extension_counts_steps_from_one(load):
    param, expected = torch.ones(3).npu(), torch.ones(3).npu()
    expected.grad = torch.tensor([1.0, -2, 3]).npu()
    optimizer = torch.optim.AdamW([expected], 0.1, amsgrad=True)
    step = load("npu_apply_fused_adamw_v2").npu_apply_fused_adamw_v2
    state = param * 0, param * 0, param * 0, torch.zeros(1).npu()
    for _ in range(2):
        optimizer.step()
        state[3].add_(1)
        step(param, expected.grad, *state, 0.1, 0.9, 0.999, 0.01, 1e-8, True, False)
        expected.grad.zero_()
    assert_close(state[2], optimizer.state[expected]["max_exp_avg_sq"])
    assert_close(param, expected)


@pytest.mark.usefixtures("either_way")
def test_a_storage_can_be_made_a_part_of_another(load):
    lender, part = torch.zeros(256).npu(), torch.ones(4, dtype=torch.bfloat16).npu()
    view, before = part[1:], torch.npu.memory_allocated()
    reuse = load("algorithm").reuse_data_ptr
    reuse(part, lender, 2)
    assert torch.npu.memory_allocated() == before - 512
    view.fill_(2)  # the top half of a float is a bfloat16
    assert lender[:3].tolist() == pytest.approx([0, 2, 2], abs=0.01)
    with pytest.raises(RuntimeError, match="Offsets overflow"):
        reuse(part, lender, 510)
    for tensor in (part, lender):
        with pytest.raises(NotImplementedError, match="sharing a combined tensor"):
            tensor.untyped_storage()._share_npu_()
    del lender, tensor
    assert part.tolist() == [0, 2, 2, 2]
