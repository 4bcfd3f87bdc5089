"""One RPC message between two ranks: a copy of a value, with its tensors carried beside it."""

import io
import pickle
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from npu_async.api.arguments import ByReference
from npu_async.api.rank_client import RankClient
from npu_async.api.stream import current_stream_id
from npu_async.device.ops import Op
from npu_async.events import inputs
from npu_async.runtime.device_maps import CPU
from npu_async.runtime.storages import viewed_like
from npu_async.settings.limits import MICROSECOND

_COPY_TIME = 10 * MICROSECOND


class Message:
    """A request or a response on its way from one worker to another."""

    def __init__(
        self, client: RankClient, sender: str, receiver: str, is_request: bool, value: Any
    ) -> None:
        """Take the value now, and its device tensors when the current stream comes to them."""
        self._client = client
        self._names = (sender, receiver)
        self._is_request = is_request
        self._carried: list[Any] = []
        self._pickled = self._pickle(value)
        tensors = [item for item in self._carried if isinstance(item, Tensor)]
        own = f"npu:{client.process.log.device}"
        devices = tuple(CPU if client.block_of(tensor) is None else own for tensor in tensors)
        self.nbytes = sum(tensor.nbytes for tensor in tensors)
        self._devices = client.call(inputs.RpcSend(*self._names, is_request, devices, self.nbytes))
        self._copies: dict[int, UntypedStorage] = {}
        self._copying: tuple[int, Op] | None = None
        self._copy([tensor for tensor in tensors if client.block_of(tensor) is None])
        if on_device := [tensor for tensor in tensors if client.block_of(tensor) is not None]:
            stream = current_stream_id(client)
            launch = inputs.LaunchCall(client.next_id(), "rpc copy", (), _COPY_TIME, stream=stream)
            self._copying = launch.op, client.call(launch, lambda: self._copy(on_device))

    async def ready(self) -> None:
        """Wait until the device tensors have been copied."""
        if self._copying is not None:
            op, kernel = self._copying
            await self._client.wait(inputs.AwaitLaunch(target=op), kernel)

    def open(self, client: RankClient) -> Any:
        """Return the value as the receiver gets it, with its tensors on their mapped devices."""
        sender, receiver = self._names
        call = inputs.RpcReceive(receiver, sender, self._is_request, self._devices, self.nbytes)
        targets = iter(client.call(call))
        arrived = []
        for item in self._carried:
            if isinstance(item, Tensor):
                tensor = viewed_like(item, self._copies[id(item.untyped_storage())])
                if next(targets) != CPU:
                    client.adopt(tensor, current_stream_id(client))
                arrived.append(tensor.requires_grad_(item.requires_grad))
            else:
                arrived.append(item)
        self._carried, self._copies = [], {}  # or the sender's memory would stay allocated

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, number: int) -> Any:
                return arrived[number]

        try:
            return Unpickler(io.BytesIO(self._pickled)).load()
        finally:
            arrived.clear()  # a class lives until the collector runs

    def _pickle(self, value: Any) -> bytes:
        file = io.BytesIO()
        _Pickler(file, self._carried).dump(value)
        return file.getvalue()

    def _copy(self, tensors: list[Tensor]) -> None:
        """Copy the tensors' storages, each once, so that views still share theirs on arrival."""
        for storage in map(Tensor.untyped_storage, tensors):
            if id(storage) not in self._copies:
                self._copies[id(storage)] = storage.clone()


class _Pickler(pickle.Pickler):
    """Pickles a value, but moves its tensors and `ByReference` objects to the list `carried`."""

    def __init__(self, file: io.BytesIO, carried: list[Any]) -> None:
        super().__init__(file)
        self._carried = carried
        self._seen: list[Any] = []  # so that no id is used twice
        self._numbers: dict[int, int] = {}

    def persistent_id(self, value: Any) -> int | None:
        """Carry a tensor or a reference beside the pickle, and return its place in the list."""
        is_dense = type(value) is Tensor and value.layout is torch.strided
        if not is_dense and not isinstance(value, ByReference):
            return None
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self._carried)
            # A new view is kept, as the program may yet transpose its own or swap the storage.
            view = value.detach().requires_grad_(value.requires_grad) if is_dense else value
            self._carried.append(view)
            self._seen.append(value)
        return self._numbers[id(value)]
