"""Workspaces have the sizes that a published profile of a training step on hardware shows."""

import pytest
import torch

from npu_async.ops.calls import op_named
from npu_async.ops.kernel import pack
from npu_async.ops.workspace_of import workspace_bytes

VECTOR_CORES = 40
TOKENS, HIDDEN, WORDS = 4096, 1024, 151_936


def half(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def fused(name, **arguments):
    return f"npu_async::{name}", pack(arguments)


def attention(name):
    query, key = half(TOKENS, 1, 2048), half(TOKENS, 1, 1024)
    return fused(
        name, query=query, key=key, value=key, head_num=16, input_layout="SBH", keep_prob=1
    )


MEASURED_KIB = {
    "a matmul": (20_481, "aten::mm", (half(TOKENS, HIDDEN), half(6144, HIDDEN).T)),
    "the logits' gradient times the weights": (
        1_252_353,
        "aten::mm",
        (half(TOKENS, WORDS), half(WORDS, HIDDEN)),
    ),
    "the logits' gradient times the input": (
        1_527_554,
        "aten::mm",
        (half(TOKENS, WORDS).T, half(TOKENS, HIDDEN)),
    ),
    "an embedding's backward": (
        640_564,
        "aten::embedding_dense_backward",
        (half(1, TOKENS, HIDDEN), half(1, TOKENS).long(), WORDS, -1, False),
    ),
    "adding half precision to float32": (
        0,
        "aten::add_.Tensor",
        (half(WORDS, HIDDEN).float(), half(WORDS, HIDDEN), 1),
    ),
    "SwiGLU": (16_384.5, *fused("npu_swiglu", x=half(TOKENS, 6144))),
    "the norm of a slice": (24_577, *fused("npu_rms_norm", x=half(TOKENS, 1, 8, 512)[..., :128])),
    "attention": (67_585.5, *attention("npu_fusion_attention")),
    "attention's backward": (170_052, *attention("npu_fusion_attention_grad")),
}


@pytest.mark.parametrize("name", MEASURED_KIB)
def test_a_workspace_has_the_measured_size(name):
    measured, op, arguments = MEASURED_KIB[name]
    kibibytes = workspace_bytes(op_named(op), arguments, VECTOR_CORES) / 1024
    assert kibibytes == pytest.approx(measured, rel=0.001)
