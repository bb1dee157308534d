"use strict";
// Estimates how much each parameter of a sweep matters, with a forest of extremely randomised trees.
//
// A parameter's importance is how much worse the trees predict the settings that they have not seen
// once its values are shuffled. Everything is ranked first, so neither a logarithmic range nor one
// diverged trial skews it. The generator has a fixed seed, so a link shows the same numbers.

const FOREST_ROWS = 40000;
const LEAST_TREES = 40;
const MOST_TREES = 300;

/**
 * @typedef {{values: ArrayLike<number>, ordered: boolean}} Feature
 * @typedef {number | {feature: number, cut: number, yes: Tree, no: Tree}} Tree
 */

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

/** @param {Feature} feature @param {number} cut @param {number} row */
const passes = ({ values, ordered }, cut, row) => (ordered ? values[row] <= cut : values[row] === cut);

/** @param {Feature[]} features @param {number[]} target @param {number[]} rows @param {() => number} random @returns {Tree} */
function growTree(features, target, rows, random, depth = 0) {
  let total = 0;
  for (const row of rows) total += target[row];
  let best = { gain: total ** 2 / rows.length + 1e-9, feature: -1, cut: 0 };
  for (let index = 0; index < features.length && rows.length > 2 && depth < 8; index++) {
    const feature = features[index];
    let [low, high] = [Infinity, -Infinity];
    for (const row of rows) {
      low = Math.min(low, feature.values[row]);
      high = Math.max(high, feature.values[row]);
    }
    if (low === high) continue;
    const cut = feature.ordered ? low + random() * (high - low) : feature.values[rows[Math.floor(random() * rows.length)]];
    let [count, sum] = [0, 0];
    for (const row of rows) {
      if (!passes(feature, cut, row)) continue;
      count++;
      sum += target[row];
    }
    const gain = sum ** 2 / count + (total - sum) ** 2 / (rows.length - count);
    if (gain > best.gain) best = { gain, feature: index, cut };
  }
  const { feature, cut } = best;
  if (feature < 0) return total / rows.length;
  const [yes, no] = [true, false].map((side) =>
    growTree(features, target, rows.filter((row) => passes(features[feature], cut, row) === side), random, depth + 1));
  return { feature, cut, yes, no };
}

/** The feature `swapped` is read from the row `other`. @param {Tree} tree @param {Feature[]} features @param {number} row */
function predict(tree, features, row, swapped = -1, other = 0) {
  while (typeof tree !== "number") tree = passes(features[tree.feature], tree.cut, tree.feature === swapped ? other : row) ? tree.yes : tree.no;
  return tree;
}

/**
 * Returns each parameter's share, and the part of the results' variance in rank that the forest
 * explains in settings that it has not seen.
 * @param {(number | string | undefined)[][]} parameters @param {number[]} results
 */
function importances(parameters, results) {
  const features = parameters.map((values) => {
    const numbers = values.filter((value) => typeof value === "number");
    const kinds = [...new Set(values)];
    const ordered = numbers.length === values.length;
    return { ordered, values: ordered ? ranks(numbers) : values.map((value) => kinds.indexOf(value)) };
  });
  const [target, all, random] = [ranks(results), d3.range(results.length), d3.randomLcg(0.5)];
  const shuffle = d3.shuffler(random);
  const [losses, guesses] = [features.map(() => 0), all.map(() => /** @type {number[]} */ ([]))];
  const trees = Math.max(LEAST_TREES, Math.min(MOST_TREES, FOREST_ROWS / all.length));
  for (let made = 0; made < trees; made++) {
    const [rows, others] = [shuffle([...all]), shuffle([...all])];
    const unseen = rows.splice(0, Math.ceil(all.length / 3));
    const tree = growTree(features, target, rows, random);
    for (const row of unseen) {
      const guess = predict(tree, features, row);
      guesses[row].push(guess);
      for (let i = 0; i < features.length; i++) {
        losses[i] += (predict(tree, features, row, i, others[row]) - target[row]) ** 2 - (guess - target[row]) ** 2;
      }
    }
  }
  const mean = (all.length - 1) / 2;
  const missed = d3.sum(all, (row) => ((d3.mean(guesses[row]) ?? mean) - target[row]) ** 2);
  const total = d3.sum(losses, (loss) => Math.max(0, loss)) || 1;
  return { shares: losses.map((loss) => Math.max(0, loss) / total), explained: 1 - missed / d3.sum(target, (rank) => (rank - mean) ** 2) || 0 };
}
