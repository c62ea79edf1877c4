// The way in: it signs the caller in, and shows the screen that the address names.

import { become, isCustomer, leave, may, me, signIns } from "./account.js";
import { auth, get, post } from "./api.js";
import { chatScreen } from "./chat.js";
import { setSignedOut } from "./connection.js";
import { costsScreen, maySeeCosts } from "./costs.js";
import { closeDialogs } from "./dialog.js";
import { fill, h, setTitle } from "./dom.js";
import { inboxScreen } from "./inbox.js";
import { isSupported } from "./json.js";
import { empty, failure, loading } from "./notices.js";
import { maySeeNotifications, notificationsScreen } from "./notifications.js";
import { maySeeQuotas, quotasScreen } from "./quotas.js";
import { currentRoute, takeToken } from "./router.js";
import { runScreen } from "./run.js";
import { runsScreen } from "./runs.js";
import { signInScreen } from "./sign-in.js";

const [gate, screen, nav, account] = ["gate", "screen", "nav", "account"].map((id) => document.getElementById(id));

// Each takes the route, and a signal that aborts when the screen is left. It returns its element.
const SCREENS = new Map([
  ["inbox", inboxScreen],
  ["runs", (route, signal) => (route.id ? runScreen : runsScreen)(route, signal)],
  ["chat", chatScreen],
  ["costs", costsScreen],
  ["quotas", quotasScreen],
  ["notifications", notificationsScreen],
]);

// The screens that aren't offered to everyone.
const IS_OFFERED = new Map([
  ["#/inbox", () => !isCustomer()],
  ["#/runs", () => !isCustomer()],
  ["#/costs", maySeeCosts],
  ["#/quotas", maySeeQuotas],
  ["#/notifications", maySeeNotifications],
]);

let leaving = new AbortController();
let token = null;

function showScreen() {
  // A customer has only the chat, and so begins there.
  if (isCustomer() && /^#?\/?$/.test(location.hash)) history.replaceState(null, "", "#/chat");
  const route = currentRoute();
  const focused = screen.contains(document.activeElement) && document.activeElement.name;
  const isFirst = !screen.firstChild;
  closeDialogs();
  leaving.abort();
  leaving = new AbortController();
  for (const link of nav.children) link.ariaCurrent = link.hash === `#/${route.screen}` ? "page" : null;
  const make =
    SCREENS.get(route.screen) ?? (() => empty("There is no such page", h("a", { href: "#/inbox" }, "Go to the inbox")));
  fill(screen, may("read") ? make(route, leaving.signal) : empty("This token can't read runs", "Sign in with another."));
  // A filter that was just changed keeps the focus. Otherwise a keyboard starts at the new screen's heading.
  const next = (focused && screen.querySelector(`[name="${focused}"]`)) || screen.querySelector("h1");
  if (!isFirst) next?.focus();
}

/** The screen is only hidden meanwhile, so that what was typed into it outlasts a new sign-in. */
function showGate(content) {
  fill(gate, content);
  gate.hidden = !content;
  screen.hidden = nav.hidden = account.hidden = Boolean(content);
  setSignedOut(Boolean(content));
}

function showSignIn(reason) {
  closeDialogs();
  setTitle("Sign in");
  showGate(signInScreen(reason, enter));
  gate.querySelector("input").focus();
}

/** It `isQuiet` if another tab has told of the sign-in. */
async function enter(isQuiet = false) {
  const caller = await get("me");
  if (!isQuiet) signIns.postMessage(caller.id);
  if (me.id && caller.id !== me.id) return leave({ keepsAddress: screen.dataset.address !== location.hash });
  const isBack = screen.dataset.address === location.hash;
  await become(caller);
  for (const link of nav.children) link.hidden = IS_OFFERED.has(link.hash) && !IS_OFFERED.get(link.hash)();
  showGate(null);
  if (isBack) setTitle(screen.querySelector("h1")?.textContent ?? "Console");
  else showScreen();
}

async function start() {
  token = takeToken() ?? token;
  delete screen.dataset.address;
  showGate(loading());
  let reason = "";
  try {
    // An old link does no harm to one who is signed in already.
    if (token) {
      await post("session", { token }).catch((error) => {
        if (error.status !== 401) throw error;
        reason = error.message;
      });
    }
    token = null;
    await enter();
  } catch (error) {
    if (error.status === 401) showSignIn(reason);
    else showGate(failure("The console can't start", error, start));
  }
}

auth.addEventListener("refused", () => {
  if (screen.hidden) return;
  screen.dataset.address = location.hash;
  showSignIn("You have been signed out. Sign in to go on where you were.");
  // The cookie may have become another user's without any tab's knowing.
  get("me").then((caller) => caller.id !== me.id && leave(), () => null);
});

signIns.onmessage = ({ data: id }) => {
  if (me.id && id !== me.id) leave();
  else if (id && gate.querySelector(".sign-in")) enter(true).catch(() => null);
};

// A page that the Back button restores has heard of no sign-out meanwhile.
window.addEventListener("pageshow", (event) => event.persisted && location.reload());

window.addEventListener("hashchange", () => {
  if ((token = takeToken())) start();
  else if (!screen.hidden) showScreen();
});

if (isSupported) start();
else showGate(empty("This browser is too old", "It would round large numbers in what you approve. Please update it."));
