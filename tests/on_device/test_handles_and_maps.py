"""IPC handles and RPC options, as far as one process can see them."""

import os
import random
import stat
import threading
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch.distributed import rpc

import torch_npu
from npu_async.dropin.process.state import state
from torch_npu.distributed.rpc import backend_registry, options
from torch_npu.distributed.rpc.options import NPUTensorPipeRpcBackendOptions

Storage = torch.UntypedStorage
NPU = [torch.device("npu", index) for index in range(8)]


def over(storage):
    """Return a tensor that views all of a storage."""
    return torch.empty(0, device=storage.device).set_(storage)


def test_the_eight_items(either_way):
    tensor = torch.ones(3, device="npu:2")
    items = tensor._typed_storage()._share_npu_()
    device, handle, nbytes, _, _, slot, event, needs_event = items
    assert device == 2
    assert handle[:2] == b"\x01c"
    assert len(handle) == 67
    assert nbytes == 12
    assert len(event) == 64
    assert needs_event is True
    again = torch_npu._C._share_npu_(tensor.untyped_storage())
    assert again[:5] == items[:5]
    assert again[5] == slot + 1
    torch.TypedStorage._release_ipc_counter_npu(*again[4:6], device=2)
    opened = tensor.untyped_storage()._new_shared_npu(*items)
    over(opened).mul_(2)
    assert tensor.tolist() == [2] * 3
    assert opened.resizable() is False
    assert opened.device == tensor.device
    with pytest.raises(RuntimeError, match=r"Consider cloning before sending\.$"):
        opened._share_npu_()
    assert Storage(0, device="npu")._share_npu_() == (0, None, 0, 0, None, 0, None, None)
    assert stat.S_IMODE(os.fstat(state.session().ipc._file.file).st_mode) == 0o600


def test_what_cannot_be_shared():
    internal = torch_npu.empty_with_format((2, 2), device="npu", acl_format=29)
    for value, text in [
        (internal, "(?s)without base format.*ERR00002"),
        (internal.untyped_storage(), "Cannot pickle NPU storage"),
        (torch.ones(1, requires_grad=True).npu(), "Cowardly refusing"),
    ]:
        with pytest.raises(RuntimeError, match=text):
            ForkingPickler.dumps(value)
    with pytest.raises(RuntimeError, match="_share_npu_: only available on NPU"):
        Storage(1)._share_npu_()
    with pytest.raises(RuntimeError, match="cannot be specified together"):
        torch.npu.Event(enable_timing=True, interprocess=True)


def test_a_stale_or_malformed_handle_is_refused():
    tensor = torch.ones(3).npu()
    items = tensor.untyped_storage()._share_npu_()

    def open_with(index, value):
        return Storage._new_shared_npu(*items[:index], value, *items[index + 1 :])

    rng = random.Random(0)
    for index in (1, 4, 6):
        for at in range(len(items[index])):
            flipped = bytearray(items[index])
            flipped[at] ^= rng.randrange(1, 256)
            for handle in (bytes(flipped), items[index][:at]):
                with pytest.raises(RuntimeError, match="handle is malformed"):
                    open_with(index, handle)
    for index in (2, 3, 5):
        for number in (-1, -4032, 1 << 40, (1 << 40) + 64, 1 << 80):
            with pytest.raises(RuntimeError, match="Cannot open the NPU IPC handle"):
                open_with(index, number)
    with pytest.raises(TypeError, match=r"but got \(int, NoneType"):
        open_with(1, None)
    with pytest.raises(RuntimeError, match="tuple of 8 items expected"):
        Storage._new_shared_npu(*items[:7])
    with pytest.raises(RuntimeError, match="tuple of 2 items expected"):
        Storage._release_ipc_counter_npu(items[4])
    with pytest.raises(RuntimeError, match="event handle is malformed"):
        torch.npu.Event.from_ipc_handle(0, bytes(64))
    Storage._release_ipc_counter_npu(b"/nothing", 0)
    Storage._release_ipc_counter_npu(*items[4:6])
    del tensor
    torch.npu.ipc_collect()
    with pytest.raises(RuntimeError, match="stale, as its producer has freed"):
        Storage._new_shared_npu(*items)


