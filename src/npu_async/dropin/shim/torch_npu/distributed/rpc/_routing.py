"""Sends all of RPC's traffic past the codec, for as long as an NPU agent runs."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.rpc import api
from torch.distributed.rpc.internal import PythonUDF
from torch.utils._pytree import tree_leaves

from npu_async import patches
from npu_async.dropin.process.rpc import RpcTensorCodec, as_remote
from npu_async.errors import NotEmulatedError

_undo = contextlib.ExitStack()
_codec: RpcTensorCodec


def use(codec: RpcTensorCodec) -> None:
    """Route RPC through this codec.

    Call it before the agent starts, as the native side then keeps the functions that it finds.
    """
    global _codec
    _codec = codec
    _undo.close()
    for target, wrapper in _WRAPPERS.items():
        _undo.enter_context(patches.wrap(target, functools.partial(_wrapping, wrapper=wrapper)))


def _wrapping(plain: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that calls `wrapper` with `plain` before its own arguments."""
    return lambda *args, **kwargs: wrapper(plain, *args, **kwargs)


def _uses_npu(*values: Any) -> bool:
    """Return whether there is an NPU tensor or device anywhere among the values."""
    devices = (getattr(leaf, "device", leaf) for leaf in tree_leaves(values))
    return any(
        isinstance(device, torch.device | str) and str(device).startswith("npu")
        for device in devices
    )


def _request(plain: Any, to: Any, body: bytes, tensors: list[Any], *options: Any) -> Any:
    """Send a call of a Python function, packed by the codec."""
    return plain(to, *_codec.pack(body, tensors, to.name), *options)


def _response(plain: Any, value: Any) -> Any:
    """Serialize a result, packed by the codec, or else the error that packing it raises."""
    body, tensors = plain(value)
    try:
        return _codec.pack(body, tensors, None)
    except RuntimeError as error:
        return plain(as_remote(error, f"On {_codec.name}"))


def _arrival(plain: Any, data: bytes, tensors: list[Any]) -> Any:
    """Deserialize a request or a result that the codec has packed."""
    return _codec.unpack(data, tensors, plain)


def _run_builtin(name: str, args: Any, kwargs: Any) -> Any:
    namespace, _, operator = name.partition("::")
    return getattr(getattr(torch.ops, namespace), operator)(*args, **kwargs)


def _builtin(
    send: str, plain: Any, to: Any, name: str, timeout: float, /, *args: Any, **kwargs: Any
) -> Any:
    """Send a call of a torch operator as one of a Python function, by the function `send`.

    torch would send it without Python, and so without the codec.
    """
    if to.name not in _codec.maps and not _uses_npu(args, kwargs):
        return plain(to, name, timeout, *args, **kwargs)
    call = PythonUDF(_run_builtin, (name, args, kwargs), {})
    return getattr(api, send)(to, *api._default_pickler.serialize(call), timeout, False)


def _script(plain: Any, to: str, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Send a call of a TorchScript function, unless it has NPU tensors."""
    if _uses_npu(args, kwargs):
        raise NotEmulatedError("RPC of a TorchScript function with NPU tensors")
    return plain(to, name, *args, **kwargs)


def _unboxed(value: Any) -> Any:
    return value.value if isinstance(value, _Box) else value


class _Box:
    """Hides a tensor, which torch would take for a TorchScript value and send without Python."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return _unboxed, (self.value,)


def _new_rref(plain: Any, self: Any, value: Any, type_hint: Any = None) -> None:
    """Make an RRef, with its value in a box if that has NPU tensors."""
    is_mapped = not isinstance(value, torch.nn.Module) and _uses_npu(value)
    plain(self, _Box(value) if is_mapped and not isinstance(value, str) else value, type_hint)


def _fetch(plain: Any, *args: Any, **kwargs: Any) -> Any:
    """Return an RRef's value, out of its box."""
    return _unboxed(plain(*args, **kwargs))


def _shut_down(plain: Any) -> None:
    """Shut the agent down, and take the wrappers out."""
    try:
        plain()
    finally:
        _undo.close()


_API = "torch.distributed.rpc.api"
_RREF = "torch._C._distributed_rpc:PyRRef"
_WRAPPERS: dict[str, Callable[..., Any]] = {
    f"{_API}:_invoke_rpc_python_udf": _request,
    f"{_API}:_invoke_remote_python_udf": _request,
    f"{_API}:_invoke_rpc_builtin": functools.partial(_builtin, "_invoke_rpc_python_udf"),
    f"{_API}:_invoke_remote_builtin": functools.partial(_builtin, "_invoke_remote_python_udf"),
    f"{_API}:_invoke_rpc_torchscript": _script,
    f"{_API}:_invoke_remote_torchscript": _script,
    f"{_API}:_finalize_shutdown": _shut_down,
    "torch.distributed.rpc.internal:serialize": _response,
    "torch.distributed.rpc.internal:deserialize": _arrival,
    f"{_RREF}.__init__": _new_rref,
    f"{_RREF}.local_value": _fetch,
    f"{_RREF}.to_here": _fetch,
}
