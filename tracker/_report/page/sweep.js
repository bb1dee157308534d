"use strict";
// The panel for a sweep: parallel coordinates, a scatter, and the importance of each parameter.

const MOST_AXES = 12;
const MOST_PARAMETERS = 40;
const LEAST_FOR_IMPORTANCE = 8;
const FEW_SETTINGS = 20;

/** The fields that differ between settings, apart from their seeds. @param {Fields} fields @param {Setting[]} settings */
function parametersOf(fields, settings) {
  const { keys, seeds } = fields.overview;
  return [...new Set([...keys, ...fields.differing])].filter((key) => !seeds.includes(key)).flatMap((key) => fields.get(`config.${key}`) ?? [])
    .filter((field) => {
      const texts = settings.flatMap(({ runs }) => field.text(runs[0]) ?? []);
      // A key that only some runs have counts if the table has it too.
      return texts.some((text) => text !== texts[0]) || (texts.length > 0 && texts.length < settings.length && keys.includes(field.title));
    }).slice(0, MOST_PARAMETERS);
}

/** @param {Sweep} sweep @param {Field} against @param {{width: number, height: number}} room */
function scatter({ settings, parameters, result, colors, inside }, against, { width, height }) {
  const area = { width: 0, height: height + 30 };
  const up = new SweepAxis(result, settings, area.height - 8, 8, settings.flatMap((setting) => {
    const { mean, sd } = spreadIn(result, setting);
    return [mean - sd, mean + sd];
  }));
  const margin = marginFor(up.ticks.map(({ label }) => label));
  area.width = width - margin - 20;
  const across = new SweepAxis(against, settings, 12, area.width - 12);
  const fields = [...new Set([against, result, ...parameters])];
  const points = settings.map((setting, s) => {
    const [x, y, alpha] = [across.places[s], up.places[s], inside[s] ? 0.9 : 0.1];
    const { mean, sd } = spreadIn(result, setting);
    const ends = [mean - sd, mean + sd].map((value) => Math.max(0, Math.min(area.height, up.scale?.(value) ?? NaN)) || (value < mean ? area.height : 0));
    return [
      sd > 0 && svgShape({ d: `M${spot(x, ends[0])}V${ends[1].toFixed(1)}`, stroke: colors[s], alpha }),
      described(svgShape(hasFailed(setting) ? { d: `M${spot(x - 4, y - 4)}l8 8m-8 0l8 -8`, stroke: colors[s], width: 2.5, alpha }
        : { d: disc(x, y, 4), fill: isPruned(setting) ? theme().card : colors[s], stroke: colors[s], alpha }), setting, fields),
    ];
  });
  return picture(width, area.height + 62, svgText(shortened(fieldName(result), 50), 8, 12),
    shifted(margin, 22, axes(area, across.ticks, up.ticks, { title: fieldName(against) }), points));
}

/** @typedef {{field: Field, share: number, correlation: number | null, numeric: boolean}} Importance */

/** @param {Importance[]} ranked @param {number} width */
function importanceBars(ranked, width) {
  const names = ranked.map(({ field }) => shortened(field.title, Math.floor(width / 2.5 / LETTER_WIDTH)));
  const left = marginFor(names);
  return picture(width, 30 + 22 * ranked.length,
    svgText("share", left, 16), svgText("rank correlation", width - 8, 16, { "text-anchor": "end" }),
    ranked.map(({ share, correlation, numeric }, i) => {
      const end = left + share * (width - left - 120);
      return shifted(0, 26 + 22 * i,
        svgText(names[i], left - 8, 12, { "text-anchor": "end", fill: theme().text }),
        svgShape({ d: box(left, 1, Math.max(end, left + 1), 15), fill: theme().lines[0] }),
        svgText(`≈ ${Math.round(100 * share)}%`, end + 6, 12, { fill: theme().text }),
        svgText(correlation?.toFixed(2) ?? (numeric ? "constant" : "no order"), width - 8, 12, { "text-anchor": "end", fill: correlation === null ? theme().muted : theme().text }));
    }));
}

/** @implements {Panel} */
class SweepPanel {
  title = "Sweep";
  controls = ["seeds"];
  standalone = true;
  #brushing = false;
  /** @type {WeakMap<Choice, {settings: Setting[], parameters: Field[], usual: Field | undefined}>} */
  #subjects = new WeakMap();
  #failures = new FailuresCard();
  #result = new Picker("Result", (result) => this.page.change({ result }));
  #against = new Picker("Scatter against", (against) => this.page.change({ against }));
  /** @type {{signature: string, ranked: Importance[], explained: number}} */
  #estimate = { signature: "", ranked: [], explained: 0 };

