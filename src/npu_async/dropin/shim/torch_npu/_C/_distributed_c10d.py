"""The `hccl` backend as Python sees it, and the flight recorder's dump calls."""

import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from npu_async.dropin.native.load import native
from npu_async.dropin.native.rules import setting, to_exception
from npu_async.dropin.process.start_up import check_for_group
from npu_async.dropin.process.state import state
from npu_async.errors import ErrCode, NotEmulatedError, dist_failure
from npu_async.events import inputs
from npu_async.settings.environment import DEFAULT_GROUP_TIMEOUT
from npu_async.settings.limits import seconds_to_ns
from torch_npu._not_emulated import stand_ins

__getattr__ = stand_ins(__name__)
_CONFIG_TYPES = {
    **dict.fromkeys(
        "hccl_buffer_size qos_traffic_class qos_service_level hccl_sdma_qos hccl_world_rank_id "
        "hccl_op_expansion_mode hccl_exec_timeout hccl_job_id".split(),
        int,
    ),
    **dict.fromkeys(
        "group_name hccl_algo hccl_retry_enable hccl_retry_params hccl_buffer_name".split(), str
    ),
}
_NAME_LENGTH = 127


class _Options(torch._C._distributed_c10d.Backend.Options):
    """Holds the options of an HCCL group, with upstream's names and defaults.

    Like upstream's native class, it takes no other attribute, and hands out copies of its config.
    """

    __slots__ = (
        "_hccl_config",
        "global_ranks_in_group",
        "group_id",
        "is_high_priority_stream",
        "op_timeout",
    )

    def __init__(self) -> None:
        super().__init__("hccl", timedelta(seconds=DEFAULT_GROUP_TIMEOUT))
        self.op_timeout = timedelta(seconds=10)
        self.is_high_priority_stream = False
        self.global_ranks_in_group: list[int] = []
        self.group_id = ""
        self._hccl_config: dict[str, int | str] = {}

    @property
    def hccl_config(self) -> dict[str, int | str]:
        return dict(self._hccl_config)

    @hccl_config.setter
    def hccl_config(self, config: dict[str, Any]) -> None:
        self._hccl_config = {key: _config_value(key, value) for key, value in config.items()}


def _config_value(key: str, value: Any) -> int | str:
    """Convert a value as the native binding does, which takes texts and whole numbers."""
    if isinstance(value, str):
        return value
    if isinstance(value, float) or not hasattr(value, "__int__"):
        raise TypeError(f"incompatible function arguments: hccl_config has {value!r} for {key}")
    return int(value)


def _identity_in(store: dist.Store, key: str) -> str:
    """Return the name that whoever comes first makes up, for all who share the store."""
    return store.compare_set(key, "", os.urandom(8).hex()).decode()


