// What came of an undo. Its run succeeds once it has been through all the effects, so only they can say how it went.

import { h } from "./dom.js";
import { effectRow, standing } from "./effects.js";
import { count, plural } from "./format.js";
import { badge, prose } from "./values.js";

const MOST_ROWS = 200;

/** A tone and a few words. `effects` are those of the run that is undone, or null until they have been read. */
function verdict({ ending }, effects) {
  if (ending !== "success" || !effects) return null;
  const left = standing(effects);
  if (!effects.length) return ["calm", "nothing to undo"];
  if (!left.length) return ["good", "all undone"];
  if (left.some((effect) => effect.state === "undo_failed")) return ["bad", "undo failed"];
  return ["wary", left.length === effects.length ? "nothing undone" : "partly undone"];
}

export function undoBadge(status, effects) {
  const [tone, words] = verdict(status, effects) ?? [];
  if (tone) return h(`span.badge.${tone}`, words);
  return badge(status.ending === "success" ? "ended" : (status.ending ?? status.state));
}

export function undoPanel({ status, result }, effects, runId) {
  const [tone] = verdict(status, effects) ?? [result.error ? "bad" : "calm"];
  return h(
    `section.result.${tone}`,
    { "aria-label": "Result" },
    h("header", h("h2", "What still stands"), undoBadge(status, effects)),
    result.error && prose(`This undo didn't finish. ${result.error.message}`),
    effects
      ? whatStands(effects, runId)
      : [h("p.muted", "The effects haven't been read yet."), result.warnings.map((text) => prose(text))],
  );
}

function whatStands(effects, runId) {
  const left = standing(effects);
  if (!effects.length) return h("p", "The run had no effects.");
  const mark = ({ state }) => (state === "done" ? h("span.badge.wary", "stands") : badge(state));
  const why = ({ state, detail }) =>
    state === "done" ? "No undo was called for it. A call whose tool has none stays as it is." : detail;
  return [
    h(
      "p",
      `${count(effects.length - left.length)} of ${plural(effects.length, "effect")} undone, in all attempts so far.`,
    ),
    left
      .slice(0, MOST_ROWS)
      .map((effect) => h("div.standing", effectRow(effect, runId, mark(effect)), prose(why(effect), "div.note.calm"))),
    left.length > MOST_ROWS && h("p.muted", `The list of effects has the other ${count(left.length - MOST_ROWS)}.`),
  ];
}
