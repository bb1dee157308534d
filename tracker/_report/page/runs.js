"use strict";
// The table at the top. Its rows are runs, or settings whose results are means over their seeds.

const MOST_DECIMALS = 8;
/** Longer config values would be cut off, so they show only the words in which they differ. */
const LONGEST_CELL = 44;

/** @param {Setting} setting */
const notesOf = ({ notes }) => notes?.join("; ") || undefined;

class RunsCard {
  /** @type {Table<Setting>} */
  #table = new Table(byId("runs"), (sort) => this.page.change({ sort }));
  #picker = new Picker("Add a column", (key) => this.#setColumns([...new Set([...this.#keys, key])], key));
  /** @type {string[]} */
  #keys = [];
  /** @type {Field[]} */
  #fields = [];
  /** The key of a new column, until it has been scrolled to. */
  #added = "";
  #signature = "";
  /** @type {Choice | null} */
  #choice = null;

  /** @param {Page} page */
  constructor(page) {
    this.page = page;
    byId("column-picker").append(this.#picker.node);
    byId("save-table").addEventListener("click", () => saveCsv(this.#rows(), this.page.view.rows));
  }

  /** @param {Fields} fields @param {Choice} choice @param {Styled[]} styled */
  update(fields, choice, styled) {
    const { view } = this.page;
    const { overview } = fields;
    // A zoom changes nothing here, and should not pay for building the rows.
    const signature = JSON.stringify([view.rows, view.sort, view.columns, [...view.colors], isDark()]);
    if (signature === this.#signature && choice === this.#choice) return;
    [this.#signature, this.#choice] = [signature, choice];

    // A table that shrank would move the sweep's axes away from under the pointer.
    byId("runs").style.minHeight = view.brushes.size ? `${byId("runs").offsetHeight}px` : "";
    const grouped = view.rows === "settings";
    const goal = fields.goal(choice.listed);
    this.#keys = view.columns ?? openingColumns(overview);
    // Means of different goals say nothing, so settings are ranked by the commonest one.
    this.#fields = [...new Set(this.#keys.flatMap((key) => (grouped && key === "best" ? goal : fields.get(key)) ?? []))];
    if (grouped && !view.columns) {
      this.#fields = this.#fields.filter(({ key, kind, title }) =>
        key !== "started" && key !== "tags" && !(kind === "config" && overview.seeds.includes(title)));
    }
    const blank = new Set(this.#fields.filter((field) => choice.filtered.every((run) => field.text(run) === undefined)));
    this.#fields = this.#fields.filter((field) => !blank.has(field));
    this.#picker.names = () => fields.keys;
    fill(byId("column-list"), this.#keys.map((key) => button([key, [...blank].some((field) => field.key === key) && muted(" (empty)"), " ✕"], () => this.#setColumns(this.#keys.filter((each) => each !== key)),
      { class: "chip", "aria-label": `Remove the column ${key}` })));

    const drawn = styled.length;
    byId("selection").textContent = (choice.listed.length < overview.runs.length ? `${format.whole(choice.listed.length)} listed, ` : "") +
      `${format.whole(choice.chosen.length)} selected${choice.chosen.length > drawn ? `; the first ${drawn} are drawn` : ""}`;
    byId("run-filter").ariaInvalid = String(Boolean(choice.problem));
    if (!choice.listed.length) {
      this.#table.sorted = [];
      const reason = overview.runs.length ? "No run matches the filter." : "No runs here yet. They will appear as they start.";
      return fill(byId("runs"), empty(choice.problem ? el("span", { class: "bad", role: "alert" }, choice.problem) : reason));
    }

    const ranking = goal ? `${goal.kind === "max" ? "-" : ""}${goal.key}` : "";
    // The newest runs are the ones that the page selects, so they come first.
    const usual = this.#fields.some(({ key }) => key === "started") ? "-started" : "run";
    this.#table.sort = (grouped && (!view.sort || view.sort === "best") ? ranking : view.sort) || usual;
    const settings = settingsOf(choice.listed, overview, grouped);
    const columns = this.#fields.map((field) => fieldColumn(field, overview, settings));
    // The score stands next to the name, where a phone has room for it.
    const score = grouped ? columns.filter(({ key }) => key === goal?.key) : [];
    const styles = new Map(styled.map(({ run, style }) => [run, style]));
    /** @type {Column<Setting>[]} */
    const leading = [
      { title: "", class: "narrow", value: () => null, heading: this.#allBox(choice), cell: (row) => this.#box(row, choice) },
      {
        key: "run", title: grouped ? "Setting" : "Run", value: (row) => row.label,
        cell: ({ runs, label }) => [swatch(runs.map((run) => styles.get(run)).find(Boolean)), label],
      },
      ...score,
      ...(grouped ? [{ key: "seeds", title: "Seeds", number: true, value: (/** @type {Setting} */ row) => row.runs.length }] : []),
      ...(settings.some(notesOf) ? [{ key: "notes", title: "Notes", value: notesOf }] : []),
    ];
    this.#table.show(
      [...leading, ...columns.filter((column) => !score.includes(column))], settings,
      ({ runs }) => (runs.some((run) => styles.has(run)) ? { "data-run": runs[0].name } : { class: "off" }));
    this.#showAdded();
  }

  /** @param {string[]} columns @param {string} [added] */
  #setColumns(columns, added = "") {
    this.#added = added;
    this.page.change({ columns });
    this.#showAdded();
  }

  #showAdded() {
    const heading = this.#added && byId("runs").querySelector(`th:has([data-focus="${CSS.escape(this.#added)}"])`);
    if (!heading) return; // a live page may still be fetching its values
    heading.scrollIntoView({ block: "nearest", inline: "end" });
    this.#added = "";
  }

  /** @param {Choice} choice */
  #allBox({ listed, selected }) {
    const checked = listed.every((run) => !run.detailed || selected.has(run.name));
    return el("input", {
      type: "checkbox", "aria-label": "Show all listed runs", "data-focus": "all", checked,
      change: () => this.page.change({ draw: checked ? "none" : "all", on: [], off: [] }),
    });
  }

