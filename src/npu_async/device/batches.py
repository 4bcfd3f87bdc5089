"""Takes a script's allocations and frees through the allocator, many at a time."""

from collections.abc import Callable

from npu_async.device.allocator import Allocator
from npu_async.device.blocks import Allocation
from npu_async.errors import Failure
from npu_async.events.inputs import BlockBatch

# A loop whose blocks have not come round to the same places by then is followed to its end.
_MOST_COMPARED = 16


class BatchRun:
    """Carries out one batch, in order.

    Once a repeat leaves the blocks where an earlier one had left them, all further repeats will do
    the same. They are then only counted, which gives the same figures at no cost.
    """

    def __init__(
        self, allocator: Allocator, batch: BlockBatch, on_failure: Callable[[Failure], object]
    ) -> None:
        self._allocator, self._batch, self._on_failure = allocator, batch, on_failure
        self._next_id = batch.first_block
        self._has_reclaimed = False
        sizes = (allocator.config.block_size(request.nbytes) for request in batch.requests)
        self._requests = [
            (request, size, allocator.pool_for(size, request.stream))
            for request, size in zip(batch.requests, sizes, strict=True)
        ]

    def run(self) -> list[Allocation]:
        """Make all the changes, and return the new allocations that are still live."""
        left = self._batch.repeats
        if self._can_skip():
            left -= self._run_until_periodic()
        for _ in range(left):
            self._run_once()
        survivors = []
        for block in reversed(self._allocator.live.values()):
            assert block.allocation is not None
            if not self._batch.first_block <= block.allocation.id < self._next_id:
                break
            survivors.append(block.allocation)
        return survivors

    def _run_once(self) -> None:
        allocator, requests, next_id = self._allocator, self._requests, self._next_id
        place, free = allocator.place, allocator.free
        for change in self._batch.changes:
            if change < 0:
                free(next_id + change)
                continue
            if not self._has_reclaimed:  # once is enough, since no stream moves within a batch
                self._has_reclaimed = True
                allocator.reclaim()
            request, size, pool = requests[change]
            try:
                place(
                    Allocation(next_id, request.nbytes, request.itemsize, request.padding),
                    size,
                    pool,
                )
            except Failure as failure:
                self._on_failure(failure)
            next_id += 1
        self._next_id = next_id

    def _can_skip(self) -> bool:
        """Return whether a repeat frees as many blocks as it makes, and no one needs each step."""
        batch, allocator = self._batch, self._allocator
        if batch.repeats == 1 or allocator.watchers or allocator.collects_garbage:
            return False
        return 2 * batch._allocations() == len(batch.changes)

    def _run_until_periodic(self) -> int:
        """Run repeats until they form a cycle, and skip whole cycles. Return how many are over."""
        allocator, batch = self._allocator, self._batch
        live, stats, made = allocator.live, allocator.stats, batch._allocations()
        reach = max(made, -min(batch.changes))  # no repeat touches a block that is further back
        seen = {}
        for done in range(1, batch.repeats + 1):
            self._run_once()
            if self._next_id - reach < batch.first_block:
                continue
            recent = [id_ for id_ in range(self._next_id - reach, self._next_id) if id_ in live]
            places = ((self._next_id - id_, live[id_].address, live[id_].size) for id_ in recent)
            state = (len(live), stats.current("active_bytes"), *stats.counts.values(), *places)
            if state not in seen:
                seen[state] = done, stats.totals()
                if len(seen) < _MOST_COMPARED:
                    continue
                return done
            earlier, totals = seen[state]
            cycles = (batch.repeats - done) // (done - earlier)
            skipped = cycles * (done - earlier)
            stats.repeat_since(totals, cycles)
            allocator.renumber(recent, skipped * made)
            self._next_id += skipped * made
            return done + skipped
        return batch.repeats