def _without_prefixes(store: dist.Store) -> dist.Store:
    """Return the store in which a world has met, of which each of its groups has a part."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


class ProcessGroupHCCL(native.Backend):
    """Adds torch_npu's own methods to the native backend, which forwards the collectives."""

    Options = _Options  # type: ignore[assignment]

    def __init__(self, store: dist.Store, rank: int, size: int, options: Any = None) -> None:
        super().__init__(rank, size)
        check_for_group()
        self._options = options = options if isinstance(options, _Options) else _Options()
        ranks = tuple(options.global_ranks_in_group or range(size))
        if list(ranks) != sorted(ranks):
            raise NotEmulatedError("a group whose ranks are not in ascending order")
        self._config = dict(options.hccl_config)
        config: dict[str, Any] = {
            key: value
            for key, value in self._config.items()
            if type(value) is _CONFIG_TYPES.get(key)
        }
        identity = _identity_in(store, "npu_async group")
        world = _identity_in(_without_prefixes(store), "npu_async world")
        call = inputs.NewGroup(
            ranks,
            seconds_to_ns("timeout", options._timeout),
            identity,
            exec_timeout_s=limit if (limit := config.get("hccl_exec_timeout", -1)) >= 0 else None,
            buffer_name=config.get("hccl_buffer_name"),
            buffer_mib=config.get("hccl_buffer_size"),
            expansion_mode=config.get("hccl_op_expansion_mode"),
            retry_enable=config.get("hccl_retry_enable"),
            retry_params=config.get("hccl_retry_params"),
            group=options.group_id or identity,
        )
        self._groups = state.session(ranks[rank], world).groups
        self._groups.create(self, call, not options.global_ranks_in_group, world)
        if config.get("group_name"):
            self._set_hccl_comm_name(config["group_name"][:_NAME_LENGTH])

    @property
    def options(self) -> _Options:
        return self._options

    def get_hccl_comm(self, rankid: int) -> int:
        """Connect the communicator, and return a number that stands for its handle."""
        self.get_hccl_comm_name(rankid)
        return id(next(iter(self._groups.find(self._handle).comms.values())))

    def get_hccl_comm_name(self, rankid: int, *, init_comm: bool = True) -> str:
        self._check_config()
        device = rankid % state.device_count()
        return str(self._call(inputs.GetCommName(bool(init_comm), device=device)))

    def _set_hccl_comm_name(self, name: str) -> None:
        self._call(inputs.SetCommName(str(name)))

    def resume_hccl_comm(self, device_id: int) -> None:
        self._call(inputs.ResumeComms(device=int(device_id)))

    def abort_hccl_comm(self, reason: str) -> None:
        self._call(inputs.AbortComms())

    def _delete_tcpstore_key(self) -> None:
        self._call(inputs.DeleteStoreKeys())

    def set_watchdog_status(self, status: int) -> None:
        if status not in (0, 1, 2):
            raise ValueError(f"the status is 0 (INIT), 1 (RUN) or 2 (STOP), not {status!r}")
        self._call(inputs.SetWatchdogStatus(int(status)))

    def clear_workmeta_list(self) -> None:
        self._call(inputs.ClearWorkmetaList())

    def _set_default_timeout(self, timeout: timedelta) -> None:
        self._call(inputs.SetGroupTimeout(seconds_to_ns("timeout", timeout)))

    def _add_ephemeral_timeout(self, timeout: timedelta) -> None:
        self._call(inputs.SetGroupTimeout(seconds_to_ns("timeout", timeout), ephemeral=True))

    def _get_stream_id(self, p2p: bool = False, peer: int = -1) -> int:
        """Return the stream of the collectives, or of one peer's messages; -1 before its use."""
        stream = self._groups.find(self._handle).stream_if_used(peer if p2p else None)
        return -1 if stream is None else stream.id

    def get_p2p_stream_id(self, device: torch.device, peer: int, is_batched: bool) -> int:
        return self._get_stream_id(not is_batched, peer)

    def get_coll_stream_id(self, device: torch.device) -> int:
        index = torch.device(device).index
        index = native.current_device() if index is None else index
        state.check_device(index)
        return int(self._call(inputs.GetGroupStream(device=index)))

    def batch_isend_irecv(
        self,
        op_type: Sequence[str],
        tensors: Sequence[torch.Tensor],
        remote_rank_list: Sequence[int],
    ) -> dist.Work:
        self._groups.start_coalescing(self._handle)
        for kind, tensor, peer in zip(op_type, tensors, remote_rank_list, strict=True):
            (self.send if kind == "isend" else self.recv)([tensor], peer, 0)
        handle = native.new_handle()
        work: dist.Work = self._wrap_work(handle, [])
        self._groups.end_coalescing(self._handle, handle)
        return work

    def _group_start(self) -> None:
        self._groups.start_hccl_group(self._handle)

    def _group_end(self) -> None:
        self._groups.end_hccl_group(self._handle)

    def reduce_scatter_tensor_uneven(
        self,
        output: torch.Tensor,
        input: torch.Tensor,
        input_split_sizes: Sequence[int] = (),
        opts: Any = None,
    ) -> dist.Work:
        reduction = (opts or dist.ReduceScatterOptions()).reduceOp
        name = "reduce_scatter_tensor_uneven"
        return self._issue(name, input, [output], reduction, input_splits=input_split_sizes)

    def all_gather_into_tensor_uneven(
        self,
        output: torch.Tensor,
        input: torch.Tensor,
        output_split_sizes: Sequence[int] = (),
        opts: Any = None,
    ) -> dist.Work:
        name = "all_gather_into_tensor_uneven"
        return self._issue(name, input, [output], output_splits=output_split_sizes)

    def _issue(
        self, name: str, input: torch.Tensor, outputs: list[torch.Tensor], *args: Any, **kwargs: Any
    ) -> dist.Work:
        """Issue a collective that torch's backend interface lacks, and return its work."""
        handle = native.new_handle()
        work: dist.Work = self._wrap_work(handle, outputs)
        self._groups.collective(self._handle, handle, name, [input], outputs, *args, **kwargs)
        return work

    def _call(self, call: inputs.Call) -> Any:
        """Make a call of the core on this group."""
        return self._groups.call(self._handle, call)

    def _check_config(self) -> None:
        """Raise for a bad value in `hccl_config`, which upstream reads only on connecting."""
        for key, value in self._config.items():
            if type(value) is not _CONFIG_TYPES.get(key, type(value)):
                kind = "int" if _CONFIG_TYPES[key] is int else "string"
                raise to_exception(
                    dist_failure(f"Value type of {key} should be {kind}.", ErrCode.TYPE)
                )
            if key == "hccl_exec_timeout" and isinstance(value, int) and value >= 2**31:
                text = f"Value type of {key} exceeds INT32_MAX(2147483647)."
                raise to_exception(dist_failure(text, ErrCode.TYPE))

    def __getattr__(self, name: str) -> Any:
        raise NotEmulatedError(f"ProcessGroupHCCL.{name}", may_be_a_typo=True)


def create_backend(group: Any, given: object) -> ProcessGroupHCCL:
    """Make the backend of a new group, when torch asks for `hccl`."""
    options = _Options()
    if isinstance(given, _Options):
        options.op_timeout, options.hccl_config = given.op_timeout, given.hccl_config
    options.global_ranks_in_group = list(group.global_ranks_in_group)
    options.group_id, options._timeout = group.group_id, group.timeout
    return ProcessGroupHCCL(group.store, group.group_rank, group.group_size, options)


def _dump_hccl_trace(
    includeCollectives: bool = True, includeStackTraces: bool = True, onlyActive: bool = False
) -> bytes:
    return state.session().groups.dump_trace(
        include_collectives=includeCollectives,
        include_stack_traces=includeStackTraces,
        only_active=onlyActive,
    )


def _dump_hccl_trace_json(includeCollectives: bool = True, onlyActive: bool = False) -> bytes:
    return state.session().groups.dump_trace(
        as_json=True, include_collectives=includeCollectives, only_active=onlyActive
    )


def _is_support_hccl_comm_name() -> bool:
    return setting("NPU_ASYNC_HCCL_COMM_NAME").comm_names_supported
