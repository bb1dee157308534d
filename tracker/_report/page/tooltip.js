"use strict";
// The one tooltip, and what it says about a chart's lines.

const MOST_TOOLTIP_ROWS = 14;
const MOST_PHONE_ROWS = 4;
const PHONE_WIDTH = 700;
/** How far to either side the pointer reaches, in pixels. */
const REACH = 4;
/** How near the pointer must be to a seed's own point to mean it, in pixels. */
const SEED_REACH = 12;
/** Up to this far from the top, where the crosses are, the pointer means a value that is no number. */
const CROSS_REACH = 14;

const tooltip = {
  /** @type {unknown} */
  owner: null,

  /** @param {unknown} owner @param {Child} words @param {number} x @param {number} y */
  show(owner, words, x, y) {
    const tip = byId("tooltip");
    this.owner = owner;
    fill(tip, words);
    Object.assign(tip.style, { left: "0", top: "0" }); // or the window's edge would wrap its text
    tip.hidden = false;
    const [width, height] = [tip.offsetWidth, tip.offsetHeight];
    const beside = x + 16 + width < innerWidth ? x + 16 : x - 16 - width;
    // With no room beside the pointer it goes above or below the chart, which it would otherwise hide.
    const plot = document.elementFromPoint(x, y)?.closest(".plot")?.getBoundingClientRect() ?? { top: y - 30, bottom: y + 30 };
    const top = innerWidth > PHONE_WIDTH && beside >= 4 ? y + 16 : plot.top > height + 8 ? plot.top - height - 4 : plot.bottom + 4;
    tip.style.left = `${Math.max(4, beside)}px`;
    tip.style.top = `${Math.max(4, Math.min(top, innerHeight - height - 4))}px`;
  },

  /** With no owner it hides anyone's. @param {unknown} [owner] */
  hide(owner) {
    if (!owner || owner === this.owner) byId("tooltip").hidden = true;
  },
};

/** @param {[Child, Child][]} pairs */
const pairsTable = (pairs) => el("table", {}, el("tbody", {}, pairs.map(([name, value]) =>
  el("tr", {}, el("td", { class: "muted" }, name), el("th", { class: "number" }, value)))));

/** @param {string} axis */
const axisName = (axis) => axis.replace(/^metric:/, "");

/**
 * The point that the pointer means. Of those within reach it takes the nearest that is at least as
 * far out as the pointer, so that pointing anywhere along a spike reads its tip.
 * @param {Points} points @param {Area} area @param {number} x @param {number} reach @param {number | null} top
 */
function pointedAt({ xs, ys, scattered }, area, x, reach, top) {
  const closest = nearest(xs, x);
  if (top === null) return { i: closest, distance: Math.abs(xs[closest] - x) };
  /** @param {number} i */
  const distance = (i) => (Number.isFinite(ys[i]) ? Math.hypot(area.left(xs[i]) - area.left(x), area.top(ys[i]) - top) : Infinity);
  const wide = scattered ? 6 * reach : reach;
  const near = d3.range(...within(xs, [x - wide, x + wide])).filter((i) => Number.isFinite(ys[i]));
  const side = Math.sign(top - area.top(d3.median(near, (i) => ys[i]) ?? 0));
  const beyond = scattered ? [] : near.filter((i) => side * (area.top(ys[i]) - top) >= -2);
  const i = d3.least(beyond.length ? beyond : near, distance) ?? closest;
  return { i, distance: distance(i) };
}

/** @param {Points} points @param {number} i @param {string} axis */
function placeOf({ xs, steps, guessed }, i, axis) {
  const step = `${axis === "round" ? "round" : "step"} ${format.whole(steps[i])}`;
  if (axis === "step" || axis === "round") return step;
  const about = guessed?.[i] ? "≈ " : "";
  return `${axis === "time" ? about + format.duration(xs[i]) : `${shortened(axisName(axis), 20)} ${about}${format.number(xs[i], 5)}`}, ${step}`;
}

/** The seed whose logged value is furthest from a line's mean at a point. @param {Line} line @param {number} at */
function furthestSeed({ members, steps, ys }, at) {
  const logged = members.map((member) => ({ member, i: member.steps.indexOf(steps[at]) })).filter(({ member, i }) => Number.isFinite(member.ys[i]));
  return logged.length > 2 ? d3.greatest(logged, ({ member, i }) => Math.abs(member.ys[i] - ys[at])) : undefined;
}

/**
 * The lines' logged values at the point that is meant, nearest line first, and the marks there.
 * @param {Line[]} lines @param {Area} area @param {ChartView} view
 * @param {number} x @param {number} perPixel @param {number | null} top
 */
