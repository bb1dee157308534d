"use strict";
// The fields of runs, which are the columns, the keys of filters and the axes of a sweep.

const STATISTICS = ["last", "min", "max"];
/** The goal of a sweep's trial whose function returned a number. It has no curve. */
const OBJECTIVE = "objective";

/** Config values arrive as text. Those that read as numbers sort and compare as numbers.
 * @param {string | undefined} text */
const asValue = (text) => (text?.trim() && !Number.isNaN(Number(text)) ? Number(text) : text);

/**
 * @param {string} key @param {string} title @param {Field["value"]} value @param {Partial<Field>} more
 * @returns {Field}
 */
const plainField = (key, title, value, more = {}) =>
  ({ key, title, kind: "", measured: false, value, text: (run) => value(run)?.toString(), ...more });

/** Nearly every run has git's tags, which would crowd out those that the user gave. @param {Run} run */
const chosenTags = (run) => Object.entries(run.tags).filter(([key]) => !key.startsWith("git."));

const BASIC_FIELDS = [
  plainField("run", "Run", (run) => run.name),
  plainField("id", "Id", (run) => run.id),
  plainField("status", "Status", (run) => run.status),
  plainField("reason", "Why it ended", (run) => run.reason.split("\n")[0] || undefined),
  plainField("parent", "Parent", (run) => run.parent?.name),
  plainField("best", "goal", ({ best }) => (best ? Number(best.value) : undefined), { kind: "best", measured: true }),
  plainField("best_step", "Best step", (run) => run.best?.step, { measured: true, word: format.whole }),
  plainField("goal", "Goal", (run) => run.best?.name),
  plainField("step", "Steps", (run) => run.step, { measured: true, word: format.whole }),
  plainField("epoch", "Epochs", (run) => run.epoch, { measured: true }),
  plainField("attempts", "Attempts", (run) => run.attempts, { measured: true }),
  plainField("seconds", "Time", (run) => Number(run.seconds), { measured: true, word: (seconds) => format.duration(seconds) }),
  plainField("started", "Started", (run) => run.started ?? undefined, { word: format.date }),
  plainField("updated", "Updated", (run) => run.updated ?? undefined, { word: format.date }),
  plainField("tags", "Tags", (run) => chosenTags(run).map(([key, value]) => (value ? `${key}=${value}` : key)).join(" ") || undefined),
];
const FIELD_ALIASES = new Map([["name", "run"], ["time", "seconds"]]);

/** All the fields of an overview's runs. There may be many thousands, so each is made on first use. */
class Fields {
  /** @type {Map<string, Field | undefined>} */
  #made = new Map(BASIC_FIELDS.map((field) => [field.key, field]));
  /** @type {string[] | undefined} */
  #lower;

  /** `lack` is told of a metric whose values the rows do not hold.
   * @param {Overview} overview @param {(metric: string) => void} lack */
  constructor(overview, lack) {
    const { runs, shared, metrics, absent } = overview;
    this.overview = overview;
    this.lack = lack;
    this.metrics = [...metrics, ...absent];
    this.absent = new Set(absent);
    this.differing = [...new Set(runs.flatMap((run) => Object.keys(run.config)))];
    this.keys = [
      ...[...this.differing, ...Object.keys(shared)].map((key) => `config.${key}`),
      ...[...new Set(runs.flatMap((run) => Object.keys(run.tags)))].map((key) => `tag.${key}`),
      ...new Set(runs.flatMap(({ best }) => (best?.name === OBJECTIVE && !metrics.includes(OBJECTIVE) ? `${best.mode}.${OBJECTIVE}` : []))),
      ...this.metrics.flatMap((name) => STATISTICS.map((statistic) => `${statistic}.${name}`)),
      ...this.#made.keys(),
    ];
    this.known = new Set(this.keys);
  }

