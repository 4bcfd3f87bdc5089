"""What the programs in this folder share. They assert as they go, and fail by exiting with 1."""

import contextlib
import os
import re
import sys
import warnings

import torch
import torch.distributed as dist

RANK = int(os.environ.get("RANK", 0))
SIZE = int(os.environ.get("WORLD_SIZE", 1))


def join(**options):
    """Join the world group, and return a gloo group for barriers that no fault can touch."""
    warnings.filterwarnings("ignore", "barrier|.*is deprecated")
    torch.npu.set_device(RANK)
    dist.init_process_group("hccl", **options)
    with no_stdout():
        return dist.new_group(backend="gloo")


@contextlib.contextmanager
def no_stdout():
    """Discard stdout while this lasts. Some versions of gloo print a line for every group."""
    kept = os.dup(1)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 1)
    try:
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


def ones(count=4, **options):
    return torch.ones(count, device="npu", **options)


def summed(count=4, group=None):
    """All-reduce a tensor of ones, wait for it, and return the sum."""
    tensor = ones(count)
    dist.all_reduce(tensor, group=group)
    return tensor[0].item()


def say(*words):
    """Print a line in one write, so that the lines of ranks do not mix."""
    os.write(1, f"{' '.join(map(str, words))}\n".encode())


@contextlib.contextmanager
def raises(pattern, kind=RuntimeError):
    """Check that the block raises an error whose text matches the pattern."""
    try:
        yield
    except kind as error:
        if not re.search(pattern, str(error), re.DOTALL):
            raise
    else:
        raise AssertionError(f"nothing like {pattern!r} was raised")


def recover(hosts, rebuild_link=False):
    """Stop, reconnect and restart the device, in step with the other ranks of `hosts`."""
    torch.npu.stop_device(RANK)
    dist.barrier(hosts)
    dist.reinit_process_group(None, rebuild_link)
    torch.npu.restart_device(RANK)
    dist.barrier(hosts)


def main(functions):
    """Call the function that the command line names, with the other words as its arguments."""
    functions[sys.argv[1]](*sys.argv[2:])
