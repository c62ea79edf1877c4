// One thing that a run awaits from a person, and what has become of a decision on it.

import { isCustomer, maySettle, signature } from "./account.js";
import { randomId, runPath } from "./api.js";
import { budgetTable } from "./budget-item.js";
import { Choices } from "./deciding.js";
import { announce, fill, h, refill, setText, whileBusy } from "./dom.js";
import { ago, dateTime } from "./format.js";
import { problemLine } from "./notices.js";
import { runLink } from "./router.js";
import { dismiss, idOf, notAccepted, onSent, send, stateLine } from "./sending.js";
import { badge, data, labels, revealed, toneOf } from "./values.js";

const DECISIONS = { approve: "approved", deny: "denied", answer: "answered" };
const SUBJECTS = { approval: "An action", budget: "The run" };

/** A `decided` event, or the like, in words. */
export function verdict({ decision, by, arguments: edited }) {
  return `${decision[0].toUpperCase()}${decision.slice(1)}${edited ? " with changes" : ""}${by ? ` by ${by}` : ""}`;
}

/** A call may be asked about again with other arguments, and is then another item. */
export const keyOf = (item) => JSON.stringify([item.run_id, item.id, item.arguments]);

/** What needs an approval or a confirmation. From the outside of a run, a call has no name. */
export const subjectOf = (item) => item.tool || (SUBJECTS[item.kind] ?? "The answer");

const isPointerOnButton = () => Boolean(document.querySelector(".item button:hover"));

export class ItemCard {
  /** The run's journal has what became of it. */
  isSettled = false;
  /** The decision that the server has, and that awaits a worker. */
  accepted = null;
  /** Whether the latest decision on it was sent from this browser. */
  isOwn = false;
  #acceptedAt = -Infinity;
  #age = h("time.muted");
  #paused = h("span");
  #messages = h("div.unread");
  #problem = problemLine();
  #hint = h("span.hint");
  #outcome = h("p.outcome", { tabindex: -1 });
  #changes = h("div.changes");
  #shownMessages = "[]";
  // Why the last try never left this page.
  #mistake = "";
  #listening = new AbortController();
  #choices;
  #onChange;

