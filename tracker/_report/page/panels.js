"use strict";
// The panels without charts: config, images, events and time. curves.js says what a panel is.

const PAGE_OF_PICTURES = 20;

class ConfigPanel {
  title = "Config";
  #all = el("input", { type: "checkbox", change: () => this.page.update() });
  #summary = el("span", { class: "muted" });
  #table = el("div", { class: "scroll", tabindex: 0 });
  #choice = el("label", {}, this.#all, "Also show keys that are the same");
  node = el("div", { class: "stack" }, el("div", { class: "card" },
    el("div", { class: "controls" }, this.#summary, this.#choice), this.#table));

  constructor(page) {
    this.page = page;
  }

  applies(shown) {
    return shown.some(({ details }) => Object.keys(details.config).length);
  }

  update(shown) {
    const keys = [...new Set(shown.flatMap(({ details }) => Object.keys(details.config)))].sort(byName);
    const valuesOf = (key) => shown.map(({ details }) => own(details.config, key));
    const distinct = (values) => new Set(values).size > 1;
    const differing = new Set([
      ...keys.filter((key) => distinct(valuesOf(key).filter((value) => value !== undefined))),
      ...keys.filter((key) => distinct(valuesOf(key))), // then those that some runs only lack
    ]);
    const listed = [...differing, ...(this.#all.checked || !differing.size ? keys.filter((key) => !differing.has(key)) : [])];
    this.#choice.hidden = !differing.size;
    this.#summary.textContent = shown.length > 1
      ? `Differences in ${differing.size} of ${format.count(keys.length, "key")}. Values unlike the first run's are shaded.`
      : format.count(keys.length, "key");
    fill(this.#table, el("table", {},
      el("thead", {}, el("tr", {}, el("th", { scope: "col" }, "Key"),
        shown.map(({ run, color }) => el("th", { scope: "col", title: run.name }, dot(color), run.name)))),
      el("tbody", {}, listed.map((key) => el("tr", { class: differing.has(key) && "differs" },
        el("th", { scope: "row", title: key }, key),
        valuesOf(key).map((value, _, [first]) => el("td", { class: value !== first && "other", title: value },
          value ?? el("span", { class: "muted" }, "not set"))))))));
  }
}

/** The pictures of one name, side by side for all runs, at the step that a slider chooses. */
class Gallery {
  /** Null follows the newest picture. */
  #step = null;
  #turn = 0;
  #figures = new Map();
  #pictures = el("div", { class: "pictures" });
  #label = el("output", { class: "muted" });

  constructor(name, source) {
    this.source = source;
    this.slider = el("input", { type: "range", class: "steps", min: 0, "aria-label": `Step of ${name}`, input: () => {
      const index = this.slider.valueAsNumber;
      this.#step = index === this.steps.length - 1 ? null : this.steps[index];
      this.show(this.items);
    } });
    this.node = el("section", { class: "card" },
      el("div", { class: "controls" }, el("h3", { title: name }, name), this.slider, this.#label), this.#pictures);
  }

  /** Each item is {run, color, frames}. A run shows its latest pictures at or before the step. */
  async show(items) {
    this.items = items;
    this.steps = [...new Set(items.flatMap(({ frames }) => frames.map((frame) => frame.step)))].sort((a, b) => a - b);
    const index = this.#step === null ? this.steps.length - 1 : nearest(this.steps, this.#step);
    Object.assign(this.slider, { max: this.steps.length - 1, value: index, disabled: this.steps.length < 2 });
    this.#label.textContent = this.slider.ariaValueText = `step ${format.whole(this.steps[index])}`;

    const turn = ++this.#turn;
    const chosen = await Promise.all(items.flatMap(({ run, color, frames }) => {
      const step = frames.findLast((frame) => frame.step <= this.steps[index])?.step;
      return frames.filter((frame) => frame.step === step).map(async (frame, place) => (
        { run, color, frame, place, url: await this.source.imageUrl(run, frame.path) }));
    }));
    if (turn !== this.#turn) return;
    this.node.style.setProperty("--pictures", items.reduce((sum, { frames }) =>
      sum + frames.filter((frame) => frame.step === frames.at(-1).step).length, 0));
    arrange(this.#pictures, chosen.map((picture) => this.#figure(picture)));
  }

  #figure({ run, color, frame, place, url }) {
    const figure = kept(this.#figures, `${place} ${run.name}`, () => el("figure", {}, el("img"), el("figcaption")));
    const [image, caption] = figure.children;
    const words = `${run.name}, step ${format.whole(frame.step)}`;
    if (image.getAttribute("src") !== url) image.src = url;
    image.alt = words;
    image.classList.toggle("small", frame.width <= 256);
    fill(caption, el("div", { class: "cut", title: words }, dot(color), words));
    return figure;
  }
}

class ImagesPanel {
  title = "Images";
  node = el("div", { class: "galleries" });
  #galleries = new Map();
  #length = PAGE_OF_PICTURES;
  #more = el("button", { type: "button", click: () => {
    this.#length += PAGE_OF_PICTURES;
    this.page.update();
  } }, "Show more");

  constructor(page) {
    this.page = page;
  }

  applies(shown) {
    return shown.some(({ details }) => details.images.length);
  }

  update(shown) {
    const items = shown.flatMap((item) => item.details.images.map((named) => ({ ...item, ...named })));
    const named = [...Map.groupBy(items, (item) => item.name)].sort(([a], [b]) => byName(a, b));
    const galleries = named.slice(0, this.#length).map(([name, items]) => {
      const gallery = kept(this.#galleries, name, () => new Gallery(name, this.page.source));
      gallery.show(items);
      return gallery.node;
    });
    arrange(this.node, galleries, named.length > galleries.length && this.#more);
  }
}

class EventsPanel {
  title = "Events";
  #table = new Table();
  node = el("div", { class: "stack" }, el("div", { class: "card" }, this.#table.node));

  applies(shown) {
    return shown.some(({ details }) => details.moments.length);
  }

  update(shown) {
    const rows = shown.flatMap((item) => item.details.moments
      .filter((moment) => moment.mark !== "pruned")
      .map((moment) => ({ ...item, ...moment })));
    this.#table.show([
      { title: "Run", value: (row) => row.run.name, cell: (row) => [dot(row.color), row.run.name] },
      { title: "Step", number: true, value: (row) => row.step, cell: (row) => format.whole(row.step) },
      { title: "Time", number: true, value: (row) => Number(row.time), cell: (row) => format.duration(row.time) },
      { title: "Event", value: (row) => row.kind, cell: (row) => badge(row.kind, row.level) },
      { title: "Details", class: "wrap", value: (row) => row.text, cell: (row) => [row.text, row.more ? el("pre", {}, row.more) : null] },
    ], rows);
  }
}

/** Where each run's wall time went. */
class TimePanel {
  title = "Time";
  #table = new Table();
  node = el("div", { class: "stack" }, el("div", { class: "card" }, this.#table.node));

  applies(shown) {
    return shown.some(({ details }) => details.goodput?.share);
  }

  update(shown) {
    const rows = shown.filter(({ details }) => details.goodput).map((item) => ({ ...item, ...item.details.goodput }));
    const kinds = { kept: "Steps kept", redone: "Steps redone", saving: "Saving", starting: "Starting", down: "Down" };
    this.#table.show([
      { title: "Run", value: (row) => row.run.name, cell: (row) => [dot(row.color), row.run.name] },
      { title: "Goodput", number: true, value: (row) => Number(row.share), cell: (row) => `${Math.round(100 * row.share)}%` },
      ...Object.entries(kinds).map(([kind, title]) => (
        { title, number: true, value: (row) => Number(row[kind]), cell: (row) => format.duration(row[kind]) })),
    ], rows);
  }
}
