// A conversation's events as a chat.

import { fill, h } from "./dom.js";
import { dateTime } from "./format.js";
import { Calls, message, NOTES, outcome } from "./parts.js";
import { badge, prose, revealed } from "./values.js";

export function bubble(who, ...content) {
  return h(`li.bubble.${who}`, h("span.unseen", who === "user" ? "Message: " : "Agent: "), content);
}

export function liveBubble(kind, ...content) {
  return kind === "model" ? bubble("agent", content) : h("li.aside", content);
}

export function bubbleDrawer(runId) {
  const calls = new Calls();
  // A message is shown as it is accepted. Its files, and all of a long text, come once the model is to read it.
  const waiting = new Map();
  let turn;
  let said;

  function complete(id, text, files) {
    const { body } = waiting.get(id) ?? {};
    waiting.delete(id);
    if (!body) return bubble("user", message(runId, text, files));
    fill(body, message(runId, text, files));
    return null;
  }

  return (event) => {
    calls.take(event);
    switch (event.type) {
      case "message_received": {
        if (isRetry(event.id)) return h("li.aside.note.calm", "A turn that failed is being tried again.");
        const body = h(
          "div",
          prose(event.text),
          turn && event.when_busy === "queue" && h("small", "Waiting for its turn"),
        );
        waiting.set(event.id, { body, event });
        return Object.assign(bubble("user", body), { title: dateTime(event.time) });
      }
      case "turn_started":
        turn = event.id;
        return null;
      case "run_started":
        return isRetry(turn) ? null : complete(turn, event.input, event.files);
      case "steered": {
        const isIt = ([, each]) =>
          each.event.when_busy === "steer" && event.text.startsWith(each.event.text.slice(0, 100));
        return complete(event.message_id ?? (event.token ? null : [...waiting].find(isIt)?.[0]), event.text, event.files);
      }
      case "model_replied":
        said = event.turn.text;
        return said && event.kind !== "summary" ? bubble("agent", prose(said)) : null;
      case "asked":
        return event.pending.kind === "question"
          ? bubble("agent", prose(String(event.pending.arguments.question)))
          : null;
      case "tool_ended":
        return isPlumbing(event.result) || calls.isReceipt(event.result)
          ? null
          : h("li.aside", calls.draw(runId, event));
      case "turn_ended":
        for (const id of event.ids) waiting.get(id)?.body.querySelector("small")?.remove();
        if (event.ids.includes(turn)) turn = null;
        return ending(event.result, said);
    }
    const [kind, tone, text] = NOTES[event.type]?.(event) ?? [];
    return kind && event.kind !== "cancelled" ? h(`li.aside.note.${tone || "calm"}`, text) : null;
  };
}

/** The user sent its message only once. No other message can have such an id. */
function isRetry(id) {
  return /^retry@\d+(-\d+)?$/.test(id);
}

/** Questions and handoffs have rows of their own. */
function isPlumbing({ tool, status }) {
  return status === "ok" && (tool === "ask_user" || tool.startsWith("transfer_to_"));
}

function ending(result, said) {
  const { error, parsed, terminal, output } = result;
  if (error?.category === "cancelled")
    return h(
      "li.stopped",
      output && output !== said && h("div.bubble.agent", prose(output)),
      h("div.aside.note.calm", `Stopped. ${error.message ?? ""}`),
    );
  if (error) return h("li.result.bad", h("header", h("h2", "The turn failed"), badge(error.category)), outcome(result));
  if (typeof parsed === "string" && parsed.trim() === said?.trim()) return null;
  return h("li.result.good", terminal && h("header", h("code.muted", revealed(terminal))), outcome(result));
}
