"use strict";
// The panels that are grids of charts. A panel has a `title`, a `node`, `applies(shown)` and
// `update(shown)`, where `shown` lists {run, details, color, group} for each run on show.

const PAGE_OF_CHARTS = 36;
/** How far smoothing reaches to either side at most, as a share of the range on show. */
const WIDEST_SMOOTHING = 0.12;

/** Charts that zoom together. Only those on or near the screen are loaded and drawn. */
class ChartGrid {
  node = el("div", { class: "grid" });
  range = null;
  #cards = new Map();
  #length = PAGE_OF_CHARTS;
  #watcher = new IntersectionObserver((entries) => {
    for (const { target, isIntersecting } of entries) {
      target.card.near = isIntersecting;
      if (target.card.stale) this.#draw(target.card);
    }
  }, { rootMargin: "300px" });
  more = el("button", { type: "button", click: () => {
    this.#length += 2 * PAGE_OF_CHARTS;
    this.page.update();
  } });

  constructor(page) {
    this.page = page;
  }

  get zoomed() {
    return this.range !== null || [...this.#cards.values()].some((card) => card.chart.valueRange);
  }

  emphasise(runName) {
    for (const card of this.#cards.values()) if (card.near || !runName) card.chart.emphasise(runName);
  }

  resetZoom() {
    this.range = null;
    for (const card of this.#cards.values()) card.chart.valueRange = null;
  }

  /** A spec is {title, word, curves}, and a curve {run, details, id, label, color, group, marked}. */
  show(specs, axis) {
    if (axis !== this.axis) this.range = null;
    this.axis = axis;
    const words = this.page.options.filter.toLowerCase().split(/\s+/);
    const matching = specs.filter((spec) => words.every((word) => spec.title.toLowerCase().includes(word)));
    const cards = matching.slice(0, this.#length).map((spec) =>
      Object.assign(kept(this.#cards, spec.title, () => this.#card(spec.title)), { spec }));
    arrange(this.node, cards.map((card) => card.chart.node), !cards.length && empty(specs.length ? "No chart matches the filter." : "No metrics yet."));
    this.more.hidden = cards.length === matching.length;
    this.more.textContent = `Show more (${format.whole(matching.length - cards.length)} left)`;
    for (const card of cards) this.#draw(card);
  }

  #card(title) {
    const chart = new Chart(title, (range) => {
      this.range = range;
      this.page.update();
    });
    chart.node.card = { chart, near: false, turn: 0 };
    this.#watcher.observe(chart.node);
    return chart.node.card;
  }

  async #draw(card) {
    const { chart, spec } = card;
    const turn = ++card.turn;
    card.stale = !card.near;
    chart.node.ariaBusy = "true";
    if (card.stale) return;
    const results = await Promise.allSettled(spec.curves.map((curve) => this.#load(curve)));
    if (turn !== card.turn) return;
    const failure = results.find((result) => result.reason);
    const curves = results.flatMap((result) => result.value ?? []);
    const { log, clip } = this.page.options;
    const notes = [
      failure && `not loaded: ${failure.reason.message}`,
      results.some((result) => result.value === null) && "runs with no epochs are left out",
      log && curves.some((curve) => curve.ys.some((y) => y <= 0)) && "values ≤ 0 are left out",
    ];
    chart.note.textContent = chart.note.title = notes.filter(Boolean).join("; ");
    chart.draw(this.#lines(curves), { axis: this.axis, range: this.range, log, clip, word: spec.word ?? format.number });
    chart.node.ariaBusy = "false";
  }

  async #load(curve) {
    const { source } = this.page;
    const { range } = this;
    const place = placer(this.axis === "round" ? "step" : this.axis, curve.details);
    if (!place) return null;
    const whole = await source.curve(curve.run, curve.id);
    let points = along(whole, place);
    if (source.live && range && whole.counts) {
      const steps = extent(points.steps.slice(...visible(points.xs, range)));
      points = along(await source.curve(curve.run, curve.id, steps), place);
    }
    const marks = (curve.marked ? curve.details.moments : [])
      .filter((moment) => moment.mark)
      .map(({ mark, step, time, text }) => ({ kind: mark, x: place(step, time), text: `${curve.run.name}: ${text}` }));
    return { ...curve, ...points, marks };
  }

  #lines(curves) {
    const share = this.page.options.smoothing ** 2 * WIDEST_SMOOTHING;
    const smoothed = (curve) => {
      const span = Math.min(curve.xs.at(-1) - curve.xs[0], this.range ? this.range[1] - this.range[0] : Infinity);
      return share * span > 0 ? smooth(curve, share * span) : null;
    };
    const raw = ({ xs, ys, run }) => ({ xs, ys, name: run.name });
    return [...Map.groupBy(curves, (curve) => curve.group ?? curve).values()].map((members) => {
      const [{ label, color, group, xs, ys }] = members;
      const line = { label, color, runs: members.map(({ run }) => run.name), marks: members.flatMap(({ marks }) => marks) };
      if (members.length > 1) {
        const each = members.map((member) => ({ xs: member.xs, ys: smoothed(member) ?? member.means }));
        return { ...line, label: group.label, raw: members.map(raw), ...meanAndSpread(each) };
      }
      const smoother = smoothed(members[0]);
      return smoother ? { ...line, xs, ys: smoother, raw: members.map(raw) } : { ...line, xs, ys };
    });
  }
}

/** One chart for each name in the runs' `details[field]`, with a line for each run that has it. */
function overlaid(shown, field, { word = () => null, marked = false } = {}) {
  const curves = shown.flatMap((item) => item.details[field].map((named) => (
    { ...item, ...named, label: item.run.name, marked })));
  return [...Map.groupBy(curves, (curve) => curve.name)].map(([title, curves]) => ({ title, curves, word: word(title) }));
}

function legend(shown) {
  return [...Map.groupBy(shown, (item) => item.group ?? item).values()].map((members) => {
    const [{ run, color, group }] = members;
    return el("span", { class: "cut", "data-run": run.name }, dot(color), members.length > 1
      ? [group.label, el("span", { class: "muted" }, ` mean ± sd of ${members.length} seeds`)]
      : run.name);
  });
}

class CurvesPanel {
  title = "Curves";
  key = el("div", { class: "key" });

  constructor(page) {
    this.page = page;
    this.grid = new ChartGrid(page);
    this.node = el("div", {}, this.key, this.grid.node, this.grid.more);
  }

  applies() {
    return true;
  }

  update(shown) {
    const rank = (spec) => Math.min(...spec.curves.map((curve) => curve.rank));
    const specs = overlaid(shown, "metrics", { marked: true }).map((spec) => ({ ...spec, rank: rank(spec) }));
    fill(this.key, legend(shown), marksKey());
    this.grid.show(specs.sort((a, b) => a.rank - b.rank || byName(a.title, b.title)), this.page.options.axis);
  }
}

class SystemPanel extends CurvesPanel {
  title = "System";
  fixedAxis = true;

  applies(shown) {
    return shown.some(({ details }) => details.system.length);
  }

  update(shown) {
    const word = (name) => {
      if (name.endsWith("utilization")) return format.percent;
      if (name.endsWith("power")) return (watts, digits) => `${format.number(watts, digits)} W`;
      if (/^disk\/.*_rate$/.test(name)) return (bytes, digits) => `${format.bytes(bytes, digits)}/s`;
      return /memory|^disk\/free$/.test(name) ? format.bytes : null;
    };
    fill(this.key, legend(shown.filter(({ details }) => details.system.length)));
    this.grid.show(overlaid(shown, "system", { word }).sort((a, b) => byName(a.title, b.title)), "time");
  }
}
