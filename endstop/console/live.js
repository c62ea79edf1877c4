// What a run has in flight: the model's text as it is written, and the tools that are running.

import { isCustomer } from "./account.js";
import { h } from "./dom.js";
import { markdown } from "./markdown.js";
import { callLine } from "./parts.js";

const MOST_CHARACTERS = 20_000;
const MOST_LANES = 50;
const MOST_EARLY = 500;
const FORMAT_EVERY_MS = 80;

/** Text that comes in pieces. Offsets count code points, as Python does. */
class Growing {
  #node = document.createTextNode("");
  #end = 0;

  constructor(name) {
    this.element = h(name, { dir: "auto", hidden: true }, this.#node);
  }

  get text() {
    return this.#node.data;
  }

  /** A piece takes the place of all from its offset on. After a new connection, it may overlap or leave a gap. */
  put({ offset, text }) {
    const node = this.#node;
    if (offset === 0) node.data = "";
    else if (offset < this.#end) node.data = [...node.data].slice(0, offset - this.#end).join("");
    else if (offset > this.#end) node.appendData(" … ");
    node.appendData(text);
    if (node.length > MOST_CHARACTERS) node.replaceData(0, node.length - MOST_CHARACTERS, "…");
    this.#end = offset + [...text].length;
    this.element.hidden = !node.length;
  }
}

/** The model's text, which is formatted as it grows. That takes all of it each time, so it isn't done for each piece. */
class GrowingMarkdown extends Growing {
  #timer = null;

  put(piece) {
    super.put(piece);
    this.#timer ??= setTimeout(() => {
      this.#timer = null;
      this.element.replaceChildren(markdown(this.text));
    }, FORMAT_EVERY_MS);
  }
}

export class Live {
  element = h("ol.rows.live");
  // By the id of a call, or null for the model.
  #lanes = new Map();
  // A stream that began in mid-run may give a call's first text before the event that starts the call.
  #early = [];
  #wrap;

  /** `wrap(kind, ...content)` makes a row, for "model" or "tool". */
  constructor(wrap) {
    this.#wrap = wrap;
  }

  take(event) {
    if (event.type.endsWith("_delta")) this.stall(false);
    switch (event.type) {
      case "model_started":
        return this.#open(null, event);
      case "tool_started":
        return this.#open(event.call.id, event);
      case "text_delta":
      case "answer_delta":
      case "reasoning_delta":
        return this.#write(event);
      case "text_reset":
      case "model_replied":
      case "model_failed":
        return this.#close(null);
      case "tool_ended":
        return this.#close(event.result.call_id);
      case "asked":
        return this.#close(event.pending.call_id);
      case "wait_started":
        return this.#close(event.wait?.call_id);
      case "run_ended":
        return this.clear();
    }
  }

  /** With no worker, what was in flight stands still, and must not look as if it went on. */
  stall(isStalled) {
    this.element.classList.toggle("stalled", isStalled);
  }

  clear() {
    for (const id of this.#lanes.keys()) this.#close(id);
  }

  #write(delta) {
    const lane = this.#lanes.get(delta.call_id ?? null);
    const hasStarted = lane && (delta.call_id || lane.step === delta.step);
    if (hasStarted) lane[delta.type.replace("_delta", "")].put(delta);
    else if (this.#early.push(delta) > MOST_EARLY) this.#early.shift();
  }

  #open(id, { call, step }) {
    this.#close(id);
    if (this.#lanes.size >= MOST_LANES) return;
    const [text, answer] = [
      id ? new Growing("pre.output") : new GrowingMarkdown("div.prose"),
      new Growing("pre.output"),
    ];
    const reasoning = new Growing("div.prose.muted.reasoning");
    const pulse = h("span.pulse", h("span.unseen", id ? "running" : "writing"));
    const awaited = isCustomer() ? "the agent" : "a worker";
    const stalled = h("small.stalled-note", `Interrupted, and waiting for ${awaited}.`);
    const row = id
      ? this.#wrap("tool", h("div.call", callLine(call), pulse, stalled), text.element)
      : this.#wrap("model", reasoning.element, text.element, answer.element, pulse, stalled);
    this.#lanes.set(id, { text, answer, reasoning, row, step });
    this.element.append(row);
    for (const delta of this.#early.splice(0)) this.#write(delta);
  }

  #close(id) {
    this.#lanes.get(id)?.row.remove();
    this.#lanes.delete(id);
  }
}
