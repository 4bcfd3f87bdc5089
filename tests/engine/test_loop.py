import asyncio
import threading
import time

import anyio
import pytest

import npu_async as npu
from npu_async.compat import require_private
from npu_async.engine import loop as loop_module


async def test_a_long_timeout_passes_at_once_and_exactly():
    start = anyio.current_time()
    with pytest.raises(TimeoutError), anyio.fail_after(1800):
        await anyio.sleep_forever()
    assert anyio.current_time() - start == 1800


async def test_deadlines_that_floats_cannot_hold_still_fire():
    await anyio.sleep(1e8)
    for delay in (0.1, 1 / 3, 1e-10, 123456.789):
        with anyio.move_on_after(delay) as scope:
            await anyio.sleep_forever()
        assert scope.cancelled_caught


async def test_timers_due_together_fire_in_the_order_they_were_set():
    fired = []
    for number in range(100):
        asyncio.get_running_loop().call_later(1, fired.append, number)
    await anyio.sleep(2)
    assert fired == list(range(100))


async def test_cancelled_timers_do_not_pile_up():
    loop = asyncio.get_running_loop()
    for _ in range(10_000):
        loop.call_later(1000, print).cancel()
    assert len(loop._timers) < 200


@pytest.mark.parametrize(
    "in_thread",
    [
        asyncio.to_thread,
        anyio.to_thread.run_sync,
        lambda *args: anyio.to_thread.run_sync(*args, limiter=anyio.CapacityLimiter(1)),
    ],
)
async def test_time_does_not_jump_past_a_worker_thread(in_thread):
    start = anyio.current_time()
    with anyio.fail_after(0.001):
        await in_thread(time.sleep, 0.05)
    assert anyio.current_time() == start


async def test_time_jumps_again_once_a_worker_thread_has_raised():
    with pytest.raises(ZeroDivisionError):
        await anyio.to_thread.run_sync(divmod, 1, 0)
    began = time.monotonic()
    await anyio.sleep(3600)
    assert time.monotonic() - began < 4


def test_anyio_threads_still_work_on_an_ordinary_loop():
    npu.new_event_loop().close()
    assert anyio.run(anyio.to_thread.run_sync, divmod, 7, 2) == (3, 1)


def test_a_private_part_that_a_library_has_dropped_is_named():
    with pytest.raises(RuntimeError, match=r"BaseEventLoop\._run_twice"):
        require_private(asyncio.BaseEventLoop, "_run_once", "_run_twice")


async def test_a_worker_thread_that_waits_for_a_timer_is_not_starved(monkeypatch):
    monkeypatch.setattr(loop_module, "_FROZEN_FOR_THREADS", 0.01)
    start = anyio.current_time()
    await anyio.to_thread.run_sync(anyio.from_thread.run, anyio.sleep, 0.02)
    assert anyio.current_time() - start >= 0.02


async def test_a_plain_thread_can_wake_an_idle_loop():
    loop = asyncio.get_running_loop()
    future = loop.create_future()
    thread = threading.Timer(0.02, loop.call_soon_threadsafe, (future.set_result, 7))
    thread.start()
    assert await future == 7
    thread.join()


async def test_polling_with_sleep_zero_lets_time_pass(single):
    async with single() as (rank, _):
        rank.stream.launch(int)
        event = rank.stream.record_event()
        polls = 0
        while not event.query():
            polls += 1
            await anyio.sleep(0)
    assert 1000 <= polls < 5000


@pytest.mark.slow
def test_polling_for_ever_is_reported():
    async def poll():
        while True:
            await asyncio.sleep(0)

    with pytest.raises(npu.StuckError, match="polled 200,000 times"):
        npu.run(poll)


def test_a_stuck_loop_names_its_waiters_despite_idle_workers():
    async def coordinator():
        await asyncio.to_thread(int)
        await anyio.to_thread.run_sync(int)
        await anyio.Event().wait()

    with pytest.raises(npu.StuckError, match=r"coordinator waits at .*test_loop\.py:\d+"):
        npu.run(coordinator)
