"use strict";
// One chart: uPlot, with our scales, marks, tooltip and keys.
//
// A line is {label, color, runs, xs, ys}. It may have `spreads` and `members` (a band), `raw` (faint
// lines behind it, whose NaNs are marked) and `marks` ({x, kind, text}).

const TIME_TICKS = [0.001, 0.01, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600,
  7200, 10800, 21600, 43200, 86400, 172800, 604800, 2592000, 31536000];
/** A line of more points overlaps itself, so it needs a fainter colour to look as faint. */
const DENSE_POINTS = 1000;
const ROUND_TICKS = [...Array(29).keys()].flatMap((i) => [1, 2, 5].map((m) => Number(`${m}e${i - 10}`)));

/**
 * How values become heights. uPlot's own ticks give out beyond about 1e±15, which a diverging loss
 * passes easily, so it is only ever given logarithms or values of a moderate size.
 */
function heights(bounds, log) {
  if (log) return { to: (y) => (y > 0 ? Math.log10(y) : NaN), from: (height) => 10 ** height };
  const unit = 10 ** Math.max(-300, Math.floor(Math.log10(Math.max(...bounds.map(Math.abs)) || 1)));
  return { to: (y) => y / unit, from: (height) => height * unit };
}

/** A range with room in it: uPlot counts out ticks for ever in one below a float's precision. */
function widened([low, high]) {
  const least = 1e-10 * Math.max(1, Math.abs(low));
  const margin = low === high ? Math.max(1, least) : high - low < least ? least : 0;
  return [low - margin, high + margin];
}

/** Heights of round values. `step` is the least distance that leaves room for a label. */
function logTicks(low, high, step) {
  const ticks = [];
  if (high - low < 0.8) {
    const [least, most] = [10 ** low, 10 ** high];
    const unit = 10 ** Math.floor(Math.log10((most - least) / 5));
    const gap = [1, 2, 5, 10].map((multiple) => multiple * unit).find((gap) => gap >= (most - least) / 5);
    for (let i = 0; i < 6; i++) ticks.push(Math.log10((Math.ceil(least / gap) + i) * gap));
  } else {
    const multiples = high - low > 3 ? [1] : [1, 2, 5];
    const stride = Math.max(1, Math.ceil(step));
    for (let power = Math.floor(low / stride) * stride; power <= high; power += stride) {
      ticks.push(...multiples.map((multiple) => power + Math.log10(multiple)));
    }
  }
  return ticks.filter((tick) => tick >= low && tick <= high);
}

/** A chart's tick labels, with the fewest digits that tell them apart. */
function labels(values, word) {
  for (let digits = 3; ; digits++) {
    const words = values.map((value) => word(value, digits));
    if (digits > 11 || new Set(words).size === words.length) return words;
  }
}

const shortStep = (step, digits) =>
  step.toLocaleString("en", { notation: "compact", maximumSignificantDigits: digits + 1 });

class Chart {
  #plot = null;
  #shape = "";
  /** The values between which the user has zoomed this chart vertically. */
  valueRange = null;

