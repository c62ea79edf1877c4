// A list of what has been sent and isn't done, for whatever has no place of its own on a screen.

import { button, fill, h } from "./dom.js";
import { verdict } from "./item.js";
import { runLink } from "./router.js";
import { dismiss, stateLine } from "./sending.js";
import { data, prose, revealed } from "./values.js";

const TITLES = { steer: "Steering" };

export class UnderwayList {
  element = h("ol.underway", { "aria-label": "Sent, and not yet done" });
  #shown = "[]";

  /** `onEdit(sent)` takes refused steering back into the screen's box. */
  constructor({ onEdit, showsRun = false }) {
    Object.assign(this, { onEdit, showsRun });
  }

  /** @param {import("./sending.js").Sent[]} all */
  show(all) {
    const now = JSON.stringify(all.map(({ id, state, problem, decision }) => [id, state, problem, decision?.by]));
    if (now !== this.#shown) fill(this.element, all.map((sent) => this.#row(sent)));
    this.#shown = now;
  }

  #row(sent) {
    const { id, run, kind, state, files = [], decision, problem } = sent;
    const text = sent.text || decision?.text;
    const edit = () => {
      this.onEdit(sent);
      dismiss(id);
    };
    const buttons = [
      state === "refused" && kind === "steer" && this.onEdit && button("Edit", edit),
      state === "refused" && button("Dismiss", () => dismiss(id)),
      state === "sending" && problem && button("Stop trying", () => dismiss(id)),
    ].filter(Boolean);
    const line = stateLine(sent);
    if (state === "accepted") line.append(", and not yet done");
    return h(
      "li",
      h("header", h("strong", revealed(titleOf(sent))), this.showsRun && runLink(run), line),
      Boolean(text) && prose(text),
      decision?.arguments && data(decision.arguments),
      files.length > 0 && h("div.origin", files.map((file) => h("span.label", file.name))),
      buttons.length > 0 && h("div.buttons", buttons),
    );
  }
}

function titleOf({ kind, turn, decision }) {
  if (decision) return verdict(decision);
  return kind === "cancel" && turn ? "Stop" : (TITLES[kind] ?? kind[0].toUpperCase() + kind.slice(1));
}
