"""A process's groups."""

from collections.abc import Iterator

from npu_async.events.base import Event
from npu_async.hccl.backend import Backend
from npu_async.hccl.comm import Comm
from npu_async.hccl.group import Group
from npu_async.hccl.topology import Ranks


class Groups(dict[str, Group]):
    """Holds a process's groups by name. A group takes itself out when it is shut down."""

    __slots__ = ("_backend", "_made")

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._made = 0

    def new(self, name: str, ranks: Ranks, timeout: int, store: str | None = None) -> Group:
        """Create a group and add it. It connects only when it is first used."""
        group = self[name] = Group(self._backend, self, self._made, name, ranks, timeout, store)
        self._made += 1
        if group.index == 0:
            group.warn_of_short_timeout()
        return group

    def comms(self) -> Iterator[Comm]:
        """Yield the communicators of all the groups."""
        return (comm for group in self.values() for comm in group.comms.values())

    def release(self, cause: Event | None) -> None:
        """Shut down the groups by descending name, then all communicators in order of creation.

        That is the order at exit. With no cause the process was killed, so no release is logged.
        """
        backend = self._backend
        if cause is None:
            for comm in backend.to_release:
                comm.in_use = False
        for name in sorted(self, reverse=True):
            self[name].shut_down(cause)
        for comm in backend.to_release:
            comm.destroy("release", cause)
        if monitor := backend.fabric.monitors.pop(backend.log.rank, None):
            monitor.close()
