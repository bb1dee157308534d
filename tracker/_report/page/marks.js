"use strict";
// What a line chart is made of: strokes for uPlot, and the shapes of its bands, dots and marks.

const MOST_DOTS = 40;
/** With more seeds than this on a chart, their own lines would only hide the means. */
const MOST_FAINT_LINES = 15;

/** Each kind of mark, with its sign, its words and the class that colours it. */
const MARKS = [
  ["checkpoint", "◆", "checkpoint"], ["best", "★", "best"], ["kill", "■", "kill or failure"], ["resume", "┊", "resume"],
  ["fork", "○", "fork"], ["rewind", "◁", "rewind"], ["alert", "▼", "alert", "warning"], ["lost", "✕", "NaN or ∞", "bad"],
];

const marksKey = () => el("span", { class: "marks" }, MARKS.map(([, sign, words, kind]) => el("span", {}, el("b", { class: kind }, sign), words)));

/** The key to the marks that these lines have. @param {Line[]} lines */
function marksUsed(lines) {
  const kinds = new Set(lines.flatMap(({ marks }) => marks.map(({ kind }) => kind)));
  if (lines.some(({ members }) => members.some(({ ys }) => !ys.every(Number.isFinite)))) kinds.add("lost");
  return MARKS.flatMap(([kind, sign, words]) => (kinds.has(kind) ? `${sign} ${words}` : [])).join(", ");
}

/** Whether a thinned line's points are so far apart here that the line between them says little.
 * @param {Points} points @param {Span} range @param {number} width */
function isSparse({ xs, counts }, range, width) {
  const [first, end] = visible(xs, range);
  return Boolean(counts) && end - first < width / 4 && d3.sum(counts?.subarray(first, end) ?? []) > end - first;
}

/** Whether each seed has a faint line of its own. @param {Line[]} lines */
const showsSeeds = (lines) => d3.sum(lines, (line) => line.members.length) <= MOST_FAINT_LINES;

/** The faint strokes, and then the main ones. @param {Line[]} lines @param {Span} range @param {number} width */
function strokesOf(lines, range, width) {
  /** @param {{xs: Float64Array, ys: Float64Array}} points @param {Line} line @param {string} alpha @returns {Stroke} */
  const stroke = ({ xs, ys }, { style, runs, smoothed }, alpha) => {
    const chosen = outline(xs, ys, range, Math.ceil(width / 1.5));
    const faint = Boolean(alpha);
    return {
      xs: chosen.map((i) => xs[i]), ys: chosen.map((i) => ys[i]), runs,
      color: style.color + alpha, width: faint || (chosen.length > width && !smoothed) ? 1 : 1.6, dash: faint ? [] : style.dash,
    };
  };
  const joined = lines.filter((line) => !line.scattered);
  const few = showsSeeds(lines);
  /** @param {Line} line */
  const behind = (line) => (line.seeds && few ? line.members.filter((member) => !member.scattered) : line.smoothed ? [line] : []);
  return {
    faint: joined.flatMap((line) => behind(line).map((points) => stroke(points, line, line.seeds ? "30" : "40"))),
    main: joined.map((line) => stroke(line.smoothed ?? line, line, !line.smoothed && isSparse(line, range, width) ? "60" : "")),
  };
}

/** The edges of a line's band, of one sd or of its ranks, as far out as they go in each column of pixels.
 * @param {Line} line @param {Span} range @param {number} width */
function bandOf(line, range, width) {
  const { band } = line;
  const { xs, ys } = (!band && line.smoothed) || line;
  const sds = line.smoothed ? line.smoothed.sds : line.seeds?.sds;
  /** @type {{x: number, low: number, high: number}[]} */
  const edges = [];
  if (!(sds || band) || line.scattered) return edges;
  const [first, end] = visible(xs, range);
  const column = (range[1] - range[0]) / width;
  for (let i = first; i < end; i++) {
    const [sd, last] = [sds?.[i] || 0, edges[edges.length - 1]];
    const [low, high] = band ? [band.lows[i], band.highs[i]] : [ys[i] - sd, ys[i] + sd];
    if (!Number.isFinite(low + high)) continue;
    if (!last || xs[i] - last.x >= column) edges.push({ x: xs[i], low, high });
    else [last.low, last.high] = [Math.min(last.low, low), Math.max(last.high, high)];
  }
  return edges;
}

/** @param {Line} line @param {ReturnType<typeof bandOf>} edges @param {Area} area @returns {Shape[]} */
function bandShapes({ style, runs, band }, edges, area) {
  const around = [...edges.map(({ x, high }) => spot(area.left(x), area.top(high))), ...edges.map(({ x, low }) => spot(area.left(x), area.top(low))).reverse()];
  const d = `M${around.join("L")}Z`;
  // One rank's spike is too narrow to fill, so a band over ranks has an outline.
  return edges.length ? [{ d, fill: style.color, alpha: 0.18, runs }, ...(band ? [{ d, stroke: style.color, alpha: 0.4, runs }] : [])] : [];
}

