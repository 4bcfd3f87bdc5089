"""`torch.npu` and `torch_npu`: devices, streams, memory and the recovery calls."""

import contextlib
import gc
import threading
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from support import needs

import torch_npu
from npu_async.device.occupancy import CONTEXT_BYTES
from npu_async.dropin.process.own_threads import own_thread
from npu_async.dropin.process.state import state
from torch_npu.npu import _recovery
from torch_npu.utils._error_code import ErrCode, _except_handler, pta_error


@contextlib.contextmanager
def stopped():
    assert torch.npu.stop_device(0) == 0
    try:
        yield
    finally:
        torch.npu.restart_device(0)


def test_device_queries():
    properties = torch.npu.get_device_properties(device_name=1)
    assert properties.name == torch.npu.get_device_name() == "Ascend910B3"
    assert "total_memory=62432MB, cube_core_num=20" in repr(properties)
    assert torch.npu.utils.get_soc_version() == 223
    assert torch.npu.is_bf16_supported()
    with pytest.raises(AssertionError, match=r"(?s)Invalid device id.*ERR00003"):
        torch.npu.get_device_name(8)
    with pytest.raises(ValueError, match="Expected a npu device, but got: cpu"):
        torch.npu.set_device("cpu")
    with pytest.raises(RuntimeError, match="error code is 107001"):
        torch.ones(1, device="npu:8")
    with pytest.raises(RuntimeError, match="invalid npu option name:typo"):
        torch.npu.set_option({"typo": 1})
    with pytest.warns(UserWarning, match="capability"):
        assert torch.npu.get_device_capability() is None
    assert pta_error(ErrCode.PARAM).endswith("Device:0, RankID:-1) ERR00001 PTA invalid parameter")


def test_names_that_are_not_emulated_say_so():
    from torch_npu import npu_ciou

    for use in (
        npu_ciou,
        torch.npu.change_current_allocator,
        torch.npu.graphs.super_kernel_scope_end,
    ):
        with pytest.raises(NotImplementedError, match="is not emulated by npu_async"):
            use()
    with pytest.raises(AttributeError, match=r"torch_npu.npu.made_up is not emulated"):
        torch.npu.made_up()
    with pytest.raises(NotImplementedError, match="not emulated"):
        torch.ones(2).npu().to_sparse()
    with pytest.raises(NotImplementedError, match="sparse tensor is not emulated"):
        torch.nn.Embedding(2, 2, sparse=True).npu()(torch.tensor([0]).npu()).sum().backward()


def test_streams():
    streams = [torch.npu.Stream(1) for _ in range(33)]
    assert len(set(streams)) == 32
    assert isinstance(streams[0], torch.Stream)
    with torch.npu.stream(streams[0]):
        assert torch.npu.current_device() == 1
        assert torch.npu.current_stream() == streams[0]
    assert torch.npu.current_device() == 0
    assert torch.npu.current_stream(1).stream_id == 0
    with torch.Stream("npu") as generic:
        assert torch.accelerator.current_stream() == generic != torch.npu.default_stream()
        torch.ones(1).npu().record_stream(torch.npu.default_stream())
    generic.wait_stream(torch.npu.current_stream())
    generic.synchronize()
    assert generic.query()
    with pytest.raises(RuntimeError, match="NPU dose not support"):
        _ = streams[0].priority


def test_events():
    start, end = torch.npu.Event(enable_timing=True), torch.npu.Event(enable_timing=True)
    assert start.device is None
    assert start.query() is True
    start.record()
    with pytest.raises(RuntimeError, match="Both events must be recorded"):
        start.elapsed_time(end)
    time.sleep(0.02)
    torch.npu.current_stream().record_event(end)
    assert start.elapsed_time(end) >= 20
    assert end.recorded_time() - start.recorded_time() == pytest.approx(
        1000 * start.elapsed_time(end), abs=2
    )
    with pytest.raises(RuntimeError, match="does not match recording stream's device"):
        start.record(torch.npu.default_stream(1))
    generic = torch.Event("npu")
    generic.record()
    generic.synchronize()
    assert generic.query()


@pytest.mark.parametrize(
    "wait",
    [
        torch.npu.synchronize,
        torch.npu.empty_cache,
        lambda: torch.npu.current_stream().record_event().synchronize(),
        lambda: torch.ones(1, device="npu").item(),
    ],
)
def test_a_download_is_stale_until_the_host_has_waited(wait, either_way):
    copy = torch.arange(4.0, device="npu").to("cpu", non_blocking=True)
    time.sleep(0.01)
    assert copy.is_pinned()
    assert copy.isnan().all()
    wait()
    assert copy.tolist() == [0, 1, 2, 3]


