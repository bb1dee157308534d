"use strict";
// The controls in index.html. Each changes the view, and shows what the view holds.

const FLAGS = /** @type {const} */ (["log", "clip", "seeds", "branches"]);

class Controls {
  #axis = new Picker("Metric as the horizontal axis", (name) => this.#setAxis(`metric:${name}`), "or a metric");

  /** @param {Page} page */
  constructor(page) {
    this.page = page;
    byId("axis").append(this.#axis.node);
    /** @param {string} id @param {(input: HTMLInputElement) => unknown} changed */
    const onInput = (id, changed) => byId(id).addEventListener("input", (event) => changed(/** @type {HTMLInputElement} */ (event.target)));
    onInput("run-filter", ({ value }) => page.change({ filter: value }));
    onInput("rows", ({ value }) => page.change({ rows: value }));
    onInput("name-filter", ({ value }) => page.change({ charts: value }));
    onInput("axes", ({ value }) => this.#setAxis(value));
    onInput("smoothing", ({ valueAsNumber }) => page.change({ smoothing: valueAsNumber }));
    for (const id of FLAGS) onInput(id, ({ checked }) => page.change({ [id]: checked }));

    /** @param {string} id @param {() => unknown} clicked */
    const onClick = (id, clicked) => byId(id).addEventListener("click", clicked);
    onClick("theme", () => page.change({ theme: isDark() ? "light" : "dark" }));
    onClick("reset-zoom", () => page.change({ zoom: withEntry(page.view.zoom, page.panel.title, null), heights: new Map() }));
    onClick("clear-brushes", () => page.change({ brushes: new Map() }));
    onClick("reset-columns", () => page.change({ columns: null }));
    onClick("edit-columns", () => {
      byId("edit-columns").ariaExpanded = String(byId("columns").hidden);
      byId("columns").hidden = !byId("columns").hidden;
      if (!byId("columns").hidden) byId("column-picker").querySelector("input")?.focus();
    });
    onClick("save-page", () => this.#savePage());
  }

  update() {
    const { view, fields } = this.page;
    for (const [id, value] of [["run-filter", view.filter], ["name-filter", view.charts], ["smoothing", `${view.smoothing}`]]) {
      if (inputById(id).value !== value) inputById(id).value = value; // or the caret would jump
    }
    for (const id of FLAGS) inputById(id).checked = view[id];
    for (const [id, value] of [["rows", view.rows], ["axes", view.x]]) {
      for (const radio of byId(id).querySelectorAll("input")) radio.checked = radio.value === value;
    }
    this.#axis.names = () => fields?.metrics ?? [];
    this.#axis.show(view.x.startsWith("metric:") ? axisName(view.x) : "");
    byId("clear-brushes").hidden = !view.brushes.size;
    if (view.theme) document.documentElement.dataset.theme = view.theme;
    else delete document.documentElement.dataset.theme;
  }

  /** @param {Panel[]} offered @param {Panel} panel @param {Shown[]} shown */
  showTabs(offered, panel, shown) {
    const { view, fields } = this.page;
    /** @param {string} tab */
    const open = async (tab) => {
      tooltip.hide();
      await this.page.change({ tab });
      /** @type {HTMLElement | null} */ (byId("tabs").querySelector("[aria-selected=true]"))?.focus({ preventScroll: true });
    };
    /** @param {KeyboardEvent} event */
    const keydown = (event) => {
      const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      const tabs = [...byId("tabs").querySelectorAll("button")];
      if (step) tabs.at((tabs.findIndex((tab) => tab === event.target) + step) % tabs.length)?.click();
    };
    fill(byId("tabs"), offered.map(({ title }) => button(title, () => open(title), {
      role: "tab", "aria-selected": String(title === panel.title), tabindex: title === panel.title ? 0 : -1, "data-focus": title, keydown,
    })));
    const idle = [!fields?.overview.groups.length && "seeds", !view.branches && !shown.some(({ extras }) => extras?.branches.length) && "branches"];
    for (const control of byId("chart-controls").children) {
      const name = control.getAttribute("data-for") ?? "";
      control.toggleAttribute("hidden", !panel.controls?.includes(name) || idle.includes(name));
    }
    byId("reset-zoom").toggleAttribute("disabled", !view.zoom.has(panel.title) && !view.heights.size);
  }

  /** A zoom is in the units of its axis. @param {string} x */
  #setAxis(x) {
    this.page.change({ x, zoom: withEntry(this.page.view.zoom, "Curves", null), heights: new Map() });
  }

  async #savePage() {
    const { source, view, fields, choice, panels, styled, stepCard } = this.page;
    if (!choice?.chosen.length) return alert("Select the runs that the page should hold.");
    const { chosen } = choice;
    // What chose the runs may name the others, and has no work left to do.
    const others = new Set(fields?.overview.runs.map(({ name }) => name));
    for (const { name } of chosen) others.delete(name);
    /** A heat map has its run's name in its title. @param {string} title */
    const isHeld = (title) => !title.includes(" · ") || !others.has(title.slice(title.lastIndexOf(" · ") + 3));
    const saved = {
      ...view, filter: "", draw: "all", on: [], off: [], brushes: new Map(),
      large: view.large.filter(isHeld), heights: new Map([...view.heights].filter(([title]) => isHeld(title))),
      run: chosen.some(({ name }) => name === view.run) ? view.run : "",
      // A setting may be left with one run, which is then drawn under its own key.
      colors: new Map(styled.flatMap(({ run, setting }) => [setting.key, alone(run).key].map((key) => [key, view.colors.get(setting.key) ?? 0]))),
      columns: view.columns?.filter((key) => chosen.some((run) => fields?.get(key)?.text(run) !== undefined)) ?? null,
    };
    const control = byId("save-page");
    const label = control.textContent;
    Object.assign(control, { disabled: true, textContent: "Saving…" });
    try {
      download(await source.copy(encodeView(saved), chosen, [...panels.flatMap((panel) => panel.focus?.() ?? []), ...stepCard.focus()]), document.querySelector("h1")?.textContent ?? "runs", "html");
    } catch (error) {
      alert(`The page was not saved: ${reasonOf(error)}`);
    }
    Object.assign(control, { disabled: false, textContent: label });
  }
}
