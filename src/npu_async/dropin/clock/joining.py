"""Puts a process of the program on the job's clock."""

import os
from typing import Any

import wrapt

from npu_async.dropin.clock import library


def join_clock() -> None:
    """Attach this process to the clock of its node, which does nothing the second time."""
    library.attach(os.environ.get(library.CLOCK, ""))


def keep_torchrun_in_real_time() -> None:
    """Spare each skip the agent's polls of its ranks, which count towards no limit."""

    def run_in_real_time(run: Any, _: object, args: Any, options: Any) -> Any:
        with library.real_time():
            return run(*args, **options)

    def patch(module: Any) -> None:
        wrapt.wrap_function_wrapper(module, "LocalElasticAgent.run", run_in_real_time)

    wrapt.register_post_import_hook(
        patch, "torch.distributed.elastic.agent.server.local_elastic_agent"
    )
