"use strict";
// A line chart's wheel, keys and touches. uPlot itself follows the mouse.

/** @param {Chart} chart */
function listenTo(chart) {
  const { body } = chart.figure;
  /** @param {number} factor */
  const zoomBy = (factor) => {
    const [low, high] = chart.range;
    const left = chart.plot?.cursor.left ?? -1;
    const centre = left >= 0 ? chart.xAt(left) : (low + high) / 2;
    chart.zoomTo([centre + (low - centre) * factor, centre + (high - centre) * factor]);
  };

  body.addEventListener("dblclick", () => chart.reset());
  body.addEventListener("blur", () => chart.pointAt(-10, null));
  body.addEventListener("wheel", (event) => {
    if (!chart.plot || !(event.ctrlKey || event.metaKey)) return;
    event.preventDefault();
    zoomBy(Math.exp(Math.max(-0.4, Math.min(0.4, event.deltaY / 100))));
  }, { passive: false });

  body.addEventListener("keydown", (event) => {
    const { plot, range: [low, high] } = chart;
    if (!plot || event.ctrlKey || event.metaKey || event.altKey) return;
    const direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    const width = plot.over.clientWidth;
    /** @param {number} left */
    const cursorTo = (left) => chart.pointAt(Math.max(0, Math.min(width, left)), null);
    if (direction && event.shiftKey) {
      const shift = (direction * (high - low)) / 5;
      chart.zoomTo([low + shift, high + shift]);
    } else if (direction) cursorTo((plot.cursor.left ?? 0) + (direction * width) / 40);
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
    if (!chart.plot) return;
    const { left, top, width } = chart.plot.over.getBoundingClientRect();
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
