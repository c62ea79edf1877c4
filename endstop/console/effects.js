// What a run did to the world.

import { get, runPath } from "./api.js";
import { keepFresh } from "./connection.js";
import { button, fill, folded, h } from "./dom.js";
import { count } from "./format.js";
import { callLine } from "./parts.js";
import { runLink } from "./router.js";
import { badge, data, prose } from "./values.js";

// The server reads the whole journal for these, so a longer run's are only read when someone asks.
const MOST_EVENTS = 2000;
const SLOW_MS = 3000;
const PAGE = 50;

export const isLong = (status) => status.cursor > MOST_EVENTS;

/** Those that may still be in force. */
export const standing = (effects) => effects.filter((effect) => effect.state !== "undone");

export const effectLine = (effect) =>
  effect.tool
    ? callLine({ name: effect.tool, arguments: JSON.stringify(effect.arguments) })
    : callLine({ name: "Not known", arguments: "" });

export function effectRow(effect, runId, mark = badge(effect.state)) {
  return folded(h("span.call", effectLine(effect), mark), () => [
    data(effect.arguments),
    effect.detail && prose(effect.detail),
    effect.run_id !== runId && h("p", "In ", runLink(effect.run_id)),
  ]);
}

export class Effects {
  /** Null until they have been read. */
  list = null;
  /** Whether the list was read after the end of the run on the page. */
  isFinal = false;
  #subject;
  #hasEnded = false;
  #isSlow = false;
  #body = h("div");
  #rows = new Map();
  #shown = PAGE;
  #isLong = false;
  #isAsked = false;
  #refresh;
  #start;
  #offer = h("div.offer", { hidden: true }, h("p.muted", "This run is long, so its effects are only read on request."));

  constructor(signal, onChange) {
    const load = async () => {
      if ((this.#isLong || (this.#isSlow && this.isFinal)) && !this.#isAsked) return;
      if (!this.list) fill(this.#body, h("p.muted", "Loading…"));
      this.#offer.ariaBusy = "true";
      const [{ run_id: id, message_id: message }, hadEnded, began] = [this.#subject, this.#hasEnded, Date.now()];
      this.list = (await get(runPath(id, "/effects"), { message }, signal)).effects;
      this.isFinal = hadEnded;
      // An undo may be short while the run that it undoes is long.
      this.#isSlow = Date.now() - began > SLOW_MS;
      this.#isAsked = false;
      this.#offer.ariaBusy = null;
      this.#offer.hidden = !(this.#isLong || this.#isSlow);
      this.#show();
      onChange();
    };
    const onError = (error) => {
      this.#isAsked = false;
      this.#offer.ariaBusy = null;
      this.#rows.clear();
      fill(this.#body, h("p.problem", error.message));
    };
    // An undo, or a sub-agent's call, changes them with no event of this run.
    this.#start = () => keepFresh(signal, load, { seconds: 15, onError });
    const ask = () => {
      this.#isAsked = true;
      this.#refresh();
    };
    this.#offer.append(button("Read the effects", ask));
    this.element = h("section", { "aria-label": "Effects", tabindex: -1 }, h("h2", "Effects"), this.#offer, this.#body);
  }

  /** `subject` is the run or the turn on the page, or on an undo's page the one that it undoes. */
  update(subject, status) {
    const hadEnded = this.#hasEnded;
    this.#subject = subject;
    this.#hasEnded = status.state === "ended";
    this.#isLong = isLong(status);
    this.#offer.hidden = !(this.#isLong || this.#isSlow);
    if (!this.#refresh) this.#refresh = this.#start();
    else if (hadEnded !== this.#hasEnded) this.#refresh();
  }

  take(event) {
    if (["tool_ended", "late_result", "wait_started", "undo_ended", "run_ended"].includes(event.type))
      this.#refresh?.();
  }

  /** Rows that haven't changed are kept, and so stay open. */
  #show() {
    const latest = this.list.slice(-this.#shown).map((effect) => [JSON.stringify(effect), effect]);
    if (latest.length && latest.length === this.#rows.size && latest.every(([key]) => this.#rows.has(key))) return;
    this.#rows = new Map(
      latest.map(([key, effect]) => [key, this.#rows.get(key) ?? effectRow(effect, this.#subject.run_id)]),
    );
    const hidden = this.list.length - latest.length;
    const more = () => {
      this.#shown += 4 * PAGE;
      this.#show();
    };
    const focused = this.#body.contains(document.activeElement) && document.activeElement;
    fill(
      this.#body,
      hidden > 0 && button(`Show earlier (${count(hidden)})`, more),
      latest.length ? [...this.#rows.values()] : h("p.muted", "None."),
    );
    if (focused) (focused.isConnected ? focused : this.element).focus({ preventScroll: true });
  }
}
