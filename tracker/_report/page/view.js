"use strict";
// The view is all that the user has chosen. It lives after the # of the address, so a reload or a
// link restores it.

/** @returns {View} */
const openingView = () => ({
  filter: "", rows: "runs", sort: "", columns: null, draw: "auto", on: [], off: [], colors: new Map(), seeds: true,
  branches: false, step: null, run: "", metric: "", tables: new Map(),
  tab: "Curves", charts: "", x: "step", smoothing: 0, log: false, clip: false,
  zoom: new Map(), heights: new Map(), large: [], steps: new Map(),
  result: "", against: "", brushes: new Map(), client: "", same: false, theme: "",
});

/** @typedef {(value: any) => boolean} Check */
/** @type {Check} */
const isTexts = (value) => Array.isArray(value) && value.every((item) => typeof item === "string");
/** @type {Check} */
const isSpan = (value) => Array.isArray(value) && value.length === 2 && value.every(Number.isFinite) && value[0] < value[1];
/** @type {(check: Check) => Check} */
const isMapOf = (check) => (pairs) =>
  Array.isArray(pairs) && pairs.every((pair) => Array.isArray(pair) && typeof pair[0] === "string" && check(pair[1]));

/** A link may have been cut short or edited, so each part is checked. The rest are text or flags. @type {Record<string, Check>} */
const VIEW_CHECKS = {
  columns: isTexts, on: isTexts, off: isTexts, large: isTexts,
  zoom: isMapOf(isSpan), heights: isMapOf(isSpan), steps: isMapOf(Number.isFinite),
  colors: isMapOf((value) => Number.isInteger(value) && value >= 0), step: Number.isInteger, tables: isMapOf((value) => typeof value === "string"),
  brushes: isMapOf((value) => isSpan(value) || isTexts(value)),
  smoothing: (value) => typeof value === "number" && value >= 0 && value <= 1,
  x: (value) => /^(step|epoch|time|metric:.+)$/.test(value),
  theme: (value) => value === "light" || value === "dark",
};

/** @param {View} view */
function encodeView(view) {
  /** @param {View} each */
  const spelt = (each) => Object.entries(each).map(([name, value]) =>
    [name, typeof value === "string" ? value : JSON.stringify(value instanceof Map ? [...value] : value)]);
  const usual = spelt(openingView());
  return new URLSearchParams(spelt(view).filter(([, text], i) => text !== usual[i][1])).toString();
}

/** @param {string} text @returns {View} */
function decodeView(text) {
  const [view, given] = [openingView(), new URLSearchParams(text)];
  for (const [name, usual] of Object.entries(view)) {
    const written = given.get(name);
    if (written === null) continue;
    try {
      const value = typeof usual === "string" ? written : JSON.parse(written);
      const sound = VIEW_CHECKS[name]?.(value) ?? typeof value === typeof usual;
      if (sound) Object.assign(view, { [name]: usual instanceof Map ? new Map(value) : value });
    } catch {
      continue; // that part keeps its usual value
    }
  }
  return view;
}

/** @param {ParentNode} root */
const savedView = (root) => /** @type {HTMLMetaElement} */ (root.querySelector("meta[name=view]"));

/** Reads the view from the address and writes it there. */
class Address {
  /** @type {number[]} */
  #writes = [];
  #timer = 0;

  read() {
    return decodeView(location.hash.slice(1) || savedView(document).content);
  }

  /** Safari allows 100 changes in 30 seconds, so during a long gesture they wait. @param {View} view */
  write(view) {
    const now = performance.now();
    clearTimeout(this.#timer);
    this.#writes = this.#writes.filter((time) => time > now - 30000);
    const change = () => {
      // An empty address would mean the view that the file was saved with.
      const text = encodeView(view) || (savedView(document).content && "tab=Curves");
      if (text === location.hash.slice(1)) return;
      this.#writes.push(now);
      history.replaceState(null, "", `#${text}`);
    };
    if (this.#writes.length < 60) change();
    else this.#timer = setTimeout(change, 800);
  }
}

/**
 * A copy of a map with one key set, or dropped if the value is null.
 * @template V
 * @param {Map<string, V>} map @param {string} key @param {V | null} value
 */
function withEntry(map, key, value) {
  const copy = new Map(map);
  if (value === null) copy.delete(key);
  else copy.set(key, value);
  return copy;
}
