"use strict";
// The panels of line charts, which zoom together.

/** @type {WeakMap<Details, Map<string, string>>} */
const METRIC_IDS = new WeakMap();

/** @param {Details} details @param {string} name */
const metricId = (details, name) => kept(METRIC_IDS, details, () => new Map(details.metrics.map((each) => [each.name, each.id]))).get(name);

class LineCharts {
  axis = "step";

  /** @param {Page} page @param {string} tab */
  constructor(page, tab) {
    this.page = page;
    this.tab = tab;
    /** @type {Grid<ChartSpec, Chart>} */
    this.grid = new Grid(page, (title) => new Chart(page, title, (range, heights) => page.change({
      zoom: withEntry(page.view.zoom, tab, range), heights: withEntry(page.view.heights, title, heights),
    })), (chart, spec) => this.#load(chart, spec));
  }

  /** @param {ChartSpec[]} specs @param {string} axis */
  show(specs, axis) {
    this.axis = axis;
    this.grid.show(specs);
  }

  /** @param {Chart} chart @param {ChartSpec} spec */
  async #load(chart, spec) {
    const { axis, page: { view, source } } = this;
    const range = view.zoom.get(this.tab) ?? null;
    const metric = axis.startsWith("metric:") ? axisName(axis) : null;
    /** @param {Shown} item */
    const placeable = ({ details, extras }) => (metric !== null ? metricId(details, metric) : axis !== "epoch" || extras?.epochs.steps.length);
    const asked = spec.lines();
    const wanted = asked.map((line) => ({ ...line, members: line.members.filter(({ item }) => placeable(item)) })).filter(({ members }) => members.length);
    /** @type {CurveKey[][]} */
    const sets = wanted.map(({ members }) => [
      ...members.map(({ item, id }) => /** @type {CurveKey} */ ([item.run, id])),
      ...(metric === null ? [] : members.map(({ item }) => /** @type {CurveKey} */ ([item.run, metricId(item.details, metric)]))),
    ]);

    /** @type {string[]} */
    const failures = [];
    /** @param {Span} [steps] */
    const read = async (steps) => (await Promise.allSettled(source.curves(sets, steps))).flatMap((result, i) => {
      if (result.status === "fulfilled") return lineOf(wanted[i], result.value, axis, Boolean(spec.marked));
      failures.push(`not loaded: ${reasonOf(result.reason)}`);
      return [];
    });
    let lines = await read();
    const whole = extent(lines.flatMap(({ xs }) => [xs[0], xs[xs.length - 1]])) ?? [0, 1];
    if (source.live && range && lines.some((line) => line.counts)) {
      const steps = axis === "step" ? range : extent(lines.flatMap((line) => extent(line.steps.subarray(...visible(line.xs, range))) ?? []));
      if (steps) lines = await read(steps);
    }

    return () => {
      for (const line of lines) line.smoothed = smoothedOf(line, view.smoothing, range);
      const { log, clip } = view;
      chart.draw(lines, whole, { axis, range, heights: view.heights.get(spec.title) ?? null, log, clip, word: spec.word ?? format.number });
      chart.everyPoint = async () => {
        if (!source.live || !lines.some((line) => line.counts)) return lines;
        const curves = await Promise.all(source.curves(sets, (axis === "step" && range) || undefined, true));
        return curves.map((each, i) => lineOf(wanted[i], each, axis, Boolean(spec.marked)));
      };
      const count = (/** @type {LineSpec[]} */ each) => d3.sum(each, ({ members }) => members.length);
      chart.figure.drawn(chart, [
        failures[0],
        ...caveats(lines, range),
        ...notesOn(wanted.filter(({ members }) => members.length > 1).map(({ members }) => members[0].item.setting)),
        count(wanted) < count(asked) && `runs with no ${metric ?? "epochs"} are left out`,
        metric !== null && lines.some(({ guessed }) => guessed?.includes(1)) && `≈ ${metric} is interpolated, or averaged over seeds`,
        log && lines.some(({ ys }) => ys.some((y) => y <= 0)) && "values ≤ 0 are left out",
        clip && "outliers are clipped",
      ], spec.keyed);
    };
  }
}

