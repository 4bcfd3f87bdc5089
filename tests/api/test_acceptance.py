"""What a launched function's ops accept."""

import pytest
import torch
from support import error_of

import npu_async as npu
from npu_async.ops.table import ROWS

REFUSED = {
    "aclnnMatmul.*DT_DOUBLE": (lambda x: x @ x, torch.ones(2, 2, dtype=torch.float64)),
    "aclnnMm.*DT_INT64": (lambda x: x.mm(x), torch.ones(2, 2, dtype=torch.int64)),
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
    assert "hardware would refuse" in job.log.find("notice")[0].text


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
    explanation = str(npu.explain(job.log))
    assert "rank 0 used a bad index, and had the device error 507035: The vector" in explanation
    assert "it was in gather at" in explanation


async def test_a_fused_operators_refusal_names_the_device_and_the_rank(cluster):
    async with cluster(2) as job:
        rank = job.ranks[1]
        launch = rank.stream.launch(npu.ops.npu_gelu, rank.device.zeros(2), approximate="fast")
        assert "Device:1, RankID:1) ERR01001" in await error_of(launch)


async def test_a_custom_op_that_is_defined_anew_passes_damage_on_by_its_new_schema():
    def add_to_first(first: torch.Tensor, second: torch.Tensor) -> None:
        first.add_(second)

    def add_to_second(first: torch.Tensor, second: torch.Tensor) -> None:
        second.add_(first)

    async def program(rank):
        model = torch.nn.Linear(2, 1, bias=False).requires_grad_(False)
        for name in ("early", "late", "spared"):
            model.register_buffer(name, torch.zeros(1, 2))
        rank.track(model)
        flipped = model.weight
        await rank.stream.launch(flipped.mul_, 1)
        add = torch.library.custom_op("defined_anew::add", add_to_first, mutates_args=["first"])
        await rank.stream.launch(lambda: add(model.early, flipped))
        add = torch.library.custom_op("defined_anew::add", add_to_second, mutates_args=["second"])
        await rank.stream.launch(lambda: add(flipped, model.late))
        return model

    with pytest.raises(npu.RunError, match="ended with it in weight and 2 more"):
        async with npu.Cluster(1, faults=["bitflip:rank=0,op=1,target=param"]) as job:
            await job.run(program)


def test_the_table_has_one_row_for_each_op_and_names_only_real_ones():
    names = [row.name for row in ROWS]
    assert len(names) == len(set(names))
    assert sum(row.accepts is not None for row in ROWS) >= 340
    aten = torch.ops.aten
    ops = {row.op_name for row in ROWS}
    unknown = [name for name in ops if not (hasattr(aten, name) or hasattr(aten, f"{name}_"))]
    assert unknown == []


async def test_the_ops_of_a_function_with_no_arguments_are_checked_too(single):
    async with single() as (rank, _):
        layer = torch.nn.Linear(2, 2, dtype=torch.float64)
        rank.track(layer)
        assert "DT_DOUBLE" in await error_of(rank.stream.launch(lambda: layer(layer.weight)))


async def test_an_op_with_no_kernel_warns_or_is_refused(single):
    async with single() as (rank, _):
        with pytest.warns(UserWarning, match="aten::lgamma.*fall back") as caught:
            await rank.stream.launch(lambda: torch.ones(2).lgamma())
    assert caught[0].filename == __file__
    async with single(env={"TORCH_NPU_FALLBACK_CPU_DISABLE": 1}) as (rank, _):
        assert "CPU fallback is disabled" in await error_of(
            rank.stream.launch(torch.lgamma, rank.device.zeros(2))
        )


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
async def test_autocast_has_the_devices_lists_and_not_the_cpus(single, mode):
    def dtypes(x):
        return {"mm": (x @ x).dtype, "softmax": x.softmax(0).dtype, "trace": x.trace().dtype}

    async with single() as (rank, _):
        tensor = rank.device.zeros(2, 2, dtype=torch.bfloat16)
        with mode(), torch.autocast("cpu", torch.bfloat16):
            launch = rank.stream.launch(dtypes, tensor)
        found = await launch
    assert found == {"mm": torch.bfloat16, "softmax": torch.float32, "trace": torch.bfloat16}


async def test_a_fused_operator_with_a_collective_says_why_it_cannot_be_launched(single):
    async with single() as (rank, _):
        matrix = rank.device.zeros(2, 2, dtype=torch.half)
        launch = rank.stream.launch(npu.ops.npu_mm_all_reduce_base, matrix, matrix, "world")
        assert "a launched function cannot call" in await error_of(launch)


async def test_a_bad_class_breaks_the_device_unless_it_is_the_ignored_one(single):
    async with single() as (rank, _):
        scores, loss = rank.device.zeros(2, 3), torch.nn.functional.cross_entropy
        await rank.stream.launch(loss, scores, rank.device.tensor([-100, 2]))
        rank.stream.launch(loss, scores, rank.device.tensor([-100, 3]))
        assert "507035" in await error_of(rank.device.synchronize())
