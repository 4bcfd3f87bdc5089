"""What a launched function's ops accept."""

import pytest
import torch
from support import error_of

import npu_async as npu
from npu_async.ops import acceptance

REFUSED = {
    "aclnnMm.*DT_DOUBLE": (lambda x: x @ x, torch.ones(2, 2, dtype=torch.float64)),
    "aclnnMm.*DT_INT64": (lambda x: x @ x, torch.ones(2, 2, dtype=torch.int64)),
    "aclnnLayerNorm": (lambda x: torch.layer_norm(x, [2]), torch.ones(2, dtype=torch.float64)),
    "aclnnRepeatInterleave": (lambda x: x.repeat_interleave(2), torch.ones(2, dtype=torch.float64)),
    "8 dimensions": (lambda x: x.mT.flatten(), torch.ones([2] * 9)),
}


@pytest.mark.parametrize("pattern", REFUSED)
async def test_it_is_refused_unless_refusals_only_warn(single, pattern):
    function, value = REFUSED[pattern]
    async with single() as (rank, _):
        with pytest.raises(RuntimeError, match=f"(?s){pattern}.*OPERATOR_REFUSALS=warn"):
            await rank.stream.launch(function, rank.device.tensor(value))
    async with single(env={"NPU_ASYNC_OPERATOR_REFUSALS": "warn"}) as (rank, job):
        result = await rank.stream.launch(function, rank.device.tensor(value))
    assert torch.equal(result, function(value))
    assert len(job.log.find("notice")) == 1


async def test_it_takes_some_that_the_cpu_refuses(single):
    async with single() as (rank, _):
        half, full = (rank.device.tensor(torch.eye(2, dtype=t)) for t in (torch.half, torch.float))
        assert (await rank.stream.launch(torch.mm, half, full)).dtype is torch.half
        classes = rank.device.tensor(torch.tensor([1], dtype=torch.int32))
        assert (await rank.stream.launch(torch.nn.functional.one_hot, classes)).tolist() == [[0, 1]]


async def test_a_310p_has_no_bfloat16(single):
    async with single(chip="310P") as (rank, _):
        tensor = rank.device.tensor(torch.ones(2, dtype=torch.bfloat16))
        assert "DT_BFLOAT16" in await error_of(rank.stream.launch(torch.relu, tensor))


async def test_a_bad_index_breaks_the_device(single):
    async with single() as (rank, job):
        rank.stream.launch(torch.gather, rank.device.zeros(2), 0, rank.device.tensor([2]))
        for _ in range(2):
            assert "507035" in await error_of(rank.device.synchronize())
    assert "it was in gather at" in str(npu.explain(job.log))


def test_the_table_names_only_real_operators_and_at_least_200():
    rules = acceptance._rules("A2")
    with_dtypes = " ".join(acceptance._table()["dtypes"].values()).split()
    assert len(with_dtypes) == len(set(with_dtypes)) >= 200
    aten = torch.ops.aten
    unknown = [name for name in rules if not (hasattr(aten, name) or hasattr(aten, f"{name}_"))]
    assert unknown == (["cholesky"] if torch.__version__ >= "2.14" else [])  # removed there
