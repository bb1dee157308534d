"use strict";
// The language of the filter box: words and conditions, joined by spaces, `or` and brackets.
// A minus in front of any of them excludes what it matches.

/** Its message tells the user what is wrong with the filter. */
class FilterError extends Error {}

/** @typedef {(run: Run) => boolean} Test */

/** @param {string} text */
const unquoted = (text) => text.replace(/^(["'])(.*)\1$/, "$2");

/** What a lower-case value means, so that `1e-3` equals `0.001`, and `[1,2]` equals `[1, 2]`. @param {string} text */
function meaning(text) {
  if (text.startsWith("[")) return text.replaceAll(" ", "");
  return text === "none" ? "null" : asValue(text.replace(/^([-+]?)inf(inity)?$/, "$1Infinity")) ?? text;
}

/**
 * As in `tracker ls --where`. A value in quotes is text, and equals only the same text.
 * @param {string} value @param {string} operator @param {string} written
 */
function satisfies(value, operator, written) {
  const [text, wanted] = [unquoted(value), unquoted(written)];
  if (operator === "~") return text.includes(wanted);
  const [a, b] = [meaning(text), wanted === written ? meaning(wanted) : wanted];
  if (!"<>".includes(operator[0])) return (text === value ? a === b : text === wanted) === (operator !== "!=");
  const [left, right] = typeof b === "string" && text !== value ? [text, wanted] : [a, b];
  return typeof left === typeof right && Boolean({ "<": left < right, "<=": left <= right, ">": left > right, ">=": left >= right }[operator]);
}

/** @param {string} term @param {Fields} fields @returns {Test} */
function termTest(term, fields) {
  const [, key, operator, value] = term.match(/^("[^"]*"|'[^']*'|[^<>=!~"']+)([=!<>]=|[=<>~])(.*)$/) ?? [];
  if (!key) {
    return (run) => [run.name, run.status, ...chosenTags(run).flat(), ...Object.values(run.config)]
      .join(" ").toLowerCase().includes(unquoted(term));
  }
  const found = fields.find(unquoted(key));
  if (!found.length) {
    // Runs are often named after their settings, as in lr=0.1.
    if (fields.overview.runs.some((run) => run.name.toLowerCase().includes(term))) return (run) => run.name.toLowerCase().includes(term);
    throw new FilterError(unknownName(unquoted(key), fields.keys));
  }
  if (!value) return () => true; // it is still being typed
  let written = value;
  if (found[0].word === format.date) {
    written = String(new Date(value.includes("t") ? value.toUpperCase() : `${value}T00:00`).getTime() / 1000);
    if (written === "NaN") throw new FilterError(`Compare ${key} with a time such as 2030-01-31 or 2030-01-31T14:00.`);
  }
  if ("<>".includes(operator[0]) && typeof meaning(unquoted(written)) !== "number") {
    const values = fields.overview.runs.flatMap((run) => found.flatMap((field) => field.value(run) ?? []));
    if (values.length && values.every((each) => typeof each === "number")) throw new FilterError(`Compare ${key} with a number, which “${unquoted(value)}” is not.`);
  }
  return (run) => {
    const texts = found.flatMap((field) => field.text(run)?.toLowerCase() ?? []);
    return texts.length ? texts.some((text) => satisfies(text, operator, written)) : operator === "!=";
  };
}

/** Throws a `FilterError` for a key that no run has. @param {string} text @param {Fields} fields @returns {Test} */
function runFilter(text, fields) {
  const spaced = text.toLowerCase().replace(/("[^"]*"|'[^']*')|\s*([=!<>]=|[=<>~])\s*/g, "$1$2");
  /** @type {string[]} */
  const tokens = spaced.match(/[()]|\|+|(?:"[^"]*"|'[^']*'|\[[^\]]*\]|[^\s()|])+/g) ?? [];

  /** @param {string} token @returns {Test} */
  const operand = (token) => {
    if (token === "(") return alternatives();
    if (token[0] !== "-") return termTest(token, fields);
    const rest = token.slice(1) || (tokens[0] === "(" && tokens.shift());
    if (!rest) return () => true; // it is still being typed
    const excluded = rest === "(" ? alternatives() : termTest(rest, fields);
    return (run) => !excluded(run);
  };

  /** Reads up to the closing bracket, or the end. @returns {Test} */
  const alternatives = () => {
    /** @type {Test[][]} */
    const options = [[]];
    for (let token = tokens.shift(); token && token !== ")"; token = tokens.shift()) {
      if (token === "or" || token[0] === "|") options.push([]);
      else if (token !== "and") options[options.length - 1].push(operand(token));
    }
    const written = options.filter((tests) => tests.length);
    return (run) => !written.length || written.some((tests) => tests.every((test) => test(run)));
  };
  const test = alternatives();
  if (tokens.length) throw new FilterError("The filter closes a bracket that it has not opened.");
  return test;
}
