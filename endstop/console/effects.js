// What a run did to the world.

import { get, runPath } from "./api.js";
import { keepFresh } from "./connection.js";
import { button, fill, folded, h } from "./dom.js";
import { count } from "./format.js";
import { runLink } from "./router.js";
import { badge, data, prose } from "./values.js";

// The server reads the whole journal for these, so a longer run's are only read when someone asks.
const MOST_EVENTS = 2000;
const PAGE = 50;

export class Effects {
  /** Null until they have been read. */
  list = null;
  #body = h("div");
  #rows = new Map();
  #shown = PAGE;
  #isLong = false;
  #isAsked = false;
  #refresh;
  #start;
  #offer = h("div.offer", { hidden: true }, h("p.muted", "This run is long, so its effects are only read on request."));

  constructor(id, signal, onChange) {
    this.id = id;
    const load = async () => {
      if (this.#isLong && !this.#isAsked) return;
      if (!this.list) fill(this.#body, h("p.muted", "Loading…"));
      this.#offer.ariaBusy = "true";
      this.list = (await get(runPath(id, "/effects"), {}, signal)).effects;
      this.#isAsked = false;
      this.#offer.ariaBusy = null;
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

  /** Those that an undo has been through, whether or not it worked. */
  get undone() {
    return (this.list ?? []).filter((effect) => ["undone", "undo_failed"].includes(effect.state));
  }

  update(status) {
    this.#isLong = status.cursor > MOST_EVENTS;
    this.#offer.hidden = !this.#isLong;
    this.#refresh ??= this.#start();
  }

  take(event) {
    if (["tool_ended", "late_result", "wait_started", "run_ended"].includes(event.type)) this.#refresh?.();
  }

  /** Rows that haven't changed are kept, and so stay open. */
  #show() {
    const latest = this.list.slice(-this.#shown).map((effect) => [JSON.stringify(effect), effect]);
    if (latest.length && latest.length === this.#rows.size && latest.every(([key]) => this.#rows.has(key))) return;
    this.#rows = new Map(latest.map(([key, effect]) => [key, this.#rows.get(key) ?? this.#row(effect)]));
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

  #row(effect) {
    const line = h("span.call", h("code", effect.tool || "Not known"), h("span.glimpse"), badge(effect.state));
    return folded(line, () => [
      data(effect.arguments),
      effect.detail && prose(effect.detail),
      effect.run_id !== this.id && h("p", "In ", runLink(effect.run_id)),
    ]);
  }
}
