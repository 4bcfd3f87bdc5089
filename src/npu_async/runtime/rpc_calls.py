"""Carries out the device's part in RPC. The caller applies its map, in both directions."""

from npu_async.device.stream_calls import SYNC_STREAM
from npu_async.events import inputs
from npu_async.runtime.device_maps import CPU, index_of, inverse, route
from npu_async.runtime.process import Handler, Process


def _init(process: Process, call: inputs.RpcInit, _: None) -> None:
    process.rpc = call


def _own_map(process: Process, callee: str) -> dict[str, str] | None:
    """Return this worker's device map for a callee, or None if it has none."""
    return process.rpc.device_maps.get(callee) if process.rpc else None


def _need_working(process: Process, devices: tuple[str, ...]) -> None:
    """Raise what a copy would raise on any of these devices."""
    for name in dict.fromkeys(devices):
        if name != CPU:
            device = process.device_at(index_of(name))
            device.admit(device.streams[0], "copy")
            device.check(SYNC_STREAM)


def _send(process: Process, call: inputs.RpcSend, _: None) -> tuple[str, ...]:
    """Check a message's devices, and return those that it names for its tensors."""
    named = call.devices
    if call.is_request:
        named = route(named, _own_map(process, call.peer), call.peer, is_request=True)
    _need_working(process, call.devices)
    return named


def _receive(process: Process, call: inputs.RpcReceive, _: None) -> tuple[str, ...]:
    """Check the devices on which a message's tensors arrive, and return them."""
    targets = call.devices
    if not call.is_request:
        device_map = _own_map(process, call.peer)
        backwards = None if device_map is None else inverse(device_map)
        targets = route(targets, backwards, call.worker, is_request=False)
    _need_working(process, targets)
    return targets


HANDLERS: dict[type[inputs.Call], Handler] = {
    inputs.RpcInit: _init,
    inputs.RpcSend: _send,
    inputs.RpcReceive: _receive,
}
