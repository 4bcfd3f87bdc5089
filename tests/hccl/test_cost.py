import pytest

from npu_async.hccl.cost import GAMMA, Level, collective_seconds, levels_of, stage_seconds
from npu_async.hccl.topology import Topology
from npu_async.settings.chips import find_chip

A, B, G, N = 1e-5, 1e-10, GAMMA, 1e6


@pytest.mark.parametrize(
    ("algorithm", "p", "kind", "expected"),
    [
        ("mesh", 8, "reduce_scatter", A + N * B / 8 + 7 / 8 * N * G),
        ("mesh", 8, "broadcast", 2 * A + 2 * N * B / 8),
        ("ring", 5, "allgather", 4 * A + 0.8 * N * B),
        ("ring", 5, "allreduce", 8 * A + 1.6 * N * B + 0.8 * N * G),
        ("ring", 5, "broadcast", 4 * (A + N * B)),
        ("ring", 5, "reduce", 4 * (A + N * B + N * G)),
        ("H-D_R", 4, "allreduce", 4 * A + 1.5 * N * B + 0.75 * N * G),
        ("H-D_R", 5, "allreduce", 6 * A + 3.5 * N * B + 1.75 * N * G),
        ("H-D_R", 5, "reduce", 5 * A + 2.5 * N * B + 1.75 * N * G),
        ("H-D_R", 5, "broadcast", 3 * (A + N * B)),
        ("NHR", 5, "broadcast", 6 * A + 1.6 * N * B),
        ("NB", 5, "scatter", 3 * A + 0.8 * N * B),
    ],
)
def test_the_documented_formulas(algorithm, p, kind, expected):
    assert stage_seconds(kind, Level(p, A, B, algorithm), N) == pytest.approx(expected)


def test_across_servers_an_all_reduce_has_three_stages_or_a_pipeline():
    local, ring = Level(8, A, B, "mesh"), Level(4, 2 * A, 2 * B, "ring")
    stages = stage_seconds("allreduce", local, N) + stage_seconds("allreduce", ring, N / 8)
    assert collective_seconds("allreduce", [local, ring], N) == pytest.approx(stages)
    pipelined = collective_seconds("allreduce", [local, ring._replace(algorithm="pipeline")], N)
    assert pipelined == pytest.approx(2 * 7 * (A + N / 32 * B))


@pytest.mark.parametrize(
    ("chip", "ranks", "chosen", "expected"),
    [
        ("A2", range(8), {}, [(8, 28, "mesh")]),
        ("A2", range(24), {}, [(8, 28, "mesh"), (3, 25, "NHR")]),
        ("A2", (0, 8), {1: "ring"}, [(2, 25, "ring")]),
        ("A3", range(32), {}, [(16, 196, "mesh"), (2, 196, "H-D_R")]),
        ("A3", range(2304), {}, [(16, 196, "mesh"), (48, 196, "NHR"), (3, 25, "ring")]),
    ],
)
def test_levels_follow_the_topology(chip, ranks, chosen, expected):
    topology = Topology(2304, find_chip(chip), None, None)
    levels = levels_of(topology.spread(ranks), topology.chip, chosen)
    assert [(lv.nodes, round(1e-9 / lv.beta), lv.algorithm) for lv in levels] == expected
