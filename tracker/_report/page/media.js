"use strict";
// The panels of things logged by name and step: images, sounds, videos, tables, texts and output.

const PAGE_OF_ALBUMS = 20;

/** @typedef {Album & Styled} RunAlbum */

/** @param {Shown[]} shown @param {string} wanted @returns {RunAlbum[]} */
const albumsOf = (shown, wanted) => shown
  .flatMap((item) => (item.extras?.albums ?? []).filter(({ kind }) => kind === wanted).map((album) => ({ ...item, ...album })))
  .sort((a, b) => byName(a.name, b.name));

/** Shows a picture as large as the window allows. @param {string} src @param {string} words @param {number} loggedWidth */
function enlarge(src, words, loggedWidth = 0) {
  const dialog = /** @type {HTMLDialogElement} */ (byId("enlarged"));
  const caption = el("p", {}, words);
  const image = el("img", { src, alt: words, load: () => {
    image.classList.toggle("small", image.naturalWidth <= 256);
    if (image.naturalWidth < loggedWidth) caption.append(muted(` (scaled down from ${format.whole(loggedWidth)} pixels wide)`));
  } });
  dialog.replaceChildren(image, el("div", { class: "controls" }, caption, button("Close", () => dialog.close())));
  dialog.onclick = () => dialog.close();
  dialog.onclose = () => dialog.replaceChildren();
  dialog.showModal();
}

/** @param {string} src @param {string} words @param {number} width */
const thumbnail = (src, words, width = 0) => button(el("img", { src, alt: words, class: width <= 256 && "small" }),
  () => enlarge(src, words, width), { class: "plain enlarger", title: "Enlarge" });

/** @param {TableData} data @param {string} name */
function loggedTable({ columns, rows, total }, name) {
  /** @type {Table<TableCell[]>} */
  const table = new Table();
  /** @type {HTMLInputElement} */
  const filter = el("input", { type: "search", placeholder: "Filter rows", "aria-label": `Filter rows of ${name}`, input: () => show() });
  /** @param {TableCell | undefined} cell */
  const plain = (cell) => (typeof cell === "object" ? null : cell);
  const show = () => table.show(columns.map((title, i) => {
    const number = rows.some((row) => typeof row[i] === "number");
    return {
      title, key: `column ${i}`, number, class: number ? undefined : "text",
      value: (row) => (row[i] === "NaN" ? NaN : number ? asValue(plain(row[i])?.toString()) : plain(row[i])),
      cell: ({ [i]: cell }) => {
        if (cell && typeof cell === "object") return thumbnail(cell.url, title);
        return typeof cell === "number" && !Number.isInteger(cell) ? el("span", { title: cell }, format.number(cell, 6)) : cell;
      },
    };
  }), rows.filter((row) => matchesWords(row.map(plain).join(" "), filter.value)));
  show();
  return [
    el("div", { class: "controls" }, filter, muted(rows.length < total ? `the first ${format.whole(rows.length)} of ` : "", format.count(total, "row")),
      button("CSV", () => saveCsv([columns, ...table.sorted.map((row) => row.map(plain))], name), { "aria-label": `Save ${name} as CSV` })),
    table.node,
  ];
}

/** @param {Source} source @param {RunAlbum} album @param {Frame} frame @param {string} words @returns {Promise<Child>} */
async function frameBody(source, { kind, name, run }, { id, width, animated }, words) {
  if (kind === "table") return loggedTable(await source.contents(run, id), name);
  if (kind === "text") {
    const { text, cut } = /** @type {TextData} */ (await source.contents(run, id));
    return [el("pre", { tabindex: 0 }, text), cut > 0 && muted(`The last ${format.count(cut, "character")} are left out.`)];
  }
  if (kind === "output") {
    const { pieces, cut } = /** @type {OutputData} */ (await source.contents(run, id));
    return [
      cut > 0 && muted(`The first ${format.count(cut, "character")} are left out.`),
      el("div", { class: "output", tabindex: 0 }, el("pre", {}, pieces.map(({ stream, text }) => el("span", { class: stream }, text)))),
    ];
  }
  const src = await source.address(run, id);
  if (kind === "image" || animated) return thumbnail(src, words, width);
  return el(kind === "audio" ? "audio" : "video", { src, controls: true, preload: "metadata", playsinline: true, "aria-label": words });
}

