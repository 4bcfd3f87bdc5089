"""The page of `report` in a real browser. These tests need `chromium` on PATH."""

import os
import re
import shutil

import pytest
from made_up_jobs import Job, pipeline
from playwright.sync_api import expect, sync_playwright
from report_logs import (
    GOLDEN,
    HOSTILE,
    LINK,
    UCE,
    Said,
    absent_rank,
    ended,
    event,
    fault,
    flapping_link,
    launch,
    out_of_memory,
    recovered_late,
    reported,
    run_program,
    training,
    write_log,
)
from support import command, one_all_reduce, two_all_reduces

import npu_async as npu


@pytest.fixture(scope="class")  # no wider: Playwright keeps an event loop running meanwhile
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        (pytest.fail if "CI" in os.environ else pytest.skip)("there is no chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])


@pytest.fixture
def opened(browser, tmp_path):
    """Give a function that opens a log's page. It must ask for nothing and complain of nothing."""
    page = browser.new_page(offline=True)
    requests, complaints = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(str(error)))
    path = tmp_path / "page.html"

    def open_page(log, explanation=None, width=1300, height=1000):
        page.set_viewport_size({"width": width, "height": height})
        path.write_text(reported(log, explanation)[0], encoding="utf-8")
        page.goto(path.as_uri())
        return page

    yield open_page
    page.close()
    assert set(requests) == {path.as_uri()}
    assert complaints == []


def painted(page, row, colour, y=4):
    """Return the first and last x on the page at which a lane has the colour, or None."""
    script = """async ([row, colour, y]) => {
        await new Promise(requestAnimationFrame);
        const chart = document.getElementById("chart");
        // From a copy, as Chromium warns of a canvas that is read often.
        const copy = new OffscreenCanvas(chart.width, chart.height).getContext("2d");
        copy.drawImage(chart, 0, 0);
        const pixels = copy.getImageData(0, row * 20 + y, chart.width, 1).data;
        const xs = [...Array(chart.width).keys()]
            .filter((x) => colour.every((part, i) => pixels[4 * x + i] === part))
            .map((x) => x + chart.getBoundingClientRect().left);
        return xs.length ? [xs[0], xs.at(-1)] : null;
    }"""
    return page.evaluate(script, [row, colour, y])


def middle_of(page, row):
    """Return the y on the page of the middle of a lane."""
    return page.locator("#chart").bounding_box()["y"] + row * 20 + 10


