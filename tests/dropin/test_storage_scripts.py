"""Checkpoints, shared tensors and RPC between real processes."""

import re
import signal

import pytest
import torch
from jobs import case, faults
from sharing import shared_files
from support import ROOT
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

pytestmark = pytest.mark.slow


def test_a_sharded_checkpoint_goes_from_four_ranks_to_two_and_to_plain_torch(job, tmp_path):
    done = job("--nproc", 4, *case("resharding", "four_to_two", tmp_path / "shards"))
    assert done.out.split().count("loaded") == 2
    dcp_to_torch_save(tmp_path / "shards", tmp_path / "whole")
    assert torch.load(tmp_path / "whole")["cast"].tolist() == [[4] * 3] * 4


def test_queues_carry_tensors_and_leave_nothing_behind(job):
    done = job(*case("sharing", "through_queues"))
    files = set(re.findall(r"npu_async-\w+", done.out))
    assert len(files) == 2  # this producer's and the killed one's
    assert not files & shared_files("[0-9]*")
    assert len(done.log.find("call.open_shared", rank=1)) == 10_001
    assert sorted(event.rank for event in done.log.find("rank.died")) == [2, 3]
    assert "terminated before all shared NPU tensors released" in done.err


def test_spawn_arguments_carry_tensors_and_events(job):
    done = job(*case("sharing", "spawn_arguments"))
    assert {event.rank for event in done.log.find("call.record_event")} == {0, 1}
    assert not done.log.find("notice", "rank.died")


@pytest.mark.faults_between_processes
def test_a_consumer_waits_for_the_producers_stream_and_reads_its_damage(job):
    spec = faults("uce:rank=0,step=1,target=shared")
    done = job("--nproc", 2, *spec, *case("sharing", "events_and_faults"))
    assert len(done.log.find("ipc.event_reached", rank=2)) == 2


@pytest.mark.faults_between_processes
def test_a_killed_rpc_peer_gives_an_error(job, tmp_path):
    words = ("--nproc", 2, "--keep-survivors", *case("remote_calls", "killed_peer", tmp_path))
    done = job(*words, status=128 + signal.SIGKILL)
    assert done.out.endswith("done\n"), done.err


@pytest.mark.faults_between_processes
def test_rpc_with_device_maps_and_a_stopped_device(job, tmp_path):
    done = job("--nproc", 2, *case("remote_calls", "everything", tmp_path))
    received = done.log.find("call.rpc_receive", rank=1)
    first = next(message for message in received if len(message.devices) > 1)
    assert first.devices == ("npu:3", "npu:3", "npu:2", "cpu")


def test_the_examples_of_the_manual(job, tmp_path):
    done = job(*faults("uce:rank=0,op=2,target=shared"), ROOT / "docs/examples/share.py")
    assert f"```text\n{done.out}```" in (ROOT / "docs/storage.md").read_text()
    page = (ROOT / "docs/rpc.md").read_text()
    script, with_async_api = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert with_async_api == (ROOT / "docs/examples/remote_call.py").read_text()
    (tmp_path / "script.py").write_text(script)
    out = job("--nproc", 2, tmp_path / "script.py").out
    # On some versions torch's own RPC start-up first prints a line of gloo's for each rank.
    assert out.split("\n", out.count("[Gloo]"))[-1] == "tensor([2., 2.], device='npu:0')\n"
