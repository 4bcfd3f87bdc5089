// The log's items, and how they are drawn.

const byId = (id) => document.getElementById(id);
const ROW = 20; // as in page.css
const AXIS = 34;
const PITCH = 15; // between marks that would hide each other
const FONT = "11px system-ui, sans-serif";

// The styles go from the least important to the most, which is the order of drawing.
const STYLES = {
  error_state: { color: "#fbdcdc", legend: "device in error" },
  stopped_state: { color: "#fdeec2", legend: "stopped" },
  dead_state: { color: "#d9dce1", legend: "dead" },
  exited_state: { color: "#e9e4f5", legend: "exited" },
  merged: { color: "#c4d3e6" },
  kernel: { color: "#8db8ea", legend: "kernel" },
  work: { color: "#7fd0c0", legend: "collective" },
  broken: { color: "#f0a08c", legend: "did not complete" },
  note: { color: "#7b8694", glyph: "•", legend: "other event" },
  exit: { color: "#3b4a5e", glyph: "▼", legend: "end of program" },
  blocked: { color: "#8a4fc7", glyph: "●", legend: "blocked" },
  restart: { color: "#1a7f4b", glyph: "▶", legend: "restart, recovery" },
  stop: { color: "#c77c00", glyph: "■", legend: "stop" },
  error: { color: "#d9480f", glyph: "▲", legend: "error, death" },
  fault: { color: "#c4001a", glyph: "◆", legend: "fault" },
};
Object.values(STYLES).forEach((style, weight) => (style.weight = weight));

const STYLE_OF = new Map(
  Object.entries({
    error_state: ["device in error"],
    stopped_state: ["device stopped"],
    dead_state: ["process dead"],
    exited_state: ["process exited"],
    exit: ["program.end", "program.exit"],
    blocked: ["work.blocked"],
    restart: ["device.restarted", "rank.respawn", "rank.recovered", "link.restored"],
    stop: ["device.stopped"],
    error: ["device.error", "host.raised", "kernel.error", "rank.died", "run.abort",
      "watchdog.timeout", "comm.mismatch", "comm.async_error", "comm.poll_failed"],
    fault: ["fault.injected"],
  }).flatMap(([style, names]) => names.map((name) => [name, STYLES[style]])),
);

// Returns the colour and shape in which an item is drawn.
function styleOf(kind, name, fields) {
  if (kind === "mark" && name === "process.start" && fields.attempt > 0) return STYLES.restart;
  if (kind === "mark" || kind === "state") return STYLE_OF.get(name) ?? STYLES.note;
  return (fields.state ?? "completed") === "completed" ? STYLES[kind] : STYLES.broken;
}

const data = JSON.parse(byId("data").textContent);
const lanes = new Map(data.lanes.map((lane, row) => [lane.id, { ...lane, row }]));
const items = data.items.map(([lane, start, end, kind, name, fields]) => ({
  lane: lanes.get(lane), start, end, kind, name, fields, style: styleOf(kind, name, fields), shift: 0,
}));
items.sort((a, b) => a.style.weight - b.style.weight);
const marks = items.filter((item) => item.kind === "mark");
marks.sort((a, b) => a.start - b.start || a.fields.seq - b.fields.seq);
const markBySeq = new Map(marks.map((mark) => [mark.fields.seq, mark]));
for (const item of items) {
  const origin = item.fields.waited_for ?? item.fields.cause;
  // Only a cause that came earlier counts, so that a damaged log cannot make a chain endless.
  if (origin < item.fields.seq) item.cause = markBySeq.get(origin);
}
const times = [...new Set([0, data.end, ...items.flatMap((item) => [item.start, item.end])])];
times.sort((a, b) => a - b);

const view = { scale: null, from: 0, to: 1, width: 1, selected: null };
const toX = (position) => ((position - view.from) * view.width) / (view.to - view.from);
const fromX = (x) => view.from + (x * (view.to - view.from)) / view.width;
const middleOf = (item) => (item.lane.row + 0.5) * ROW;
const isInView = (item) => item.to >= view.from && item.from <= view.to;
const markX = (item) => toX(item.to) + item.shift;
const onCanvas = (x) => Math.min(Math.max(x, -10), view.width + 10);

// Returns an item's cause, that one's cause, and so on to the first.
function causesOf(item) {
  const chain = [];
  for (let link = item?.cause; link; link = link.cause) chain.push(link);
  return chain;
}

