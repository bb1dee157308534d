"use strict";
// The panels that tell what happened to runs: their attempts and events, and where their time went.

/** In the order in which an attempt spends them. @type {[Spent, string][]} */
const SPENT = [["starting", "Starting"], ["kept", "Steps kept"], ["redone", "Steps redone"], ["saving", "Saving"], ["down", "Down"]];
/** @type {Spent[]} */
const LOST = ["starting", "redone", "down"];
/** @type {Record<string, string>} */
const VERDICT_LEVELS = { reproduced: "finished", approximate: "warning", diverged: "error" };

/** Words ranks as in "ranks 0, 2-5". @param {number[]} ranks They ascend. */
function ranksInWords(ranks) {
  const runs = d3.groups(ranks.map((rank, i) => [rank, rank - i]), ([, offset]) => offset).map(([, own]) => d3.extent(own, ([rank]) => rank));
  return `${ranks.length > 1 ? "ranks" : "rank"} ${runs.map(([first, last]) => (first === last ? first : `${first}-${last}`)).join(", ")}`;
}

/** @param {Hang} hang */
const hangDetails = ({ step, time, seconds, places, more }) => el("details", { class: "hang" },
  el("summary", {}, badge("hang", "error"), `No rank moved for ${format.duration(Number(seconds))} at step ${format.whole(step)}, ${format.clock(time)}`),
  places.map(({ suspect, ranks, hosts, where, stacks }) => [
    el("p", {}, el("b", { class: suspect && "bad" }, ranksInWords(ranks)), hosts && ` on ${hosts}`, ` ${where}`, suspect && ", not where the others are"),
    el("pre", {}, stacks),
  ]),
  more > 0 && muted(`${format.count(more, "more place")} are left out; tracker show --stacks has them all.`));

/** An attempt's place on the clock of its whole run, by how it spent its time. @param {Chapter} chapter @param {Chapter[]} all */
function timeBar({ began, spent }, all) {
  const share = d3.scaleLinear([all[0].began, Math.max(all[all.length - 1].ended, all[0].began + 1e-3)], [0, 100]).clamp(true);
  let at = began;
  return svg("svg", { class: "bar", "aria-hidden": "true" }, SPENT.map(([kind]) => {
    const [left, right] = [share(at), share((at += Number(spent[kind])))];
    return right > left && svg("rect", { class: kind, x: `${left}%`, width: `${Math.max(0.5, right - left)}%`, height: "100%" });
  }));
}

/** @param {Shown} item */
const chaptersOf = ({ extras }) => extras?.chapters ?? [];

/** @param {Chapter} chapter */
const costOf = ({ spent }) => d3.sum(LOST, (kind) => Number(spent[kind]));

/** @type {Column<Shown & Chapter>[]} */
const CHAPTER_COLUMNS = [
  RUN_COLUMN,
  { title: "Attempt", number: true, value: (row) => row.number },
  { title: "Began", value: (row) => row.began, cell: (row) => [format.clock(row.began), timeBar(row, chaptersOf(row))] },
  { title: "Host", value: (row) => row.host, cell: ({ host, ranks }) => [host, ranks > 1 && el("p", { class: "muted" }, `${ranks} ranks`)] },
  {
    title: "Start", class: "text", value: (row) => row.opening,
    cell: ({ opening, verdict, check }) => [opening, check && el("details", {}, el("summary", {}, badge(verdict, VERDICT_LEVELS[verdict])), check)],
  },
  {
    title: "End", class: "wrap", value: (row) => row.status,
    cell: ({ status, last_step, began, ended, cause, traceback, hangs }) => status && [
      badge(status, status),
      status !== "running" && `${last_step === null ? "" : `at step ${format.whole(last_step)}, `}after ${format.duration(ended - began)}`,
      cause && el("p", {}, cause),
      traceback && el("details", {}, el("summary", {}, "Traceback"), el("pre", {}, traceback)),
      hangs.map(hangDetails),
    ],
  },
  {
    title: "Time lost", number: true, value: costOf,
    cell: (row) => row.number !== null && [el("b", {}, format.duration(costOf(row))),
      LOST.map((kind) => Number(row.spent[kind]) > 0 && el("p", { class: "muted" }, `${format.duration(Number(row.spent[kind]))} ${kind}`))],
  },
];

/** @param {Page} page @returns {Column<Shown & Moment>[]} */
const momentColumns = (page) => [
  RUN_COLUMN, stepColumn(page), CLOCK_COLUMN,
  { title: "Event", value: (row) => row.kind, cell: (row) => badge(row.kind, row.level) },
  { title: "Details", class: "wrap", value: (row) => row.text },
];

/** @implements {Panel} */
class EventsPanel {
  title = "Events";
  /** @type {Table<Shown & Chapter>} */
  #chapters = stackingTable();
  /** @type {Table<Shown & Moment>} */
  #moments = stackingTable();
  #key = el("div", { class: "key" }, SPENT.map(([kind, title]) =>
    el("span", {}, svg("svg", { class: "swatch", width: 12, height: 10 }, svg("rect", { class: kind, width: 12, height: 10 })), title)));
  #others = section("Other events", this.#moments.node);
  node = el("div", { class: "stack" }, section("Attempts", this.#key, this.#chapters.node), this.#others);

  /** @param {Page} page */
  constructor(page) {
    this.page = page;
  }

  /** @param {Shown[]} shown */
  applies(shown) {
    return shown.length > 0;
  }

  /** @param {Shown[]} shown */
  update(shown) {
    const { step } = this.page.view;
    this.#chapters.show(CHAPTER_COLUMNS, shown.flatMap((item) => chaptersOf(item).map((chapter) => ({ ...item, ...chapter }))),
      (row) => ({ class: step !== null && chapterAt(row, step)?.began === row.began && "selected" }));
    const moments = shown.flatMap((item) => item.details.moments.filter(({ listed }) => listed).map((moment) => ({ ...item, ...moment })));
    this.#others.hidden = !moments.length;
    this.#moments.show(momentColumns(this.page), moments, selectedRows(this.page));
  }
}

/** The attempt that trained a step last. @param {Shown} item @param {number} step */
const chapterAt = (item, step) => chaptersOf(item).findLast(({ number, first_step, last_step }) =>
  number !== null && first_step !== null && first_step < Math.max(1, step) && step <= (last_step ?? Infinity));

/** Where each run's wall time went. @implements {Panel} */
class TimePanel {
  title = "Time";
  /** @type {Table<Shown>} */
  #table = stackingTable();
  node = el("div", { class: "stack" }, el("div", { class: "card" }, this.#table.node));

  /** @param {Shown[]} shown */
  applies(shown) {
    return shown.some(({ extras }) => Object.values(extras?.goodput ?? {}).some(Boolean));
  }

  /** @param {Shown[]} shown */
  update(shown) {
    /** @param {Spent | "share"} kind @param {string} title @param {Wording} word @returns {Column<Shown>} */
    const column = (kind, title, word) => (
      { title, number: true, value: ({ extras }) => Number(extras?.goodput[kind]), cell: ({ extras }) => word(Number(extras?.goodput[kind])) });
    this.#table.show([
      RUN_COLUMN,
      column("share", "Goodput", (share) => `${Math.round(100 * share)}%`),
      ...SPENT.map(([kind, title]) => column(kind, title, format.duration)),
    ], shown.filter((item) => this.applies([item])));
  }
}
