"""Passes each op on a cluster's thread to the flow of damage, within launches and between them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.utils import _python_dispatch as modes
from torch.utils._python_dispatch import TorchDispatchMode

from npu_async.checks.damage.exits import Exits
from npu_async.checks.damage.flow import Site
from npu_async.runtime.job import Job


class _FollowingOps(TorchDispatchMode):
    def __init__(self, job: Job, exits: Exits) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._job, self._exits = job, exits

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # the wrapper's own dispatch comes back with plain tensors
        if not (self._job.damage.is_active or self._exits.has_samples):
            return func(*args, **kwargs)
        formals = func._schema.arguments
        arguments = {
            formal.name: kwargs.get(formal.name, formal.default_value) for formal in formals
        }
        arguments.update(zip(tuple(arguments), args, strict=False))
        running = self._job.running
        site = Site(running.log.rank if running else None, is_on_host=running is None)
        after = self._exits.before_op(func, arguments, site)
        results = func(*args, **kwargs)
        if after is not None:
            after(results)
        return results


@contextlib.contextmanager
def following_ops(job: Job, exits: Exits) -> Iterator[None]:
    """Follow damage through every op while this lasts.

    The mode goes under all others, since clusters need not close in the order that they open.
    """
    own = _FollowingOps(job, exits)
    _restack(lambda others: [own, *others])
    try:
        yield
    finally:
        _restack(lambda stack: [mode for mode in stack if mode is not own])


def _restack(change: Callable[[list[Any]], list[Any]]) -> None:
    """Replace this thread's dispatch modes, which are listed from the bottom up."""
    stack = modes._get_current_dispatch_mode_stack()
    for _ in stack:
        modes._pop_mode()
    for mode in change(stack):
        modes._push_mode(mode)
