"use strict";
// Arithmetic on curves. `xs` always ascends.

/** The first index whose value is at least `x`. */
function bisect(xs, x) {
  let [low, high] = [0, xs.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (xs[middle] < x) low = middle + 1;
    else high = middle;
  }
  return low;
}

function nearest(xs, x) {
  const after = Math.min(bisect(xs, x), xs.length - 1);
  return after > 0 && x - xs[after - 1] < xs[after] - x ? after - 1 : after;
}

/** The line through the points at `x`. Beyond either end, the end's slope goes on. */
function interpolate(xs, ys, x) {
  const after = bisect(xs, x);
  if (xs[after] === x || xs.length === 1) return ys[Math.min(after, xs.length - 1)];
  const i = Math.max(1, Math.min(after, xs.length - 1));
  return ys[i - 1] + ((ys[i] - ys[i - 1]) * (x - xs[i - 1])) / (xs[i] - xs[i - 1]);
}

/** A function from a step and a time to a place on the axis; null for a run with no epochs. */
function placer(axis, details) {
  if (axis === "step") return (step) => step;
  if (axis === "time") return (_, time) => time;
  const { steps, numbers } = details.epochs;
  return steps.length ? (step) => interpolate(steps, numbers, step) : null;
}

/** A curve from the source, ordered along an axis. Each point stands for `counts` logged ones. */
function along(curve, place) {
  const xs = curve.steps.map((step, i) => place(step, Number(curve.times[i])));
  const order = [...xs.keys()].filter((i) => Number.isFinite(xs[i])).sort((a, b) => xs[a] - xs[b]);
  const ordered = (values) => order.map((i) => Number(values[i]));
  const ys = ordered(curve.values);
  return {
    xs: ordered(xs),
    ys,
    steps: ordered(curve.steps),
    means: curve.means ? ordered(curve.means) : ys,
    counts: curve.counts ? ordered(curve.counts) : ys.map(() => 1),
  };
}

/**
 * A centred mean, so it does not lag, whose weights fall to nothing at `reach` along x: with an
 * exponential tail, one diverged value would lift the whole curve. It averages the means that the
 * points stand for, because the points themselves are extremes.
 */
function smooth({ xs, ys, means, counts }, reach) {
  let first = 0;
  return xs.map((x, i) => {
    if (!Number.isFinite(ys[i])) return ys[i];
    while (xs[first] < x - reach) first++;
    let [sum, total] = [0, 0];
    for (let j = first; j < xs.length && xs[j] <= x + reach; j++) {
      if (!Number.isFinite(means[j])) continue;
      const weight = counts[j] * (1 - Math.abs(xs[j] - x) / reach);
      sum += weight * means[j];
      total += weight;
    }
    return sum / total;
  });
}

/** The mean and the sample standard deviation of the lines that have a value at each place. */
function meanAndSpread(lines) {
  const all = [...new Set(lines.flatMap((line) => line.xs))].sort((a, b) => a - b);
  const stride = Math.ceil(all.length / 6000);
  const xs = all.filter((_, i) => i % stride === 0 || i === all.length - 1);
  const [ys, spreads, members] = [[], [], []];
  for (const x of xs) {
    const values = lines
      .filter((line) => line.xs[0] <= x && x <= line.xs.at(-1))
      .map((line) => interpolate(line.xs, line.ys, x))
      .filter(Number.isFinite);
    const mean = values.reduce((sum, value) => sum + value, 0) / values.length;
    const squares = values.reduce((sum, value) => sum + (value - mean) ** 2, 0);
    ys.push(mean);
    spreads.push(values.length > 1 ? Math.sqrt(squares / (values.length - 1)) : 0);
    members.push(values.length);
  }
  return { xs, ys, spreads, members };
}

/** The least and the greatest number, or null if there is none. */
function extent(values) {
  let [low, high] = [Infinity, -Infinity];
  for (const value of values) {
    if (!Number.isFinite(value)) continue;
    low = Math.min(low, value);
    high = Math.max(high, value);
  }
  return low <= high ? [low, high] : null;
}

/** The indices between which a line shows in a range, with one more point on either side. */
function visible(xs, [low, high]) {
  return [Math.max(0, bisect(xs, low) - 1), bisect(xs, high) + 1];
}
