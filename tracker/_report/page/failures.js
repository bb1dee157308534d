"use strict";
// Finds the parameters that tell a sweep's failed trials from the others.

const MOST_PREDICTORS = 5;

/** @typedef {{failed: number, all: number}} Tally */
/** @typedef {{field: Field, rule: string, inside: Tally, outside: Tally, gain: number}} Predictor */

/**
 * The one threshold or choice of a parameter that parts the failures best from the rest.
 * @param {Field} field @param {Run[]} runs @returns {Predictor | undefined}
 */
function bestSplit(field, runs) {
  /** @param {Run[]} some @returns {Tally} */
  const tally = (some) => ({ failed: d3.sum(some, (run) => Number(run.failed)), all: some.length });
  const total = tally(runs);
  const values = d3.rollups(runs, tally, (run) => field.value(run));
  const numbers = d3.sort(values.filter(([value]) => typeof value === "number"), ([value]) => value);
  /** @param {typeof numbers} order @param {string} sign */
  const thresholds = (order, sign) => {
    const [failed, all] = [d3.cumsum(order, ([, own]) => own.failed), d3.cumsum(order, ([, own]) => own.all)];
    return order.map(([value], i) => ({ sign, value, inside: { failed: failed[i], all: all[i] } }));
  };
  const splits = [...values.map(([value, inside]) => ({ sign: "=", value, inside })), ...thresholds(numbers, "≤"), ...thresholds(numbers.toReversed(), "≥")]
    .map((split) => {
      const outside = { failed: total.failed - split.inside.failed, all: total.all - split.inside.all };
      const excess = split.inside.failed / split.inside.all - outside.failed / outside.all;
      // This is the share of the variance in failing that the split explains.
      return { ...split, outside, gain: excess > 0 ? (excess ** 2 * split.inside.all * outside.all) / (total.failed * (total.all - total.failed)) : 0 };
    });
  const best = d3.greatest(splits, ({ gain }) => gain);
  if (!best?.gain) return undefined;
  const { sign, value } = best;
  const rule = value === undefined ? "is not set" : `${sign} ${typeof value === "number" ? format.number(value) : shortened(value, 30)}`;
  return { ...best, field, rule: `${field.title} ${rule}` };
}

/** The card that lists them. It is hidden unless some trials have failed and others have not. */
class FailuresCard {
  /** @type {Table<Predictor & {share: number}>} */
  #table = stackingTable();
  #note = el("p", { class: "muted padded" });
  node = section("What predicts failure", this.#table.node, this.#note);

  /** @param {Run[]} all @param {Field[]} parameters */
  update(all, parameters) {
    const runs = all.filter(hasEnded);
    const failed = runs.filter((run) => run.failed);
    this.node.hidden = !failed.length || failed.length === runs.length;
    if (this.node.hidden) return;
    const shares = importances(parameters.map((field) => runs.map(field.value)), runs.map((run) => Number(run.failed)));
    const rows = parameters.flatMap((field, i) => {
      const split = bestSplit(field, runs);
      return split ? { ...split, share: shares[i] } : [];
    }).sort((a, b) => b.gain - a.gain).slice(0, MOST_PREDICTORS);
    /** @param {string} title @param {"inside" | "outside"} side @returns {Column<Predictor>} */
    const rate = (title, side) => (
      { title, number: true, value: (row) => row[side].failed / row[side].all, cell: (row) => `${format.whole(row[side].failed)} of ${format.whole(row[side].all)}` });
    this.#table.show([
      { title: "Trials with", class: "text", value: (row) => row.rule }, rate("Failed", "inside"), rate("Failed otherwise", "outside"),
      { title: "Importance", number: true, value: (row) => row.share, cell: ({ share }) => (share ? `≈ ${Math.round(100 * share)}%` : muted("no more than chance")) },
    ], rows);
    const [reason, { length }] = d3.greatest(d3.groups(failed, (run) => run.reason.split("\n")[0]), ([, own]) => own.length) ?? ["", []];
    this.#note.textContent = `${format.whole(failed.length)} of ${format.count(runs.length, "trial")} failed${reason && `, ${format.whole(length)} with “${reason}”`}.`;
  }
}