COLLECTIVE, BROKEN, KERNEL = [127, 208, 192], [240, 160, 140], [141, 184, 234]
FAULT, ERROR, EXIT = [196, 0, 26], [217, 72, 15], [59, 74, 94]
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
        assert HOSTILE in page.locator(".scroll:has(.latency)").first.get_attribute("aria-label")
        assert page.locator("img").count() == 0
        assert page.locator("script").count() == 2
        assert page.evaluate("window.hacked") is None

    def test_a_waiters_error_leads_back_to_the_exit_of_the_culprit(self, opened, tmp_path):
        page = opened(absent_rank(tmp_path / "log"))
        assert painted(page, 3, EXIT, y=10)
        expect(page.locator("#jumps button").first).to_contain_text("program.end · rank 1")
        page.mouse.click(painted(page, 7, ERROR, y=10)[0] + 2, middle_of(page, 7))
        causes = page.locator("#details h3:text('Caused by') ~ button")
        expect(causes.filter(has_text="program.end · rank 1")).to_have_count(1)
        expect(causes.filter(has_text="rank 0")).to_have_count(0)

    def test_the_folded_lane_keeps_different_errors_apart(self, opened, tmp_path):
        def raised(rank):
            error = f"[Rank {rank}] error code is {507048 if rank % 2 else 507056}"
            return event("host.raised", 9000, rank, call="launch", error=error)

        page = opened(write_log(tmp_path / "log", [*training(40, 2), *map(raised, range(3, 40))]))
        rows = page.locator(".folded tbody tr")
        expect(rows).to_have_text([re.compile("507048" + "19"), re.compile("507056" + "18")])
        row = page.locator("#labels div").count() - 1
        page.mouse.click(painted(page, row, ERROR, y=10)[0] + 2, middle_of(page, row))
        expect(page.locator("#details")).to_contain_text("events like it18")
        page.click("#details h3:text('Also here') + button")
        expect(page.locator("#details")).to_contain_text("events like it19")

    @pytest.mark.parametrize("end_ns", [1000, 2000])
    def test_marks_of_one_moment_all_show_and_take_their_own_clicks(self, opened, tmp_path, end_ns):
        error = event("device.error", 1000, code=507054, text="")
        events = [fault(1000), error, event("device.stopped", 1000, result=0)]
        page = opened(write_log(tmp_path / "log", [*events, event("notice", end_ns, 1, text="")]))
        colours = {"fault.injected": FAULT, "device.error": ERROR, "device.stopped": [199, 124, 0]}
        for name, colour in colours.items():
            left, right = painted(page, 1, colour, y=12)
            assert right - left >= 5
            page.mouse.click((left + right) / 2, middle_of(page, 1))
            expect(page.locator("#details h3").first).to_have_text(name)

    @pytest.mark.parametrize("width", [500, 800, 1300])
    def test_the_details_open_on_screen_and_leave_the_lane_in_sight(self, opened, tmp_path, width):
        page = opened(write_log(tmp_path / "log", training(16, 4, faulty=9)), None, width, 600)
        page.click("#jumps button")
        expect(page.locator("#details h3").first).to_be_in_viewport(ratio=1)
        x = sum(painted(page, 10, FAULT, y=10)) / 2
        under = "([x, y]) => document.elementFromPoint(x, y).id"
        assert page.evaluate(under, [x, middle_of(page, 10)]) == "chart"
        page.keyboard.press("Escape")
        expect(page.locator("#details h3")).to_have_count(0)

    def test_the_keyboard_selects_ops(self, opened, tmp_path):
        page = opened(write_log(tmp_path / "log", training(2, 4)))
        page.focus("#chart")
        for key, name, rank in [(".", 0, 0), (".", 1, 0), ("ArrowDown", 1, 1), (",", 0, 1)]:
            page.keyboard.press(key)
            expect(page.locator("#details")).to_contain_text(f"k{name}whererank {rank}")

    @pytest.mark.parametrize(("key", "spec"), [("n", "third"), ("p", "second")])
    def test_n_and_p_go_on_from_the_view(self, opened, tmp_path, key, spec):
        faults = zip((1000, 3000, 7000, 9000), ("first", "second", "third", "fourth"), strict=True)
        events = [*(fault(t, spec=name) for t, name in faults), event("notice", 10000, text="")]
        page = opened(write_log(tmp_path / "log", events))
        for first_key in f"n0{'+' * 4}":
            page.keyboard.press(first_key)
        for _ in range(25):  # away from the selected first fault, to the middle of the run
            page.keyboard.press("ArrowRight")
        page.keyboard.press(key)
        expect(page.locator("#details")).to_contain_text(f"spec{spec}")

    def test_waits_of_many_lengths_are_squeezed(self, opened, tmp_path):
        events, now = [], 0
        for op, seconds in enumerate([0, 0.001, 0.001, *range(3, 14)]):
            now += int(seconds * 1e9) + 10**7
            events += [launch(now - 10**7, op, duration_ns=10**7), ended(now, op)]
        page = opened(write_log(tmp_path / "log", events))
        left, _ = painted(page, 1, KERNEL)
        page.mouse.click(left + 35, middle_of(page, 1))
        expect(page.locator("#details h3").first).to_have_text("k1")

    def test_slow_kernels_keep_their_proportions(self, opened, tmp_path):
        events = [launch(0, 1, duration_ns=3 * 10**9), launch(0, 2, duration_ns=6 * 10**9)]
        events += [ended(3 * 10**9, 1), ended(9 * 10**9, 2)]
        page = opened(write_log(tmp_path / "log", events))
        left, right = painted(page, 1, KERNEL)
        page.mouse.click(left + 0.37 * (right - left), middle_of(page, 1))
        expect(page.locator("#details h3").first).to_have_text("k2")

    def test_every_round_has_its_buttons_and_its_table(self, opened, tmp_path):
        page = opened(flapping_link(tmp_path / "log", pauses=(0.1, 0.2, 0.4)))
        firsts = page.locator("#jumps button:first-child")
        expect(firsts).to_contain_text(["link:rank=1", "round 2: device.error", "round 3: device"])
        expect(page.locator("#jumps button", has_text="device.restarted")).to_have_count(3)
        captions = page.locator(".latency caption")
        expect(captions).to_contain_text(["From the fault link", "Round 2 of link", "Round 3 of"])
        stops = page.locator(".latency tr:has(td:text-is('stop')) td:nth-child(7)")
        expect(stops).to_have_text([re.compile(r"^1(\.0\d*)? s$")] * 3)

    def test_the_commands_own_file_opens(self, browser, tmp_path):
        path = tmp_path / "a report #1 é.html"
        assert command("report", LINK, "-o", path).returncode == 0
        with browser.new_page(offline=True) as page:
            page.goto(path.as_uri())
            expect(page.locator("h1")).to_contain_text("link-fault")
            assert painted(page, RANK_2_STREAM, BROKEN)

    def test_the_culprit_among_many_ranks_and_its_hang_are_on_the_first_screen(
        self, opened, tmp_path
    ):
        log = run_program(tmp_path / "log", two_all_reduces, 256, ["hang:rank=200,collective=2"])
        page = opened(log, npu.explain(log), 1300, 700)
        expect(page.locator("#labels b", has_text="rank 200")).to_be_in_viewport(ratio=1)
        left, right = painted(page, 2, BROKEN)
        page.mouse.click((left + right) / 2, middle_of(page, 2))
        expect(page.locator("#details h3").first).to_have_text("all_reduce")
        expect(page.locator("#details")).to_contain_text("whererank 200")

    def test_an_errors_line_shows_without_scrolling_the_details(self, opened, tmp_path):
        page = opened(recovered_late(tmp_path / "log"), None, 800, 600)
        page.click("#jumps button:has-text('host.raised')")
        line = f"support.py:{one_all_reduce.__code__.co_firstlineno + 2}"
        expect(page.locator("#details dd", has_text=line)).to_be_in_viewport(ratio=1)

    def test_the_arrow_keys_scroll_a_table_that_has_the_focus(self, opened):
        page = opened(UCE, None, 800, 600)
        page.click("#zoom-in")
        page.evaluate("new Promise(requestAnimationFrame)")
        zoomed = page.text_content("#range")
        row = page.locator(".latency tbody tr").first
        row.locator("td").first.click()
        expect(row.locator("td").last).not_to_be_in_viewport()
        for _ in range(12):
            page.keyboard.press("ArrowRight")
        expect(row.locator("td").last).to_be_in_viewport(ratio=0.9)
        expect(row.locator("td").first).to_be_in_viewport(ratio=0.9)
        expect(page.locator("#range")).to_have_text(zoomed)

    @pytest.mark.parametrize("width", [800, 1300])
    def test_a_double_click_zooms_even_where_the_details_open(self, opened, tmp_path, width):
        page = opened(write_log(tmp_path / "log", training(16, 4)), None, width, 600)
        row = int((560 - middle_of(page, 0)) // 20)  # at the foot of the window
        left, right = painted(page, row, KERNEL)
        page.mouse.dblclick(left + 0.6 * (right - left), middle_of(page, row), delay=50)
        expect(page.locator("#range")).to_have_text(re.compile(r"^1\.[78]\d* µs to 2\.[78]\d* µs"))
        rank = row - 2  # after the events of the job and of rank 0, each rank has one lane
        expect(page.locator("#details")).to_contain_text(f"k2whererank {rank},")

    @pytest.mark.parametrize("width", [500, 800])
    def test_no_label_is_cut_in_a_narrow_window(self, opened, tmp_path, width):
        is_cut = """(labels) => labels
            .filter((label) => label.scrollWidth > label.clientWidth)
            .map((label) => label.textContent)"""
        page = opened(flapping_link(tmp_path / "log", pauses=(0.1,) * 4), None, width)
        assert page.locator("#jumps button").evaluate_all(is_cut) == []
        page = opened(GOLDEN / "kill_and_respawn.jsonl", None, width)
        expect(page.locator("#labels")).to_contain_text("stream 1, attempt 1")
        assert page.locator("#labels span").evaluate_all(is_cut) == []
        labels, chart = (page.locator(part).bounding_box() for part in ("#labels", "#chart"))
        assert labels["x"] + labels["width"] < chart["x"] + 1

    def test_a_long_explanation_shows_its_start_and_opens_whole(self, opened):
        lines = [line for n in range(30) for line in (f"round {n}", *["  a step"] * 6)]
        page = opened(UCE, Said("corrupted", (1,), True, ("ended: badly", *lines)), 800, 600)
        expect(page.locator("header.bad h1")).to_have_text("corrupted, rank 1")
        expect(page.get_by_text("ended: badly")).to_be_in_viewport()
        expect(page.get_by_role("heading", name="Timeline")).to_be_in_viewport()
        expect(page.get_by_text("round 29")).to_be_hidden()
        page.click("#explanation summary")
        expect(page.get_by_text("round 29")).to_be_visible()

    def test_a_refused_request_is_drawn_above_the_limit_and_told_in_words(self, opened, tmp_path):
        log = out_of_memory(tmp_path / "log")
        page = opened(log, npu.explain(log))
        expect(page.locator("#explanation")).to_contain_text("rank 1 asked npu:1 for 200.00 MiB")
        expect(page.locator("#memory figure")).to_have_count(2)
        figure = page.locator("#memory figure").last
        expect(figure).to_be_in_viewport()
        expect(figure).to_contain_text("peak 400.00 MiB")
        shapes = (figure.locator(f"path.{kind}") for kind in ("refused", "limit", "live"))
        refused, limit, live = (shape.bounding_box()["y"] for shape in shapes)
        assert refused < limit < live

    def test_a_pipelines_last_stage_is_seen_to_wait_before_it_computes(self, opened, tmp_path):
        page = opened(Job(2).train(pipeline(2, 3)).write(tmp_path / "log"))
        expect(page.locator("#step-answer")).to_contain_text("Step: 1.20 s predicted")
        expect(page.locator("#step h3").last).to_contain_text("rank 1 75% compute")
        waiting, compute = (
            page.locator(f"#step path.{kind}").last.bounding_box()
            for kind in ("waiting", "compute")
        )
        assert waiting["x"] < compute["x"]
        assert compute["width"] > 500
