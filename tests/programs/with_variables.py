"""Programs that meet torch_npu's and HCCL's variables, and the order of sets."""

import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from rank_kit import RANK, join, main, ones, raises, say, summed

import torch_npu


def group_with(**config):
    options = torch_npu._C._distributed_c10d.ProcessGroupHCCL.Options()
    options.hccl_config = config
    return dist.new_group(pg_options=options)


def refused_when_read():
    """Each bad value lets the program go on until its reader needs it."""
    os.environ.update(TASK_QUEUE_ENABLE="3", TORCH_HCCL_BLOCKING_WAIT="2")
    with raises("TASK_QUEUE_ENABLE should be 0, 1 or 2"):
        ones()
    del os.environ["TASK_QUEUE_ENABLE"]
    torch.npu.set_device(RANK)
    assert ones().sum() == 4
    del os.environ["TORCH_HCCL_BLOCKING_WAIT"]
    join()
    with raises("EI0001: Value 60 for environment variable HCCL_CONNECT_TIMEOUT"):
        summed()
    del os.environ["HCCL_CONNECT_TIMEOUT"]
    os.environ["HCCL_RDMA_RETRY_CNT"] = "3"
    group = dist.new_group()
    assert summed(group=group) == 2
    os.environ["TORCH_HCCL_DUMP_ON_TIMEOUT"] = "on"
    with raises("Invalid value for environment variable: TORCH_HCCL_DUMP_ON_TIMEOUT"):
        dist.new_group()
    del os.environ["TORCH_HCCL_DUMP_ON_TIMEOUT"]
    return group


def grouped_calls(group):
    """HCCL's own group of calls has completed them all when it ends."""
    backend = group._get_backend(torch.device("npu"))
    first, second, message = ones(1 << 20), ones(1 << 20), ones() * RANK
    backend._group_start()
    works = [dist.all_reduce(tensor, group=group, async_op=True) for tensor in (first, second)]
    backend._group_start()
    works.append((dist.irecv if RANK == 0 else dist.isend)(message, 1 - RANK, group))
    backend._group_end()
    in_a_batch = ones() * RANK
    call = dist.P2POp(dist.irecv if RANK == 0 else dist.isend, in_a_batch, 1 - RANK, group)
    works += dist.batch_isend_irecv([call])
    backend._group_end()
    assert [work.is_completed() for work in works] == [True] * 4
    assert [tensor[0].item() for tensor in (first, second, message, in_a_batch)] == [2, 2, 1, 1]


def hccl_settings():
    grouped_calls(refused_when_read())
    group = group_with(hccl_retry_enable="L1:1", hccl_op_expansion_mode=3)
    group._get_backend(torch.device("npu")).get_hccl_comm(RANK)
    if RANK == 1:  # The job's fault strikes this call.
        with raises("HCCS LINK ERROR"):
            summed(group=group)


def hash_seed():
    """Print a hash of this process, and one of its child."""
    child = subprocess.check_output([sys.executable, "-c", "print(hash('a'))"], text=True)
    say(RANK, hash("a"), child.strip())
    join()
    assert summed() == int(os.environ["WORLD_SIZE"])
    dist.destroy_process_group()


def resumes_by_position(folder):
    """Save names in the order of a set, and expect that order again after a restart."""
    names, saved = " ".join(set("abcdefghijkl")), Path(folder, "names")
    if not saved.exists():
        saved.write_text(names)
    assert saved.read_text() == names
    assert ones().sum() == 4


if __name__ == "__main__":
    main(globals())
