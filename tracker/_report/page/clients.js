"use strict";
// The panel for federated runs: where the time went, and what each client did.

/** With more clients a legend would be longer than its chart. Pointing at a row finds its line. */
const MOST_KEYED_CLIENTS = 30;
/** @type {[Cost, string][]} */
const TIME_PARTS = [["compute_seconds", "Compute"], ["copy_seconds", "Data copy"], ["communication_seconds", "Communication"]];

/** @param {Record<Cost, Float>} total */
function timeSplit(total) {
  const parts = TIME_PARTS.map(([field, label], i) => ({ label, seconds: Number(total[field]), style: styleOf(i) }));
  const [all, counted] = [Number(total.seconds), d3.sum(parts, (part) => part.seconds)];
  const rest = Math.max(0, all - counted);
  parts.push({ label: "Everything else", seconds: rest, style: styleOf(GREY) });
  /** @param {{seconds: number}} part */
  const share = (part) => (100 * part.seconds) / (counted + rest || 1);
  const bars = parts.filter((part) => part.seconds > 0).map((part) => {
    const bar = el("span", { color: part.style.color, title: part.label });
    bar.style.flex = `${share(part)} 1 0`;
    return bar;
  });
  const withoutCopy = all - Number(total.copy_seconds);
  return [
    el("div", { class: "split" }, bars),
    el("div", { class: "key" }, parts.map((part) => el("span", {}, swatch(part.style), `${part.label} `,
      el("b", {}, format.duration(part.seconds)), muted(` ${format.percent(share(part), 2)}`)))),
    el("p", { class: "muted" }, `Total ${format.duration(all)}. `, counted > all
      ? "Clients worked at the same time, so the parts add up to more. "
      : `Without data copy ${format.duration(withoutCopy)}; without communication too ${format.duration(withoutCopy - Number(total.communication_seconds))}. `,
    `${format.bytes(Number(total.bytes_up))} up, ${format.bytes(Number(total.bytes_down))} down.`),
  ];
}

/** @implements {Panel} */
class ClientsPanel {
  title = "Clients";
  controls = ["names", "lines", "zoom"];
  #choice = el("div", { class: "controls" });
  #split = el("div", { class: "card padded" });
  /** @type {Table<Client>} */
  #table = new Table();

  /** @param {Page} page */
  constructor(page) {
    this.page = page;
    this.charts = new LineCharts(page, this.title);
    this.node = el("div", { class: "stack" }, this.#choice, this.#split, this.charts.grid.node, el("div", { class: "card" }, this.#table.node));
  }

  /** @param {Shown[]} shown */
  applies(shown) {
    return shown.some(({ extras }) => extras?.federation);
  }

  /** @param {Shown[]} shown */
  update(shown) {
    const federated = shown.flatMap((item) => (item.extras?.federation ? { item, ...item.extras.federation } : []));
    const { item, rounds, secure, total, clients, client_count, charts } =
      federated.find((each) => each.item.run.name === this.page.view.client) ?? federated[0];
    fill(this.#choice, federated.map(({ item: { run: { name }, style } }) => el("label", { class: "cut" }, el("input", {
      type: "radio", name: "federated", "data-focus": name, checked: name === item.run.name, change: () => this.page.change({ client: name }),
    }), el("span", {}, swatch(style), name))));
    fill(this.#split,
      el("h3", {}, `${format.count(rounds, "round")}, ${format.count(client_count, "client")}${secure ? ", secure aggregation" : ""}`),
      total && el("div", { class: "stack" }, el("div", {}, timeSplit(total))));

    this.charts.show(charts.map(({ title, lines, seconds }) => ({
      title, word: seconds ? format.duration : undefined, keyed: lines.length <= MOST_KEYED_CLIENTS,
      lines: () => lines.map(({ label, id, color }) => ({ label, tag: `client ${label}`, style: styleOf(color), members: [{ item, id }] })),
    })), "round");

    /** @param {string} title @param {Cost | "rounds" | "failures" | "examples"} field @param {(value: number) => Child} word @returns {Column<Client>} */
    const measure = (title, field, word) => (
      { title, number: true, value: (client) => Number(client[field]), cell: (client) => word(Number(client[field])) });
    const names = [...new Set(clients.flatMap((client) => Object.keys(client.values)))];
    this.#table.show([
      { title: "Client", value: (client) => client.name, cell: (client) => [swatch(styleOf(clients.indexOf(client))), client.name] },
      measure("Rounds", "rounds", format.whole),
      measure("Left out", "failures", (count) => (count ? badge(format.whole(count), "error") : "0")),
      measure("Examples", "examples", format.whole),
      ...names.map((name) => ({
        kind: "last", title: name, number: true,
        value: (/** @type {Client} */ { values }) => (own(values, name) === undefined ? null : Number(values[name])),
      })),
      ...TIME_PARTS.map(([field, label]) => measure(label, field, format.duration)),
      measure("Up", "bytes_up", format.bytes),
      measure("Down", "bytes_down", format.bytes),
      { title: "Latest failure", class: "text", value: (client) => client.failure || null },
    ], clients, ({ name }) => ({ "data-run": `client ${name}` }));
  }

  focus() {
    return this.charts.focus();
  }
}
