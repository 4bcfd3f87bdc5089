"""Applies ops/acceptance.py to each op of a launched function."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from npu_async.api.arguments import tensors_in
from npu_async.api.rank_client import RankClient
from npu_async.errors import Failure
from npu_async.events.base import TensorMeta
from npu_async.ops import acceptance

_USUAL_DTYPES = ({"float32"}, {"float16"}, set[str]())


def needs_checking(arguments: Sequence[TensorMeta]) -> bool:
    """Checking doubles the time of a small op, so a launch on ordinary floats goes without."""
    return {each.dtype for each in arguments} not in _USUAL_DTYPES or any(
        len(each.shape) > acceptance.MAX_DIMENSIONS or each.format for each in arguments
    )


def checker_of(client: RankClient) -> acceptance.Checker:
    family, settings = client.process.job.topology.chip.family, client.process.backend.settings
    return acceptance.Checker(family, client.note_once if settings.refusals_only_warn else None)


class OperatorCheck(TorchDispatchMode):
    def __init__(self, client: RankClient) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.bad_index: Exception | None = None
        self._client = client
        self._checker = checker_of(client)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, tensors = func.overloadpacket.__name__, list(tensors_in(*args))
        rule = acceptance.rule_for(name, self._checker.family)
        try:
            self._check(name, rule, tensors)
        except Failure as failure:
            raise self._client.process.host.to_exception(failure) from None
        if rule.multiplies and not func._schema.is_mutable and _are_mixed_floats(tensors):
            return func(*(each.float() for each in args), **kwargs or {}).to(args[0].dtype)
        try:
            return func(*args, **kwargs or {})
        except (IndexError, RuntimeError) as error:
            self.bad_index = error if acceptance.is_bad_index(name, str(error)) else None
            raise

    def _check(self, name: str, rule: acceptance.Rule, tensors: list[torch.Tensor]) -> None:
        for tensor in tensors if rule.multiplies else tensors[:1]:
            self._checker.dtype(name, tensor.dtype)
        reorders = name in ("copy_", "clone") and not all(t.is_contiguous() for t in tensors)
        if tensors and (rule.limits_dimensions or reorders):
            self._checker.dimensions("copy_" if reorders else name, max(t.dim() for t in tensors))
        if rule.multiplies and (record := self._client.storage_record(tensors[-1])):
            self._checker.second_factor(name, record.descriptor.format, tensors[-1].shape)


def _are_mixed_floats(tensors: list[torch.Tensor]) -> bool:
    return len({t.dtype for t in tensors}) > 1 and all(t.is_floating_point() for t in tensors)
