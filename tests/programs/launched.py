"""Programs that start their own ranks, write for CUDA, or never end."""

import multiprocessing.util
import os
import re
import signal
import socket
import subprocess
import sys
import time
from multiprocessing import shared_memory
from pathlib import Path

import torch
import torch.distributed as dist
from rank_kit import RANK, SIZE, join, main, ones, raises, say, summed

LARGE = 1 << 18


def all_reduce():
    join()
    say("sum", summed(LARGE))
    dist.destroy_process_group()


def large_then_uneven():
    torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("hccl")
    assert summed(LARGE) == SIZE
    sizes = list(range(1, SIZE + 1))
    try:
        gather = sys.modules["torch_npu"].distributed.all_gather_into_tensor_uneven
        gather(ones(sum(sizes)), ones(RANK + 1), sizes)
        torch.npu.synchronize()
    except RuntimeError as error:
        say("refused:", re.search("the same number .* server", str(error))[0])
    else:
        say("gathered")


def saves_slowly(path):
    def save(*_):
        time.sleep(5)
        Path(path).touch()
        sys.exit(0)

    signal.signal(signal.SIGTERM, save)
    say("ready")
    time.sleep(100)


def look_up_a_name():
    dist.init_process_group("hccl")
    with raises("", socket.gaierror):
        socket.gethostbyname("name.invalid")


def fail_early(folder):
    """Have rank 1 fail once rank 0 waits for it, and only in the first attempt."""
    is_waiting = Path(folder, "waiting")
    if RANK == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        while not is_waiting.exists():
            time.sleep(0.05)
        time.sleep(3)
        raise FileNotFoundError("the data")
    torch.npu.set_device(RANK)
    dist.init_process_group("hccl")
    tensor = ones()
    is_waiting.touch()
    dist.all_reduce(tensor)
    dist.destroy_process_group()


def _spawned(index, store):
    rank = 1 - index  # not the rank that it seems to be
    torch.npu.set_device(index)
    ones()
    dist.init_process_group("hccl", f"file://{store}", rank=rank, world_size=2)
    assert summed() == 2
    dist.all_reduce(ones())
    if rank == 1:
        with raises("UCE ERROR"):
            torch.npu.synchronize()
    torch.npu.stop_device(index)


def spawn(store):
    torch.multiprocessing.spawn(_spawned, (store,), 2)


def installed(log):
    import npu_async

    assert not hasattr(torch, "npu")
    npu_async.install(faults=["oom:rank=0,op=3", "oom:rank=0,op=999"], log=log, devices=2)
    assert torch.npu.device_count() == 2
    if SIZE > 1:
        join()
    if RANK == 0:
        with raises("out of memory"):
            for _ in range(3):
                ones()
    say("sum", summed() if SIZE > 1 else ones().sum().item())


def written_for_cuda(folder):
    import torch_npu.contrib.transfer_to_npu  # noqa: F401

    assert torch.cuda.is_available()
    torch.cuda.set_device(RANK)
    dist.init_process_group("nccl")
    model = torch.nn.Linear(2, 2).cuda()
    model = torch.nn.parallel.DistributedDataParallel(model.to("cuda"), device_ids=[RANK])
    data = torch.randn(2, 2, device=torch.device("cuda", RANK), generator=torch.Generator("cuda"))
    with torch.autocast("cuda", torch.bfloat16), torch.cuda.stream(torch.cuda.current_stream()):
        output = model(data.to(RANK))
    output.sum().backward()
    assert output.is_cuda is True
    assert str(output.device) == f"npu:{RANK}"
    assert output.dtype == torch.bfloat16
    torch.save(data, path := f"{folder}/data{RANK}.pt")
    assert torch.load(path, map_location="cuda:0").device == torch.device("npu", 0)
    say(dist.get_backend())


def like_python(folder, *args):
    assert sys.path[0] == os.path.dirname(__file__)
    globals()["unclosed"] = file = open(f"{folder}/{RANK}", "w")  # noqa: SIM115
    file.write(f"{args} {torch.rand(()).item()}")


def stubborn():
    """Ignore SIGTERM, and leave behind shared memory, a folder and a child process."""
    join()
    summed()
    memory = shared_memory.SharedMemory(create=True, size=1)
    multiprocessing.util.get_temp_dir()
    subprocess.Popen(["sleep", "600"], start_new_session=True)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    say(memory.name)
    if RANK == 0:
        summed()
    time.sleep(600)


if __name__ == "__main__":
    main(globals())
