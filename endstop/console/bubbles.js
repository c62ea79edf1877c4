// A conversation's events as a chat. story.js says where each of the user's messages stands.

import { isCustomer, may } from "./account.js";
import { forEnding } from "./apologies.js";
import { fill, folded, h } from "./dom.js";
import { isObject } from "./json.js";
import { markdown, sources } from "./markdown.js";
import { Calls, NOTES, outcome, providerCall } from "./parts.js";
import { bubble, goesOn, isReply, retriedTurn } from "./story.js";
import { badge, data, prose, revealed } from "./values.js";

// What a customer is told of a decision. An item is withdrawn as its turn ends, and that ending says enough.
const OF_QUESTIONS = { answered: "Answered for you.", denied: "Left unanswered.", expired: "Left unanswered." };
const OF_APPROVALS = {
  answered: "Answered for you.",
  approved: "Approved.",
  denied: "That wasn't approved.",
  expired: "Nobody approved that in time.",
};

const note = (tone, ...content) => h(`li.aside.note.${tone || "calm"}`, content);

export function liveBubble(kind, ...content) {
  return kind === "model" ? bubble("agent", content) : h("li.aside", content);
}

/**
 * Returns a function from each event of one stretch of the journal to its rows.
 * @param {(message, result) => Element[]} page.offer Gives the buttons for a turn that failed or was stopped.
 */
export function bubbleDrawer(story, page) {
  const drawer = new Drawer(story, page);
  return (event) => [drawer.draw(event)].flat().filter(Boolean);
}

class Drawer {
  #calls = new Calls();
  #previous = null;
  // The running turn, as the story records it, if it began in this stretch.
  #turn = null;
  #isEnding = false;
  #isMidReply = false;
  // All that the model has written in that turn, and the messages that have joined it since its last call.
  #said = "";
  #joined = [];
  #questions = new Map();

  constructor(story, { offer }) {
    Object.assign(this, { story, offer });
  }

  draw(event) {
    this.story.take(event);
    this.#calls.take(event);
    const rows = this.#rowsOf(event);
    this.#previous = event;
    return rows;
  }

  #rowsOf(event) {
    const { story } = this;
    switch (event.type) {
      case "message_received":
        return story.message(event.id).receive(event);
      case "turn_started":
        return this.#begin(event);
      case "run_started":
        story.message(this.#turn?.id ?? "").complete(event.input, event.files);
        return !this.#turn && story.message("").placeAt(event); // A plain run that is opened as a chat has no turns.
      case "steered":
        return this.#join(event);
      case "model_started":
        return !this.#isMidReply && this.#joined.splice(0).map((message) => message.placeAt(event));
      case "model_replied":
        this.#isMidReply = goesOn(event);
        return event.kind === "summary" ? null : this.#reply(event);
      case "asked":
        return event.pending.kind === "question" && this.#question(event.pending);
      case "decided":
        return this.#decision(event);
      case "tool_ended":
        if (isPlumbing(event.result) || this.#calls.isReceipt(event.result)) return null;
        return h("li.aside", this.#calls.draw(story.runId, event));
      case "run_ended":
        this.#isEnding = true;
        return null;
      case "turn_ended":
        return this.#end(event);
    }
    return noteOf(event);
  }

  #begin(event) {
    const { story } = this;
    this.#turn = Object.assign(story.turnAfter(event.cursor - 1), { id: event.id });
    this.#said = "";
    this.#isMidReply = false;
    this.#joined = [];
    if (retriedTurn(event.id) === null) {
      story.message(event.id).tell(event, "");
      return story.message(event.id).placeAt(event);
    }
    const failed = Object.assign(story.turnAfter(retriedTurn(event.id)), { isRetried: true });
    if (failed.offer) fill(failed.offer);
    if (failed.id) (story.message(event.id).original = story.message(failed.id).original).tell(event, "");
    return note("calm", "The message is taken up again.");
  }

  /** The model reads it at its next call. If that is on a later page than this, the message stays here. */
  #join(event) {
    const message = this.story.steering(event);
    const fate = isCustomer() ? "Added while the answer was under way" : "Steered into the running turn";
    message.complete(event.text, event.files);
    message.tell(event, message.isFromStaff ? "Steered by staff, and hidden from the customer" : fate);
    this.#joined.push(message);
    return this.story.waiting.has(message.id) ? null : message.placeAt(event);
  }

