"use strict";
// The page: which runs are on show, in which colours, and in which panel.

const FIRST_SELECTED = 12;
const MOST_SHOWN = 60;
const POLL_SECONDS = 2;

class Page {
  overview = null;
  selected = new Set();
  listed = [];
  shown = [];
  #seen = new Set();
  #colors = new Map();
  #table = new Table(byId("runs"));
  #turn = 0;

  constructor(source) {
    this.source = source;
    this.panels = [CurvesPanel, ConfigPanel, ImagesPanel, ClientsPanel, SystemPanel, EventsPanel, TimePanel].map((Panel) => new Panel(this));
    this.wanted = this.panel = this.panels[0];
    const update = () => this.overview && this.update();
    byId("run-filter").addEventListener("input", update);
    byId("chart-controls").addEventListener("input", update);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", update);
    byId("theme").addEventListener("click", () => {
      document.documentElement.dataset.theme = isDark() ? "light" : "dark";
      update();
    });
    document.addEventListener("mouseover", (event) => this.panel.grid?.emphasise(event.target.closest("[data-run]")?.dataset.run));
    byId("reset-zoom").addEventListener("click", () => {
      this.panel.grid.resetZoom();
      update();
    });
  }

  get options() {
    return {
      filter: byId("name-filter").value,
      axis: document.querySelector("#axis :checked").value,
      smoothing: byId("smoothing").valueAsNumber,
      log: byId("log").checked,
      clip: byId("clip").checked,
      seeds: byId("seeds").checked,
    };
  }

  /** Reads the runs, and again every few seconds if they are live. */
  async follow() {
    const began = performance.now();
    const say = (text, kind) => {
      if (byId("freshness").textContent !== text) Object.assign(byId("freshness"), { textContent: text, className: `muted ${kind}` });
    };
    try {
      if (!this.overview || !document.hidden) await this.#take(await this.source.overview());
      if (this.source.live) say("● live", "live");
      else say(`as of ${format.date(this.source.data.written)}`, "");
    } catch (error) {
      this.failed = true;
      say(this.source.live ? `● not updating (${error.message}); trying again` : error.message, "lost");
    }
    // Slow answers mean a big folder or a busy machine, which training needs more than we do.
    const pause = Math.max(1000 * POLL_SECONDS, Math.min(30000, 3 * (performance.now() - began)));
    if (this.source.live) setTimeout(() => this.follow(), pause);
  }

  async #take(overview) {
    if (!this.failed && JSON.stringify(overview) === JSON.stringify(this.overview)) return;
    const fresh = overview.runs.filter((run) => run.detailed && !this.#seen.has(run.name));
    for (const run of fresh.toSorted((a, b) => b.started - a.started).slice(0, FIRST_SELECTED)) this.selected.add(run.name);
    for (const run of fresh) this.#seen.add(run.name);
    this.overview = overview;
    await this.update();
  }

  select(runs, on) {
    for (const run of runs) this.selected[on ? "add" : "delete"](run.name);
    this.update();
  }

  colorOf(run) {
    return this.shown.find((item) => item.run === run)?.color;
  }

