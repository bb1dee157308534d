"use strict";
// Wording numbers and names.

/** @type {Map<number, Intl.NumberFormat>} */
const NUMBER_FORMATS = new Map();
const DATE_FORMAT = new Intl.DateTimeFormat(undefined, {
  year: "numeric", month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", hourCycle: "h23",
});

const CLOCK_FORMAT = new Intl.DateTimeFormat(undefined, {
  month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23",
});

/** With 0 digits it rounds to a whole number. @param {number} digits */
const numberFormat = (digits) => kept(NUMBER_FORMATS, digits, () =>
  new Intl.NumberFormat("en", digits ? { maximumSignificantDigits: digits } : { maximumFractionDigits: 0 }));

const format = {
  /** @type {Wording} */
  number(value, digits = 4) {
    const size = Math.abs(value);
    if (!Number.isFinite(value)) return String(value).replace("Infinity", "∞");
    if (size >= 1e9 || (size < 1e-4 && size > 0)) {
      const [mantissa, power] = value.toExponential(digits - 1).split("e");
      return `${Number(mantissa)}e${Number(power)}`;
    }
    return numberFormat(size >= 10 ** digits ? 0 : digits).format(value);
  },
  /** Returns a wording with so many decimals. @param {number} decimals @returns {Wording} */
  fixed(decimals) {
    const fixed = new Intl.NumberFormat("en", { minimumFractionDigits: decimals, maximumFractionDigits: decimals });
    return (value) => (Math.abs(value) < 1e9 ? fixed.format(value) : format.number(value));
  },
  /** @param {number} value */
  whole: (value) => numberFormat(0).format(value),
  /** @type {(n: number, noun: string) => string} */
  count: (n, noun) => `${format.whole(n)} ${noun}${n === 1 ? "" : "s"}`,
  /** @type {Wording} */
  percent: (value, digits = 3) => `${format.number(value, digits)}%`,
  /** @type {Wording} */
  bytes(value, digits = 3) {
    const power = Math.max(0, Math.min(4, Math.floor(Math.log10(Math.abs(value) || 1) / 3)));
    return `${format.number(value / 1000 ** power, digits)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
  },
  /** @type {Wording} */
  duration(seconds, digits = 3) {
    if (!(seconds >= 60)) return `${format.number(seconds, digits)} s`;
    const whole = Math.round(seconds);
    const amounts = [whole / 86400, (whole / 3600) % 24, (whole / 60) % 60, whole % 60].map(Math.floor);
    const end = amounts.findIndex(Boolean) + (digits > 3 ? 4 : 2);
    return amounts.flatMap((amount, i) => (amount && i < end ? `${amount}${"dhms"[i]}` : [])).join(" ");
  },
  /** @param {number} seconds */
  date: (seconds) => (Math.abs(seconds) < 8e12 ? DATE_FORMAT.format(seconds * 1000) : String(seconds)),
  /** @param {number} seconds */
  clock: (seconds) => (Math.abs(seconds) < 8e12 ? CLOCK_FORMAT.format(seconds * 1000) : String(seconds)),
  /** Says how far a reading is from the step that was asked for. @type {(at: number, asked: number) => string} */
  away: (at, asked) => (at === asked ? "at this step"
    : `at step ${numberFormat(0).format(at)}, ${format.count(Math.abs(at - asked), "step")} ${at < asked ? "earlier" : "later"}`),
};

/** @param {string} text @param {number} most */
const shortened = (text, most) => ([...text].length > most ? `${[...text].slice(0, most - 1).join("")}…` : text);

/**
 * Long names with "…" for the words that all of them share, so that what differs is what shows.
 * @param {string[]} names
 */
function differingParts(names) {
  if (names.length < 2 || names.every((name) => name.length <= 24)) return names;
  // A word takes the separator after it. The minus in 1e-3 is no separator.
  const split = names.map((name) => name.match(/(?:\de-\d|[^\s,/_-])*[\s,/_-]*/g)?.filter(Boolean) ?? []);
  const shortest = Math.min(...split.map((words) => words.length));
  /** @param {number} i */
  const same = (i) => split.every((words) => words.at(i) === split[0].at(i));
  let [head, tail] = [0, 0];
  while (head < shortest - 1 && same(head)) head++;
  while (head + tail < shortest - 1 && same(-1 - tail)) tail++;
  const even = split.every((words) => words.length === shortest);
  return split.map((words) => {
    const differs = words.map((_, i) => i >= head && i < words.length - tail && !(even && same(i)));
    // A bare number needs the word before it, as in lr_0.1.
    const shown = differs.map((own, i) => own || (differs[i + 1] && /^\d/.test(words[i + 1])));
    const parts = words.map((word, i) => (shown[i] ? word : shown[i - 1] === false ? "" : "…"));
    return shown.includes(true) ? parts.join("").replace(/[\s,/_-]+…/g, "…") : words.join("");
  });
}

/** How many letters must be added, dropped, changed or swapped. @param {string} a @param {string} b */
function editDistance(a, b) {
  const rows = [Array.from({ length: b.length + 1 }, (_, j) => j)];
  for (let i = 1; i <= a.length; i++) {
    const [above, row] = [rows[i - 1], [i]];
    for (let j = 1; j <= b.length; j++) {
      const swap = i > 1 && a[i - 1] === b[j - 2] && a[i - 2] === b[j - 1] ? rows[i - 2][j - 2] + 1 : Infinity;
      row[j] = Math.min(above[j] + 1, row[j - 1] + 1, above[j - 1] + Number(a[i - 1] !== b[j - 1]), swap);
    }
    rows.push(row);
  }
  return rows[a.length][b.length];
}

/** Says that no run has a name, and which are like it. @param {string} typed @param {string[]} names */
function unknownName(typed, names) {
  const wanted = typed.toLowerCase();
  const most = Math.max(1, Math.floor(wanted.length / 3));
  const spellings = new Set(names.flatMap((name) => [name, name.slice(name.indexOf(".") + 1), name.slice(name.lastIndexOf(".") + 1)]));
  const near = [...spellings]
    .filter((name) => Math.abs(name.length - wanted.length) <= most)
    .map((name) => ({ name, distance: editDistance(wanted, name.toLowerCase()) }))
    .filter(({ distance }) => distance <= most)
    .sort((a, b) => a.distance - b.distance);
  const hint = near.length ? ` Did you mean ${near.slice(0, 3).map(({ name }) => name).join(" or ")}?` : "";
  return `No run has a key or metric called “${typed}”.${hint}`;
}
