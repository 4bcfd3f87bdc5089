"""The matmuls that are fused with a collective, on two ranks."""

import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from rank_kit import RANK, join, main, raises
from torch.testing import assert_close
from torch.utils import cpp_extension

import torch_npu as npu


def begin():
    """Return the communicator's name and both ranks' inputs, whose small values sum exactly."""
    join()
    torch.manual_seed(0)
    name = dist.group.WORLD._get_backend(torch.device("npu")).get_hccl_comm_name(RANK)
    return name, *(torch.randint(4, shape).half().npu() for shape in ((2, 4, 3), (2, 2, 3, 5)))


def values():
    name, x, experts = begin()
    weight = experts[:, 0]
    mine, summed, gathered = (x[RANK], weight[RANK]), (x @ weight).sum(0), x.flatten(0, 1)
    assert_close(npu.npu_all_gather_base_mm(*mine, name, 2), (gathered @ mine[1], gathered))
    assert_close(npu.npu_mm_reduce_scatter_base(*mine, name, 2), summed.chunk(2)[RANK])
    assert_close(npu.npu_mm_all_reduce_base(*mine, name), summed)

    # Each rank has one token for each of the four experts.
    counts = [1] * 4
    outputs = npu.npu_alltoallv_gmm(x[RANK], experts[RANK], name, 2, counts, counts)[0]
    own = x[:, 2 * RANK : 2 * RANK + 2].transpose(0, 1)
    assert_close(outputs, (own @ experts[RANK]).flatten(0, 1))
    back = npu.npu_gmm_alltoallv(own.flatten(0, 1), experts[RANK], name, 2, counts, counts)[0]
    assert_close(back, (x[RANK, :, None] @ experts.flatten(0, 1))[:, 0])

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "op.cpp").write_text('#include "atb/operation.h"')
        extension = cpp_extension.load("lcal", [f"{folder}/op.cpp"], build_directory=folder)
    for function, expected in (
        (extension.matmul_all_reduce, summed),
        (extension.matmul_reduce_scatter, summed.chunk(2)[RANK]),
        (extension.all_gather_matmul, gathered @ mine[1]),
    ):
        output = torch.empty_like(expected)
        function(mine[0], mine[1].T, None, output, RANK, 2, "0")
        assert_close(output, expected)

    with raises("no communicator has the name 'typo'"):
        npu.npu_mm_all_reduce_base(*mine, "typo")
    with raises("world_size is 4, but hcom has 2"):
        npu.npu_all_gather_base_mm(*mine, name, 4)
    with raises("takes float16 or bfloat16"):
        npu.npu_mm_all_reduce_base(mine[0].float(), mine[1].float(), name)
    with raises("x1 should not be transposed"):
        npu.npu_all_gather_base_mm(mine[0].T.contiguous().T, mine[1], name, 2)
    with raises("x3 should have the shape"):
        npu.npu_mm_all_reduce_base(*mine, name, x3=summed[0])
    in_int8(name, x, weight)


def in_int8(name, x, weight):
    mine = x[RANK].to(torch.int8), weight[RANK].to(torch.int8)
    of_tokens = torch.arange(8.0).view(2, 4, 1).npu() / 2
    of_columns = torch.tensor([[1, 2, 0.5, 1, 4]]).npu()
    scales = {"x1_scale": of_tokens[RANK], "x2_scale": of_columns}
    options = {"comm_mode": "aiv", "output_dtype": torch.half, **scales}
    gathered = ((x * of_tokens).flatten(0, 1) @ weight[RANK].float() * of_columns).half()
    summed = ((x @ weight) * of_tokens * of_columns).sum(0).half()
    rows = x.flatten(0, 1).to(torch.int8)
    assert_close(npu.npu_all_gather_base_mm(*mine, name, 2, **options), (gathered, rows))
    assert_close(npu.npu_mm_reduce_scatter_base(*mine, name, 2, **options), summed.chunk(2)[RANK])
    by_token = {"dequant_scale": of_columns, "pertoken_scale": of_tokens[RANK, :, 0]}
    assert_close(npu.npu_mm_all_reduce_base(*mine, name, **by_token), summed)
    of_weights = npu.npu_mm_all_reduce_base(
        x[RANK], mine[1], name, antiquant_scale=of_columns.half()
    )
    assert_close(of_weights, ((x @ weight).sum(0) * of_columns).half())
    with raises("ai_cpu, quantization not supported"):
        npu.npu_all_gather_base_mm(*mine, name, 2, **scales)


def faulted():
    name, x, weight = begin()
    with raises("HCCS LINK ERROR" if RANK else "EI0002"):
        npu.npu_mm_all_reduce_base(x[RANK], weight[RANK, 0], name).cpu()


if __name__ == "__main__":
    main(globals())
