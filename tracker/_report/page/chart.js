"use strict";
// One line chart: uPlot, with our scales, bands and marks.

const SAVED_SIZE = { width: 680, height: 340 };

/** @implements {Saveable} @implements {Zoomable} */
class Chart {
  /** @type {Plot | null} */
  plot = null;
  /** @type {Line[]} */
  lines = [];
  /** The lines without thinning, if the source has them so. */
  everyPoint = async () => this.lines;
  /** @type {ChartView} */
  view = { axis: "step", range: null, heights: null, log: false, clip: false, word: format.number, step: null };
  /** All of x, and the part on show. @type {Span} */
  whole = [0, 1];
  /** @type {Span} */
  range = [0, 1];
  /** @type {Span} */
  heightRange = [0, 1];
  scale = heights([0, 1], false);
  /** uPlot gets x in units of a power of ten, for the same reason as the heights. */
  #across = heights([0, 1], false);
  /** @type {Stroke[]} */
  #strokes = [];
  /** @type {ReturnType<typeof bandOf>[]} */
  #bands = [];
  /** @type {Record<string, {values: number[], words: string[]}>} */
  #ticks = {};
  #shape = "";
  #emphasised = "";
  #byKeys = false;
  /** The point that is being read. @type {Spot | undefined} */
  #reading;
  /** The spike that the keys have got to, and its place among them by size. @type {Spot | undefined} */
  #spike;
  #spikePlace = -1;
  /** Says why the chart shows nothing, or not what the zoom asked for. */
  emptiness = "";
  #marker = el("div", { class: "marker", hidden: true });

  /** `zoom` takes the ranges of x and y, each null for all of it.
   * @param {Page} page @param {string} title @param {(range: Span | null, heights: Span | null) => void} zoom */
  constructor(page, title, zoom) {
    this.zoom = zoom;
    this.figure = new Figure(page, title, () => this.draw(this.lines, this.whole, this.view));
    equipped(this.figure.body, {
      class: "plot lines", tabindex: 0, role: "application",
      "aria-label": `${title}. Left and right read values, up and down go through the spikes, Enter selects a step, plus and minus zoom, 0 resets.`,
    }, []);
    listenTo(this);
  }

