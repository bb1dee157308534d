"use strict";
// The axes of a sweep's charts, and its parallel coordinates.

/** The room at the low end of an axis of numbers for settings that have no number. */
const SPARE_SLOT = 26;
const AXIS_SPACING = 76;
const LONGEST_TITLE = 22;
const FAILED_DASH = [2, 3];

/** Places settings along one field: by number, on a log scale if they spread widely, or by text. */
class SweepAxis {
  /** `from` and `to` are the pixels of the low and high ends. An axis of numbers has room for those in `reach` too.
   * @param {Field} field @param {Setting[]} settings @param {number} from @param {number} to @param {number[]} reach */
  constructor(field, settings, from, to, reach = []) {
    this.field = field;
    const values = settings.map((setting) => valueIn(field, setting));
    const numbers = values.filter((value) => typeof value === "number").filter(Number.isFinite);
    const numeric = numbers.length > 0 && values.every((value) => typeof value !== "string");
    const room = Math.abs(to - from) / (from < to ? 80 : 36);
    /** @type {Tick[]} */
    this.ticks = [];
    /** @type {import("d3").ScaleContinuousNumeric<number, number> | null} */
    this.scale = null;
    if (numeric) {
      const [lowest, highest] = extent(numbers) ?? [0, 1];
      const log = lowest > 0 && highest >= 30 * lowest;
      const [low, high] = widened(extent([lowest, highest, ...reach.filter((value) => value > 0 || !log)]) ?? [0, 1]);
      const spare = numbers.length < values.length ? Math.sign(to - from) * SPARE_SLOT * (from < to ? 2 : 1) : 0;
      const scale = (this.scale = (log ? d3.scaleLog() : d3.scaleLinear()).domain([low, high]).range([from + spare, to]));
      const distinct = d3.sort(new Set(numbers));
      const apart = d3.pairs(distinct, (a, b) => Math.abs(scale(a) - scale(b))).every((gap) => gap > (from < to ? 44 : 13));
      const [least, most] = [Math.log10(low), Math.log10(high)];
      const round = log ? logTicks(least, most, (most - least) / room).map((power) => 10 ** power) : scale.ticks(room);
      const few = !field.measured && apart && distinct.length <= 8 && distinct.every((value) => Number(value.toPrecision(4)) === value);
      const crowded = log && round.length > room + 2;
      const ticks = few ? distinct : crowded ? round.filter((value) => value.toExponential(0).startsWith("1")) : round;
      this.ticks = [...ticksAt(ticks, scale, field.word), ...(spare ? [{ at: from, label: "none" }] : [])];
      this.places = values.map((value) => (typeof value === "number" && Number.isFinite(value) ? scale(value) : from));
    } else {
      const texts = settings.map((setting) => categoryIn(field, setting));
      const point = d3.scalePoint([...new Set(texts)].sort(byName), [from, to]).padding(0.3);
      this.categories = point.domain().map((label) => ({ label, at: point(label) ?? from }));
      const stride = Math.ceil(this.categories.length / (from < to ? room : 2.5 * room));
      const short = differingParts(point.domain());
      this.ticks = this.categories.map(({ at }, i) => ({ at, label: shortened(short[i], 14) })).filter((_, i) => i % stride === 0);
      this.places = texts.map((text) => point(text) ?? from);
    }
  }

  /** What a brush between two pixels of an upright axis allows. @param {Span} pixels */
  allowed([top, bottom]) {
    const { scale, categories = [] } = this;
    return scale ? [bottom, top].map((at) => Number(scale.invert(at).toPrecision(6))) : categories.filter(({ at }) => at >= top && at <= bottom).map(({ label }) => label);
  }

  /** The reverse of that. @param {(number | string)[]} allowed @returns {Span | null} */
  pixels(allowed) {
    const { scale, categories = [] } = this;
    return extent(scale ? allowed.map((value) => scale(Number(value))) : categories.flatMap(({ label, at }) => (allowed.includes(label) ? [at - 6, at + 6] : [])));
  }
}

/** @param {Field} field */
const fieldName = ({ kind, title }) => (kind && kind !== "config" ? `${kind} ${title}` : title);
/** @param {Setting} setting */
const isPruned = ({ runs }) => runs.some((run) => run.status === "pruned");
/** @param {Setting} setting */
const hasFailed = ({ runs }) => runs.some((run) => run.failed);
/** A trial that was stopped or is still running says nothing yet. @param {Run} run */
const hasEnded = (run) => run.failed || run.status === "finished" || run.status === "pruned";

/**
 * What a sweep's charts draw. `inside` tells which settings the brushes leave.
 * @typedef {{settings: Setting[], parameters: Field[], result: Field, colors: string[], inside: boolean[]}} Sweep
 */

/** Breaks a long name after a separator. If it is still too long, it loses its start, which says the least.
 * @param {string} name @param {number} most */
