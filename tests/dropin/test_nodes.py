"""Each node is a server, and nothing leaves a machine unasked."""

import subprocess

import pytest
from jobs import NPU_ASYNC, case, replayed, start_forked
from nodes import can_make_namespaces, free_port, one_node, two_nodes
from support import ROOT

from npu_async.events.base import RunSettings
from npu_async.hccl import cost
from npu_async.hccl.topology import open_ended

pytestmark = pytest.mark.slow


def ip_counter(node, name):
    """Return one of the counters that a node's kernel keeps of IP packets."""
    lines = subprocess.check_output([*node.enter, "cat", "/proc/net/snmp"], text=True)
    names, counts = (line.split() for line in lines.splitlines() if line.startswith("Ip:"))
    return int(counts[names.index(name)])


def on_two_agents(tmp_path, program):
    """Run ranks 0 and 1 on one node and rank 2 on another. Return their output and the log."""
    hub, master = f"127.0.0.1:{free_port()}", f"--master-port={free_port()}"
    roles = ("--listen", hub, "--log", tmp_path / "log"), ("--join", hub)
    torchrun = "--timeout", 200, "--", "torchrun", "--nnodes=2", "--master-addr=127.0.0.1", master
    runs = [
        start_forked(
            *role, *torchrun, f"--node-rank={node}", f"--nproc-per-node={2 - node}", *program
        )
        for node, role in enumerate(roles)
    ]
    return "".join(run.communicate()[0] for run in runs), replayed(tmp_path / "log")


def test_ranks_on_other_nodes_have_the_limits_of_other_servers(tmp_path, job):
    program = case("launched", "large_then_uneven")
    together = job("--nproc", 3, *program)
    out, apart = on_two_agents(tmp_path, program)
    assert together.out.splitlines() == ["gathered"] * 3
    assert out.splitlines() == ["refused: the same number of ranks on each server"] * 3
    assert len({event.node for event in apart.find("process.start")}) == 2


def test_a_collective_between_nodes_takes_the_time_of_their_network():
    topology = open_ended(RunSettings(0, "A2", 0, "paced", {}))
    topology.place({0: "a", 1: "a", 2: "b"})

    def duration(*ranks):
        levels = cost.levels_of(topology.spread(ranks), topology.chip, {})
        return cost.collective_cost("allreduce", levels, 1 << 20).duration

    assert duration(0, 2) == duration(1, 2) > duration(0, 1)


@pytest.mark.skipif(not can_make_namespaces(), reason="it needs network namespaces")
def test_the_emulator_sends_nothing_outside_loopback(tmp_path, monkeypatch):
    for name in ("RES_OPTIONS", "TORCH_CPP_LOG_LEVEL"):
        monkeypatch.delenv(name)
    (resolver := tmp_path / "resolv.conf").write_text("nameserver 10.0.0.2\noptions timeout:1\n")
    with two_nodes() as (node, other):
        node.run("ip route add default via 10.0.0.2")
        binds = 'mount --bind "$0" /etc/resolv.conf && exec "$@"'
        inside = (*node.enter, "unshare", "--mount", "sh", "-c", binds, resolver)

        def packets_after(*words):
            subprocess.run([*inside, *map(str, words)], check=True, capture_output=True)
            return ip_counter(other, "InReceives")

        tool = NPU_ASYNC, "run", "--nproc", 2
        assert packets_after(*tool, ROOT / "docs/examples/train.py") == 0
        assert packets_after(*tool, *case("launched", "large_then_uneven")) == 0
        assert packets_after(*tool, *case("launched", "look_up_a_name")) > 0  # its own still go out


@pytest.mark.skipif(not can_make_namespaces(), reason="it needs network namespaces")
def test_the_ray_example_tries_no_address_outside_loopback():
    example = ROOT / "docs/examples/ray_train.py"
    with one_node() as node:
        env = {"RAY_worker_niceness": "0", "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.3"}
        with start_forked("--timeout", 200, example, node=node, **env) as run:
            out, err = run.communicate()
        unroutable = ip_counter(node, "OutNoRoutes")
    assert "final loss" in out, err
    assert unroutable == 0  # the node has no route but loopback's