function readout(lines, area, { axis, word }, x, perPixel, top) {
  const reach = REACH * perPixel;
  const names = differingParts(lines.map((line) => line.label));
  const found = lines.flatMap((line, n) => (line.xs.length ? { line, name: names[n], ...pointedAt(line, area, x, reach, top) } : []));
  const closest = d3.least(found, (point) => point.distance) ?? found[0];
  const faint = top === null || !showsSeeds(lines) ? [] : found.filter(({ line }) => line.seeds && !line.scattered).flatMap((owner) =>
    owner.line.members.flatMap((member) => (member.xs.length ? { owner, member, ...pointedAt(member, area, x, reach, top) } : [])));
  const touched = d3.least(faint.filter(({ distance }) => distance < Math.min(SEED_REACH, closest.distance)), ({ distance }) => distance);
  const meant = touched?.owner ?? closest;
  if (touched) meant.i = d3.minIndex(meant.line.steps, (step) => Math.abs(step - touched.member.steps[touched.i]));
  const seed = touched ?? (meant && furthestSeed(meant.line, meant.i));
  const points = found.map((point) => {
    const i = point === meant || point.line.scattered ? point.i : nearest(point.line.xs, meant.line.xs[meant.i]);
    const away = Math.hypot(area.left(point.line.xs[i]) - area.left(x), top === null ? 0 : area.top(point.line.ys[i]) - top);
    return { ...point, i, distance: point === meant ? -1 : away };
  }).sort((a, b) => compareValues(a.distance, b.distance, 1));

  /** @type {Wording} */
  const say = (y, digits = 5) => (Number.isFinite(y) ? word(y, digits) : format.number(y));
  const rows = points.slice(0, innerWidth > PHONE_WIDTH ? MOST_TOOLTIP_ROWS : MOST_PHONE_ROWS).map(({ line, name, i }) => {
    const { seeds, smoothed, band } = line;
    const [n, filled] = [seeds?.ns[i] ?? 1, seeds?.filled[i] ?? 0];
    const asides = [
      seeds && n > 1 && `± ${say(seeds.sds[i], 3)}`,
      seeds && `(n = ${n}${n < line.runs.length ? ` of ${line.runs.length}` : ""}${filled ? `, ${filled} interpolated` : ""})`,
      band && `ranks ${say(band.lows[i], 4)} to ${say(band.highs[i], 4)}`,
      smoothed && `smoothed ≈ ${say(smoothed.ys[nearest(smoothed.xs, line.xs[i])], 4)}`,
    ];
    return el("tr", {},
      el("td", { class: "name" }, swatch(line.style), name),
      el("th", { class: "number" }, `${filled ? "≈ " : ""}${say(line.ys[i])}`),
      el("td", { class: "muted" }, asides.filter(Boolean).join(" ")),
      el("td", { class: "muted number" }, placeOf(line, i, axis)));
  });
  const lost = lines.flatMap((line) => line.members.flatMap((member) => {
    const i = d3.range(...within(member.xs, [x - reach, x + reach])).find((at) => !Number.isFinite(member.ys[at]));
    return i === undefined ? [] : { line, member, i };
  }));
  const remarks = [
    ...lost.map(({ member, i }) => `${member.name}: ${format.number(member.ys[i])} at ${placeOf(member, i, axis)}`),
    ...lines.flatMap((line) => line.marks.filter((mark) => Math.abs(mark.x - x) <= reach && mark.kind !== "deleted").map((mark) => mark.text)),
  ];
  const cross = top !== null && top < CROSS_REACH ? lost[0] : undefined;
  const [own, line] = [cross ?? touched, cross?.line ?? meant?.line];
  const [marked, at] = own ? [own.member, own.i] : [line, meant?.i];
  const run = line?.abandoned ? "" : ((own ?? seed)?.member ?? line?.members[0])?.name;
  return {
    point: line && { x: marked.xs[at], y: marked.ys[at], step: marked.steps[at], run, color: line.style.color },
    words: [
      el("table", {}, el("tbody", {}, rows)),
      points.length > rows.length && el("p", {}, `and ${points.length - rows.length} more`),
      seed && el("p", {}, `${seed.member.name}: ${say(seed.member.ys[seed.i])} at ${placeOf(seed.member, seed.i, axis)}`, !touched && ", the furthest from the mean"),
      remarks.slice(0, 6).map((text) => el("p", {}, shortened(text, 240))),
    ],
  };
}
