"use strict";
// Where the data comes from: this file itself, or the server of `tracker ui`.

const TICKS_PER_SECOND = 10000;
const KEPT_ANSWERS = 5000;
/** A server refuses a very long address, so a request names curves with this many characters at most. */
const LONGEST_REQUEST = 12000;

/** The whole steps around a range, as text. @param {Span} range */
const wholeSteps = ([low, high]) => [BigInt(Math.floor(low)), BigInt(Math.ceil(high))].map(String);

/** @param {string} text */
function bytesOf(text) {
  const binary = atob(text);
  const bytes = new Uint8Array(binary.length);
  for (let i = 0; i < binary.length; i++) bytes[i] = binary.charCodeAt(i);
  return bytes;
}

/** @param {string} text @returns {Promise<any>} */
const unpacked = (text) => new Response(new Response(bytesOf(text)).body?.pipeThrough(new DecompressionStream("gzip"))).json();

/** @param {unknown} data */
async function repacked(data) {
  const stream = new Blob([JSON.stringify(data)]).stream().pipeThrough(new CompressionStream("gzip"));
  return btoa(Array.from(new Uint8Array(await new Response(stream).arrayBuffer()), (byte) => String.fromCharCode(byte)).join(""));
}

/** Leaves nothing in an overview that comes from other runs, not even a name.
 * @param {Overview} overview @param {Run[]} runs @param {Set<string>} metrics @returns {Overview} */
function overviewOf(overview, runs, metrics) {
  const names = new Set(runs.map((run) => run.name));
  const keys = new Set([...runs.flatMap((run) => Object.keys(run.config)), ...Object.keys(overview.shared)]);
  const groups = [...new Set(runs.flatMap((run) => run.group ?? []))];
  /** @param {string[]} list @param {Set<string>} known */
  const among = (list, known) => list.filter((each) => known.has(each));
  return {
    runs: runs.map((run) => ({ ...run, group: run.group === null ? null : groups.indexOf(run.group) })),
    keys: among(overview.keys, keys), seeds: among(overview.seeds, keys), shared: overview.shared,
    metrics: among(overview.metrics, metrics), columns: among(overview.columns, metrics), absent: among(overview.absent, metrics),
    groups: groups.map((group) => {
      const { id, label } = overview.groups[group];
      return { id, label: label.startsWith("like ") ? `like ${runs.find((run) => run.group === group)?.name}` : label };
    }),
    problems: overview.problems.filter(({ name }) => names.has(name)),
    omissions: [],
  };
}

/** Undoes `_column` of curves.py. @param {string} text */
function column(text) {
  const planes = atob(text);
  const length = planes.length / 8;
  const bytes = new Uint8Array(planes.length);
  for (let plane = 0; plane < 8; plane++) {
    for (let i = 0; i < length; i++) bytes[8 * i + plane] = planes.charCodeAt(plane * length + i);
  }
  return new Float64Array(bytes.buffer);
}

/** @param {PackedCurve} packed @returns {Curve} */
function curveOf({ total, steps, times, values, counts, means }) {
  return {
    total,
    steps: d3.cumsum(column(steps)),
    times: d3.cumsum(column(times)).map((ticks) => ticks / TICKS_PER_SECOND),
    values: column(values),
    counts: counts ? column(counts) : null,
    means: means ? column(means) : null,
  };
}

/** @implements {Source} */
class FileSource {
  live = false;
  /** @type {Map<string, Promise<PackedRun>>} */
  #runs = new Map();
  /** @type {WeakMap<PackedCurve, Curve>} */
  #curves = new WeakMap();

  /** @param {Embedded} data */
  constructor(data) {
    this.data = data;
    this.packed = new Map(data.packed);
  }

  /** @returns {Promise<Overview>} */
  overview() {
    return unpacked(this.data.overview);
  }

