"use strict";
// A grid of line charts, which zoom together, and loading their curves.

/** @type {WeakMap<Details, Map<string, string>>} */
const METRIC_IDS = new WeakMap();

/** @param {Details} details @param {string} name */
const metricId = (details, name) => kept(METRIC_IDS, details, () => new Map(details.metrics.map((each) => [each.name, each.id]))).get(name);

class LineCharts {
  axis = "step";
  /** The steps that the zoom shows, on any of the charts. @type {Span | null} */
  #steps = null;

  /** @param {Page} page @param {string} tab */
  constructor(page, tab) {
    this.page = page;
    this.tab = tab;
    /** @type {Grid<ChartSpec, Chart>} */
    this.grid = new Grid(page, (title) => new Chart(page, title, (range, heights) => page.zoom(tab, range, title, heights)),
      (chart, spec) => this.#load(chart, spec));
  }

  /** @param {ChartSpec[]} specs @param {string} axis */
  show(specs, axis) {
    [this.axis, this.#steps] = [axis, null];
    this.grid.show(specs);
  }

  /** @returns {Focus[]} */
  focus() {
    const steps = this.#steps;
    if (!steps) return [];
    return this.grid.specs.flatMap((spec) => spec.lines()).flatMap((line) => setOf(line, this.axis)).map(([run, id]) => [run, id, [steps]]);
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
    const sets = wanted.map((line) => setOf(line, axis));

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
    const steps = range && (axis === "step" ? range : extent(lines.flatMap((line) => extent(line.steps.subarray(...visible(line.xs, range))) ?? [])));
    if (steps) this.#steps = extent([...steps, ...(this.#steps ?? [])]);
    if (steps && source.live && lines.some((line) => line.counts)) lines = await read(steps);

    return () => {
      for (const line of lines) line.smoothed = smoothedOf(line, view.smoothing, range);
      const { log, clip } = view;
      chart.draw(lines, whole, { axis, range, heights: view.heights.get(spec.title) ?? null, log, clip, word: spec.word ?? format.number, step: view.step });
      chart.everyPoint = async () => {
        if (!source.live || !lines.some((line) => line.counts)) return lines;
        const curves = await Promise.all(source.curves(sets, (axis === "step" && range) || undefined, true));
        return curves.map((each, i) => lineOf(wanted[i], each, axis, Boolean(spec.marked)));
      };
      const count = (/** @type {LineSpec[]} */ each) => d3.sum(each, ({ members }) => members.length);
      chart.figure.drawn(chart, [
        failures[0],
        chart.emptiness,
        lines.some(({ band }) => band) && "the mean over ranks, in a band from the lowest to the highest",
        lines.some(({ abandoned }) => abandoned) && "dotted lines are abandoned branches",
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

/** A line's curves: one for each member, then those of the axis if that is a metric, and last its band's.
 * @param {LineSpec} line @param {string} axis @returns {CurveKey[]} */
function setOf({ members, band = [] }, axis) {
  const rulers = axis.startsWith("metric:") ? members.map(({ item }) => ({ item, id: metricId(item.details, axisName(axis)) ?? "" })) : [];
  return [...members, ...rulers, ...band.map((id) => ({ item: members[0].item, id }))].map(({ item, id }) => [item.run, id]);
}

/** @param {Curve} curve @param {Float64Array} steps @param {(...values: number[]) => number} pick */
const valuesAt = (curve, steps, pick) => steps.map((step) => {
  const logged = curve.values.subarray(...within(curve.steps, [step, step]));
  return logged.length ? logged.reduce((a, b) => pick(a, b)) : NaN;
});

/** @param {LineSpec} spec @param {Curve[]} curves Those of `setOf`. @param {string} axis @param {boolean} marked @returns {Line} */
function lineOf({ label, style, members, band, abandoned = false, tag }, curves, axis, marked) {
  const rulers = members.map(({ item: { extras } }, i) => {
    if (axis === "epoch" && extras) return { steps: extras.epochs.steps, values: extras.epochs.numbers.map(Number), endless: true };
    const other = axis.startsWith("metric:") && curves[members.length + i];
    return other ? { steps: other.steps, values: other.values, endless: false } : null;
  });
  const traces = members.map(({ item }, i) => traceOf(item.run.name, curves[i], axis, rulers[i]));
  const own = traces.map((trace) => ({ ...pointsOf(trace), name: trace.name, total: trace.total }));
  const marks = members.flatMap(({ item: { run, details } }, i) => details.moments.filter(({ mark }) => marked && mark && !abandoned).map(({ mark, step, elapsed, text }) => {
    const ruler = rulers[i];
    return { kind: mark, x: ruler ? measureOn(ruler, step) : axis === "time" ? Number(elapsed) : step, text: `${run.name}: ${text}` };
  }));
  const [lowest, highest] = curves.slice(-2);
  return {
    ...(traces.length > 1 ? overSeeds(traces) : own[0]),
    label: traces.length > 1 || !marked || abandoned ? label : traces[0].name, // the axis may have left one seed
    style, marks, abandoned, members: own, runs: tag ? [tag] : traces.map(({ name }) => name), smoothed: null,
    band: band ? { lows: valuesAt(lowest, own[0].steps, Math.min), highs: valuesAt(highest, own[0].steps, Math.max) } : null,
  };
}