  /** @param {Setting} setting @param {Choice} choice */
  #box(setting, { selected }) {
    const { label } = setting;
    const names = everyRunOf(setting).filter((run) => run.detailed).map((run) => run.name);
    const checked = names.length > 0 && names.every((name) => selected.has(name));
    return el("input", {
      type: "checkbox", "aria-label": `Show ${label}`, "data-focus": `runs ${names}`, checked, disabled: !names.length,
      title: !names.length && "This report holds only the run's row",
      change: () => {
        const [on, off] = [this.page.view.on, this.page.view.off].map((list) => list.filter((name) => !names.includes(name)));
        this.page.change(checked ? { on, off: [...off, ...names] } : { on: [...on, ...names], off });
      },
    });
  }

  /** @returns {Row[]} */
  #rows() {
    const grouped = this.page.view.rows === "settings";
    const fields = this.#fields;
    return [
      [grouped ? "setting" : "run", ...fields.flatMap(({ key, measured }) => (grouped && measured ? [key, `${key} sd`, `${key} n`] : key)), ...(grouped ? ["notes"] : [])],
      ...this.#table.sorted.map((row) => [row.label, ...fields.flatMap((field) => {
        if (!field.measured) return row.runs.length > 1 || field.word ? wordsIn(field, row) : valueIn(field, row);
        const { sd, n } = spreadIn(field, row);
        return grouped ? [valueIn(field, row), n > 1 ? sd : null, n] : valueIn(field, row);
      }), ...(grouped ? [notesOf(row)] : [])]),
    ];
  }
}

