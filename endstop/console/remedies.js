// What can be done about a run or a turn that has ended: a retry, a fork or an undo.

import { may, me } from "./account.js";
import { randomId } from "./api.js";
import { ask } from "./dialog.js";
import { button, field, h } from "./dom.js";
import { effectLine, standing } from "./effects.js";
import { count } from "./format.js";
import { subjectHref } from "./relatives.js";
import { deliver, idOf } from "./sending.js";
import { badge } from "./values.js";

const MOST_LISTED = 8;
// In bytes, so that a fork's id is within the limit for any caller.
const LONGEST_STEM = 169;
const LIMITS = {
  max_llm_calls: { label: "Model calls", min: 1 },
  max_tool_calls: { label: "Tool calls", min: 1 },
  max_tokens: { label: "Tokens", min: 1 },
  max_cost_usd: { label: "Cost in dollars", min: 0, step: "any" },
  max_duration: { label: "Working time in seconds", min: 0, step: "any" },
  deadline: { label: "Deadline in seconds", min: 0, step: "any" },
};

export function remedies(subject, signal) {
  let known;
  /** Sends it, and goes to the run or the turn that comes of it, unless the person has left this page by then. */
  const begin =
    (kind, { run_id: run, message_id: turn }) =>
    async (body) => {
      const begun = await deliver({ kind, run, turn, body, id: body.id ?? idOf(run, { kind, turn }) });
      const address = subjectHref({ run_id: begun.undo_id ?? begun.id, message_id: begun.message });
      if (address === location.hash) throw new Error("Nothing is left whose undo has never been called.");
      if (!signal.aborted) location.hash = address;
    };
  // An undo's own page knows of no later attempt. If there is one, the server answers with that.
  const nextAttempt = () =>
    known.undoable === subject
      ? known.relatives.undos.length + 1
      : Number(subject.run_id.match(/-(\d+)$/)?.[1] ?? 1) + 1;
  const all = {
    retry: button("Retry…", () => askRetry(subject, known.detail, begin("retry", subject))),
    fork: button("Fork…", () => askFork(subject, known.detail, known.relatives, begin("fork", subject))),
    undo: button("Undo…", () => askUndo(known.undoable, known.effects, nextAttempt(), begin("undo", known.undoable))),
  };
  const element = h("div.buttons.controls.remedies", Object.values(all));
  for (const each of element.children) each.hidden = true;

  /**
   * `effects` are those of `undoable`, which on an undo's page is the run that it undoes.
   * They and `relatives` are null while they aren't known.
   */
  function show(latest) {
    const { detail, relatives, undoable, effects } = (known = latest);
    const { summary, status } = detail;
    const isOver = may("control") && status.state === "ended" && summary.kind !== "conversation";
    const canRestart = isOver && may("start") && !summary.parent_id && summary.kind !== "undo";
    // A retry takes over the effects of what it retries, and is then the one to retry or undo.
    const isLatest = !relatives?.retry;
    const applies = {
      retry: canRestart && isLatest && (status.ending !== "success" || Boolean(detail.result?.cut_short)),
      fork: canRestart && relatives?.last_step > 0,
      undo: isOver && relatives && isLatest && undoable && (!effects || standing(effects).length > 0),
    };
    all.undo.textContent = summary.kind === "undo" ? "Undo the rest…" : "Undo…";
    for (const [name, each] of Object.entries(all)) each.hidden = !applies[name];
  }

  return { element, show };
}

const nounOf = (subject) => (subject.message_id ? "turn" : "run");

/** Fields for another model and budget. Only a caller who isn't confined may change those. */
function changes({ status }) {
  if (me.is_confined || !status.budget) return { fields: null, read: () => ({}) };
  const model = h("input", { placeholder: status.model, autocomplete: "off", spellcheck: "false" });
  const limits = Object.entries(LIMITS).map(([name, { min, step }]) =>
    h("input", { name, type: "number", min, step, placeholder: status.budget[name] ?? "no limit" }),
  );
  const read = () => {
    const given = limits.filter((input) => input.value).map((input) => [input.name, input.valueAsNumber]);
    return {
      model: model.value.trim() || undefined,
      budget: given.length ? { ...status.budget, ...Object.fromEntries(given) } : undefined,
    };
  };
  const budget = limits.map((input) => field(LIMITS[input.name].label, input));
  return { fields: [field("Model", model), h("fieldset", h("legend", "Budget"), budget)], read };
}

function askRetry(subject, detail, begin) {
  const { fields, read } = changes(detail);
  const text = subject.message_id
    ? "The agent takes up this message again, with fresh budgets. In an open conversation that is its next turn, and the customer gets the answer."
    : "A new run goes on from where this one ended, with fresh budgets.";
  const act = () => begin(read());
  return ask({ title: `Retry this ${nounOf(subject)}`, body: [h("p", text), fields], verb: "Retry", act });
}

/** The server finds a run's forks by the start of their ids. */
function forkId(runId) {
  const { read } = new TextEncoder().encodeInto(runId, new Uint8Array(LONGEST_STEM));
  return `${runId.slice(0, read)}/fork-${randomId().slice(0, 8)}`;
}

function askFork(subject, detail, { steps_before: stepsBefore, last_step: lastStep }, begin) {
  const { fields, read } = changes(detail);
  const [first, last] = [stepsBefore + 1, stepsBefore + lastStep];
  const step = h("input", { type: "number", min: first, max: last, value: first, required: true });
  const instructions = h("textarea", { rows: 2, placeholder: "As they were" });
  const isLive = h("input", { type: "checkbox" });
  // Chosen once, so that a second try after a lost answer starts no second fork.
  const id = forkId(subject.run_id);
  const body = [
    h(
      "p",
      "A new run keeps all that came before a step, and makes that model call anew. It is a rehearsal: only read-only tools run.",
    ),
    field(`Step, from ${count(first)} to ${count(last)}`, step),
    fields && [field("Instructions", instructions), fields],
    h("label.check", isLive, h("span", "Run all tools for real. ", h("b", "Their effects happen again."))),
  ];
  const act = () =>
    begin({
      id,
      step: step.valueAsNumber - stepsBefore,
      instructions: instructions.value || undefined,
      live_tools: isLive.checked,
      ...read(),
    });
  return ask({ title: `Fork this ${nounOf(subject)}`, body, verb: "Fork", act });
}

function askUndo(subject, effects, attempt, begin) {
  const left = standing(effects ?? []).reverse();
  const again = h("input", { type: "checkbox" });
  const body = [
    h("p", "Each call whose tool has an undo is undone, newest first, with no approval. This can't be taken back."),
    left.slice(0, MOST_LISTED).map((effect) => h("div.call", effectLine(effect), badge(effect.state))),
    left.length > MOST_LISTED && h("p.muted", `And ${count(left.length - MOST_LISTED)} more.`),
    (!effects || left.some((effect) => effect.state === "undo_failed")) &&
      h(
        "label.check",
        again,
        h(
          "span",
          "Call each undo that failed again. ",
          h("b", "It may have taken effect the first time, so check that."),
        ),
      ),
  ];
  const act = () => begin({ attempt, retry_failed: again.checked });
  return ask({ title: `Undo this ${nounOf(subject)}'s effects?`, body, verb: "Undo the effects", act, isGrave: true });
}