/** Dots show the points of a short, sparse or scattered line, and any with no neighbour to join.
 * @param {Line} line @param {Span} range @param {Area} area @param {(y: number) => boolean} drawable @returns {Shape} */
function dotsOf(line, range, area, drawable) {
  const { xs, ys, style, runs } = line;
  const [first, end] = within(xs, range);
  const every = line.scattered || (!line.smoothed && (end - first <= MOST_DOTS || isSparse(line, range, area.width)));
  const radius = end - first > MOST_DOTS ? 1.6 : 2.2;
  /** @type {Map<number, string>} */
  const dots = new Map();
  for (let i = first; i < end; i++) {
    if (!drawable(ys[i]) || (!every && (drawable(ys[i - 1]) || drawable(ys[i + 1])))) continue;
    const [left, top] = [area.left(xs[i]), area.top(ys[i])];
    if (top >= 0 && top <= area.height) kept(dots, Math.round(left / 2) * 4096 + Math.round(top / 2), () => disc(left, top, radius));
  }
  return { d: [...dots.values()].join(""), fill: style.color, runs };
}

/** @param {Line[]} lines @param {Span} range @param {Area} area @returns {Shape[]} */
function markShapes(lines, range, area) {
  // Runs tend to save at the same steps, so their marks are piled up rather than hidden.
  /** @type {Map<number, Line[]>} */
  const piles = new Map();
  const marks = lines.flatMap((line) => line.marks.filter(({ x }) => x >= range[0] && x <= range[1]).flatMap(({ x, kind }) => {
    const pile = kind === "best" || kind === "checkpoint" ? kept(piles, Math.round(area.left(x) / 4), () => []) : [];
    if (!pile.includes(line)) pile.push(line);
    return markShape(kind, area.left(x), area.height - 5 * Math.min(pile.indexOf(line), 4), line.style.color);
  }));
  const crosses = new Set();
  for (const { xs, ys } of lines.flatMap((line) => line.members)) {
    const [first, end] = within(xs, range);
    for (let i = first; i < end; i++) if (!Number.isFinite(ys[i])) crosses.add(Math.round(area.left(xs[i]) / 3) * 3);
  }
  return [...marks, { d: [...crosses].map((x) => `M${x - 4} -4l8 8m-8 0l8 -8`).join(""), stroke: theme().bad, width: 1.8 }];
}

/** The line at the selected step. @param {number} x @param {number} bottom @returns {Shape[]} */
const selectionShapes = (x, bottom) => [
  { d: `M${spot(x, 0)}V${bottom}`, stroke: theme().text, alpha: 0.7 }, { d: `M${spot(x - 5, bottom + 5)}h10l-5 -8Z`, fill: theme().text },
];

/** @param {string} kind @param {number} x @param {number} bottom @param {string} color @returns {Shape[]} */
function markShape(kind, x, bottom, color) {
  /** @param {number} corners @param {number} outer @param {number} inner */
  const star = (corners, outer, inner) => `M${d3.range(2 * corners).map((i) => {
    const [angle, radius] = [(i * Math.PI) / corners, i % 2 ? inner : outer];
    return spot(x + radius * Math.sin(angle), bottom - radius * Math.cos(angle));
  }).join("L")}Z`;
  const upright = `M${spot(x, 0)}V${bottom}`;
  switch (kind) {
    case "resume": return [{ d: upright, stroke: color, dash: [3, 3] }];
    case "fork": return [{ d: upright, stroke: color, dash: [3, 3] }, { d: disc(x, -2, 3.5), stroke: color, fill: theme().card, width: 1.5 }];
    case "rewind": return [{ d: upright, stroke: color, dash: [3, 3] }, { d: `M${spot(x + 3, -6)}v8l-8 -4Z`, stroke: color, fill: theme().card, width: 1.5 }];
    case "kill": return [{ d: upright, stroke: color, alpha: 0.6 }, { d: box(x - 3, -5, x + 3, 1), fill: color }];
    case "deleted": return [{ d: `M${spot(x, bottom - 3)}v3`, stroke: "#8892a0" }];
    case "alert": return [{ d: `M${spot(x - 4.5, -7)}h9l-4.5 8Z`, fill: theme().warning }];
    default: return [{ d: kind === "best" ? star(5, 6.5, 2.8) : star(2, 4.5, 3.8), fill: color, stroke: theme().card, width: 0.6 }];
  }
}