/** @param {Overview} overview */
const openingColumns = ({ runs, columns, keys }) => [
  "status",
  ...(runs.some((run) => run.best) ? ["best"] : []),
  "started",
  ...columns.map((name) => `last.${name}`),
  ...keys.map((key) => `config.${key}`),
  "step", "seconds",
  ...(runs.some((run) => run.parent) ? ["parent"] : []),
  ...(runs.some((run) => run.failed) ? ["reason"] : []),
  ...(runs.some((run) => chosenTags(run).length) ? ["tags"] : []),
];

/**
 * One number of decimals for a column of mean ± sd, which gives each mean four digits and each sd
 * one at least. There is none for other columns, or if the numbers are too small for it.
 * @param {Field} field @param {Setting[]} settings
 */
function evenWording(field, settings) {
  if (!STATISTICS.includes(field.kind) || settings.every(({ runs }) => runs.length === 1)) return undefined;
  /** @param {number} value @param {number} digits */
  const needed = (value, digits) => (value && Number.isFinite(value) ? digits - 1 - Math.floor(Math.log10(Math.abs(value))) : 0);
  const decimals = Math.max(0, ...settings.map((setting) => spreadIn(field, setting)).map(({ mean, sd }) => Math.max(needed(mean, 4), needed(sd, 1))));
  return decimals <= MOST_DECIMALS ? format.fixed(decimals) : undefined;
}

/** @param {Field} field @param {Overview} overview @param {Setting[]} settings @returns {Column<Setting>} */
function fieldColumn(field, overview, settings) {
  const word = evenWording(field, settings);
  const { key, kind, title } = field;
  /** @type {Column<Setting>} */
  const plain = { key, kind, title, number: field.measured || kind === "config", value: (row) => valueIn(field, row), cell: (row) => wordsIn(field, row, word) };
  if (key === "status") {
    return { ...plain, cell: ({ runs }) => [...Map.groupBy(runs, (run) => run.status)].map(([status, { length }]) =>
      badge(length < runs.length ? `${length} ${status}` : status, status)).concat(runs.filter((run) => run.inexact).slice(0, 1)
      .map((run) => el("span", { class: "badge warning", title: run.inexact }, "inexact resume"))) };
  }
  if (key === "parent") {
    return { ...plain, cell: ({ runs }) => [...new Set(runs.flatMap(({ parent }) => (parent ? `${parent.name} at step ${format.whole(parent.step)}` : [])))].join(", ") };
  }
  if (key === "tags") {
    return { ...plain, cell: ({ runs }) => [...new Set(runs.flatMap((run) =>
      chosenTags(run).map(([name, value]) => (value ? `${name}=${value}` : name))))].map((text) => badge(text)) };
  }
  if (kind === "config") {
    const texts = [...new Set(settings.map(({ runs }) => field.text(runs[0]) ?? ""))];
    const brief = new Map(texts.some(({ length }) => length > LONGEST_CELL) ? d3.zip(texts, differingParts(texts)).map(([text, part]) => [text, part]) : []);
    // A sampler's draw has 17 digits, which would push the other columns off the screen.
    return { ...plain, cell: (row) => {
      const [value, words] = [valueIn(field, row), wordsIn(field, row)];
      const long = typeof value === "number" && !Number.isInteger(value) && words.length > 12 && !words.includes(",");
      return long ? el("span", { title: words }, `≈ ${format.number(value)}`) : brief.get(words) ?? words;
    } };
  }
  if (key !== "best") return plain;
  const goals = [...new Set(overview.runs.flatMap((run) => run.best?.name ?? []))];
  return {
    ...plain, title: goals.length === 1 ? goals[0] : title,
    // As in `tracker ls`, the best run comes first, and runs with different goals are ranked apart.
    value: ({ runs: [{ best }] }) => best && Number(best.value) * (best.mode === "max" ? -1 : 1),
    apart: ({ runs: [{ best }] }) => (best?.name === OBJECTIVE ? "0" : best?.name ?? ""),
    cell: ({ runs: [{ best }] }) => best && el("span", { title: `${best.name} at step ${best.step}` },
      goals.length > 1 && muted(`${best.name} `), format.number(Number(best.value))),
  };
}
