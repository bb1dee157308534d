"use strict";
// The card of the selected step: what was recorded there or nearest to it, and how to get the rest.

const MOST_STEP_METRICS = 8;
const MOST_STEP_MAPS = 6;
const MOST_ODD_BLOCKS = 3;
/** A block's reading is compared with its median over this many readings on either side. */
const NEIGHBOURS = 10;

/** @param {string} title @param {Child[]} content */
const facts = (title, ...content) => present(content).length > 0 && el("section", { "aria-label": title }, el("h3", {}, title), content);
/** @param {Child[][]} rows */
const factRows = (rows) => rows.length > 0 && el("table", {}, el("tbody", {}, rows.map((cells) => el("tr", {}, cells.map((cell) => el("td", {}, cell))))));

/** @param {Extras} extras @param {number} step @param {number} lastStep */
function batchInWords({ passes }, step, lastStep) {
  const pass = passes.findLast(({ after }) => after < step);
  if (!pass || step > pass.after + (pass.steps ?? lastStep - pass.after)) return "It is not known, since no pass of run.steps covers this step.";
  const index = step - pass.after - 1;
  return `${pass.epoch ? `Epoch ${pass.epoch}` : `The pass from step ${format.whole(pass.after + 1)}`}, ` +
    `batch ${format.whole(index)} (counted from 0)${pass.steps ? ` of ${format.whole(pass.steps)}` : ""}`;
}

/** A curve's values at the step nearest to this one, and how far away that is. @param {Curve} curve @param {number} step */
function nearestReading({ steps, values, counts }, step) {
  const at = steps[nearest(steps, step)];
  const thinned = at !== step && isThinned({ xs: steps, counts }, [step, step]);
  return { at, values: [...values.subarray(...within(steps, [at, at]))], where: muted(format.away(at, step), thinned && " (the nearest that this page holds)") };
}

/** The blocks whose readings at a place are furthest from their usual ones. @param {LayersData} data @param {number} place */
function oddBlocks({ blocks, values }, place) {
  const around = d3.range(Math.max(0, place - NEIGHBOURS), Math.min(values.length, place + NEIGHBOURS + 1)).filter((i) => i !== place);
  const rated = blocks.flatMap((block, b) => {
    if (values[place][b] === null) return [];
    const value = Number(values[place][b]);
    const ratio = value / (d3.median(around, (i) => Number(values[i][b] ?? NaN)) ?? NaN);
    return { block, value, ratio, oddity: Number.isFinite(value) ? Math.abs(Math.log(ratio)) || 0 : Infinity };
  });
  return rated.sort((a, b) => d3.descending(a.oddity, b.oddity)).slice(0, MOST_ODD_BLOCKS);
}

class StepCard {
  #turn = 0;
  /** What it has read. @type {Focus[]} */
  #focus = [];
  /** @type {HTMLInputElement} */
  #step = el("input", { type: "number", step: 1, change: () => Number.isInteger(this.#step.valueAsNumber) && this.page.select(this.#step.valueAsNumber) });
  /** @type {HTMLSelectElement} */
  #run = el("select", { "aria-label": "Run of the selected step", change: () => this.page.change({ run: this.#run.value }) });
  #body = el("div", { class: "facts" });

