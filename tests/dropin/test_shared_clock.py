"""A process that hears of a skip waits until its node's clock has made it."""

import threading

from npu_async.dropin.clock.shared import SharedClock
from npu_async.settings.limits import SECOND


def test_a_reader_waits_for_the_last_step_of_a_skip(tmp_path):
    timekeepers = SharedClock.create(tmp_path / "clock")
    readers = SharedClock(tmp_path / "clock")
    timekeepers.advance(1280 * SECOND)
    last_step = threading.Timer(0.05, timekeepers.advance, [1830 * SECOND])
    last_step.start()
    readers.await_advance(1830 * SECOND)
    assert readers.skipped == 1830 * SECOND
    last_step.join()