def test_waiting_for_something_else_does_not_show_a_download(either_way):
    side = torch.npu.Stream()
    with torch.npu.stream(side):
        earlier = side.record_event()
        copy = torch.ones(4, device="npu").to("cpu", non_blocking=True)
    earlier.synchronize()
    torch.npu.current_stream().synchronize()
    assert copy.isnan().all()
    torch.npu.current_stream().wait_stream(side)
    torch.npu.current_stream().synchronize()
    assert copy.tolist() == [1] * 4


def test_finalizers_may_use_the_device():
    finished = []

    class Cycle:
        def __del__(self):
            torch.npu.synchronize()
            finished.append(None)

    for _ in range(4500):  # Python 3.13 collects once in 2,000 objects
        cycle = Cycle()
        cycle.itself = cycle
        torch.npu.synchronize()
    assert len(finished) > 1500
    del cycle
    gc.collect()
    assert len(finished) == 4500


@pytest.mark.parametrize("generation", [0, 1, 2])
def test_a_collection_on_an_emulators_thread_leaves_finalizers_to_the_program(generation):
    finalized_on = []

    class Cycle:
        def __del__(self):
            finalized_on.append(threading.current_thread())

    def collect():
        cycle = Cycle()
        cycle.itself = cycle
        del cycle
        gc.collect(generation)

    state.session().bridge.do(collect)
    gc.collect()
    assert finalized_on == [threading.current_thread()]


@pytest.mark.parametrize("generation", [0, 1, 2])
def test_a_collection_on_an_emulators_thread_keeps_no_object_alive(generation):
    gc.collect()
    tensor = torch.ones(4, device="npu")
    reference = weakref.ref(tensor)
    state.session().bridge.do(lambda: gc.collect(generation))
    del tensor
    assert reference() is None


def test_a_tuple_can_grow_during_a_collection_on_an_emulators_thread():
    has_begun, may_end = threading.Event(), threading.Event()

    def pause(phase, info):
        if phase == "start" and threading.current_thread() is collector:
            has_begun.set()
            may_end.wait()

    def numbers():
        collector.start()
        has_begun.wait()
        yield from range(100)

    collector = own_thread("collector", gc.collect)
    gc.callbacks.append(pause)
    try:
        assert tuple(numbers()) == tuple(range(100))
    finally:
        may_end.set()
        collector.join()
        gc.callbacks.remove(pause)


def test_the_device_sees_its_own_download(either_way):
    parked = torch.arange(4.0, device="npu").to("cpu", non_blocking=True)
    assert parked.to("npu", non_blocking=True).tolist() == [0, 1, 2, 3]
    assert not torch.ones(1).is_pinned()


def test_memory_statistics(either_way):
    gc.collect()
    torch.npu.empty_cache()
    torch.npu.reset_peak_memory_stats(5)
    kept = torch.empty(512, dtype=torch.uint8, device="npu:5")
    assert torch.npu.memory_allocated(5) == 1024
    assert torch.npu.memory_reserved(5) == 2 << 20
    for size in [1] * 50 + [1 << 20] + [1] * 50:
        torch.ones(size, dtype=torch.uint8, device="npu:5")
    assert torch.npu.max_memory_allocated(5) == 1024 + 1049088
    free, total = torch.npu.mem_get_info(5)
    assert total - free - CONTEXT_BYTES == torch.npu.memory_reserved(5) == 22 << 20
    assert "PyTorch NPU memory summary" in torch.npu.memory_summary(5)
    del kept
    torch.npu.empty_cache()
    assert torch.npu.memory_stats_as_nested_dict(5)["reserved_bytes"]["all"]["current"] == 0


def test_out_of_memory_leaves_the_device_usable():
    huge = torch.empty(40 << 30, dtype=torch.uint8, device="npu:6")
    with pytest.raises(torch.OutOfMemoryError, match=r"Tried to allocate 40.00 GiB \(NPU 6;"):
        torch.empty_like(huge)
    del huge
    with pytest.raises(torch.OutOfMemoryError):
        torch.ones(1 << 24, 1, device="npu:6") + torch.ones(1 << 24, device="npu:6")
    torch.npu.empty_cache()
    torch.npu.set_per_process_memory_fraction(0.001, 6)
    tensor = torch.ones(10 << 20, device="npu:6")
    with pytest.raises(torch.OutOfMemoryError, match="allowed"):
        tensor + 1
    torch.npu.set_per_process_memory_fraction(1.0, 6)
    assert (tensor + 1)[0].item() == 2


