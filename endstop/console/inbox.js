// The inbox. Cards are only ever added at the end, and stay once settled, so that nothing moves under the pointer.

import { may } from "./account.js";
import { get, journal, runPath } from "./api.js";
import { keepFresh } from "./connection.js";
import { announce, button, field, h, refill, select, setText, setTitle } from "./dom.js";
import { agentFilter, filterForm, labelFilter } from "./filters.js";
import { count, plural } from "./format.js";
import { ItemCard, keyOf } from "./item.js";
import { empty, failure, loading } from "./notices.js";
import { Presence } from "./presence.js";
import { href } from "./router.js";
import { notAccepted, onSent } from "./sending.js";
import { UnderwayList } from "./underway.js";

const PAGE = 50;
// Each reading lists all that waits, which takes the server one request for so many runs.
const LISTED_AT_ONCE = 200;
// An open item may be missing from a listing, and its run is then asked about it only so often.
const RECHECK_MS = 10_000;
// How far back in a run's journal to look for who settled an item.
const LOOK_BACK = 300;
const KINDS = [
  ["", "Any"],
  ["approval", "Approvals"],
  ["question", "Questions"],
  ["confirmation", "Confirmations"],
  ["budget", "Budgets"],
];

export function inboxScreen({ query }, signal) {
  const [agent, kind, search, cursor] = ["agent", "kind", "search", "cursor"].map((name) => query.get(name) ?? "");
  const label = query.getAll("label");
  /** The latest card of each item, for as long as it is open or listed. */
  const cards = new Map();
  const checkedAt = new WeakMap();
  const heading = h("h1", { tabindex: -1 }, "Inbox");
  const tally = h("span.muted");
  const list = h("div.items");
  const foot = h("div", loading());
  const pages = h("nav.buttons.pages", { "aria-label": "Pages" });
  const presence = new Presence(signal);
  const strays = new UnderwayList({ showsRun: true });
  const agents = agentFilter(query, signal);
  const clear = button("Clear settled", () => {
    for (const card of list.querySelectorAll(".settled")) card.remove();
    heading.focus();
    showTotals();
  });
  const unsettled = () => [...cards.values()].filter((card) => !card.isSettled);
  let page = null;

  function showTotals() {
    const accepted = unsettled().filter((card) => card.accepted);
    const waiting = unsettled().length - accepted.length + page.total - page.items.length;
    setText(tally, `${count(waiting)} waiting${accepted.length ? `, ${count(accepted.length)} accepted` : ""}`);
    setTitle(waiting ? `(${count(waiting)}) Inbox` : "Inbox");
    clear.classList.toggle("absent", !list.querySelector(".settled"));
    presence.follow((accepted[0] ?? unsettled()[0])?.item.run_id, accepted.length > 0);
    const link = (text, to) => h("a.button", { href: href("inbox", "", { agent, kind, search, label, cursor: to }) }, text);
    refill(pages, Boolean(cursor) && link("Back to the oldest"), page.next && link("Next page", page.next));
    const unreadable = `${plural(page.encrypted, "encrypted run")} may be waiting. Start the server with --codec.`;
    refill(foot, page.encrypted ? h("p.notice", unreadable) : !list.firstChild && nothing());
    showStrays();
  }

  function nothing() {
    if (cursor && page.total) return empty("Nothing is waiting on this page", "Older items are.");
    if (agent || kind || search || label.length) return empty("Nothing is waiting", "No item matches these filters.");
    return empty("Nothing is waiting", "Approvals and questions appear here as agents ask for them.");
  }

  /** A decision may be refused when its card is no longer there, as after a reload. */
  function showStrays() {
    const hasCard = ({ id }) => unsettled().some((card) => card.sentId === id);
    if (page) strays.show(notAccepted().filter((sent) => sent.kind === "decision" && !hasCard(sent)));
  }

  function add(items) {
    const isNew = (item) => !cards.has(keyOf(item)) || isAskedAgain(cards.get(keyOf(item)), item);
    const fresh = items.filter(isNew);
    for (const item of fresh) {
      const card = new ItemCard(item, { showsRun: true, signal, onChange: () => onChange(card) });
      cards.set(keyOf(item), card);
      list.append(card.element);
    }
    if (fresh.length) announce(`${plural(fresh.length, "new item")} in the inbox.`);
  }

  function onChange(card) {
    checkedAt.delete(card);
    showTotals();
    refresh();
  }

  async function load() {
    page = await get("pending", { asked_by: agent, kind, search, label, cursor, limit: PAGE }, signal);
    const listed = new Map(page.items.map((item) => [keyOf(item), item]));
    offer(agents.querySelector("select"), page.agents);
    add(page.items);
    showTotals();
    for (const [key, card] of cards) {
      const item = listed.get(key);
      card.update(item ?? { ...card.item, decision: null });
      if (card.isSettled && !item) cards.delete(key);
      const isInDoubt = item ? card.accepted && !item.decision : !(Date.now() - checkedAt.get(card) < RECHECK_MS);
      if (isInDoubt && !card.isSettled && (await isStillOpen(card, signal)) && !item) checkedAt.set(card, Date.now());
    }
    showTotals();
  }

  const onError = (error) => {
    if (!list.firstChild || !error.isPassing) refill(foot, failure("The inbox can't be read", error, refresh));
  };
  const seconds = () => Math.min(2 * Math.ceil(((page?.total ?? 0) + 1) / LISTED_AT_ONCE), 30);
  const refresh = keepFresh(signal, load, { seconds, onError });
  onSent(showStrays, signal);
  clear.classList.add("absent");
  setTitle("Inbox");
  const words = h("input", { name: "search", type: "search", value: search, placeholder: "Any words" });
  const kinds = KINDS.filter(([each]) => each !== "budget" || may("decide") || may("inspect"));
  const filters = filterForm(
    "inbox",
    field("Search", words),
    field("Kind", select({ name: "kind" }, kinds, kind)),
    agents,
    labelFilter(query),
  );
  const header = h("header.heading", heading, tally, clear);
  return h("div.page.narrow.inbox", header, filters, list, strays.element, foot, pages, presence.element);
}

/** Sub-agents, and agents that were handed a run, ask too. */
function offer(choice, names) {
  const present = [...choice.options].map((option) => option.value);
  choice.append(...names.filter((name) => !present.includes(name)).map((name) => h("option", name)));
}

function isAskedAgain(card, item) {
  return card.isSettled && Date.parse(item.asked_at) > Date.parse(card.item.asked_at);
}

/** A listing lags and has pages, so only the run can say what has become of an item. The card is told. */
async function isStillOpen(card, signal) {
  const { run_id: runId, id, arguments: asked } = card.item;
  const askedAt = performance.now();
  try {
    const { status, pending, accepted } = await get(runPath(runId), {}, signal);
    const open = pending.find((item) => item.id === id && JSON.stringify(item.arguments) === JSON.stringify(asked));
    const decision = open?.decision ?? accepted.find((each) => each.item === id)?.decision;
    if (open) card.update({ ...card.item, refusal: open.refusal });
    if (open || decision) {
      card.confirm(decision, askedAt);
      return !decision;
    }
    const events = await journal(runId, Math.max(0, status.cursor - LOOK_BACK), status.cursor, signal);
    card.settle(events.findLast((event) => event.type === "decided" && event.id === id) ?? "No longer waiting");
  } catch (error) {
    if (error.status !== 404) throw error;
    card.settle("Its run is gone");
  }
  return false;
}
