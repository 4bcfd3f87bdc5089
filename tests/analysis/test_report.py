"""`report` and `trace`. The browser tests need `chromium` on PATH."""

import io
import json
import os
import re
import shutil
import tracemalloc
from collections import Counter, defaultdict
from dataclasses import dataclass

import pytest
from playwright.sync_api import expect, sync_playwright
from support import ROOT, TESTS, command, python

import npu_async as npu
from npu_async.analysis.latency import recovery_latencies
from npu_async.analysis.report import timeline
from npu_async.analysis.report.latencies import Histogram, Latencies
from npu_async.analysis.report.page import write_report
from npu_async.analysis.report.tracks import Tracks
from npu_async.analysis.trace import write_trace
from npu_async.cli import views
from npu_async.events import derived, inputs

GOLDEN = TESTS / "golden"
LINK = GOLDEN / "link_then_device_timeout.jsonl"
UCE = GOLDEN / "uce_recovery.jsonl"
HOSTILE = "</script><img src=x onerror=window.hacked=1><!--<script>$data&amp;\"'\u2028"
both_commands = pytest.mark.parametrize("view", [views.report, views.trace])


@dataclass
class Said:
    verdict: str = "device-fault"
    culprits: tuple = ()
    recovered: bool = False

    def lines(self):
        return [self.verdict]


def write_log(path, events):
    start = json.loads(LINK.read_text().partition("\n")[0])
    with path.open("w") as file:
        for seq, event in enumerate([start, *events]):
            print(json.dumps({**event, "seq": seq}), file=file)
    return path


def event(name, t_ns, rank=0, /, **fields):
    return {"event": name, "t_ns": t_ns, "rank": rank, "attempt": 0, "device": 0, **fields}


def launch(t_ns, op, rank=0, **fields):
    fields = {"name": f"k{op}", "tensors": [], "duration_ns": 1001, "stream": 0, **fields}
    return event("call.launch", t_ns, rank, op=op, **fields)


def ended(t_ns, op, rank=0, state="completed"):
    latencies = {"latency_ns": 1001, "wall_latency_ns": 7}
    return event("kernel.ended", t_ns, rank, op=op, state=state, stream=0, **latencies)


def fault(t_ns, rank=0, spec="uce"):
    return event("fault.injected", t_ns, rank, fault=0, kind="uce", spec=spec)


def training(ranks, steps, faulty=0):
    """Back-to-back kernels, with a fault halfway."""
    for step in range(steps):
        if step == steps // 2:
            yield fault(step * 1001, faulty)
        yield from (launch(step * 1001, step, rank) for rank in range(ranks))
        yield from (ended((step + 1) * 1001, step, rank) for rank in range(ranks))


def reported(log, explanation=None):
    """The page, its items by the rank that owns them, and the summary."""
    summary = write_report(log, explanation or Said(), file := io.StringIO())
    page = file.getvalue()
    data = json.loads(re.search(r'application/json">(.*?)</script>', page, re.DOTALL)[1])
    owners = {lane["id"]: lane["owner"] for lane in data["lanes"]}
    items = defaultdict(list)
    for lane, *item in data["items"]:
        items[owners[lane]].append(item)
    return page, items, summary


def imported(log):
    """The trace's slices and arrows, under the rules of Perfetto's JSON importer."""
    write_trace(log, file := io.StringIO())
    records = json.loads(file.getvalue())["traceEvents"]
    names = {(r["pid"], r.get("tid")): r["args"]["name"] for r in records if r["ph"] == "M"}
    tids = [tid for _, tid in names if tid is not None]
    assert len(set(tids)) == len(tids)
    assert not set(tids) & {0, *(pid for pid, _ in names)}
    timed = [record for record in records if record["ph"] != "M"]
    for record in timed:
        record["ts"], record["dur"] = int(record["ts"] * 1000), int(record.get("dur", 0) * 1000)
    stacks, starts, slices, arrows = defaultdict(list), {}, [], []
    for record in sorted(timed, key=lambda record: (record["ts"], -record["dur"])):
        stack = stacks[record["tid"]]
        if record["ph"] == "s":
            assert starts.setdefault(record["id"], stack[-1]) is stack[-1]
        elif record["ph"] == "f":
            assert record["bp"] == "e"
            arrows.append((starts.pop(record["id"])["args"]["seq"], stack[-1]["args"]["seq"]))
        else:
            record["end"] = record["ts"] + record["dur"]
            record["track"] = names[record["pid"], None], names[record["pid"], record["tid"]]
            while stack and stack[-1]["end"] <= record["ts"] and stack[-1]["ts"] != record["end"]:
                stack.pop()
            assert not stack or record["end"] <= stack[-1]["end"], "slices must nest"
            stack.append(record)
            assert len(stack) < 255
            slices.append(record)
    assert not starts
    return slices, arrows


