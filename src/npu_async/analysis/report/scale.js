// Time and its place on the axis. Times are nanoseconds.

const UNITS = [["s", 1e9], ["ms", 1e6], ["µs", 1e3], ["ns", 1]];
const MAX_SQUEEZED = 200;
const LONG_IDLE = 1e9;

// Writes a time with its unit. `step` is the smallest difference that has to show. By default
// four digits do, but at least milliseconds, so that the times after a hang differ.
function formatTime(ns, step = Math.min(Math.abs(ns) / 1000, 1e6)) {
  if (ns === 0) return "0";
  const [unit, size] = UNITS.find(([, size]) => Math.abs(ns) >= size) ?? UNITS.at(-1);
  const digits = Math.max(0, Math.ceil(Math.log10(size / Math.max(step, 1)) - 1e-9));
  return `${(ns / size).toLocaleString("en-US", { maximumFractionDigits: digits })} ${unit}`;
}

// Returns how many of `gaps`, which come longest first, dwarf the rest.
function countDwarfing(gaps, total) {
  // Only an exceptional few count, so that the run's ordinary ops keep their proportions.
  const most = Math.min(Math.max(8, gaps.length / 8), MAX_SQUEEZED, gaps.length - 1);
  let [rest, found] = [total, 0];
  for (let count = 1; count <= most; count++) {
    const { length } = gaps[count - 1];
    rest -= length;
    if (length > rest / 5 && length > 4 * gaps[count].length) found = count;
  }
  return found;
}

// Returns the gaps between `times` to squeeze, each with its width. Waits of many lengths, as in
// a back-off, do not dwarf each other, so any long gap in which none of `kernels` runs counts too.
function longWaits(times, kernels) {
  const gaps = times.slice(1).map((end, i) => ({ start: times[i], end, length: end - times[i] }));
  gaps.sort((a, b) => b.length - a.length);
  const total = times.at(-1) - times[0];
  const slow = kernels.filter((kernel) => kernel.end - kernel.start >= LONG_IDLE);
  const isIdle = (gap) => !slow.some(({ start, end }) => start <= gap.start && gap.end <= end);
  const idle = gaps.filter((gap) => gap.length >= LONG_IDLE && isIdle(gap));
  const dwarfing = gaps.slice(0, countDwarfing(gaps, total));
  const waits = [...new Set([...dwarfing, ...(idle.length <= MAX_SQUEEZED ? idle : [])])];
  const rest = waits.reduce((left, wait) => left - wait.length, total) || total;
  const width = rest / Math.max(Math.min(10, gaps.length - waits.length), waits.length);
  waits.sort((a, b) => a.start - b.start);
  return waits.map((wait) => ({ ...wait, width: Math.min(width, wait.length / 4) }));
}

// Maps times to positions and back. A unit of position is a nanosecond, except in a squeezed wait.
class Scale {
  constructor(times, waits) {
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
      add(wait.end, wait.width, true);
    }
    const end = Math.max(times.at(-1), 1);
    add(end, end - now, false);
  }

  position(time) {
    const piece = this.pieces.findLast(({ start }) => start <= time) ?? this.pieces[0];
    return piece.at + ((time - piece.start) * piece.size) / (piece.end - piece.start);
  }

  time(position) {
    const inside = Math.min(Math.max(position, 0), this.length);
    const piece = this.pieces.findLast(({ at }) => at <= inside);
    return piece.start + ((inside - piece.at) * (piece.end - piece.start)) / piece.size;
  }
}

// Returns the smallest of 1, 2 or 5 times a power of ten that is not below `least`.
function roundStep(least) {
  const power = 10 ** Math.floor(Math.log10(Math.max(least, 1)));
  return power * [1, 2, 5, 10].find((factor) => power * factor >= least);
}