/** The frames of one name, side by side for all runs, at the step that a slider chooses. */
class Gallery {
  #turn = 0;
  /** @type {number[]} */
  #steps = [];
  /** A figure lasts while it is on show, so that a live update stops no sound. @type {Map<string, Promise<HTMLElement>>} */
  #figures = new Map();
  #frames = el("div", { class: "frames" });
  #label = el("output", { class: "muted" });

  /** @param {Page} page @param {string} kind @param {string} name */
  constructor(page, kind, name) {
    this.page = page;
    this.key = `${kind} ${name}`;
    // The last step is left out of the view, so that a live page follows the newest.
    const turn = () => page.change({ steps: withEntry(page.view.steps, this.key, this.slider.value === this.slider.max ? null : this.#steps[this.slider.valueAsNumber]) });
    /** @type {HTMLInputElement} */
    this.slider = el("input", { type: "range", class: "steps", min: 0, "aria-label": `Step of ${name}`, input: turn });
    this.node = el("section", { class: `card ${kind}s` },
      kind !== "output" && el("div", { class: "controls" }, el("h3", { title: name }, name), this.slider, this.#label), this.#frames);
  }

  /** A run shows its latest frames at or before the step. @param {RunAlbum[]} albums */
  async show(albums) {
    const steps = (this.#steps = d3.sort(new Set(albums.flatMap(({ frames }) => frames.map((frame) => frame.step)))));
    const index = nearest(steps, this.page.view.steps.get(this.key) ?? Infinity);
    Object.assign(this.slider, { max: steps.length - 1, value: index, disabled: steps.length < 2 });
    this.#label.textContent = this.slider.ariaValueText = `step ${format.whole(steps[index])}`;
    this.node.style.setProperty("--frames", `${d3.sum(albums, ({ frames }) => frames.filter(({ step }) => step === frames[frames.length - 1].step).length)}`);

    const [turn, earlier] = [++this.#turn, this.#figures];
    this.#figures = new Map(albums.flatMap((album) => {
      const step = album.frames.findLast((frame) => frame.step <= steps[index])?.step;
      return album.frames.filter((frame) => frame.step === step).map((frame, place) => {
        const key = JSON.stringify([album.run.name, album.style, frame, place]);
        return /** @type {const} */ ([key, earlier.get(key) ?? this.#figure(album, frame)]);
      });
    }));
    const figures = await Promise.all(this.#figures.values());
    if (turn === this.#turn) arrange(this.#frames, figures);
  }

  /** @param {RunAlbum} album @param {Frame} frame */
  async #figure(album, frame) {
    const words = album.kind === "output" ? album.run.name : `${album.run.name}, step ${format.whole(frame.step)}`;
    const body = await frameBody(this.page.source, album, frame, words).catch((error) => empty(reasonOf(error)));
    return el("figure", {}, el("figcaption", { class: "cut", title: words }, swatch(album.style), words), body);
  }
}

/** @implements {Panel} */
class AlbumsPanel {
  controls = ["names"];
  node = el("div", { class: "galleries" });
  /** @type {Map<string, Gallery>} */
  #galleries = new Map();
  #length = PAGE_OF_ALBUMS;
  #more = button("Show more", () => {
    this.#length += PAGE_OF_ALBUMS;
    this.page.update();
  });

  /** @param {Page} page @param {string} title @param {string} kind */
  constructor(page, title, kind) {
    this.page = page;
    this.title = title;
    this.kind = kind;
    if (kind === "output") this.controls = [];
  }

  /** @param {Shown[]} shown */
  applies(shown) {
    return albumsOf(shown, this.kind).length > 0;
  }

  /** @param {Shown[]} shown */
  update(shown) {
    const filter = this.controls.length ? this.page.view.charts : "";
    const named = [...Map.groupBy(albumsOf(shown, this.kind), ({ name }) => name)].filter(([name]) => matchesWords(name, filter));
    const nodes = named.slice(0, this.#length).map(([name, albums]) => {
      const gallery = kept(this.#galleries, name, () => new Gallery(this.page, this.kind, name));
      this.page.track(gallery.show(albums));
      return gallery.node;
    });
    arrange(this.node, nodes, named.length > nodes.length && this.#more, !named.length && empty("No name matches the filter."));
  }
}
