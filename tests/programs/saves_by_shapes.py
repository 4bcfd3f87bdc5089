"""Saves and loads by shapes, in each format. It checks itself, and prints what it has checked."""

import io
import os
import pickle
import resource
import sys
from pathlib import Path

import numpy
import safetensors.torch  # before torch, which it then imports
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.multiprocessing as multiprocessing

import torch_npu  # noqa: F401
from npu_async.dropin.shapes.storages import values_of
from npu_async.ops.values import Values

SHAPE = (1 << 16, 1 << 16)  # 8 GiB in bfloat16


def new_state(device):
    weight = torch.randn(SHAPE, dtype=torch.bfloat16, device=device)
    tokens = torch.arange(1 << 17, device=device)
    return {"weight": weight, "norm": weight.norm().reshape(1), "tokens": tokens}


def check(name, loaded, device):
    assert {tensor.device.type for tensor in loaded.values()} == {device}, name
    assert (loaded["weight"].shape, loaded["weight"].dtype) == (SHAPE, torch.bfloat16), name
    assert values_of(loaded["weight"]) is Values.ABSENT, name
    assert values_of(loaded["norm"]) is Values.STAND_IN, name
    assert values_of(loaded["tokens"]) is Values.KNOWN, name
    assert torch.equal(loaded["tokens"].cpu(), torch.arange(1 << 17)), name
    print(name)


def save_from_queue(queue):
    torch.save(queue.get(), "queued.pt")


def save_and_resume():
    on_device, on_host = new_state("npu"), new_state("cpu")
    torch.save(on_device, "state.pt")
    check("zip", torch.load("state.pt"), "npu")
    check("mapped", torch.load("state.pt", "cpu", mmap=True, weights_only=False), "cpu")
    torch.save(on_device, buffer := io.BytesIO())
    check("buffer", torch.load(io.BytesIO(buffer.getvalue())), "npu")
    torch.save(on_host, "old.pt", _use_new_zipfile_serialization=False)
    check("old", torch.load("old.pt"), "cpu")
    check("pickle", pickle.loads(pickle.dumps(on_host)), "cpu")

    safetensors.torch.save_file(on_device, "state.safetensors", {"format": "pt"})
    check("safetensors", safetensors.torch.load_file("state.safetensors", "npu:0"), "npu")
    with safetensors.safe_open("state.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt"}
        assert file.get_slice("weight").get_shape() == list(SHAPE)
        assert file.get_slice("weight")[:, :512].shape == (SHAPE[0], 512)
        assert file.get_slice("tokens")[2:4].tolist() == [2, 3]
    try:
        safetensors.torch.save_file({"a": on_host["weight"], "b": on_host["weight"]}, "tied")
    except RuntimeError as error:
        print("tied" if "share memory" in str(error) else error)

    for name, save in (("dcp", dcp.save), ("async", dcp.async_save)):
        saved = save(on_device, checkpoint_id=name)
        if name == "async":
            saved.result()
        resumed = {key: torch.zeros_like(tensor) for key, tensor in on_device.items()}
        dcp.load(resumed, checkpoint_id=name)
        check(name, resumed, "npu")

    context = multiprocessing.get_context("fork")
    saver = context.Process(target=save_from_queue, args=(queue := context.SimpleQueue(),))
    saver.start()
    queue.put(on_host)
    saver.join()
    check("queue", torch.load("queued.pt"), "cpu")

    array = on_host["weight"].float().numpy()
    numpy.save("array.npy", array)
    numpy.savez("arrays.npz", weight=array, step=numpy.arange(3))
    with numpy.load("arrays.npz") as arrays:
        assert arrays["step"].tolist() == [0, 1, 2]
        for loaded in (arrays["weight"], numpy.load("array.npy"), numpy.load("array.npy", "r")):
            assert (loaded.shape, loaded.dtype) == (SHAPE, numpy.float32)
    print("numpy")


def bytes_read():
    return int(Path("/proc/thread-self/io").read_text().split()[1])


def load_real_ones():
    for name in ("real.pt", "real-old.pt", "real.safetensors"):
        load = safetensors.torch.load_file if name.endswith("safetensors") else torch.load
        before = bytes_read()
        loaded = load(name)
        assert bytes_read() - before < 2 << 20, name
        assert values_of(loaded["weight"]) is Values.ABSENT, name
        assert loaded["tokens"].sum() == 1 << 17, name
    resumed = {"weight": torch.empty(2048, 1024), "tokens": torch.zeros(1 << 17, dtype=torch.long)}
    before = bytes_read()
    dcp.load(resumed, checkpoint_id="real")
    assert bytes_read() - before < 2 << 20
    assert resumed["tokens"].sum() == 1 << 17
    print("real")


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    save_and_resume()
    load_real_ones()
    print("peak", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10)
