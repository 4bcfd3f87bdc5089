"""A process's session, with the parts that translate for it."""

import inspect
import os
import socket
from collections.abc import Callable
from typing import Any

from npu_async.dropin import environment
from npu_async.dropin.job.post import Address
from npu_async.dropin.native.load import native
from npu_async.dropin.process.accesses import Accesses
from npu_async.dropin.process.groups import Groups
from npu_async.dropin.process.ipc import Ipc
from npu_async.dropin.process.labels import Labels
from npu_async.dropin.process.launches import Launches
from npu_async.dropin.process.memory import Memory
from npu_async.dropin.process.session import Session
from npu_async.dropin.process.streams import Mark, Streams
from npu_async.events.inputs import ProcessStart
from npu_async.settings.environment import emulated_variables, read_settings


class Runtime:
    """Made once, by the first thread that needs the core. Its parts serve the native hooks."""

    def __init__(
        self, rank: int, mask: str | None, physical_ids: tuple[int, ...], labels: Labels
    ) -> None:
        env = emulated_variables(os.environ)
        read_settings(env)  # a bad value is the caller's error, not the core thread's
        first_env = {key: value for key, value in env.items() if key != environment.MASK}
        first_env |= {} if mask is None else {environment.MASK: mask}
        node = os.environ.get(environment.NODE) or socket.gethostname()
        node += f"/{os.environ.get('GROUP_RANK', 0)}"
        start = ProcessStart(
            node, first_env, os.getpid(), rank=rank, device=native.current_device()
        )
        address = Address.parse(os.environ[environment.JOB])
        self.session = session = Session(address, start, environment.rank_id())
        self.call = session.call
        self._marks: dict[int, list[Mark]] = {}
        self._labels = labels
        self.launches = Launches(session)
        self.streams = Streams(session, self._marks)
        self.memory = Memory(session)
        self.groups = Groups(session, self._marks, env)
        self.ipc = Ipc(session, node, physical_ids)
        # What the native side calls, by name.
        self.hooks: dict[str, Callable[..., Any]] = {
            name: method
            for part in (self.launches, self.streams, self.memory, self.groups, Accesses(session))
            for name, method in inspect.getmembers(part, inspect.ismethod)
        }
        session.bridge.do(self._connect_parts)

    def _connect_parts(self) -> None:
        self.session.stop_free_run = self._catch_up
        self.session.allow_free_run = self.launches.open_gate
        self.session.context.label_tensors = self._label
        self.session.process.injector.extents_in = lambda wanted: [
            extent for block, _, extent in self._labels.tensors() if block == wanted
        ]

    def _catch_up(self) -> None:
        passed, notes, dropped = native.harvest()
        if self.session.process.ended is None:
            self.memory.apply(notes)
            self.launches.count(passed)
        for handle in dropped:
            self._marks.pop(handle, None)

    def _label(self) -> None:
        for block, label, _ in self._labels.tensors():
            if allocation := self.session.process.allocation(block):
                allocation.label = allocation.label or label