// Clears a canvas, sizes it for the screen's density, and returns its context.
function blankCanvas(id, height) {
  const canvas = byId(id);
  canvas.style.height = `${height}px`;
  canvas.width = view.width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = FONT;
  pen.textBaseline = "middle";
  return pen;
}

// Draws the ticks and the squeezed waits, on the axis and behind the lanes.
function drawAxis(axis, pen, height) {
  let tickEnd = -Infinity;
  for (const piece of view.scale.pieces) {
    const left = Math.max(toX(piece.at), 0);
    const right = Math.min(toX(piece.at + piece.size), view.width);
    if (right <= left) continue;
    if (piece.squeezed) {
      axis.fillStyle = pen.fillStyle = "#eceff3";
      axis.fillRect(left, 0, right - left - 1, AXIS / 2);
      pen.fillRect(left, 0, right - left, height);
      const length = piece.end - piece.start;
      const label = formatTime(length, length / 10);
      const spare = right - left - axis.measureText(label).width;
      axis.fillStyle = "#1b2430";
      if (spare > 0) axis.fillText(label, left + spare / 2, AXIS / 4 + 1);
      continue;
    }
    const step = roundStep((110 * (view.to - view.from)) / view.width);
    const [first, last] = [left, right].map((x) => view.scale.time(fromX(x)));
    const ticks = left > 0 ? [[piece.start, step / 10]] : [];
    for (let i = 0; i < view.width && (Math.ceil(first / step) + i) * step <= last; i++) {
      ticks.push([(Math.ceil(first / step) + i) * step, step]);
    }
    for (const [time, precision] of ticks) {
      const x = Math.round(toX(view.scale.position(time)));
      const label = formatTime(time, precision);
      const end = x + axis.measureText(label).width + 10;
      if (x < tickEnd || end > view.width + 6) continue;
      tickEnd = end;
      axis.fillStyle = pen.fillStyle = "#dfe3e8";
      axis.fillRect(x, AXIS / 2, 1, AXIS);
      pen.fillRect(x, 0, 1, height);
      axis.fillStyle = "#566170";
      axis.fillText(label, x + 4, AXIS * 0.75 + 1);
    }
  }
}

// Draws an op or a state as a bar, with the longest label that fits.
function drawSpan(pen, item) {
  const left = onCanvas(toX(item.from));
  const width = Math.max(onCanvas(toX(item.to)) - left - 0.5, 1.5);
  const top = item.lane.row * ROW + 3;
  pen.fillStyle = item.style.color;
  pen.fillRect(left, top, width, ROW - 5);
  if (item === view.selected) pen.strokeRect(left, top, width, ROW - 5);
  if (width < 30 || item.kind === "state") return; // marks would cover a state's name
  const x = Math.max(left, 0) + 4;
  const outcome = `${item.fields.state} after ${formatTime(item.end - item.start)}`;
  const labels = item.style === STYLES.broken ? [`${item.name}, ${outcome}`] : [];
  const label = [...labels, item.name].find((text) => x + pen.measureText(text).width < left + width);
  pen.fillStyle = "#1b2430";
  if (label) pen.fillText(label, x, middleOf(item) + 1);
}

// The shapes are paths, because the fonts of another machine may lack the legend's glyphs.
const SHAPES = {
  "◆": new Path2D("M0-9 8 0 0 9-8 0z"),
  "▲": new Path2D("M0-6 6 5H-6z"),
  "■": new Path2D("M-5-5H5V5H-5z"),
  "▼": new Path2D("M0 6 6-5H-6z"),
  "▶": new Path2D("M-4-6 7 0-4 6z"),
  "●": new Path2D("M-4.5 0a4.5 4.5 0 1 0 9 0a4.5 4.5 0 1 0-9 0"),
  "•": new Path2D("M-2.5 0a2.5 2.5 0 1 0 5 0a2.5 2.5 0 1 0-5 0"),
};

// Moves marks of different styles apart, in their order, so that none hides another.
function spread(lane) {
  const slots = [];
  const latest = new Map(); // by style
  for (const mark of lane) {
    const x = toX(mark.from);
    const [last, alike] = [slots.at(-1), latest.get(mark.style)];
    const free = last ? last.x + (last.style === mark.style ? 0 : PITCH) : -Infinity;
    if (x < free && alike?.x > x - PITCH) {
      alike.marks.push(mark);
      continue;
    }
    slots.push({ x: Math.max(x, free), style: mark.style, marks: [mark] });
    latest.set(mark.style, slots.at(-1));
  }
  let next = null;
  for (const slot of slots.reverse()) {
    const edge = Math.max(view.width - PITCH / 2, toX(slot.marks[0].from));
    slot.x = Math.min(slot.x, next ? next.x - (next.style === slot.style ? 0 : PITCH) : edge);
    for (const mark of slot.marks) mark.shift = slot.x - toX(mark.from);
    next = slot;
  }
}

