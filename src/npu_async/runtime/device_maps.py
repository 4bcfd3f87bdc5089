"""RPC's device maps: how they are given, checked and applied."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from npu_async.errors import ErrCode, Failure, Module, dist_failure

CPU = "cpu"
DeviceLike = int | str | torch.device
DeviceMap = dict[str, str]  # by names such as "npu:0", which need no registered backend


class Worker(NamedTuple):
    """What one RPC worker has declared of its devices."""

    device_count: int
    maps: Mapping[str, DeviceMap]  # by the callee's name
    devices: Sequence[str]


def _refusal(text: str) -> Failure:
    """Return the `ValueError` by which torch_npu refuses a worker's settings."""
    return Failure(text, ErrCode.VALUE, Module.DIST, kind=ValueError)


def device_name(device: DeviceLike) -> str:
    """Return a device as "cpu" or a name such as "npu:0", or raise if it has no index."""
    name = f"npu:{device}" if type(device) is int else str(device)
    kind, _, index = name.partition(":")
    if kind == CPU:
        return CPU
    if not kind.isalpha() or not (index.isascii() and index.isdigit() and len(index) < 10):
        raise _refusal(f"RPC needs `cpu` or a device with an index, as in `npu:0`, not {name!r}.")
    return f"{kind}:{int(index)}"


def index_of(name: str) -> int:
    """Return the index in a name such as "npu:0"."""
    return int(name.partition(":")[2])


def to_device_list(devices: Iterable[DeviceLike], argument: str = "set_devices") -> list[str]:
    """Return the names of NPUs. An error over any other device names `argument`."""
    names = []
    for device in devices:
        kind = "npu" if type(device) is int else str(device).partition(":")[0]
        if kind != "npu":
            text = f"`{argument}` expect a list of npu devices, but got device type {kind}."
            raise _refusal(text)
        names.append(device_name(device))
    return names


def to_device_map(given: Mapping[DeviceLike, DeviceLike]) -> DeviceMap:
    """Check a map that a program has given, and return it with devices as names."""
    if not isinstance(given, Mapping):
        raise _refusal(f"A device map is a dict from local to remote devices, not {given!r}.")
    pairs = [(device_name(key), device_name(target)) for key, target in given.items()]
    return merged({}, pairs, "device_map")


def merged(old: DeviceMap, pairs: Iterable[tuple[str, str]], argument: str) -> DeviceMap:
    """Return a map with these pairs added, or raise if it would not be one to one."""
    result = dict(old)
    for key, target in pairs:
        start = f"`{argument}` only supports 1-to-1 mapping, trying to map {key}"
        if result.get(key, target) != target:
            raise _refusal(f"{start} to {target} and {result[key]}")
        if (earlier := inverse(result).get(target, key)) != key:
            raise _refusal(f"{start} and {earlier} to {target}")
        result[key] = target
    return result


def inverse(device_map: DeviceMap) -> DeviceMap:
    return {target: key for key, target in device_map.items()}


def are_valid(devices: Iterable[str], count: int) -> bool:
    """Return whether each name is the CPU or one of `count` NPUs."""
    return all(
        name == CPU or (name.startswith("npu:") and index_of(name) < count) for name in devices
    )


def validate(workers: Mapping[str, Worker], is_static_group: bool = True) -> None:
    """Raise if any worker's devices or maps are wrong.

    Every worker checks everyone's settings, so that all raise the same error.
    """
    for name, worker in workers.items():
        listed = f"devices = {list(worker.devices)}"
        if len(set(worker.devices)) < len(worker.devices):
            raise _refusal(f"Node {name} has duplicated devices\n{listed}")
        if not are_valid(worker.devices, worker.device_count):
            raise _refusal(
                f"Node {name} has devices with invalid indices\n{listed}\n{_count_text(worker)}"
            )
    for name, worker in workers.items():
        if is_static_group and not worker.maps.keys() <= workers.keys():
            raise _refusal(
                f"Node {name} has invalid target node names in its device maps\n"
                f"device maps = {list(worker.maps)}\nnode names = {list(workers)}"
            )
        for callee, device_map in worker.maps.items():
            where = f"in its device map for {callee}\ndevice map = {device_map}"
            if len(inverse(device_map)) < len(device_map):
                raise _refusal(f"Node {name} has duplicated target devices {where}")
            _check_side(name, "source", device_map.keys(), worker, where)
            if callee in workers:
                _check_side(name, "target", device_map.values(), workers[callee], where)


def _count_text(worker: Worker) -> str:
    return f"device count = {{'npu': {worker.device_count}}}"


def _check_side(name: str, side: str, used: Collection[str], owner: Worker, where: str) -> None:
    """Raise if the sources or the targets of a map are not their owner's devices."""
    if owner.devices and not set(used) <= set(owner.devices):
        listed = f"devices = {list(owner.devices)}"
        raise _refusal(f"Node {name} has unexpected {side} devices {where}\n{listed}")
    if not are_valid(used, owner.device_count):
        text = f"Node {name} has {side} devices with invalid indices {where}\n{_count_text(owner)}"
        raise _refusal(text)


def devices_of(name: str, workers: Mapping[str, Worker]) -> list[str]:
    """Return the NPUs that a worker gave, or else all of its own that any map names."""
    own = [key for device_map in workers[name].maps.values() for key in device_map]
    targets = [
        target for worker in workers.values() for target in worker.maps.get(name, {}).values()
    ]
    return sorted(set(workers[name].devices or (*own, *targets)) - {CPU}, key=index_of)


def route(
    devices: Iterable[str], device_map: DeviceMap | None, destination: str, is_request: bool
) -> tuple[str, ...]:
    """Return where each tensor arrives. A response goes by the inverse of the caller's map."""
    targets = []
    for device in devices:
        if device != CPU and device not in (device_map or {}):
            text = (
                "TensorPipe RPC backend only supports CPU tensors by default. Move them to the "
                "CPU, or call `set_device_map` on `TensorPipeRpcBackendOptions` to give a map. "
                f"{'Request' if is_request else 'Response'} device mapping is not available for "
                f"destination {destination}"
            )
            if device_map is None:
                text += f", but found tensor on device: {device}"
            else:
                text += f" for device {device} but received a tensor on that device."
            raise dist_failure(text, ErrCode.PARAM)
        targets.append((device_map or {}).get(device, CPU))
    return tuple(targets)
