"""The predicted step in the report and in the trace."""

import io
import json

from made_up_jobs import MS, Job, pipeline
from report_logs import HOSTILE, UCE, reported

from npu_async.analysis import step_trace
from npu_async.analysis.trace import write_trace


def predicted_slices(log):
    """Return the slices of a trace's predicted processes, by the names of process and track."""
    write_trace(log, file := io.StringIO())
    records = json.loads(file.getvalue())["traceEvents"]
    names = {(r["pid"], r.get("tid")): r["args"]["name"] for r in records if r["ph"] == "M"}
    tracks = {}
    for record in records:
        if record["ph"] == "X" and record["cat"].startswith("predicted"):
            place = names[record["pid"], None], names[record["pid"], record["tid"]]
            tracks.setdefault(place, []).append(record)
    return tracks


def test_the_trace_has_each_ranks_predicted_step_in_a_process_of_its_own(tmp_path):
    tracks = predicted_slices(Job(2).train(pipeline(2, 3)).write(tmp_path / "log"))
    [step] = tracks["predicted step of rank 1", "step"]
    assert round(step["args"]["shares"]["idle"], 2) == 0.25
    kernels = tracks["predicted step of rank 1", "compute, stream 0"]
    assert [round(kernel["dur"] * 1000 / MS) for kernel in kernels] == [100, 100, 300, 200, 200]
    works = tracks["predicted step of rank 0", "group 0, stream 1"]
    assert {work["name"] for work in works} >= {"send", "recv", "recv, waiting for peers"}
    assert ("predicted step of rank 0", "host") in tracks
    assert not predicted_slices(UCE)


def test_a_long_step_keeps_the_page_and_the_trace_small(tmp_path, monkeypatch):
    monkeypatch.setattr(step_trace, "MAX_SLICES", 100)
    log = Job(2).train(pipeline(2, 100, 1, 2)).write(tmp_path / "log")
    tracks = predicted_slices(log)
    assert sum(map(len, tracks.values())) <= 100 + len(tracks)
    kernels = tracks["predicted step of rank 0", "compute, stream 0"]
    assert sum(kernel["args"]["covered_ns"] for kernel in kernels) == 300 * MS
    section = reported(log)[0].partition('<div id="step">')[2].partition("<h2>")[0]
    assert 0 < len(section) < 30_000


def test_the_page_keeps_a_groups_name_as_text_and_says_why_a_plan_has_no_step(tmp_path):
    job = Job(2)
    for rank in job.ranks:
        rank.join(range(2), HOSTILE)
    job.train(lambda rank: rank.call("all_reduce", 1 << 20, group=HOSTILE))
    section = reported(job.write(tmp_path / "log"))[0].partition("Predicted step")[2]
    assert "group &lt;/script&gt;&lt;img" in section.partition("<h2>")[0]
    assert "<img" not in section
    page = reported(Job(1).write(tmp_path / "log"))[0]
    assert "Step: no prediction, since no torch optimizer made two steps." in page
    assert "Predicted step" not in reported(UCE)[0]
