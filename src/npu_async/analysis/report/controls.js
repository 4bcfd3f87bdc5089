// Zooming, panning and jumping.

const MARGIN = 0.015; // of the view, so that a mark at either end of the run shows whole
const NARROWEST = 100;
const BURST_GAP = 5e9;
const chart = byId("chart");
let isDrawPending = false;

function redraw() {
  if (isDrawPending) return;
  isDrawPending = true;
  requestAnimationFrame(() => {
    isDrawPending = false;
    draw();
  });
}

const allowedSpan = (span) =>
  Math.min(Math.max(span, NARROWEST), view.scale.length / (1 - 2 * MARGIN));

function show(from, wanted) {
  const span = allowedSpan(wanted);
  view.from = Math.max(Math.min(from, view.scale.length - span * (1 - MARGIN)), -span * MARGIN);
  view.to = view.from + span;
  redraw();
}

function zoom(factor, around) {
  const selected = view.selected?.from;
  around ??= view.from <= selected && selected <= view.to ? selected : (view.from + view.to) / 2;
  const span = allowedSpan((view.to - view.from) / factor);
  show(around - ((around - view.from) * span) / (view.to - view.from), span);
}

const pan = (share) => show(view.from + share * (view.to - view.from), view.to - view.from);
const fit = () => show(0, Infinity);

function rescale() {
  const old = view.scale && [view.from, view.to].map((position) => view.scale.time(position));
  const wasWhole = !old || view.to - view.from >= view.scale.length;
  view.scale = new Scale(times, byId("squeeze").checked);
  for (const item of items) {
    item.from = view.scale.position(item.start);
    item.to = view.scale.position(item.end);
  }
  if (wasWhole) return fit();
  const [from, to] = old.map((time) => view.scale.position(time));
  show(from, to - from);
}

function select(item) {
  view.selected = item;
  showDetails(item, itemsAt(toX(item.from), middleOf(item)), reveal);
  redraw();
}

function reveal(item) {
  const span = view.to - view.from;
  if (item.to < view.from || item.from > view.to) show(item.from - span / 2, span);
  select(item);
  const y = chart.getBoundingClientRect().top + middleOf(item);
  if (y < byId("top").offsetHeight || y > innerHeight) scrollBy(0, y - innerHeight / 2);
}

// Close enough to tell apart the few moments on either side, however long the run is.
function jumpTo(item) {
  const index = times.indexOf(item.start);
  const distances = times
    .slice(Math.max(index - 8, 0), index + 9)
    .map((time) => Math.abs(view.scale.position(time) - item.from))
    .sort((a, b) => a - b);
  const span = allowedSpan(4 * distances[distances.length >> 1]);
  show(item.from - span / 2, span);
  reveal(item);
}

// Each fault, and the first of each burst of one kind of consequence.
function keyEvents() {
  const latest = new Map();
  return marks.filter((mark) => {
    if (mark.style === STYLES.fault) latest.clear();
    const quiet = mark.start - (latest.get(mark.name) ?? -Infinity);
    latest.set(mark.name, mark.start);
    return mark.style !== STYLES.note && quiet > BURST_GAP;
  });
}

const jumps = keyEvents();

function step(direction) {
  const current = jumps.indexOf(view.selected);
  const next = current < 0 ? jumps.at(direction > 0 ? 0 : -1) : jumps[current + direction];
  if (next) jumpTo(next);
}

const ACTIONS = [
  ["zoom-in", ["+", "="], () => zoom(2)],
  ["zoom-out", ["-"], () => zoom(0.5)],
  ["left", ["ArrowLeft"], () => pan(-0.25)],
  ["right", ["ArrowRight"], () => pan(0.25)],
  ["fit", ["0"], fit],
  [null, ["n"], () => step(1)],
  [null, ["p"], () => step(-1)],
];
for (const [id, , action] of ACTIONS) if (id) byId(id).addEventListener("click", action);
addEventListener("keydown", (event) => {
  const found = ACTIONS.find(([, keys]) => keys.includes(event.key));
  if (!found || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  found[2]();
});

let drag = null;
chart.addEventListener("pointerdown", (event) => {
  if (event.button !== 0) return;
  drag = { x: event.clientX, from: view.from, hasMoved: false };
  chart.setPointerCapture(event.pointerId);
});
chart.addEventListener("pointermove", (event) => {
  showTooltip(drag ? [] : itemsAt(event.offsetX, event.offsetY), event.clientX, event.clientY);
  if (!drag) return;
  const span = view.to - view.from;
  drag.hasMoved ||= Math.abs(event.clientX - drag.x) > 3;
  if (drag.hasMoved) show(drag.from - ((event.clientX - drag.x) * span) / view.width, span);
});
chart.addEventListener("pointerup", (event) => {
  const [hit] = drag && !drag.hasMoved ? itemsAt(event.offsetX, event.offsetY) : [];
  drag = null;
  if (hit) select(hit);
});
chart.addEventListener("pointercancel", () => (drag = null));
chart.addEventListener("pointerleave", () => showTooltip([]));
chart.addEventListener("dblclick", (event) => zoom(4, fromX(event.offsetX)));
chart.addEventListener(
  "wheel",
  (event) => {
    // A plain wheel is left to scroll the page, which may be all chart.
    if (event.ctrlKey || event.metaKey) zoom(2 ** (-event.deltaY / 150), fromX(event.offsetX));
    else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) pan(event.deltaX / view.width);
    else return;
    event.preventDefault();
  },
  { passive: false },
);
byId("squeeze").addEventListener("change", rescale);
byId("arrows").addEventListener("change", redraw);
addEventListener("resize", redraw);

fillLabels();
byId("jumps").append(...jumps.map((mark) => buttonFor(mark, jumpTo)));
rescale();
draw();