def check_trace(log):
    slices, arrows = imported(log)
    events = npu.read_log(log)
    caused = [(e.cause, e.seq) for e in events if not e._routine and e.cause is not None]
    assert sorted(arrows) == sorted(caused)
    ends = {each["args"].get("seq"): each["end"] for each in slices}
    assert all(ends[e.seq] == e.t_ns for e in events.find("kernel.ended", "work.ended"))
    return slices


@pytest.mark.parametrize("log", sorted(GOLDEN.glob("*.jsonl")), ids=lambda path: path.stem)
def test_a_trace_nests_its_slices_and_binds_each_arrow_to_its_two_events(log):
    check_trace(log)


def test_a_hang_is_one_long_slice_on_the_waiting_stream():
    [hang] = [each for each in check_trace(LINK) if each["cat"] == "work" and each["dur"] > 1e9]
    assert (hang["name"], hang["dur"]) == ("all_reduce (failed)", 1836 * 10**9)
    assert hang["track"] == ("rank 2", "npu:2 stream 1")


def test_adjacent_slices_and_a_pile_of_failures_survive_the_import(tmp_path):
    calls = [launch(10**7, op) for op in range(2000, 2600)]
    failures = [ended(10**7, op, state="failed") for op in range(2000, 2600)]
    log = write_log(tmp_path / "log", [*training(1, 2000), *calls, *failures])
    assert Counter(each["dur"] for each in check_trace(log)) == {1001: 2000, 0: 602}


def test_what_a_killed_run_left_running_is_drawn_to_the_end(tmp_path):
    events = [launch(0, 1), launch(0, 2), launch(0, 3), launch(0, 4), ended(1001, 2), fault(9000)]
    slices, _ = imported(write_log(tmp_path / "log", events))
    spans = [(each["name"], each["ts"], each["end"]) for each in slices if each["dur"]]
    assert spans == [("k2", 0, 1001), ("k3 (unfinished)", 1001, 9000)]


@pytest.mark.slow
def test_both_show_a_job_of_real_processes(job, tmp_path):
    spec = "uce:rank=1,step=3,target=param"
    job("--nproc", 2, "--fault", spec, ROOT / "docs/examples/train.py")
    [log] = tmp_path.glob("*.jsonl")
    assert any(re.fullmatch(r"\d+ ops", each["name"]) for each in check_trace(log))
    views.report(log, tmp_path / "page.html")
    assert "<h1>device-fault, rank 1: recovered</h1>" in (tmp_path / "page.html").read_text()
    fields = [item[-1] for item in reported(log)[1]["rank 1"]]
    assert any("train.py:" in each.get("source", "") for each in fields)


def test_percentiles_are_by_nearest_rank():
    values = Histogram()
    for value in range(1, 201):
        values.add(value * 1_000_001)
    found = [values.least, *map(values.percentile, (50, 90, 99)), values.greatest]
    assert found == [1_000_001, 100_000_000, 180_000_000, 198_000_000, 200_000_200]


def test_the_recovery_stages_agree_with_the_demos_table():
    log, latencies = npu.read_log(UCE), Latencies()
    for each in log:
        latencies.observe(each)
    [(_, stages)] = latencies.faults
    rows = recovery_latencies(log)
    assert len(rows) == len(stages) == 5
    for row in rows:
        bound = "least" if row.stage == "detection" else "greatest"
        assert getattr(stages[row.stage].emulated, bound) == row.emulated_ns
        assert getattr(stages[row.stage].measured, bound) == row.wall_ns


def test_many_ranks_are_folded_but_for_the_faulty_and_the_culprits(tmp_path):
    stops = [event("device.stopped", 9000, rank, result=0) for rank in range(100)]
    log = write_log(tmp_path / "log", [*training(100, 4, faulty=77), *stops])
    page, items, summary = reported(log, Said(culprits=(50,)))
    assert set(items) == {"job", "rank 0", "rank 1", "rank 50", "rank 77", "96 more"}
    assert summary.folded_ranks == 96
    assert "ranks 2-49,51-76,78-99" in page
    assert "<td>device.stopped</td><td>96</td>" in page
    assert f"npu-async trace {log}" in page
    assert "npu-async trace" not in reported(UCE)[0]


