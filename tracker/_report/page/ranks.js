"use strict";
// The panel that compares the ranks of a job, to find the one that holds the others up.

/** @typedef {Shown & {rank: number, step: number, data: number, usual: number, straggles: boolean}} RankRow */

/** @implements {Panel} */
class RanksPanel {
  title = "Ranks";
  /** @type {Table<Shown & Moment>} */
  #alerts = stackingTable();
  /** @type {Table<RankRow>} */
  #times = stackingTable();
  #cards = [section("Alerts that name a rank", this.#alerts.node), section("Time for a training step, in the passes that have ended", this.#times.node)];
  node = el("div", { class: "stack" }, this.#cards);

  /** @param {Page} page */
  constructor(page) {
    this.page = page;
  }

  /** @param {Shown[]} shown */
  applies(shown) {
    return shown.some(({ details, extras }) => extras?.ranks.times.length || details.moments.some(({ rank }) => rank !== null));
  }

  /** @param {Shown[]} shown */
  update(shown) {
    const alerts = shown.flatMap((item) => item.details.moments.filter(({ rank }) => rank !== null).map((moment) => ({ ...item, ...moment })));
    const rows = shown.flatMap((item) => {
      const own = (item.extras?.ranks.times ?? []).map(({ rank, steps, seconds, data_seconds }) => ({
        ...item, rank, step: Number(seconds) / steps, data: Number(data_seconds) / steps,
        straggles: item.details.moments.some((moment) => moment.kind === "straggler" && moment.rank === rank),
      }));
      const usual = d3.median(own, ({ data }) => data) ?? NaN;
      return own.map((row) => ({ ...row, usual })).sort((a, b) => Number(b.straggles) - Number(a.straggles));
    });
    [this.#cards[0].hidden, this.#cards[1].hidden] = [!alerts.length, !rows.length];
    this.#alerts.show(momentColumns(this.page).toSpliced(1, 0, { title: "Rank", number: true, value: (row) => row.rank }), alerts, selectedRows(this.page));
    /** @param {string} title @param {(row: RankRow) => number} value @returns {Column<RankRow>} */
    const time = (title, value) => ({ title, number: true, value, cell: (row) => format.duration(value(row)) });
    this.#times.show([
      RUN_COLUMN,
      { title: "Rank", number: true, value: (row) => row.rank, cell: (row) => [row.straggles && badge("straggler", "warning"), row.rank] },
      time("Step", (row) => row.step),
      time("Data wait", (row) => row.data),
      time("Over median", (row) => Math.max(0, row.data - row.usual)),
    ], rows);
  }
}