/**
 * `curves` has one for each member, and then those of the axis if that is a metric.
 * @param {LineSpec} spec @param {Curve[]} curves @param {string} axis @param {boolean} marked @returns {Line}
 */
function lineOf({ label, style, members }, curves, axis, marked) {
  const rulers = members.map(({ item: { extras } }, i) => {
    if (axis === "epoch" && extras) return { steps: extras.epochs.steps, values: extras.epochs.numbers.map(Number), endless: true };
    const other = curves[members.length + i];
    return other ? { steps: other.steps, values: other.values, endless: false } : null;
  });
  const traces = members.map(({ item }, i) => traceOf(item.run.name, curves[i], axis, rulers[i]));
  const own = traces.map((trace) => ({ ...pointsOf(trace), name: trace.name, total: trace.total }));
  const marks = members.flatMap(({ item: { run, details } }, i) => details.moments.filter(({ mark }) => marked && mark).map(({ mark, step, time, text }) => {
    const ruler = rulers[i];
    return { kind: mark, x: ruler ? measureOn(ruler, step) : axis === "time" ? Number(time) : step, text: `${run.name}: ${text}` };
  }));
  return {
    ...(traces.length > 1 ? overSeeds(traces) : own[0]),
    label: traces.length > 1 || !marked ? label : traces[0].name, // the axis may have left one seed
    style, marks, members: own, runs: traces.map(({ name }) => name), smoothed: null,
  };
}

/** One chart for each name, with a line for each setting that has it.
 * @param {Shown[]} shown @param {(item: Shown) => CurveName[]} curvesOf */
function overlaid(shown, curvesOf) {
  /** @type {Map<string, {rank: number, members: LineSpec["members"]}>} */
  const named = new Map();
  for (const item of shown) {
    for (const { name, rank, id } of curvesOf(item)) {
      const chart = kept(named, name, () => ({ rank, members: [] }));
      chart.rank = Math.min(chart.rank, rank);
      chart.members.push({ item, id });
    }
  }
  return [...named].sort(([a, one], [b, other]) => one.rank - other.rank || byName(a, b)).map(([title, { members }]) => ({
    title,
    lines: () => [...Map.groupBy(members, ({ item }) => item.setting)].map(([{ label }, seeds]) => (
      { label: seeds.length > 1 ? label : seeds[0].item.run.name, style: seeds[0].item.style, members: seeds })),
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
  controls = ["names", "axis", "lines", "seeds"];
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
    this.charts.show(overlaid(shown, ({ details }) => details.metrics).map((spec) => ({ ...spec, marked: true })), this.page.view.x);
  }
}

/** @implements {Panel} */
class SystemPanel {
  title = "System";
  controls = ["names", "lines"];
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

  /** @param {Shown[]} shown */
  update(shown) {
    /** @param {string} name @returns {Wording | undefined} */
    const wordFor = (name) => {
      if (name.endsWith("utilization")) return format.percent;
      if (name.endsWith("power")) return (watts, digits) => `${format.number(watts, digits)} W`;
      if (/^disk\/.*_rate$/.test(name)) return (bytes, digits) => `${format.bytes(bytes, digits)}/s`;
      return /memory|^disk\/free$/.test(name) ? format.bytes : undefined;
    };
    // Readings follow the clock and not the step, so seeds have no moment in common to average at.
    const apart = shown.filter(({ extras }) => extras?.system.length).map((item) => (
      { ...item, setting: alone(item.run) }));
    for (const [i, item] of apart.entries()) item.style = styleOf(i);
    fill(this.#key, legend(apart));
    this.charts.show(overlaid(apart, ({ extras }) => extras?.system ?? []).map((spec) => ({ ...spec, word: wordFor(spec.title) })), "time");
  }
}
