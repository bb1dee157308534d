"use strict";
// The page: it holds the view, follows the runs, and has everything else show them.

const POLL_SECONDS = 2;
/** A change to these parts of the view draws no chart again. */
const TABLE_ONLY = ["rows", "sort", "columns"];

class Page {
  #address = new Address();
  view = this.#address.read();
  /** @type {Fields | null} */
  fields = null;
  /** @type {Choice | null} */
  choice = null;
  /** @type {Styled[]} */
  styled = [];
  /** Each run's latest extras, which stay on show while newer ones load. @type {Map<string, Extras>} */
  #extras = new Map();
  /** @type {Set<Promise<unknown>>} */
  #pending = new Set();
  /** The metrics that the view needs and the overview has no values for. @type {Set<string>} */
  #lacking = new Set();
  #loadingExtras = Promise.resolve();
  #turn = 0;
  #failed = false;
  #notices = "";
  /** The charts that were large when the panel was last shown. @type {string[]} */
  #large = [];

  /** @param {Source} source */
  constructor(source) {
    this.source = source;
    this.controls = new Controls(this);
    this.table = new RunsCard(this);
    this.stepCard = new StepCard(this);
    const lineCharts = [new CurvesPanel(this), new ClientsPanel(this), new SystemPanel(this)];
    const [curves, clients, system] = lineCharts;
    const albums = Object.entries({ Images: "image", Audio: "audio", Video: "video", Tables: "table", Texts: "text" });
    /** @type {Panel[]} */
    this.panels = [
      curves, new SweepPanel(this), new ConfigPanel(this), new EventsPanel(this),
      new HeatPanel(this, "Histograms", "histogram", histogramMap), new HeatPanel(this, "Layers", "layers", layersMap),
      ...albums.map(([title, kind]) => new AlbumsPanel(this, title, kind)),
      new ArtifactsPanel(this), new OutputPanel(this), clients, new RanksPanel(this), system, new TimePanel(),
    ];
    /** @type {Panel} */
    this.panel = curves;
    this.controls.update();

    addEventListener("hashchange", () => this.change(this.#address.read()));
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.update());
    addEventListener("pointerdown", (event) => event.target instanceof Element && !event.target.closest(".plot") && tooltip.hide());
    addEventListener("scroll", () => document.activeElement?.matches(".lines") || tooltip.hide());
    document.addEventListener("pointerover", (event) => {
      const over = event.pointerType === "mouse" && event.target instanceof Element ? event.target.closest("[data-run]") : null;
      for (const chart of lineCharts.flatMap(({ charts }) => charts.grid.near)) chart.emphasise(over?.getAttribute("data-run") ?? "");
    });
  }

  /** @param {Partial<View>} changes */
  change(changes) {
    this.#remember(changes);
    const { fields, choice } = this;
    if (!fields || !choice || Object.keys(changes).some((name) => !TABLE_ONLY.includes(name))) return this.update();
    this.controls.update();
    this.table.update(fields, choice, this.styled);
    return this.#lacking.size ? this.update() : Promise.resolve();
  }

  /** Selects a step in every tab, or with null none. @param {number | null} step */
  select(step, run = this.view.run, metric = this.view.metric) {
    return this.change(step === null ? { step, run: "", metric: "" } : { step, run, metric, steps: new Map() });
  }

  /** A tab's charts share the range of x, and each has its own of y. Null is all of it.
   * @param {string} tab @param {Span | null} range @param {string} chart @param {Span | null} heights */
  zoom(tab, range, chart, heights) {
    return this.change({ zoom: withEntry(this.view.zoom, tab, range), heights: withEntry(this.view.heights, chart, heights) });
  }

  /** Notes something in the view that is on show already. @param {Partial<View>} changes */
  #remember(changes) {
    this.view = { ...this.view, ...changes };
    this.#address.write(this.view);
  }

