import pytest

from npu_async.hccl.cost import REDUCTION, Level, Link, collective_cost, levels_of, stage_cost
from npu_async.hccl.lowering import Plan, Primitive
from npu_async.hccl.route import Route
from npu_async.hccl.topology import Topology
from npu_async.settings.chips import find_chip
from npu_async.settings.fold import Fold

A, B, N = 1e-5, 1e-10, 1e6
G = REDUCTION * B
MB, GB = 10**6, 10**9


def seconds(cost):
    return cost.duration / 1e9


def route(chip, ranks, world=None, fold=None, algorithms=None):
    topology = Topology(world or ranks[-1] + 1, find_chip(chip), None, None, fold)
    return Route(topology, algorithms or {}, ranks)


def call_seconds(on, kind, nbytes):
    """Return how long a call takes in which each rank has so many bytes, or so large a share."""
    primitive = Primitive(kind, "uint8", int(nbytes))
    if kind == "send":
        return seconds(on.message_cost(primitive))
    return seconds(on.collective_cost([Plan("", "", (primitive,))]))


def all_to_all(sends, receives=None):
    return Plan("", "", (Primitive("alltoall", "uint8"),), tuple(sends), tuple(receives or sends))


# Each row has the chip, the ranks, the call, a rank's bytes, the measured seconds, and by how
# many percent the model differs. docs/step-time.md quotes these.

# Ascend/msinsight 4e16fca1, test/st/level2, communication.json: the last rank to arrive.
PROFILE = [
    ("A2", range(2), "send", 8_388_608, 435e-6, +3),
    ("A2", range(2), "allgather", 220_233_216, 12.009e-3, -3),
    ("A2", range(2), "allgather", 155_582_464, 8.496e-3, -3),
    ("A2", range(2), "reduce_scatter", 440_466_432, 26.309e-3, +1),
    ("A2", range(2), "reduce_scatter", 311_164_928, 18.583e-3, +1),
    ("A2", range(2), "allreduce", 622_329_856, 34.563e-3, +1),
    ("A2", range(4), "allreduce", 8, 16.4e-6, 0),
    ("A2", range(4), "allgather", 96, 22.7e-6, -28),
    ("A2", range(1), "allreduce", 4, 2.55e-6, -2),
]
# gameofdimension/limulidae 19e59965 gives the whole buffer's size over the time.
LIMULIDAE = [
    ("A2", range(2), "allgather", GB / 2, 1 / 38, 0),
    ("A2", range(4), "allgather", GB / 4, 1 / 64, -16),
    ("A2", range(8), "allgather", GB / 8, 1 / 149, -2),
    ("A2", range(2), "allreduce", GB, 1 / 18, +1),
    ("A2", range(4), "allreduce", GB, 1 / 30, -15),
    ("A2", range(8), "allreduce", GB, 1 / 72, +1),
]
# HIXL's benchmark gives rates from one device to another.
HIXL = [
    ("A2", (0, 8), "send", GB, 1 / 22.6, 0),
    ("A3", (0, 2), "send", GB, 1 / 106, 0),
    ("A3", (0, 2), "send", GB, 1 / 124, +17),
]
# Horacehxw/msModeling 39df672b
MSMODELING = [
    ("A3", range(16), "allgather", 1.3 * MB, 177e-6, +3),
    ("A3", range(16), "allgather", 8.8 * MB, 679e-6, +5),
    ("A3", range(16), "allgather", 40 * MB, 3080e-6, -5),
    ("A3", range(16), "reduce_scatter", 1.3 * MB, 216e-6, -10),
    ("A3", range(16), "reduce_scatter", 8.8 * MB, 809e-6, -1),
    ("A3", range(16), "reduce_scatter", 40 * MB, 3665e-6, -10),
]


@pytest.mark.parametrize(
    ("chip", "ranks", "kind", "nbytes", "measured", "error"),
    [*PROFILE, *LIMULIDAE, *HIXL, *MSMODELING],
)
def test_the_model_against_what_was_measured(chip, ranks, kind, nbytes, measured, error):
    modelled = call_seconds(route(chip, ranks), kind, nbytes)
    assert round(100 * (modelled / measured - 1)) == error


