// Who is at the console, and whose name goes on a decision.

import { remove } from "./api.js";
import { ask } from "./dialog.js";
import { button, field, fill, h } from "./dom.js";
import { forgetAll, recall, remember } from "./storage.js";

/** The answer to `GET /me`. */
export const me = {};

let typedName = recall("localStorage", "name");

export const may = (right) => me.may.includes(right);

/** A run's user may answer its questions and stop it, with no more than the right to start. */
export const mayStop = () => may("control") || may("start");
export const maySettle = (item) => may("decide") || (item.kind === "question" && may("start"));

// The server's own token is shared, so its name says nothing of who decided.
const isShared = () => !me.is_confined && me.name === "operator";

export function showAccount(caller = me) {
  Object.assign(me, caller);
  const name = isShared() ? button(typedName ?? "Your name", askName, "quiet") : h("span", me.name);
  fill(document.getElementById("account"), name, button("Sign out", signOut, "quiet"));
}

/** The fields that sign a decision, or null if the person wouldn't give a name. */
export async function signature() {
  if (!isShared()) return {};
  return typedName || (await askName()) ? { by: typedName } : null;
}

function askName() {
  const input = h("input", {
    required: true,
    maxlength: 100,
    pattern: ".*\\S.*",
    autocomplete: "name",
    value: typedName,
  });
  const act = () => {
    remember("localStorage", "name", (typedName = input.value.trim()));
    document.getElementById("account").firstChild.textContent = typedName;
  };
  const hint = "It is recorded with each of your decisions. This browser keeps it until you sign out.";
  return ask({ title: "Who is deciding?", body: field("Your name", input, hint), verb: "Save", act });
}

async function signOut() {
  const act = async () => {
    await remove("session");
    forgetAll("localStorage");
    forgetAll("sessionStorage");
    location.reload();
  };
  await act().catch((error) =>
    ask({ title: "You are still signed in", body: h("p", error.message), verb: "Try again", act }),
  );
}