  /** @param {Page} page */
  constructor(page) {
    this.page = page;
    equipped(byId("step"), {
      keydown: (/** @type {KeyboardEvent} */ event) => event.key === "Escape" && page.select(null),
      // It must not hide the chart that was clicked.
      animationend: () => document.activeElement?.closest(".plot")?.scrollIntoView({ block: "nearest" }),
    }, [
      el("div", { class: "controls" }, el("label", {}, el("b", {}, "Step"), this.#step), this.#run, button("Close", () => page.select(null))),
      this.#body,
    ]);
  }

  /** @param {Shown[]} shown */
  update(shown) {
    const { step, run } = this.page.view;
    const item = shown.find((each) => each.run.name === run) ?? shown.at(0);
    const turn = ++this.#turn;
    this.#focus = [];
    byId("step").hidden = step === null || !item;
    if (step === null || !item) return;
    if (document.activeElement !== this.#step) this.#step.valueAsNumber = step;
    fill(this.#run, shown.map(({ run: { name } }) => el("option", { value: name }, name)));
    this.#run.value = item.run.name;
    const parts = [this.#values(item, step), this.#ranks(item, step), this.#layers(item, step)]
      .map((part) => part.catch((error) => empty(reasonOf(error))));
    const moments = item.details.moments.filter((moment) => moment.step === step && moment.mark !== "deleted");
    this.page.track(Promise.all(parts).then(([values, ranks, layers]) => turn === this.#turn && fill(this.#body,
      el("div", {},
        facts("Batch", item.extras && el("p", {}, batchInWords(item.extras, step, item.run.step))), facts("Ranks", ranks),
        facts("Events", moments.map(({ kind, level, text }) => el("p", {}, badge(kind, level), text))),
        facts("Train it again, for the batch itself", this.#redo(item, step))),
      facts("Layers", layers), facts("Values", values))));
  }

  focus() {
    return this.#focus;
  }

  /** @param {Shown} item @param {string[][]} sets @param {number} step */
  #curves({ run }, sets, step) {
    this.#focus.push(...sets.flat().map((id) => /** @type {Focus} */ ([run, id, [[step, step]]])));
    return Promise.all(this.page.source.curves(sets.map((ids) => ids.map((id) => [run, id])), [step, step]));
  }

  /** The names to show, with that of the chart that was clicked first. @param {string[]} names */
  #chosen(names) {
    const clicked = this.page.view.metric.replace(/ over ranks$/, "");
    return d3.sort(names, (name) => name !== clicked).slice(0, MOST_STEP_METRICS);
  }

  /** @param {Shown} item @param {number} step */
  async #values(item, step) {
    const names = this.#chosen(item.details.metrics.map(({ name }) => name).filter((name) => !OVER_RANKS.test(name)));
    const curves = await this.#curves(item, names.map((name) => [metricId(item.details, name) ?? ""]), step);
    return factRows(curves.map(([curve], i) => {
      const { values, where } = nearestReading(curve, step);
      return [[names[i], idsOverRanks(item.details, names[i]) && muted(" on rank 0")], el("b", {}, shortened(values.map((value) => format.number(value, 5)).join(", "), 200)), where];
    }));
  }

  /** @param {Shown} item @param {number} step */
  async #ranks(item, step) {
    const known = new Map(item.extras?.ranks.extremes.flatMap(({ name, lowest, highest }) => {
      const ids = idsOverRanks(item.details, name);
      return ids && lowest && highest ? [[name, [...ids, lowest, highest]]] : [];
    }));
    const names = this.#chosen([...known.keys()]);
    const curves = await this.#curves(item, names.map((name) => known.get(name) ?? []), step);
    return curves.map((own, i) => {
      const [mean, low, high, lowest, highest] = own.map((curve) => nearestReading(curve, step));
      /** @param {typeof mean} value @param {typeof mean} rank */
      const side = (value, rank) => [el("b", {}, format.number(value.values[0], 5)), rank.at === value.at && ` on rank ${rank.values[0]}`];
      return el("p", {}, `${names[i]}: highest `, side(high, highest), ", lowest ", side(low, lowest), `, mean ${format.number(mean.values[0], 5)} `, mean.where);
    });
  }

  /** @param {Shown} item @param {number} step */
  async #layers(item, step) {
    const maps = albumsOf([item], "layers").slice(0, MOST_STEP_MAPS);
    this.#focus.push(...maps.map(({ frames }) => /** @type {Focus} */ ([item.run, frames[0].id, [[step, step]]])));
    return Promise.all(maps.map(async ({ name, frames }) => {
      /** @type {LayersData} */
      const data = await this.page.source.contents(item.run, frames[0].id, [[step, step]]);
      const place = nearest(data.steps, step);
      const thinned = !this.page.source.live && data.steps.length < data.total && data.steps[place] !== step;
      return [
        el("p", {}, `${name} `, muted(format.away(data.steps[place], step), thinned && " (the nearest that this page holds)")),
        factRows(oddBlocks(data, place).map(({ block, value, ratio }) => (
          [block, el("b", {}, format.number(value, 5)), Number.isFinite(ratio) && muted(`${format.number(ratio, 3)} × its median nearby`)]))),
      ];
    }));
  }

  /** @param {Shown} item @param {number} step */
  #redo(item, step) {
    if (!item.extras) return null;
    const [first, last] = [item.extras.chapters.at(0), item.extras.chapters.at(-1)];
    // A run that failed has no record of the step that it failed in.
    const chapter = chapterAt(item, step) ?? (last?.status === "failed" && step === Number(last.last_step) + 1 ? last : null);
    if (!chapter && first?.kind === "fork" && step <= Number(first.first_step)) return el("p", {}, `This run was ${first.opening}. Select the step in that run.`);
    if (!chapter || !item.extras.passes.length) return null;
    const { command } = chapter;
    return [
      commandBox(`tracker redo ${item.extras.argument} --step ${step} -- ${command?.text ?? "COMMAND"}`),
      !command && el("p", { class: "warning" }, "The log has no command, so put your own in place of COMMAND."),
      command?.masked && el("p", { class: "warning" }, "A secret in this command is masked as ***. Put it back before you run it."),
    ];
  }
}