  async update() {
    const turn = ++this.#turn;
    const { runs, shared } = this.overview;
    const listed = (this.listed = runs.filter(runFilter(byId("run-filter").value, shared)));
    const chosen = listed.filter((run) => this.selected.has(run.name));
    this.shown = this.#colored(chosen.slice(0, MOST_SHOWN));

    const running = runs.filter((run) => run.status === "running").length;
    byId("counts").textContent = format.count(runs.length, "run") + (running ? `, ${running} running` : "");
    byId("selection").textContent = (listed.length < runs.length ? `${format.whole(listed.length)} listed, ` : "") +
      `${format.whole(chosen.length)} selected${chosen.length > MOST_SHOWN ? `; the first ${MOST_SHOWN} are drawn` : ""}`;
    const attributes = ({ name }) => (this.selected.has(name) ? { "data-run": name } : { class: "off" });
    if (listed.length) this.#table.show(runColumns(this), listed, attributes);
    else fill(byId("runs"), empty(runs.length ? "No run matches the filter." : "No runs here yet. They will appear as they start."));

    const results = await Promise.allSettled(this.shown.map(async (item) => ({ ...item, details: await this.source.details(item.run) })));
    if (turn !== this.#turn) return;
    const loaded = results.flatMap((result) => result.value ?? []);
    const unread = results.flatMap(({ reason }, i) => (reason ? [{ name: this.shown[i].run.name, message: reason.message }] : []));
    this.failed = unread.length > 0;
    this.#showProblems(loaded, unread);
    this.#showPanel(loaded);
  }

  /** A run or group keeps its colour for as long as it is on show. A newcomer gets the least used. */
  #colored(runs) {
    const groupOf = (run) => (this.options.seeds && run.group !== null ? this.overview.groups[run.group] : null);
    const keyOf = (run) => (groupOf(run) ? `group ${groupOf(run).id}` : `run ${run.name}`);
    const keys = new Set(runs.map(keyOf));
    for (const key of this.#colors.keys()) if (!keys.has(key)) this.#colors.delete(key);
    const leastUsed = () => {
      const uses = PALETTE.light.map((_, index) => [...this.#colors.values()].filter((used) => used === index).length);
      return uses.indexOf(Math.min(...uses));
    };
    return runs.map((run) => ({ run, group: groupOf(run), color: paletteColor(kept(this.#colors, keyOf(run), leastUsed)) }));
  }

  #showProblems(loaded, unread) {
    const of = (field) => loaded.flatMap(({ run, details }) => details[field].map((message) => ({ name: run.name, message })));
    const problems = [...this.overview.problems, ...unread, ...of("problems")];
    const omissions = [...this.overview.omissions.map((message) => ({ message })), ...of("omissions")];
    const signature = JSON.stringify([problems, omissions]);
    if (signature === this.notices) return; // or a live update would fold what the user has opened
    this.notices = signature;
    const notice = (summary, items, open) => items.length > 0 && el("details", { class: "notice", open },
      el("summary", {}, summary),
      el("ul", {}, items.map(({ name, message }) => el("li", {}, name ? el("b", {}, `${name}: `) : null, message))));
    const damaged = new Set(problems.map((problem) => problem.name));
    fill(byId("problems"),
      notice(`${format.count(damaged.size, "run")} could not be read in full`, problems, problems.length <= 3),
      notice("Some data is left out to keep this page small", omissions, false));
  }

  #showPanel(loaded) {
    const offered = this.panels.filter((panel) => panel.applies(loaded));
    const panel = (this.panel = offered.includes(this.wanted) ? this.wanted : offered[0]);
    const open = async (next) => {
      this.wanted = next;
      byId("tooltip").hidden = true;
      await this.update();
      byId("tabs").querySelector("[aria-selected=true]").focus({ preventScroll: true });
    };
    const move = (event) => {
      const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      const tabs = [...byId("tabs").children];
      if (step) tabs.at((tabs.indexOf(event.target) + step) % tabs.length).click();
    };
    fill(byId("tabs"), offered.map((each) => el("button", {
      type: "button", role: "tab", "aria-selected": String(each === panel), tabindex: each === panel ? 0 : -1,
      "data-focus": each.title, click: () => open(each), keydown: move,
    }, each.title)));

    byId("chart-controls").hidden = !panel.grid;
    byId("axis").hidden = Boolean(panel.fixedAxis);
    byId("seeds-control").hidden = !this.overview.groups.length || panel instanceof ClientsPanel;
    byId("panel").ariaLabel = panel.title;
    arrange(byId("panel"), loaded.length ? panel.node : this.overview.runs.length > 0 && empty("Select runs in the table to see them here."));
    if (loaded.length) panel.update(loaded);
    byId("reset-zoom").disabled = !panel.grid?.zoomed;
  }
}

const embedded = JSON.parse(byId("data").textContent);
const page = new Page(embedded ? new FileSource(embedded) : new LiveSource());
page.follow();
