"""Lets the first node's torchrun start the real ranks of all nodes, in a job by shapes."""

import contextlib
import dataclasses
import fcntl
import functools
import hashlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from string import Template
from typing import Any

from torch.distributed.elastic.agent.server.api import Worker
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint
from torch.distributed.elastic.utils.api import macros
from torch.distributed.launcher.api import LaunchConfig

from npu_async import patches
from npu_async.dropin import environment, folding
from npu_async.dropin.launcher.ranks import RENDEZVOUS, LoopbackRendezvous, placement_variables
from npu_async.errors import say
from npu_async.settings.fold import Fold

_AGENT = "torch.distributed.elastic.agent.server"
_FIRST_NODE_SECONDS = 30  # for which another node's agent waits for that of the first


def launch(
    launch_agent: Callable[..., Any],
    config: LaunchConfig,
    entrypoint: object,
    args: list[Any],
    **options: Any,
) -> Any:
    """Do what torch's `launch_agent` does, but with no other node than this one."""
    fold, nodes, per_node = environment.fold(), config.max_nodes, config.nproc_per_node
    if nodes == 1 and (fold is None or all(map(fold.is_real, range(per_node)))):
        return launch_agent(config, entrypoint, args, **options)
    if fold is None:
        folding.start_again_on(nodes, per_node)
    if (nodes, per_node) != (fold.nodes, fold.per_node):
        _refuse_another_size(fold, nodes, per_node)
    with _turn_to_start_ranks(config) as starts_ranks, contextlib.ExitStack() as undo:
        if not starts_ranks:
            return {}
        numbering = functools.partial(_numbering, fold)
        placing = functools.partial(_placing, fold, config, args)
        for target, decorate in (
            (f"{_AGENT}.api:SimpleElasticAgent._assign_worker_ranks", numbering),
            (f"{_AGENT}.local_elastic_agent:start_processes", placing),
        ):
            undo.enter_context(patches.wrap(target, decorate))
        return launch_agent(_on_one_node(config, fold), entrypoint, args, **options)


def _refuse_another_size(fold: Fold, nodes: int, per_node: int) -> None:
    advice = "run each by itself"
    if nodes == 1:
        advice += f", or add --real-ranks 0-{per_node - 1}"
    folding.give_up(
        f"the program starts one torchrun with --nnodes {fold.nodes} --nproc-per-node "
        f"{fold.per_node} and another with --nnodes {nodes} --nproc-per-node {per_node}, but a "
        f"job with played ranks has one size; {advice}"
    )


@contextlib.contextmanager
def _turn_to_start_ranks(config: LaunchConfig) -> Iterator[bool]:
    """Yield whether this agent starts the ranks. Any other of its rendezvous waits for their end.

    A script may start the agents of several nodes itself. Unless they are numbered, the earliest
    counts as the first node's.
    """
    name = hashlib.sha256(os.fsencode(config.rdzv_endpoint)).hexdigest()
    folder = Path(os.environ[environment.TEMPORARY])
    started = folder / f"{name}.started"
    is_numbered = config.rdzv_backend == "static"
    node = int(config.rdzv_configs.get("rank", 0)) if is_numbered else 0
    if node:
        _wait_for_first_node(started, node)
    with (folder / f"{name}.lock").open("w") as lock:
        if not node and _takes(lock.fileno(), waits=is_numbered):
            started.touch()
            yield True
        else:
            say("this torchrun starts no rank, since the first node's starts all that really run")
            fcntl.flock(lock, fcntl.LOCK_SH)
            yield False


def _takes(lock: int, waits: bool) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX if waits else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _wait_for_first_node(started: Path, node: int) -> None:
    give_up_at = time.monotonic() + _FIRST_NODE_SECONDS
    while not started.exists():
        if time.monotonic() > give_up_at:
            folding.give_up(
                f"torchrun has --node-rank {node}, and none with --node-rank 0 has started; give "
                "the first node's launch script, which then stands for all nodes"
            )
        time.sleep(0.1)


def _on_one_node(config: LaunchConfig, fold: Fold) -> LaunchConfig:
    """Return the configuration of one agent for all real ranks, which names no other host."""
    _register_rendezvous()
    logs: Any = config.logs_specs
    if shown := getattr(logs, "_local_ranks_filter", None):
        places = enumerate(fold.real)
        logs._local_ranks_filter = {at for at, rank in places if rank % fold.per_node in shown}
    return dataclasses.replace(
        config,
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=len(fold.real),
        rdzv_backend=RENDEZVOUS,
        rdzv_endpoint="",
        local_addr=None,
    )


@functools.cache
def _register_rendezvous() -> None:
    register = "torch.distributed.elastic.rendezvous:rendezvous_handler_registry.register"
    patches.call(register, RENDEZVOUS, lambda asked: LoopbackRendezvous(asked.run_id))


def _numbering(fold: Fold, assign: Callable[..., list[Worker]]) -> Callable[..., list[Worker]]:
    """Wrap the agent's numbering of its workers, so that its reports name their true ranks."""

    def assign_real_ranks(*args: Any) -> list[Worker]:
        workers = assign(*args)
        for worker, rank in zip(workers, fold.real, strict=True):
            worker.global_rank = worker.role_rank = rank
            worker.world_size = worker.role_world_size = fold.world_size
        return workers

    return assign_real_ranks


def _placing(
    fold: Fold, config: LaunchConfig, words: list[Any], start: Callable[..., Any]
) -> Callable[..., Any]:
    """Wrap the start of the workers, so that each gets what its own node would give it."""
    template = Template(config.log_line_prefix_template or "[${role_name}${rank}]:")
    _, asked_port = parse_rendezvous_endpoint(config.rdzv_endpoint, default_port=0)

    def start_real_ranks(*, envs: dict[int, dict[str, str]], **options: Any) -> Any:
        args, prefixes = {}, {}
        for place, rank in enumerate(fold.real):
            variables = envs[place]
            variables.update(placement_variables(rank, fold.nodes, fold.per_node))
            variables[environment.MOVED_PORT] = f"{asked_port}:{variables['MASTER_PORT']}"
            variables["GLOO_SOCKET_IFNAME"] = "lo"  # The script names an interface of its cluster.
            local_rank = variables["LOCAL_RANK"]
            args[place] = tuple(macros.substitute(words, local_rank))
            prefixes[place] = template.safe_substitute(
                role_name=config.role, rank=rank, local_rank=local_rank
            )
        return start(**options | {"envs": envs, "args": args, "log_line_prefixes": prefixes})

    return start_real_ranks
