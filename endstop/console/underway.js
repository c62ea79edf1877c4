// The list of what has been sent to a run and isn't done, as it stands below the run's steps or a chat's messages.

import { button, h } from "./dom.js";
import { verdict } from "./item.js";
import { dismiss, stateLine } from "./sending.js";
import { prose, revealed } from "./values.js";

const TITLES = { message: "Message", steer: "Steering", cancel: "Cancel" };

/** `isShown(sent)` leaves out what the screen draws by itself. `onEdit(sent)` takes refused text back into a box. */
export function underwayList(underway, isShown, onEdit) {
  const element = h("ol.underway", { "aria-label": "Sent, and not yet done" });
  let shown = "";
  const draw = () => {
    const all = underway.all.filter(isShown);
    const now = JSON.stringify(all.map(({ id, state, problem }) => [id, state, problem]));
    if (now !== shown) element.replaceChildren(...all.map((sent) => row(sent, onEdit)));
    shown = now;
  };
  underway.addEventListener("change", draw);
  draw();
  return element;
}

function row(sent, onEdit) {
  const { id, kind, state, text, files = [], decision, problem } = sent;
  const edit = () => {
    onEdit(sent);
    dismiss(id);
  };
  const buttons = [
    state === "refused" && kind === "steer" && onEdit && button("Edit", edit),
    state === "refused" && button("Dismiss", () => dismiss(id)),
    state === "sending" && problem && button("Stop trying", () => dismiss(id)),
  ].filter(Boolean);
  return h(
    "li",
    h("header", h("strong", revealed(titleOf(sent))), stateLine(sent)),
    (text || decision?.text) && prose(text || decision.text),
    files.length > 0 && h("div.origin", files.map((file) => h("span.label", file.name))),
    buttons.length > 0 && h("div.buttons", buttons),
  );
}

function titleOf({ kind, turn, decision }) {
  if (decision) return verdict(decision);
  return kind === "cancel" && turn ? "Stop" : (TITLES[kind] ?? kind[0].toUpperCase() + kind.slice(1));
}
