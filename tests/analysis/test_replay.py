import json

import pytest
from support import TESTS

import npu_async as npu
from npu_async.events.inputs import Input
from npu_async.hccl import cost

GOLDEN = TESTS / "golden" / "kill_and_respawn.jsonl"


@pytest.fixture
def lines():
    """Give the golden log as a list of dicts, for a test to edit."""
    return [json.loads(line) for line in GOLDEN.read_text().splitlines()]


@pytest.fixture
def replay(tmp_path):
    """Give a function that writes such a list as a log, and replays it."""

    def replay_lines(lines):
        path = tmp_path / "edited.jsonl"
        path.write_text("".join(json.dumps(line) + "\n" for line in lines))
        return npu.replay(path)

    return replay_lines


def derived_events():
    return [event for event in npu.read_log(GOLDEN)[1:] if not isinstance(event, Input)]


def test_deleting_any_derived_event_is_noticed_and_named(lines, replay):
    for event in derived_events():
        result = replay(lines[: event.seq] + lines[event.seq + 1 :])
        assert not result.matches
        assert event.event in result.difference.splitlines()[0]


@pytest.mark.parametrize("field", ["t_ns", "cause", "rank"])
def test_changing_any_derived_event_is_noticed_and_named(lines, replay, field):
    for event in derived_events():
        edited = [dict(line) for line in lines]
        edited[event.seq][field] = edited[event.seq].get(field, 0) + 1
        headline = replay(edited).difference.splitlines()[0]
        assert headline.endswith(
            f":{event.seq + 1}: {event.event} (seq {event.seq}) differs in {field}"
        )


def test_an_event_that_the_runtime_would_not_give_is_noticed(lines, replay):
    assert "does not give run.end" in replay([*lines, lines[-1]]).difference


def test_a_changed_input_changes_what_follows(lines, replay):
    lines[1]["spec"] = "kill:rank=1,collective=2"
    assert "fault.injected" in replay(lines).difference


def test_a_changed_runtime_no_longer_matches(monkeypatch):
    monkeypatch.setattr(cost, "HCCS_LATENCY", 11e-6)
    assert "the log has work.ended where" in npu.replay(GOLDEN).difference


def test_measured_times_are_not_compared(lines, replay):
    assert replay([{**line, "wall_ns": 5} for line in lines]).matches


def test_every_prefix_of_an_unfinished_log_replays(lines, replay):
    closing = next(line["seq"] for line in lines if line["event"] == "run.close")
    assert all(replay(lines[:end]).events == end for end in range(1, closing + 1))


@pytest.mark.parametrize(
    ("event", "change", "message"),
    [
        ("call.collective", {"rank": 99}, "cannot replay call.collective"),
        ("call.collective", {"group": "other"}, "cannot replay call.collective"),
        ("call.wait_work", {"target": 99}, "cannot replay call.wait_work"),
        ("fault.armed", {"spec": "oops"}, ":2: cannot replay fault.armed.*unknown kind"),
    ],
)
def test_an_input_that_makes_no_sense_is_bad_input(lines, replay, event, change, message):
    next(line for line in lines if line["event"] == event).update(change)
    with pytest.raises(npu.InputError, match=message):
        replay(lines)


def test_a_log_cannot_ask_for_too_many_ranks(lines, replay):
    lines[0]["settings"]["ranks"] = 10**9
    with pytest.raises(npu.InputError, match=r":1: .*from 1 to 16384"):
        replay(lines)
