"use strict";
// The parts that SVG pictures share: shapes, text and axes.

const LETTER_WIDTH = 6.5;

/** @param {number} width @param {number} height @param {Child[]} children */
const picture = (width, height, ...children) =>
  svg("svg", { width, height, viewBox: `0 0 ${width} ${height}`, "font-family": FONT, "font-size": 11 }, children);

/** XML allows neither of the two characters that this replaces.
 * @param {string} text @param {number} x @param {number} y @param {Attributes} attributes */
const svgText = (text, x, y, attributes = {}) =>
  svg("text", { x, y, fill: theme().muted, ...attributes }, text.replace(/[\ufffe\uffff]/g, "\ufffd"));

/** @param {Shape} shape */
const svgShape = ({ d, fill, stroke, width, dash, alpha }) => svg("path", {
  d, fill: fill ?? "none", stroke, "stroke-width": width, "stroke-dasharray": dash?.join(" ") || null,
  "stroke-linejoin": "round", opacity: alpha,
});

/** @param {CanvasRenderingContext2D} context @param {Shape} shape @param {number} fade */
function paintShape(context, { d, fill, stroke, width = 1, dash = [], alpha = 1 }, fade) {
  const path = new Path2D(d);
  context.globalAlpha = alpha * fade;
  if (fill) {
    context.fillStyle = fill;
    context.fill(path);
  }
  if (stroke) {
    Object.assign(context, { strokeStyle: stroke, lineWidth: width });
    context.setLineDash(dash);
    context.stroke(path);
  }
}

/** @param {number} x @param {number} y */
const spot = (x, y) => `${x.toFixed(1)} ${y.toFixed(1)}`;
/** @param {number} x @param {number} y @param {number} radius */
const disc = (x, y, radius) => `M${spot(x - radius, y)}a${radius} ${radius} 0 1 0 ${2 * radius} 0a${radius} ${radius} 0 1 0 ${-2 * radius} 0`;
/** @param {number} left @param {number} top @param {number} right @param {number} bottom */
const box = (left, top, right, bottom) => `M${spot(left, top)}H${right.toFixed(1)}V${bottom.toFixed(1)}H${left.toFixed(1)}Z`;

/** Tick labels with the fewest digits that leave each one true. @param {number[]} values @param {Wording} word */
function labels(values, word) {
  const full = values.map((value) => word(value, 12));
  for (let digits = 3; ; digits++) {
    const words = values.map((value) => word(value, digits));
    const enough = word === format.number || word === shortStep ? words.every((text, i) => text === full[i]) : new Set(words).size === words.length;
    if (digits > 11 || enough) return words;
  }
}

/** @type {Map<number, Intl.NumberFormat>} */
const COMPACT_FORMATS = new Map();
/** @type {Wording} */
const shortStep = (step, digits = 3) => kept(COMPACT_FORMATS, digits, () =>
  new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: digits + 1 })).format(step);

/** @param {number[]} values @param {(value: number) => number} place @param {Wording} word @returns {Tick[]} */
const ticksAt = (values, place, word = format.number) => labels(values, word).map((label, i) => ({ label, at: place(values[i]) }));

/** The room that labels need to the left of an axis. @param {string[]} words */
const marginFor = (words) => 14 + LETTER_WIDTH * Math.max(4, ...words.map((word) => word.length));

/**
 * The labels around a plotting area whose corner is at 0, 0.
 * @param {{width: number, height: number}} area @param {Tick[]} across @param {Tick[]} up
 */
function axes({ width, height }, across, up, { grid = true, title = "" } = {}) {
  const lines = [...across.map(({ at }) => `M${spot(at, 0)}V${height}`), ...up.map(({ at }) => `M${spot(0, at)}H${width}`)];
  return [
    grid && svgShape({ d: lines.join(""), stroke: theme().grid }),
    across.map(({ at, label }) => svgText(label, at, height + 16, { "text-anchor": "middle" })),
    up.map(({ at, label }) => svgText(label, -6, at + 4, { "text-anchor": "end" })),
    title && svgText(shortened(title, width / LETTER_WIDTH), width / 2, height + 32, { "text-anchor": "middle" }),
  ];
}

/** @param {number} x @param {number} y @param {Child[]} children */
const shifted = (x, y, ...children) => svg("g", { transform: `translate(${x} ${y})` }, children);

/** The key to a heat map's colours, from the lowest share to the highest.
 * @param {number} width @param {string} low @param {string} high @param {string} title */
function colorBar(width, low, high, title, color = heat) {
  const [start, length] = [LETTER_WIDTH * low.length + 6, Math.min(100, width / 4)];
  return [
    svgText(low, 0, 9),
    d3.range(25).map((i) => svgShape({ d: box(start + (i * length) / 25, 0, start + ((i + 1.2) * length) / 25, 10), fill: color(i / 24) })),
    svgText(`${high}  ${title}`, start + length + 6, 9),
  ];
}