@pytest.mark.slow
def test_a_longer_log_needs_no_more_memory_and_keeps_detail_at_the_fault(tmp_path, monkeypatch):
    monkeypatch.setattr(timeline, "_DETAILED_OPS", 200)
    monkeypatch.setattr(timeline, "_MERGED_BARS", 200)
    peaks = []
    for steps in (600, 3000):
        log = write_log(tmp_path / "log", training(1, steps))
        tracemalloc.start()
        with open(os.devnull, "w") as nowhere:
            write_trace(log, nowhere)
        _, items, summary = reported(log)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]
    names = [name for _, _, kind, name, _ in items["rank 0"] if kind == "kernel"]
    assert {"k0", "k1499", "k1500", "k2999"} <= set(names)
    assert (len(names) + summary.merged_ops, summary.items_left_out) == (3000, 0)
    assert len(items["rank 0"]) < 500


def test_a_flood_of_errors_neither_swells_the_page_nor_hides_a_fault(tmp_path):
    errors = [event("host.raised", t, call="x", error="<" * 2000) for t in range(2000)]
    page, items, summary = reported(write_log(tmp_path / "log", [*errors, fault(5000)]))
    assert len(page) < 2_100_000
    assert items["rank 0"][-1][3] == "fault.injected"
    assert f"{summary.items_left_out:,} items did not fit" in page


@both_commands
@pytest.mark.parametrize(
    ("log", "output", "problem"),
    [
        ("good", "good", "the log itself"),
        ("good", "link", "the log itself"),
        ("good", "missing/out", "cannot be written: No such file"),
        ("good", "good/out", "cannot be written: Not a directory"),
        ("good", "pipe", "cannot be written: not a regular file"),
        ("pipe", "old", "has to be read more than once"),
        ("missing", "old", "missing: No such file"),
        ("damaged", "old", "damaged:3: "),
        ("endless", "old", "endless:2: `t_ns` or `rank` is out of range"),
    ],
)
def test_bad_input_is_refused_and_no_file_changes(view, log, output, problem, tmp_path):
    def files():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.iterdir()}

    (tmp_path / "link").symlink_to(write_log(tmp_path / "good", [fault(1)]))
    write_log(tmp_path / "damaged", [fault(1), {"event": "unheard of"}])
    write_log(tmp_path / "endless", [event("notice", 10**30, text="")])
    (tmp_path / "old").write_text("precious")
    os.mkfifo(tmp_path / "pipe")
    before = files()
    with pytest.raises(npu.InputError, match=problem):
        view(tmp_path / log, tmp_path / output)
    assert files() == before


@both_commands
def test_a_cut_log_is_drawn_with_one_warning(view, tmp_path, capsys):
    (tmp_path / "log").write_bytes(LINK.read_bytes()[:-20])
    view(tmp_path / "log", tmp_path / "out", as_json=True)
    out, err = capsys.readouterr()
    assert json.loads(out)["events"] == len(npu.read_log(LINK)) - 1
    assert err.count("the last line is cut short") == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["report", "trace"])
def test_the_command_needs_no_torch_and_exits_with_2_on_bad_input(name, tmp_path):
    code = "import sys; sys.modules['torch'] = None; from npu_async.cli.main import main; main()"
    done = python("-c", code, name, LINK, "-o", tmp_path / "out", "--json")
    assert (done.returncode, done.stderr, json.loads(done.stdout)["ranks"]) == (0, "", 3)
    done = command(name, tmp_path / "out", "-o", tmp_path / "other")
    assert (done.returncode, done.stdout) == (2, "")
    assert "not an npu_async log" in done.stderr


@pytest.fixture(scope="class")  # no wider: Playwright keeps an event loop running meanwhile
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        (pytest.fail if "CI" in os.environ else pytest.skip)("there is no chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])


@pytest.fixture
def opened(browser, tmp_path):
    """Opens a log's page, which must ask for nothing and complain of nothing."""
    page = browser.new_page(viewport={"width": 1300, "height": 1000}, offline=True)
    requests, complaints = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(str(error)))
    path = tmp_path / "page.html"

    def open_page(log, explanation=None):
        path.write_text(reported(log, explanation)[0], encoding="utf-8")
        page.goto(path.as_uri())
        return page

    yield open_page
    page.close()
    assert (set(requests), complaints) == ({path.as_uri()}, [])