  /** @param {Page} page */
  constructor(page) {
    this.page = page;
    const [parallel, points, bars] = ["Parallel coordinates", "Scatter", "Parameter importance"].map((title) => new Figure(page, title, () => this.update()));
    this.figures = { parallel, points, bars };
    parallel.node.classList.add("wide");
    this.node = el("div", { class: "stack" },
      el("div", { class: "controls" }, el("label", {}, "Result", this.#result.node), el("label", {}, "Scatter against", this.#against.node)),
      parallel.node, el("div", { class: "grid halves" }, points.node, bars.node), this.#failures.node);
  }

  applies() {
    const { settings, parameters, result } = this.#subject();
    return settings.length > 2 && parameters.length > 0 && Boolean(result);
  }

  update() {
    const { view, fields, choice } = this.page;
    const { settings, parameters: all, result } = this.#subject();
    if (this.#brushing || !result || !fields || !choice || !all.length) return;
    const listed = new Set(choice.listed);
    const ranked = this.#importance(settings, all, result);
    const order = all.length > MOST_AXES && ranked.length ? ranked.map(({ field }) => field) : all;
    const parameters = order.filter((field, i) => i < MOST_AXES || view.brushes.has(field.key));
    const against = fields.get(view.against) ?? ranked[0]?.field ?? all[0];
    this.#result.names = () => fields.keys.filter((key) => /^(last|min|max)\./.test(key) || BASIC_FIELDS.some((field) => field.key === key && field.measured && key !== "best"));
    this.#against.names = () => [...new Set([...all.map(({ key }) => key), ...fields.keys])].filter((key) => key !== "best");
    this.#result.show(result.key);
    this.#against.show(against.key);

    // Colours go by rank, or one diverged trial would leave all others the same.
    const values = settings.map((setting) => Number(valueIn(result, setting)));
    const sorted = d3.sort(values.filter(Number.isFinite));
    const colors = values.map((value, s) => (hasFailed(settings[s]) ? theme().bad
      : Number.isFinite(value) ? heat(d3.bisectLeft(sorted, value) / Math.max(1, sorted.length - 1)) : "#8892a0"));
    /** @type {Sweep} */
    const sweep = { settings, parameters, result, colors, inside: settings.map(({ runs }) => listed.has(runs[0])) };
    const key = () => [
      ...(sorted.length ? [0, 1] : []).map((end) => ({
        label: `${end ? "highest" : "lowest"} ${fieldName(result)}, ${format.number(sorted.at(-end) ?? NaN)}`, style: { color: heat(end), dash: [] },
      })),
      ...(settings.some(isPruned) ? [{ label: "pruned (dashed or hollow)", style: { color: theme().muted, dash: [4, 4] } }] : []),
      ...(settings.some(hasFailed) ? [{ label: "failed (dotted or ✕)", style: { color: theme().bad, dash: FAILED_DASH } }] : []),
    ];
    /** @param {Field[]} columns @returns {() => Row[]} */
    const rows = (columns) => () => [
      ["setting", "status", ...columns.map((field) => field.key), result.key, "sd", "n", "notes"],
      ...settings.filter((_, s) => sweep.inside[s]).map((setting) => {
        const { sd, n } = spreadIn(result, setting);
        const status = [...new Set(setting.runs.map((run) => run.status))].join(", ");
        return [setting.label, status, ...[...columns, result].map((field) => valueIn(field, setting)), n > 1 ? sd : null, n, notesOf(setting)];
      }),
    ];
    const means = settings.some(({ runs }) => runs.length > 1) && "results are means over seeds";

    const { parallel, points, bars } = this.figures;
    // Measuring after each drawing would lay out thousands of shapes again.
    const [room, size, { width }] = [parallel, points, bars].map((figure) => figure.room());
    parallel.body.replaceChildren(parallelCoordinates(sweep, room, view.brushes, {
      start: () => (this.#brushing = true),
      end: (name, allowed) => {
        this.#brushing = false;
        this.page.change({ brushes: withEntry(view.brushes, name, allowed) });
      },
    }));
    const isNew = !parallel.content;
    parallel.drawn({ picture: () => parallelCoordinates(sweep, room, view.brushes), key, rows: rows(parameters) },
      [means, ...notesOn(settings), parameters.length < all.length && `${parameters.length} of ${all.length} parameters are drawn`], true);

    points.body.replaceChildren(scatter(sweep, against, size));
    points.drawn({ picture: () => scatter(sweep, against, size), key, rows: rows([against]) }, [means && `${means}, with bars of one sd`, ...notesOn(settings)]);
    this.#drawImportance(bars, width, settings, result);
    this.#failures.update(choice.filtered, all);
    if (isNew) parallel.body.scrollLeft = parallel.body.scrollWidth; // the result is the last axis
  }

  #subject() {
    const { view, fields, choice } = this.page;
    if (!fields || !choice) return { settings: [], parameters: [], result: undefined };
    const { settings, parameters, usual } = kept(this.#subjects, choice, () => {
      const all = settingsOf(choice.filtered, fields.overview, view.seeds);
      return { settings: all, parameters: parametersOf(fields, all), usual: fields.goal(choice.filtered) || fields.get(`last.${fields.metrics[0]}`) };
    });
    const chosen = fields.get(view.result);
    return { settings, parameters, result: (chosen?.measured && chosen) || usual };
  }

  /**
   * The settings that have ended, with their results. Leaving out the pruned, failed and diverged ones
   * would hide the very parameters that ruined them, so of least or greatest values the last two have the worst.
   * @param {Setting[]} settings @param {Field} result
   */
  #ended(settings, result) {
    const worst = { min: Infinity, max: -Infinity }[result.kind] ?? NaN;
    return settings.filter(({ runs }) => runs.every(hasEnded)).flatMap((setting) => {
      const own = valueIn(result, setting);
      const value = Number.isNaN(own) || hasFailed(setting) ? worst : Number(own);
      return Number.isNaN(value) ? [] : { setting, value };
    });
  }

  /** @param {Setting[]} all @param {Field[]} parameters @param {Field} result */
  #importance(all, parameters, result) {
    const settings = this.#ended(all, result);
    const columns = parameters.map((field) => settings.map(({ setting }) => valueIn(field, setting)));
    const results = settings.map(({ value }) => value);
    const signature = JSON.stringify([parameters.map(({ key }) => key), columns, results.map(String)]);
    if (signature === this.#estimate.signature) return this.#estimate.ranked;
    const shares = settings.length >= LEAST_FOR_IMPORTANCE ? importances(columns, results) : [];
    const ranked = shares.map((share, i) => {
      const numbers = columns[i].filter((value) => typeof value === "number");
      const numeric = numbers.length === results.length;
      const correlation = numeric ? rankCorrelation(numbers, results) : NaN;
      return { field: parameters[i], share, numeric, correlation: Number.isNaN(correlation) ? null : correlation };
    }).sort((a, b) => b.share - a.share);
    this.#estimate = { signature, ranked, explained: d3.sum(shares) };
    return ranked;
  }

  /** @param {Figure} figure @param {number} width @param {Setting[]} settings @param {Field} result */
  #drawImportance(figure, width, settings, result) {
    const [{ ranked, explained }, ended] = [this.#estimate, this.#ended(settings, result)];
    const { length } = ended;
    figure.body.replaceChildren(ranked.length ? importanceBars(ranked, width)
      : empty(`This needs ${LEAST_FOR_IMPORTANCE} settings that have ended with a result, and there are ${length}.`));
    figure.drawn({
      picture: () => importanceBars(ranked, width),
      key: () => [],
      rows: () => [["parameter", "estimated share", "rank correlation"], ...ranked.map(({ field, share, correlation }) => [field.title, share, correlation])],
    }, ranked.length ? [
      `≈ estimated for ${fieldName(result)} from ${length} of ${settings.length} settings${settings.some(isPruned) ? ", the pruned ones as far as they got" : ""}`,
      ended.some(({ setting }) => hasFailed(setting)) && "a failed one counts as the worst",
      `one by one, the parameters explain ≈ ${Math.round(100 * explained)}% of its ranking, and the rest is noise or their interplay`,
      length < FEW_SETTINGS && "with so few settings, noise alone can earn a share",
      ranked.some(({ numeric }) => !numeric) && "a parameter that is not always a number has no order, and so no correlation",
    ] : []);
  }
}
