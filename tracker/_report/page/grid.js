"use strict";
// A grid of charts, of which only those on or near the screen are loaded and drawn.

const PAGE_OF_CHARTS = 36;

/** @param {string} title @param {string} filter */
const matchesWords = (title, filter) => filter.toLowerCase().split(/\s+/).every((word) => title.toLowerCase().includes(word));

/** @template {{title: string}} Spec @template {{figure: Figure}} Card */
class Grid {
  /** Those that have a card. @type {Spec[]} */
  specs = [];
  #cells = el("div", { class: "grid" });
  #length = PAGE_OF_CHARTS;
  #more = button("", () => {
    this.#length += 2 * PAGE_OF_CHARTS;
    this.page.update();
  });
  node = el("div", {}, this.#cells, this.#more);
  /** @type {Map<string, {card: Card, spec: Spec, near: boolean, stale: boolean, turn: number}>} */
  #slots = new Map();
  #watcher = new IntersectionObserver((entries) => {
    for (const { target, isIntersecting } of entries) {
      const slot = this.#slots.get(target.getAttribute("data-title") ?? "");
      if (slot) slot.near = isIntersecting;
      if (slot?.stale) this.#draw(slot.spec);
    }
  }, { rootMargin: "100px" });

  /**
   * `load` returns the function that draws what it has loaded, which is dropped if it comes too late.
   * @param {Page} page @param {(title: string) => Card} make @param {(card: Card, spec: Spec) => Promise<() => void>} load
   */
  constructor(page, make, load) {
    this.page = page;
    this.make = make;
    this.load = load;
  }

  /** The cards on or near the screen. */
  get near() {
    return [...this.#slots.values()].filter((slot) => slot.near).map((slot) => slot.card);
  }

  /** @param {Spec[]} specs */
  show(specs) {
    const matching = specs.filter((spec) => matchesWords(spec.title, this.page.view.charts));
    this.specs = matching.slice(0, this.#length);
    const slots = this.specs.map((spec) => Object.assign(kept(this.#slots, spec.title, () => {
      const card = this.make(spec.title);
      card.figure.node.dataset.title = spec.title;
      this.#watcher.observe(card.figure.node);
      return { card, spec, near: false, stale: true, turn: 0 };
    }), { spec }));
    arrange(this.#cells, slots.map(({ card }) => card.figure.node), !slots.length && empty(specs.length ? "No chart matches the filter." : "No metrics yet."));
    this.#more.hidden = slots.length === matching.length;
    this.#more.textContent = `Show more (${format.whole(matching.length - slots.length)} left)`;
    for (const { spec } of slots) this.#draw(spec);
  }

  /** @param {Spec} spec */
  #draw(spec) {
    const slot = this.#slots.get(spec.title);
    if (!slot) return;
    const turn = ++slot.turn;
    slot.stale = !slot.near;
    slot.card.figure.node.ariaBusy = "true";
    slot.card.figure.node.classList.toggle("large", this.page.view.large.includes(spec.title));
    if (slot.near) this.page.track(this.load(slot.card, spec).then((draw) => turn === slot.turn && draw()));
  }
}
