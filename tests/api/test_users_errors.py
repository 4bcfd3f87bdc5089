"""Whatever a program raises or catches is its own failure, and never the emulator's."""

import asyncio
import contextlib
import traceback

import pytest

import npu_async as npu


class UnprintableError(Exception):
    def __str__(self):
        raise TypeError


ERRORS = {
    "surrogate": lambda: OSError("no file \udcff"),
    "huge": lambda: ValueError("x" * 20_000_000),
    "unprintable": UnprintableError,
    "cancelled": asyncio.CancelledError,
    "exit": lambda: SystemExit(3),
    "interrupt": KeyboardInterrupt,
}


def outcome(program, path, **options):
    """Run a program on two ranks. Return what rank 1 gave or raised, and the explanation."""

    async def main():
        try:
            async with npu.Cluster(2, log=path, **options) as cluster:
                return await cluster.run(program, return_exceptions=True)
        except KeyboardInterrupt as error:
            return [None, error]

    results = npu.run(main)
    assert npu.replay(path).difference is None
    return results[1], npu.explain(path)


@pytest.mark.parametrize("where", ["launched", "program"])
@pytest.mark.parametrize("name", ERRORS)
def test_any_exception_is_an_error_of_its_rank(name, where, tmp_path):
    error = ERRORS[name]()

    def fail():
        raise error

    async def program(rank):
        await rank.world.barrier()
        if rank.index == 1:
            if where == "launched":
                await rank.stream.launch(fail)
            else:
                fail()
        await rank.world.barrier()

    raised, found = outcome(program, tmp_path / "log")
    assert raised is error
    assert found.verdict == "error"
    assert found.culprits == (1,)
    files = {frame.filename for frame in traceback.extract_tb(error.__traceback__)}
    assert files == {__file__} or name == "interrupt"  # which the cluster itself raises again
    assert (tmp_path / "log").stat().st_size < 200_000


async def retries_a_call(rank):
    while True:
        try:
            return await rank.world.barrier()
        except:  # noqa: E722
            continue


async def retries_in_two_loops(rank):
    while True:
        try:
            return await retries_a_call(rank)
        except:  # noqa: E722
            pass


async def retries_a_sleep(rank):
    with contextlib.suppress(BaseException):
        await rank.world.barrier()
    while rank.index:
        with contextlib.suppress(BaseException):
            await asyncio.sleep(1)


async def keeps_the_errors(rank):
    errors = []
    while True:
        try:
            return await rank.world.barrier()
        except BaseException as error:
            errors.append(error)


@pytest.mark.parametrize(
    "program", [retries_a_call, retries_in_two_loops, retries_a_sleep, keeps_the_errors]
)
def test_a_killed_rank_ends_although_it_catches_everything(program, tmp_path):
    async def on_rank_1(rank):
        return await program(rank) if rank.index else await rank.world.barrier()

    raised, found = outcome(on_rank_1, tmp_path / "log", faults=["kill:rank=1,collective=1"])
    assert isinstance(raised, npu.RankDeadError)
    assert found.verdict == "dead"
    assert found.culprits == (1,)
