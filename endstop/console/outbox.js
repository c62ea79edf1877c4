// The messages that the model has yet to read, below all else: first those that the conversation holds, and then those
// that are on their way to it.

import { isCustomer, mayStop } from "./account.js";
import { forRequest } from "./apologies.js";
import { button, h } from "./dom.js";
import { withoutLabels } from "./parts.js";
import { control, dismiss, stateLine } from "./sending.js";
import { bubble, messageContent, retriedTurn, unreadContent } from "./story.js";

export class Outbox {
  element = h("ol.rows.outbox", { "aria-label": "Messages that are yet to be read" });
  #rows = new Map();

  /** `edit(sent)` takes a refused message back into the box. */
  constructor(story, underway, edit) {
    Object.assign(this, { story, underway, edit });
    underway.addEventListener("change", () => this.show());
    this.show();
  }

  /** A row is made again only if it would change, so that its buttons keep the focus. */
  show() {
    const held = [...this.story.waiting].map(([id, place]) => [[id, place], () => this.#held(id, place)]);
    const onTheirWay = this.underway.all
      .filter((sent) => sent.kind === "message" && !this.story.waiting.has(sent.id))
      .map((sent) => [[sent.id, sent.state, sent.problem], () => this.#onItsWay(sent)]);
    const hadFocus = this.element.contains(document.activeElement);
    const before = this.#rows;
    this.#rows = new Map();
    for (const [facts, make] of [...held, ...onTheirWay]) {
      const key = JSON.stringify(facts);
      this.#rows.set(key, before.get(key) ?? make());
    }
    for (const [key, row] of before) if (!this.#rows.has(key)) row.remove();
    [...this.#rows.values()].forEach((row, index) => {
      if (this.element.children[index] !== row) this.element.insertBefore(row, this.element.children[index] ?? null);
    });
    if (hadFocus && !this.element.contains(document.activeElement))
      this.element.closest(".timeline")?.focus({ preventScroll: true });
  }

  #held(id, { hasJoined, isFromStaff }) {
    const { runId, text, files, whenBusy } = this.story.message(id);
    const withdraw = mayStop() && !isFromStaff && button("Withdraw", () => control(runId, "cancel", id), "link");
    if (retriedTurn(id) !== null) return h("li.aside.note.calm", "A retry is queued. ", withdraw);
    const steering = isCustomer() ? "Will be read in a moment" : "Steering: the model reads it at its next call";
    const state = hasJoined ? steering : whenBusy === "interrupt" ? "Interrupting" : "Queued";
    return unread(messageContent(runId, text, files), h("small.fate", h("span", state), withdraw));
  }

  #onItsWay(sent) {
    const { id, state, status, problem, text = "", files = [] } = sent;
    const edit = () => {
      this.edit(sent);
      dismiss(id);
    };
    // One that is still being tried may have arrived, so it can't be edited and sent as another.
    const buttons = state === "refused" && [button("Edit", edit), button("Discard", () => dismiss(id))];
    const why = problem && isCustomer() ? forRequest({ status, message: problem }) : problem;
    const names = files.map((file) => file.name);
    return unread(
      unreadContent(withoutLabels(text, files), names),
      stateLine({ state, problem: why }),
      buttons && h("div.buttons", buttons),
    );
  }
}

function unread(...content) {
  const row = bubble("user", content);
  row.classList.add("unsent");
  return row;
}
