"""Sends all of RPC's traffic past the codec, for as long as an NPU agent runs."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._C._distributed_rpc import PyRRef
from torch.distributed.rpc import api, internal
from torch.distributed.rpc.internal import PythonUDF
from torch.utils._pytree import tree_leaves

from npu_async.dropin.process.rpc import RpcTensorCodec, as_remote
from npu_async.errors import NotEmulatedError

_undo = contextlib.ExitStack()
_codec: RpcTensorCodec


def use(codec: RpcTensorCodec) -> None:
    """Before the agent starts, as the native side then keeps the functions that it finds."""
    global _codec
    _codec = codec
    _undo.close()
    for owner, name, wrapper in _WRAPPERS:
        plain = vars(owner)[name]
        setattr(owner, name, _wrapping(getattr(owner, name), wrapper))
        _undo.callback(setattr, owner, name, plain)


def _wrapping(plain: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: wrapper(plain, *args, **kwargs)


def _uses_npu(*values: Any) -> bool:
    devices = (getattr(leaf, "device", leaf) for leaf in tree_leaves(values))
    return any(isinstance(d, torch.device | str) and str(d).startswith("npu") for d in devices)


def _request(plain: Any, to: Any, body: bytes, tensors: list[Any], *options: Any) -> Any:
    return plain(to, *_codec.pack(body, tensors, to.name), *options)


def _response(plain: Any, value: Any) -> Any:
    body, tensors = plain(value)
    try:
        return _codec.pack(body, tensors, None)
    except RuntimeError as error:
        return plain(as_remote(error, f"On {_codec.name}"))


def _arrival(plain: Any, data: bytes, tensors: list[Any]) -> Any:
    return _codec.unpack(data, tensors, plain)


def _run_builtin(name: str, args: Any, kwargs: Any) -> Any:
    namespace, _, operator = name.partition("::")
    return getattr(getattr(torch.ops, namespace), operator)(*args, **kwargs)


def _builtin(
    send: str, plain: Any, to: Any, name: str, timeout: float, /, *args: Any, **kwargs: Any
) -> Any:
    """torch sends these without Python, so they go as Python functions instead."""
    if to.name not in _codec.maps and not _uses_npu(args, kwargs):
        return plain(to, name, timeout, *args, **kwargs)
    call = PythonUDF(_run_builtin, (name, args, kwargs), {})
    return getattr(api, send)(to, *api._default_pickler.serialize(call), timeout, False)


def _script(plain: Any, to: str, name: str, /, *args: Any, **kwargs: Any) -> Any:
    if _uses_npu(args, kwargs):
        raise NotEmulatedError("RPC of a TorchScript function with NPU tensors")
    return plain(to, name, *args, **kwargs)


def _unboxed(value: Any) -> Any:
    return value.value if isinstance(value, _Box) else value


class _Box:
    """torch would take a tensor for a TorchScript value, and send it without Python."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return _unboxed, (self.value,)


def _new_rref(plain: Any, self: Any, value: Any, type_hint: Any = None) -> None:
    is_mapped = not isinstance(value, torch.nn.Module) and _uses_npu(value)
    plain(self, _Box(value) if is_mapped and not isinstance(value, str) else value, type_hint)


def _fetch(plain: Any, *args: Any, **kwargs: Any) -> Any:
    return _unboxed(plain(*args, **kwargs))


def _shut_down(plain: Any) -> None:
    try:
        plain()
    finally:
        _undo.close()


_WRAPPERS: tuple[tuple[Any, str, Callable[..., Any]], ...] = (
    (api, "_invoke_rpc_python_udf", _request),
    (api, "_invoke_remote_python_udf", _request),
    (api, "_invoke_rpc_builtin", functools.partial(_builtin, "_invoke_rpc_python_udf")),
    (api, "_invoke_remote_builtin", functools.partial(_builtin, "_invoke_remote_python_udf")),
    (api, "_invoke_rpc_torchscript", _script),
    (api, "_invoke_remote_torchscript", _script),
    (api, "_finalize_shutdown", _shut_down),
    (internal, "serialize", _response),
    (internal, "deserialize", _arrival),
    (PyRRef, "__init__", _new_rref),
    (PyRRef, "local_value", _fetch),
    (PyRRef, "to_here", _fetch),
)