def test_a_stopped_device_runs_only_sync_launch_streams():
    tensor, other, bypass = torch.ones(2).npu(), torch.ones(2).npu(1), torch.npu.SyncLaunchStream()
    with stopped():
        assert _except_handler.force_stop_flag
        for use in (tensor.neg, tensor.cpu, torch.npu.synchronize, torch.npu.empty_cache):
            with pytest.raises(RuntimeError, match=r"(?s)FORCE STOP.*ERR00100"):
                use()
        torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=1).step()
        assert tensor.view(1, 2).shape == (1, 2)
        assert other.neg().tolist() == [-1, -1]
        with torch.npu.stream(bypass):
            assert tensor.neg().tolist() == [-1, -1]
    assert not _except_handler.force_stop_flag
    assert tensor.tolist() == [1, 1]


def test_unsafe_marks():
    tensor = torch.ones(2).npu(4)
    torch_npu._C._mark_all_npu_data_ptr_unsafe(4)
    assert not torch_npu._C._check_npu_data_ptr(tensor.untyped_storage())
    assert tensor.sum().item() == 2  # the flag is off
    torch_npu._C._set_npu_data_unsafe_flag(True)
    try:
        assert _recovery.get_npu_tensor_unsafe_check_flag()
        for use in (
            tensor.zero_,
            tensor.cpu,
            lambda: tensor.view(2),
            lambda: torch.empty_like(tensor),
        ):
            with pytest.raises(RuntimeError, match=r"(?s)There is unsafe data.*ERR00003"):
                use()
        assert torch.ones(1).npu(4).add(1).item() == 2
        assert tensor.copy_(torch.zeros(2)).tolist() == [0, 0]
        torch.npu.restart_device(4, rebuild_all_resources=True)
        assert not _recovery.check_npu_tensor_is_safe(tensor)
        torch_npu._C._update_npu_data_ptr(tensor.untyped_storage())
        assert tensor.tolist() == [0, 0]
    finally:
        _recovery.set_npu_tensor_unsafe_check_flag(False)
    assert _recovery.check_npu_tensor_is_safe(torch.ones(1))
    with pytest.raises(RuntimeError, match="param type should be Tensor"):
        _recovery.check_npu_tensor_is_safe([])


@needs("torch.accelerator.memory_stats")
def test_torchs_own_memory_statistics_agree():
    kept = torch.empty(512, dtype=torch.uint8, device="npu:5")
    assert torch.accelerator.memory_allocated(5) == torch.npu.memory_allocated(5) > kept.nbytes
    assert torch.accelerator.max_memory_allocated(5) == torch.npu.max_memory_allocated(5)


def test_float64_cannot_be_reduced():
    dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with pytest.raises(RuntimeError, match="HCCL allreduce: Unsupported data type at::kDouble"):
            dist.all_reduce(torch.ones(1, dtype=torch.float64, device="npu"))
        dist.all_reduce(tensor := torch.ones(1, device="npu"))
        assert tensor.item() == 1
    finally:
        dist.destroy_process_group()


def test_a_groups_options_are_a_kind_of_torchs_own():
    options = torch_npu._C._distributed_c10d.ProcessGroupHCCL.Options()
    assert isinstance(options, torch._C._distributed_c10d.Backend.Options), "as DeviceMesh asks"
    assert options.backend == "hccl"
    assert options.global_ranks_in_group == []


def test_a_groups_options_take_no_new_name_and_no_edit_in_place():
    options = torch_npu._C._distributed_c10d.ProcessGroupHCCL.Options()
    with pytest.raises(AttributeError, match="hccl_buffer_size"):
        options.hccl_buffer_size = 300
    options.hccl_config = {"hccl_buffer_size": 300}
    options.hccl_config["hccl_buffer_size"] = 1
    assert options.hccl_config == {"hccl_buffer_size": 300}
    with pytest.raises(TypeError, match="incompatible function arguments"):
        options.hccl_config = {"hccl_buffer_size": 300.0}
