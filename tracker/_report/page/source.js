"use strict";
// Where the data comes from: this file itself, or the server of `tracker ui`. Both give the shapes
// that overview.py, details.py and curves.py describe.

class FileSource {
  live = false;
  #unpacked = new Map();

  constructor(data) {
    this.data = data;
  }

  async overview() {
    return this.data.overview;
  }

  async details(run) {
    return (await this.#unpack(run)).details;
  }

  async curve(run, id) {
    return (await this.#unpack(run)).curves[id];
  }

  async imageUrl(run, path) {
    return (await this.#unpack(run)).images[path];
  }

  #unpack(run) {
    return kept(this.#unpacked, run.name, () => {
      const bytes = Uint8Array.from(atob(this.data.packed[run.name]), (char) => char.charCodeAt(0));
      return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
    });
  }
}

class LiveSource {
  live = true;
  #answers = new Map();

  overview() {
    return this.#get("api/runs");
  }

  details(run) {
    return this.#cached(run, "details", "api/run", {});
  }

  /** With `steps`, the curve has finer points between those two steps. */
  curve(run, id, steps) {
    const window = steps ? { from: Math.floor(steps[0]), to: Math.ceil(steps[1]) } : {};
    return this.#cached(run, `${steps ? "fine" : "whole"} ${id}`, "api/curve", { id, ...window });
  }

  async imageUrl(run, path) {
    return `api/image?${new URLSearchParams({ run: run.name, path })}`;
  }

  /** Each slot remembers its latest answer, for as long as the run's log stays as it is. */
  #cached(run, slot, route, query) {
    const url = `${route}?${new URLSearchParams({ run: run.name, version: run.version, ...query })}`;
    const slots = kept(this.#answers, run.name, () => new Map());
    if (slots.get(slot)?.url !== url) {
      const answer = this.#get(url);
      answer.catch(() => slots.delete(slot));
      slots.set(slot, { url, answer });
    }
    return slots.get(slot).answer;
  }

  async #get(url) {
    const response = await fetch(url);
    if (!response.ok) throw new Error(await response.text());
    return response.json();
  }
}
