"use strict";
// The panel of metrics: a chart for each, with its seeds, its ranks and its abandoned branches.

const OVER_RANKS = /^ranks\/(.+)\/(mean|min|max)$/;

/** The curves of a metric's mean, least and greatest value over ranks, if the run has all three.
 * @param {Details} details @param {string} name */
function idsOverRanks(details, name) {
  const ids = ["mean", "min", "max"].flatMap((each) => metricId(details, `ranks/${name}/${each}`) ?? []);
  return ids.length === 3 ? ids : null;
}

/** One chart for each name, with a line for each setting that has it. @param {Shown[]} shown @param {View} view @returns {ChartSpec[]} */
function metricCharts(shown, view) {
  /** @type {Map<string, {rank: number, members: LineSpec["members"], others: LineSpec[]}>} */
  const charts = new Map();
  /** @param {string} title @param {number} rank */
  const chart = (title, rank) => {
    const found = kept(charts, title, () => ({ rank, members: [], others: [] }));
    found.rank = Math.min(found.rank, rank);
    return found;
  };
  for (const item of shown) {
    const { run, style, details, extras } = item;
    for (const { name, rank, id } of details.metrics) {
      const [, plain, part] = name.match(OVER_RANKS) ?? [];
      const [mean, ...band] = (plain && idsOverRanks(details, plain)) || [];
      if (!mean) chart(name, rank).members.push({ item, id });
      else if (part === "mean") {
        const beside = details.metrics.find((each) => each.name === plain)?.rank ?? rank;
        chart(`${plain} over ranks`, beside).others.push({ label: run.name, style, members: [{ item, id }], band });
      }
    }
    // Another metric has no values on an abandoned branch to place it by.
    for (const { name, rank, id, attempt } of view.branches && !view.x.startsWith("metric:") ? extras?.branches ?? [] : []) {
      const label = `${run.name}, abandoned in attempt ${attempt}`;
      if (!OVER_RANKS.test(name)) chart(name, rank).others.push({ label, style: { ...style, dash: [2, 3] }, members: [{ item, id }], abandoned: true });
    }
  }
  return [...charts].sort(([a, one], [b, other]) => one.rank - other.rank || byName(a, b)).map(([title, { members, others }]) => ({
    title, marked: true,
    lines: () => [
      ...[...Map.groupBy(members, ({ item }) => item.setting)].map(([{ label }, seeds]) => ({ label, style: seeds[0].item.style, members: seeds })),
      ...others,
    ],
  }));
}

/** @param {Shown[]} shown */
function legend(shown) {
  const settings = [...Map.groupBy(shown, (item) => item.setting).values()];
  const full = settings.map(([{ run, setting }, other]) => (other ? setting.label : run.name));
  return [
    differingParts(full).map((name, i) => el("span", { class: "cut", "data-run": settings[i][0].run.name, title: full[i] },
      swatch(settings[i][0].style), name, settings[i].length > 1 && muted(` ×${settings[i].length}`))),
    settings.length < shown.length && muted(`×n is the mean ± sd of n seeds${shown.length <= MOST_FAINT_LINES ? ", and each faint line is one seed" : ""}`),
  ];
}

/** @implements {Panel} */
class CurvesPanel {
  title = "Curves";
  controls = ["names", "axis", "lines", "zoom", "seeds", "branches"];
  #key = el("div", { class: "key" });

  /** @param {Page} page */
  constructor(page) {
    this.page = page;
    this.charts = new LineCharts(page, this.title);
    this.node = el("div", {}, this.#key, this.charts.grid.node);
  }

  applies() {
    return true;
  }

  /** @param {Shown[]} shown */
  update(shown) {
    fill(this.#key, legend(shown), marksKey());
    this.charts.show(metricCharts(shown, this.page.view), this.page.view.x);
  }

  focus() {
    return this.charts.focus();
  }
}
