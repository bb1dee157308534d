"use strict";
// The card around every chart: its title and notes, and saving it as PNG, SVG or CSV.

/** A spreadsheet would run text that starts like a formula, so that gets a `'`, as in `tracker export`.
 * Some numbers arrive as text, and those stay numbers.
 * @param {Row[]} rows @param {string} name */
function saveCsv(rows, name) {
  const safe = rows.map((row) => row.map((cell) =>
    (typeof cell === "string" && /^ *[=+\-@\t\r]/.test(cell) && !/^-(Infinity|\d+)$/.test(cell) ? `'${cell}` : String(cell ?? ""))));
  download(new Blob([`${d3.csvFormatRows(safe)}\n`], { type: "text/csv" }), name, "csv");
}

/** @param {string} text @param {number} width */
const wrapped = (text, width) => text.match(new RegExp(`.{1,${Math.floor(width / LETTER_WIDTH)}}(?=\\s|$)|.{1,${Math.floor(width / LETTER_WIDTH)}}`, "gu")) ?? [];

/** A picture that stands alone, with its title, legend and notes.
 * @param {string} title @param {string[]} notes @param {Saveable} content */
function poster(title, notes, content) {
  const inner = content.picture();
  const [width, height] = ["width", "height"].map((name) => Number(inner.getAttribute(name)));
  const { card, text } = theme();
  let [x, y] = [12, 10];
  const heading = wrapped(title, (width - 24) * 0.8).map((line) => svgText(line, 12, (y += 16), { fill: text, "font-size": 14, "font-weight": 600 }));
  const body = shifted(0, y + 4, inner);
  y += height + 20;
  const legend = content.key().map(({ label, style }) => {
    const length = 40 + LETTER_WIDTH * label.length;
    if (x > 12 && x + length > width) [x, y] = [12, y + 16];
    const line = svgShape({ d: `M${x} ${y - 4}h20`, stroke: style.color, width: 3, dash: style.dash });
    const words = wrapped(label, width - 50).map((part, i) => svgText(part, x + 26, (y += i && 14), { fill: text }));
    x += length;
    return [line, words];
  });
  if (!legend.length) y -= 16;
  const remarks = [content.signs?.() ?? "", ...notes].flatMap((note) => wrapped(note, width - 24)).map((line) => svgText(line, 12, (y += 16)));
  return picture(width, y + 12, svg("rect", { width, height: y + 12, fill: card }), heading, body, legend, remarks);
}

/** @param {string} markup */
async function rasterised(markup) {
  const image = el("img", { src: `data:image/svg+xml,${encodeURIComponent(markup)}` });
  await image.decode();
  const canvas = new OffscreenCanvas(2 * image.naturalWidth, 2 * image.naturalHeight);
  canvas.getContext("2d")?.drawImage(image, 0, 0, canvas.width, canvas.height);
  return canvas.convertToBlob();
}

class Figure {
  /** @type {string[]} */
  #notes = [];
  /** What is on show. It is null until something has been drawn. @type {Saveable | null} */
  content = null;
  #width = 0;
  #note = el("p", { class: "note muted" });
  #key = el("div", { class: "key" });
  body = el("div", { class: "plot" });

  /** `redraw` is called when the room for the chart has changed.
   * @param {Page} page @param {string} title @param {() => void} redraw */
  constructor(page, title, redraw) {
    this.page = page;
    this.title = title;
    const saver = (/** @type {string} */ kind) => button(kind.toUpperCase(), () => this.#save(kind), { class: "plain", "aria-label": `Save ${title} as ${kind.toUpperCase()}` });
    this.enlarge = button("⤢", () => {
      const others = page.view.large.filter((each) => each !== title);
      page.change({ large: others.length < page.view.large.length ? others : [...others, title] });
    }, { class: "plain", title: "Enlarge", "aria-label": `Enlarge ${title}` });
    this.node = el("div", { class: "card chart", "aria-busy": "true" },
      el("div", { class: "heading" }, el("h3", { title }, title), el("span", { class: "savers" }, ["png", "svg", "csv"].map(saver)), this.enlarge),
      this.body, this.#key, this.#note);
    new ResizeObserver(() => {
      if (this.content && this.body.clientWidth && this.body.clientWidth !== this.#width) requestAnimationFrame(redraw);
    }).observe(this.body);
  }

  /** Takes the size that the view asks for, and returns the room for the chart. */
  room() {
    const large = this.page.view.large.includes(this.title);
    this.node.classList.toggle("large", large);
    this.enlarge.ariaPressed = String(large);
    this.#width = this.body.clientWidth;
    return { width: Math.max(200, this.#width), height: large ? Math.max(300, Math.round(0.6 * innerHeight)) : 240 };
  }

  /** @param {Saveable} content @param {unknown[]} notes Those that are text are shown. */
  drawn(content, notes, keyed = false) {
    this.content = content;
    this.#notes = notes.filter((note) => typeof note === "string").filter(Boolean);
    this.#note.textContent = this.#notes.join("; ");
    fill(this.#key, keyed && content.key().map(({ label, style }) => el("span", { class: "cut" }, swatch(style), label)));
    this.node.ariaBusy = "false";
  }

  /** @param {string} kind */
  async #save(kind) {
    if (!this.content) return;
    if (kind === "csv") {
      return Promise.resolve(this.content.rows()).then((rows) => saveCsv(rows, this.title), (error) => alert(`The file was not saved: ${reasonOf(error)}`));
    }
    const markup = new XMLSerializer().serializeToString(poster(this.title, this.#notes, this.content));
    download(kind === "svg" ? new Blob([markup], { type: "image/svg+xml" }) : await rasterised(markup), this.title, kind);
  }
}
