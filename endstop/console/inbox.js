// The inbox. Cards are only ever added at the end, and stay once settled, so that nothing moves under the pointer.

import { get, journal, runPath } from "./api.js";
import { keepFresh } from "./connection.js";
import { announce, button, h, refill, setText, setTitle } from "./dom.js";
import { agentFilter, filterForm, labelFilter } from "./filters.js";
import { plural } from "./format.js";
import { ItemCard, keyOf, verdict } from "./item.js";
import { empty, failure, loading } from "./notices.js";

const PAGE = 100;
// An open item may be missing from a full page, and its run is then asked about it only so often.
const RECHECK_MS = 30_000;
// How far back in a run's journal to look for who settled an item.
const LOOK_BACK = 300;

export function inboxScreen({ query }, signal) {
  const filter = { agent: query.get("agent"), label: query.getAll("label"), limit: PAGE };
  /** The latest card of each item, for as long as it is open or listed. */
  const cards = new Map();
  const heading = h("h1", { tabindex: -1 }, "Inbox");
  const tally = h("span.muted");
  const list = h("div.items");
  const foot = h("div", loading());
  const clear = button("Clear settled", () => {
    for (const card of list.querySelectorAll(".settled")) card.remove();
    heading.focus();
    showTotals();
  });
  const checkedAt = new WeakMap();
  const countOpen = () => [...cards.values()].filter((card) => !card.isSettled).length;
  let hasMore = false;
  let unreadable = 0;

  function showTotals() {
    const open = `${countOpen()}${hasMore ? "+" : ""}`;
    setText(tally, `${open} waiting`);
    setTitle(open === "0" ? "Inbox" : `(${open}) Inbox`);
    clear.classList.toggle("absent", !list.querySelector(".settled"));
    const where =
      filter.agent || filter.label.length
        ? "No item matches these filters."
        : "Approvals and questions appear here as agents ask for them.";
    if (hasMore)
      refill(foot, h("p.notice", "More are waiting. They follow as these are settled, or you can filter for them."));
    else if (unreadable)
      refill(foot, h("p.notice", `${plural(unreadable, "encrypted run")} may be waiting. Start the server with --codec.`));
    else refill(foot, !list.firstChild && empty("Nothing is waiting", where));
  }

  async function load() {
    const { items, more, encrypted } = await get("pending", filter, signal);
    unreadable = encrypted;
    const listed = new Map(items.map((item) => [keyOf(item), item]));
    const unseen = [...listed].filter(([key, item]) => !cards.has(key) || isAskedAgain(cards.get(key), item));
    const fresh = unseen.sort(([, a], [, b]) => askedAt(a) - askedAt(b)).slice(0, PAGE - countOpen());
    for (const [key, item] of fresh) {
      cards.set(key, new ItemCard(item, { showsRun: true, onSettled: showTotals }));
      list.append(cards.get(key).element);
    }
    if (fresh.length) announce(`${plural(fresh.length, "new item")} in the inbox.`);
    hasMore = more || fresh.length < unseen.length;
    showTotals();
    for (const [key, card] of cards) {
      card.update(listed.get(key) ?? card.item);
      if (listed.has(key)) continue;
      if (card.isSettled) cards.delete(key);
      if (card.isSettled || card.element.ariaBusy || (more && Date.now() - checkedAt.get(card) < RECHECK_MS)) continue;
      await explainAbsence(card, signal);
      checkedAt.set(card, Date.now());
    }
  }

  const onError = (error) => {
    if (!list.firstChild || !error.isPassing) refill(foot, failure("The inbox can't be read", error, refresh));
  };
  const refresh = keepFresh(signal, load, { seconds: 2, onError });
  clear.classList.add("absent");
  setTitle("Inbox");
  const filters = filterForm("inbox", agentFilter(query, signal), labelFilter(query));
  return h("div.page.narrow", h("header.heading", heading, tally, clear), filters, list, foot);
}

const askedAt = (item) => Date.parse(item.asked_at) || 0;

function isAskedAgain(card, item) {
  return card.isSettled && Date.parse(item.asked_at) > Date.parse(card.item.asked_at);
}

/** A listing lags and has pages, so only the run can say that an item has been settled. */
async function explainAbsence(card, signal) {
  const { run_id: runId, id, arguments: asked } = card.item;
  try {
    const { status, pending } = await get(runPath(runId), {}, signal);
    const isSame = (item) => item.id === id && JSON.stringify(item.arguments) === JSON.stringify(asked);
    if (pending.some(isSame)) return;
    const events = await journal(runId, Math.max(0, status.cursor - LOOK_BACK), status.cursor, signal);
    const decided = events.findLast((event) => event.type === "decided" && event.id === id);
    card.settle(decided ? verdict(decided) : "Settled elsewhere", decided?.decision ?? "ended");
  } catch (error) {
    if (error.status !== 404) throw error;
    card.settle("Its run is gone", "ended");
  }
}