def painted(page, row, colour):
    """The first and last x on the page at which a lane has the colour, or None."""
    script = """async ([row, colour]) => {
        await new Promise(requestAnimationFrame);
        const chart = document.getElementById("chart");
        // From a copy, as Chromium warns of a canvas that is read often.
        const copy = new OffscreenCanvas(chart.width, chart.height).getContext("2d");
        copy.drawImage(chart, 0, 0);
        const pixels = copy.getImageData(0, row * 20 + 4, chart.width, 1).data;
        const xs = [...Array(chart.width).keys()]
            .filter((x) => colour.every((part, i) => pixels[4 * x + i] === part))
            .map((x) => x + chart.getBoundingClientRect().left);
        return xs.length ? [xs[0], xs.at(-1)] : null;
    }"""
    return page.evaluate(script, [row, colour])


def middle_of(page, row):
    return page.locator("#chart").bounding_box()["y"] + row * 20 + 10


COLLECTIVE, BROKEN, KERNEL = [127, 208, 192], [240, 160, 140], [141, 184, 234]
RANK_2_STREAM = 6  # in LINK: after the job's lane and two for each other rank


@pytest.mark.slow
class TestInChromium:
    def test_microseconds_and_a_hang_show_at_once(self, opened):
        page = opened(LINK)
        for colour in (COLLECTIVE, BROKEN):
            left, right = painted(page, RANK_2_STREAM, colour)
            assert right - left > 40
        page.mouse.click(left + 20, middle_of(page, RANK_2_STREAM))
        expect(page.locator("#details")).to_contain_text("lasted1,836 s")
        expect(page.locator("#details button").last).to_contain_text("call.collective · rank 0")
        page.uncheck("#squeeze")
        assert painted(page, RANK_2_STREAM, COLLECTIVE) is None

    def test_buttons_keys_and_the_mouse_zoom_and_pan(self, opened):
        page = opened(LINK)

        def hang():
            return painted(page, RANK_2_STREAM, BROKEN)

        whole = left, right = hang()
        page.mouse.move(right, y := middle_of(page, RANK_2_STREAM))
        page.keyboard.down("Control")
        page.mouse.wheel(0, -150)
        page.keyboard.up("Control")
        expect(page.locator("#range")).not_to_contain_text("0 to")
        assert hang() == pytest.approx([2 * left - right, right], abs=4)
        page.mouse.down()
        page.mouse.move(right - 50, y)
        page.mouse.up()
        assert hang()[1] == pytest.approx(right - 50, abs=4)
        page.keyboard.press("0")
        assert hang() == whole
        page.click("#zoom-in")
        page.keyboard.press("ArrowRight")
        assert hang()[1] - hang()[0] == pytest.approx(2 * (right - left), abs=4)
        page.keyboard.press("-")
        assert hang() == whole

    def test_a_jump_makes_the_ops_at_a_fault_readable(self, opened, tmp_path):
        page = opened(write_log(tmp_path / "log", training(1, 200)))
        page.click("#jumps button")
        expect(page.locator("#range")).to_have_text(re.compile(r"^9\d\S* µs to 10\d\S* µs"))
        expect(page.locator("#details h3").first).to_have_text("fault.injected")

    def test_text_from_the_log_stays_text(self, opened, tmp_path):
        events = [launch(0, 1, name=HOSTILE, source=HOSTILE), ended(1001, 1)]
        events += [fault(2000, spec=HOSTILE), event("rank.died", 3000, reason="", text=HOSTILE)]
        events[-1] |= {"cause": 3, "latency_ns": 1000}
        events += [ended(3000, 2, rank, "<img src=x>") for rank in range(20)]
        page = opened(write_log(tmp_path / "<img src=x>", events), Said(HOSTILE))
        page.mouse.click(painted(page, 2, KERNEL)[0] + 20, middle_of(page, 2))
        page.mouse.move(painted(page, 2, KERNEL)[0] + 30, middle_of(page, 2))
        for selector in ("#tooltip", "#details"):
            assert page.locator(selector).text_content().count(HOSTILE) == 2  # name and source
        for selector in ("h1", "#explanation", "#jumps", ".latency caption"):
            assert HOSTILE in page.locator(selector).first.text_content()
        assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)
        assert page.evaluate("window.hacked") is None


def test_a_death_that_is_noticed_late_does_not_mark_the_successor_dead():
    events = [
        inputs.Launch(1, "step", (), 10, rank=0, attempt=0, stream=0, seq=0, t_ns=0),
        inputs.ProcessStart("node", {}, 1, rank=0, attempt=1, seq=1, t_ns=20),
        derived.RankDied("lost", "", rank=0, attempt=0, seq=2, t_ns=30),
    ]
    spans = [item for item in Tracks(()).all_of(events, 1000) if item.kind != "mark"]
    assert [(item.name, item.end_ns) for item in spans] == [("step", 30)]