  /** `item` is a `Pending` with its `run_id`. One from the inbox has labels and times too. */
  constructor(item, { showsRun = false, signal, onChange = () => {}, drawQuestion }) {
    this.item = item;
    this.sentId = idOf(item.run_id, { kind: "decision", item: item.id });
    this.#onChange = onChange;
    this.#choices = maySettle(item) && new Choices(item, (...choice) => this.#decide(...choice), () => this.#forgive());
    const title = { question: "A question", budget: "More budget" }[item.kind] ?? subjectOf(item);
    const agents = [...new Set([item.agent, item.run_agent].filter(Boolean))];
    const asker = agents.length ? `from ${agents.join(", for ")}` : "";
    const origin = [
      showsRun && runLink(item.run_id),
      labels(item.labels),
      item.expires_at ? h("span", `expires ${dateTime(item.expires_at)}`) : null,
      this.#paused,
    ];
    const why = item.arguments ? "You may read this, but not decide it." : "This is waiting for someone to approve it.";
    const buttons = h("div.buttons", this.#choices ? [this.#choices.buttons, this.#hint] : h("span.muted", why));
    this.element = h(
      "article.panel.item",
      { "aria-label": asker ? `${title}, ${asker}` : title },
      h("header", badge(item.kind), h("h2", revealed(title)), h("span.muted", asker), this.#age),
      h("div.origin", origin),
      item.reason ? h("p.prose", revealed(item.reason)) : null,
      contentOf(item, drawQuestion),
      this.#messages,
      this.#choices.answer,
      h("div.verdict", buttons, this.#outcome),
      this.#choices.forms,
      this.#changes,
      this.#problem,
    );
    onSent((sent) => this.#hear(sent), AbortSignal.any([signal, this.#listening.signal]));
    this.#showMessages();
    this.update(item);
  }

  /** Whether a person would miss something if it went: text that wasn't sent, or why a decision was refused. */
  get hasUnfinishedWork() {
    return this.#sent?.state === "refused" || (!this.isOwn && Boolean(this.#choices.hasTypedText));
  }

  /** News can make the card taller, so it waits while the pointer is on a button. */
  update(item) {
    this.item = item;
    if (item.asked_at) {
      setText(this.#age, ago(item.asked_at));
      this.#age.title = dateTime(item.asked_at);
    }
    if (this.isSettled) return;
    if (!isPointerOnButton()) {
      this.#showMessages();
      setText(this.#paused, item.is_paused ? "its run is paused" : "");
    } else if (this.#hasNews) setText(this.#hint, "New message");
    this.accepted = item.decision ?? this.accepted;
    this.#showState();
  }

  /** The run itself was asked at `askedAt`, and has this decision waiting for a worker, or none. */
  confirm(decision, askedAt) {
    if (this.isSettled || askedAt < this.#acceptedAt) return;
    this.accepted = decision ?? null;
    this.isOwn &&= Boolean(decision) || this.#sent?.state === "sending";
    this.#showState();
  }

  /** Takes a `decided` event, or words for why there is none. The card keeps whatever was typed into it. */
  settle(how) {
    if (this.isSettled) return;
    const wasRefused = this.#sent?.state === "refused";
    this.isSettled = true;
    this.close();
    // The card goes on saying why, and any other problem has passed.
    if (wasRefused) dismiss(this.sentId);
    else setText(this.#problem, "");
    this.#showOutcome("settled", toneOf(how.decision ?? "ended"), how.decision ? verdict(how) : how);
    this.#showChanges(how);
  }

  /** Its item is no longer open. */
  close() {
    this.#listening.abort();
    this.#choices.forgetDrafts?.();
  }

  get #sent() {
    return notAccepted().find((sent) => sent.id === this.sentId);
  }

  #hear(sent) {
    const isAccepted = sent?.id === this.sentId && sent.state === "accepted";
    if (isAccepted) [this.accepted, this.#acceptedAt] = [sent.decision, performance.now()];
    this.#showState();
    if (sent?.id === this.sentId) this.#onChange();
  }

  #showState() {
    const sent = this.#sent;
    const isSending = sent?.state === "sending";
    this.isOwn ||= isSending;
    this.#showChanges(this.accepted);
    if (isSending) this.#showOutcome("underway-item", "calm", sent.problem ? "Not sent yet" : "Sending…");
    else if (!this.accepted) this.#showOutcome(null);
    else if (isCustomer()) this.#showOutcome("underway-item", "calm", "Accepted");
    else this.#showOutcome("underway-item", "wary", `Accepted, and waiting for a worker: ${lowered(verdict(this.accepted))}`);
    const refusal = this.item.refusal && !this.accepted && !isSending ? `An edit was refused. ${this.item.refusal}` : "";
    setText(this.#problem, this.#mistake || (sent?.problem ? stateLine(sent).textContent : refusal));
  }

  /** With no `look`, the card is open, and has its buttons. */
  #showOutcome(look, tone = "calm", text = "") {
    if (text === this.#outcome.title) return;
    const hadFocus = this.element.contains(document.activeElement) && document.activeElement.matches("button, .outcome");
    for (const each of ["settled", "underway-item"]) this.element.classList.toggle(each, each === look);
    Object.assign(fill(this.#outcome, revealed(text)), { className: `outcome ${tone}`, title: text });
    this.#choices.lock?.(Boolean(look));
    const toMend = this.element.querySelector("form:not([hidden]) :is(textarea, input)");
    if (hadFocus) (look ? this.#outcome : (toMend ?? this.#choices.buttons?.[0]))?.focus({ preventScroll: true });
    if (look) announce(text);
  }

  /** The arguments above are those that were asked for, and an edit is what runs. */
  #showChanges(decision) {
    const show = () => refill(this.#changes, decision?.arguments && [h("h3", "As edited"), data(decision.arguments)]);
    this.element.classList.toggle("edited-here", this.isOwn && Boolean(decision?.arguments));
    if (!isPointerOnButton() || this.isOwn) show();
    else if (this.isSettled) document.addEventListener("pointerout", () => this.#showChanges(decision), { once: true });
  }

  get #hasNews() {
    return JSON.stringify(this.item.messages ?? []) !== this.#shownMessages;
  }

  #showMessages() {
    if (!this.#hasNews) return;
    const messages = this.item.messages ?? [];
    this.#shownMessages = JSON.stringify(messages);
    setText(this.#hint, "");
    const quotes = messages.map((text) => h("blockquote.prose", revealed(text)));
    fill(this.#messages, quotes.length > 0 && [h("strong", "The model has yet to read"), quotes]);
  }

  /** The person has moved on from whatever was wrong with the last try. */
  #forgive() {
    this.#mistake = "";
    if (this.#sent?.state === "refused") dismiss(this.sentId);
    this.#showState();
  }

  #decide(verb, makeFields) {
    return whileBusy(this.element, async () => {
      if (this.isSettled || this.accepted) return;
      this.#forgive();
      try {
        if (this.#hasNews) {
          this.#showMessages();
          throw new Error("A message has just come. Read it, and then decide.");
        }
        const fields = makeFields();
        const signed = await signature();
        if (!signed) return;
        const { run_id: run, id: item } = this.item;
        const { arguments: edit, text = fields.reason } = fields;
        const decision = { decision: DECISIONS[verb], by: "you", arguments: edit, text };
        const body = { id: item, request_id: randomId(), ...fields, ...signed };
        send({ kind: "decision", id: this.sentId, run, item, decision, path: runPath(run, `/${verb}`), body });
      } catch (error) {
        this.#mistake = error.message;
        this.#showState();
      }
    });
  }
}

const lowered = (text) => text[0].toLowerCase() + text.slice(1);

function contentOf(item, drawQuestion = (text) => h("p.prose", revealed(text))) {
  if (item.kind === "question") return h("div.question", drawQuestion(String(item.arguments.question)));
  return item.arguments && (item.kind === "budget" ? budgetTable(item) : data(item.arguments));
}
