// A run's events as rows.

import { folded, h } from "./dom.js";
import { bytes, compact, cost, count, dateTime, duration, timeOfDay, tokensOf } from "./format.js";
import { subjectOf } from "./item.js";
import { Calls, message, NOTES, outcome } from "./parts.js";
import { runLink } from "./router.js";
import { badge, prose } from "./values.js";

const ALL_NOTES = {
  ...NOTES,
  asked: ({ pending }) => [
    "person",
    "wary",
    pending.kind === "question"
      ? `Asks: ${pending.arguments.question}`
      : `${subjectOf(pending)} needs ${pending.kind}`,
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
  undo_ended: (e) => ["undo", "", [h("code", e.tool), " ", badge(e.state), e.detail && prose(e.detail)]],
  run_ended: (e) => ["end", "", badge(e.ending)],
};

/** A row that is still in flight has no event. */
export function stepRow(event, kind, ...content) {
  const step = event?.type === "model_replied" || event?.type === "model_failed" ? count(event.step) : "";
  const time = event && h("time", { title: dateTime(event.time) }, timeOfDay(event.time));
  return h(`li.step.of-${kind}`, h("span.kind", kind, step && h("b", ` ${step}`)), h("div.body", content), time);
}

export function stepDrawer(runId) {
  const calls = new Calls();
  return (event) => {
    calls.take(event);
    const row = (...content) => stepRow(event, ...content);
    switch (event.type) {
      case "run_started":
        return row(
          "input",
          message(runId, event.input, event.files),
          origin(event),
          event.instructions && folded("Instructions", () => prose(event.instructions, "pre.output")),
        );
      case "steered":
        return row("steer", message(runId, event.text, event.files));
      case "model_replied":
        // From the outside of a run, a reply has only its text.
        if (!event.usage) return event.turn.text ? row("model", prose(event.turn.text)) : null;
        return row("model", reply(event));
      case "tool_started":
        return event.attempt > 1
          ? row("tool", h("div.note.wary", `${event.call.name} is tried again: attempt ${event.attempt}`))
          : null;
      case "tool_ended":
        return calls.isReceipt(event.result) ? null : row("tool", calls.draw(runId, event));
      case "late_result":
        return row("tool", h("div.note.wary", "This result came late."), calls.draw(runId, event));
      case "turn_ended":
        return row("answer", outcome(event.result));
    }
    const [kind, tone, text] = ALL_NOTES[event.type]?.(event) ?? [];
    return kind ? row(kind, h(`div.note.${tone || "plain"}`, text)) : null;
  };
}

function origin({ retry_of: retried, fork_of: forked, fork_step: step, of_message: id, is_rehearsal: isRehearsal }) {
  const turn = id ? `the turn of message ${id} in ` : "";
  return [
    retried && h("div.note.calm", "A retry of ", turn, runLink(retried)),
    forked && h("div.note.calm", "A fork of ", turn, runLink(forked), ` at step ${step}`),
    isRehearsal && h("div.note.wary", "A rehearsal: only read-only tools run."),
  ];
}

function reply({ turn, reasoning, kind, problem, usage, duration_ms: took }) {
  const names = turn.calls.map((call) => call.name).join(", ");
  const price = usage.cost_usd !== null && cost(usage);
  const facts = [names && `calls ${names}`, duration(took / 1000), `${compact(tokensOf(usage))} tokens`, price];
  return [
    reasoning && folded("Reasoning", () => prose(reasoning, "div.prose.muted")),
    turn.text &&
      (kind === "summary" ? folded("A summary of the transcript", () => prose(turn.text)) : prose(turn.text)),
    problem && prose(problem, "div.note.wary"),
    h("small.facts", facts.filter(Boolean).join(" · ")),
  ];
}
