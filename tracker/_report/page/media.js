"use strict";
// The panels of things logged by name and step: images, sounds, videos, tables and texts.

const PAGE_OF_ALBUMS = 20;
const PAGE_OF_FRAMES = 64;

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

/** @param {Source} source @param {RunAlbum} album @param {Frame} frame @param {string} words @returns {Promise<Child>} */
async function frameBody(source, { kind, run }, { id, width, animated }, words) {
  if (kind === "text") {
    const { text, cut } = /** @type {TextData} */ (await source.contents(run, id));
    return [el("pre", { tabindex: 0 }, text), cut > 0 && muted(`The last ${format.count(cut, "character")} are left out.`)];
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
  #length = PAGE_OF_FRAMES;
  #order = { sort: "" };
  /** A figure lasts while it is on show, so that a live update stops no sound.
   * @type {Map<string, Promise<{node: HTMLElement, filter?(text: string): void}>>} */
  #figures = new Map();
  /** The frames on show. @type {Focus[]} */
  focus = [];
  #frames = el("div", { class: "frames" });
  #label = el("output", { class: "muted" });
  #more = button("", () => {
    this.#length += 4 * PAGE_OF_FRAMES;
    this.page.update();
  }, { hidden: true });

  /** @param {Page} page @param {string} kind @param {string} name */
  constructor(page, kind, name) {
    this.page = page;
    this.name = name;
    this.key = `${kind} ${name}`;
    const turn = () => {
      // The last step is left out of the view, so that a live page follows the newest.
      const follows = this.slider.value === this.slider.max && page.view.step === null;
      page.change({ steps: withEntry(page.view.steps, this.key, follows ? null : this.#steps[this.slider.valueAsNumber]) });
    };
    /** @type {HTMLInputElement} */
    this.slider = el("input", { type: "range", class: "steps", min: 0, "aria-label": `Step of ${name}`, input: turn });
    /** @type {HTMLInputElement} */
    this.filter = el("input", {
      type: "search", placeholder: "Filter rows", "aria-label": `Filter rows of ${name}`,
      input: () => page.change({ tables: withEntry(page.view.tables, name, this.filter.value || null) }),
    });
    this.node = el("section", { class: `card ${kind}s` },
      el("div", { class: "controls" }, el("h3", { title: name }, name), this.slider, this.#label, kind === "table" && this.filter), this.#frames, this.#more);
  }

  /** A run shows its latest frames at or before the step. @param {RunAlbum[]} albums */
  async show(albums) {
    const { step: selected, steps: turned, tables } = this.page.view;
    const steps = (this.#steps = d3.sort(new Set(albums.flatMap(({ frames }) => frames.map((frame) => frame.step)))));
    const index = nearest(steps, turned.get(this.key) ?? selected ?? Infinity);
    Object.assign(this.slider, { max: steps.length - 1, value: index, disabled: steps.length < 2 });
    this.slider.ariaValueText = `step ${format.whole(steps[index])}`;
    this.#label.textContent = selected === null || selected === steps[index] ? this.slider.ariaValueText : `${format.away(steps[index], selected)} than the selected one`;
    const words = tables.get(this.name) ?? "";
    if (this.filter.value !== words) this.filter.value = words;
    this.node.style.setProperty("--frames", `${d3.sum(albums, ({ frames }) => frames.filter(({ step }) => step === frames[frames.length - 1].step).length)}`);

    const all = albums.flatMap((album) => {
      const step = album.frames.findLast((frame) => frame.step <= steps[index])?.step;
      return album.frames.filter((frame) => frame.step === step).map((frame, place) => ({ album, frame, place }));
    });
    const [turn, earlier, wanted] = [++this.#turn, this.#figures, all.slice(0, this.#length)];
    Object.assign(this.#more, { hidden: wanted.length === all.length, textContent: `Show more (${format.whole(all.length - wanted.length)} left)` });
    this.focus = wanted.map(({ album, frame }) => [album.run, frame.id, []]);
    this.#figures = new Map(wanted.map(({ album, frame, place }) => {
      const key = JSON.stringify([album.run.name, album.style, frame, place]);
      return [key, earlier.get(key) ?? this.#figure(album, frame)];
    }));
    const figures = await Promise.all(this.#figures.values());
    if (turn !== this.#turn) return;
    for (const figure of figures) figure.filter?.(words);
    arrange(this.#frames, figures.map(({ node }) => node));
  }

  /** @param {RunAlbum} album @param {Frame} frame */
  async #figure(album, frame) {
    const { source } = this.page;
    const words = `${album.run.name}, step ${format.whole(frame.step)}`;
    /** @type {Promise<{body: Child, filter?(text: string): void}>} */
    const loading = album.kind === "table" ? source.contents(album.run, frame.id).then((data) => loggedTable(data, album.name, this.#order))
      : frameBody(source, album, frame, words).then((body) => ({ body }));
    const { body, filter } = await loading.catch((error) => ({ body: empty(reasonOf(error)), filter: undefined }));
    return { filter, node: el("figure", {}, el("figcaption", { class: "cut", title: words }, swatch(album.style), words), body) };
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
  }

  /** @param {Shown[]} shown */
  applies(shown) {
    return albumsOf(shown, this.kind).length > 0;
  }

  /** @param {Shown[]} shown */
  update(shown) {
    const named = [...Map.groupBy(albumsOf(shown, this.kind), ({ name }) => name)].filter(([name]) => matchesWords(name, this.page.view.charts));
    const nodes = named.slice(0, this.#length).map(([name, albums]) => {
      const gallery = kept(this.#galleries, name, () => new Gallery(this.page, this.kind, name));
      this.page.track(gallery.show(albums));
      return gallery.node;
    });
    arrange(this.node, nodes, named.length > nodes.length && this.#more, !named.length && empty("No name matches the filter."));
  }

  focus() {
    return this.node.isConnected ? [...this.#galleries.values()].flatMap(({ node, focus }) => (node.isConnected ? focus : [])) : [];
  }
}
