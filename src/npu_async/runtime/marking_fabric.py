"""The fabric of ranks that share a process, whose transfers carry the marks of damage too."""

import functools
from collections.abc import Sequence

from npu_async.checks.damage.collectives import spread
from npu_async.checks.damage.flow import DamageFlow
from npu_async.hccl.fabric import Fabric
from npu_async.hccl.work import Work


class MarkingFabric(Fabric):
    @functools.cached_property
    def damage(self) -> DamageFlow:
        return DamageFlow()

    def move(self, works: Sequence[Work], message: tuple[int, int] | None) -> None:
        if not self.damage.marks.by_storage:
            super().move(works, message)
            return
        buffers = [work.buffers for work in works if work.buffers is not None]
        marks = list(map(self.damage.carried_by, buffers))
        with self.damage.paused():
            super().move(works, message)
            if any(marks):
                calls, plans = [work.call for work in works], [work.plan for work in works]
                results = spread(calls, plans, marks, message)
                for work, own, result in zip(works, buffers, results, strict=True):
                    self.damage.deliver(own, result, work.log.rank)
