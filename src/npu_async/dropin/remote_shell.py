"""Stands in for a remote shell in a job by shapes, whose launcher must start nothing elsewhere."""

import sys

from npu_async.dropin.peers.refusal import give_up

if __name__ == "__main__":
    give_up(
        f"the program runs {sys.argv[1]}, but a job by shapes stays on this machine; start the "
        "first node's ranks with torchrun --nnodes M, or give the training script with --nproc N "
        "--nnodes M"
    )
