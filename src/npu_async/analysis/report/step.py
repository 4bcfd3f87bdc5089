"""The page's section on the predicted step: its figures, and a chart. All text is escaped."""

from collections import Counter
from html import escape

from npu_async.analysis.plan.step_wording import lines_of_step, shares_in_words, time_in_words
from npu_async.analysis.predicted_step import lanes_of, title_of
from npu_async.analysis.report.tracks import clip
from npu_async.settings.limits import SECOND
from npu_async.timing.prediction import NoPrediction, Prediction, Step
from npu_async.timing.shares import RankStep
from npu_async.timing.timeline import Activity, Interval, Lane, Span

_MAX_RANKS = 16
_MAX_LANES = 10  # of each rank
_COLUMNS, _LEVELS = 600, 8  # A lane has this resolution, however many spans it has.
_TICKS = 4
# Each kind of lane draws its first activity from the bottom, and its second on top of that.
_STACKS: dict[str, tuple[Activity, ...]] = {
    "host": ("issuing", "blocked"),
    "compute": ("compute",),
    "communication": ("transfer", "waiting"),
}
_ABOUT = (
    "<p>These times are predicted for hardware, and have nothing to do with the run's own in the "
    "timeline below. A bar's height is the share of that moment. "
    "<code>npu-async trace</code> has each span.</p>"
    '<p class="key"><b class="compute"></b>kernels <b class="transfer"></b>data travels '
    '<b class="waiting"></b>a work waits for its peers <b class="issuing"></b>the host issues '
    '<b class="blocked"></b>the host waits</p>'
)


def step_section(prediction: Prediction | NoPrediction | None) -> str:
    """Return the section as HTML, or nothing if the log is not of a kind that has a step."""
    if prediction is None:
        return ""
    text = "\n".join(map(clip, lines_of_step(prediction)))
    parts = ["<h2>Predicted step</h2>", f'<pre id="step-answer">{escape(text)}</pre>']
    if isinstance(prediction, Prediction):
        shown = _shown_ranks(prediction.step)
        window = min(rank.on_device[0] for rank in shown), max(rank.on_device[1] for rank in shown)
        rows = "".join(_rows_of(rank, window) for rank in shown)
        parts += [_ABOUT, f'<div id="step">{_axis(window)}{rows}</div>']
        if left_out := len(prediction.step.ranks) - len(shown):
            parts.append(f"<p>The trace has the other {left_out:,} ranks.</p>")
    return "\n".join(parts)


def _shown_ranks(step: Step) -> list[RankStep]:
    """Return the ranks to draw: the one that computes longest, and then the first ones."""
    busiest = max(step.ranks, key=lambda rank: rank.compute_ns)
    others = [rank for rank in step.ranks if rank is not busiest]
    return sorted([busiest, *others[: _MAX_RANKS - 1]], key=lambda rank: rank.rank)


def _axis(window: Interval) -> str:
    seconds = (window[1] - window[0]) / SECOND
    ticks = (f"<span>{time_in_words(seconds * tick / _TICKS)}</span>" for tick in range(_TICKS + 1))
    return f'<span></span><div class="axis">{"".join(ticks)}</div>'


def _rows_of(rank: RankStep, window: Interval) -> str:
    """Return a rank's heading, and its busiest lanes in their order."""
    lanes = dict(lanes_of(rank))
    works = [lane for lane in lanes if lane.kind == "communication"]
    ranked = sorted(lanes, key=lambda lane: (lane in works, -_length(lanes[lane])))
    facts = [shares_in_words([rank])]
    if (lead := rank.on_device[0] - rank.on_host[0]) * _COLUMNS > rank.duration_ns:
        facts.append(f"its host begins {time_in_words(lead / SECOND)} ahead")
    if len(lanes) > _MAX_LANES:
        facts.append(f"{len(lanes) - _MAX_LANES} quieter streams are left out")
    rows = (_row(lane, lanes[lane], window) for lane in lanes if lane in ranked[:_MAX_LANES])
    return f"<h3>rank {rank.rank} <span>{' · '.join(facts)}</span></h3>{''.join(rows)}"


def _length(spans: list[Span]) -> int:
    return sum(end - start for start, end, _ in spans)


def _row(lane: Lane, spans: list[Span], window: Interval) -> str:
    """Return a lane's name and its chart. Its tooltip says what it spends most on."""
    stack = _STACKS[lane.kind]
    areas = []
    for depth in range(len(stack), 0, -1):
        drawn = [span for span in spans if span.label.activity in stack[:depth]]
        areas.append(f'<path class="{stack[depth - 1]}" d="{_area(_coverage(drawn, window))}"/>')
    spent: Counter[str] = Counter()
    for start, end, label in spans:
        spent[label.title] += end - start
    lines = (f"{time_in_words(ns / SECOND)} {clip(name)}" for name, ns in spent.most_common(6))
    tooltip, title = escape("\n".join(lines)), escape(clip(title_of(lane, spans), 40))
    return (
        f'<span>{title}</span><svg viewBox="0 0 {_COLUMNS} {_LEVELS}" preserveAspectRatio="none" '
        f'role="img"><title>{tooltip}</title>{"".join(areas)}</svg>'
    )


def _coverage(spans: list[Span], window: Interval) -> list[float]:
    """Return, for each column of the window, the share of it that the spans cover."""
    covered = [0.0] * _COLUMNS
    origin, scale = window[0], _COLUMNS / (window[1] - window[0])
    for start, end, _ in spans:
        left, right = max(0.0, (start - origin) * scale), min(_COLUMNS, (end - origin) * scale)
        while left < right:
            column = int(left)
            covered[column] += min(right, column + 1) - left
            left = column + 1
    return covered


def _area(covered: list[float]) -> str:
    """Return the path of the stairs under these shares. What is there at all gets one level."""
    path, last = [], 0
    for column, share in enumerate([*covered, 0.0]):
        level = max(1, round(share * _LEVELS)) if share > 0 else 0
        if level != last:
            path.append(f"H{column}" if last else f"M{column} {_LEVELS}")
            path.append(f"V{_LEVELS - level}")
            last = level
    return "".join(path)
