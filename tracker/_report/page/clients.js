"use strict";
// The panel for federated runs: where the time went, and what each client did.

const TIME_PARTS = [["compute_seconds", "Compute"], ["copy_seconds", "Data copy"], ["communication_seconds", "Communication"]];

function timeSplit(total) {
  const parts = TIME_PARTS.map(([field, label], i) => ({ label, seconds: Number(total[field]), color: paletteColor(i) }));
  const counted = parts.reduce((sum, part) => sum + part.seconds, 0);
  const rest = Math.max(0, total.seconds - counted);
  parts.push({ label: "Everything else", seconds: rest, color: paletteColor(9) });
  const share = (part) => (100 * part.seconds) / (counted + rest || 1);
  const bars = parts.filter((part) => part.seconds > 0).map((part) => {
    const bar = el("span", { color: part.color, title: part.label });
    bar.style.flex = `${share(part)} 1 0`;
    return bar;
  });
  const withoutCopy = total.seconds - total.copy_seconds;
  return [
    el("div", { class: "split" }, bars),
    el("div", { class: "key" }, parts.map((part) => el("span", {}, dot(part.color), `${part.label} `,
      el("b", {}, format.duration(part.seconds)), el("span", { class: "muted" }, ` ${format.percent(share(part), 2)}`)))),
    el("p", { class: "muted" }, `Total ${format.duration(total.seconds)}. `, counted > total.seconds
      ? "Clients worked at the same time, so the parts add up to more. "
      : `Without data copy ${format.duration(withoutCopy)}; without communication too ${format.duration(withoutCopy - total.communication_seconds)}. `,
    `${format.bytes(total.bytes_up)} up, ${format.bytes(total.bytes_down)} down.`),
  ];
}

class ClientsPanel {
  title = "Clients";
  fixedAxis = true;
  #chosen = null;
  #choice = el("div", { class: "controls" });
  #split = el("div", { class: "card padded" });
  #table = new Table();

  constructor(page) {
    this.page = page;
    this.grid = new ChartGrid(page);
    this.node = el("div", { class: "stack" },
      this.#choice, this.#split, el("div", {}, this.grid.node, this.grid.more), el("div", { class: "card" }, this.#table.node));
  }

  applies(shown) {
    return shown.some(({ details }) => details.federation);
  }

  update(shown) {
    const federated = shown.filter(({ details }) => details.federation);
    const { run, details } = federated.find((item) => item.run.name === this.#chosen) ?? federated[0];
    const { rounds, secure, total, clients, client_count, charts } = details.federation;
    const choose = (name) => () => {
      this.#chosen = name;
      this.page.update();
    };
    fill(this.#choice,
      federated.map(({ run: { name }, color }) => el("label", { class: "cut" }, el("input", {
        type: "radio", name: "federated", "data-focus": name, checked: name === run.name, change: choose(name),
      }), el("span", {}, dot(color), name))));
    fill(this.#split,
      el("h3", {}, `${format.count(rounds, "round")}, ${format.count(client_count, "client")}${secure ? ", secure aggregation" : ""}`),
      total && el("div", { class: "stack" }, el("div", {}, timeSplit(total))));

    this.grid.show(charts.map(({ title, lines, seconds }) => ({
      title, word: seconds ? format.duration : null,
      curves: lines.map(({ label, id, color }) => ({ run, details, id, label, color: paletteColor(color) })),
    })), "round");

    const measure = (title, field, word) => (
      { title, number: true, value: (client) => Number(client[field]), cell: (client) => word(Number(client[field])) });
    const names = [...new Set(clients.flatMap((client) => Object.keys(client.values)))];
    this.#table.show([
      { title: "Client", value: (client) => client.name, cell: (client) => [dot(paletteColor(clients.indexOf(client))), client.name] },
      measure("Rounds", "rounds", format.whole),
      measure("Left out", "failures", (count) => (count ? badge(format.whole(count), "error") : "0")),
      measure("Examples", "examples", format.whole),
      ...names.map((name) => ({
        kind: "last", title: name, number: true,
        value: ({ values }) => (own(values, name) === undefined ? null : Number(values[name])),
      })),
      ...TIME_PARTS.map(([field, label]) => measure(label, field, format.duration)),
      measure("Up", "bytes_up", format.bytes),
      measure("Down", "bytes_down", format.bytes),
      { title: "Latest failure", value: (client) => client.failure || null },
    ], clients);
  }
}
