"""Shows the flow of damage each op of a script, for as long as the process holds any.

The same hook sees the downloads of a process whose result they are.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from npu_async.checks.damage.exits import Exits
from npu_async.checks.damage.flow import Site
from npu_async.dropin.native.load import native
from npu_async.dropin.process.bridge import Bridge


def on_host(tensor: Tensor) -> Tensor:
    """Return a host tensor over the same bytes, which keeps none of the device's memory."""
    alias: Tensor = native.in_owner(
        native.on_host(tensor) if tensor.device.type == "npu" else tensor.data
    )
    return alias


@functools.cache
def _op_named(name: str, overload: str) -> tuple[OpOverload, list[str]]:
    """Return an op and the names of its arguments."""
    namespace, _, base = name.partition("::")
    op = getattr(getattr(getattr(torch.ops, namespace), base), overload or "default")
    return op, [formal.name for formal in op._schema.arguments]


class DamageHooks:
    """Turns the following of ops on and off.

    The native backend calls `before_op` on the thread that runs the op.
    """

    def __init__(self, bridge: Bridge, exits: Exits) -> None:
        self._bridge, self._exits = bridge, exits
        self._flow = bridge.process.job.damage
        self._follows_damage = False
        self._on_download: Callable[[Tensor], None] | None = None
        native.connect_damage(self.before_op)
        self._flow.on_first_mark.append(self._follow_ops)
        self._flow.stamps.on_first_stamp = self._flow.fresh.on_begin = self._follow_ops

    def watch_downloads(self, listener: Callable[[Tensor], None] | None) -> None:
        """Show the listener each tensor whose values go to the host, or with None stop that."""
        self._on_download = listener
        self._tell_backend()

    def rest_if_clean(self) -> None:
        """Let ops run at full speed again, once a recovery has overwritten all damage."""
        with self._flow.paused():
            flow = self._flow
            follows_origins = flow.stamps.is_active or flow.fresh.is_active
            is_clean = not (flow.is_active or follows_origins or self._exits.has_samples)
            if is_clean and self._follow_ops not in self._flow.on_first_mark:
                self._follows_damage = False
                self._tell_backend()
                self._flow.on_first_mark.append(self._follow_ops)

    def before_op(
        self, name: str, overload: str, values: list[Any], is_launched: bool, is_on_host: bool
    ) -> Callable[[object], None] | None:
        """Show the flow an op. Return a function that wants its results, or None."""
        is_a_transfer = not is_launched and threading.current_thread() is self._bridge.thread
        if is_a_transfer or self._flow.is_paused:
            return None
        if is_launched and (listener := self._on_download) is not None:
            if name == "aten::_local_scalar_dense":
                self._guarded(listener, values[0])
            elif is_on_host:
                self._guarded(listener, values[1 if name == "aten::copy_" else 0])
        if not self._follows_damage:
            return None
        op, names = _op_named(name, overload)
        arguments = dict(zip(names, values, strict=True))
        site = Site(self._bridge.process.log.rank, is_on_host)
        after = self._guarded(self._exits.before_op, op, arguments, site)
        return after and (lambda results: self._guarded(after, results))

    def _guarded(self, action: Callable[..., Any], *args: object) -> Any:
        """Run the action, and end the job if it raises.

        torch drops an error from its op observers, and a lost mark would pass a broken run.
        """
        try:
            return action(*args)
        except Exception as error:
            engine = self._bridge.process.job.engine
            self._bridge.loop.submit(functools.partial(engine.fail, error))
            return None

    def _follow_ops(self) -> None:
        self._follows_damage = True
        self._tell_backend()

    def _tell_backend(self) -> None:
        native.follow_damage(self._follows_damage or self._on_download is not None)
