"""Puts a process of the program on the job's clock."""

import os

from npu_async import patches
from npu_async.dropin.clock import library


def join_clock() -> None:
    """Attach this process to the clock of its node, which does nothing the second time."""
    library.attach(os.environ.get(library.CLOCK, ""))


def keep_torchrun_in_real_time() -> None:
    """Spare each skip the agent's polls of its ranks, which count towards no limit."""

    agent = "torch.distributed.elastic.agent.server.local_elastic_agent:LocalElasticAgent"
    patches.wrap(f"{agent}.run", library.real_time(), lazily=True)
