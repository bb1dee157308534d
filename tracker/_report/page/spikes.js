"use strict";
// Finds the points of a chart that the keyboard jumps to.

const MOST_SPIKES = 30;

/**
 * The places in a range where a run stops being a number, and then the tips of its largest jumps
 * away from its median.
 * @param {Line[]} lines @param {Span} range @returns {Spot[]}
 */
function spikesOf(lines, range) {
  const found = lines.flatMap((line) => (line.abandoned ? [] : line.members)).flatMap(({ name, xs, ys, steps }) => {
    const [first, end] = within(xs, range);
    const median = d3.median(ys.subarray(first, end).filter(Number.isFinite)) ?? 0;
    /** @param {number} i */
    const out = (i) => (Number.isFinite(ys[i]) ? Math.abs(ys[i] - median) : Infinity);
    /** @type {(Spot & {rise: number})[]} */
    const tips = [];
    for (let i = first + 1, foot = first; i < end; i++) {
      if (!(out(i) > out(i - 1))) foot = i;
      else if (i === end - 1 || !(out(i + 1) > out(i)) || out(i + 1) === Infinity) tips.push({ x: xs[i], y: ys[i], step: steps[i], run: name, rise: out(i) - out(foot) });
    }
    return tips;
  });
  return found.sort((a, b) => d3.descending(a.rise, b.rise)).slice(0, MOST_SPIKES);
}
