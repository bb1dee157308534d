"use strict";
// From logged curves to a chart's lines: placed along an axis, averaged over seeds, and smoothed.
// Whatever is not a logged value, or an exact mean of logged values, is flagged here.

/** How far smoothing reaches to either side at most, as a share of the range on show. */
const WIDEST_SMOOTHING = 0.12;

/**
 * What is known of x at some steps, if the axis is neither the step nor the time.
 * @typedef {{steps: ArrayLike<number>, values: ArrayLike<number>, endless: boolean}} Ruler
 */

/** @param {Ruler} ruler @param {number} step */
function measureOn({ steps, values, endless }, step) {
  return endless || (step >= steps[0] && step <= steps[steps.length - 1]) ? interpolate(steps, values, step) : NaN;
}

/** @param {string} name @param {Curve} curve @param {string} axis @param {Ruler | null} ruler @returns {Trace} */
function traceOf(name, curve, axis, ruler) {
  if (!ruler) return { ...curve, name, xs: axis === "time" ? curve.times : curve.steps, guessed: null };
  const guessed = Uint8Array.from(curve.steps, (step) => Number(ruler.steps[nearest(ruler.steps, step)] !== step));
  return { ...curve, name, xs: curve.steps.map((step) => measureOn(ruler, step)), guessed };
}

/** @param {Trace} trace @returns {Points} */
const pointsOf = ({ xs, values, steps, guessed, means, counts }) =>
  ordered({ xs, ys: values, steps, guessed, means, counts, seeds: null, scattered: false });

/**
 * The mean and sample standard deviation of the seeds at each step that any of them has. A seed
 * that is between two of its points there is interpolated, and counted in `filled`. One that has
 * ended, or has no number there, is left out of `ns`.
 * @param {Trace[]} traces @returns {Points}
 */
function overSeeds(traces) {
  const [head] = traces;
  const alike = traces.every(({ steps }) => steps.length === head.steps.length && steps.every((step, i) => step === head.steps[i]));
  const all = alike ? head.steps : Float64Array.from(traces.flatMap(({ steps }) => [...steps])).sort();
  const steps = all.filter((step, i) => step !== all[i - 1]);
  const { length } = steps;
  const thinned = traces.some(({ counts }) => counts);
  const [xs, ys, sds, means, counts] = Array.from({ length: 5 }, () => new Float64Array(length));
  const [ns, filled, guessed] = [new Uint16Array(length), new Uint16Array(length), new Uint8Array(length)];
  const places = traces.map(() => -1);
  steps.forEach((step, i) => {
    const [values, own] = /** @type {number[][]} */ ([[], []]);
    traces.forEach((trace, t) => {
      while (trace.steps[places[t] + 1] <= step) places[t]++;
      const at = places[t];
      const logged = trace.steps[at] === step;
      if (at < 0 || (!logged && at === trace.steps.length - 1)) return;
      own.push(logged ? trace.xs[at] : trace.xs === trace.steps ? step : interpolate(trace.steps, trace.xs, step));
      if (trace.guessed?.[at] || own[own.length - 1] !== own[0]) guessed[i] = 1;
      const value = logged ? trace.values[at] : interpolate(trace.steps, trace.values, step);
      if (!Number.isFinite(value)) return;
      values.push(value);
      if (!logged) filled[i]++;
      means[i] += logged ? trace.means?.[at] ?? value : value;
      counts[i] += trace.counts?.[at] ?? 1;
    });
    const { mean, sd, n } = spreadOf(values);
    xs[i] = guessed[i] ? d3.mean(own) ?? NaN : own[0];
    ys[i] = mean;
    sds[i] = sd;
    ns[i] = n;
    means[i] /= n;
    counts[i] /= n;
  });
  // When a slow seed ends, the mean time of the rest falls back. The line waits until it has caught up.
  if (traces.every((trace) => trace.xs.every((x, i) => !(x < trace.xs[i - 1])))) {
    let furthest = -Infinity;
    xs.forEach((x, i) => (x >= furthest ? (furthest = x) : (xs[i] = NaN)));
  }
  return ordered({
    xs, ys, steps, guessed, means: thinned ? means : null, counts: thinned ? counts : null,
    seeds: { sds, ns, filled }, scattered: false,
  });
}

/** Sorts points by x, and drops those that have none. @param {Points} points @returns {Points} */
function ordered(points) {
  const { xs, guessed, means, counts, seeds } = points;
  let sorted = Number.isFinite(xs[0] + xs[xs.length - 1]);
  for (let i = 1; sorted && i < xs.length; i++) sorted = xs[i] >= xs[i - 1];
  if (sorted) return points;
  const order = [...xs.keys()].filter((i) => Number.isFinite(xs[i]));
  /** @param {number} sign */
  const moves = (sign) => order.some((index, i) => i > 0 && sign * (xs[index] - xs[order[i - 1]]) > 0);
  const scattered = moves(1) && moves(-1);
  order.sort((a, b) => xs[a] - xs[b]);
  /** @template {Float64Array | Uint16Array | Uint8Array} A @param {A} array */
  const pick = (array) => /** @type {A} */ (array.slice(0, order.length).map((_, i) => array[order[i]]));
  return {
    xs: pick(xs), ys: pick(points.ys), steps: pick(points.steps), scattered,
    guessed: guessed && pick(guessed), means: means && pick(means), counts: counts && pick(counts),
    seeds: seeds && { sds: pick(seeds.sds), ns: pick(seeds.ns), filled: pick(seeds.filled) },
  };
}

/**
 * The band is the smoothed sd of the logged values. The sd of smoothed values would be far smaller.
 * @param {Points} points @param {number} smoothing @param {Span | null} zoom @returns {Smoothed | null}
 */
function smoothedOf({ xs, ys, means, counts, seeds, scattered }, smoothing, zoom) {
  /** @type {Span} */
  const range = zoom ?? [xs[0], xs[xs.length - 1]];
  const reach = smoothing ** 2 * WIDEST_SMOOTHING * Math.min(xs[xs.length - 1] - xs[0], range[1] - range[0]);
  if (scattered || !(reach > 0)) return null;
  const line = smooth(xs, means ?? ys, counts, range, reach);
  if (!line.xs.length) return null;
  const band = seeds && smooth(xs, seeds.sds, counts, range, reach);
  /** @type {Ruler | null} */
  const ruler = band && { steps: band.xs, values: band.ys, endless: false };
  return { ...line, sds: ruler && line.xs.map((x) => measureOn(ruler, x)) };
}

/** What a reader must know to trust these lines. @param {Line[]} lines @param {Span | null} zoom */
function caveats(lines, zoom) {
  const members = lines.flatMap((line) => line.members);
  const thinned = members.filter((member) => isThinned(member, zoom));
  const [had, of] = [d3.sum(thinned, ({ xs }) => xs.length), d3.sum(thinned, ({ total }) => total)];
  /** @param {Line} line */
  const interpolated = ({ xs, seeds }) => seeds?.filled.subarray(...(zoom ? within(xs, zoom) : [0])).some(Boolean);
  return [
    lines.some((line) => line.smoothed) && "≈ smoothed",
    thinned.length > 0 && `≈ thinned to ${format.whole(had)} of ${format.whole(of)} points, each a logged value`,
    lines.some(interpolated) && "≈ seeds are interpolated where their steps differ",
  ];
}