  /** @param {string} key */
  get(key) {
    const field = kept(this.#made, key, () => (this.known.has(key) ? this.#make(key) : undefined));
    if (field && STATISTICS.includes(field.kind) && this.absent.has(field.title)) this.lack(field.title);
    return field;
  }

  /**
   * The fields that a typed key may mean, in any case. As in `tracker ls`, a bare name is tried as a
   * config key, a tag and a metric's last value. Then it may be the end of a nested key.
   * @param {string} typed
   */
  find(typed) {
    const key = FIELD_ALIASES.get(typed) ?? typed;
    const lower = (this.#lower ??= this.keys.map((each) => each.toLowerCase()));
    /** @type {((each: string) => boolean)[]} */
    const tests = [
      ...["", "config.", "tag.", "last."].map((prefix) => prefix + key).map((whole) => (/** @type {string} */ each) => each === whole),
      (each) => each.startsWith("config.") && each.endsWith(`.${key}`),
    ];
    const test = tests.find((each) => lower.some(each));
    return this.keys.flatMap((each, i) => (test?.(lower[i]) && this.get(each)) || []);
  }

  /** The objective's value, or else the best value of the goal that most of these runs have, as a field. @param {Run[]} runs */
  goal(runs) {
    const returned = runs.find(({ best }) => best?.name === OBJECTIVE)?.best;
    if (returned) return this.get(`${returned.mode}.${OBJECTIVE}`);
    const counts = d3.rollup(runs.flatMap(({ best }) => (best ? `${best.mode}.${best.name}` : [])), (keys) => keys.length, (key) => key);
    return this.get(d3.greatest(counts, ([, count]) => count)?.[0] ?? "");
  }

  /** @param {string} key @returns {Field} */
  #make(key) {
    const [kind, title] = [key.slice(0, key.indexOf(".")), key.slice(key.indexOf(".") + 1)];
    if (kind === "config" || kind === "tag") {
      /** @param {Run} run */
      const written = (run) => (kind === "tag" ? own(run.tags, title) : own(run.config, title) ?? own(this.overview.shared, title));
      /** A tag is always text, which quotes show. @param {Run} run */
      const text = (run) => (kind === "tag" && written(run) !== undefined ? `"${written(run)}"` : written(run));
      return { key, kind, title, measured: false, value: (run) => asValue(written(run)), text };
    }
    const place = STATISTICS.indexOf(kind);
    return plainField(key, title, (run) => {
      if (title === OBJECTIVE && run.best?.name === title && run.best.mode === kind) return Number(run.best.value);
      const values = own(run.metrics, title);
      return values && Number(values[place]);
    }, { kind, measured: true });
  }
}

/** A result over the seeds that have it. One NaN makes the mean NaN, and so does a seed that diverged
 * after its best value, or else a setting would rank by its luck.
 * @param {Field} field @param {Setting} setting */
function spreadIn(field, { runs, notes }) {
  const isScore = notes !== null && (field.kind === "min" || field.kind === "max");
  return spreadOf(runs.map((run) => (isScore && run.diverged ? NaN : field.value(run))).filter((value) => typeof value === "number"));
}

/** A result's mean over the seeds, or else the value that they share. @param {Field} field @param {Setting} setting */
function valueIn(field, setting) {
  if (!field.measured) return field.value(setting.runs[0]);
  const { mean, n } = spreadIn(field, setting);
  return n ? mean : undefined;
}

/** The same in words, with the sd if there is one. @param {Field} field @param {Setting} setting */
function wordsIn(field, setting, word = field.word ?? format.number) {
  if (!field.measured) {
    return [...new Set(setting.runs.map((run) => {
      const value = field.value(run);
      return field.kind === "config" ? field.text(run) : typeof value === "number" && field.word ? word(value) : value;
    }))].filter((text) => text !== undefined).join(", ");
  }
  const { mean, sd, n } = spreadIn(field, setting);
  if (!n) return "";
  return word(mean, 4) + (Number.isNaN(sd) ? "" : ` ± ${word(sd, 3)}`) + (n < setting.runs.length ? ` (n = ${n})` : "");
}
