"use strict";
// The colours that scripts draw with, and how lines are told apart.

const isDark = () =>
  (document.documentElement.dataset.theme ??
    (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light")) === "dark";

/** These match style.css. A saved picture has no style sheet, so it needs them spelt out. */
const THEMES = {
  light: {
    card: "#ffffff", text: "#1b212b", muted: "#5f6978", grid: "#edf0f4", bad: "#c42b3a", warning: "#d98c00",
    lines: ["#2f6fe4", "#e8710a", "#129a6b", "#c13fa8", "#5b34b8", "#12b5d0", "#c9a800", "#d8333f", "#78b51e", "#66758a", "#7d4a21", "#f590b4"],
  },
  dark: {
    card: "#191d24", text: "#e4e8ee", muted: "#98a2b2", grid: "#272d38", bad: "#ff808b", warning: "#efb552",
    lines: ["#6ea0ff", "#ffa04d", "#2fbf8f", "#e560c9", "#ab90ff", "#5fe0f5", "#ecd94a", "#ff5f66", "#a3d94a", "#a2b0c4", "#b98555", "#ffc2d9"],
  },
};
const DASHES = [[], [7, 4], [2, 3], [9, 3, 2, 3], [14, 5]];
const FONT = "Inter, system-ui, sans-serif";
const GREY = 9;

const theme = () => THEMES[isDark() ? "dark" : "light"];

/** Twelve colours with five kinds of dash give each of 60 lines its own look. @param {number} index @returns {Style} */
function styleOf(index) {
  const { lines } = theme();
  return { color: lines[index % lines.length], dash: DASHES[Math.floor(index / lines.length) % DASHES.length] };
}

/** A piece of a line, for a legend. @param {Style | undefined} style */
const swatch = (style) => svg("svg", { class: "swatch", width: 20, height: 10, "aria-hidden": "true" },
  svg("path", { d: "M0 5H20", stroke: style?.color ?? "#8892a033", "stroke-width": 3.5, "stroke-dasharray": style?.dash.join(" ") || null }));

/** The colour of a share from 0 to 1 in a heat map or a ranking. @param {number} share */
const heat = (share) => d3.interpolateViridis(isDark() ? 0.25 + 0.75 * share : 0.94 * share);