  /** @param {Run} run */
  async details(run) {
    return (await this.#unpack(run)).details;
  }

  /** @param {Run} run */
  async extras(run) {
    return (await this.#unpack(run)).extras;
  }

  /** @param {CurveKey[][]} sets */
  curves(sets) {
    return sets.map((set) => Promise.all(set.map(async ([run, id]) => {
      const packed = (await this.#unpack(run)).curves[id];
      return kept(this.#curves, packed, () => curveOf(packed));
    })));
  }

  /** @param {Run} run @param {string} id @returns {Promise<string>} */
  address(run, id) {
    return this.contents(run, id);
  }

  /** @param {Run} run @param {string} id @returns {Promise<any>} */
  async contents(run, id) {
    return (await this.#unpack(run)).attachments[id];
  }

  require() {
    return false;
  }

  /** @param {string} view @param {Run[]} runs */
  async copy(view, runs) {
    const details = await Promise.all(runs.map((run) => this.details(run)));
    const metrics = new Set([...details.flatMap((each) => each.metrics.map(({ name }) => name)), ...runs.flatMap((run) => Object.keys(run.metrics))]);
    const data = JSON.stringify({
      overview: await repacked(overviewOf(await this.overview(), runs, metrics)),
      packed: runs.map(({ name }) => [name, this.packed.get(name)]),
      written: this.data.written,
    }).replaceAll("<", "\\u003c");
    savedView(PRISTINE).content = view;
    // Only the scripts that had been parsed are in the pristine copy. The end tag is split, or it would end this script.
    const text = (/** @type {Element} */ node) => (node.id === "data" ? `<script id="data" type="application/json">${data}<${"/"}script>` : node.outerHTML);
    const [head, body] = [...PRISTINE.children];
    const parts = [...[...body.children].filter((node) => node.tagName !== "SCRIPT"), ...document.scripts].map(text);
    return new Blob(['<!doctype html><html lang="en">', text(head), "<body>", ...parts, "</body></html>"], { type: "text/html" });
  }

  /** @param {Run} run */
  #unpack(run) {
    return kept(this.#runs, run.name, () => unpacked(this.packed.get(run.name) ?? ""));
  }
}

/** @implements {Source} */
class LiveSource {
  live = true;
  /** @type {Overview | null} */
  #overview = null;
  /** @type {Set<string>} */
  #metrics = new Set();
  /** @type {Map<string, {stamp: string, answer: Promise<any>}>} */
  #answers = new Map();
  /** The runs that each route will be asked for next, in one request. @type {Map<string, {names: string[], answer: Promise<any>}>} */
  #batches = new Map();

  /** It returns the same object for as long as nothing changes. */
  async overview() {
    const answer = await this.#get("runs", [["known", this.#overview?.version ?? ""], ...this.#required()]);
    this.#overview = (await answer.json()) ?? this.#overview;
    return /** @type {Overview} */ (this.#overview);
  }

  /** @param {Run} run @returns {Promise<Details>} */
  details(run) {
    return this.#cached(`details ${run.name}`, `${run.version}`, () => this.#batched("details", run));
  }

  /** @param {Run} run @returns {Promise<Extras>} */
  extras(run) {
    return this.#cached(`extras ${run.name}`, `${run.version}`, () => this.#batched("extras", run));
  }

  /** @param {CurveKey[][]} sets @param {Span} [steps] @returns {Promise<Curve[]>[]} */
  curves(sets, steps, whole = false) {
    const window = steps ? d3.zip(["from", "to"], wholeSteps(steps)) : [];
    if (whole) window.push(["whole", ""]);
    const newBatch = () => {
      /** @type {string[]} */
      const names = [];
      const answer = Promise.resolve().then(async () => names.length && (await this.#get("curves", [["sets", `[${names}]`], ...window])).json());
      return { names, answer, length: 0 };
    };
    let batch = newBatch();
    return sets.map((set) => {
      const names = JSON.stringify(set.map(([run, id]) => [run.name, id]));
      const ask = async () => {
        if (batch.length > LONGEST_REQUEST) batch = newBatch();
        batch.length += names.length;
        const place = batch.names.push(names) - 1;
        return LiveSource.#value((await batch.answer)[place]).map(curveOf);
      };
      const look = !steps ? "far" : steps[0] === steps[1] ? "step" : "close";
      return whole ? ask() : this.#cached(`${look} ${names}`, `${set.map(([run]) => run.version)} ${window}`, ask);
    });
  }

  /** @param {Run} run @param {string} id */
  async address(run, id, route = "attachment") {
    return LiveSource.#address(route, [["run", run.name], ["id", id]]);
  }

  /** @param {Run} run @param {string} id @param {Span[]} windows */
  contents(run, id, windows = []) {
    const focus = JSON.stringify(windows.map(wholeSteps));
    return this.#cached(`${id} ${windows.length} ${run.name}`, `${run.version} ${focus}`, async () =>
      (await this.#get("attachment", [["run", run.name], ["id", id], ["focus", focus]])).json());
  }

  /** @param {string} metric */
  require(metric) {
    this.#metrics.add(metric);
    return true;
  }

  /** @param {string} view @param {Run[]} runs @param {Focus[]} seen */
  async copy(view, runs, seen) {
    const byRun = d3.rollup(seen, (looks) => looks.flatMap((look) => look[2].map(wholeSteps)), ([run]) => run.name, ([, id]) => id);
    const focus = Object.fromEntries([...byRun].map(([name, byId]) => [name, Object.fromEntries(byId)]));
    const body = JSON.stringify({ view, runs: runs.map((run) => run.name), metrics: [...this.#metrics], focus });
    return (await this.#get("report", [], { method: "POST", body })).blob();
  }

  #required() {
    return [...this.#metrics].map((name) => ["metric", name]);
  }

  /** Each slot remembers its latest answer, for as long as the stamp stays as it is.
   * @param {string} slot @param {string} stamp @param {() => Promise<any>} ask */
  #cached(slot, stamp, ask) {
    let entry = this.#answers.get(slot);
    if (entry?.stamp !== stamp) {
      entry = { stamp, answer: ask() };
      entry.answer.catch(() => this.#answers.delete(slot));
    }
    this.#answers.delete(slot); // so that the least recently used comes first
    this.#answers.set(slot, entry);
    if (this.#answers.size > KEPT_ANSWERS) this.#answers.delete(this.#answers.keys().next().value ?? "");
    return entry.answer;
  }

  /** @param {string} route @param {Run} run */
  async #batched(route, run) {
    const batch = kept(this.#batches, route, () => {
      /** @type {string[]} */
      const names = [];
      const answer = Promise.resolve().then(async () => {
        this.#batches.delete(route);
        return (await this.#get(route, names.map((name) => ["run", name]))).json();
      });
      return { names, answer };
    });
    const place = batch.names.push(run.name) - 1;
    return LiveSource.#value((await batch.answer)[place]);
  }

  /** @param {{value?: any, error?: string}} result */
  static #value({ value, error }) {
    if (error) throw new Error(error);
    return value;
  }

  /** @param {string} route @param {string[][]} query */
  static #address(route, query) {
    const token = new URLSearchParams(location.search).get("token") ?? "";
    return `api/${route}?${new URLSearchParams([...query, ["token", token]])}`;
  }

  /** @param {string} route @param {string[][]} query @param {RequestInit} [options] */
  async #get(route, query, options) {
    const response = await fetch(LiveSource.#address(route, query), options);
    if (!response.ok) throw new Error(await response.text());
    return response;
  }
}
