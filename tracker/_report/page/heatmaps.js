"use strict";
// Histograms over time, and layers against steps. Each cell is one logged number, never a blend.

const SHADES = 48;

/**
 * A cell reaches from `low` to `high` up its column. Its `share` chooses its colour, and is NaN
 * for a reading that is no number.
 * @typedef {{low: number, high: number, share: number}} Cell
 * @typedef {object} HeatData
 * @property {number[]} steps
 * @property {number} total How many steps were logged.
 * @property {Cell[][]} cells
 * @property {Span} range
 * @property {(height: number) => {values: number[], words: string[]}} ticks
 * @property {[low: string, high: string, title: string]} key
 * @property {(column: number, cell: Cell | undefined) => [Child, Child][]} describe
 * @property {() => Row[]} rows
 * @property {string | false} note
 * @property {number} [leastHeight]
 */

/** @param {HistogramData} data @returns {HeatData} */
function histogramMap({ columns, total }) {
  const range = widened(extent(columns.flatMap(({ edges }) => edges.map(Number))) ?? [0, 1]);
  const cells = columns.map(({ edges, counts }) => {
    const bins = counts.map((count, i) => ({ low: Number(edges[i]), high: Number(edges[i + 1]), count }));
    // Bins may differ in width, so the colour is the count for each unit of width.
    /** @param {typeof bins[0]} bin */
    const density = ({ low, high, count }) => count / Math.max(high - low, 1e-9 * (range[1] - range[0]));
    const peak = d3.max(bins, density) || 1;
    return bins.filter(({ count }) => count).map((bin) => ({ ...bin, share: Math.sqrt(density(bin) / peak) }));
  });
  return {
    steps: columns.map(({ step }) => step), total, cells, range,
    key: ["0", "peak", "density at each step"],
    note: columns.some((each) => each.non_finite) && "NaN and ∞ are not in the bins",
    ticks(height) {
      const values = d3.ticks(...range, height / 40);
      return { values, words: labels(values, format.number) };
    },
    describe(i, cell) {
      const { counts, sum, sum_squares, non_finite } = columns[i];
      const [count, bin] = [d3.sum(counts), cells[i].find((each) => each === cell)];
      const mean = Number(sum) / count;
      /** @type {[Child, Child][]} */
      const pairs = [
        [bin && `${format.number(bin.low, 5)} to ${format.number(bin.high, 5)}`, bin && format.whole(bin.count)],
        ["all values", format.whole(count)],
        ["mean", format.number(mean, 5)],
        ["RMS", format.number(Math.sqrt(Number(sum_squares) / count), 5)],
        [non_finite > 0 && "NaN or ∞", format.whole(non_finite)],
      ];
      return pairs.filter(([name]) => name);
    },
    rows: () => [["step", "from", "to", "count"], ...columns.flatMap(({ step, edges, counts }) =>
      counts.map((count, i) => [step, Number(edges[i]), Number(edges[i + 1]), count]))],
  };
}

/** The first block is at the top. @param {LayersData} data @returns {HeatData} */
function layersMap({ blocks, steps, values, total }) {
  const positive = values.flat().map(Number).filter((value) => value > 0);
  const [low, high] = extent(positive) ?? [0, 0];
  const log = high > 20 * low;
  const bounds = log ? [low, high] : extent(values.flat().filter((value) => value !== null).map(Number)) ?? [0, 0];
  const shade = (log ? d3.scaleLog() : d3.scaleLinear()).domain(bounds).clamp(true);
  const names = blocks.map((name) => (name.length > 22 ? `…${[...name].slice(-21).join("")}` : name));
  return {
    steps, total, range: [-blocks.length, 0], leastHeight: Math.min(12 * blocks.length, 600),
    cells: values.map((column) => column.flatMap((value, row) => (value === null ? []
      : { low: -row - 1, high: -row, share: Number.isFinite(Number(value)) ? shade(Number(value)) : NaN }))),
    key: [format.number(bounds[0], 3), format.number(bounds[1], 3), log ? "(log scale)" : ""],
    note: values.flat().some((value) => typeof value === "string") && "red is NaN or ∞",
    ticks(height) {
      const rows = d3.range(0, blocks.length, Math.ceil((12 * blocks.length) / height));
      return { values: rows.map((row) => -row - 0.5), words: rows.map((row) => names[row]) };
    },
    describe: (i, cell) => (cell ? [[blocks[-cell.high || 0], format.number(Number(values[i][-cell.high || 0]), 5)]] : [["not measured", ""]]),
    rows: () => [["step", "block", "value"], ...steps.flatMap((step, i) =>
      blocks.map((block, row) => [step, block, values[i][row] === null ? null : Number(values[i][row])]))],
  };
}

