// The panel beside the chart. Text from the log enters the page only as `textContent`.

const MAX_LISTED = 30;
const FIELD_TITLES = new Map([
  ["latency_ns", "emulated latency"],
  ["wall_latency_ns", "emulator's own latency"],
  ["called_ns", "called at"],
  ["waited_for", "waited for seq"],
  ["last_ns", "the last at"],
  ["after_source", "after the op at"],
]);
const LINE_FIELDS = ["source", "after_source"];
const LONG_VALUE = 30; // characters; a longer one gets the panel's whole width

function element(tag, text = "") {
  const made = document.createElement(tag);
  made.textContent = text;
  return made;
}

// Describes an item in one line: what, whose and when.
function summaryOf(item) {
  const what = item.name === "fault.injected" ? item.fields.spec : item.name;
  const round = item.fields.round ? `round ${item.fields.round}: ` : "";
  return `${round}${what} · ${item.lane.owner} · ${formatTime(item.start)}`;
}

function buttonFor(item, action) {
  const button = element("button", summaryOf(item));
  button.style.borderLeftColor = item.style.color;
  button.addEventListener("click", () => action(item));
  return button;
}

// Returns an item's fields as a definition list.
function fieldList(item) {
  const rows = [["where", `${item.lane.owner}, ${item.lane.title}`], ["at", formatTime(item.start, 1)]];
  if (item.end > item.start) rows.push(["lasted", formatTime(item.end - item.start, 1)]);
  const fields = Object.entries(item.fields);
  // The program's line comes first, since an error's text can fill the panel.
  fields.sort(([a], [b]) => LINE_FIELDS.includes(b) - LINE_FIELDS.includes(a));
  for (const [key, value] of fields) {
    const isTime = key.endsWith("_ns") && typeof value === "number";
    rows.push([FIELD_TITLES.get(key) ?? key, isTime ? formatTime(value, 1) : String(value)]);
  }
  const list = element("dl");
  for (const [key, value] of rows) {
    list.append(element("dt", key), element("dd", value));
    list.lastChild.classList.toggle("long", value.length > LONG_VALUE);
  }
  return list;
}

const help = [...byId("details").children];

function showHelp() {
  byId("details").classList.remove("open");
  byId("details").replaceChildren(...help);
}

// Fills the panel with an item's fields, and with buttons that `go` to related items.
function showDetails(item, neighbours, go, close) {
  const section = (title, listed) => {
    if (!listed.length) return [];
    const more = listed.length - MAX_LISTED;
    return [
      element("h3", title),
      ...listed.slice(0, MAX_LISTED).map((other) => buttonFor(other, go)),
      ...(more > 0 ? [element("p", `and ${more} more`)] : []),
    ];
  };
  const closer = element("button", "Close");
  closer.id = "close";
  closer.addEventListener("click", close);
  byId("details").classList.add("open");
  byId("details").scrollTop = 0;
  byId("details").replaceChildren(
    closer,
    element("h3", item.name),
    fieldList(item),
    ...section("Caused by", causesOf(item)),
    ...section("Led to", items.filter((other) => other.cause === item).reverse()),
    ...section("Also here", neighbours.filter((other) => other !== item)),
  );
}

// Describes the first of the items under the pointer, or hides the tooltip if there is none.
function showTooltip(hits, x, y) {
  const tooltip = byId("tooltip");
  tooltip.hidden = !hits.length;
  if (!hits.length) return;
  const [{ start, end, fields }] = hits;
  const lines = [
    summaryOf(hits[0]),
    end > start && `lasted ${formatTime(end - start)}`,
    fields.source,
    fields.after_source && `after the op at ${fields.after_source}`,
    (fields.text ?? fields.error)?.split("\n")[0],
    hits.length > 1 && `and ${hits.length - 1} more here`,
  ];
  tooltip.textContent = lines.filter(Boolean).join("\n");
  tooltip.style.left = `${Math.max(Math.min(x + 12, innerWidth - 400), 0)}px`;
  tooltip.style.top = `${y + 16}px`;
}

// Adds the lanes' labels and the legend.
function fillLabels() {
  data.lanes.forEach((lane, row) => {
    const isFirst = lane.owner !== data.lanes[row - 1]?.owner;
    const label = element("div");
    label.classList.toggle("first", isFirst);
    label.classList.toggle("culprit", lane.isCulprit);
    label.title = `${lane.owner}${lane.isCulprit ? " (a culprit)" : ""}, ${lane.title}`;
    label.append(element("b", isFirst ? lane.owner : ""), element("span", lane.title));
    byId("labels").append(label);
  });
  // The labels take the room that they need, since cut ones would read alike.
  byId("timeline").style.setProperty("--gutter", `${byId("labels").offsetWidth}px`);
  for (const style of Object.values(STYLES).reverse().filter(({ legend }) => legend)) {
    const [entry, sample] = [element("span"), element("b", style.glyph ?? "██")];
    sample.style.color = style.color;
    entry.append(sample, style.legend);
    byId("legend").append(entry);
  }
}
