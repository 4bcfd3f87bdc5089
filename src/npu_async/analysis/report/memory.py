"""The page's section on memory: a chart for each rank, and a plan's answer. All text is escaped."""

from html import escape

from npu_async.analysis.plan.answer import Answer, NoAnswer
from npu_async.analysis.plan.wording import lines_of
from npu_async.analysis.report.memory_curves import Curve, DeviceCurves
from npu_async.analysis.report.seats import Seats
from npu_async.analysis.report.tracks import clip
from npu_async.events.sizes import size_in_words

_MAX_CHARTS = 16
_WIDTH, _HEIGHT, _HEADROOM = 400, 120, 1.15
_MOST_ABOVE_THE_PEAK = 4  # A limit that is higher still would flatten the curve.
_ABOUT = (
    "<p>The bytes that live tensors have asked for, in the order of allocations and frees. Each "
    "chart runs from the start of one optimizer step to that of the next, where its rank peaked "
    "highest. All have the same scale.</p>"
)


def memory_section(
    ranks: list[DeviceCurves], answer: Answer | NoAnswer | None, seats: Seats
) -> str:
    """Return the section as HTML, or nothing if the log says nothing of memory."""
    if not ranks and answer is None:
        return ""
    parts = ["<h2>Memory</h2>"]
    if answer is not None:
        if isinstance(answer, Answer):
            lines = lines_of(answer)
        else:
            lines = [f"No answer: {answer.problem}."]
        text = "\n".join(map(clip, lines))
        parts.append(f'<pre id="answer">{escape(text)}</pre>')
    if ranks:
        shown = sorted(ranks, key=lambda curves: (-curves.best().height, curves.rank))[:_MAX_CHARTS]
        top = _top_of_scale(shown)
        charts = (
            _chart(curves, top, seats) for curves in sorted(shown, key=lambda curves: curves.rank)
        )
        parts += [_ABOUT, f'<div id="memory">{"".join(charts)}</div>']
    if len(ranks) > _MAX_CHARTS:
        parts.append(f"<p>The other {len(ranks) - _MAX_CHARTS:,} ranks peaked no higher.</p>")
    return "\n".join(parts)


def _top_of_scale(ranks: list[DeviceCurves]) -> float:
    """Return the bytes at the top of each chart. A refused request may reach beyond."""
    peak = max(max(curves.best().points) for curves in ranks)
    marks = (mark for curves in ranks for mark in (curves.limit, curves.best().refused) if mark)
    near = (mark for mark in marks if mark <= _MOST_ABOVE_THE_PEAK * peak)
    return _HEADROOM * max(1, peak, *near)


def _chart(curves: DeviceCurves, top: float, seats: Seats) -> str:
    """Return one rank's figure."""
    curve = curves.best()

    def y_of(nbytes: int) -> float:
        return round(_HEIGHT * (1 - min(max(nbytes, 0), top) / top), 1)

    width = _WIDTH / len(curve.points)
    stairs = "".join(
        f"V{y_of(nbytes)}H{width * (position + 1):.1f}"
        for position, nbytes in enumerate(curve.points)
    )
    shapes = [f'<path class="live" d="M0 {_HEIGHT}{stairs}V{_HEIGHT}Z"/>']
    for kind, nbytes in (("limit", curves.limit), ("refused", curve.refused)):
        if nbytes is not None and (kind == "refused" or nbytes <= top):
            shapes.append(f'<path class="{kind}" d="M0 {y_of(nbytes)}H{_WIDTH}"/>')
    title = escape(f"{seats.name([curves.rank])}, npu:{curves.device}")
    return (
        f"<figure><figcaption><b>{title}</b> {_caption(curves, curve)}</figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" preserveAspectRatio="none" role="img" '
        f'aria-label="The memory of {title} over a step">{"".join(shapes)}</svg></figure>'
    )


def _caption(curves: DeviceCurves, curve: Curve) -> str:
    """Return the figures of a chart, each in the colour of its line."""
    when = f"from optimizer step {curve.step}" if curve.step else "from its start"
    parts = [when, f"peak {size_in_words(max(curve.points))}"]
    if curves.limit is not None:
        parts.append(f'<span class="limit">limit {size_in_words(curves.limit)}</span>')
    if curve.refused is not None:
        parts.append(f'<span class="refused">refused at {size_in_words(curve.refused)}</span>')
    return " · ".join(parts)
