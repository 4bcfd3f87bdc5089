"""What an inference engine needs beside operators: a large cache, and its compiled module."""

import importlib

import psutil
import pytest
import torch
from torch.testing import assert_close

import torch_npu
from npu_async.dropin import notes
from npu_async.errors import gap_behind

GIB = 1 << 30


@pytest.mark.usefixtures("either_way")
def test_zeros_take_host_memory_only_where_they_are_then_written():
    before = psutil.Process().memory_info().rss
    cache = torch.zeros(2 * GIB, dtype=torch.int8, device="npu")
    cache[GIB] = 7
    assert cache[GIB - 1 : GIB + 2].tolist() == [0, 7, 0]
    assert psutil.Process().memory_info().rss - before < GIB // 8
    del cache
    torch.npu.empty_cache()  # A later tensor would keep this segment, and so hide a lack of room.


@pytest.mark.parametrize("is_shared", [False, True])
def test_zeroing_a_large_view_clears_it_and_nothing_else(is_shared):
    whole = torch.ones(17 << 20, device="npu")
    if is_shared:
        whole.untyped_storage()._share_npu_()
    whole[3:-5].fill_(0)
    assert whole.count_nonzero().item() == 8
    assert whole[:4].tolist() + whole[-6:].tolist() == [1, 1, 1, 0, 0, 1, 1, 1, 1, 1]


def test_attention_that_hardware_would_refuse_is_noted():
    x = torch.ones(1, 1, 24, device="npu")
    lengths = {"actual_seq_lengths": [1], "actual_seq_lengths_kv": [1]}
    torch_npu.npu_fused_infer_attention_score(x, x, x, input_layout="TND", **lengths)
    noted = "\n".join(notes._noted)
    assert "npu_fused_infer_attention_score was given float32, which hardware refuses" in noted
    assert "was given packed heads of 24" in noted


def test_rotary_embedding_keeps_the_first_cache_of_the_process():
    def rotated(cache):
        query, positions = torch.ones(1, 4, device="npu"), torch.tensor([3], device="npu")
        torch_npu._npu_rotary_embedding(positions, query, query.clone(), 4, cache, True)
        return query

    angles = torch.arange(10.0, device="npu").view(5, 2)  # as in the operator's other test
    first = rotated(torch.cat([angles.cos(), angles.sin()], 1))
    assert first.all()
    assert_close(rotated(torch.zeros(5, 4, device="npu")), first)


@pytest.fixture(scope="module")
def compiled_operators(tmp_path_factory):
    """Import a package whose compiled module is no library at all, and so cannot have loaded."""
    folder = tmp_path_factory.mktemp("installed")
    (folder / "vllm_ascend").mkdir()
    (folder / "vllm_ascend/vllm_ascend_C.so").touch()
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        importlib.import_module("vllm_ascend.vllm_ascend_C")
    return torch.ops._C_ascend


def test_a_compiled_modules_norms(compiled_operators):
    x, residual, (gamma, beta) = torch.randn(3, 2, 4, device="npu")
    y, _, total = compiled_operators.npu_add_rms_norm_bias(x, residual, gamma, beta, 0.1)
    assert_close(total, x + residual)
    assert_close(y, torch.rms_norm(total, (4,), gamma, 0.1) + beta)
    y, _ = compiled_operators.npu_gemma_rms_norm(x, gamma, 0.1)
    assert_close(y, torch.rms_norm(x, (4,), 1 + gamma, 0.1))


def test_a_compiled_modules_routing(compiled_operators):
    logits = torch.tensor([[0.0, 2, 1], [3, 0, 1]], device="npu")
    weights, experts, _ = compiled_operators.moe_gating_top_k(logits, 2, 1, 1, 0, 1, 0, False, 1, 0)
    assert experts.tolist() == [[1, 2], [0, 2]]
    assert_close(weights, logits.topk(2).values.softmax(1))
    counted = {"expert_tokens_num_type": 1, "expert_tokens_num_flag": True}
    rows, _, counts, _ = compiled_operators.npu_moe_init_routing_custom(
        logits, experts, expert_num=3, quant_mode=-1, **counted
    )
    assert_close(rows, logits[[1, 0, 0, 1]])
    assert counts.tolist() == [1, 1, 2]


def test_its_other_operators_are_the_emulators_gaps(compiled_operators):
    with pytest.raises(NotImplementedError) as raised:
        compiled_operators.mla_preprocess()
    assert gap_behind(raised.value) == "torch.ops._C_ascend.mla_preprocess"


def test_a_stream_can_be_chosen_by_its_numbers():
    side = torch.npu.Stream()
    with torch.npu.stream(torch.npu.current_stream()):
        torch_npu._C._npu_setStream(side.stream_id, side.device_index, side.device_type)
        assert torch.npu.current_stream() == side


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_gap_is_known_as_such_while_a_function_is_compiled(compiled_operators):
    compiled = torch.compile(lambda x: torch.ops._C_ascend.npu_sign_bits_pack(x, 1), fullgraph=True)
    with pytest.raises(Exception, match="is not emulated") as raised:
        compiled(torch.ones(2, device="npu"))
    assert gap_behind(raised.value) == "torch.ops._C_ascend.npu_sign_bits_pack"
