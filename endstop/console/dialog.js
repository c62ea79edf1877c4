// Asking before something is done.

import { button, form, h, whileBusy } from "./dom.js";
import { problemLine } from "./notices.js";

/**
 * Shows a dialog, and calls `act` when it is confirmed. If that throws, the dialog stays, with the reason.
 * Resolves to whether it was carried out. With `isGrave`, the focus starts on the way out.
 */
export function ask({ title, body, verb, act, isGrave = false }) {
  const problem = problemLine();
  const back = button("Go back", () => dialog.close());
  back.autofocus = isGrave;
  const confirm = () =>
    whileBusy(dialog, async () => {
      try {
        await act();
        dialog.close("done");
      } catch (error) {
        problem.textContent = error.message;
        problem.scrollIntoView({ block: "nearest" });
      }
    });
  const buttons = h("div.buttons", back, h(isGrave ? "button.danger" : "button.primary", verb));
  const dialog = h("dialog", { "aria-label": title }, form("form", confirm, h("h2", title), body, problem, buttons));
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => {
      dialog.remove();
      resolve(dialog.returnValue === "done");
    });
  });
}

export function closeDialogs() {
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
}
