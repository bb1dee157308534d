"use strict";
// The panels of heat maps against the step, which zoom together.

const SHADES = 48;
/** The room above a map, and below it for the steps and the key. */
const MAP_TOP = 10;
const MAP_BOTTOM = 56;

/** @typedef {{title: string, run: Run, id: string}} HeatSpec */

/** @implements {Zoomable} */
class HeatMap {
  /** @type {Span} */
  range = [0, 1];
  /** @type {Span} */
  #whole = [0, 1];
  /** @type {HeatData | null} */
  #data = null;
  #run = "";
  #x = d3.scaleLinear();
  #y = d3.scaleLinear().clamp(true);
  #left = -1;
  #holder = el("div");
  #box = el("div", { class: "u-select", hidden: true });
  /** It lasts through a zoom, or a finger on it would be lost. */
  #surface = el("div", { class: "surface", hidden: true }, this.#box);

  /** @param {Page} page @param {string} title @param {string} tab */
  constructor(page, title, tab) {
    this.tab = tab;
    this.figure = new Figure(page, title, () => this.#data && this.draw(this.#data, this.#run));
    equipped(this.figure.body, {
      class: "plot lines", tabindex: 0, role: "application",
      "aria-label": `${title}. Left and right read values, Enter selects a step, plus and minus zoom, 0 resets.`,
    }, [this.#holder, this.#surface]);
    listenTo(this);
    this.#followMouse();
  }

  /** @param {HeatData} data @param {string} run */
  draw(data, run) {
    [this.#data, this.#run] = [data, run];
    const { steps, total } = data;
    const { step } = this.figure.page.view;
    const { width, height } = this.figure.room();
    const make = () => this.#picture(data, width, Math.max(height, (data.leastHeight ?? 0) + MAP_TOP + MAP_BOTTOM));
    this.#holder.replaceChildren(make());
    const closest = steps[nearest(steps, step ?? 0)];
    this.figure.drawn({ picture: make, key: () => [], rows: data.rows }, [
      step !== null && steps.length > 0 && closest !== step && `the nearest reading to step ${format.whole(step)} is ${format.away(closest, step)}`,
      !steps.some((each) => each >= this.range[0] && each <= this.range[1]) && "nothing was logged in this zoom",
      steps.length < total && `≈ thinned to ${format.whole(steps.length)} of ${format.whole(total)} steps`,
      data.note,
    ]);
  }

  /** @param {string} reason */
  fail(reason) {
    this.#holder.replaceChildren(empty(reason));
    this.#surface.hidden = true;
    this.figure.node.ariaBusy = "false";
  }

  surface() {
    return this.#surface;
  }

  cursor() {
    return this.#left;
  }

  /** @param {number} left */
  xAt(left) {
    return this.#x.invert(left);
  }

  /** @param {number} left @param {number | null} top */
  pointAt(left, top) {
    this.#left = left;
    if (left < 0 || !this.#data?.steps.length) return tooltip.hide(this);
    const { steps, cells, describe } = this.#data;
    const i = nearest(steps, this.xAt(left));
    const under = cells[i].filter(({ low, high }) => top === null || (top >= this.#y(high) - 0.5 && top <= this.#y(low) + 0.5));
    const [from, to] = this.#edges(this.#data, i);
    const corner = this.#surface.getBoundingClientRect();
    tooltip.show(this, [
      pairsTable([["step", format.whole(steps[i])], ...describe(i, d3.greatest(under, ({ share }) => (Number.isNaN(share) ? Infinity : share)))]),
      (left < from - 1 || left > to + 1) && el("p", {}, `This is the nearest reading to step ${format.whole(this.xAt(left))}.`),
    ], corner.left + left, corner.top + (top ?? 20));
  }

  select() {
    const steps = this.#data?.steps ?? [];
    if (steps.length && this.#left >= 0) this.figure.page.select(steps[nearest(steps, this.xAt(this.#left))], this.#run);
  }

  /** @param {Span} range */
  zoomTo(range) {
    this.#zoom(zoomWithin(range, this.range, this.#whole), this.figure.page.view.heights.get(this.figure.title) ?? null);
  }

  reset() {
    this.#zoom(null, null);
  }

  /** @param {Span | null} range @param {Span | null} heights */
  #zoom(range, heights) {
    this.figure.page.zoom(this.tab, range, this.figure.title, heights);
  }

  /** A drag along one axis zooms that, and a drag across both zooms to the box, as on a line chart. */
  #followMouse() {
    /** @type {number[] | null} */
    let start = null;
    /** @param {PointerEvent} event */
    const dragged = (event) => d3.pointer(event, this.#surface).map((at, i) => {
      const size = i ? this.#surface.clientHeight : this.#surface.clientWidth;
      const ends = d3.sort([start?.[i] ?? at, Math.max(0, Math.min(size, at))]);
      return { moved: ends[1] - ends[0] >= (i ? 6 : 1) * LEAST_DRAG, ends, size };
    }).map(({ moved, ends, size }) => ({ moved, ends: moved ? ends : [0, size] }));
    /** @param {(event: PointerEvent) => unknown} listener */
    const byMouse = (listener) => (/** @type {PointerEvent} */ event) => event.pointerType !== "touch" && listener(event);
    equipped(this.#surface, {
      pointerdown: byMouse((event) => {
        start = d3.pointer(event, this.#surface);
        this.#surface.setPointerCapture(event.pointerId);
      }),
      pointermove: byMouse((event) => {
        this.pointAt(...d3.pointer(event, this.#surface));
        const [across, up] = dragged(event);
        this.#box.hidden = !across.moved && !up.moved;
        placeAt(this.#box, across.ends[0], up.ends[0], across.ends[1] - across.ends[0], up.ends[1] - up.ends[0]);
      }),
      pointerup: byMouse((event) => {
        const [across, up] = dragged(event);
        [start, this.#box.hidden] = [null, true];
        const { view } = this.figure.page;
        if (!across.moved && !up.moved) return;
        this.#zoom(across.moved ? extent(across.ends.map(this.#x.invert)) : view.zoom.get(this.tab) ?? null,
          up.moved ? extent(up.ends.map(this.#y.invert)) : view.heights.get(this.figure.title) ?? null);
      }),
      pointerleave: byMouse(() => this.pointAt(-1, null)),
    }, []);
  }

  /** A column reaches halfway to its neighbours at most, and stops short of a selected step that is not its own.
   * @param {HeatData} data @param {number} i @returns {Span} */
  #edges({ steps, widest = Infinity }, i) {
    const [x, { step }] = [this.#x, this.figure.page.view];
    const [before, after] = [steps[i] - steps[i - 1], steps[i + 1] - steps[i]];
    const reach = Math.max(widest / 2, (x(1) - x(0)) / 2);
    let left = Math.max(x(steps[i] - (before || after || 1) / 2), x(steps[i]) - reach);
    let right = Math.min(x(steps[i] + (after || before || 1) / 2), x(steps[i]) + reach);
    if (step !== null && step < steps[i]) left = Math.max(left, Math.min(x(steps[i]), x(step + 0.5) + 2));
    if (step !== null && step > steps[i]) right = Math.min(right, Math.max(x(steps[i]), x(step - 0.5) - 2));
    return [left, Math.max(right, left + 1)];
  }

  /** @param {HeatData} data @param {number} width @param {number} height */
  #picture(data, width, height) {
    const { steps, cells, ticks, key } = data;
    const { view } = this.figure.page;
    const [last, shown] = [steps.length - 1, widened(view.heights.get(this.figure.title) ?? data.range)];
    this.#whole = steps.length ? [steps[0] - (steps[1] - steps[0] || 1) / 2, steps[last] + (steps[last] - steps[last - 1] || 1) / 2] : [0, 1];
    this.range = widened(view.zoom.get(this.tab) ?? this.#whole);
    const up = ticks(shown, height - MAP_TOP - MAP_BOTTOM);
    const margin = marginFor(up.words);
    const area = { width: width - margin - 16, height: height - MAP_TOP - MAP_BOTTOM };
    const [x, y] = [this.#x.domain(this.range).range([0, area.width]), this.#y.domain(shown).range([area.height, 0])];
    placeAt(this.#surface, margin, MAP_TOP, area.width, area.height);
    this.#surface.hidden = false;

    /** @type {Map<number, string[]>} */
    const shades = new Map();
    for (const i of d3.range(...visible(steps, this.range))) {
      const [left, right] = this.#edges(data, i).map((edge) => Math.max(0, Math.min(area.width, edge)));
      for (const { low, high, share } of cells[i].filter((cell) => cell.high >= shown[0] && cell.low <= shown[1])) {
        kept(shades, Math.round(share * SHADES), () => []).push(box(left, y(high), right, Math.max(y(low), y(high) + 1)));
      }
    }
    // The highest shades come last, so that a narrow peak is not painted over.
    const paths = [...shades].sort(([a], [b]) => compareValues(a, b, 1)).map(([shade, boxes]) =>
      svgShape({ d: boxes.join(""), fill: Number.isNaN(shade) ? theme().bad : heat(shade / SHADES) }));
    const across = ticksAt(x.ticks(area.width / 70).filter(Number.isInteger), x, shortStep);
    const selected = x(view.step ?? NaN);
    return picture(width, height, shifted(margin, MAP_TOP,
      axes(area, across, up.values.map((value, i) => ({ at: y(value), label: up.words[i] })), { grid: false }),
      svg("g", { "shape-rendering": "crispEdges" }, paths),
      selected >= 0 && selected <= area.width && selectionShapes(selected, area.height).slice(steps.includes(view.step ?? NaN) ? 1 : 0).map(svgShape)),
    shifted(12, height - 22, colorBar(width, ...key)));
  }
}

/** @param {HTMLElement} node @param {number[]} sizes */
function placeAt(node, ...sizes) {
  ["left", "top", "width", "height"].forEach((name, i) => node.style.setProperty(name, `${sizes[i]}px`));
}

/** @implements {Panel} */
class HeatPanel {
  controls = ["names", "zoom"];

  /** @param {Page} page @param {string} title @param {string} kind @param {(data: any) => HeatData} arrangeData */
  constructor(page, title, kind, arrangeData) {
    this.page = page;
    this.title = title;
    this.kind = kind;
    /** @type {Grid<HeatSpec, HeatMap>} */
    this.grid = new Grid(page, (name) => new HeatMap(page, name, title), (map, { run, id }) => page.source.contents(run, id, this.#windows())
      .then((data) => () => map.draw(arrangeData(data), run.name), (error) => () => map.fail(reasonOf(error))));
    this.node = el("div", { class: "stack" }, this.grid.node);
  }

  /** @param {Shown[]} shown */
  applies(shown) {
    return albumsOf(shown, this.kind).length > 0;
  }

  /** @param {Shown[]} shown */
  update(shown) {
    this.grid.show(albumsOf(shown, this.kind).map(({ name, run, frames }) => ({ title: `${name} · ${run.name}`, run, id: frames[0].id })));
  }

  /** @returns {Focus[]} */
  focus() {
    return this.#windows().length ? this.grid.specs.map(({ run, id }) => [run, id, this.#windows()]) : [];
  }

  /** @returns {Span[]} */
  #windows() {
    const { step, zoom } = this.page.view;
    return [zoom.get(this.title), step !== null && /** @type {Span} */ ([step, step])].filter((span) => typeof span === "object");
  }
}
