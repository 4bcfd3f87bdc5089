// Zooming, panning and jumping.

const MARGIN = 0.015; // of the view, so that a mark at either end of the run shows whole
const NARROWEST = 100;
const BURST_GAP = 5e9;
const chart = byId("chart");
let isDrawPending = false;

// Draws at the next frame, once however often it is asked.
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

// Shows the axis from a position on, for as much of the wanted span as is allowed.
function show(from, wanted) {
  const span = allowedSpan(wanted);
  view.from = Math.max(Math.min(from, view.scale.length - span * (1 - MARGIN)), -span * MARGIN);
  view.to = view.from + span;
  redraw();
}

// Zooms around a position, which by default is the selection or else the middle.
function zoom(factor, around) {
  const selected = view.selected?.from;
  around ??= view.from <= selected && selected <= view.to ? selected : (view.from + view.to) / 2;
  const span = allowedSpan((view.to - view.from) / factor);
  show(around - ((around - view.from) * span) / (view.to - view.from), span);
}

const pan = (share) => show(view.from + share * (view.to - view.from), view.to - view.from);
const fit = () => show(0, Infinity);

// Makes the scale anew, with or without squeezed waits, and keeps the same times in view.
function rescale() {
  const old = view.scale && [view.from, view.to].map((position) => view.scale.time(position));
  const wasWhole = !old || view.to - view.from >= view.scale.length;
  const kernels = items.filter((item) => [STYLES.kernel, STYLES.merged].includes(item.style));
  view.scale = new Scale(times, byId("squeeze").checked ? longWaits(times, kernels) : []);
  for (const item of items) {
    item.from = view.scale.position(item.start);
    item.to = view.scale.position(item.end);
  }
  if (wasWhole) return fit();
  const [from, to] = old.map((time) => view.scale.position(time));
  show(from, to - from);
}

// Scrolls the page until an item's lane and the details both show. In a narrow window the
// details lie over the foot of the timeline.
function scrollToLane(item) {
  const [panel, plot] = [byId("details"), chart].map((box) => box.getBoundingClientRect());
  const isBelow = panel.left < plot.right;
  const [top, bottom] = [byId("top").offsetHeight, innerHeight - (isBelow ? panel.height : 0)];
  const y = plot.top + middleOf(item);
  if (y < top + ROW / 2 || y > bottom - ROW / 2) scrollBy(0, y - (top + bottom) / 2);
  const overhang = byId("details").getBoundingClientRect().bottom - innerHeight;
  const room = chart.getBoundingClientRect().top + middleOf(item) - top - ROW;
  if (overhang > 1 && room > 0 && panel.top > innerHeight / 2) scrollBy(0, Math.min(overhang, room));
}

function select(item) {
  view.selected = item;
  showDetails(item, neighboursOf(item), reveal, deselect);
  scrollToLane(item);
  redraw();
}

function deselect() {
  view.selected = null;
  showHelp();
  redraw();
}

// Selects an item, and pans to it if it is out of view.
function reveal(item) {
  const span = view.to - view.from;
  if (!isInView(item)) show(item.from - span / 2, span);
  select(item);
}

// Selects an item, and zooms close enough to tell apart the few moments on either side.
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

const beginsRound = (mark) => mark.style === STYLES.fault || "round" in mark.fields;

// Returns the marks worth jumping to: those that begin a round or keep others waiting, and the
// first of each burst of one consequence.
function keyEvents() {
  const awaited = new Set(marks.map((mark) => mark.fields.waited_for));
  const latest = new Map();
  return marks.filter((mark) => {
    if (beginsRound(mark)) latest.clear();
    const quiet = mark.start - (latest.get(mark.name) ?? -Infinity);
    latest.set(mark.name, mark.start);
    const isMinor = mark.style === STYLES.note || mark.style === STYLES.exit;
    return awaited.has(mark.fields.seq) || (!isMinor && quiet > BURST_GAP);
  });
}

const jumps = keyEvents();

// Adds the buttons that jump to the key events, in a row for each round.
function fillJumps() {
  const rows = byId("jumps");
  for (const mark of jumps) {
    if (beginsRound(mark) || !rows.lastChild) rows.append(element("div"));
    rows.lastChild.append(buttonFor(mark, jumpTo));
  }
}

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
let hasDragged = false;
chart.addEventListener("pointerup", () => {
  hasDragged = drag?.hasMoved ?? false;
  drag = null;
});
chart.addEventListener("click", (event) => {
  const [hit] = hasDragged ? [] : itemsAt(event.offsetX, event.offsetY);
  if (hit) select(hit);
});
chart.addEventListener("pointercancel", () => (drag = null));
chart.addEventListener("pointerleave", () => showTooltip([]));

// The first click of a double click selects, which may open the details or scroll the page under
// the pointer. So the rest of it is caught wherever it lands, and only zooms.
let firstClick = null; // its position on the axis, or null if it was not on the chart
function followClicks(event) {
  if (event.type === "mousedown" && event.detail === 1) {
    firstClick = event.target === chart ? fromX(event.offsetX) : null;
  }
  if (event.detail < 2 || firstClick === null) return;
  event.preventDefault();
  event.stopPropagation();
  if (event.type === "dblclick") zoom(4, firstClick);
}
for (const type of ["mousedown", "click", "dblclick"]) {
  addEventListener(type, followClicks, { capture: true });
}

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
fillJumps();
rescale();
draw();
