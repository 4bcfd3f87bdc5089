"""Lets the async API run the scenarios that tests/programs has for real processes."""

import asyncio

from both_fabrics import SIZE


class AsyncDoor:
    def __init__(self, rank, barrier):
        self.index = rank.index
        self.tensor = rank.device.tensor
        self.read = rank.device.to_host
        self.synchronize = rank.device.synchronize
        self.batch = rank.world.batch_isend_irecv
        self.new_group = rank.new_group
        self.meet = barrier.wait
        self.sleep = asyncio.sleep
        self.stop = rank.stop_device
        self.check = rank.check_uce_in_memory
        self.restart = rank.restart_device
        self._rank = rank

    def issue(self, method, *args, group=None, **kwargs):
        return getattr(group or self._rank.world, method)(*args, **kwargs)

    async def finish(self, work):
        await work

    async def wait_behind(self, work):
        work.wait()
        await self.synchronize()

    async def reinit(self, rebuild_link):
        await self._rank.reinit_process_group(None, rebuild_link)


class Barrier:
    """asyncio has one only from Python 3.11."""

    def __init__(self):
        self.waiting = []

    async def wait(self):
        self.waiting.append(turn := asyncio.Event())
        if len(self.waiting) == SIZE:
            while self.waiting:
                self.waiting.pop(0).set()
        await turn.wait()
