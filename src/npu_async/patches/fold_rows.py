"""The rows of the table of patches by which a few processes stand for all ranks."""

from npu_async.patches.row import How, Patch

_AGENT = "torch.distributed.elastic.agent.server"

FOLD_ROWS = (
    Patch(
        How.REPLACE,
        f"""
        torch.distributed.launcher.api:launch_agent {_AGENT}.local_elastic_agent:start_processes
        {_AGENT}.api:SimpleElasticAgent._assign_worker_ranks
        """,
        "Has a torchrun for several nodes start the real ranks of all of them.",
    ),
    Patch(
        How.CALL,
        "torch.distributed.elastic.rendezvous:rendezvous_handler_registry.register",
        "Gives that torchrun a rendezvous on loopback.",
    ),
)
