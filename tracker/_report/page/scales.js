"use strict";
// The ranges and ticks of a line chart.

const TIME_TICKS = [0.001, 0.01, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600,
  7200, 10800, 21600, 43200, 86400, 172800, 604800, 2592000, 31536000];
const ROUND_TICKS = d3.range(29).flatMap((i) => [1, 2, 5].map((m) => Number(`${m}e${i - 10}`)));

/**
 * How values become heights. uPlot's own ticks give out beyond about 1e±15, which a diverging loss
 * passes easily, so it is only ever given logarithms or values of a moderate size.
 * @param {Span} bounds @param {boolean} log @returns {Heights}
 */
function heights(bounds, log) {
  if (log) return { to: (y) => (y > 0 ? Math.log10(y) : NaN), from: (height) => 10 ** height };
  const unit = 10 ** Math.max(-300, Math.floor(Math.log10(Math.max(...bounds.map(Math.abs)) || 1)));
  return { to: (y) => y / unit, from: (height) => height * unit };
}

/** A range with room in it: uPlot counts out ticks for ever in one below a float's precision.
 * @param {Span} range @returns {Span} */
function widened([low, high]) {
  const least = 1e-10 * Math.max(Math.abs(low), Math.abs(high));
  const margin = low === high ? (Number.isInteger(low) ? Math.max(1, least) : Math.abs(low) / 2) : high - low < least ? least : 0;
  return [low - margin, high + margin];
}

/** Heights of round values. `step` is the least distance that leaves room for a label.
 * @param {number} low @param {number} high @param {number} step */
function logTicks(low, high, step) {
  const ticks = [];
  if (high - low < 0.8) ticks.push(...d3.ticks(10 ** low, 10 ** high, 4).map(Math.log10));
  else {
    const multiples = high - low > 3 ? [1] : [1, 2, 5];
    const stride = Math.max(1, Math.ceil(step));
    for (let power = Math.floor(low / stride) * stride; power <= high; power += stride) {
      ticks.push(...multiples.map((multiple) => power + Math.log10(multiple)));
    }
  }
  return ticks.filter((tick) => tick >= low && tick <= high);
}

/**
 * The scale and the range of heights that fit a chart's values.
 * @param {number[]} all @param {ChartView} view @returns {{scale: Heights, range: Span}}
 */
function fitHeights(all, { log, clip, heights: chosen }) {
  let values = Float64Array.from(all.filter((y) => Number.isFinite(y) && (!log || y > 0)));
  if (clip) {
    const outliers = Math.floor(values.length * 0.05);
    values = values.sort().subarray(outliers, values.length - outliers);
  }
  const zoomed = chosen && (!log || chosen[0] > 0) ? chosen : null;
  const bounds = zoomed ?? extent(values) ?? [1, 1];
  const scale = heights(bounds, log);
  const [low, high] = bounds.map(scale.to);
  const margin = high - low < 1e-8 ? 0.2 : zoomed ? 0 : (high - low) * 0.07;
  return { scale, range: [low - margin, high + margin] };
}

/** A zoom that is widened to all of a chart is no zoom. @param {Span} wanted @param {Span} present @param {Span} whole */
function zoomWithin(wanted, present, whole) {
  const width = wanted[1] - wanted[0];
  return width > 1.001 * (present[1] - present[0]) && width >= whole[1] - whole[0] ? null : wanted;
}

/** The heights at both ends of each piece of a stroke, as far as it lies in a range. @param {Stroke} stroke @param {Span} range */
const piecesIn = ({ xs, ys }, [left, right]) => d3.range(1, xs.length).filter((i) => xs[i] >= left && xs[i - 1] <= right)
  .map((i) => [xs[i - 1] < left ? interpolate(xs, ys, left) : ys[i - 1], xs[i] > right ? interpolate(xs, ys, right) : ys[i]])
  .filter((ends) => ends.every(Number.isFinite));
