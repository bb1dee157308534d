"use strict";
// Sortable tables, and the table of runs with its filter.

const PAGE_OF_ROWS = 200;

/** Numbers by size, then text by name. A missing value or NaN goes last in either direction. */
function compareValues(a, b, direction) {
  const rank = (value) => (value == null || Number.isNaN(value) ? 2 : typeof value === "number" ? 0 : 1);
  if (rank(a) !== rank(b) || rank(a) === 2) return rank(a) - rank(b);
  return direction * (rank(a) === 0 ? (a > b) - (a < b) : byName(a, b));
}

/**
 * A column is {title, value(row)}, and may have `cell(row)` to show something else, `number`,
 * `kind` (a word above the title), `heading` (a node that replaces the sort button) and `class`.
 */
class Table {
  #sort = null;
  #length = PAGE_OF_ROWS;

  constructor(node = el("div", { class: "scroll" })) {
    this.node = node;
  }

  show(columns, rows, rowAttributes = () => ({})) {
    this.again = () => this.show(columns, rows, rowAttributes);
    const id = (column) => `${column.kind ?? ""} ${column.title}`;
    const classOf = (column) => column.class ?? (column.number ? "number" : null);
    const by = columns.find((column) => id(column) === this.#sort?.id);
    const sorted = by ? rows.toSorted((a, b) => compareValues(by.value(a), by.value(b), this.#sort.direction)) : rows;

    const headings = columns.map((column) => el("th", {
      scope: "col", class: classOf(column), title: column.title,
      "aria-sort": column === by && (this.#sort.direction > 0 ? "ascending" : "descending"),
    }, column.heading ?? el("button", {
      class: "plain", type: "button", "data-focus": id(column), click: () => this.#sortBy(id(column)),
    }, column.kind && el("small", {}, column.kind), column.title)));
    const lines = sorted.slice(0, this.#length).map((row) => el("tr", rowAttributes(row), columns.map((column) => {
      const value = column.value(row);
      const content = column.cell ? column.cell(row) : typeof value === "number" ? format.number(value) : value;
      const long = typeof value === "string" && value.length > 30 && column.class !== "wrap";
      return el("td", { class: classOf(column), title: long && value }, content);
    })));
    const more = () => {
      this.#length += 5 * PAGE_OF_ROWS;
      this.again();
    };
    fill(this.node,
      el("table", {}, el("thead", {}, el("tr", {}, headings)), el("tbody", {}, lines)),
      rows.length > lines.length &&
        el("button", { type: "button", "data-focus": "more", click: more }, `Show more (${format.whole(rows.length - lines.length)} left)`));
  }

  #sortBy(id) {
    this.#sort = { id, direction: this.#sort?.id === id ? -this.#sort.direction : 1 };
    this.again();
  }
}

/** A run's own property of that name: a config key may well be called "constructor". */
const own = (object, key) => (Object.hasOwn(object, key) ? object[key] : undefined);

/** Config values arrive as text. Those that read as numbers sort and compare as numbers. */
const asValue = (text) => (typeof text === "string" && text.trim() && !Number.isNaN(Number(text)) ? Number(text) : text);