  /** `zoom` takes a range along x, or null for all of it. */
  constructor(title, zoom) {
    this.zoom = zoom;
    this.note = el("span", { class: "muted cut" });
    this.area = el("div", {
      class: "plot", tabindex: 0, role: "application",
      "aria-label": `${title}. Arrow keys read values, plus and minus zoom, 0 resets.`,
      keydown: (event) => this.#key(event),
      blur: () => this.#plot?.setCursor({ left: -10, top: -10 }),
      dblclick: () => this.#reset(),
    });
    this.area.addEventListener("wheel", (event) => this.#wheel(event), { passive: false });
    const enlarge = el("button", {
      class: "plain", type: "button", title: "Enlarge", "aria-label": `Enlarge ${title}`, "aria-pressed": "false",
      click: () => enlarge.setAttribute("aria-pressed", this.node.classList.toggle("large")),
    }, "⤢");
    this.node = el("div", { class: "card chart" },
      el("div", { class: "heading" }, el("h3", { title }, title), this.note, enlarge), this.area);
    new ResizeObserver(() => this.area.clientWidth && this.#plot?.setSize(this.#size())).observe(this.area);
  }

  /** `view` is {axis, range, log, clip, word}: `word` formats a value. */
  draw(lines, view) {
    this.lines = lines;
    this.view = view;
    this.whole = extent(lines.flatMap((line) => [line.xs[0], line.xs.at(-1)])) ?? [0, 1];
    this.range = widened(view.range ?? this.whole);

    const faint = lines.flatMap((line) => (line.raw ?? []).map((raw) => (
      { ...raw, runs: line.runs, color: line.color + (line.spreads || raw.xs.length > DENSE_POINTS ? "22" : "40"), width: 1 })));
    const strokes = [...faint, ...lines.map((line) => ({ ...line, width: 1.6 }))].map((stroke) => {
      const [from, to] = visible(stroke.xs, this.range);
      return { ...stroke, xs: stroke.xs.slice(from, to), ys: stroke.ys.slice(from, to), spreads: stroke.spreads?.slice(from, to) };
    });
    this.strokes = strokes;
    for (const series of this.#plot?.series ?? []) series.alpha = 1;
    this.#fitHeights(strokes, strokes.slice(faint.length));

    const height = (y) => (Number.isFinite(this.scale.to(y)) ? this.#height(y) : null);
    const data = [null, ...strokes.map((stroke) => [stroke.xs, stroke.ys.map(height)])];
    const shape = JSON.stringify([view.axis, view.log, strokes.map((stroke) => [stroke.color, stroke.width])]);
    if (shape !== this.#shape) {
      this.#plot?.destroy();
      this.#hideTooltip();
      this.#plot = strokes.length ? new uPlot(this.#options(strokes), data, this.area) : null;
      this.#shape = shape;
    }
    this.#plot?.batch((plot) => {
      plot.setData(data, false);
      plot.setScale("x", { min: this.range[0], max: this.range[1] });
      plot.setScale("y", { min: this.heightRange[0], max: this.heightRange[1] });
    });
  }

  /** Fades the lines of all other runs, or of none. */
  emphasise(runName) {
    const alphas = this.#plot ? this.strokes.map(({ runs }) => (!runName || runs.includes(runName) ? 1 : 0.15)) : [];
    if (alphas.every((alpha, i) => this.#plot.series[i + 1].alpha === alpha)) return;
    alphas.forEach((alpha, i) => (this.#plot.series[i + 1].alpha = this.strokes[i].alpha = alpha));
    this.#plot.redraw(false);
  }

  #fitHeights(strokes, main) {
    const { log, clip } = this.view;
    const inRange = ({ xs }) => (_, i) => xs[i] >= this.range[0] && xs[i] <= this.range[1];
    const edges = ({ ys, spreads }, sign) => (spreads ? ys.map((y, i) => y + sign * spreads[i]) : []);
    let values = (clip ? main : strokes).flatMap((stroke) =>
      [stroke.ys, edges(stroke, 1), log ? [] : edges(stroke, -1)].flatMap((ys) => ys.filter(inRange(stroke))));
    if (!values.length) values = main.flatMap((stroke) => stroke.ys);
    values = values.filter((y) => Number.isFinite(y) && (!log || y > 0));
    if (clip) {
      const outliers = Math.floor(values.length * 0.05);
      values = values.sort((a, b) => a - b).slice(outliers, values.length - outliers);
    }
    const zoomed = this.valueRange && (!log || this.valueRange[0] > 0);
    const bounds = zoomed ? this.valueRange : extent(values) ?? [1, 1];
    this.scale = heights(bounds, log);
    const [low, high] = bounds.map(this.scale.to);
    const margin = high - low < 1e-8 ? 0.2 : zoomed ? 0 : (high - low) * 0.07;
    this.heightRange = [low - margin, high + margin];
  }

  /** A canvas drops a line that runs very far outside it, so heights stop some way off. */
  #height(y) {
    const [low, high] = this.heightRange;
    const reach = (high - low) * 1000;
    const height = this.scale.to(y);
    return Number.isNaN(height) ? low : Math.max(low - reach, Math.min(high + reach, height));
  }

  #size() {
    return { width: this.area.clientWidth, height: this.area.clientHeight };
  }

  #options(strokes) {
    const { axis, log } = this.view;
    const [ink, grid] = isDark() ? ["#98a2b2", "#272d38"] : ["#5f6978", "#edf0f4"];
    const common = { stroke: ink, font: "11px Inter, system-ui, sans-serif", grid: { stroke: grid, width: 1 }, ticks: { show: false } };
    const xTicks = { time: TIME_TICKS, epoch: ROUND_TICKS }[axis] ?? ROUND_TICKS.filter((tick) => tick >= 1);
    return {
      ...this.#size(),
      mode: 2, // each series has its own x values
      padding: [12, 16, 0, 0],
      legend: { show: false },
      scales: {
        x: { time: false, range: () => this.range },
        y: { range: () => this.heightRange },
      },
      series: [{}, ...strokes.map(({ color, width }) => ({
        stroke: color, width, pxAlign: 0, paths: uPlot.paths.linear(), points: { show: false },
        facets: [{ scale: "x", auto: false }, { scale: "y", auto: false }],
      }))],
      axes: [
        { ...common, scale: "x", size: 26, space: axis === "time" ? 70 : 50, incrs: xTicks,
          values: (_, ticks) => labels(ticks, axis === "time" ? format.duration : shortStep) },
        { ...common, scale: "y", space: 32, incrs: ROUND_TICKS,
          size: (_, words) => 14 + 6.5 * Math.max(4, ...(words ?? []).map((word) => word.length)),
          values: (_, ticks) => labels(ticks.map(this.scale.from), this.view.word),
          ...(log && { splits: (_, __, low, high, step) => logTicks(low, high, step) }) },
      ],
      cursor: {
        y: false, points: { show: false }, dataIdx: () => null,
        drag: { x: true, y: true, uni: 30, dist: 5, setScale: false },
        bind: { dblclick: () => null },
      },
      hooks: {
        drawAxes: [(plot) => this.#paint(plot, paintBands)],
        draw: [(plot) => this.#paint(plot, paintMarks)],
        setCursor: [(plot) => this.#tooltip(plot)],
        setSelect: [(plot) => this.#dragged(plot)],
      },
    };
  }

  /** Calls a painter from marks.js, in CSS pixels from the corner of the plotting area. */
  #paint(plot, painter) {
    const { ctx, bbox } = plot;
    const [width, height] = [bbox.width / uPlot.pxRatio, bbox.height / uPlot.pxRatio];
    ctx.save();
    ctx.translate(bbox.left, bbox.top);
    ctx.scale(uPlot.pxRatio, uPlot.pxRatio);
    painter(ctx, this, {
      width, height,
      left: (x) => plot.valToPos(x, "x"),
      top: (y) => plot.valToPos(this.#height(y), "y"),
    });
    ctx.restore();
  }

  #dragged(plot) {
    const { left, top, width, height } = plot.select;
    if (!width || !height) return;
    plot.setSelect({ left: 0, top: 0, width: 0, height: 0 }, false);
    if (height < plot.over.clientHeight - 1) {
      this.valueRange = [top + height, top].map((y) => this.scale.from(plot.posToVal(y, "y")));
    }
    const across = width < plot.over.clientWidth - 1;
    this.zoom(across ? [left, left + width].map((x) => plot.posToVal(x, "x")) : this.view.range);
  }

  #reset() {
    this.valueRange = null;
    this.zoom(null);
  }

  #zoomBy(factor) {
    const [low, high] = this.range;
    const { left } = this.#plot.cursor;
    const centre = left >= 0 ? this.#plot.posToVal(left, "x") : (low + high) / 2;
    const range = [low, high].map((x) => centre + (x - centre) * factor);
    this.zoom(factor > 1 && range[1] - range[0] >= this.whole[1] - this.whole[0] ? null : range);
  }

  #wheel(event) {
    if (!this.#plot || !(event.ctrlKey || event.metaKey)) return;
    event.preventDefault();
    this.#zoomBy(Math.exp(Math.max(-0.4, Math.min(0.4, event.deltaY / 100))));
  }

  #key(event) {
    if (!this.#plot || event.ctrlKey || event.metaKey || event.altKey) return;
    const direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    const width = this.#plot.over.clientWidth;
    const cursorTo = (left) => this.#plot.setCursor({ left: Math.max(0, Math.min(width, left)), top: 20 });
    if (direction && event.shiftKey) {
      this.zoom(this.range.map((x) => x + (direction * (this.range[1] - this.range[0])) / 5));
    } else if (direction) cursorTo(this.#plot.cursor.left + (direction * width) / 40);
    else if (event.key === "Home") cursorTo(0);
    else if (event.key === "End") cursorTo(width);
    else if (event.key === "+" || event.key === "=") this.#zoomBy(0.5);
    else if (event.key === "-") this.#zoomBy(2);
    else if (event.key === "0" || event.key === "Escape") this.#reset();
    else return;
    event.preventDefault();
  }

  #hideTooltip() {
    if (byId("tooltip").owner === this) byId("tooltip").hidden = true;
  }

  #tooltip(plot) {
    const tip = byId("tooltip");
    const { left, top } = plot.cursor;
    if (left < 0) return this.#hideTooltip();
    const x = plot.posToVal(left, "x");
    const reach = plot.posToVal(left + 5, "x") - x;
    fill(tip, readout(this.lines, x, reach, this.view));
    tip.owner = this;
    tip.hidden = false;
    const box = plot.over.getBoundingClientRect();
    const [pointX, pointY] = [box.left + left, box.top + top];
    const fits = pointX + 16 + tip.offsetWidth < innerWidth;
    tip.style.left = `${Math.max(4, fits ? pointX + 16 : pointX - 16 - tip.offsetWidth)}px`;
    tip.style.top = `${Math.max(4, Math.min(pointY + 16, innerHeight - tip.offsetHeight - 4))}px`;
  }
}
