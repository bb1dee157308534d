"use strict";
// The panel of machines' readings: a chart for each, with a line for each node of each run.

/** @param {string} name @returns {Wording | undefined} */
function readingWord(name) {
  if (name.endsWith("utilization")) return format.percent;
  if (name.endsWith("power")) return (watts, digits) => `${format.number(watts, digits)} W`;
  if (/^disk\/.*_rate$/.test(name)) return (bytes, digits) => `${format.bytes(bytes, digits)}/s`;
  return /memory|^disk\/free$/.test(name) ? format.bytes : undefined;
}

/** @implements {Panel} */
class SystemPanel {
  title = "System";
  controls = ["names", "lines", "zoom"];
  #key = el("div", { class: "key" });

  /** @param {Page} page */
  constructor(page) {
    this.charts = new LineCharts(page, this.title);
    this.node = el("div", {}, this.#key, this.charts.grid.node);
  }

  /** @param {Shown[]} shown */
  applies(shown) {
    return shown.some(({ extras }) => extras?.system.length);
  }

  /** Readings follow the clock and not the step, so seeds have no moment in common to average at. @param {Shown[]} shown */
  update(shown) {
    const nodes = shown.flatMap((item) => {
      const own = d3.groups(item.extras?.system ?? [], ({ name }) => Number(name.match(/^node(\d+)\//)?.[1] ?? 0));
      return d3.sort(own, ([number]) => number).map(([number, readings]) => {
        const host = readings[0].host && ` (${readings[0].host})`;
        return { item, readings, label: own.length > 1 ? `${item.run.name}, node ${number}${host}` : item.run.name };
      });
    }).map((node, i) => ({ ...node, style: styleOf(i) }));
    fill(this.#key, nodes.map(({ label, style }) => el("span", { class: "cut", "data-run": label, title: label }, swatch(style), label)));
    const lines = nodes.flatMap(({ item, readings, label, style }) => readings.map(({ name, id }) => (
      { title: name.replace(/^node\d+\//, ""), label, style, tag: label, members: [{ item, id }] })));
    this.charts.show(d3.groups(lines, ({ title }) => title).sort(([a], [b]) => byName(a, b))
      .map(([title, own]) => ({ title, word: readingWord(title), lines: () => own })), "time");
  }

  focus() {
    return this.charts.focus();
  }
}
