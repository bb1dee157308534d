"use strict";
// The panels that are tables: config, events and time.

/** @implements {Panel} */
class ConfigPanel {
  title = "Config";
  /** @type {HTMLInputElement} */
  #all = el("input", { type: "checkbox", change: () => this.page.change({ same: this.#all.checked }) });
  #summary = muted();
  #table = el("div", { class: "scroll", tabindex: 0 });
  #choice = el("label", {}, this.#all, "Also show keys that are the same");
  node = el("div", { class: "stack" }, el("div", { class: "card" },
    el("div", { class: "controls" }, this.#summary, this.#choice), this.#table));

  /** @param {Page} page */
  constructor(page) {
    this.page = page;
  }

  /** @param {Shown[]} shown */
  applies(shown) {
    return shown.some(({ details }) => Object.keys(details.config).length);
  }

  /** @param {Shown[]} shown */
  update(shown) {
    const keys = [...new Set(shown.flatMap(({ details }) => Object.keys(details.config)))].sort(byName);
    /** @param {string} key */
    const valuesOf = (key) => shown.map(({ details }) => own(details.config, key));
    /** @param {unknown[]} values */
    const distinct = (values) => new Set(values).size > 1;
    const differing = new Set([
      ...keys.filter((key) => distinct(valuesOf(key).filter((value) => value !== undefined))),
      ...keys.filter((key) => distinct(valuesOf(key))), // then those that some runs only lack
    ]);
    this.#all.checked = this.page.view.same;
    const listed = [...differing, ...(this.#all.checked || !differing.size ? keys.filter((key) => !differing.has(key)) : [])];
    this.#choice.hidden = !differing.size;
    this.#summary.textContent = shown.length > 1
      ? `Differences in ${differing.size} of ${format.count(keys.length, "key")}. Values unlike the first run's are shaded.`
      : format.count(keys.length, "key");
    fill(this.#table, el("table", {},
      el("thead", {}, el("tr", {}, el("th", { scope: "col" }, "Key"),
        shown.map(({ run, style }) => el("th", { scope: "col", title: run.name }, swatch(style), run.name)))),
      el("tbody", {}, listed.map((key) => el("tr", { class: differing.has(key) && "differs" },
        el("th", { scope: "row", title: key }, key),
        valuesOf(key).map((value, _, [first]) => el("td", { class: value !== first && "other", title: value }, value ?? muted("not set"))))))));
  }
}

/** @type {Column<Styled>} */
const RUN_COLUMN = { title: "Run", value: (row) => row.run.name, cell: (row) => [swatch(row.style), row.run.name] };

/** @implements {Panel} */
class EventsPanel {
  title = "Events";
  #lists = ["Kills, resumes, forks and recoveries", "Other events"].map((title) => {
    /** @type {Table<Styled & Moment>} */
    const table = new Table();
    return { table, node: el("section", { class: "card", "aria-label": title }, el("div", { class: "controls" }, el("h3", {}, title)), table.node) };
  });
  node = el("div", { class: "stack" }, this.#lists.map(({ node }) => node));

  /** @param {Shown[]} shown */
  applies(shown) {
    return shown.some(({ details }) => details.moments.length);
  }

  /** @param {Shown[]} shown */
  update(shown) {
    const all = shown.flatMap((item) => item.details.moments.filter(({ mark }) => mark !== "deleted").map((moment) => ({ ...item, ...moment })));
    this.#lists.forEach(({ table, node }, i) => {
      const rows = all.filter(({ interruption }) => interruption === (i === 0));
      node.hidden = !rows.length;
      table.show([
        RUN_COLUMN,
        { title: "Step", number: true, value: (row) => row.step, cell: (row) => format.whole(row.step) },
        { title: "Time", number: true, value: (row) => Number(row.time), cell: (row) => format.duration(Number(row.time)) },
        { title: "Event", value: (row) => row.kind, cell: (row) => badge(row.kind, row.level) },
        { title: "Details", class: "wrap", value: (row) => row.text, cell: (row) => [row.text, row.more ? el("pre", {}, row.more) : null] },
      ], rows);
    });
  }
}

/** Where each run's wall time went. @implements {Panel} */
class TimePanel {
  title = "Time";
  /** @type {Table<Shown>} */
  #table = new Table();
  node = el("div", { class: "stack" }, el("div", { class: "card" }, this.#table.node));

  /** @param {Shown[]} shown */
  applies(shown) {
    return shown.some(({ extras }) => extras?.goodput.share);
  }

  /** @param {Shown[]} shown */
  update(shown) {
    /** @param {string} kind @param {string} title @param {Wording} word @returns {Column<Shown>} */
    const column = (kind, title, word) => (
      { title, number: true, value: ({ extras }) => Number(extras?.goodput[kind]), cell: ({ extras }) => word(Number(extras?.goodput[kind])) });
    const kinds = { kept: "Steps kept", redone: "Steps redone", saving: "Saving", starting: "Starting", down: "Down" };
    this.#table.show([
      RUN_COLUMN,
      column("share", "Goodput", (share) => `${Math.round(100 * share)}%`),
      ...Object.entries(kinds).map(([kind, title]) => column(kind, title, format.duration)),
    ], shown.filter(({ extras }) => extras));
  }
}
