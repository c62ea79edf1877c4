// The sign-in screen. The token is exchanged for a cookie that scripts can't read, and isn't kept.

import { post } from "./api.js";
import { field, form, h, whileBusy } from "./dom.js";
import { problemLine } from "./notices.js";

export function signInScreen(reason, onSignedIn) {
  const token = h("input", { type: "password", required: true, autocomplete: "current-password" });
  const problem = problemLine();
  problem.textContent = reason;
  token.addEventListener("input", () => (problem.textContent = ""));
  const submit = () =>
    whileBusy(element, async () => {
      try {
        await post("session", { token: token.value.trim() });
        await onSignedIn();
      } catch (error) {
        problem.textContent = error.message;
        token.select();
      }
    });
  const hint = ["Open the link that ", h("code", "endstop serve"), " printed, or paste the token that you were given."];
  const element = form(
    "form.panel.sign-in",
    submit,
    h("h1", "Sign in"),
    h("p.muted", hint),
    field("Token", token),
    problem,
    h("button.primary", "Sign in"),
  );
  return element;
}
