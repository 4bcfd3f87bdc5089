"""The rows of the table of patches by which a few processes stand for all ranks."""

from npu_async.patches.row import How, Patch, members

_AGENT = "torch.distributed.elastic.agent.server"
_C10D = "torch.distributed.distributed_c10d"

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
    Patch(
        How.REPLACE,
        """
        torch.distributed.distributed_c10d:_new_process_group_helper
        torch.distributed:ProcessGroupGloo.__init__
        """,
        "Connects only the real ranks of a gloo group. Kernels for c10d's ops then play the rest.",
    ),
    Patch(
        How.REPLACE,
        members(_C10D, "all_gather_object gather_object _tensor_to_object"),
        "Passes objects beside a gather that is too large to have values.",
        also_changes=members("torch.distributed", "all_gather_object gather_object"),
    ),
    Patch(
        How.REPLACE,
        """
        torch.distributed:TCPStore.__init__ torch.distributed:FileStore.__init__
        torch.distributed.rendezvous:_create_c10d_store
        """,
        "Finds every store on loopback, and has it wait only for real ranks.",
    ),
    Patch(
        How.REPLACE,
        members("torch.distributed:Store", "set multi_set append compare_set add")
        + members("torch.distributed:Store", "get multi_get wait check"),
        "Answers for the keys and counts of played ranks.",
    ),
    Patch(
        How.REPLACE,
        "torch.distributed:Store.barrier",
        "Waits only for real ranks.",
        only_in="newer torch",
    ),
    Patch(
        How.REPLACE,
        members("torch.distributed.checkpoint.utils:_DistWrapper", "gather_object scatter_object")
        + "torch.distributed.checkpoint.default_planner:_validate_global_plan",
        "Gives played ranks no part in a distributed checkpoint, and lets it lack their shards.",
    ),
    Patch(
        How.REPLACE,
        members("torch.serialization", "_open_zipfile_writer _open_file_like"),
        "Finds the played rank that would have saved a file which a real one loads.",
    ),
)
