"use strict";
// Histograms and layers' readings as the cells of heat maps. Each cell is one logged number, never a blend.

/**
 * A cell reaches from `low` to `high` up its column. Its `share` chooses its colour, and is NaN
 * for a reading that is no number.
 * @typedef {{low: number, high: number, share: number}} Cell
 * @typedef {object} HeatData
 * @property {number[]} steps
 * @property {number} total How many steps were logged.
 * @property {Cell[][]} cells
 * @property {Span} range
 * @property {(range: Span, height: number) => {values: number[], words: string[]}} ticks
 * @property {[low: string, high: string, title: string]} key
 * @property {(column: number, cell: Cell | undefined) => [Child, Child][]} describe
 * @property {() => Row[]} rows
 * @property {string | false} note
 * @property {number} [leastHeight]
 * @property {number} [widest] The most pixels that a column may spread beyond its own step.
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
    ticks(shown, height) {
      const values = d3.ticks(...shown, height / 40);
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
  const names = differingParts(blocks).map((name) => (name.length > 24 ? `…${[...name].slice(-23).join("")}` : name));
  return {
    steps, total, range: [-blocks.length, 0], leastHeight: Math.min(12 * blocks.length, 1200), widest: 10,
    cells: values.map((column) => column.flatMap((value, row) => (value === null ? []
      : { low: -row - 1, high: -row, share: Number.isFinite(Number(value)) ? shade(Number(value)) : NaN }))),
    key: [format.number(bounds[0], 3), format.number(bounds[1], 3), log ? "(log scale)" : ""],
    note: values.flat().some((value) => typeof value === "string") && "red is NaN or ∞",
    ticks([bottom, top], height) {
      const rows = d3.range(0, blocks.length, Math.ceil((12 * (top - bottom)) / height)).filter((row) => -row - 0.5 >= bottom && -row - 0.5 <= top);
      return { values: rows.map((row) => -row - 0.5), words: rows.map((row) => names[row]) };
    },
    describe: (i, cell) => (cell ? [[blocks[-cell.high || 0], format.number(Number(values[i][-cell.high || 0]), 5)]] : [["not measured", ""]]),
    rows: () => [["step", "block", "value"], ...steps.flatMap((step, i) =>
      blocks.map((block, row) => [step, block, values[i][row] === null ? null : Number(values[i][row])]))],
  };
}
