// A run's events as rows.

import { may } from "./account.js";
import { folded, h, refill, setText } from "./dom.js";
import { effectLine } from "./effects.js";
import { bytes, compact, cost, count, dateTime, duration, timeOfDay, tokensOf } from "./format.js";
import { subjectOf } from "./item.js";
import { markdown } from "./markdown.js";
import { callLine, Calls, message, NOTES, outcome, providerCall } from "./parts.js";
import { subjectLink } from "./relatives.js";
import { badge, data, prose } from "./values.js";

const ALL_NOTES = {
  ...NOTES,
  asked: ({ pending }) => [
    "person",
    "wary",
    pending.kind === "question" ? `Asks: ${pending.arguments.question}` : `${subjectOf(pending)} needs ${pending.kind}`,
  ],
  approval_unused: (e) => [
    "person",
    "wary",
    `An approval${e.by ? ` by ${e.by}` : ""} wasn't used${e.reason ? `: ${e.reason}` : ""}`,
  ],
  signal_refused: (e) =>
    e.is_repeat ? ["person", "calm", e.reason] : ["person", "wary", `A signal, ${e.signal}, was refused: ${e.reason}`],
  compacted: (e) => [
    "context",
    "calm",
    `Compacted by ${e.method}, from ${bytes(e.bytes_before)} to ${bytes(e.bytes_after)}`,
  ],
  message_received: (e) => ["message", "calm", `Message ${e.id} was received`],
  trial_ended: (e) => [
    "trial",
    "calm",
    `To find what ${e.model} refuses, it was sent a part of the request${{ true: ", and took it", false: ", and refused that too" }[e.was_taken] ?? ""}.`,
  ],
};

/**
 * What the rows show that their own events lack. It may be learnt after they are drawn, and `correct` then mends them.
 * @typedef {object} Known
 * @property {number} stepsBefore The steps that a fork kept, so that its own are numbered as the original's are.
 * @property {boolean} isUndo
 * @property {Map<string, object>} undone For an undo, the effects of the run that it undoes, by their calls' ids.
 */

export function stepNumber(step, known) {
  return h("span", { "data-step": step }, count(step + known.stepsBefore));
}

/** An undo succeeds whatever it left standing, so that word would mislead. */
const endingBadge = (ending, known) => badge(known.isUndo && ending === "success" ? "ended" : ending);

export function correct(page, known) {
  for (const each of page.querySelectorAll("[data-ending]")) refill(each, endingBadge(each.dataset.ending, known));
  for (const each of page.querySelectorAll("[data-step]"))
    setText(each, count(Number(each.dataset.step) + known.stepsBefore));
  for (const each of page.querySelectorAll("[data-undoes]")) {
    const effect = known.undone.get(each.dataset.undoes);
    if (effect) refill(each, effectLine(effect));
  }
}

/** A row that is still in flight has no event. */
export function stepRow(event, kind, ...content) {
  const time = event && h("time", { title: dateTime(event.time) }, timeOfDay(event.time));
  return h(`li.step.of-${kind}`, h("span.kind", kind), h("div.body", content), time);
}

/** Text that was cut off is in no event, and only the result has it. */
export function unfinished({ error, output }) {
  return Boolean(error && output) && [h("h3", "The model's last text"), prose(output)];
}

/** With `isOneTurn`, the page has the result of the turn below its steps. */
export function stepDrawer(runId, known, isOneTurn) {
  const calls = new Calls();
  let endedAt;
  let lastUndo;
  return (event) => {
    calls.take(event);
    const row = (kind, ...content) => {
      const element = stepRow(event, kind, ...content);
      if (kind === "model" && event.type !== "fell_back")
        element.firstChild.append(" ", h("b", stepNumber(event.step, known)));
      return element;
    };
    const turnLink = (id, text) => may("inspect") && h("div", subjectLink({ run_id: runId, message_id: id }, text));
    switch (event.type) {
      case "run_started":
        return row(
          "input",
          message(runId, event.input, event.files),
          event.is_rehearsal &&
            h("div.note.wary", "A rehearsal: only read-only tools run. Each other call is marked as rehearsed."),
          event.instructions && folded("Instructions", () => prose(event.instructions, "pre.output")),
        );
      case "steered":
        return row("steer", message(runId, event.text, event.files));
      case "model_replied":
        // From the outside of a run, a reply has only its text.
        if (!event.usage) return event.turn.text ? row("model", markdown(event.turn.text, event.turn.citations)) : null;
        return row("model", reply(event));
      case "tool_started":
        return event.attempt > 1
          ? row("tool", h("div.note.wary", `${event.call.name} is tried again: attempt ${event.attempt}`))
          : null;
      case "tool_ended":
        return calls.isReceipt(event.result) ? null : row("tool", calls.draw(runId, event));
      case "late_result":
        return row("tool", h("div.note.wary", "This result came late."), calls.draw(runId, event));
      case "turn_started":
        return isOneTurn || !may("inspect")
          ? null
          : row("turn", turnLink(event.id, `Open the turn of message ${event.id}`));
      case "turn_ended": {
        const { error, cut_short: cut } = event.result;
        // A message that was withdrawn has no turn, and the end of a turn directly follows that of its run.
        const isMendable = (error || cut) && endedAt === event.cursor - 1;
        return isOneTurn
          ? null
          : row(
              error ? "error" : "answer",
              outcome(event.result),
              unfinished(event.result),
              isMendable && turnLink(event.ids[0], "Retry, fork or undo this turn"),
            );
      }
      case "undo_ended": {
        lastUndo = event;
        const effect = known.undone.get(event.call_id);
        const line = effect ? effectLine(effect) : callLine({ name: event.tool, arguments: "" });
        const call = h("div.call", h("span.call", { "data-undoes": event.call_id }, line), badge(event.state));
        return row("undo", call, event.detail && prose(event.detail));
      }
      case "run_ended":
        endedAt = event.cursor;
        return row("end", h("div", { "data-ending": event.ending }, endingBadge(event.ending, known)));
    }
    // The undo's own row has said so, with the call's arguments.
    if (event.type === "warned" && lastUndo?.cursor === event.cursor - 1 && lastUndo.state !== "undone") return null;
    const [kind, tone, text] = ALL_NOTES[event.type]?.(event) ?? [];
    return kind ? row(kind, event.provider_calls?.map(providerCall), h(`div.note.${tone || "plain"}`, text)) : null;
  };
}

function reply({ turn, reasoning, kind, problem, usage, duration_ms: took }) {
  const names = turn.calls.map((call) => call.name).join(", ");
  const price = usage.cost_usd !== null && cost(usage);
  const facts = [names && `calls ${names}`, duration(took / 1000), `${compact(tokensOf(usage))} tokens`, price];
  return [
    reasoning && folded("Reasoning", () => prose(reasoning, "div.prose.muted")),
    turn.provider_calls?.map(providerCall),
    turn.text &&
      (kind === "summary"
        ? folded("A summary of the transcript", () => prose(turn.text))
        : markdown(turn.text, turn.citations)),
    problem && prose(problem, "div.note.wary"),
    h("small.facts", facts.filter(Boolean).join(" · ")),
  ];
}
