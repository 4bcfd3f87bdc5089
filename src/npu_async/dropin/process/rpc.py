"""Carries NPU tensors on PyTorch's own TensorPipe agent, which takes only CPU tensors."""

import functools
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, UntypedStorage
from torch.distributed import autograd
from torch.distributed.rpc.internal import PythonUDF, RemoteException

from npu_async.device.formats import Descriptor
from npu_async.dropin.native.load import native
from npu_async.dropin.process.state import state
from npu_async.dropin.process.storages import storages
from npu_async.errors import NotEmulatedError
from npu_async.events import inputs
from npu_async.runtime.device_maps import CPU, DeviceMap, index_of
from npu_async.runtime.storages import may_hold_tensors, viewed_like

_MARK = b"npu_async"  # begins no pickle


class _Header(NamedTuple):
    """Wraps a message's body, and says where its tensors belong."""

    sender: str
    is_request: bool
    devices: tuple[str, ...]  # a request's targets, or where a response's tensors were
    nbytes: int
    body: bytes


def _raise(error: Exception) -> NoReturn:
    raise error


class RpcTensorCodec:
    """Packs and unpacks one agent's messages. The core applies the maps; this moves the bytes."""

    def __init__(self, name: str, maps: Mapping[str, DeviceMap], devices: Sequence[str]) -> None:
        self.name = name
        self.maps = maps
        self._devices = devices

    def pack(
        self, body: bytes, tensors: list[Tensor], callee: str | None
    ) -> tuple[bytes, list[Tensor]]:
        """Return a request to `callee`, or else a response, with its tensors on the host."""
        devices = tuple(str(tensor.device) for tensor in tensors)
        nbytes = sum(tensor.nbytes for tensor in tensors if tensor.layout is torch.strided)
        call = inputs.RpcSend(self.name, callee or "", callee is not None, devices, nbytes)
        named = self._call(call)
        for device in dict.fromkeys(
            tensor.device.index for tensor in tensors if _is_on_npu(tensor)
        ):
            torch.accelerator.current_stream(device).synchronize()
        copies: dict[int, UntypedStorage] = {}
        staged = [
            self._download(tensor, copies) if _is_on_npu(tensor) else tensor for tensor in tensors
        ]
        header = _Header(self.name, call.is_request, named, nbytes, body)
        return _MARK + pickle.dumps(tuple(header)), staged

    def unpack(
        self, data: bytes, tensors: list[Tensor], deserialize: Callable[[bytes, list[Tensor]], Any]
    ) -> Any:
        """Put a message's tensors on their devices, and return what `deserialize` makes of it."""
        if not data.startswith(_MARK):
            return deserialize(data, tensors)
        sender, is_request, devices, nbytes, body = pickle.loads(data[len(_MARK) :])
        try:
            targets = self._call(inputs.RpcReceive(self.name, sender, is_request, devices, nbytes))
            copies: dict[tuple[int, str], UntypedStorage] = {}
            placed = [self._upload(*pair, copies) for pair in zip(tensors, targets, strict=True)]
        except RuntimeError as error:
            deserialize(body, tensors)  # the RRefs in it still have to be counted
            if is_request:
                return PythonUDF(_raise, (error,), {})
            return as_remote(error, f"In the result from {sender}")
        value = deserialize(body, placed)
        if is_request and isinstance(value, PythonUDF) and self._devices:
            return value._replace(func=functools.partial(self._serve, value.func))
        return value

    def _call(self, call: inputs.RpcMessage) -> tuple[str, ...]:
        """Log a message in the core, and return the devices that its tensors map to."""
        if state.started is None and set(call.devices) <= {CPU}:
            return call.devices  # a worker with no maps need never start the runtime
        devices: tuple[str, ...] = state.session().call(call)
        return devices

    def _serve(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run a requested function on streams from the pool, while others may be held up."""
        outer = list(map(torch.accelerator.current_stream, self._devices))
        streams = list(map(torch.Stream, self._devices))
        _make_current(streams)
        try:
            result = function(*args, **kwargs)
        finally:
            _make_current(outer)
        if may_hold_tensors(result):  # even if the streams are idle, since only a wait orders
            for stream in streams:
                stream.synchronize()
        return result

    def _download(self, tensor: Tensor, copies: dict[int, UntypedStorage]) -> Tensor:
        """Copy a tensor's raw bytes to the host. As on hardware, no unsafe mark stops them."""
        storage = tensor.untyped_storage()
        if storage._cdata not in copies:
            copies[storage._cdata] = native.bytes_of(storage).clone()
        return _rebuilt(tensor, copies[storage._cdata])

    def _upload(
        self, tensor: Tensor, target: str, copies: dict[tuple[int, str], UntypedStorage]
    ) -> Tensor:
        """Put a received tensor on its device. Those that shared a storage still do."""
        if target == CPU:
            return tensor
        source = tensor.untyped_storage()
        key = (source._cdata, target)
        if key not in copies:
            descriptor = Descriptor.of(tensor).covering(source.nbytes())
            copies[key] = storages.allocate(descriptor, index_of(target))
            native.bytes_of(copies[key]).copy_(source)
        return _rebuilt(tensor, copies[key])


def _rebuilt(tensor: Tensor, storage: UntypedStorage) -> Tensor:
    """Return a tensor like this one over another storage."""
    if tensor.requires_grad and int(autograd._get_debug_info()["num_autograd_contexts"]):
        raise NotEmulatedError("distributed autograd with NPU tensors in a call or its result")
    return viewed_like(tensor, storage).requires_grad_(tensor.requires_grad)


def as_remote(error: RuntimeError, where: str) -> RemoteException:
    """Return the error in the form that makes the caller of an RPC raise it."""
    kind = NotImplementedError if isinstance(error, NotEmulatedError) else type(error)
    return RemoteException(f"{where}:\n{error}", kind)


def _make_current(streams: list[torch.Stream]) -> None:
    """Make each stream its device's current one, and keep the current device."""
    device = native.current_device()
    for stream in streams:
        torch.accelerator.set_stream(stream)
    torch.accelerator.set_device_index(device)


def _is_on_npu(tensor: Tensor) -> bool:
    return tensor.device.type == "npu"
