"""The host runs ahead of its device, is released by a stop, and has its timeouts skipped."""

import json
import signal

import pytest
from jobs import QUICK_SKIP, case, faults, start_forked

import npu_async as npu

pytestmark = pytest.mark.slow
TWO = ("--nproc", 2)
NO_WATCHDOG = {"TORCH_HCCL_ASYNC_ERROR_HANDLING": "0"}


def test_parallel_wrappers_give_the_weights_of_the_cpu_with_gloo(job):
    done = job(*TWO, "--check-races", *case("parallel", "compare"))
    assert done.out.split().count("pipeline") == 2
    assert done.log.find("call.access")
    assert str(npu.explain(done.log)).startswith("verdict: ok")


def test_the_host_runs_ahead(job):
    done = job(*TWO, *case("hosts", "run_ahead"))
    assert {"mul", "cumsum"} <= {launch.name for launch in done.log.find("call.launch", rank=0)}
    assert sum(run.count for run in done.log.find("call.launches")) > 10


@pytest.mark.faults_between_processes
def test_a_stop_from_another_thread_releases_a_blocked_rank(job):
    done = job(*TWO, *case("hosts", "stop_releases"), **NO_WATCHDOG)
    assert len(done.log.find("rank.recovered", rank=0)) == 6


@pytest.mark.faults_between_processes
def test_a_stop_drops_queued_ops(job):
    done = job(*TWO, *case("hosts", "dropped_ops_leave_their_outputs_unwritten"))
    assert len(done.log.find("kernel.ended", state="aborted")) == 2


@pytest.mark.faults_between_processes
def test_faults_on_ops_and_steps(job):
    specs = ("uce:rank=0,op=5,target=param", "oom:rank=0,op=20", "hang:rank=0,step=2")
    done = job(*faults(*specs), *case("hosts", "faults_on_ops"))
    assert [event.label for event in done.log.find("fault.injected")] == ["param", None, None]


@pytest.mark.faults_between_processes
def test_a_peer_that_dies_in_mid_transfer_leaves_the_survivor_stoppable(job):
    words = (*TWO, "--keep-survivors", *case("hosts", "killed_in_mid_transfer"))
    done = job(*words, status=128 + signal.SIGKILL)
    assert done.out == "stopped\n"
    assert "rank 0 exited" not in done.err
    assert [event.reason for event in done.log.find("rank.died")] == ["lost"]


def test_a_hang_ends_within_ten_seconds_but_a_busy_rank_is_waited_for(tmp_path):
    runs = {
        tmp_path / busy: start_forked(
            *TWO, "--log", tmp_path / busy, *case("hosts", "hung", busy, 30), **NO_WATCHDOG
        )
        for busy in ("sleeps", "computes")
    }
    for path, run in runs.items():
        with run:
            out, err = run.communicate()
        assert run.returncode == 0, err
        assert "--skip-after" in err
        log = npu.read_log(path)
        for rank in (0, 1):
            hung = log.find("call.collective", rank=rank)[-1]
            [raised] = log.find("host.raised", rank=rank)
            assert 5 <= (raised.wall_ns - hung.wall_ns) / 1e9 < 10
        by_the_programs_clock = list(map(float, out.split()))
        assert by_the_programs_clock == pytest.approx([1836, 1836], abs=5)


def test_the_launcher_acts_on_a_death_before_the_clock_skips_again(job):
    words = (
        "--skip-after",
        3,
        *faults("hang:rank=1,collective=2"),
        *case("hosts", "hung_by_a_fault"),
    )
    done = job(*TWO, *words, status=1, **NO_WATCHDOG)
    assert [(event.rank, event.code) for event in done.log.find("device.error")] == [(0, 507048)]


def test_real_time_never_skips(job):
    words = ("--real-time", *QUICK_SKIP, *case("hosts", "hung"))
    done = job(*TWO, *words, HCCL_EXEC_TIMEOUT="3", **NO_WATCHDOG)
    assert not done.log.find("time.skipped")
    assert min(map(float, done.out.split())) >= 3


@pytest.mark.faults_between_processes
def test_the_watchdog_aborts_the_process_and_every_rank_dumps_first(job, tmp_path):
    done = job(
        *(*TWO, *QUICK_SKIP, *case("hosts", "watchdog_timeout")),
        status=128 + signal.SIGABRT,
        TORCH_HCCL_ENABLE_MONITORING="1",
        TORCH_HCCL_DUMP_ON_TIMEOUT="1",
        TORCH_HCCL_TRACE_BUFFER_SIZE="8",
        TORCH_HCCL_DEBUG_INFO_TEMP_FILE=f"{tmp_path}/trace",
    )
    assert "Watchdog caught collective operation timeout" in done.err
    assert done.out == ""
    assert sorted(path.name for path in tmp_path.glob("trace*")) == ["trace0", "trace1"]


def test_the_backends_own_methods(job):
    done = job(*TWO, *case("hosts", "backend_methods"), TORCH_HCCL_TRACE_BUFFER_SIZE="50")
    assert len(done.log.find("comm.destroyed", reason="reinit")) == 2
    assert len(done.log.find("streams.rebuilt")) == 2


def test_blocking_wait_raises_the_timeout_and_a_rank_table_is_used(job, tmp_path):
    devices = [
        {"device_id": rank, "rank_id": rank, "device_ip": f"127.0.1.{rank}"} for rank in "01"
    ]
    servers = [{"server_id": device["rank_id"], "device": [device]} for device in devices]
    table = {"status": "completed", "version": "1.0", "server_count": "2", "server_list": servers}
    (tmp_path / "table.json").write_text(json.dumps(table))
    env = {"TORCH_HCCL_BLOCKING_WAIT": "1", "RANK_TABLE_FILE": str(tmp_path / "table.json")}
    done = job(*TWO, *QUICK_SKIP, *case("hosts", "blocking_wait"), **env)
    methods = {event.method for event in done.log.find("comm.created")}
    assert methods == {"createGlobalHcclComm", "createSubHcclComm"}
    assert "the rank table does not place ranks here" in done.err


def test_with_launch_blocking_the_faulting_op_itself_raises(job):
    words = (*faults("uce:rank=0,op=1"), *case("hosts", "launch_blocking"))
    assert job(*words, ASCEND_LAUNCH_BLOCKING="1").log.find("host.raised", call="launch")


def test_a_signal_interrupts_a_blocked_call(job):
    assert len(job(*TWO, *case("hosts", "interrupted")).log.find("call.abandon")) == 1


def test_two_ranks_cannot_share_a_device(job):
    assert not job(*TWO, *case("hosts", "same_device")).log.find("comm.created")


def test_after_a_stop_any_uncaught_exception_is_force_stop(job):
    done = job("--nproc", 1, *case("hosts", "uncaught_after_a_stop"), status=1)
    assert "RuntimeError: FORCE STOP." in done.err
    assert "KeyError: 'hidden'" not in done.err.partition("npu-async: ")[0]
    assert "KeyError" in done.log.find("program.end")[0].error
