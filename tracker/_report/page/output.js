"use strict";
// The panel of what the runs printed.

/** What one run printed. It follows the end for as long as the reader is there, and otherwise stays put. */
class Printout {
  /** Where the reader is, or null at the end. A hidden element forgets that. @type {number | null} */
  #place = null;
  /** @type {number | null} */
  #step = null;
  #caption = el("div", { class: "controls" });
  #text = el("pre", { class: "output", tabindex: 0, scroll: () => this.#notePlace() });
  node = el("section", { class: "card" }, this.#caption, this.#text);

  /** @param {Shown} item @param {OutputData} data @param {number | null} step */
  show(item, { pieces, cut }, step) {
    const [{ run, style }, chapters] = [item, chaptersOf(item)];
    fill(this.#caption, el("h3", {}, swatch(style), run.name), cut > 0 && muted(`The first ${format.count(cut, "character")} are left out.`));
    const closest = step === null ? null : d3.least(pieces, (piece) => Math.abs(piece[3] - step))?.[3];
    /** @type {{piece: Piece, texts: string[], marked: boolean}[]} */
    const joined = [];
    for (const piece of pieces) {
      const [last, marked] = [joined.at(-1), piece[3] === closest];
      if (last?.marked === marked && [0, 1, 2].every((i) => last.piece[i] === piece[i])) last.texts.push(piece[4]);
      else joined.push({ piece, texts: [piece[4]], marked });
    }
    const isAlone = chapters.length < 2;
    fill(this.#text, joined.map(({ piece: [attempt, rank, stream, at], texts, marked }, i) => {
      const [attemptBefore, rankBefore] = joined[i - 1]?.piece ?? [undefined, 0];
      const chapter = chapters.find(({ number }) => attempt !== null && number === attempt);
      const title = chapter ? `Attempt ${attempt}, ${chapter.opening}, ${format.clock(chapter.began)}${chapter.host && ` on ${chapter.host}`}` : "Before the fork";
      return [
        attempt !== attemptBefore && !isAlone && el("b", { class: "divider" }, title),
        rank !== (attempt === attemptBefore ? rankBefore : 0) && el("b", { class: "divider" }, `Rank ${rank}`),
        el(marked ? "mark" : "span", { class: stream, title: marked && step !== null && `Printed ${format.away(at, step)}` }, texts.join("")),
      ];
    }));
    const mark = step !== this.#step && this.#text.querySelector("mark");
    this.#step = step;
    this.#text.scrollTop = mark ? mark.offsetTop - this.#text.clientHeight / 3 : this.#place ?? this.#text.scrollHeight;
    this.#notePlace();
  }

  #notePlace() {
    const { scrollTop, scrollHeight, clientHeight } = this.#text;
    if (clientHeight) this.#place = scrollTop + clientHeight >= scrollHeight - 2 ? null : scrollTop;
  }
}

/** @implements {Panel} */
class OutputPanel {
  title = "Output";
  node = el("div", { class: "stack" });
  /** @type {Map<string, Printout>} */
  #printouts = new Map();
  #turn = 0;

  /** @param {Page} page */
  constructor(page) {
    this.page = page;
  }

  /** @param {Shown[]} shown */
  applies(shown) {
    return shown.length > 0;
  }

  /** @param {Shown[]} shown */
  update(shown) {
    const { source, view } = this.page;
    const turn = ++this.#turn;
    const printing = shown.flatMap((item) => albumsOf([item], "output").map(({ frames }) => (
      { item, id: frames[0].id, printout: kept(this.#printouts, item.run.name, () => new Printout()) })));
    const silent = shown.filter((item) => !printing.some((each) => each.item === item)).map(({ run }) => run.name);
    arrange(this.node, printing.map(({ printout }) => printout.node), silent.length > 0 && empty(
      `No output is recorded for ${silent.length > 3 ? format.count(silent.length, "run") : silent.join(", ")}. To record it, start the script with `,
      el("code", {}, "TRACKER_PLUGINS=+output"), ", or add ", el("code", {}, '"output"'), " to its plugins."));
    for (const { item, id, printout } of printing) {
      this.page.track(source.contents(item.run, id).catch((error) => ({ pieces: [[null, 0, "stderr", 0, reasonOf(error)]], cut: 0 }))
        .then((data) => turn === this.#turn && printout.show(item, /** @type {OutputData} */ (data), view.step)));
    }
  }
}
