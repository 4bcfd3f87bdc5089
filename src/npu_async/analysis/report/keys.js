// The keyboard and the toolbar.

const compare = (a, b) => a.start - b.start || (a.fields.seq ?? -1) - (b.fields.seq ?? -1);
const rows = data.lanes.map(() => []);
for (const item of items) rows[item.lane.row].push(item);
for (const row of rows) row.sort(compare);

// A selection that the user has panned away from no longer says where they are.
const anchor = () => (view.selected && isInView(view.selected) ? view.selected : null);

// The next of `sorted` after the anchor or, with none, from the edge of the view.
function following(sorted, direction) {
  const here = anchor();
  const index = sorted.indexOf(here);
  if (index >= 0) return sorted[index + direction];
  if (direction > 0) return sorted.find((item) => (here ? compare(item, here) > 0 : item.to >= view.from));
  return sorted.findLast((item) => (here ? compare(item, here) < 0 : item.from <= view.to));
}

function jump(direction) {
  const next = following(jumps, direction);
  if (next) jumpTo(next);
}

function stepAlongLane(direction) {
  const hasOps = (row) => row.some((item) => item.lane.title !== "events" && isInView(item));
  const row = view.selected ? rows[view.selected.lane.row] : (rows.find(hasOps) ?? rows[0]);
  const next = following(row ?? [], direction);
  if (next) reveal(next);
}

function changeLane(direction) {
  const from = view.selected?.lane.row ?? (direction > 0 ? -1 : rows.length);
  const ahead = direction > 0 ? rows.slice(from + 1) : rows.slice(0, from).reverse();
  const row = ahead.find((lane) => lane.some(isInView)) ?? ahead.find((lane) => lane.length);
  if (!row) return;
  const position = anchor() ? Math.max(anchor().from, view.from) : (view.from + view.to) / 2;
  const distance = (item) => Math.max(item.from - position, position - item.to, 0);
  const candidates = row.some(isInView) ? row.filter(isInView) : row;
  reveal(candidates.reduce((best, item) => (distance(item) <= distance(best) ? item : best)));
}

const ACTIONS = [
  ["zoom-in", ["+", "="], () => zoom(2)],
  ["zoom-out", ["-"], () => zoom(0.5)],
  ["left", ["ArrowLeft"], () => pan(-0.25)],
  ["right", ["ArrowRight"], () => pan(0.25)],
  ["fit", ["0"], fit],
  [null, ["n"], () => jump(1)],
  [null, ["p"], () => jump(-1)],
  [null, ["."], () => stepAlongLane(1)],
  [null, [","], () => stepAlongLane(-1)],
  [null, ["ArrowDown"], () => changeLane(1)],
  [null, ["ArrowUp"], () => changeLane(-1)],
  [null, ["Escape"], deselect],
];
for (const [id, , action] of ACTIONS) if (id) byId(id).addEventListener("click", action);

// The arrow keys keep their usual work: scrolling the page, or the table that has the focus.
function isForScrolling({ key, target }) {
  if (key === "ArrowUp" || key === "ArrowDown") return target !== chart;
  return (key === "ArrowLeft" || key === "ArrowRight") && target.matches(".scroll");
}

addEventListener("keydown", (event) => {
  const found = ACTIONS.find(([, keys]) => keys.includes(event.key));
  if (!found || event.ctrlKey || event.metaKey || event.altKey || isForScrolling(event)) return;
  event.preventDefault();
  found[2]();
});
