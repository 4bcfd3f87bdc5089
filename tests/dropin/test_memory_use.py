import pytest
from jobs import case


def test_every_allocation_reaches_the_allocator_and_fails_where_it_would(job):
    done = job(*case("memory_use", "short_lived"))
    assert any(batch.repeats > 1 for batch in done.log.find("call.blocks"))


def test_a_loop_on_a_full_device_seldom_asks_and_logs_little(job):
    done = job(*case("memory_use", "a_full_device"))
    assert int(done.out) == 40_002
    assert len(done.log.find("call.allocate")) < 100
    assert done.path.stat().st_size < 100_000


# The fate of an input that is freed after the wait, and after one more; then of one that is freed
# before the wait, and after it.
@pytest.mark.parametrize(
    ("mode", "fates"),
    [
        ("0", "active active active active"),
        ("1", "free free active active"),
        ("2", "free free allocation free"),
        ("3", "free free active free"),
    ],
)
def test_collectives_take_copies_and_keep_their_tensors_blocks(job, mode, fates):
    done = job("--nproc", 2, *case("memory_use", "collectives"), MULTI_STREAM_MEMORY_REUSE=mode)
    assert done.out.strip() == fates
