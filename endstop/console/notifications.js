// The notifications that a receiver hasn't taken, and sending them again.
//
// One that was sent again stays in the server's list, with no tries, until it is delivered. So the list itself says
// what has been accepted, and reads the same in every browser.

import { may, me } from "./account.js";
import { get } from "./api.js";
import { keepFresh } from "./connection.js";
import { ask } from "./dialog.js";
import { announce, button, h, refill, setTitle } from "./dom.js";
import { dateTime, plural } from "./format.js";
import { empty, failure, loading } from "./notices.js";
import { href, runLink } from "./router.js";
import { dismiss, notAccepted, onSent, send, stateLine } from "./sending.js";
import { labels, revealed } from "./values.js";

const PAGE = 25;
const NO_RECEIVER = "No worker has this receiver any more. Start one that has, and then send it again.";

// A receiver hears of every tenant.
export const maySeeNotifications = () => may("read") && may("inspect") && !me.is_confined;

const awaitsItsTry = (told) => told.tries === 0 && told.next_try_at !== null;
const covers = ({ body }, told) =>
  body.ids ? body.ids.includes(told.id) : (body.receiver ?? told.receiver) === told.receiver;
const resend = (body) =>
  send({ kind: "resend", id: JSON.stringify(["resend", body]), path: "notifications/resend", body });

export function notificationsScreen({ query }, signal) {
  setTitle("Notifications");
  if (!maySeeNotifications())
    return empty("This token can't see notifications", "They tell of every tenant, so a confined token can't.");
  const title = h("h1", { tabindex: -1 }, "Failed notifications");
  if (!me.has_database) {
    const why = "Notifications are kept in a database. Give this server the ENDSTOP_DATABASE_URL of its workers.";
    return h("div.page", h("header.heading", title), empty("This server has no database", why));
  }
  const [receiver, cursor] = [query.get("receiver"), query.get("cursor")];
  const results = h("div.stack", loading());
  const sendAll = button("Send all again…", () => askToSendAll(receiver));
  sendAll.hidden = true;
  let page = null;
  // What the server has accepted since the list was last asked for, and the notifications that it passed over.
  let accepted = [];
  const passedOver = new Set();

  function draw() {
    if (!page) return;
    const { notifications, next } = page;
    const underway = [...accepted, ...notAccepted().filter((sent) => sent.kind === "resend")];
    const cards = notifications.map((told) =>
      card(
        told,
        underway.find((sent) => covers(sent, told)),
        passedOver.has(told.id),
      ),
    );
    const links = [
      cursor && h("a.button", { href: href("notifications", "", { receiver }) }, "Newest"),
      next && h("a.button", { href: href("notifications", "", { receiver, cursor: next }) }, "Older"),
    ];
    const none = empty(
      `No ${cursor ? "older " : ""}notification is failing`,
      "One leaves this list once it is delivered.",
    );
    const focused = results.contains(document.activeElement) && document.activeElement.closest("li");
    sendAll.hidden = !(may("control") && (next || !notifications.every(awaitsItsTry)));
    refill(
      results,
      cards.length ? h("ul.plain.panel.notifications", { "aria-label": "Failed notifications" }, cards) : none,
      (cursor || next) && h("nav.buttons.pages", { "aria-label": "Pages" }, links),
    );
    if (focused && !focused.isConnected) (document.getElementById(focused.id) ?? title).focus({ preventScroll: true });
  }

  async function load() {
    const before = accepted;
    page = await get("notifications/failed", { receiver, cursor, limit: PAGE }, signal);
    accepted = accepted.filter((sent) => !before.includes(sent));
    for (const told of page.notifications) {
      const tookNone = before.some((sent) => covers(sent, told) && sent.reply.count === 0);
      if (told.next_try_at) passedOver.delete(told.id);
      else if (tookNone) passedOver.add(told.id);
    }
    draw();
  }

  const hear = (sent) => {
    if (sent?.kind === "resend" && sent.state === "accepted") {
      accepted = [...accepted, sent];
      announce(`${plural(sent.reply.count, "notification")} will be sent again.`);
      refresh();
    }
    draw();
  };
  const onError = (error) => {
    if (page && error.isPassing) return;
    page = null;
    refill(results, failure("The notifications can't be listed", error, refresh));
  };
  const refresh = keepFresh(signal, load, { seconds: 3, onError });
  onSent(hear, signal);
  const only =
    receiver &&
    h("p.muted", "Only those for ", revealed(receiver), ". ", h("a", { href: href("notifications") }, "Show all"));
  return h("div.page.narrow", h("header.heading", title, sendAll), only, results);
}

function askToSendAll(receiver) {
  const whose = receiver ? ["for ", revealed(receiver)] : "of every receiver";
  const body = h("p", "Each failed notification ", whose, ", on all pages, is sent now and tried for three more days.");
  return ask({
    title: "Send all again?",
    body,
    verb: "Send all again",
    act: () => resend(receiver ? { receiver } : {}),
  });
}

function card(told, sent, wasPassedOver) {
  const { id, receiver, tries, next_try_at: nextTry } = told;
  // An undo succeeds whatever it left standing, so that word would mislead.
  const isMisleading = told.kind === "undo" && told.ending === "success";
  const detail = !isMisleading && (told.ending ?? told.decision ?? told.item_kind);
  const what = [["turn", "undo"].includes(told.kind) && told.kind, told.type, detail && `(${detail})`]
    .filter(Boolean)
    .join(" ");
  const tried = `Tried ${tries === 1 ? "once" : plural(tries, "time")}.`;
  const [tone, state, more] = awaitsItsTry(told)
    ? ["busy", "queued again", "It waits for a worker that has this receiver, and isn't delivered yet."]
    : nextTry
      ? ["wary", "failing", `${tried} The next try is at ${dateTime(nextTry)}.`]
      : ["bad", "given up", tried];
  const maySend = may("control") && !awaitsItsTry(told) && !sent;
  return h(
    "li",
    { id, tabindex: -1 },
    h(
      "div",
      h(
        "p.chips",
        h(`span.badge.${tone}`, state),
        h("strong", what.replaceAll("_", " ")),
        told.run_id ? runLink(told.run_id) : h("a.id", { href: href("quotas") }, told.quota),
        labels(told.labels),
      ),
      h(
        "p",
        "To ",
        h("a", { href: href("notifications", "", { receiver }) }, revealed(receiver)),
        ": ",
        revealed(told.fault),
      ),
      h("small", `It happened on ${dateTime(told.time)}. ${more}`),
      sent && stateLine(sent),
      wasPassedOver && !sent && h("p.problem", { role: "alert" }, NO_RECEIVER),
    ),
    sent?.state === "refused" && button("Dismiss", () => dismiss(sent.id)),
    maySend && button("Send again", () => resend({ ids: [id] })),
  );
}
