"""Formats, deep copies and checkpoints with the async API."""

import contextlib
import io
import pickle

import pytest
import torch
from hypothesis import given
from storage_cases import (
    BASE_FORMATS,
    PADDED,
    aliases,
    cases,
    geometry,
    old_checkpoint,
    pickled_words,
    same,
    seeded,
)
from support import error_of

import npu_async as npu


@pytest.fixture
def device(single):
    """Give a function that opens one rank's device, with internal formats allowed."""

    @contextlib.asynccontextmanager
    async def open_device(*faults):
        async with single(*faults) as (rank, _):
            rank.device.allow_internal_format = True
            yield rank.device

    return open_device


async def saved(device, value):
    file = io.BytesIO()
    await device.save(value, file)
    return file.getvalue()


@pytest.mark.parametrize(("shape", "dtype", "format", "padded"), PADDED)
async def test_padding_counts_against_device_memory(device, shape, dtype, format, padded):
    async with device() as device:
        tensor = device.empty(shape, dtype=dtype, format=format)
        assert device.format_of(tensor).name == format
        assert tensor.shape == shape
        requested = device.memory_stats()["requested_bytes.all.current"]
        assert requested == tensor.untyped_storage().nbytes() == padded * dtype.itemsize


async def test_a_cast_is_queued_and_a_base_format_is_only_a_label(single):
    async with single() as (rank, cluster):
        device = rank.device
        plain = device.tensor(torch.arange(6.0).view(2, 3))
        with pytest.warns(UserWarning, match="allow_internal_format=False"):
            assert device.format_of(device.format_cast(plain, "FRACTAL_NZ")).name == "ND"
        device.allow_internal_format = True
        rank.stream.launch(plain.mul_, 2)
        cast = device.format_cast(plain, 29)
        assert cast.isnan().all()
        assert same(await device.to_host(cast), torch.arange(6.0).view(2, 3) * 2)
        assert device.format_of(cast[1]).name == "FRACTAL_NZ"
        assert device.format_cast(plain, "NHWC") is plain
        older = plain.t()
        assert device.format_cast(plain, cast, in_place=True) is plain
        assert device.format_of(plain).name == "FRACTAL_NZ"
        assert device.format_of(older).name == "NHWC"
        with pytest.raises(RuntimeError, match="unsupported cast from FRACTAL_NZ to NC1HWC0"):
            device.format_cast(cast, "NC1HWC0")
        with pytest.raises(RuntimeError, match="unknown format type:NZ"):
            device.format_cast(cast, "NZ")
        with pytest.raises(RuntimeError, match="Expected NPU tensor"):
            device.format_of(torch.ones(1))
    assert [e.format for e in cluster.log.find("call.format_cast")][1:3] == ["FRACTAL_NZ", "NHWC"]


@pytest.mark.parametrize("seed", range(4))
async def test_a_fault_hits_data_and_not_padding(single, seed):
    async with single("bitflip:rank=0,at=1", seed=seed) as (rank, _):
        tensor = rank.device.empty(1, 2, format="FRACTAL_NZ")
        await rank.stream.launch(tensor.fill_, 1, duration=0.5)
        await rank.stream.launch(int, duration=1)
        assert tensor.tolist() != [[1, 1]]


async def test_collectives_and_internal_formats(run):
    async def program(rank):
        rank.device.allow_internal_format = True
        plain = rank.device.tensor(torch.ones(4, 3))
        cast = rank.device.format_cast(plain, "FRACTAL_NZ")
        with pytest.raises(RuntimeError, match=r"(?s)it's storage_offset must be 0.*ERR02007"):
            rank.world.all_reduce(cast[2:])
        await rank.world.all_reduce(cast)
        assert same(cast, torch.full((4, 3), 2.0))
        await (rank.world.recv(plain, 0) if rank.index else rank.world.send(cast, 1))
        assert plain.sum() == (24 if rank.index else 12)
        return await error_of(rank.world.broadcast(cast if rank.index else plain, 0))

    done = await run(program)
    assert all("EI0005" in text for text in done.results)
    assert "format=FRACTAL_NZ" in done.log.find("comm.mismatch")[0].text