@pytest.mark.parametrize(
    ("algorithm", "p", "kind", "expected"),
    [
        ("mesh", 8, "reduce_scatter", A + N * B / 8 + N * G / 8),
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
    level = Level(p, A, {Link.ROCE: B}, algorithm)
    assert seconds(stage_cost(kind, level, N)) == pytest.approx(expected)


def test_across_servers_an_all_reduce_has_three_stages_or_a_pipeline():
    local, ring = Level(8, A, {Link.MESH: B}, "mesh"), Level(4, 2 * A, {Link.ROCE: 2 * B}, "ring")
    stages = stage_cost("allreduce", local, N) + stage_cost("allreduce", ring, N / 8)
    assert seconds(collective_cost("allreduce", [local, ring], N)) == pytest.approx(seconds(stages))
    pipelined = collective_cost("allreduce", [local, ring._replace(algorithm="pipeline")], N)
    assert seconds(pipelined) == pytest.approx(7 * (2 * A + N / 32 * (2 * B + G)), rel=1e-4)


@pytest.mark.parametrize(
    ("chip", "ranks", "chosen", "expected"),
    [
        ("A2", range(8), {}, ["8 MESH mesh"]),
        ("A2", range(24), {}, ["8 MESH mesh", "3 ROCE NHR"]),
        ("A2", (0, 8), {1: "ring"}, ["2 ROCE ring"]),
        ("A3", (0, 1), {}, ["2 DIE mesh"]),
        ("A3", (1, 2), {}, ["2 SWITCH switch"]),
        ("A3", range(32), {}, ["16 SWITCH+DIE switch", "2 SWITCH H-D_R"]),
        ("A3", range(2304), {}, ["16 SWITCH+DIE switch", "48 SWITCH NHR", "3 ROCE ring"]),
    ],
)
def test_levels_follow_the_topology(chip, ranks, chosen, expected):
    topology = Topology(2304, find_chip(chip), None, None)
    described = [
        f"{level.nodes} {'+'.join(link.name for link in level.betas)} {level.algorithm}"
        for level in levels_of(topology.spread(ranks), topology.chip, chosen)
    ]
    assert described == expected


@pytest.mark.parametrize("size", [16, 1024, 16_384])
@pytest.mark.parametrize("kind", ["allgather", "reduce_scatter", "allreduce"])
def test_a_large_collective_stays_near_what_its_links_can_carry(kind, size):
    passes, nbytes = (2, GB) if kind == "allreduce" else (1, GB / size)
    whole = call_seconds(route("A2", range(size)), kind, nbytes)
    on_a_mesh = passes / (8 * 19)
    assert on_a_mesh < whole < 2.2 * on_a_mesh
    servers = size // 8
    one_in_each_server = route("A2", range(0, size, 8))
    strided = call_seconds(one_in_each_server, kind, GB if kind == "allreduce" else GB / servers)
    through_one_port = passes * (servers - 1) / servers / 22.6
    assert through_one_port < strided < 1.2 * through_one_port


@pytest.mark.parametrize("chip", ["A2", "A3"])
def test_a_barrier_of_the_largest_job_takes_under_a_millisecond(chip):
    assert call_seconds(route(chip, range(16_384)), "allreduce", 4) < 1e-3


@pytest.mark.parametrize(
    ("chip", "size", "expected"),
    [
        ("A2", 8, 1 / 19),  # All pairs run at once.
        ("A2", 32, 24 / 22.6),  # A port carries only what leaves the server.
        ("A3", 2, 1 / 157),
        ("A3", 32, 30 / 106),
        ("A3", 1024, 768 / 22.6),  # The second pod has 256 ranks.
    ],
)
def test_an_all_to_all_takes_as_long_as_its_busiest_link(chip, size, expected):
    cost = route(chip, range(size)).collective_cost([all_to_all([GB] * size)] * size)
    assert seconds(cost) == pytest.approx(expected, rel=0.01)


def test_an_all_to_all_waits_for_the_rank_that_receives_most():
    senders = [all_to_all([GB] + [0] * 15, [0] * 16)] * 15
    plans = [all_to_all([GB] + [0] * 15, [GB] * 16), *senders]
    cost = route("A2", range(16)).collective_cost(plans)
    assert seconds(cost) == pytest.approx(8 / 22.6, rel=0.01)


def test_a_folded_job_has_the_costs_of_the_whole_one():
    fold, plan = Fold(nodes=8, per_node=8), all_to_all([MB] * 64)
    folded, whole = route("A2", range(64), fold=fold), route("A2", range(64))
    assert folded.collective_cost([plan] * len(fold.real)) == whole.collective_cost([plan] * 64)
    assert call_seconds(folded, "allgather", MB) == call_seconds(whole, "allgather", MB)
