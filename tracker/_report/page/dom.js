"use strict";
// Building elements. A run's text enters the page only as text nodes and attribute values, never
// as markup.

/** The page before any script has changed it, from which a copy is saved. */
const PRISTINE = /** @type {HTMLElement} */ (document.documentElement.cloneNode(true));

/** @param {string} id */
const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));
/** @param {string} id */
const inputById = (id) => /** @type {HTMLInputElement} */ (byId(id));

/**
 * Functions become listeners, and `color` becomes the CSS variable of that name.
 * @template {HTMLElement | SVGElement} E
 * @param {E} node @param {Attributes} attributes @param {Child[]} children
 */
function equipped(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value == null || value === false) continue;
    if (typeof value === "function") node.addEventListener(name, value);
    else if (name === "color") node.style.setProperty("--color", String(value));
    else node.setAttribute(name, value === true ? "" : String(value));
  }
  for (const child of present(children)) node.append(child);
  return node;
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag @param {Attributes} attributes @param {Child[]} children
 */
const el = (tag, attributes = {}, ...children) => equipped(document.createElement(tag), attributes, children);

/**
 * @template {keyof SVGElementTagNameMap} Tag
 * @param {Tag} tag @param {Attributes} attributes @param {Child[]} children
 */
const svg = (tag, attributes = {}, ...children) =>
  equipped(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** @param {Child[]} children @param {Node[]} nodes */
function present(children, nodes = []) {
  for (const child of children) {
    if (Array.isArray(child)) present(child, nodes);
    else if (child instanceof Node) nodes.push(child);
    else if (child != null && child !== false) nodes.push(document.createTextNode(String(child)));
  }
  return nodes;
}

/**
 * Gives a node new children, keeping the old ones that look the same, so that a live update cannot
 * take a button away in the middle of a click. A kept node keeps its listeners, so they must not
 * rely on anything that it does not show. What was unfolded stays so. Focus follows `data-focus`.
 * @param {Element} node @param {Child[]} children
 */
function fill(node, ...children) {
  const focus = node.contains(document.activeElement) && document.activeElement?.getAttribute("data-focus");
  patch(node, present(children));
  const again = focus && node.querySelector(`[data-focus="${CSS.escape(focus)}"]`);
  if (again instanceof HTMLElement) again.focus({ preventScroll: true });
}

/** @param {Node} node @param {Node[]} wanted */
function patch(node, wanted) {
  const old = [...node.childNodes];
  wanted.forEach((child, i) => {
    const earlier = old[i];
    if (child instanceof HTMLDetailsElement && earlier instanceof HTMLDetailsElement) child.open = earlier.open;
    if (child instanceof HTMLTableRowElement && earlier instanceof HTMLTableRowElement) earlier.className = child.className ||= "";
    if (!old[i]) node.appendChild(child);
    else if (child.isEqualNode(old[i])) return;
    else if (child.cloneNode().isEqualNode(old[i].cloneNode())) patch(old[i], [...child.childNodes]);
    else old[i].replaceWith(child);
  });
  for (const extra of old.slice(wanted.length)) extra.remove();
}

/**
 * Like `fill` for nodes that last: those that stay are not moved, so a drag in them goes on.
 * @param {Element} node @param {Child[]} children
 */
function arrange(node, ...children) {
  const wanted = present(children);
  for (const child of [...node.childNodes]) if (!wanted.includes(child)) child.remove();
  wanted.forEach((child, i) => {
    if (node.childNodes[i] !== child) node.insertBefore(child, node.childNodes[i] ?? null);
  });
}

/**
 * The value that a map keeps for a key, made on first use.
 * @template K, V
 * @param {{has(key: K): boolean, get(key: K): V | undefined, set(key: K, value: V): unknown}} map
 * @param {K} key @param {() => NoInfer<V>} make
 */
function kept(map, key, make) {
  if (!map.has(key)) map.set(key, make());
  return /** @type {V} */ (map.get(key));
}

/**
 * An object's own property of that name: a config key may well be called "constructor".
 * @template V
 * @param {Record<string, V>} object @param {string} key
 */
const own = (object, key) => (Object.hasOwn(object, key) ? object[key] : undefined);

/** @param {unknown} error */
const reasonOf = (error) => (error instanceof Error ? error.message : String(error));
/** @param {string} text */
const badge = (text, kind = "") => el("span", { class: `badge ${kind}` }, text);
/** @param {Child[]} text */
const empty = (...text) => el("p", { class: "empty" }, text);
/** @param {Child[]} text */
const muted = (...text) => el("span", { class: "muted" }, text);
/** @param {Child} label @param {() => unknown} click @param {Attributes} attributes */
const button = (label, click, attributes = {}) => el("button", { type: "button", click: () => click(), ...attributes }, label);

/** A command that is ready to copy. The clipboard's newer API is not there over plain HTTP. @param {string} text */
const commandBox = (text) => el("div", { class: "command" }, el("code", {}, text), el("button", {
  type: "button",
  click: (/** @type {{currentTarget: HTMLElement}} */ { currentTarget }) => {
    getSelection()?.selectAllChildren(currentTarget.previousSibling ?? currentTarget);
    document.execCommand("copy");
  },
}, "Copy"));

/** A card with a heading. @param {string} title @param {Child[]} children */
const section = (title, ...children) => el("section", { class: "card", "aria-label": title }, el("div", { class: "controls" }, el("h3", {}, title)), children);

const NAME_ORDER = new Intl.Collator("en", { numeric: true });
/** A collator reads 0.01 and 0.001 as the same two whole numbers, unless they are equally long. @param {string} name */
const evenFractions = (name) => (name.includes("0.") ? name.replace(/(?<![\d.])0\.\d+/g, (number) => number.padEnd(20, "0")) : name);
/** @param {string} a @param {string} b */
const byName = (a, b) => (a === b ? 0 : NAME_ORDER.compare(evenFractions(a), evenFractions(b)));

/** @param {Blob} contents @param {string} name @param {string} extension */
function download(contents, name, extension) {
  const href = URL.createObjectURL(contents);
  el("a", { href, download: `${name.replace(/[^\p{L}\p{N}_=-]+/gu, "-").slice(0, 100)}.${extension}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}

/** A box that chooses one of what may be thousands of names. It offers those that match so far. */
class Picker {
  static #made = 0;
  /** @type {() => string[]} */
  names = () => [];
  #chosen = "";
  #list = el("datalist", { id: `choices-${++Picker.#made}` });

  /** @param {string} label @param {(name: string) => unknown} pick */
  constructor(label, pick, placeholder = label) {
    this.pick = pick;
    this.input = el("input", {
      type: "text", list: this.#list.id, "aria-label": label, placeholder, spellcheck: "false", autocapitalize: "off",
      // A list offers only what matches the box, so the present choice makes way.
      focus: () => { this.input.value = ""; this.#offer(); },
      input: () => this.#offer(),
      change: () => this.#choose(),
      keydown: (/** @type {KeyboardEvent} */ event) => {
        if (event.key !== "Escape") return;
        this.input.value = ""; // or leaving the box would choose what was typed
        this.input.blur();
      },
      blur: () => { this.input.value = this.#chosen; },
    });
    this.node = el("span", { class: "picker" }, this.input, this.#list);
  }

  /** @param {string} name */
  show(name) {
    this.#chosen = name;
    if (document.activeElement !== this.input) this.input.value = name;
  }

  #matches() {
    const typed = this.input.value.trim().toLowerCase();
    return this.names().filter((name) => name.toLowerCase().includes(typed));
  }

  #offer() {
    this.input.setCustomValidity("");
    fill(this.#list, this.#matches().slice(0, 100).map((value) => el("option", { value })));
  }

  #choose() {
    const typed = this.input.value.trim();
    if (!typed) return;
    const matches = this.#matches();
    const name = matches.find((each) => each === typed) ?? matches.find((each) => each.endsWith(`.${typed}`)) ?? matches[0];
    if (name === undefined) {
      this.input.setCustomValidity(unknownName(typed, this.names()));
      this.input.reportValidity();
    } else {
      this.pick(name);
      this.input.blur();
    }
  }
}
