// The buttons that act on an open run. Only those that apply, and that the caller may use, are shown.

import { may, mayStop } from "./account.js";
import { ask } from "./dialog.js";
import { button, h } from "./dom.js";
import { href } from "./router.js";
import { control } from "./sending.js";

/** `stop` is that of the run's `watch`, which also lists what has been sent and isn't done. */
export function controls(id, stop) {
  let detail;
  const askCancel = () => {
    const text = "What is in flight is stopped for good, with any sub-agents. In a conversation, only the current turn ends.";
    return ask({ title: "Cancel this run?", body: h("p", text), verb: "Cancel the run", act: stop, isGrave: true });
  };
  const all = {
    chat: h("a.button", { href: href("chat", id) }, "Open as a chat"),
    // One button, so that it keeps the focus.
    pause: button("Pause", () => control(id, detail.status.state === "paused" ? "resume" : "pause")),
    cancel: button("Cancel…", askCancel),
  };
  const element = h("div.buttons.controls", Object.values(all));
  for (const each of element.children) each.hidden = true;

  function show(latest) {
    const { summary, status, accepted } = (detail = latest);
    const isBeingCancelled = summary.kind !== "conversation" && accepted.some((each) => each.kind === "cancel");
    const isBusy = !["ended", "idle"].includes(status.state) && !isBeingCancelled;
    const isUsers = !summary.parent_id && summary.kind !== "undo" && !summary.is_rehearsal;
    const applies = {
      chat: summary.kind === "conversation",
      pause: isBusy && may("control"),
      cancel: isBusy && (isUsers ? mayStop() : may("control")),
    };
    all.pause.textContent = status.state === "paused" ? "Resume" : "Pause";
    for (const [name, each] of Object.entries(all)) each.hidden = !applies[name];
  }

  return { element, show };
}