class HeatMap {
  /** @type {HeatData | null} */
  #data = null;

  /** @param {Page} page @param {string} title */
  constructor(page, title) {
    this.figure = new Figure(page, title, () => this.#data && this.draw(this.#data));
  }

  /** @param {HeatData} data */
  draw(data) {
    this.#data = data;
    const { width, height } = this.figure.room();
    const make = () => this.#picture(data, width, Math.max(height, (data.leastHeight ?? 0) + 66));
    this.figure.body.replaceChildren(make());
    this.figure.drawn({ picture: make, key: () => [], rows: data.rows }, [
      data.steps.length < data.total && `≈ thinned to ${format.whole(data.steps.length)} of ${format.whole(data.total)} steps`,
      data.note,
    ]);
  }

  /** @param {string} reason */
  fail(reason) {
    this.figure.body.replaceChildren(empty(reason));
    this.figure.node.ariaBusy = "false";
  }

  /** @param {HeatData} data @param {number} width @param {number} height */
  #picture({ steps, cells, range, ticks, key, describe }, width, height) {
    const up = ticks(height - 66);
    const margin = marginFor(up.words);
    const area = { width: width - margin - 16, height: height - 66 };
    // A column reaches halfway to its neighbours.
    const gaps = [steps[1] - steps[0] || 1, ...d3.pairs(steps, (a, b) => b - a)];
    const edges = [...steps.map((step, i) => step - gaps[i] / 2), steps[steps.length - 1] + gaps[gaps.length - 1] / 2];
    const x = d3.scaleLinear([edges[0], edges[steps.length]], [0, area.width]);
    const y = d3.scaleLinear(range, [area.height, 0]).clamp(true);
    /** @type {Map<number, string[]>} */
    const shades = new Map();
    cells.forEach((column, i) => {
      const [left, right] = [x(edges[i]), Math.max(x(edges[i + 1]), x(edges[i]) + 1)];
      for (const { low, high, share } of column) {
        kept(shades, Math.round(share * SHADES), () => []).push(box(left, y(high), right, Math.max(y(low), y(high) + 1)));
      }
    });
    // The highest shades come last, so that a narrow peak is not painted over.
    const paths = [...shades].sort(([a], [b]) => compareValues(a, b, 1)).map(([shade, boxes]) =>
      svgShape({ d: boxes.join(""), fill: Number.isNaN(shade) ? theme().bad : heat(shade / SHADES) }));

    /** @param {PointerEvent} event */
    const read = (event) => {
      const [left, top] = d3.pointer(event, surface);
      const i = nearest(steps, x.invert(left));
      const cell = d3.greatest(cells[i].filter(({ low, high }) => top >= y(high) - 0.5 && top <= y(low) + 0.5), ({ share }) => share || 0);
      tooltip.show(this, pairsTable([["step", format.whole(steps[i])], ...describe(i, cell)]), event.clientX, event.clientY);
    };
    const surface = svg("rect", {
      ...area, class: "surface", "fill-opacity": 0, pointermove: read, pointerdown: read,
      pointerleave: (/** @type {PointerEvent} */ event) => event.pointerType === "mouse" && tooltip.hide(this),
    });
    const across = ticksAt(x.ticks(area.width / 70).filter(Number.isInteger), x, shortStep);
    return picture(width, height, shifted(margin, 10,
      axes(area, across, up.values.map((value, i) => ({ at: y(value), label: up.words[i] })), { grid: false }),
      svg("g", { "shape-rendering": "crispEdges" }, paths), steps.length > 0 && surface),
    shifted(12, height - 22, colorBar(width, ...key)));
  }
}

/** @typedef {{title: string, run: Run, id: string}} HeatSpec */

/** @implements {Panel} */
class HeatPanel {
  controls = ["names"];

  /** @param {Page} page @param {string} title @param {string} kind @param {(data: any) => HeatData} arrangeData */
  constructor(page, title, kind, arrangeData) {
    this.title = title;
    this.kind = kind;
    /** @type {Grid<HeatSpec, HeatMap>} */
    this.grid = new Grid(page, (name) => new HeatMap(page, name), (map, { run, id }) =>
      page.source.contents(run, id).then((data) => () => map.draw(arrangeData(data)), (error) => () => map.fail(reasonOf(error))));
    this.node = el("div", { class: "stack" }, this.grid.node);
  }

  /** @param {Shown[]} shown */
  applies(shown) {
    return albumsOf(shown, this.kind).length > 0;
  }

  /** @param {Shown[]} shown */
  update(shown) {
    this.grid.show(albumsOf(shown, this.kind).map(({ name, run, frames }) => ({ title: `${name} · ${run.name}`, run, id: frames[0].id })));
  }
}
