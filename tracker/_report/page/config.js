"use strict";
// The panel that compares configs.

/** A value up to this long is shown whole. Of a longer one, this much is kept around each difference. */
const LONGEST_WHOLE = 60;
const CONTEXT = 24;
/** A value up to this long stays on one line. */
const SHORT_VALUE = 30;
/** Comparing takes the product of two values' numbers of words, so beyond this all of them count as changed. */
const MOST_COMPARISONS = 1e6;

/** @param {string} text */
const wordsOf = (text) => text.match(/[\p{L}\p{N}]+(?:\.\d+)?|[^]/gu) ?? [];

/** Tells for each word whether it is in the longest sequence that the two texts share. @param {string[]} own @param {string[]} other */
function sharedWords(own, other) {
  const shortest = Math.min(own.length, other.length);
  let [head, tail] = [0, 0];
  while (head < shortest && own[head] === other[head]) head++;
  while (head + tail < shortest && own.at(-1 - tail) === other.at(-1 - tail)) tail++;
  const shared = own.map((_, i) => i < head || i >= own.length - tail);
  const [a, b] = [own, other].map((words) => words.slice(head, words.length - tail));
  if (a.length * b.length > MOST_COMPARISONS) return { shared, head };
  const longest = d3.range(a.length + 1).map(() => new Uint16Array(b.length + 1));
  for (let i = a.length - 1; i >= 0; i--) {
    for (let j = b.length - 1; j >= 0; j--) longest[i][j] = a[i] === b[j] ? longest[i + 1][j + 1] + 1 : Math.max(longest[i + 1][j], longest[i][j + 1]);
  }
  for (let i = 0, j = 0; i < a.length && j < b.length;) {
    if (a[i] === b[j]) [shared[head + i], i, j] = [true, i + 1, j + 1];
    else if (longest[i + 1][j] >= longest[i][j + 1]) i++;
    else j++;
  }
  return { shared, head };
}

/** A long value with the words that `other` lacks marked, and with little of the rest. @param {string} text @param {string} other */
function difference(text, other) {
  const words = wordsOf(text);
  const { shared, head } = sharedWords(words, wordsOf(other));
  /** @type {{same: boolean, text: string}[]} */
  const parts = [];
  for (const i of d3.range(words.length + 1)) {
    if (i === head) parts.push({ same: false, text: "" }); // so that the place shows even if only the other has words here
    if (i === words.length) break;
    if (parts.at(-1)?.same !== shared[i]) parts.push({ same: shared[i], text: "" });
    parts[parts.length - 1].text += words[i];
  }
  return parts.map(({ same, text: own }, i) => {
    if (!same) return el("mark", {}, own);
    const [before, after] = [i > 0 ? own.slice(0, CONTEXT) : "", i < parts.length - 1 ? own.slice(-CONTEXT) : ""];
    return own.length > before.length + after.length + CONTEXT ? `${before} … ${after}` : own;
  });
}

/** @param {string | undefined} value @param {(string | undefined)[]} all @returns {Child} */
function configCell(value, all) {
  if (value === undefined || value.length <= LONGEST_WHOLE) return value ?? muted("not set");
  const other = all.find((each) => each !== undefined && each !== value);
  return el("details", {}, el("summary", {}, other === undefined ? shortened(value, LONGEST_WHOLE) : difference(value, other)), el("pre", {}, value));
}

/** @implements {Panel} */
class ConfigPanel {
  title = "Config";
  /** @type {HTMLInputElement} */
  #all = el("input", { type: "checkbox", change: () => this.page.change({ same: this.#all.checked }) });
  #summary = muted();
  #table = el("div", { class: "scroll", tabindex: 0 });
  #choice = el("label", {}, this.#all, "Also show keys that are the same");
  node = el("div", { class: "stack" }, el("div", { class: "card" },
    el("div", { class: "controls" }, this.#summary, this.#choice), this.#table));

  /** @param {Page} page */
  constructor(page) {
    this.page = page;
  }

  /** @param {Shown[]} shown */
  applies(shown) {
    return shown.some(({ details }) => Object.keys(details.config).length);
  }

  /** @param {Shown[]} shown */
  update(shown) {
    const keys = [...new Set(shown.flatMap(({ details }) => Object.keys(details.config)))].sort(byName);
    /** @param {string} key */
    const valuesOf = (key) => shown.map(({ details }) => own(details.config, key));
    /** @param {unknown[]} values */
    const distinct = (values) => new Set(values).size > 1;
    const differing = new Set([
      ...keys.filter((key) => distinct(valuesOf(key).filter((value) => value !== undefined))),
      ...keys.filter((key) => distinct(valuesOf(key))), // then those that some runs only lack
    ]);
    this.#all.checked = this.page.view.same;
    const listed = [...differing, ...(this.#all.checked || !differing.size ? keys.filter((key) => !differing.has(key)) : [])];
    this.#choice.hidden = !differing.size;
    this.#summary.textContent = shown.length > 1
      ? `Differences in ${differing.size} of ${format.count(keys.length, "key")}. Values unlike the first run's are shaded.`
      : format.count(keys.length, "key");
    fill(this.#table, el("table", {},
      el("thead", {}, el("tr", {}, el("th", { scope: "col" }, "Key"),
        shown.map(({ run, style }) => el("th", { scope: "col", title: run.name }, swatch(style), run.name)))),
      el("tbody", {}, listed.map((key) => el("tr", { class: differing.has(key) && "differs" },
        el("th", { scope: "row", title: key }, key.split(/(?<=[._/])/).map((word) => [word, el("wbr")])),
        valuesOf(key).map((value, _, all) => el("td", { class: `${(value?.length ?? 0) > SHORT_VALUE ? "text" : ""} ${value === all[0] ? "" : "other"}` }, configCell(value, all))))))));
  }
}