  /** @param {Line[]} lines @param {Span} whole @param {ChartView} view */
  draw(lines, whole, view) {
    if (`${view.range}` !== `${this.view.range}`) this.#spikePlace = -1;
    Object.assign(this, { lines, whole, view, range: widened(view.range ?? whole) });
    const size = this.figure.room();
    const { faint, main } = strokesOf(lines, this.range, size.width);
    const strokes = (this.#strokes = [...faint, ...main]);
    this.#bands = lines.map((line) => bandOf(line, this.range, size.width));
    this.#across = heights(view.axis.startsWith("metric:") ? this.range : [0, 1], false);
    this.#fitHeights(view.clip ? main : strokes);

    /** @param {number} y */
    const height = (y) => (Number.isFinite(this.scale.to(y)) ? this.#height(y) : null);
    const data = /** @type {any} */ ([null, ...strokes.map(({ xs, ys }) => [xs.map(this.#across.to), ys.map(height)]), [[], []]]);
    // The plot lasts through a zoom, or a finger on it would be lost.
    const shape = JSON.stringify([view.axis, view.log, isDark(), strokes.length]);
    if (shape !== this.#shape) {
      this.plot?.destroy();
      tooltip.hide(this);
      this.plot = new uPlot({ ...size, ...this.#options() }, data, this.figure.body);
      this.plot.over.append(this.#marker);
      this.#shape = shape;
    }
    this.plot?.batch((/** @type {Plot} */ plot) => {
      strokes.forEach(({ width, dash }, i) => Object.assign(plot.series[i + 1], { width, dash: dash.map((length) => length * uPlot.pxRatio), alpha: 1 }));
      this.#emphasised = "";
      if (plot.width !== size.width || plot.height !== size.height) plot.setSize(size);
      plot.setData(data, false);
      plot.setScale("x", { min: this.#across.to(this.range[0]), max: this.#across.to(this.range[1]) });
      plot.setScale("y", { min: this.heightRange[0], max: this.heightRange[1] });
    });
  }

  /** Fades the lines of all other runs, or with no name those of none. @param {string} run */
  emphasise(run) {
    const { plot } = this;
    if (!plot || run === this.#emphasised) return;
    this.#emphasised = run;
    this.#strokes.forEach(({ runs }, i) => (plot.series[i + 1].alpha = this.#fade(runs)));
    plot.redraw(false);
  }

  surface() {
    return this.plot?.over;
  }

  cursor() {
    return this.plot?.cursor.left ?? -1;
  }

  select() {
    if (this.#reading?.run) this.figure.page.select(this.#reading.step, this.#reading.run, this.figure.title);
  }

  /** Reads the next smaller spike, or with -1 the next larger one. @param {number} direction */
  toSpike(direction) {
    const [spikes, over] = [spikesOf(this.lines, this.range), this.surface()];
    if (!over || !spikes.length) return;
    this.#spikePlace = Math.max(0, Math.min(spikes.length - 1, this.#spikePlace + direction));
    const { x, y } = (this.#spike = spikes[this.#spikePlace]);
    const area = this.#area(over.clientWidth, over.clientHeight);
    this.plot?.setCursor({ left: area.left(x), top: this.#drawable(y) ? Math.max(0, Math.min(area.height, area.top(y))) : 0 });
    this.#spike = undefined;
  }

  /** @param {number} left */
  xAt(left) {
    return this.#across.from(this.plot?.posToVal(left, "x") ?? 0);
  }

  /** With no `top`, it reads the points nearest along x. @param {number} left @param {number | null} top */
  pointAt(left, top) {
    this.#byKeys = top === null;
    this.plot?.setCursor({ left, top: top ?? 20 });
    this.#byKeys = false;
  }

  /** @param {Span} range */
  zoomTo(range) {
    this.zoom(zoomWithin(range, this.range, this.whole), this.view.heights);
  }

  reset() {
    this.zoom(null, null);
  }

  picture() {
    const area = this.#area(SAVED_SIZE.width, SAVED_SIZE.height);
    const { faint, main } = strokesOf(this.lines, this.range, area.width);
    const paths = [...faint, ...main].map(({ xs, ys, color, width, dash }) => svgShape({
      d: xs.map((x, i) => (this.#drawable(ys[i]) ? `${this.#drawable(ys[i - 1]) ? "L" : "M"}${spot(area.left(x), area.top(ys[i]))}` : "")).join(""),
      stroke: color.slice(0, 7), alpha: parseInt(color.slice(7) || "ff", 16) / 255, width, dash,
    }));
    const bands = this.lines.flatMap((line) => bandShapes(line, bandOf(line, this.range, area.width), area));
    const { x, y } = this.#ticks;
    const margin = marginFor(y.words);
    return picture(margin + area.width + 20, area.height + 54, shifted(margin, 14,
      axes(area, x.values.map((value, i) => ({ at: area.left(value), label: x.words[i] })),
        y.values.map((value, i) => ({ at: area.top(value), label: y.words[i] })), { title: axisName(this.view.axis) }),
      svg("svg", SAVED_SIZE, bands.map(svgShape), paths), // an inner picture cuts off what leaves it
      this.#overlay(area).filter(({ d }) => d).map(svgShape)));
  }

  signs() {
    return marksUsed(this.lines);
  }

  key() {
    return this.lines.map(({ label, style, seeds, runs }) => ({ style, label: seeds ? `${label} (mean ± sd of ${runs.length} seeds)` : label }));
  }

  /** The logged values in the range on show, whatever the smoothing. @returns {Promise<Row[]>} */
  async rows() {
    const { view: { axis }, range } = this;
    const other = axis !== "step" && axis !== "round";
    const lines = (await this.everyPoint()).map((line) => ({ ...line, thinned: isThinned(line, range) }));
    return [
      ["line", "step", ...(other ? [axisName(axis)] : []), "value", ...(lines.some(({ band }) => band) ? ["min", "max"] : ["sd", "n"]), "note"],
      ...lines.flatMap(({ label, xs, ys, steps, seeds, guessed, band, thinned }) => d3.range(...within(xs, range)).map((i) => {
        const notes = [thinned && "thinned", seeds?.filled[i] && "value is approximate", guessed?.[i] && `${axisName(axis)} is approximate`];
        const n = seeds?.ns[i] ?? 1;
        return [label, steps[i], ...(other ? [xs[i]] : []), ys[i], ...(band ? [band.lows[i], band.highs[i]] : [n > 1 ? seeds?.sds[i] : null, n]), notes.filter(Boolean).join("; ")];
      })),
    ];
  }

  /** @param {Stroke[]} strokes */
  #fitHeights(strokes) {
    /** @param {number} x */
    const inside = (x) => x >= this.range[0] && x <= this.range[1];
    const values = [
      ...strokes.flatMap(({ xs, ys }) => ys.filter((_, i) => inside(xs[i]))),
      ...this.#bands.filter((_, i) => !(this.view.clip && this.lines[i].band)).flat().filter(({ x }) => inside(x)).flatMap(({ low, high }) => (this.view.log ? high : [low, high])),
      ...this.lines.flatMap(({ xs, ys, scattered }) => (scattered ? [...ys.subarray(...within(xs, this.range))] : [])),
    ];
    const pieces = strokes.flatMap((stroke) => piecesIn(stroke, this.range));
    const [low, high] = this.view.heights ?? [-Infinity, Infinity];
    const isSeen = values.some((y) => y >= low && y <= high) || pieces.some(([a, b]) => Math.max(a, b) >= low && Math.min(a, b) <= high);
    const hasAny = values.length > 0 || pieces.length > 0;
    this.emptiness = isSeen || !this.view.range && !this.view.heights ? "" : hasAny ? "nothing lies at the zoom's height, so all heights are shown" : "nothing was logged in this zoom";
    const fitted = values.length ? values : pieces.length ? pieces.flat() : strokes.flatMap(({ ys }) => ys);
    const { scale, range } = fitHeights(fitted, isSeen ? this.view : { ...this.view, heights: null });
    [this.scale, this.heightRange] = [scale, range];
  }

  /** @param {number} y */
  #drawable(y) {
    return Number.isFinite(y) && (y > 0 || !this.view.log);
  }

  /** A canvas drops a line that runs very far outside it, so heights stop some way off. @param {number} y */
  #height(y) {
    const [low, high] = this.heightRange;
    const reach = (high - low) * 1000;
    const height = this.scale.to(y);
    return Number.isNaN(height) ? low : Math.max(low - reach, Math.min(high + reach, height));
  }

  /** @param {string[] | undefined} runs */
  #fade(runs) {
    return !this.#emphasised || !runs || runs.includes(this.#emphasised) ? 1 : 0.15;
  }

  /** @param {number} width @param {number} height @returns {Area} */
  #area(width, height) {
    const [[left, right], [low, high]] = [this.range, this.heightRange];
    return { width, height, left: (x) => (width * (x - left)) / (right - left), top: (y) => (height * (high - this.#height(y))) / (high - low) };
  }

  /** @param {Area} area */
  #overlay(area) {
    const x = this.#selectedX();
    return [
      ...this.lines.map((line) => dotsOf(line, this.range, area, (y) => this.#drawable(y))), ...markShapes(this.lines, this.range, area),
      ...(x >= this.range[0] && x <= this.range[1] ? selectionShapes(area.left(x), area.height) : []),
    ];
  }

  /** On another axis than the step, it is where the selected run was at its nearest point. */
  #selectedX() {
    const { step, axis } = this.view;
    if (step === null || axis === "step" || axis === "round") return step ?? NaN;
    const members = this.lines.flatMap((line) => (line.abandoned ? [] : line.members));
    const { xs = [], steps = [] } = members.find(({ name }) => name === this.figure.page.view.run) ?? members[0] ?? {};
    return xs[d3.minIndex(steps, (each) => Math.abs(each - step))] ?? NaN;
  }

  /** @returns {Omit<import("uplot").Options, "width" | "height">} */
  #options() {
    const { axis, log } = this.view;
    const common = { stroke: theme().muted, font: `11px ${FONT}`, grid: { stroke: theme().grid, width: 1 }, ticks: { show: false } };
    const counted = axis === "step" || axis === "round";
    const large = () => {
      const size = Math.max(...this.range.map(Math.abs));
      return size >= 1e4 && size < 1e15;
    };
    /** @param {string} name @param {number[]} values @param {Wording} word */
    const worded = (name, values, word) => (this.#ticks[name] = { values, words: labels(values, word) }).words;
    /** @param {number} i @returns {import("uplot").Series} */
    const series = (i) => ({
      stroke: () => this.#strokes[i]?.color ?? "transparent", pxAlign: 0, paths: uPlot.paths.linear?.(), points: { show: false },
      facets: [{ scale: "x", auto: false }, { scale: "y", auto: false }],
    });
    return {
      mode: 2, // each series has its own x values
      padding: [12, 16, 0, 0],
      legend: { show: false },
      scales: {
        x: { time: false, range: () => [this.#across.to(this.range[0]), this.#across.to(this.range[1])] },
        y: { range: () => this.heightRange },
      },
      // uPlot needs a series even if there are only dots, so an empty one comes last.
      series: [{}, ...d3.range(this.#strokes.length + 1).map(series)],
      axes: [
        { ...common, scale: "x", size: 26, space: counted ? 55 : 70,
          ...(axis !== "step" && { label: shortened(axisName(axis), 50), labelSize: 16, labelFont: common.font }),
          incrs: axis === "time" ? TIME_TICKS : ROUND_TICKS.filter((tick) => !counted || tick >= 1),
          values: (_, ticks) => worded("x", ticks.map(this.#across.from), axis === "time" ? format.duration : counted || large() ? shortStep : format.number) },
        { ...common, scale: "y", space: 32, incrs: ROUND_TICKS,
          size: (_, words) => marginFor(words ?? []),
          values: (_, ticks) => worded("y", ticks.map(this.scale.from), this.view.word),
          ...(log && { splits: (_, __, low, high, step) => logTicks(low, high, step) }) },
      ],
      cursor: {
        y: false, points: { show: false }, dataIdx: () => null,
        drag: { x: true, y: true, uni: 30, dist: 5, setScale: false },
        bind: { dblclick: () => null },
      },
      hooks: {
        drawAxes: [(plot) => this.#paint(plot, 0, (area) => this.lines.flatMap((line, i) => bandShapes(line, this.#bands[i], area)))],
        draw: [(plot) => this.#paint(plot, 8, (area) => this.#overlay(area))],
        setCursor: [(plot) => this.#read(plot)],
        setSelect: [(plot) => this.#dragged(plot)],
      },
    };
  }

  /** @param {Plot} plot @param {number} margin @param {(area: Area) => Shape[]} shapes */
  #paint({ ctx, bbox }, margin, shapes) {
    const area = this.#area(bbox.width / uPlot.pxRatio, bbox.height / uPlot.pxRatio);
    ctx.save();
    ctx.translate(bbox.left, bbox.top);
    ctx.scale(uPlot.pxRatio, uPlot.pxRatio);
    ctx.clip(new Path2D(box(-margin, -margin, area.width + margin, area.height + margin)));
    for (const shape of shapes(area)) paintShape(ctx, shape, this.#fade(shape.runs));
    ctx.restore();
  }

  /** @param {Plot} plot */
  #dragged(plot) {
    const { left, top, width, height } = plot.select;
    if (!width || !height) return;
    plot.setSelect({ left: 0, top: 0, width: 0, height: 0 }, false);
    /** @param {number} at */
    const yAt = (at) => this.scale.from(plot.posToVal(at, "y"));
    this.zoom(
      width < plot.over.clientWidth - 1 ? [this.xAt(left), this.xAt(left + width)] : this.view.range,
      height < plot.over.clientHeight - 1 ? [yAt(top + height), yAt(top)] : this.view.heights);
  }

  /** @param {Plot} plot */
  #read(plot) {
    const { left = -1, top = 0 } = plot.cursor;
    this.#marker.hidden = true;
    this.#reading = undefined;
    if (left < 0 || !this.lines.length) return tooltip.hide(this);
    const corner = plot.over.getBoundingClientRect();
    const area = this.#area(corner.width, corner.height);
    const perPixel = this.#spike ? 0 : (this.range[1] - this.range[0]) / area.width;
    const { point, words } = readout(this.lines, area, this.view, this.#spike?.x ?? this.xAt(left), perPixel, this.#byKeys ? null : top);
    this.#reading = this.#spike ?? point;
    if (point && this.#drawable(point.y)) {
      Object.assign(this.#marker.style, { left: `${area.left(point.x)}px`, top: `${area.top(point.y)}px`, borderColor: point.color });
      this.#marker.hidden = false;
    }
    tooltip.show(this, words, corner.left + left, corner.top + top);
  }
}
