"use strict";
// A table that sorts by any column.

const PAGE_OF_ROWS = 60;

/**
 * Numbers by size, then text by name. A missing value or NaN goes last in either direction.
 * @param {unknown} a @param {unknown} b @param {number} direction
 */
function compareValues(a, b, direction) {
  /** @param {unknown} value */
  const rank = (value) => (value == null || Number.isNaN(value) ? 2 : typeof value === "number" ? 0 : 1);
  if (rank(a) !== rank(b) || rank(a) === 2) return rank(a) - rank(b);
  return direction * (rank(a) === 0 ? d3.ascending(Number(a), Number(b)) : byName(String(a), String(b)));
}

/** A table for long text. A phone shows each of its rows as a list. */
const stackingTable = () => new Table(el("div", { class: "scroll stacks" }));

/** @type {Column<Styled>} */
const RUN_COLUMN = { title: "Run", value: (row) => row.run.name, cell: (row) => [swatch(row.style), row.run.name] };

/** A step, as a button that selects it. @param {Page} page @returns {Column<Styled & {step: number}>} */
const stepColumn = (page) => ({
  title: "Step", number: true, value: (row) => row.step,
  cell: ({ run, step }) => button(format.whole(step), () => page.select(step, run.name), { class: "plain link", "aria-label": `Select step ${step} of ${run.name}` }),
});

/** @type {Column<{time: number}>} */
const CLOCK_COLUMN = { title: "When", value: (row) => row.time, cell: (row) => format.clock(row.time) };

/** Marks the rows at the selected step. @param {Page} page @returns {(row: {step: number}) => Attributes} */
const selectedRows = (page) => ({ step }) => ({ class: step === page.view.step && "selected" });

/** @template R */
class Table {
  /** A column's key, after a minus if it descends. */
  sort = "";
  /** The rows in their order on the page. @type {R[]} */
  sorted = [];
  #length = PAGE_OF_ROWS;
  #again = () => {};

  /** @param {HTMLElement} node @param {(sort: string) => void} [onSort] */
  constructor(node = el("div", { class: "scroll" }), onSort) {
    this.node = node;
    this.onSort = onSort;
  }

  /** @param {Column<R>[]} columns @param {R[]} rows @param {(row: R) => Attributes} rowAttributes */
  show(columns, rows, rowAttributes = () => ({})) {
    this.#again = () => this.show(columns, rows, rowAttributes);
    /** @param {Column<R>} column */
    const keyOf = (column) => column.key ?? `${column.kind ?? ""} ${column.title}`;
    /** @param {Column<R>} column */
    const classOf = (column) => column.class ?? (column.number ? "number" : null);
    const stacks = this.node.classList.contains("stacks");
    const direction = this.sort.startsWith("-") ? -1 : 1;
    const by = columns.find((column) => keyOf(column) === this.sort.replace(/^-/, ""));
    this.sorted = !by ? rows : rows
      .map((row) => ({ row, value: by.value(row), apart: by.apart?.(row) }))
      .sort((a, b) => compareValues(a.apart || null, b.apart || null, 1) || compareValues(a.value, b.value, direction))
      .map(({ row }) => row);

    const headings = columns.map((column) => el("th", {
      scope: "col", class: classOf(column), title: column.title,
      "aria-sort": column === by && (direction > 0 ? "ascending" : "descending"),
    }, column.heading ?? button([column.kind && el("small", {}, column.kind), column.title], () => this.#sortBy(keyOf(column)),
      { class: "plain", "data-focus": keyOf(column) })));
    const lines = this.sorted.slice(0, this.#length).map((row) => el("tr", rowAttributes(row), columns.map((column) => {
      const value = column.value(row);
      const content = column.cell ? column.cell(row) : typeof value === "number" ? format.number(value) : value;
      const long = typeof value === "string" && value.length > 30 && column.class !== "wrap";
      return el("td", { class: classOf(column), title: long && value, "data-title": stacks && column.title }, content);
    })));
    const more = () => {
      this.#length += 500;
      this.#again();
    };
    fill(this.node,
      el("table", {}, el("thead", {}, el("tr", {}, headings)), el("tbody", {}, lines)),
      rows.length > lines.length && button(`Show more (${format.whole(rows.length - lines.length)} left)`, more, { "data-focus": "more" }));
  }

  /** @param {string} key */
  #sortBy(key) {
    this.sort = this.sort === key ? `-${key}` : key;
    if (this.onSort) this.onSort(this.sort);
    else this.#again();
  }
}
