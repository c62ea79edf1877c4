// Who is at the console, and whose name goes on a decision. All tabs share one cookie, and so one user.

import { actAs, remove } from "./api.js";
import { ask, closeDialogs } from "./dialog.js";
import { button, field, fill, h } from "./dom.js";
import { plural } from "./format.js";
import { notAccepted, resumeSending } from "./sending.js";
import { forgetUser, keep, kept, onKept, openFor } from "./storage.js";

/** The answer to `GET /me`. */
export const me = {};

/** Each tab says here who has signed in, by the principal's `id`, or null for a sign-out. */
export const signIns = new BroadcastChannel(`endstop:${location.pathname}:user`);

export const may = (right) => me.may.includes(right);

/** A customer sees only the outside of runs and has no say in them, and so is shown none of the staff's tools. */
export const isCustomer = () => !["inspect", "decide", "control"].some(may);

/** A run's user may answer its questions and stop it, with no more than the right to start. */
export const mayStop = () => may("control") || may("start");
export const maySettle = (item) => may("decide") || (item.kind === "question" && may("start"));

// The server's own token is shared, so its name says nothing of who decided.
const isShared = () => !me.is_confined && me.name === "operator";

/** A page only ever has one user. For another, it has to `leave`. */
export async function become(caller) {
  if (!me.id) await openFor(caller.id);
  Object.assign(me, caller);
  actAs(me.id);
  const name = isShared() ? button(kept("name") ?? "Your name", askName, "quiet") : h("span", me.name);
  fill(document.getElementById("account"), name, button("Sign out", askSignOut, "quiet"));
  resumeSending();
}

onKept("name", (name) => (document.getElementById("account").firstChild.textContent = name));

/** Removes all that was the user's, and loads the page anew. The address names the user's runs, so it goes too. */
export async function leave({ keepsAddress = false } = {}) {
  const forgetting = forgetUser();
  closeDialogs();
  document.body.hidden = true;
  if (!keepsAddress) history.replaceState(null, "", location.pathname);
  await forgetting;
  location.reload();
}

/** The fields that sign a decision, or null if the person wouldn't give a name. */
export async function signature() {
  if (!isShared()) return {};
  return kept("name") || (await askName()) ? { by: kept("name") } : null;
}

function askName() {
  const input = h("input", {
    required: true,
    maxlength: 100,
    pattern: ".*\\S.*",
    autocomplete: "name",
    value: kept("name"),
  });
  const hint = "It is recorded with each of your decisions. This browser keeps it until you sign out.";
  const act = () => void keep("name", input.value.trim());
  return ask({ title: "Who is deciding?", body: field("Your name", input, hint), verb: "Save", act });
}

async function signOut() {
  await remove("session");
  signIns.postMessage(null);
  await leave();
}

function askSignOut() {
  const unsent = notAccepted().filter((sent) => sent.state === "sending").length;
  if (unsent) {
    const body = h("p", `The server has yet to accept ${plural(unsent, "thing")} that you sent, which would be lost.`);
    return ask({ title: "Sign out now?", body, verb: "Sign out", act: signOut, isGrave: true });
  }
  return signOut().catch((error) =>
    ask({ title: "You are still signed in", body: h("p", error.message), verb: "Try again", act: signOut }),
  );
}
