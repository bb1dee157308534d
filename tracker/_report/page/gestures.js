"use strict";
// A chart's clicks, wheel, keys and touches. Each kind of chart follows the mouse by itself.

/** A pointer that moves this many pixels while it is down is dragged. */
const LEAST_DRAG = 5;

/** @param {Zoomable} chart */
function listenTo(chart) {
  const { body, page } = chart.figure;
  /** @param {number} factor */
  const zoomBy = (factor) => {
    const [low, high] = chart.range;
    const left = chart.cursor();
    const centre = left >= 0 ? chart.xAt(left) : (low + high) / 2;
    chart.zoomTo([centre + (low - centre) * factor, centre + (high - centre) * factor]);
  };

  let [pressed, before] = [{ x: 0, y: 0 }, page.view];
  body.addEventListener("pointerdown", (event) => (pressed = event));
  body.addEventListener("click", (event) => {
    if (event.detail > 1) return;
    before = page.view;
    if (Math.hypot(event.x - pressed.x, event.y - pressed.y) < LEAST_DRAG) chart.select();
  });
  body.addEventListener("dblclick", () => {
    const { step, run, metric, steps } = before; // its first click was not meant to select
    page.change({ step, run, metric, steps });
    chart.reset();
  });
  body.addEventListener("blur", () => chart.pointAt(-10, null));
  body.addEventListener("wheel", (event) => {
    if (!chart.surface() || !(event.ctrlKey || event.metaKey)) return;
    event.preventDefault();
    zoomBy(Math.exp(Math.max(-0.4, Math.min(0.4, event.deltaY / 100))));
  }, { passive: false });

  body.addEventListener("keydown", (event) => {
    const [[low, high], width] = [chart.range, chart.surface()?.clientWidth];
    if (!width || event.ctrlKey || event.metaKey || event.altKey) return;
    const direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    /** @param {number} left */
    const cursorTo = (left) => chart.pointAt(Math.max(0, Math.min(width, left)), null);
    if (direction && event.shiftKey) {
      const shift = (direction * (high - low)) / 5;
      chart.zoomTo([low + shift, high + shift]);
    } else if (direction) cursorTo(Math.max(0, chart.cursor()) + (direction * width) / 40);
    else if (chart.toSpike && /^Arrow(Up|Down)$/.test(event.key)) chart.toSpike(event.key === "ArrowUp" ? -1 : 1);
    else if (event.key === "Enter") chart.select();
    else if (event.key === "Home") cursorTo(0);
    else if (event.key === "End") cursorTo(width);
    else if (event.key === "+" || event.key === "=") zoomBy(0.5);
    else if (event.key === "-") zoomBy(2);
    else if (event.key === "0" || event.key === "Escape") chart.reset();
    else return;
    event.preventDefault();
  });

  // One finger reads values, or scrolls the page. Two keep their places on the curve, to zoom and pan.
  /** @type {number[]} */
  let held = [];
  /** @param {TouchEvent} event */
  const touched = (event) => {
    const surface = chart.surface();
    if (!surface) return;
    const { left, top, width } = surface.getBoundingClientRect();
    const fingers = [...event.touches].map((touch) => touch.clientX - left);
    if (fingers.length === 1 && !held.length) chart.pointAt(Math.max(0, Math.min(width, fingers[0])), Math.max(0, event.touches[0].clientY - top));
    if (fingers.length !== 2) return;
    if (event.cancelable) event.preventDefault();
    chart.pointAt(-10, null);
    if (!held.length) held = fingers.map((finger) => chart.xAt(finger));
    const perPixel = (held[1] - held[0]) / (fingers[1] - fingers[0]);
    const low = held[0] - fingers[0] * perPixel;
    if (event.type === "touchmove" && perPixel > 0 && perPixel < Infinity) chart.zoomTo([low, low + width * perPixel]);
  };
  body.addEventListener("touchstart", touched, { passive: false });
  body.addEventListener("touchmove", touched, { passive: false });
  for (const type of /** @type {const} */ (["touchend", "touchcancel"])) {
    body.addEventListener(type, (event) => {
      if (!event.touches.length) held = [];
    });
  }
}