const unquoted = (text) => text.replace(/^(["'])(.*)\1$/, "$2");

/** What a lower-case value means, so that `1e-3` equals `0.001`, and `[1,2]` equals `[1, 2]`. */
function meaning(text) {
  if (text.startsWith("[")) return text.replaceAll(" ", "");
  return text === "none" ? "null" : asValue(text.replace(/^([-+]?)inf(inity)?$/, "$1Infinity"));
}

/** As in `tracker ls --where`. A value in quotes is text, and equals only the same text. */
function satisfies(value, operator, written) {
  const [text, wanted] = [unquoted(value), unquoted(written)];
  if (operator === "~") return text.includes(wanted);
  const [a, b] = [meaning(text), wanted === written ? meaning(wanted) : wanted];
  if (!"<>".includes(operator[0])) return (text === value ? a === b : text === wanted) === (operator !== "!=");
  const [left, right] = typeof b === "string" && text !== value ? [text, wanted] : [a, b];
  return typeof left === typeof right && { "<": left < right, "<=": left <= right, ">": left > right, ">=": left >= right }[operator];
}

/** Whether a run passes every term: a word found anywhere, or a condition such as `key<=value`. */
function runFilter(text, shared) {
  const terms = text.toLowerCase().replace(/\s*([=!<>]=|[=<>~])\s*/g, "$1").match(/(?:"[^"]*"|'[^']*'|\[[^\]]*\]|\S)+/g) ?? [];
  const under = (prefix, values) => Object.entries(values).map(([key, value]) => [`${prefix}.${key}`, value]);
  return (run) => {
    const fields = [
      ["name", run.name], ["run", run.name], ["status", run.status], ["step", run.step],
      ["best", run.best?.value], ["best_step", run.best?.step], ["goal", run.best?.name], ["seconds", run.seconds],
      ...under("tag", run.tags).map(([key, value]) => [key, `"${value}"`]),
      ...under("config", run.config), ...under("config", shared), ...under("last", run.last),
    ].filter(([, value]) => value != null).map(([key, value]) => [key.toLowerCase(), String(value).toLowerCase()]);
    const words = [run.name, run.status, ...Object.entries(run.tags).flat(), ...Object.values(run.config)];
    const anywhere = words.join(" ").toLowerCase();
    return terms.every((term) => {
      const [, key, operator, written] = term.match(/^([^<>=!~]+)([=!<>]=|[=<>~])(.+)$/) ?? [];
      const found = fields.filter(([name]) => name === key || name.endsWith(`.${key}`));
      if (!found.length) return operator === "!=" || anywhere.includes(unquoted(term));
      return found.some(([, value]) => satisfies(value, operator, written));
    });
  };
}

/** The columns of the table of runs. `page` says what is selected and takes changes to that. */
function runColumns(page) {
  const { overview } = page;
  const listed = () => page.listed.filter((run) => run.detailed);
  const checkbox = (label, runs) => el("input", {
    type: "checkbox", "aria-label": label, "data-focus": label, disabled: !runs().length,
    checked: runs().length > 0 && runs().every((run) => page.selected.has(run.name)),
    title: !runs().length && "This report holds only the run's row",
    change: (event) => page.select(runs(), event.target.checked),
  });
  const goals = new Set(overview.runs.flatMap((run) => run.best?.name ?? []));
  return [
    {
      class: "narrow", value: () => null,
      heading: checkbox("Show all listed runs", listed),
      cell: (run) => checkbox(`Show ${run.name}`, () => (run.detailed ? [run] : [])),
    },
    { title: "Run", value: (run) => run.name, cell: (run) => [dot(page.colorOf(run)), run.name] },
    { title: "Status", value: (run) => run.status, cell: (run) => badge(run.status, run.status) },
    goals.size > 0 && {
      kind: "best", title: goals.size === 1 ? [...goals][0] : "goal", number: true,
      value: (run) => (run.best ? Number(run.best.value) : null),
      cell: ({ best }) => best && el("span", { title: `${best.name} at step ${best.step}` },
        goals.size > 1 && el("span", { class: "muted" }, `${best.name} `), format.number(best.value)),
    },
    ...overview.metrics.map((name) => ({
      kind: "last", title: name, number: true,
      value: (run) => (own(run.last, name) === undefined ? null : Number(run.last[name])),
    })),
    ...overview.keys.map((key) => ({
      kind: "config", title: key, number: true,
      value: (run) => asValue(own(run.config, key)), cell: (run) => own(run.config, key),
    })),
    { title: "Steps", number: true, value: (run) => run.step, cell: (run) => format.whole(run.step) },
    { title: "Time", number: true, value: (run) => Number(run.seconds), cell: (run) => format.duration(run.seconds) },
    { title: "Started", value: (run) => run.started, cell: (run) => run.started && format.date(run.started) || null },
    overview.runs.some((run) => Object.keys(run.tags).length) && {
      title: "Tags", value: (run) => Object.keys(run.tags).join(" ") || null,
      cell: (run) => Object.entries(run.tags).map(([key, value]) => badge(value ? `${key}=${value}` : key)),
    },
  ].filter(Boolean);
}
