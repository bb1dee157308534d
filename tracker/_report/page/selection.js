"use strict";
// Which runs are listed, which of those are drawn, and in which styles.

const OPENING_SETTINGS = 12;
const MOST_SHOWN = 60;
const MOST_NOTES = 4;

/** @type {WeakMap<Overview, Map<number | null, Run[]>>} */
const GROUP_MEMBERS = new WeakMap();

/** @param {Run} run @returns {Setting} */
const alone = (run) => ({ key: `run ${run.name}`, label: run.name, runs: [run], others: [], notes: null });

/** `missing` is the reason to give for a seed that is not among the runs.
 * @param {Run[]} runs @param {Overview} overview @param {boolean} grouped @returns {Setting[]} */
function settingsOf(runs, overview, grouped, missing = "filtered out") {
  if (!grouped) return runs.map(alone);
  const all = kept(GROUP_MEMBERS, overview, () => Map.groupBy(overview.runs, (run) => run.group));
  return [...Map.groupBy(runs, (run) => run.group ?? run).values()].flatMap((members) => {
    const [{ group }, counted] = [members[0], members.filter((run) => !run.left_out)];
    if (!counted.length) return members.map(alone);
    const notes = counted.filter((run) => run.diverged).map(({ name }) => `${name} diverged`);
    if (group === null) return { ...alone(members[0]), notes };
    const absent = (all.get(group) ?? []).filter((run) => !counted.includes(run));
    const { id, label } = overview.groups[group];
    return {
      key: `group ${id}`, label: members.length > 1 ? label : members[0].name, runs: counted, others: members.filter((run) => run.left_out),
      notes: [...notes, ...absent.map((run) => `${run.name} is left out (${run.left_out || missing})`)],
    };
  });
}

/** What a chart says of its settings. @param {Setting[]} settings */
function notesOn(settings) {
  const notes = settings.flatMap((setting) => setting.notes ?? []);
  return notes.length > MOST_NOTES ? [...notes.slice(0, MOST_NOTES), `and ${notes.length - MOST_NOTES} more such runs`] : notes;
}

/** @param {Setting} setting */
const everyRunOf = ({ runs, others }) => [...runs, ...others];

/** @param {Setting} setting @param {View["brushes"]} brushes @param {Fields} fields */
function isBrushed(setting, brushes, fields) {
  return [...brushes].every(([key, allowed]) => {
    const field = fields.get(key);
    if (!field) return true;
    const [value, [low, high]] = [valueIn(field, setting), allowed];
    if (typeof low !== "number") return allowed.includes(categoryIn(field, setting));
    return typeof value === "number" && value >= low && value <= Number(high);
  });
}

/** @param {Field} field @param {Setting} setting */
const categoryIn = (field, setting) => wordsIn(field, { ...setting, runs: setting.runs.slice(0, 1) }) || "not set";

/** What a view makes of the runs. */
class Choice {
  problem = "";
  #signature = "";
  /** @type {Fields} */
  #fields;

  /** @param {View} view @param {Fields} fields */
  constructor(view, fields) {
    const { overview } = fields;
    [this.#signature, this.#fields] = [Choice.#signatureOf(view), fields];
    /** The runs that pass the filter. @type {Run[]} */
    this.filtered = [];
    try {
      this.filtered = view.filter.trim() ? overview.runs.filter(runFilter(view.filter, fields)) : overview.runs;
    } catch (error) {
      if (!(error instanceof FilterError)) throw error;
      this.problem = error.message;
    }
    const brushed = view.brushes.size > 0 && new Set(settingsOf(this.filtered, overview, view.seeds)
      .filter((setting) => isBrushed(setting, view.brushes, fields)).flatMap(everyRunOf));
    /** Those that the brushes of the sweep leave too. */
    this.listed = brushed ? this.filtered.filter((run) => brushed.has(run)) : this.filtered;

    const offered = this.listed.filter((run) => run.detailed);
    const narrowed = this.listed.length < overview.runs.length;
    const unasked = view.draw === "all" ? offered : view.draw === "none" ? [] : newestSettings(offered, overview, narrowed);
    this.selected = new Set([...unasked.map((run) => run.name), ...view.on]);
    for (const name of view.off) this.selected.delete(name);
    /** The listed runs that are ticked. */
    this.chosen = offered.filter((run) => this.selected.has(run.name));
    // A run that does not count in its group is drawn by itself.
    this.drawn = fitting(settingsOf(this.chosen, overview, view.seeds, "not selected").flatMap((setting) => [setting, ...setting.others.map(alone)]));
  }

  /** A zoom or another tab chooses the same runs, of which there may be thousands. @param {View} view @param {Fields} fields */
  isFor(view, fields) {
    return fields === this.#fields && Choice.#signatureOf(view) === this.#signature;
  }

  /** @param {View} view */
  static #signatureOf({ filter, seeds, brushes, draw, on, off }) {
    return JSON.stringify([filter, seeds, [...brushes], draw, on, off]);
  }
}

/** The runs to draw unasked. A setting comes with all its seeds or none.
 * @param {Run[]} runs @param {Overview} overview @param {boolean} narrowed */
function newestSettings(runs, overview, narrowed) {
  const newest = settingsOf(runs.toSorted((a, b) => (b.started ?? 0) - (a.started ?? 0)), overview, true);
  return fitting(narrowed ? newest : newest.slice(0, OPENING_SETTINGS)).flatMap(everyRunOf);
}

/** The first settings that have room on a chart. The very first always has. @param {Setting[]} settings */
function fitting(settings) {
  let count = 0;
  return settings.filter(({ runs }, i) => (count += runs.length) <= MOST_SHOWN || i === 0);
}

/**
 * A setting keeps its place in the palette for as long as it is on show, or takes that of one of
 * its runs. A newcomer gets the first that is free.
 * @param {Setting[]} settings @param {View["colors"]} earlier
 */
function colorsOf(settings, earlier) {
  /** @type {View["colors"]} */
  const colors = new Map();
  const used = new Set();
  for (const { key, runs } of settings) {
    const place = [key, ...runs.map((run) => alone(run).key)].map((each) => earlier.get(each)).find((each) => each !== undefined && !used.has(each));
    if (place === undefined) continue;
    colors.set(key, place);
    used.add(place);
  }
  const free = d3.range(settings.length).filter((place) => !used.has(place));
  return new Map(settings.map(({ key }) => [key, colors.get(key) ?? free.shift() ?? 0]));
}
