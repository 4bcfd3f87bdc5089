"""Files that a release wrote, in `released/`, open whole.

Those in `released/45db985/` are from that commit, and the others from 0891323.
"""

import json

import pytest
import torch
from support import TESTS

import npu_async as npu
from npu_async.cli import views
from npu_async.testing import golden

RELEASED = TESTS / "released"
# By log: the verdict, the culprits, and the report's headline.
VERDICTS = {
    "connect_timeout": ("late", (1,), "late, rank 1"),
    "retry_failed_in_a_step": ("device-fault", (0,), "device-fault, rank 0"),
    "uce_recovery": ("device-fault", (1,), "device-fault, rank 1: back in service"),
    "45db985/async_recovery": ("device-fault", (1,), "device-fault, rank 1: back in service"),
    "45db985/script_recovery": ("device-fault", (1,), "device-fault, rank 1: back in service"),
    "45db985/script_corrupted": ("corrupted", (1,), "corrupted, rank 1"),
    "45db985/unsafe_data": ("device-fault", (0,), "device-fault, rank 0"),
}


def log_path(name):
    return RELEASED / f"{name}.jsonl"


def test_every_released_log_has_its_verdict_here():
    assert sorted(RELEASED.rglob("*.jsonl")) == sorted(map(log_path, VERDICTS))


@pytest.mark.parametrize("name", VERDICTS)
def test_every_event_is_read_with_all_its_fields(name):
    lines = [json.loads(line) for line in log_path(name).read_text().splitlines()]
    lines[0]["settings"].pop("revision", None)
    log = npu.read_log(log_path(name))
    assert log[0].format == 1
    assert log[0].version == "0.1.0"
    for line, event in zip(lines, log, strict=True):
        read = json.loads(json.dumps(event.to_dict()))
        assert {key: read.get(key, []) for key in line} == line


@pytest.mark.parametrize("name", VERDICTS)
def test_explain_and_the_report_give_the_verdict(name, tmp_path):
    verdict, culprits, headline = VERDICTS[name]
    explanation = npu.explain(log_path(name))
    assert explanation.verdict == verdict
    assert explanation.culprits == culprits
    views.report(log_path(name), tmp_path / "page.html")
    assert f"<h1>{headline}</h1>" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize("name", VERDICTS)
def test_the_trace_has_each_fault_and_error_on_its_rank(name, tmp_path):
    names = ("fault.injected", "device.error", "host.raised", "call.damage_kept")
    views.trace(log_path(name), tmp_path / "trace.json")
    records = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    drawn = [(record["name"], record["pid"] - 1) for record in records if record["name"] in names]
    logged = [(event.event, event.rank) for event in npu.read_log(log_path(name)).find(*names)]
    assert drawn == logged != []


def test_damage_that_an_earlier_release_found_becomes_a_check_of_today():
    log = npu.read_log(log_path("45db985/script_corrupted"))
    [damaged] = log.find("run.close")[0].checks.damaged
    assert damaged.rank == 1
    assert damaged.tensor == "module.2.weight"
    assert damaged.file is None
    assert npu.explain(log).checked == ()


def test_uncertain_damage_is_dropped_if_the_rank_ends_as_its_replica(tmp_path):
    text = log_path("45db985/script_corrupted").read_text()
    lines = [json.loads(line) for line in text.splitlines()]
    first, second = (line for line in lines if line.get("moment") == "end")
    first["checksums"] = second["checksums"]
    (tmp_path / "log").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    assert npu.explain(tmp_path / "log").verdict == "ok"


def test_a_use_of_unsafe_data_is_found_although_only_the_text_said_so():
    [advice] = npu.explain(log_path("45db985/unsafe_data")).advice
    assert "was used before anything was copied into it" in advice


def test_a_golden_log_of_an_earlier_release_says_so_only_if_it_differs():
    path = log_path("45db985/async_recovery")
    assert golden.difference(npu.read_log(path), path) is None
    other_run = npu.read_log(log_path("uce_recovery"))
    assert "from an earlier release, 0.1.0" in golden.difference(other_run, path)
    todays = TESTS / "golden/uce_recovery.jsonl"
    assert "earlier release" not in golden.difference(npu.read_log(path), todays)


@pytest.mark.parametrize("name", ["45db985/script_recovery", "45db985/script_corrupted"])
def test_the_outcomes_of_a_script_replay(name):
    result = npu.replay(log_path(name))
    assert result.difference is None
    assert result.events > result.inputs > 0


@pytest.mark.parametrize(
    "name", ["connect_timeout", "45db985/async_recovery", "45db985/unsafe_data"]
)
def test_a_log_replays_if_no_rule_that_it_needs_has_changed(name):
    path = RELEASED / f"{name}.jsonl"
    result = npu.replay(path)
    assert result.difference is None
    assert result.events == len(npu.read_log(path))


@pytest.mark.parametrize(
    ("name", "logged"),
    [("retry_failed_in_a_step", "fault.injected"), ("uce_recovery", "work.blocked")],
)
def test_a_log_that_a_corrected_rule_makes_differ_says_how_to_record_it_anew(name, logged):
    difference = npu.replay(log_path(name)).difference
    assert f"the log has {logged} where the replay gives kernel.ended" in difference
    assert "from an earlier release, 0.1.0" in difference
    assert "To record it anew, run the same program" in difference


def test_a_scenario_of_a_release_loads():
    assert list(map(str, npu.load_scenario(RELEASED / "scenario.toml"))) == [
        "uce:rank=1,step=2,target=param",
        "link:rank=0,peer=2,collective=6,seconds=0.05",
    ]


async def test_a_checkpoint_of_a_release_loads(single):
    async with single() as (rank, _):
        rank.device.allow_internal_format = True
        saved = await rank.device.load(RELEASED / "checkpoint.pt")
        values = torch.arange(24.0).view(4, 6)
        assert saved["plain"].tolist() == values.tolist()
        assert saved["step"] == 7
        assert saved["row"].data_ptr() == saved["plain"][1].data_ptr()
        assert saved["weight"].tolist() == values.tolist()
        assert rank.device.format_of(saved["weight"]) is npu.Format.FRACTAL_NZ
