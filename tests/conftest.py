import contextlib
import gc
import itertools
import os
import secrets
import tempfile
from dataclasses import dataclass
from pathlib import Path

# torch's idle threads would spin after each op, on the core that the other tests need.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
import torch  # noqa: F401  # first: within a job it imports parts of the package
from jobs import finished_job

import npu_async as npu
from npu_async.dropin.native.build import library_path
from npu_async.settings.variables.reading import VARIABLES

pytest_plugins = ["pytester"]
# Those tests need this very process to be on the emulator.
collect_ignore = [] if "NPU_ASYNC_JOB" in os.environ else ["on_device"]
if os.environ.get("NPU_ASYNC_SHAPES_ONLY") != "1":
    collect_ignore.append("by_shapes")
collect_ignore.append("clients")  # they need environments of their own: see `make clients`


def pytest_addoption(parser):
    parser.addoption("--update-golden", action="store_true", help="rewrite tests/golden")


def pytest_configure(config):
    for name in VARIABLES:
        os.environ.pop(name, None)
    # c10d asks DNS for the name of each store that it connects to, and warns if it gets no answer.
    os.environ.update(RES_OPTIONS="attempts:0", TORCH_CPP_LOG_LEVEL="ERROR")
    # With one hash seed for all, `--nproc` forks its ranks, which saves seconds for each.
    os.environ.setdefault("PYTHONHASHSEED", str(secrets.randbits(31)))
    # Ray and pytester get another HOME, where the backend would be built again.
    os.environ["NPU_ASYNC_CACHE"] = str(library_path().parents[1])


def pytest_collection_modifyitems(items):
    """Start the tests that need a longer time limit first, so that none runs alone at the end."""
    items.sort(key=lambda item: item.get_closest_marker("timeout") is None)


def pytest_collection_finish(session):
    """Spare each later collection of garbage the walk through all that has been imported."""
    gc.freeze()


def pytest_asyncio_loop_factories(config, item):
    return {"virtual": npu.new_event_loop}


@pytest.fixture
def cluster(tmp_path):
    """Give a function that opens a cluster, and replays its log afterwards.

    So every scenario is a test of replay too.
    """
    numbers = itertools.count()

    @contextlib.asynccontextmanager
    async def open_cluster(ranks=1, **options):
        path = tmp_path / f"run{next(numbers)}.jsonl"
        async with npu.Cluster(ranks, log=path, **options) as opened:
            yield opened
        assert npu.replay(path).difference is None

    return open_cluster


@pytest.fixture
def single(cluster):
    """Give a function that opens a cluster of one rank, for the test to drive directly."""

    @contextlib.asynccontextmanager
    async def open_rank(*faults, **options):
        async with cluster(1, faults=faults, **options) as opened:
            yield opened.ranks[0], opened

    return open_rank


@dataclass
class Finished:
    results: list
    log: npu.EventLog


@pytest.fixture
def run(cluster):
    """Give a function that runs one program. Ranks may fail only if the test says so."""

    async def run_program(program, ranks=2, may_fail=False, **options):
        async with cluster(ranks, **options) as opened:
            results = await opened.run(program, return_exceptions=may_fail)
        return Finished(results, opened.log)

    return run_program


@pytest.fixture
def job(tmp_path):
    """Give a function that runs a program with `npu-async run`, and replays its log afterwards."""
    numbers = itertools.count()

    def run_job(*words, status=0, **env):
        return finished_job(tmp_path / f"job{next(numbers)}.jsonl", words, status, env)

    return run_job


@pytest.fixture
def offline():
    """Give the variables that keep Ray and Hugging Face off the network.

    Ray probes cloud metadata unless HOME has this file. Its sockets need a short path.
    """
    with tempfile.TemporaryDirectory(prefix="ray") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        yield {
            **dict.fromkeys(("HOME", "RAY_TMPDIR"), home),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_worker_niceness": "0",  # or other tests would starve its workers
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
        }
