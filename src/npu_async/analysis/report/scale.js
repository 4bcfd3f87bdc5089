// Time and its place on the axis. Times are nanoseconds.

const UNITS = [["s", 1e9], ["ms", 1e6], ["µs", 1e3], ["ns", 1]];
const MAX_SQUEEZED = 200;

// `step` is the smallest difference that has to show; by default, four digits do.
function formatTime(ns, step = Math.abs(ns) / 1000) {
  if (ns === 0) return "0";
  const [unit, size] = UNITS.find(([, size]) => Math.abs(ns) >= size) ?? UNITS.at(-1);
  const digits = Math.max(0, Math.ceil(Math.log10(size / Math.max(step, 1)) - 1e-9));
  return `${(ns / size).toLocaleString("en-US", { maximumFractionDigits: digits })} ${unit}`;
}

// The gaps between `times` that dwarf the rest, and the width that each should get.
function longWaits(times) {
  const gaps = times.slice(1).map((end, i) => ({ start: times[i], end, length: end - times[i] }));
  gaps.sort((a, b) => b.length - a.length);
  let rest = times.at(-1) - times[0];
  let found = { waits: [], width: 0 };
  // Only the exceptional few: the run's ordinary ops keep their proportions.
  const most = Math.min(Math.max(8, gaps.length / 8), MAX_SQUEEZED, gaps.length - 1);
  for (let count = 1; count <= most; count++) {
    const { length } = gaps[count - 1];
    rest -= length;
    if (length > rest / 5 && length > 4 * gaps[count].length) {
      const width = Math.min(length, rest / Math.max(Math.min(10, gaps.length - count), count));
      found = { waits: gaps.slice(0, count), width };
    }
  }
  found.waits.sort((a, b) => a.start - b.start);
  return found;
}

// Piecewise linear: a unit of position is a nanosecond, except within a squeezed wait.
class Scale {
  constructor(times, squeeze) {
    const { waits, width } = squeeze ? longWaits(times) : { waits: [] };
    this.pieces = [];
    this.length = 0;
    let now = 0;
    const add = (end, size, squeezed) => {
      if (end > now) this.pieces.push({ start: now, end, at: this.length, size, squeezed });
      this.length += size;
      now = end;
    };
    for (const wait of waits) {
      add(wait.start, wait.start - now, false);
      add(wait.end, width, true);
    }
    const end = Math.max(times.at(-1), 1);
    add(end, end - now, false);
  }

  position(time) {
    const piece = this.pieces.findLast((each) => each.start <= time) ?? this.pieces[0];
    return piece.at + ((time - piece.start) * piece.size) / (piece.end - piece.start);
  }

  time(position) {
    const inside = Math.min(Math.max(position, 0), this.length);
    const piece = this.pieces.findLast((each) => each.at <= inside);
    return piece.start + ((inside - piece.at) * (piece.end - piece.start)) / piece.size;
  }
}

function roundStep(least) {
  const power = 10 ** Math.floor(Math.log10(Math.max(least, 1)));
  return power * [1, 2, 5, 10].find((factor) => power * factor >= least);
}