  #reply({ turn, reasoning }) {
    this.#said += turn.text;
    return [
      reasoning &&
        h(
          "li.aside.thought",
          folded("Reasoning", () => markdown(reasoning)),
        ),
      ...(turn.provider_calls ?? []).map((call) => h("li.aside", providerCall(call))),
      turn.text.trim() && bubble("agent", markdown(turn.text, turn.citations)),
    ];
  }

  /** While it is open, its card has the question. */
  #question({ id, arguments: { question } }) {
    const row = bubble("agent", markdown(String(question)));
    row.classList.add("asking");
    this.#questions.set(id, row);
    return row;
  }

  #decision(event) {
    const question = this.#questions.get(event.id);
    question?.classList.remove("asking");
    if (isReply(this.#previous, event)) {
      const message = this.#joined.pop();
      message.tell(event, "");
      return message.placeAt(event);
    }
    if (event.decision !== "answered" || !event.text) {
      if (!isCustomer()) return noteOf(event);
      const told = (question ? OF_QUESTIONS : OF_APPROVALS)[event.decision];
      return told && note("calm", told);
    }
    return bubble("user", prose(event.text), !isCustomer() && event.by && h("small.fate", `Answered by ${event.by}`));
  }

  #end(event) {
    const { story } = this;
    const { ids, result } = event;
    // These are in the transcript, though no call followed that would have given them their place.
    const own = ids
      .map((id) => story.message(id))
      .filter((each) => this.#joined.includes(each) || (each.whenBusy === "steer" && !each.isPlaced));
    if (this.#isWithdrawal(event)) {
      this.#joined = this.#joined.filter((message) => !own.includes(message));
      story.message(ids[0]).tell(event, "Withdrawn before it was read");
      return retriedTurn(ids[0]) === null && story.message(ids[0]).placeAt(event);
    }
    const unread = this.#joined.filter((message) => message.isFromStaff);
    for (const message of unread) message.tell(event, "Steered by staff, but too late to be read", "wary");
    const turn = this.#turn ?? { id: ids[0] };
    for (const id of result.set_aside ?? [])
      if (!(turn.isRetried && id === turn.id))
        story.message(id).tell(event, "Set aside: the chat goes on without this message", "wary");
    this.#turn = null;
    this.#isEnding = false;
    this.#joined = [];
    return [
      ...[...own, ...unread].map((message) => message.placeAt(event)),
      result.dropped_files?.length > 0 && note("wary", `Couldn't be read: ${result.dropped_files.join(", ")}`),
      result.error ? this.#failure(turn, event) : answer(result, this.#said),
    ];
  }

  /** A message that is withdrawn ends by itself, with no turn. A turn's own end comes after that of its run. */
  #isWithdrawal({ ids }) {
    return this.#turn ? !ids.includes(this.#turn.id) : !this.#isEnding;
  }

  #failure(turn, { result }) {
    const { error, output, set_aside: setAside = [] } = result;
    turn.offer = h("div.buttons.second-try", !turn.isRetried && this.offer(this.story.message(turn.id), result));
    if (error.category === "cancelled")
      return h(
        "li.stopped",
        output && !this.#said.endsWith(output) && h("div.bubble.agent", markdown(output)),
        h("div.aside.note.calm", h("span", `Stopped. ${error.message ?? ""}`), turn.offer),
      );
    const why = may("inspect")
      ? [h("header", h("h2", "The turn failed"), badge(error.category)), outcome(result)]
      : h("p", forEnding(error.category, setAside.includes(turn.id)));
    return h("li.result.bad", why, turn.offer);
  }
}

/** Warnings are for whoever reads the steps. */
function noteOf(event) {
  const [kind, tone, text] = NOTES[event.type]?.(event) ?? [];
  // A model call that isn't tried again is followed by the turn's own ending, or by word of a fallback.
  const isLastTry = event.type === "model_failed" && event.retry_in === null;
  return kind && kind !== "warning" && !isLastTry && note(tone, text);
}

/** Questions and handoffs have rows of their own. */
function isPlumbing({ tool, status }) {
  return status === "ok" && (tool === "ask_user" || tool.startsWith("transfer_to_"));
}

/** A turn's answer, unless the model's last words were that. One whose only field is text is read as that text. */
function answer({ parsed, terminal, citations }, said) {
  if (typeof parsed === "string")
    return !said.trim().endsWith(parsed.trim()) && bubble("agent", markdown(parsed, citations));
  const [only, ...more] = isObject(parsed) ? Object.values(parsed) : [];
  const body =
    typeof only === "string" && !more.length ? markdown(only, citations) : [data(parsed), sources(citations)];
  return bubble("agent", body, terminal && !isCustomer() && h("small.fate.id", revealed(terminal)));
}