def test_a_shared_tensor_can_grow(either_way):
    tensor = torch.ones(2).npu()
    opened = over(Storage._new_shared_npu(*tensor.untyped_storage()._share_npu_()))
    torch.add(torch.ones(5000).npu(), 1, out=tensor.resize_(0))
    assert tensor.sum() == 10_000
    assert opened.tolist() == [1, 1]
    del opened
    torch.npu.ipc_collect()


def test_no_write_is_lost_while_another_thread_shares_the_tensor():
    for _ in range(20):
        tensor, items = torch.zeros(1 << 16).npu(), []
        thread = threading.Thread(
            target=items.extend, args=(map(Storage._share_npu_, [tensor.untyped_storage()]),)
        )
        thread.start()
        count = 0
        while thread.is_alive() or count < 10:
            tensor += 1
            count += 1
        assert over(Storage._new_shared_npu(*items[0])).unique().tolist() == [count]


def test_rpc_options():
    given = NPUTensorPipeRpcBackendOptions(device_maps={"a": {0: "npu:1"}}, devices=[NPU[0]])
    assert not isinstance(given, rpc.TensorPipeRpcBackendOptions)
    assert given.num_worker_threads == 16
    assert given.rpc_timeout == 60
    assert given.init_method == "env://"
    given.set_device_map("a", {"cpu": 2, 0: 1})
    given.set_devices([1, "npu:0"])
    assert given.device_maps == {"a": {NPU[0]: NPU[1], torch.device("cpu"): NPU[2]}}
    assert given.devices == [NPU[1], options._to_device(0)]
    for change, text in [
        (lambda: given.set_devices(["cpu"]), "`set_devices` expect a list of npu devices, but got"),
        (lambda: given.set_device_map("a", {0: 3}), "`set_device_map` .* npu:0 to npu:3 and npu:1"),
        (lambda: given.set_device_map("a", {3: 1}), "`set_device_map` .* npu:3 and npu:0 to npu:1"),
        (lambda: options._to_device_map({0: 1, 2: 1}), "`device_map` .* npu:2 and npu:0 to npu:1"),
        (lambda: given.set_device_map("b", {"npu": 1}), "a device with an index"),
        (lambda: NPUTensorPipeRpcBackendOptions(devices=["cuda:0"]), "`devices` expect a list"),
    ]:
        with pytest.raises(ValueError, match=f"(?s){text}.*ERR02003"):
            change()
    assert len(given.device_maps["a"]) == 2
    built = rpc.backend_registry.construct_rpc_backend_options(
        rpc.BackendType.NPU_TENSORPIPE, devices=[1]
    )
    assert built.devices == [NPU[1]]


def test_rpc_start_up_checks():
    def validate(maps, **options):
        counts, lists = {"a": {"npu": 2}}, {"a": []}
        backend_registry._validate_device_maps(["a"], counts, {"a": maps}, lists, **options)

    with pytest.raises(ValueError, match="Node a has duplicated target devices in its device map"):
        validate({"a": {NPU[0]: NPU[1], NPU[1]: NPU[1]}})
    with pytest.raises(ValueError, match="invalid target node names"):
        validate({"b": {NPU[0]: NPU[7]}})
    validate({"b": {NPU[0]: NPU[7]}}, is_static_group=False)
    assert backend_registry._tensorpipe_validate_devices([torch.device("cpu"), NPU[1]], {"npu": 2})
    assert not backend_registry._tensorpipe_validate_devices([NPU[2]], {"npu": 2})
    start = rpc.BackendType.NPU_TENSORPIPE.value.init_backend_handler
    with pytest.raises(TypeError, match="`store` must be a c10d::Store"):
        start(None, "a", 0, 1, None)
    with pytest.raises(TypeError, match="must be a `NPUTensorPipeRpcBackendOptions`"):
        start(torch.distributed.HashStore(), "a", 0, 1, rpc.TensorPipeRpcBackendOptions())
