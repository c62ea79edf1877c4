// One thing that a run awaits from a person, with the means to settle it.

import { maySettle, signature } from "./account.js";
import { post, runPath } from "./api.js";
import { announce, button, field, fill, form, h, setText, whileBusy } from "./dom.js";
import { ago, dateTime } from "./format.js";
import { parseObject } from "./json.js";
import { problemLine } from "./notices.js";
import { runLink } from "./router.js";
import { badge, data, editable, labels, revealed, toneOf } from "./values.js";

const DECISIONS = { approve: "approved", deny: "denied", answer: "answered" };
const SUBJECTS = { approval: "An action", budget: "The run" };
const UNCHECKED = "The edit was sent, and takes effect once a worker has checked it.";

/** A `decided` event, or the like, in words. */
export function verdict({ decision, by, arguments: edited }) {
  return `${decision[0].toUpperCase()}${decision.slice(1)}${edited ? " with changes" : ""}${by ? ` by ${by}` : ""}`;
}

/** A call may be asked about again with other arguments, and is then another item. */
export const keyOf = (item) => JSON.stringify([item.run_id, item.id, item.arguments]);

/** What needs an approval or a confirmation. From the outside of a run, a call has no name. */
export const subjectOf = (item) => item.tool || (SUBJECTS[item.kind] ?? "The answer");

export class ItemCard {
  isSettled = false;
  #age = h("time.muted");
  #paused = h("span");
  #messages = h("div.unread");
  #problem = problemLine();
  #hint = h("span.hint");
  #buttons = h("div.buttons");
  #outcome = h("p.outcome", { tabindex: -1 });
  #forms = {};
  #shownMessages = "[]";
  #onSettled;

  /** `item` is a `Pending` with its `run_id`. One from the inbox has labels and times too. */
  constructor(item, { showsRun = false, onSettled }) {
    this.item = item;
    this.#onSettled = onSettled;
    const isQuestion = item.kind === "question";
    const title = isQuestion ? "A question" : item.kind === "budget" ? "More budget" : subjectOf(item);
    const agents = [...new Set([item.agent, item.run_agent].filter(Boolean))];
    const asker = agents.length ? `from ${agents.join(", for ")}` : "";
    const origin = [
      showsRun && runLink(item.run_id),
      labels(item.labels),
      item.expires_at ? h("span", `expires ${dateTime(item.expires_at)}`) : null,
      this.#paused,
    ];
    this.element = h(
      "article.panel.item",
      { "aria-label": asker ? `${title}, ${asker}` : title },
      h("header", badge(item.kind), h("h2", revealed(title)), h("span.muted", asker), this.#age),
      h("div.origin", origin),
      item.reason ? h("p.prose", revealed(item.reason)) : null,
      isQuestion
        ? h("p.prose.question", revealed(String(item.arguments.question)))
        : item.arguments && data(item.arguments),
      this.#messages,
      maySettle(item) && this.#controls(isQuestion),
      h("div.verdict", this.#buttons, this.#outcome),
      Object.values(this.#forms),
      this.#problem,
    );
    const why = item.arguments ? "You may read this, but not decide it." : "This is waiting for someone to approve it.";
    if (!maySettle(item)) this.#buttons.append(h("span.muted", why));
    this.#showMessages();
    this.update(item);
  }

  get hasTypedText() {
    return [...this.element.querySelectorAll("textarea")].some((box) => box.value !== box.defaultValue);
  }

  /** News can make the card taller, so it waits while the pointer is on a button. */
  update(item) {
    this.item = item;
    if (item.asked_at) {
      setText(this.#age, ago(item.asked_at));
      this.#age.title = dateTime(item.asked_at);
    }
    if (this.isSettled) return;
    if (!document.querySelector(".item button:hover")) {
      this.#showMessages();
      setText(this.#paused, item.is_paused ? "its run is paused" : "");
    } else if (this.#hasNews) setText(this.#hint, "New message");
  }

  /** The card keeps its size and whatever was typed into it. */
  settle(text, decision) {
    if (this.isSettled) return;
    this.isSettled = true;
    const hadFocus = this.element.contains(document.activeElement) && document.activeElement.matches("button");
    fill(this.#outcome, revealed(text)).classList.add(toneOf(decision));
    this.#outcome.title = text;
    this.element.classList.add("settled");
    for (const box of this.element.querySelectorAll("textarea")) box.readOnly = true;
    if (hadFocus) this.#outcome.focus({ preventScroll: true });
    announce(text);
    this.#onSettled();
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

  #controls(isQuestion) {
    const isBudget = this.item.kind === "budget";
    const reason = h("textarea", { rows: 2 });
    const deny = () => this.#decide("deny", () => ({ reason: reason.value }));
    const denying = this.#opener(
      "Deny…",
      deny,
      field("Reason", reason, isBudget ? "The run keeps the budget that it has." : "The model is told this."),
      h("button.danger", "Deny"),
    );
    if (isQuestion) {
      const text = h("textarea", { rows: 2 });
      const answer = () => {
        if (!text.value.trim()) throw new Error("Write an answer first.");
        return { text: text.value };
      };
      fill(
        this.#buttons,
        button("Answer", () => this.#decide("answer", answer), "primary"),
        denying,
        this.#hint,
      );
      return field("Your answer", text);
    }
    const json = editable(this.item.arguments);
    const edit = h("textarea.code", { rows: Math.min(json.split("\n").length + 1, 16), spellcheck: "false" }, json);
    const edited = () => ({ arguments: parseObject(edit.value, "The arguments") });
    const editing = this.#opener(
      "Edit…",
      () => this.#decide("approve", edited),
      field(isBudget ? "New limits" : "Arguments", edit),
      h("button.primary", "Approve as edited"),
    );
    const unedited = () => {
      if (this.#forms["Edit…"].hidden || edit.value === json) return {};
      throw new Error("You have changed the arguments. Approve them as edited, or close the edit first.");
    };
    fill(
      this.#buttons,
      button("Approve", () => this.#decide("approve", unedited), "primary"),
      editing,
      denying,
      this.#hint,
    );
    return null;
  }

  /** A button that shows a form below it, in place of any other. */
  #opener(name, submit, ...content) {
    const own = (this.#forms[name] = form("form", submit, content));
    own.hidden = true;
    const opener = button(name, () => {
      const opens = own.hidden;
      for (const each of Object.values(this.#forms)) each.hidden = true;
      for (const each of this.#buttons.querySelectorAll("[aria-expanded]")) each.ariaExpanded = "false";
      own.hidden = !opens;
      opener.ariaExpanded = String(opens);
      this.#problem.textContent = "";
      if (opens) own.querySelector("textarea").focus();
    });
    opener.ariaExpanded = "false";
    return opener;
  }

  #decide(verb, makeFields) {
    return whileBusy(this.element, async () => {
      this.#problem.textContent = "";
      try {
        if (this.#hasNews) {
          this.#showMessages();
          throw new Error("A message has just come. Read it, and then decide.");
        }
        const fields = makeFields();
        const signed = await signature();
        if (!signed) return;
        const reply = await post(runPath(this.item.run_id, `/${verb}`), { id: this.item.id, ...fields, ...signed });
        if (reply.is_settled === false) this.#problem.textContent = UNCHECKED;
        else this.settle(verdict({ ...fields, decision: DECISIONS[verb], by: "you" }), DECISIONS[verb]);
      } catch (error) {
        this.#problem.textContent = error.message;
      }
    });
  }
}
