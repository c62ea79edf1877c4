// Messages that a conversation has yet to show. One that fails is kept, and keeps its id, so it can't arrive twice.

import { randomId } from "./api.js";
import { bubble } from "./bubbles.js";
import { button, fill, h } from "./dom.js";
import { recall, remember } from "./storage.js";
import { prose } from "./values.js";

/** @typedef {import("./composer.js").Draft & {id: string, whenBusy: string}} Outgoing */

const SLOW_MS = 5000;

// They outlast a change of screen here, and a reload in the tab's storage if they fit it.
const unsent = new Map();

export class Outbox {
  element = h("ol.rows");
  #rows = new Map();
  #sending = Promise.resolve();

  /** `post` sends an `Outgoing`, and `edit` takes one back. */
  constructor(conversation, post, edit) {
    Object.assign(this, { key: `outbox/${conversation}`, post, edit });
    for (const message of this.#unsent) this.#fail(message, "It may not have been sent.");
  }

  get #unsent() {
    return unsent.get(this.key) ?? recall("sessionStorage", this.key) ?? [];
  }

  set #unsent(messages) {
    unsent.set(this.key, messages);
    remember("sessionStorage", this.key, messages.length > 0 && messages);
  }

  add(draft) {
    const message = { ...draft, id: randomId() };
    this.#unsent = [...this.#unsent, message];
    this.#send(message);
  }

  /** The conversation has it, or its sender has taken it back. */
  remove(id) {
    if (!this.#rows.has(id)) return;
    this.#rows.get(id).remove();
    this.#rows.delete(id);
    this.#forget(id);
  }

  #forget(id) {
    this.#unsent = this.#unsent.filter((message) => message.id !== id);
  }

  /** One at a time, so that they arrive in order. */
  #send(message) {
    this.#show(message, h("small", "Sending…"));
    this.#sending = this.#sending.then(async () => {
      try {
        await this.post(message);
        this.#forget(message.id);
        const status = h("small", "Sent");
        if (this.#rows.has(message.id)) this.#show(message, status);
        setTimeout(() => status.append(". No worker has taken it yet."), SLOW_MS);
      } catch (error) {
        if (this.#rows.has(message.id)) this.#fail(message, error.message);
      }
    });
  }

  #fail(message, reason) {
    const again = () => {
      this.element.closest(".timeline")?.focus();
      this.#send(message);
    };
    const edit = () => {
      this.remove(message.id);
      this.edit(message);
    };
    this.#show(
      message,
      h("p.problem", { role: "alert" }, reason),
      h("div.buttons", button("Send again", again), button("Edit", edit)),
    );
  }

  #show(message, ...status) {
    if (!this.#rows.has(message.id)) this.#rows.set(message.id, this.element.appendChild(bubble("user")));
    const names = message.files.map((file) => h("span.label", file.name));
    fill(this.#rows.get(message.id), prose(message.text), h("div.chips", names), status).classList.add("unsent");
  }
}