  /** The page says that it is busy until this work is done. @param {Promise<unknown>} work */
  track(work) {
    this.#pending.add(work);
    document.body.ariaBusy = "true";
    return work.finally(() => {
      this.#pending.delete(work);
      if (!this.#pending.size) document.body.ariaBusy = "false";
    });
  }

  /** Reads the runs, and again every few seconds if they are live. */
  async follow() {
    const began = performance.now();
    /** @param {string} text @param {string} kind */
    const say = (text, kind) => {
      if (byId("freshness").textContent !== text) Object.assign(byId("freshness"), { textContent: text, className: `muted ${kind}` });
    };
    try {
      if (!this.fields || !document.hidden) await this.#refresh();
      if (this.source instanceof FileSource) say(`as of ${format.date(this.source.data.written)}`, "");
      else say("● live", "good");
      await this.#loadingExtras;
    } catch (error) {
      this.#failed = true;
      say(this.source.live ? `● not updating (${reasonOf(error)}); trying again` : reasonOf(error), "bad");
    }
    // Slow answers mean a big folder or a busy machine, which training needs more than we do.
    const pause = Math.max(1000 * POLL_SECONDS, Math.min(30000, 3 * (performance.now() - began)));
    if (this.source.live) setTimeout(() => this.follow(), pause);
  }

  async #refresh() {
    const overview = await this.source.overview();
    if (overview === this.fields?.overview && !this.#failed) return;
    overview.runs.sort((a, b) => byName(a.name, b.name)); // so that trial 2 comes before trial 10
    this.#lacking.clear();
    this.fields = new Fields(overview, (metric) => {
      if (!this.#lacking.has(metric) && this.source.require(metric)) this.track(this.#refresh());
      this.#lacking.add(metric);
    });
    // Newer runs push older ones out of the opening selection, but not one that is being watched.
    const watched = this.choice?.chosen.filter(({ name, status }) => status === "running" || name === this.view.run) ?? [];
    const selected = watched.length ? new Choice(this.view, this.fields).selected : new Set();
    this.#remember({ on: [...this.view.on, ...watched.map(({ name }) => name).filter((name) => !selected.has(name))] });
    await this.update();
  }

  update() {
    return this.track(this.#show(++this.#turn));
  }

  /** @param {number} turn */
  async #show(turn) {
    const { view, fields, source } = this;
    this.controls.update();
    if (!fields) return;
    const { runs } = fields.overview;
    const running = runs.filter((run) => run.status === "running").length;
    byId("counts").textContent = format.count(runs.length, "run") + (running ? `, ${running} running` : "");
    this.choice = this.choice?.isFor(view, fields) ? this.choice : new Choice(view, fields);
    const { length } = this.choice.chosen;
    Object.assign(byId("save-scope"), { hidden: length === runs.length, textContent: `A saved page holds the ${format.count(length, "selected run")}` });
    const colors = colorsOf(this.choice.drawn, view.colors);
    this.#remember({ colors });
    const styled = (this.styled = this.choice.drawn.flatMap((setting) => {
      const style = styleOf(colors.get(setting.key) ?? 0);
      return setting.runs.map((run) => ({ run, setting, style }));
    }));
    const asked = Promise.allSettled(styled.map(async (item) => ({ ...item, details: await source.details(item.run) })));
    await Promise.resolve(); // the request leaves now, and the server works while the table is built
    this.table.update(fields, this.choice, styled);

    const results = await asked;
    const loaded = results.flatMap((result) => (result.status === "fulfilled" ? result.value : []));
    const unread = results.flatMap((result, i) => (result.status === "rejected" ? { name: styled[i].run.name, message: reasonOf(result.reason) } : []));
    const shown = () => loaded.map((item) => ({ ...item, extras: this.#extras.get(item.run.name) ?? null }));
    const loadExtras = () => Promise.all(loaded.map(({ run }) => source.extras(run).then(
      (extras) => this.#extras.set(run.name, extras), (error) => unread.push({ name: run.name, message: reasonOf(error) }))));
    // Finding the extras in a long log takes seconds, so only what shows them waits for them.
    const needed = !["Curves", "Sweep", "Config"].includes(view.tab) || view.x === "epoch" || view.branches;
    if (needed) await loadExtras();
    if (turn !== this.#turn) return;
    this.#showPanel(shown());
    this.stepCard.update(shown());
    this.#loadingExtras = (async () => {
      if (!needed && source.live && view.step === null) await this.#settled();
      if (turn === this.#turn) await loadExtras();
      if (turn !== this.#turn) return;
      this.#failed = unread.length > 0;
      this.controls.showTabs(this.#offered(shown()), this.panel, shown());
      if (!needed) this.stepCard.update(shown());
      this.#showProblems(fields.overview, shown(), unread);
    })();
    if (view.step !== null) await this.#loadingExtras;
  }

  /** Waits until the charts on the screen have been found, loaded and drawn. */
  async #settled() {
    do await new Promise((resolve) => setTimeout(resolve, 100));
    while (this.#pending.size);
  }

  /** @param {Shown[]} shown */
  #offered(shown) {
    return this.panels.filter((panel) => panel.applies(shown));
  }

  /** @param {Shown[]} shown */
  #showPanel(shown) {
    const offered = this.#offered(shown);
    const panel = (this.panel = offered.find(({ title }) => title === this.view.tab) ?? offered[0]);
    this.controls.showTabs(offered, panel, shown);
    byId("panel").ariaLabel = panel.title;
    const ready = shown.length > 0 || panel.standalone;
    arrange(byId("panel"), ready ? panel.node : Boolean(this.choice?.listed.length) && empty("Select runs in the table to see them here."));
    if (ready) panel.update(shown);
    const enlarged = this.view.large.filter((title) => !this.#large.includes(title));
    this.#large = this.view.large;
    [...byId("panel").querySelectorAll(".chart.large")]
      .find((card) => enlarged.includes(card.querySelector("h3")?.textContent ?? ""))?.scrollIntoView({ block: "nearest" });
  }

  /** @param {Overview} overview @param {Shown[]} shown @param {Problem[]} unread */
  #showProblems(overview, shown, unread) {
    /** @param {"problems" | "omissions"} field */
    const of = (field) => shown.flatMap(({ run, details, extras }) =>
      [...details[field], ...(extras?.[field] ?? [])].map((message) => ({ name: run.name, message })));
    const problems = [...overview.problems, ...unread, ...of("problems")];
    const lacking = this.source.live ? [] : [...this.#lacking].map((name) => `The table has no values of ${name}; tracker ui shows them.`);
    const omissions = [...[...lacking, ...overview.omissions].map((message) => ({ name: "", message })), ...of("omissions")];
    const signature = JSON.stringify([problems, omissions]);
    if (signature === this.#notices) return; // or a live update would fold what the user has opened
    this.#notices = signature;
    /** @param {string} summary @param {Problem[]} items @param {boolean} open */
    const notice = (summary, items, open) => items.length > 0 && el("details", { class: "notice", open },
      el("summary", {}, summary),
      el("ul", {}, items.map(({ name, message }) => el("li", {}, name ? el("b", {}, `${name}: `) : null, message))));
    const damaged = new Set(problems.map((problem) => problem.name));
    fill(byId("problems"),
      notice(`${format.count(damaged.size, "run")} could not be read in full`, problems, problems.length <= 3),
      notice("Some data is left out to keep this page small", omissions, lacking.length > 0));
  }
}

/** @type {Embedded | null} */
const embedded = JSON.parse(byId("data").textContent ?? "null");
const page = new Page(embedded ? new FileSource(embedded) : new LiveSource());
page.follow();
