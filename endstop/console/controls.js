// The buttons that act on an open run. Only those that apply, and that the caller may use, are shown.

import { may, mayStop } from "./account.js";
import { post, runPath } from "./api.js";
import { ask } from "./dialog.js";
import { button, h, whileBusy } from "./dom.js";
import { href } from "./router.js";

export function controls(id, problem, refresh) {
  let detail;
  const send = (verb, body) => post(runPath(id, `/${verb}`), body);
  const direct = (verb) => () =>
    whileBusy(element, async () => {
      problem.textContent = "";
      await send(verb).then(refresh, (error) => (problem.textContent = error.message));
    });
  const grave = (title, text, verb, act) => () => ask({ title, body: h("p", text), verb, act, isGrave: true });
  const all = {
    chat: h("a.button", { href: href("chat", id) }, "Open as a chat"),
    // One button, so that it keeps the focus.
    pause: button("Pause", () => direct(detail.status.state === "paused" ? "resume" : "pause")()),
    cancel: button(
      "Cancel…",
      grave(
        "Cancel this run?",
        "What is in flight is stopped for good, with any sub-agents. In a conversation, only the current turn ends.",
        "Cancel the run",
        () => send("cancel").then(refresh),
      ),
    ),
  };
  const element = h("div.buttons.controls", Object.values(all));
  for (const each of element.children) each.hidden = true;

  function show(latest) {
    const { summary, status } = (detail = latest);
    const isBusy = !["ended", "idle"].includes(status.state);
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
