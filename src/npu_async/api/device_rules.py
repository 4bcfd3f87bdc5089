"""Applies the device's rules to the ops of a launched function, which runs on CPU tensors."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch

from npu_async.api.acceptance import checker_of
from npu_async.api.rank_client import RankClient
from npu_async.errors import Failure
from npu_async.ops import device_rules as rules

Arguments = dict[str, Any]
_KEY = torch._C._dispatch_key_parse(rules.RULES_KEY)
_CHANNELS_LAST = (torch.channels_last, torch.channels_last_3d)
_CLIENT: contextvars.ContextVar[RankClient] = contextvars.ContextVar("npu_async launch")
_aten, _everything = (torch.library.Library(name, "IMPL") for name in ("aten", "_"))


@contextlib.contextmanager
def applying_rules(client: RankClient) -> Iterator[None]:
    token = _CLIENT.set(client)
    try:
        with torch._C._IncludeDispatchKeyGuard(_KEY):
            yield
    finally:
        _CLIENT.reset(token)


def _gelu(client: RankClient, given: Arguments) -> None:
    if client.process.backend.settings.gelu_is_tanh:
        given["approximate"] = "tanh"


def _to_dtype(client: RankClient, given: Arguments) -> None:
    if _is_programs_own() and given["self"].dtype is not given["dtype"]:
        given["dtype"] = rules.cast_dtype(given["dtype"], client.warn_once)


def _lay_out(op: str, client: RankClient, given: Arguments) -> None:
    if given.get("memory_format") in _CHANNELS_LAST and _is_programs_own():
        rules.refuse_channels_last(op)


def _repeat_interleave(client: RankClient, given: Arguments) -> None:
    checker_of(client).dtype("repeat_interleave", given["self"].dtype)


def _one_hot(client: RankClient, given: Arguments) -> None:
    given["self"] = given["self"].long()


def _is_programs_own() -> bool:
    """What a CPU kernel calls in turn is below autograd. In inference mode, so is everything."""
    key = torch._C.DispatchKey.AutogradFunctionality
    return not torch._C._dispatch_tls_is_dispatch_key_excluded(key)


def _register(op: Any, apply: Callable[[RankClient, Arguments], None]) -> None:
    names = [argument.name for argument in op._schema.arguments]

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        client, given = _CLIENT.get(), dict(zip(names, args, strict=False), **kwargs)
        if not isinstance(number := given["self"], torch.Tensor):  # torch is casting a scalar
            with rules.without_rules():
                given["self"] = torch.from_numpy(numpy.array(number))
                return op(given.pop("self"), **given)
        try:
            apply(client, given)
        except Failure as failure:
            raise client.process.host.to_exception(failure) from None
        return op.redispatch(keys.remove(_KEY), **given)

    _aten.impl(op, kernel, rules.RULES_KEY, with_keyset=True)


_everything.fallback(torch.library.fallthrough_kernel, rules.RULES_KEY)
for _op in (torch.ops.aten.gelu.default, torch.ops.aten.gelu.out, torch.ops.aten.gelu_.default):
    _register(_op, _gelu)
_register(torch.ops.aten.to.dtype, _to_dtype)
_register(torch.ops.aten._to_copy.default, functools.partial(_lay_out, "to"))
_register(torch.ops.aten.contiguous.default, functools.partial(_lay_out, "contiguous"))
_register(torch.ops.aten.one_hot.default, _one_hot)
_register(torch.ops.aten.repeat_interleave.self_int, _repeat_interleave)
_register(torch.ops.aten.repeat_interleave.self_Tensor, _repeat_interleave)