// Sets how far each mark in view is moved from its true place.
function spreadMarks() {
  const byLane = new Map([...lanes.values()].map((lane) => [lane, []]));
  for (const mark of marks) {
    mark.shift = 0;
    if (isInView(mark) && mark.style !== STYLES.note) byLane.get(mark.lane).push(mark);
  }
  byLane.forEach(spread);
}

function drawMark(pen, item, isSelected) {
  pen.save();
  pen.translate(markX(item), middleOf(item));
  pen.fillStyle = item.style.color;
  pen.strokeStyle = isSelected ? "#000" : "#fff";
  pen.lineWidth = isSelected ? 4 : 2;
  pen.stroke(SHAPES[item.style.glyph]);
  pen.fill(SHAPES[item.style.glyph]);
  pen.restore();
}

// Draws the arrow from an item's cause to the item.
function drawArrow(pen, item, color) {
  const [from, to] = [markX(item.cause), markX(item)];
  const [y0, y1] = [middleOf(item.cause), middleOf(item)];
  if (to < 0 || from > view.width || Math.hypot(to - from, y1 - y0) < 14) return;
  // A canvas loses precision on a curve that is millions of pixels long.
  const [x0, x1] = [Math.max(from, -view.width), Math.min(to, 2 * view.width)];
  const bend = y0 === y1 ? [(x0 + x1) / 2, y0 - ROW * 0.9] : [x0 - 22, (y0 + 3 * y1) / 4];
  pen.save();
  pen.strokeStyle = pen.fillStyle = color;
  pen.beginPath();
  pen.moveTo(x0, y0);
  pen.quadraticCurveTo(...bend, x1, y1);
  pen.stroke();
  pen.translate(x1, y1);
  pen.rotate(Math.atan2(y1 - bend[1], x1 - bend[0]));
  pen.fill(new Path2D("M-5 0-12-3V3z"));
  pen.restore();
}

// Draws the whole chart for the current view and selection.
function draw() {
  view.width = Math.max(byId("chart").clientWidth, 1);
  const height = lanes.size * ROW;
  const pen = blankCanvas("chart", height);
  drawAxis(blankCanvas("axis", AXIS), pen, height);
  pen.fillStyle = "#d5dae1";
  data.lanes.forEach((lane, row) => {
    if (row && lane.owner !== data.lanes[row - 1].owner) pen.fillRect(0, row * ROW, view.width, 1);
  });
  spreadMarks();
  const visible = items.filter((item) => toX(item.to) > -10 && toX(item.from) < view.width + 10);
  for (const item of visible) if (item.kind !== "mark") drawSpan(pen, item);
  if (byId("arrows").checked) {
    for (const mark of marks) if (mark.cause) drawArrow(pen, mark, "#56617066");
  }
  pen.lineWidth = 1.5;
  for (const link of [view.selected, ...causesOf(view.selected)]) {
    if (link?.cause) drawArrow(pen, link, "#111");
  }
  for (const item of visible) if (item.kind === "mark") drawMark(pen, item, false);
  if (view.selected?.kind === "mark") drawMark(pen, view.selected, true);
  const [first, last] = [view.from, view.to].map((position) => view.scale.time(position));
  const step = (view.to - view.from) / 100;
  byId("range").textContent = `${formatTime(first, step)} to ${formatTime(last, step)}, emulated`;
}

// Returns what lies under a point of the chart, the most important first.
function itemsAt(x, y) {
  const row = Math.floor(y / ROW);
  const isHit = (item) => {
    const slack = item.kind === "mark" ? 7 : 2;
    const at = x - item.shift;
    return item.lane.row === row && toX(item.from) - slack <= at && at <= toX(item.to) + slack;
  };
  return items.filter(isHit).reverse();
}

// Returns the items of the same lane that are drawn at or next to this one.
function neighboursOf(item) {
  const x = toX(item.from);
  const isNear = (other) => toX(other.from) - 7 <= x && x <= toX(other.to) + 7;
  return items.filter((other) => other.lane === item.lane && isNear(other)).reverse();
}
