"""Reads a rank table, v1.0 or v1.2, by the rules in HCCL's guide."""

import ipaddress
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path
from typing import Annotated, Literal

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


class _Pod(Struct):
    super_pod_id: str
    server_list: list[_ServerRef]


class _Table(Struct):
    status: str
    version: Literal["1.0", "1.2"]
    server_list: list[_Server] = []
    server_count: _Number | None = None
    super_pod_list: list[_Pod] = []


def read_rank_table(path: Path, ranks: int, visible: Sequence[int]) -> Placement:
    """Raises InputError with the reason why torch_npu or HCCL would pass the file over."""
    if reason := why_unreadable(path):
        raise InputError(f"torch_npu ignores {path}: {reason}")
    data = read_bounded(path, MAX_RANK_TABLE_BYTES)
    try:
        table = msgspec.json.decode(data.decode("utf-8-sig"), type=_Table)
        return _place(table, ranks, visible)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"HCCL rejects {path} (EI0004): {error}") from None


def _need(holds: object, problem: str) -> None:
    if not holds:
        raise ValueError(problem)


def _unique(what: str, values: Iterable[Hashable]) -> None:
    for value, count in Counter(values).items():
        _need(count == 1, f"{what} {value} appears {count} times")


def _place(table: _Table, ranks: int, visible: Sequence[int]) -> Placement:
    servers = table.server_list
    _need(table.status == "completed", f"status is {table.status!r}, not 'completed'")
    _need(table.server_count or table.version == "1.2", "version 1.0 needs server_count")
    count = int(table.server_count or len(servers))
    _need(count == len(servers), f"server_count is {count}, but {len(servers)} are listed")
    _unique("server_id", (server.server_id for server in servers))
    pods = _pod_of_each_server(table)
    physical_devices = [(device, n) for n, server in enumerate(servers) for device in server.device]
    _check_addresses(
        physical_devices, pods, len(set(pods) if table.super_pod_list else servers) > 1
    )
    _unique("rank_id", (int(device.rank_id) for device, _ in physical_devices))
    _need(
        len(physical_devices) == ranks,
        f"it lists {len(physical_devices)} ranks, but the job has {ranks}",
    )
    physical_devices.sort(key=lambda physical_device: int(physical_device[0].rank_id))
    _need(
        int(physical_devices[-1][0].rank_id) == ranks - 1,
        f"rank ids must run from 0 to {ranks - 1}",
    )
    _need(
        _runs_are_unbroken([n for _, n in physical_devices]), "the ranks of two servers interleave"
    )
    for server in servers:
        ids = [int(device.device_id) for device in server.device]
        _unique(f"on server {server.server_id}, device_id", ids)
        hidden = [device for device in ids if device not in visible]
        _need(not hidden, f"on server {server.server_id}, devices {hidden} are not visible")
    return Placement(
        devices=tuple(int(device.device_id) for device, _ in physical_devices),
        servers=tuple(n for _, n in physical_devices),
        pods=tuple(pods[n] for _, n in physical_devices),
    )


def _runs_are_unbroken(values: Sequence[int]) -> bool:
    runs = sum(n == 0 or value != values[n - 1] for n, value in enumerate(values))
    return runs == len(set(values))


def _pod_of_each_server(table: _Table) -> list[int]:
    if not table.super_pod_list:
        return [0] * len(table.server_list)
    _need(table.version == "1.2", "super_pod_list needs version 1.2")
    _unique("super_pod_id", (pod.super_pod_id for pod in table.super_pod_list))
    members = [
        (server.server_id, n)
        for n, pod in enumerate(table.super_pod_list)
        for server in pod.server_list
    ]
    _unique("in super_pod_list, server_id", (name for name, _ in members))
    pod_of = dict(members)
    strays = pod_of.keys() ^ {server.server_id for server in table.server_list}
    _need(not strays, f"server_list and super_pod_list differ over {sorted(strays)}")
    pods = [pod_of[server.server_id] for server in table.server_list]
    _need(_runs_are_unbroken(pods), "a super pod's servers must be adjacent in server_list")
    return pods


def _check_addresses(
    physical_devices: list[tuple[_Device, int]], pods: list[int], need_ip: bool
) -> None:
    for device, _ in physical_devices:
        _need(device.device_ip or not need_ip, f"rank {device.rank_id} needs a device_ip")
        for address in filter(None, (device.device_ip, device.backup_device_ip)):
            ipaddress.ip_address(address)
        for port in filter(None, (device.device_port, device.backup_device_port, device.host_port)):
            _need(1 <= int(port) <= 65535, f"port {port} is not from 1 to 65535")
    _unique("device_ip", (device.device_ip for device, _ in physical_devices if device.device_ip))
    _unique(
        "(super pod, super_device_id)",
        (
            (pods[n], device.super_device_id)
            for device, n in physical_devices
            if device.super_device_id
        ),
    )
