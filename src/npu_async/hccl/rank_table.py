"""Reads a rank table, v1.0 or v1.2, by the rules in HCCL's guide."""

import ipaddress
import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from npu_async.errors import InputError
from npu_async.events.base import Placement
from npu_async.hccl.paths import why_unreadable
from npu_async.settings.limits import MAX_RANK_TABLE_BYTES, read_bounded

_Number = Annotated[str, Meta(pattern=r"^[0-9]{1,10}$")]


class _Device(Struct):
    device_id: _Number
    rank_id: _Number
    device_ip: str = ""
    backup_device_ip: str = ""
    super_device_id: _Number | None = None
    device_port: _Number | None = None
    backup_device_port: _Number | None = None
    host_port: _Number | None = None


class _ServerRef(Struct):
    server_id: Annotated[str, Meta(min_length=1, max_length=64)]


class _Server(_ServerRef):
    device: Annotated[list[_Device], Meta(min_length=1)]
    host_ip: str = ""


class _Pod(Struct):
    super_pod_id: str
    server_list: list[_ServerRef]


class _Table(Struct):
    status: str
    version: Literal["1.0", "1.2"]
    server_list: list[_Server] = []
    server_count: _Number | None = None
    super_pod_list: list[_Pod] = []


class _RankEntry(NamedTuple):
    """Holds a rank's device, and the indices of its server and its pod."""

    device: _Device
    server_index: int
    pod_index: int

    @property
    def rank(self) -> int:
        return int(self.device.rank_id)


def read_rank_table(path: Path, ranks: int, visible: Sequence[int]) -> Placement:
    """Return where each rank sits, or raise InputError with why the file would be passed over."""
    if reason := why_unreadable(path):
        raise InputError(f"torch_npu ignores {path}: {reason}")
    data = read_bounded(path, MAX_RANK_TABLE_BYTES)
    try:
        table = msgspec.json.decode(data.decode("utf-8-sig"), type=_Table)
        return _checked_placement(table, ranks, visible)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"HCCL rejects {path} (EI0004): {error}") from None


def _require(holds: object, problem: str) -> None:
    """Raise ValueError with the problem unless the condition holds."""
    if not holds:
        raise ValueError(problem)


def _require_unique(what: str, values: Iterable[Hashable]) -> None:
    for value, count in Counter(values).items():
        _require(count == 1, f"{what} {value} appears {count} times")


def _checked_placement(table: _Table, ranks: int, visible: Sequence[int]) -> Placement:
    """Return where the table puts each rank, or raise ValueError if it breaks a rule of HCCL."""
    servers = table.server_list
    _require(table.status == "completed", f"status is {table.status!r}, not 'completed'")
    _require(table.server_count or table.version == "1.2", "version 1.0 needs server_count")
    count = int(table.server_count or len(servers))
    _require(count == len(servers), f"server_count is {count}, but {len(servers)} are listed")
    _require_unique("server_id", (server.server_id for server in servers))
    pods = _pod_of_each_server(table)
    entries = [
        _RankEntry(device, server_index, pods[server_index])
        for server_index, server in enumerate(servers)
        for device in server.device
    ]
    networks = set(pods) if table.super_pod_list else servers
    _check_addresses(entries, need_ip=len(networks) > 1)
    _require_unique("rank_id", (entry.rank for entry in entries))
    _require(len(entries) == ranks, f"it lists {len(entries)} ranks, but the job has {ranks}")
    entries.sort(key=lambda entry: entry.rank)
    _require(entries[-1].rank == ranks - 1, f"rank ids must run from 0 to {ranks - 1}")
    server_indices = tuple(entry.server_index for entry in entries)
    _require(_runs_are_unbroken(server_indices), "the ranks of two servers interleave")
    for server in servers:
        ids = [int(device.device_id) for device in server.device]
        _require_unique(f"on server {server.server_id}, device_id", ids)
        hidden = [device for device in ids if device not in visible]
        _require(not hidden, f"on server {server.server_id}, devices {hidden} are not visible")
    return Placement(
        devices=tuple(int(entry.device.device_id) for entry in entries),
        servers=server_indices,
        pods=tuple(entry.pod_index for entry in entries),
        has_host_ips=all(server.host_ip for server in servers),
    )


def _runs_are_unbroken(values: Sequence[int]) -> bool:
    """Return whether equal values all stand next to each other."""
    runs = [value for value, _ in itertools.groupby(values)]
    return len(runs) == len(set(values))


def _pod_of_each_server(table: _Table) -> list[int]:
    """Check the list of super pods, and return the index of each server's pod."""
    if not table.super_pod_list:
        return [0] * len(table.server_list)
    _require(table.version == "1.2", "super_pod_list needs version 1.2")
    _require_unique("super_pod_id", (pod.super_pod_id for pod in table.super_pod_list))
    members = [
        (server.server_id, pod_index)
        for pod_index, pod in enumerate(table.super_pod_list)
        for server in pod.server_list
    ]
    _require_unique("in super_pod_list, server_id", (name for name, _ in members))
    pod_of = dict(members)
    strays = pod_of.keys() ^ {server.server_id for server in table.server_list}
    _require(not strays, f"server_list and super_pod_list differ over {sorted(strays)}")
    pods = [pod_of[server.server_id] for server in table.server_list]
    _require(_runs_are_unbroken(pods), "a super pod's servers must be adjacent in server_list")
    return pods


def _check_addresses(entries: list[_RankEntry], need_ip: bool) -> None:
    devices = [entry.device for entry in entries]
    for device in devices:
        _require(device.device_ip or not need_ip, f"rank {device.rank_id} needs a device_ip")
        for address in filter(None, (device.device_ip, device.backup_device_ip)):
            ipaddress.ip_address(address)
        for port in filter(None, (device.device_port, device.backup_device_port, device.host_port)):
            _require(1 <= int(port) <= 65535, f"port {port} is not from 1 to 65535")
    _require_unique("device_ip", (device.device_ip for device in devices if device.device_ip))
    in_pods = (entry for entry in entries if entry.device.super_device_id)
    _require_unique(
        "(super pod, super_device_id)",
        ((entry.pod_index, entry.device.super_device_id) for entry in in_pods),
    )
