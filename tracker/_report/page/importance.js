"use strict";
// Estimates how much each parameter of a sweep matters, as its main effect on the rank of the result.
//
// Parameters join a least-squares fit one by one, the most telling first, and each is credited with
// the variance that it removes. Everything is ranked first, so neither a logarithmic range nor one
// diverged trial skews it.

const HIGHEST_POWER = 4;
const MOST_CHOICES = 30;
/** A sum of squares below this is rounding. */
const NEGLIGIBLE = 1e-9;

/** Ranks from 0. Equal values share the mean of theirs. @param {number[]} values */
function ranks(values) {
  const sorted = Float64Array.from(values).sort();
  return values.map((value) => (d3.bisectLeft(sorted, value) + d3.bisectRight(sorted, value) - 1) / 2);
}

/** Spearman's correlation. @param {number[]} xs @param {number[]} ys */
function rankCorrelation(xs, ys) {
  const [a, b] = [xs, ys].map((values) => ranks(values).map((rank) => rank - (values.length - 1) / 2));
  return d3.sum(a, (x, i) => x * b[i]) / Math.sqrt(d3.sum(a, (x) => x * x) * d3.sum(b, (y) => y * y));
}

/** @param {Float64Array} a @param {Float64Array} b */
function dotProduct(a, b) {
  let sum = 0;
  for (let i = 0; i < a.length; i++) sum += a[i] * b[i];
  return sum;
}

/** Takes from a vector, in place, its parts along perpendicular unit vectors. @param {Float64Array} vector @param {Float64Array[]} units */
function removeAlong(vector, units) {
  for (const unit of units) {
    const length = dotProduct(vector, unit);
    for (let i = 0; i < vector.length; i++) vector[i] -= length * unit[i];
  }
  return vector;
}

/** Perpendicular unit vectors that span what the vectors add to `known`. @param {Float64Array[]} vectors @param {Float64Array[]} known */
function unitsOf(vectors, known) {
  /** @type {Float64Array[]} */
  const units = [];
  for (const vector of vectors) {
    const rest = removeAlong(vector.slice(), [...known, ...units]);
    const squares = dotProduct(rest, rest);
    if (squares > NEGLIGIBLE) units.push(rest.map((value) => value / Math.sqrt(squares)));
  }
  return units;
}

/** A parameter's terms in the fit: the powers of a number's rank, and a flag for each common choice.
 * @param {(number | string | undefined)[]} values */
function termsOf(values) {
  const numbers = values.filter((value) => typeof value === "number");
  const places = new Map(ranks(numbers).map((rank, i) => [numbers[i], (2 * rank + 1) / numbers.length - 1]));
  const counts = d3.rollup(values.filter((value) => typeof value !== "number"), ({ length }) => length, (value) => value);
  const choices = d3.sort(counts, ([, count]) => -count).filter(([, count]) => count > 1).slice(0, MOST_CHOICES);
  return [
    ...choices.map(([choice]) => Float64Array.from(values, (value) => Number(value === choice))),
    ...d3.range(HIGHEST_POWER).map((i) => Float64Array.from(values, (value) => (typeof value === "number" ? (places.get(value) ?? 0) ** (i + 1) : 0))),
  ];
}

/**
 * Returns the share of the variance in the results' ranks that each parameter explains. It is 0 for
 * one that does no better than chance.
 * @param {(number | string | undefined)[][]} parameters @param {number[]} results
 */
function importances(parameters, results) {
  const { length } = results;
  const level = [new Float64Array(length).fill(1 / Math.sqrt(length))];
  const rest = removeAlong(Float64Array.from(ranks(results)), level);
  const total = dotProduct(rest, rest);
  const shares = parameters.map(() => 0);
  if (total < NEGLIGIBLE) return shares;

  // The error is that of generalised cross-validation, which charges a fit for each of its terms.
  let [unexplained, free, luck] = [1, length - 1, 1];
  let best = { error: 1 / free ** 2, shares: [...shares] };
  let waiting = parameters.map((values, index) => ({ index, units: unitsOf(termsOf(values), level) }));
  while (unexplained > NEGLIGIBLE) {
    const options = waiting.flatMap(({ index, units }) => {
      const gains = d3.cumsum(units, (unit) => dotProduct(unit, rest) ** 2 / total);
      // A number may stop at any power, but choices have no order to stop in.
      const least = parameters[index].some((value) => typeof value === "number") ? 1 : units.length;
      return [...gains].map((gain, i) => ({ index, gain, units: units.slice(0, i + 1), error: Math.max(0, unexplained - gain) / (free - i - 1) ** 2 }))
        .filter((option) => option.units.length >= least && free - option.units.length >= length / 2 - 1);
    });
    const next = d3.least(options, ({ error }) => error);
    if (!next) break;
    // The best of many parameters fits something by luck, and is charged for that too.
    luck *= waiting.length ** ((2 * next.units.length) / free);
    shares[next.index] = next.gain;
    unexplained -= next.gain;
    free -= next.units.length;
    if (next.error * luck < best.error) best = { error: next.error * luck, shares: [...shares] };
    removeAlong(rest, next.units);
    waiting = waiting.filter(({ index }) => index !== next.index).map(({ index, units }) => ({ index, units: unitsOf(units, next.units) }));
  }
  return best.shares;
}
