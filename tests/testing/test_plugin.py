import forked
import pytest
from example_edits import edited
from support import ROOT, TESTS

import npu_async as npu
from npu_async.testing import assert_latency, assert_order

LOG = npu.read_log(TESTS / "golden/uce_recovery.jsonl")
CLUSTER_TESTS = """
import asyncio, os, pytest

async def program(rank):
    await rank.world.all_reduce(rank.device.zeros(int(os.environ["SIZE"])))

@pytest.mark.asyncio
@pytest.mark.npu_async(ranks=2)
async def test_golden(npu_cluster, npu_golden):
    await asyncio.sleep(3600)
    await npu_cluster.run(program)
    npu_golden(npu_cluster.log)

@pytest.mark.asyncio
@pytest.mark.npu_async(ranks=3)
@pytest.mark.npu_fault("hang:rank=2,collective=1")
async def test_hangs(npu_cluster):
    await npu_cluster.run(program)

@pytest.mark.asyncio
@pytest.mark.npu_fault("hang:rank=2,collective=9")
async def test_never_fires(npu_cluster):
    await npu_cluster.run(program)

@pytest.mark.npu_fault("hang:rank=2,collective=9")
def test_nothing_takes_the_fault():
    pass

@pytest.mark.asyncio
async def test_unmarked_is_on_the_ordinary_loop():
    assert type(asyncio.get_running_loop()).__module__.startswith("asyncio")
"""


def run_pytest(*options):
    """Run pytest here, in a process of its own."""
    done = forked.python("-m", "pytest", "--basetemp=temporary", *options)
    return pytest.RunResult(done.returncode, done.stdout.splitlines(), done.stderr.splitlines(), 0)


def test_order():
    assert_order(LOG, "fault.injected", "device.stopped", "device.restarted", rank=1)
    with pytest.raises(AssertionError, match=r"no device\.stopped with rank=1 after device\.rest"):
        assert_order(LOG, "device.restarted", "device.stopped", rank=1)
    with pytest.raises(npu.InputError, match=r"device\.stoped"):
        assert_order(LOG, "fault.injected", "device.stoped")


def test_latency():
    seconds = assert_latency(LOG, "fault.injected", "device.stopped", at_most=60, rank=0)
    fault, stop = LOG.find("fault.injected")[0], LOG.find("device.stopped", rank=0)[0]
    assert seconds == (stop.t_ns - fault.t_ns) / 1e9 > 0
    for bound, text in (({"at_most": seconds / 2}, "over"), ({"at_least": seconds * 2}, "under")):
        with pytest.raises(AssertionError, match=f"which is {text}"):
            assert_latency(LOG, "fault.injected", "device.stopped", rank=0, **bound)


@pytest.mark.slow
def test_unused_it_imports_no_torch_and_changes_no_test(pytester):
    pytester.makepyfile("""
        import asyncio, sys, pytest

        @pytest.mark.asyncio
        async def test_plain(request):
            assert request.config.pluginmanager.has_plugin("npu_async")
            assert "torch" not in sys.modules
            assert request.node.name == "test_plain"
            assert type(asyncio.get_running_loop()).__module__.startswith("asyncio")
    """)
    pytester.runpytest_subprocess().assert_outcomes(passed=1)


@pytest.mark.slow
def test_clusters_faults_and_golden_logs(pytester, monkeypatch):
    pytester.makepyfile(test_job=CLUSTER_TESTS)
    monkeypatch.setenv("SIZE", "2")
    done = run_pytest("--npu-update-golden")
    done.assert_outcomes(passed=3, failed=1, errors=2)
    done.stdout.fnmatch_lines(["faults that never fired: hang:rank=2,collective=9"])
    done.stdout.fnmatch_lines(["*npu-async explain*", "verdict: device-fault, caused by rank 2;*"])
    pytester.makepyfile(test_job="# Every line moves.\n" + CLUSTER_TESTS)
    run_pytest("-k", "test_golden").assert_outcomes(passed=1)
    monkeypatch.setenv("SIZE", "3")
    done = run_pytest("-k", "test_golden")
    done.stdout.fnmatch_lines(["*the run differs from it:", "*golden: *'nbytes': 8*"])


@pytest.mark.slow
def test_the_tutorial(pytester):
    folder = ROOT / "docs/examples/tutorial"
    page = (ROOT / "docs/tutorial.md").read_text()
    script, test = ((folder / name).read_text() for name in ("skip.py", "test_skip.py"))
    assert script in page
    assert test in page
    pytester.makepyfile(skip=script, test_skip=test)
    done = run_pytest()
    done.assert_outcomes(failed=1)
    done.stdout.fnmatch_lines(["*npu-async explain*", "verdict: diverged, caused by rank 1;*"])
    [fix] = (block for block in page.split("```") if block.startswith("diff"))
    old = "".join(f"{line[1:]}\n" for line in fix.splitlines() if line.startswith(("-", " ")))
    new = "".join(f"{line[1:]}\n" for line in fix.splitlines() if line.startswith(("+", " ")))
    edited(folder / "skip.py", pytester.path / "skip.py", {old: new})
    run_pytest().assert_outcomes(passed=1)
