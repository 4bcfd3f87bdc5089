"""Registers and starts the NPU_TENSORPIPE backend."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import rpc
from torch.distributed.rpc import _utils, api

from npu_async import patches
from npu_async.dropin.process.state import state
from npu_async.events import inputs
from npu_async.runtime import device_maps as rules
from npu_async.runtime.device_maps import Worker
from torch_npu._C._distributed_rpc import TensorPipeAgent
from torch_npu._not_emulated import stand_ins
from torch_npu.distributed.rpc.options import (
    NPUTensorPipeRpcBackendOptions,
    _by_name,
    _raising_failures,
)
from torch_npu.utils._error_code import ErrCode, dist_error

__getattr__ = stand_ins(__name__)
_OPTIONS = ("num_worker_threads", "device_maps", "devices", "_transports", "_channels")
_agents: list[TensorPipeAgent] = []  # the latest; torch keeps only its native half


def _get_device_count_info() -> dict[str, int]:
    return {"npu": state.device_count()}


def _worker(counts: Mapping[str, int], maps: Mapping[str, Any], devices: Iterable[Any]) -> Worker:
    """Return a worker's device count, maps and devices in the core's form."""
    with _raising_failures():
        by_name = {callee: _by_name(device_map) for callee, device_map in maps.items()}
        return Worker(counts.get("npu", 0), by_name, list(map(rules.device_name, devices)))


def _tensorpipe_validate_devices(
    devices: Iterable[torch.device], device_count: Mapping[str, int]
) -> bool:
    worker = _worker(device_count, {}, devices)
    return rules.are_valid(worker.devices, worker.device_count)


def _validate_device_maps(
    all_names: Iterable[str],
    all_device_counts: Mapping[str, Any],
    all_device_maps: Mapping[str, Any],
    all_devices: Mapping[str, Any],
    is_static_group: bool = True,
) -> None:
    workers = {
        name: _worker(all_device_counts[name], all_device_maps.get(name, {}), all_devices[name])
        for name in all_names
    }
    with _raising_failures():
        rules.validate(workers, is_static_group)


def _describe(options: Any = None) -> Worker:
    """Return this worker in the core's form, by these options or else its agent's."""
    options = options or _agents[0]._get_backend_options()
    return _worker(_get_device_count_info(), options.device_maps, options.devices)


def _npu_tensorpipe_construct_rpc_backend_options_handler(
    rpc_timeout: float, init_method: str, **given: Any
) -> Any:
    known = {name: value for name, value in given.items() if name in _OPTIONS}
    return NPUTensorPipeRpcBackendOptions(rpc_timeout=rpc_timeout, init_method=init_method, **known)


def _take_up_maps(name: str, rank: int, workers: dict[str, Worker], is_static: bool) -> None:
    """Check all workers' device maps, log this one's, and route its traffic by them."""
    from npu_async.dropin.process.rpc import RpcTensorCodec
    from torch_npu.distributed.rpc import _routing

    with _raising_failures():
        rules.validate(workers, is_static)
    maps, devices = dict(workers[name].maps), rules.devices_of(name, workers)
    state.name_rank(rank)
    if devices or maps or state.started is not None:
        state.session().call(inputs.RpcInit(name, maps))
    _routing.use(RpcTensorCodec(name, maps, devices))


def _new_agent(*args: Any) -> TensorPipeAgent:
    """Start an agent, and make it the one that torch uses."""
    _agents[:] = [TensorPipeAgent(*args)]
    api._init_rpc_states(_agents[0])
    return _agents[0]


def _npu_tensorpipe_init_backend_handler(
    store: Any, name: str, rank: int, world_size: int | None, options: Any
) -> Any:
    """Exchange maps with the other workers, and start the agent.

    A group with no `world_size` is dynamic: workers join it one by one.
    """
    if world_size:
        group = rpc.backend_registry._init_process_group(store, rank, world_size)
        gathered: list[Any] = [None] * world_size
        dist.all_gather_object(gathered, (name, _describe(options)), group)
        _take_up_maps(name, rank, dict(gathered), is_static=True)
        agent = _new_agent(store, name, rank, world_size, options)
        api._all_gather(None, timeout=options.rpc_timeout)
        group.barrier().wait()
        return agent
    with _utils._group_membership_management(store, name, True):
        _take_up_maps(name, rank, {name: _describe(options)}, is_static=False)
        agent = _new_agent(store, name, rank, None, options)
        members = [info.name for info in agent.get_worker_infos()]
        for member in members:
            joins: tuple[Any, ...] = (agent.get_worker_info(), [], {}, True)
            api.rpc_sync(member, _utils._update_group_membership, joins)
        workers = {member: api.rpc_sync(member, _describe) for member in members}
    try:
        _take_up_maps(name, rank, workers, is_static=False)
    except ValueError:
        api.shutdown()
        raise
    return agent


def _init_backend(
    store: Any, name: str, rank: int, world_size: int | None, rpc_backend_options: Any
) -> Any:
    """Check the arguments of `init_rpc`, and start the backend."""
    if not isinstance(store, dist.Store):
        raise TypeError(f"`store` must be a c10d::Store. {store}{dist_error(ErrCode.TYPE)}")
    if not isinstance(rpc_backend_options, NPUTensorPipeRpcBackendOptions):
        raise TypeError(
            "`rpc_backend_options` must be a `NPUTensorPipeRpcBackendOptions`. "
            f"{rpc_backend_options}{dist_error(ErrCode.TYPE)}"
        )
    return _npu_tensorpipe_init_backend_handler(store, name, rank, world_size, rpc_backend_options)


def _rpc_backend_registry() -> None:
    """Register the backend, which gives torch a new enum of backends."""
    patches.call(
        "torch.distributed.rpc.backend_registry:register_backend",
        "NPU_TENSORPIPE",
        _npu_tensorpipe_construct_rpc_backend_options_handler,
        _init_backend,
    )
    patches.assign("torch.distributed.rpc:BackendType", rpc.backend_registry.BackendType)
