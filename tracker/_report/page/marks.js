"use strict";
// What a chart shows besides its lines: bands, dots, marks and the tooltip's words.

const MOST_DOTS = 40;
const MOST_TOOLTIP_ROWS = 14;

const marksKey = () => el("span", { class: "marks" },
  el("b", {}, "◆"), "checkpoint", el("b", {}, "★"), "best", el("b", {}, "┊"), "resume",
  el("b", { class: "warning" }, "▼"), "alert", el("b", { class: "bad" }, "✕"), "NaN or ∞");

function clipTo(ctx, { width, height }, margin) {
  ctx.beginPath();
  ctx.rect(-margin, -margin, width + 2 * margin, height + 2 * margin);
  ctx.clip();
}

function paintBands(ctx, chart, area) {
  clipTo(ctx, area, 0);
  for (const { xs, ys, spreads, color, alpha = 1 } of chart.strokes.filter((stroke) => stroke.spreads)) {
    const known = [...xs.keys()].filter((i) => Number.isFinite(ys[i] + spreads[i]));
    ctx.beginPath();
    for (const i of known) ctx.lineTo(area.left(xs[i]), area.top(ys[i] + spreads[i]));
    for (const i of known.reverse()) ctx.lineTo(area.left(xs[i]), area.top(ys[i] - spreads[i]));
    Object.assign(ctx, { fillStyle: color, globalAlpha: 0.18 * alpha });
    ctx.fill();
  }
}

function paintMarks(ctx, chart, area) {
  clipTo(ctx, area, 8);
  const inside = (x) => x >= chart.range[0] && x <= chart.range[1];
  for (const { xs, ys, color, alpha = 1 } of chart.strokes.filter((stroke) => stroke.label !== undefined)) {
    const drawn = (i) => Number.isFinite(chart.scale.to(ys[i]));
    Object.assign(ctx, { fillStyle: color, globalAlpha: alpha });
    xs.forEach((x, i) => {
      // A point with no neighbour has no line to show it.
      if (!inside(x) || !drawn(i) || (xs.length > MOST_DOTS && (drawn(i - 1) || drawn(i + 1)))) return;
      ctx.beginPath();
      ctx.arc(area.left(x), area.top(ys[i]), 2.2, 0, 2 * Math.PI);
      ctx.fill();
    });
  }
  ctx.globalAlpha = 1;
  // Runs tend to save at the same steps, so their marks are piled up rather than hidden.
  const piles = new Map();
  for (const line of chart.lines) {
    for (const { x, kind } of (line.marks ?? []).filter((mark) => inside(mark.x))) {
      const piled = kind === "best" || kind === "checkpoint";
      const pile = piled ? kept(piles, Math.round(area.left(x) / 4), () => []) : [];
      if (!pile.includes(line)) pile.push(line);
      const color = kind === "pruned" ? "#8892a0" : line.color;
      paintMark(ctx, kind, area.left(x), area.height - 5 * Math.min(pile.indexOf(line), 4), color);
    }
  }
  const crosses = chart.lines.flatMap((line) => nonFinite(line, chart.range));
  for (const left of new Set(crosses.map((point) => Math.round(area.left(point.x) / 3) * 3))) {
    paintMark(ctx, "non-finite", left, area.height);
  }
}

function paintMark(ctx, kind, x, bottom, color) {
  const path = (...points) => {
    ctx.beginPath();
    for (const point of points) ctx.lineTo(...point);
  };
  const star = (corners, outer, inner) => path(...Array.from({ length: 2 * corners }, (_, i) => {
    const [angle, radius] = [(i * Math.PI) / corners, i % 2 ? inner : outer];
    return [x + radius * Math.sin(angle), bottom - radius * Math.cos(angle)];
  }));
  ctx.fillStyle = ctx.strokeStyle = color;
  ctx.lineWidth = 1;
  ctx.setLineDash(kind === "resume" ? [3, 3] : []);
  if (kind === "resume" || kind === "pruned") {
    path([x, kind === "resume" ? 0 : bottom - 3], [x, bottom]);
    ctx.stroke();
  } else if (kind === "non-finite") {
    ctx.strokeStyle = isDark() ? "#ff808b" : "#c42b3a";
    ctx.lineWidth = 1.8;
    path([x - 4, -4], [x + 4, 4], [x, 0], [x - 4, 4], [x + 4, -4]);
    ctx.stroke();
  } else {
    if (kind === "alert") {
      ctx.fillStyle = isDark() ? "#efb552" : "#d98c00";
      path([x - 4.5, -7], [x + 4.5, -7], [x, 1]);
    } else if (kind === "best") star(5, 6.5, 2.8);
    else star(2, 4, 3.4);
    ctx.closePath();
    ctx.strokeStyle = isDark() ? "#191d24" : "#fff";
    ctx.stroke();
    ctx.fill();
  }
}

/** The NaNs and infinities of a line in a range. */
function nonFinite(line, [low, high]) {
  return (line.raw ?? [line]).flatMap(({ xs, ys, name }) =>
    xs.flatMap((x, i) => (Number.isFinite(ys[i]) || x < low || x > high ? [] : [{ x, y: ys[i], name }])));
}

/** The tooltip at `x`: each line's nearest value, and the marks within `reach`. */
function readout(lines, x, reach, { axis, word }) {
  const place = (at) => (axis === "time" ? format.duration(at) : `${axis} ${format.number(at)}`);
  const say = (y) => (Number.isFinite(y) ? word(y, 5) : format.number(y));
  const points = lines
    .filter((line) => line.xs.length)
    .map((line) => ({ line, i: nearest(line.xs, x) }))
    .sort((a, b) => b.line.ys[b.i] - a.line.ys[a.i]);
  const rows = points.slice(0, MOST_TOOLTIP_ROWS).map(({ line, i }) => {
    let aside = "";
    if (line.spreads) aside = `± ${word(line.spreads[i], 3)} (n = ${line.members[i]})`;
    else if (line.raw && say(line.raw[0].ys[i]) !== say(line.ys[i])) aside = `logged ${say(line.raw[0].ys[i])}`;
    return el("tr", {},
      el("td", {}, dot(line.color), line.label),
      el("th", { class: "number" }, say(line.ys[i])),
      el("td", { class: "muted" }, aside),
      el("td", { class: "muted number" }, place(line.xs[i])));
  });
  const remarks = lines.flatMap((line) => [
    ...nonFinite(line, [x - reach, x + reach]).slice(0, 1)
      .map((point) => `${point.name ?? line.label}: ${format.number(point.y)} at ${place(point.x)}`),
    ...(line.marks ?? []).filter((mark) => Math.abs(mark.x - x) <= reach && mark.kind !== "pruned").map((mark) => mark.text),
  ]);
  return [
    el("table", {}, el("tbody", {}, rows)),
    points.length > rows.length && el("p", {}, `and ${points.length - rows.length} more`),
    remarks.slice(0, 5).map((text) => el("p", {}, text.slice(0, 240))),
  ];
}
