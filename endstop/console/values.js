// Showing data so that what a person reads is what is there.

import { button, fill, h } from "./dom.js";
import { count } from "./format.js";
import { isObject, pretty } from "./json.js";

// Controls, direction marks, odd spaces and all else that draws nothing.
const HIDDEN = /((?:(?![ \n\t])[\p{Cc}\p{Cf}\p{Cs}\p{Z}\p{Default_Ignorable_Code_Point}\u2800]){1,64})/gu;
const LONG_TEXT = 4000;

const hex = (number) => number.toString(16).toUpperCase().padStart(4, "0");

/** The text, with each hidden character replaced by its code. */
export function revealed(text) {
  return text.split(HIDDEN).map((part, index) => {
    if (index % 2 === 0) return part;
    const codes = [...part].map((char) => `U+${hex(char.codePointAt(0))}`);
    return h("mark", { title: "An invisible character" }, codes.join(" "));
  });
}

/** JSON for a text box, where hidden characters can only be shown as escapes. */
export function editable(value) {
  const escape = (unit) => `\\u${hex(unit.charCodeAt(0))}`;
  return pretty(value).replace(HIDDEN, (found) => found.split("").map(escape).join(""));
}

/** All of a value: an object as a table of its fields, and anything else as it is. */
export function data(value) {
  if (!isObject(value) || !Object.keys(value).length) return h("div.data", scalar(value));
  const rows = Object.entries(value).map(([key, each]) => [h("dt", revealed(key)), h("dd", scalar(each))]);
  return h("dl.data", rows);
}

function scalar(value) {
  return typeof value === "string" ? h("bdi.string", revealed(value)) : h("span.literal", revealed(pretty(value)));
}

/** Text from a model, a tool or a person. The rest of a long one is a click away. */
export function prose(text, name = "div.prose") {
  const element = h(name, { dir: "auto" });
  if (text.length <= LONG_TEXT) return fill(element, text);
  const showAll = () => {
    fill(element, text).tabIndex = -1;
    element.focus({ preventScroll: true });
  };
  return fill(
    element,
    text.slice(0, LONG_TEXT),
    "… ",
    button(`Show all ${count(text.length)} characters`, showAll, "link"),
  );
}

export function labels(all) {
  return Object.entries(all ?? {}).map(([key, value]) => h("span.label", revealed(`${key}=${value}`)));
}

const TONES = {
  good: ["success", "ok", "done", "approved", "answered"],
  busy: ["running"],
  wary: [
    "needs_approval",
    "needs_input",
    "paused",
    "unknown",
    "outcome_unknown",
    "approval",
    "confirmation",
    "budget",
    "question",
    "unfinished",
  ],
  calm: ["idle", "waiting", "ended", "cancelled", "undone", "not_run", "withdrawn", "expired"],
};

/** Any word that isn't listed is an error's. */
export function toneOf(word) {
  return Object.keys(TONES).find((tone) => TONES[tone].includes(word)) ?? "bad";
}

/** A state, an ending or a status. */
export function badge(word) {
  return h(`span.badge.${toneOf(word)}`, word.replaceAll("_", " "));
}