@seeded
@given(cases())
def test_copies_and_checkpoints_keep_values_views_and_formats(case):
    async def program(rank):
        device = rank.device
        device.allow_internal_format = True
        whole = device.format_cast(device.tensor(case.values), case.format)
        value = [whole, case.view(whole)]
        data = await saved(device, value)
        copied, loaded = await device.deepcopy(value), await device.load(io.BytesIO(data))
        for results in (copied, loaded, torch.load(io.BytesIO(data), map_location="cpu")):
            assert same(results[0], case.values)
            assert same(results[1], case.view(case.values))
            assert list(map(geometry, results)) == list(map(geometry, value))
        for results in (copied, loaded):
            assert [device.format_of(result).name for result in results] == [case.format] * 2
            assert results[0].untyped_storage().nbytes() == whole.untyped_storage().nbytes()
            assert not aliases(results[0], whole)
        assert aliases(*copied)
        assert aliases(*loaded) == (case.format in BASE_FORMATS)
        assert pickled_words(data)[1] == [case.values.nbytes]

    async def main():
        async with npu.Cluster(1) as cluster:
            await cluster.run(program)

    npu.run(main)


async def test_a_checkpoint_is_laid_out_as_hardware_writes_it(cluster):
    async with cluster(4) as opened:
        device = opened.ranks[3].device
        device.allow_internal_format = True
        value = device.format_cast(device.zeros(2, 3), "FRACTAL_NZ"), torch.ones(1)
        data = await saved(device, value)
        other = opened.ranks[0].device
        with pytest.warns(UserWarning, match="allow_internal_format=False"):
            tensor, on_host = await other.load(io.BytesIO(data))
        assert other.format_of(tensor).name == "ND"
        assert other.memory_stats()["allocation.all.current"] == 1
        assert on_host.tolist() == [1]
    words, sizes = pickled_words(data)
    keys = "base_sizes_/2/3/ base_strides_/3/1/ storage_sizes_/2/3/ origin_format_/ND"
    assert {"npu:3", "cpu", "npu_format_/FRACTAL_NZ", *keys.split()} <= set(words)
    assert sizes == [24, 4]
    assert [(e.nbytes, e.rank) for e in opened.log.find("call.save_storage")] == [(24, 3)]


async def test_a_tracked_model_is_copied_onto_the_device(single):
    async with single() as (rank, _):
        model = torch.nn.Linear(3, 2)
        rank.track(model)
        rank.device.allow_internal_format = True
        rank.device.format_cast(model.weight, "FRACTAL_NZ", in_place=True)
        rank.stream.launch(model.weight.data.fill_, 7)
        twin = await rank.device.deepcopy(model)
        assert twin.weight.tolist() == [[7] * 3] * 2
        assert [rank.device.format_of(parameter).name for parameter in twin.parameters()] == [
            "FRACTAL_NZ",
            "ND",
        ]


@pytest.mark.parametrize("weights_only", [True, False])
@pytest.mark.parametrize(("info", "format"), [(True, "ND"), (29, "FRACTAL_NZ"), ("Format", None)])
async def test_an_old_checkpoint_loads(device, info, format, weights_only):
    values = torch.arange(6.0).view(2, 3)
    async with device() as device:
        file = io.BytesIO(old_checkpoint(values, info, True, by_name=not weights_only))
        tensor = (await device.load(file, weights_only=weights_only))["weight"]
        assert same(tensor, values)
        assert device.format_of(tensor).name == (format or "FRACTAL_NZ")
        assert tensor.is_leaf is True
        assert tensor.requires_grad is True


async def test_saving_an_unsafe_tensor_raises(single):
    async with single("uce:rank=0,op=1", unchecked=["damage"]) as (rank, _):
        tensor = rank.device.zeros(4)
        assert "UCE ERROR" in await error_of(rank.stream.launch(tensor.add_, 1))
        assert "UCE ERROR" in await error_of(saved(rank.device, tensor))
        await rank.stop_device()
        assert await rank.check_uce_in_memory() == 3
        await rank.restart_device()
        for attempt in (saved(rank.device, {"a": tensor}), rank.device.deepcopy(tensor)):
            assert "There is unsafe data" in await error_of(attempt)
        rank.device.mark_safe(tensor)
        damaged = torch.load(io.BytesIO(await saved(rank.device, tensor)), map_location="cpu")
        assert damaged.tolist() != [0] * 4


async def test_a_truncated_checkpoint_is_refused(device):
    async with device() as device:
        data = await saved(device, kept := device.zeros(100))
        for length in (0, 3, 40, len(data) // 2, len(data) - 1):
            with pytest.raises((RuntimeError, EOFError, OSError, pickle.UnpicklingError)):
                await device.load(io.BytesIO(data[:length]))
        assert device.memory_allocated() == 512 > kept.nbytes


async def test_a_tensor_that_has_grown_into_its_padding_loses_no_data(single):
    async with single() as (rank, _):
        tensor = rank.device.empty(3, 3, format=npu.Format.FRACTAL_NZ)
        rank.stream.launch(lambda: tensor.resize_(10, 10).fill_(1))
        assert (await rank.device.load(io.BytesIO(await saved(rank.device, tensor)))).sum() == 100
        assert rank.device.format_of(tensor) == 2
