"use strict";
// Building elements and wording numbers. A run's text enters the page only as text nodes and
// attribute values, never as markup.

const byId = (id) => document.getElementById(id);

/** An element. Functions become listeners, and `color` becomes the CSS variable of that name. */
function el(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value == null || value === false) continue;
    if (typeof value === "function") node.addEventListener(name, value);
    else if (name === "color") node.style.setProperty("--color", value);
    else node.setAttribute(name, value === true ? "" : value);
  }
  node.append(...present(children));
  return node;
}

const present = (children) => children.flat(Infinity).filter((child) => child != null && child !== false);

/**
 * Gives a node new children, keeping the old ones that look the same, so that a live update cannot
 * take a button away in the middle of a click. A kept node keeps its listeners, so they must not
 * rely on anything that it does not show. Focus follows `data-focus`.
 */
function fill(node, ...children) {
  const focus = node.contains(document.activeElement) && document.activeElement.dataset.focus;
  patch(node, present(children));
  if (focus) node.querySelector(`[data-focus="${CSS.escape(focus)}"]`)?.focus({ preventScroll: true });
}

function patch(node, wanted) {
  const old = [...node.childNodes];
  wanted.forEach((child, i) => {
    if (!old[i]) node.append(child);
    else if (child.isEqualNode(old[i])) return;
    else if (child.cloneNode().isEqualNode(old[i].cloneNode())) patch(old[i], [...child.childNodes]);
    else old[i].replaceWith(child);
  });
  for (const extra of old.slice(wanted.length)) extra.remove();
}

/** Like `fill` for nodes that last: those that stay are not moved, so a drag in them goes on. */
function arrange(node, ...children) {
  const wanted = present(children);
  for (const child of [...node.children]) if (!wanted.includes(child)) child.remove();
  wanted.forEach((child, i) => {
    if (node.children[i] !== child) node.insertBefore(child, node.children[i] ?? null);
  });
}

/** The value that a map keeps for a key, made on first use. */
function kept(map, key, make) {
  if (!map.has(key)) map.set(key, make());
  return map.get(key);
}

const dot = (color) => el("span", { class: "dot", color });
const badge = (text, kind = "") => el("span", { class: `badge ${kind}` }, text);
const empty = (text) => el("p", { class: "empty" }, text);
const byName = new Intl.Collator("en", { numeric: true }).compare;

const isDark = () =>
  (document.documentElement.dataset.theme ??
    (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light")) === "dark";

const PALETTE = {
  light: ["#2f6fe4", "#e8710a", "#129a6b", "#c13fa8", "#7b57dd", "#0b98b8", "#a88a00", "#d8434f", "#6b8e23", "#66758a"],
  dark: ["#6ea0ff", "#ffa04d", "#3fcf9a", "#ee7fd6", "#ab90ff", "#45c8e6", "#dcc13f", "#ff7f88", "#a3c756", "#a2b0c4"],
};

function paletteColor(index) {
  const colors = PALETTE[isDark() ? "dark" : "light"];
  return colors[index % colors.length];
}

const format = {
  /** The log's NaN and infinities arrive as strings. */
  number(value, digits = 4) {
    const number = Number(value);
    const size = Math.abs(number);
    if (!Number.isFinite(number)) return String(number).replace("Infinity", "∞");
    if (size >= 1e9 || (size < 1e-4 && size > 0)) {
      return Number(number.toPrecision(digits)).toExponential().replace("e+", "e");
    }
    return number.toLocaleString("en", size >= 10 ** digits ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: digits });
  },
  whole: (value) => value.toLocaleString("en"),
  count: (n, noun) => `${format.whole(n)} ${noun}${n === 1 ? "" : "s"}`,
  percent: (value, digits = 3) => `${format.number(value, digits)}%`,
  bytes(value, digits = 3) {
    const power = Math.max(0, Math.min(4, Math.floor(Math.log10(Math.abs(value) || 1) / 3)));
    return `${format.number(value / 1000 ** power, digits)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
  },
  duration(seconds, digits = 3) {
    if (!(seconds >= 60)) return `${format.number(seconds, digits)} s`;
    const whole = Math.round(seconds);
    const parts = [[whole / 86400, "d"], [(whole / 3600) % 24, "h"], [(whole / 60) % 60, "m"], [whole % 60, "s"]]
      .map(([amount, unit]) => [Math.floor(amount), unit]);
    const first = parts.findIndex(([amount]) => amount);
    const shown = parts.slice(first, first + (digits > 3 ? 4 : 2));
    return shown.filter(([amount]) => amount).map((part) => part.join("")).join(" ");
  },
  date: (seconds) => new Date(seconds * 1000).toLocaleString(undefined, {
    year: "numeric", month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", hourCycle: "h23",
  }),
};
