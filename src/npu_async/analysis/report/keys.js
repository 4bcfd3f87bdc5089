// The keyboard and the toolbar.

const compare = (a, b) => a.start - b.start || (a.fields.seq ?? -1) - (b.fields.seq ?? -1);
const rows = data.lanes.map(() => []);
for (const item of items) rows[item.lane.row].push(item);
for (const row of rows) row.sort(compare);

// Returns the selection, unless the user has panned away from it.
const anchor = () => (view.selected && isInView(view.selected) ? view.selected : null);

// Returns the next of `sorted` after the anchor or, with none, from the edge of the view.
function following(sorted, direction) {
  const here = anchor();
  const index = sorted.indexOf(here);
  if (index >= 0) return sorted[index + direction];
  if (direction > 0) return sorted.find((item) => (here ? compare(item, here) > 0 : item.to >= view.from));
  return sorted.findLast((item) => (here ? compare(item, here) < 0 : item.from <= view.to));
}

// Goes to the next key event, or with a direction of -1 to the previous one.
function jump(direction) {
  const next = following(jumps, direction);
  if (next) jumpTo(next);
}

// Selects the next or the previous item of the same lane.
function stepAlongLane(direction) {
  const hasOps = (row) => row.some((item) => item.lane.title !== "events" && isInView(item));
  const row = view.selected ? rows[view.selected.lane.row] : (rows.find(hasOps) ?? rows[0]);
  const next = following(row ?? [], direction);
  if (next) reveal(next);
}

// Selects the nearest item of the next lane below or above that has any.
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
  { button: "zoom-in", keys: ["+", "="], action: () => zoom(2) },
  { button: "zoom-out", keys: ["-"], action: () => zoom(0.5) },
  { button: "left", keys: ["ArrowLeft"], action: () => pan(-0.25) },
  { button: "right", keys: ["ArrowRight"], action: () => pan(0.25) },
  { button: "fit", keys: ["0"], action: fit },
  { keys: ["n"], action: () => jump(1) },
  { keys: ["p"], action: () => jump(-1) },
  { keys: ["."], action: () => stepAlongLane(1) },
  { keys: [","], action: () => stepAlongLane(-1) },
  { keys: ["ArrowDown"], action: () => changeLane(1) },
  { keys: ["ArrowUp"], action: () => changeLane(-1) },
  { keys: ["Escape"], action: deselect },
];
for (const { button, action } of ACTIONS) if (button) byId(button).addEventListener("click", action);

// Returns whether an arrow key keeps its usual work of scrolling the page, or a focused table.
function isForScrolling({ key, target }) {
  if (key === "ArrowUp" || key === "ArrowDown") return target !== chart;
  return (key === "ArrowLeft" || key === "ArrowRight") && target.matches(".scroll");
}

addEventListener("keydown", (event) => {
  const found = ACTIONS.find(({ keys }) => keys.includes(event.key));
  if (!found || event.ctrlKey || event.metaKey || event.altKey || isForScrolling(event)) return;
  event.preventDefault();
  found.action();
});
