"use strict";
// Arithmetic on arrays of numbers. `xs` always ascends.

/** Smoothing averages at most this many stretches of a curve. */
const SMOOTHING_BINS = 1000;

/** @param {ArrayLike<number>} xs @param {number} x */
function nearest(xs, x) {
  const after = Math.min(d3.bisectLeft(xs, x), xs.length - 1);
  return after > 0 && x - xs[after - 1] < xs[after] - x ? after - 1 : after;
}

/**
 * The line through the points at `x`. Beyond either end, the end's slope goes on.
 * @param {ArrayLike<number>} xs @param {ArrayLike<number>} ys @param {number} x
 */
function interpolate(xs, ys, x) {
  const after = d3.bisectRight(xs, x);
  if (xs[after - 1] === x || xs.length === 1) return ys[Math.max(0, after - 1)];
  const i = Math.max(1, Math.min(after, xs.length - 1));
  return ys[i - 1] + ((ys[i] - ys[i - 1]) * (x - xs[i - 1])) / (xs[i] - xs[i - 1]);
}

/** The least and the greatest finite number. @param {Iterable<number>} values @returns {Span | null} */
function extent(values) {
  let [low, high] = [Infinity, -Infinity];
  for (const value of values) {
    if (!Number.isFinite(value)) continue;
    if (value < low) low = value;
    if (value > high) high = value;
  }
  return low <= high ? [low, high] : null;
}

/** The indices between which points lie in a range. @param {ArrayLike<number>} xs @param {Span} range @returns {Span} */
const within = (xs, [low, high]) => [d3.bisectLeft(xs, low), d3.bisectRight(xs, high)];

/** The same with one more point on either side, for a line to go to. @type {typeof within} */
function visible(xs, range) {
  const [first, end] = within(xs, range);
  return [Math.max(0, first - 1), Math.min(xs.length, end + 1)];
}

/** Whether logged points are missing from a range. @param {Pick<Points, "xs" | "counts">} points @param {Span | null} range */
const isThinned = ({ xs, counts }, range) => Boolean(counts && (!range || counts.subarray(...visible(xs, range)).some((count) => count > 1)));

/** The mean and the sample standard deviation, which is NaN for one value. @param {number[]} values @returns {Spread} */
function spreadOf(values) {
  const n = values.length;
  let [sum, squares] = [0, 0];
  for (const value of values) sum += value;
  // Rounding in the sum must not give equal values a spread.
  const mean = n && values.every((value) => value === values[0]) ? values[0] : sum / n;
  for (const value of values) squares += (value - mean) ** 2;
  return { mean, sd: n > 1 ? Math.sqrt(squares / (n - 1)) : NaN, n };
}

/**
 * The indices that draw the same picture in so many columns of pixels: each column's lowest and
 * highest point. Only a column with no number at all breaks the line, or a spike could be cut off.
 * @param {Float64Array} xs @param {Float64Array} ys @param {Span} range @param {number} columns
 */
function outline(xs, ys, range, columns) {
  const [first, end] = visible(xs, range);
  if (end - first <= 2 * columns) return d3.range(first, end);
  const scale = columns / (range[1] - range[0]);
  const chosen = [first];
  for (let i = first + 1; i < end - 1;) {
    const edge = range[0] + (Math.floor((xs[i] - range[0]) * scale) + 1) / scale;
    let [low, high] = [-1, -1];
    do {
      if (!Number.isFinite(ys[i])) continue;
      if (low < 0) low = high = i;
      else if (ys[i] < ys[low]) low = i;
      else if (ys[i] > ys[high]) high = i;
    } while (++i < end - 1 && xs[i] < edge);
    if (low === high) chosen.push(low < 0 ? i - 1 : low);
    else chosen.push(Math.min(low, high), Math.max(low, high));
  }
  return [...chosen, end - 1];
}

/**
 * A centred mean, so it does not lag, whose weights fall to nothing at `reach` along x: with an
 * exponential tail, one diverged value would lift the whole curve. Of a thinned curve it averages
 * the means that the points stand for, because the points themselves are extremes.
 * @param {Float64Array} xs @param {Float64Array} ys @param {Float64Array | null} counts
 * @param {Span} range @param {number} reach
 */
function smooth(xs, ys, counts, range, reach) {
  const [first, end] = visible(xs, [range[0] - reach, range[1] + reach]);
  const width = end - first > SMOOTHING_BINS ? Math.min(reach / 4, (xs[end - 1] - xs[first]) / SMOOTHING_BINS) : 0;
  /** @type {{x: number, y: number, weight: number}[]} */
  const bins = [];
  for (let i = first; i < end;) {
    const edge = xs[i] + width;
    let [x, y, weight] = [0, 0, 0];
    do {
      const count = Number.isFinite(ys[i]) ? counts?.[i] ?? 1 : 0;
      if (!count) continue;
      x += count * xs[i];
      y += count * ys[i];
      weight += count;
    } while (++i < end && xs[i] < edge);
    if (weight) bins.push({ x: x / weight, y: y / weight, weight });
  }
  let start = 0;
  const means = Float64Array.from(bins, ({ x }) => {
    while (bins[start].x < x - reach) start++;
    let [sum, total] = [0, 0];
    for (let j = start; j < bins.length && bins[j].x <= x + reach; j++) {
      const weight = bins[j].weight * (1 - Math.abs(bins[j].x - x) / reach);
      sum += weight * bins[j].y;
      total += weight;
    }
    return sum / total;
  });
  return { xs: Float64Array.from(bins, ({ x }) => x), ys: means };
}