function inTwoLines(name, most) {
  if (name.length <= most) return [name];
  const breaks = [...name.matchAll(/[\s./_-]/g)].map(({ index }) => index + 1);
  const at = breaks.find((index) => name.length - index <= most) ?? breaks.at(-1) ?? 0;
  const first = name.slice(0, at);
  return [first.length > most ? `…${first.slice(1 - most)}` : first, shortened(name.slice(at), most)].filter(Boolean);
}

/** Makes a shape show its setting in the tooltip. @param {SVGElement} node @param {Setting} setting @param {Field[]} fields */
function described(node, setting, fields) {
  /** @param {PointerEvent} event */
  const read = (event) => tooltip.show(node, [
    el("p", {}, el("b", {}, setting.label), isPruned(setting) && " (pruned)", hasFailed(setting) && ` (failed: ${shortened(setting.runs[0].reason, 120)})`),
    pairsTable(fields.map((field) => [fieldName(field), wordsIn(field, setting)])),
  ], event.clientX, event.clientY);
  return equipped(node, {
    class: "setting", pointerenter: read, pointerleave: (/** @type {PointerEvent} */ event) => event.pointerType === "mouse" && tooltip.hide(node),
  }, []);
}

/**
 * @param {Sweep} sweep @param {{width: number, height: number}} room @param {View["brushes"]} brushes
 * @param {{start(): void, end(key: string, allowed: (number | string)[] | null): void}} [listener]
 */
function parallelCoordinates({ settings, parameters, result, colors, inside }, room, brushes, listener) {
  const fields = [...parameters, result];
  const longest = Math.min(LONGEST_TITLE, d3.max(fields, (field) => 0.6 * fieldName(field).length) ?? 0);
  const [width, height] = [Math.max(room.width, Math.max(AXIS_SPACING, LETTER_WIDTH * (longest + 4)) * fields.length + 40), room.height + 80];
  const [top, bottom] = [40, height - 16];
  const uprights = fields.map((field) => new SweepAxis(field, settings, bottom, top));
  const [first, last] = width < 500 ? [Math.max(44, marginFor(uprights[0].ticks.map(({ label }) => label))), width - 44] : [84, width - 66];
  const lefts = fields.map((_, i) => first + (i * (last - first)) / (fields.length - 1));
  const lines = settings.map((setting, s) => described(svgShape({
    d: `M${uprights.map(({ places }, i) => spot(lefts[i], places[s])).join("L")}`,
    stroke: colors[s], width: settings.length > 200 ? 1 : 1.6, dash: hasFailed(setting) ? FAILED_DASH : isPruned(setting) ? [4, 4] : [], alpha: inside[s] ? 0.85 : 0.07,
  }), setting, fields));

  const groups = uprights.map((axis, i) => {
    const { key } = axis.field;
    const allowed = brushes.get(key);
    const chosen = allowed ? axis.pixels(allowed) : null;
    const holder = svg("g", { "data-axis": key });
    if (listener) {
      const brush = d3.brushY().extent([[-16, top - 8], [16, bottom + 8]]);
      d3.select(holder).call(brush).call(brush.move, chosen);
      brush.on("start", listener.start).on("brush", ({ selection }) => {
        const spans = uprights.map((each) => (each === axis ? selection : brushes.has(each.field.key) && each.pixels(brushes.get(each.field.key) ?? [])));
        lines.forEach((line, s) => line.setAttribute("opacity",
          spans.every((span, j) => !span || (uprights[j].places[s] >= span[0] && uprights[j].places[s] <= span[1])) ? "0.85" : "0.07"));
      }).on("end", ({ selection }) => listener.end(key, selection && axis.allowed(selection)));
    } else if (chosen) holder.append(svgShape({ d: box(-8, chosen[0], 8, chosen[1]), fill: theme().muted, alpha: 0.3 }));
    const halo = { "text-anchor": "end", stroke: theme().card, "stroke-width": 3, "paint-order": "stroke", "pointer-events": "none", fill: theme().text };
    const most = Math.floor(Math.min(LONGEST_TITLE, 2 * Math.min(first, width - last) / LETTER_WIDTH, (lefts[1] - lefts[0]) / LETTER_WIDTH - 1));
    return shifted(lefts[i], 0,
      svgShape({ d: `M0 ${top}V${bottom}${axis.ticks.map(({ at }) => `M${spot(-3, at)}h3`).join("")}`, stroke: theme().muted }),
      axis.ticks.map(({ at, label }) => svgText(label, -6, at + 4, halo)),
      inTwoLines(fieldName(axis.field), most).map((part, line, { length }) =>
        svgText(part, 0, 26 + 12 * (line + 1 - length), { "text-anchor": "middle", fill: theme().text, "font-weight": 600 })),
      holder);
  });
  return picture(width, height, lines, groups);
}
