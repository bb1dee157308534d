"use strict";
// A table that a run logged.

/** @param {TableCell | undefined} cell */
const plainCell = (cell) => (typeof cell === "object" ? null : cell);

/**
 * Returns the table, and the function that shows the rows that pass a filter. `order` holds the
 * sort, which outlasts the table of one step.
 * @param {TableData} data @param {string} name @param {{sort: string}} order
 */
function loggedTable({ columns, rows, total }, name, order) {
  let words = "";
  /** @type {Table<TableCell[]>} */
  const table = new Table(undefined, (sort) => {
    order.sort = sort;
    filter(words);
  });
  /** @type {Column<TableCell[]>[]} */
  const shown = columns.map((title, i) => {
    const number = rows.some((row) => typeof row[i] === "number");
    return {
      title, key: `column ${i}`, number, class: number ? undefined : "text",
      value: (row) => (row[i] === "NaN" ? NaN : number ? asValue(plainCell(row[i])?.toString()) : plainCell(row[i])),
      cell: ({ [i]: cell }) => {
        if (cell && typeof cell === "object") return thumbnail(cell.url, title);
        return typeof cell === "number" && !Number.isInteger(cell) ? el("span", { title: cell }, format.number(cell, 6)) : cell;
      },
    };
  });
  /** @param {string} text */
  const filter = (text) => {
    [words, table.sort] = [text, order.sort];
    table.show(shown, rows.filter((row) => matchesWords(row.map(plainCell).join(" "), text)));
  };
  const body = [
    el("div", { class: "controls" }, muted(rows.length < total ? `the first ${format.whole(rows.length)} of ` : "", format.count(total, "row")),
      button("CSV", () => saveCsv([columns, ...table.sorted.map((row) => row.map(plainCell))], name), { "aria-label": `Save ${name} as CSV` })),
    table.node,
  ];
  return { body, filter };
}
