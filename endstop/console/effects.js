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
  element = h("section", { "aria-label": "Effects", tabindex: -1 }, h("h2", "Effects"), this.#body);
  #rows = new Map();
  #shown = PAGE;
  #isLong = false;
  #refresh;
  #start;

  constructor(id, signal, onChange) {
    this.id = id;
    const load = async () => {
      this.list = (await get(runPath(id, "/effects"), {}, signal)).effects;
      this.#show();
      onChange();
    };
    const onError = (error) => this.list ?? fill(this.#body, h("p.problem", error.message));
    this.#start = () => {
      fill(this.#body, h("p.muted", "Loading…"));
      // An undo, or a sub-agent's call, changes them with no event of this run.
      this.#refresh = keepFresh(signal, load, { seconds: this.#isLong ? undefined : 15, onError });
    };
  }

  get isUndone() {
    return Boolean(this.list?.some((effect) => effect.state.startsWith("undo")));
  }

  update(status) {
    this.#isLong = status.cursor > MOST_EVENTS;
    if (this.#body.firstChild) return;
    if (!this.#isLong) return this.#start();
    fill(this.#body, this.#button("List the effects", this.#start), h("p.muted", "This run is long, so that takes a while."));
  }

  take(event) {
    if (event.type === "run_ended" || (!this.#isLong && ["tool_ended", "late_result", "wait_started"].includes(event.type))) this.#refresh?.();
  }

  #button(text, act) {
    return button(text, () => {
      this.element.focus({ preventScroll: true });
      act();
    });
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
    fill(this.#body, hidden > 0 && this.#button(`Show earlier (${count(hidden)})`, more), latest.length ? [...this.#rows.values()] : h("p.muted", "None."));
    if (focused) focused.focus({ preventScroll: true });
  }

  #row(effect) {
    const line = h("span.call", h("code", effect.tool || "Not known"), h("span.glimpse"), badge(effect.state));
    return folded(line, () => [data(effect.arguments), effect.detail && prose(effect.detail), effect.run_id !== this.id && h("p", "In ", runLink(effect.run_id))]);
  }
}
