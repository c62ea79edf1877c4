// The quotas that the caller may see, each with what is used of it.

import { may, me } from "./account.js";
import { get } from "./api.js";
import { meter } from "./chart.js";
import { keepFresh } from "./connection.js";
import { button, h, refill, setTitle } from "./dom.js";
import { filterForm, labelFilter } from "./filters.js";
import { count, dateTime, dollars, plural } from "./format.js";
import { empty, failure, loading } from "./notices.js";
import { labels, revealed } from "./values.js";

const FIRST_ROWS = 10;
// Receivers are notified at the same share of a cap.
const NEARLY = 0.8;

// Each kind of limit: its field in a quota, and how much of it a `QuotaUse` has taken.
const LIMITS = [
  { name: "Money", field: "usd", format: dollars, taken: (use) => use.usd + use.lost_usd },
  { name: "Tokens a minute", field: "tokens_per_minute", format: count, taken: (use) => use.tokens },
  { name: "Calls at once", field: "max_concurrent_calls", format: count, taken: (use) => use.calls },
];

// A quota counts the runs of every agent, so one who sees only some agents is shown none.
export const maySeeQuotas = () => may("read") && may("inspect") && me.agents === null;

export function quotasScreen({ query }, signal) {
  setTitle("Quotas");
  if (!maySeeQuotas())
    return empty("This token can't see quotas", "That takes the right to inspect the runs of every agent.");
  const heading = h("header.heading", h("h1", { tabindex: -1 }, "Quotas"));
  if (!me.has_database) {
    const why = "Quotas are kept in a database. Give this server the ENDSTOP_DATABASE_URL of its workers.";
    return h("div.page", heading, empty("This server has no database", why));
  }
  const label = query.getAll("label");
  const results = h("div.stack", loading());
  const unfolded = new Set();
  let quotas = [];

  function draw() {
    const unfold = (name) => {
      unfolded.add(name);
      draw();
      const table = [...results.children].find((each) => each.ariaLabel === name).querySelector("tbody");
      if (table?.rows[FIRST_ROWS]) Object.assign(table.rows[FIRST_ROWS], { tabIndex: -1 }).focus();
    };
    const cards = quotas.map((status) => card(status, !unfolded.has(status.quota.name) && unfold));
    refill(results, cards.length ? cards : none(label.length > 0));
  }

  async function load() {
    ({ quotas } = await get("quotas", { label }, signal));
    draw();
  }

  const onError = (error) => refill(results, failure("The quotas can't be read", error, refresh));
  const refresh = keepFresh(signal, load, { seconds: 5, onError });
  return h("div.page", heading, filterForm("quotas", labelFilter(query)), results);
}

function none(isFiltered) {
  if (me.is_confined) return empty("You have no quota of your own", "Quotas that you share with others aren't shown.");
  if (isFiltered) return empty("No quota holds a run with these labels", "Give all the labels that such a run has.");
  return empty("There are no quotas", "Set one with ", h("code", "endstop quota set"), ".");
}

/** The fullest come first. With `unfold`, only the first few are shown. */
function card({ quota, used, resets_at: resetsAt }, unfold) {
  const limits = LIMITS.filter(({ field }) => (quota[field] ?? null) !== null);
  const fullness = (use) => Math.max(...limits.map((limit) => shareOf(quota, limit, use)));
  const shown = used.toSorted((a, b) => fullness(b) - fullness(a)).slice(0, unfold ? FIRST_ROWS : Infinity);
  const row = (use) =>
    h(
      "tr",
      h("th", { scope: "row" }, quota.per ? revealed(use.value) : "Together", standing(quota, use)),
      limits.map((limit) => h("td", { "data-name": limit.name }, gauge(quota, limit, use))),
    );
  const head = h(
    "tr",
    [quota.per ?? "Runs", ...limits.map(({ name }) => name)].map((name) => h("th", name)),
  );
  const unused = quota.per ? `No ${quota.per} is using any of it.` : "Another quota replaces it for all of its runs.";
  return h(
    "section.panel.quota",
    { "aria-label": quota.name },
    h("header", h("h2", quota.name), h("p.muted", terms(quota, resetsAt))),
    used.length ? h("table.figures", h("thead", head), h("tbody", shown.map(row))) : h("p.muted", unused),
    shown.length < used.length &&
      h(
        "p",
        button(`Show all ${count(used.length)}`, () => unfold(quota.name), "link"),
      ),
  );
}

function terms(quota, resetsAt) {
  const limits = [
    resetsAt && `${dollars(quota.usd)} a ${quota.period}`,
    quota.tokens_per_minute && `${count(quota.tokens_per_minute)} tokens a minute`,
    quota.max_concurrent_calls && `${plural(quota.max_concurrent_calls, "call")} at once`,
  ];
  const having = labels(quota.labels).map((each) => [" ", each]);
  const ending = quota.when_spent === "wait" ? "wait for more" : "end";
  return [
    new Intl.ListFormat("en").format(limits.filter(Boolean)),
    quota.per ? ` for each ${quota.per}` : " for all runs",
    having.length > 0 && [" with", having],
    quota.replaces && `, in place of ${quota.replaces}`,
    ".",
    resetsAt && ` Once it is spent, runs ${ending}. It begins anew on ${dateTime(resetsAt)}.`,
  ];
}

/** A cap of nothing is full from the start. */
const shareOf = (quota, { field, taken }, use) => (quota[field] ? taken(use) / quota[field] : 1);

function standing(quota, use) {
  if (use.is_spent) return [" ", h("span.badge.bad", "spent")];
  const isAtRate = LIMITS.slice(1).some((limit) => quota[limit.field] && shareOf(quota, limit, use) >= 1);
  const isNearly = quota.usd > 0 && shareOf(quota, LIMITS[0], use) >= NEARLY;
  return [isNearly && "nearly spent", isAtRate && "at its limit"].map(
    (text) => text && [" ", h("span.badge.wary", text)],
  );
}

function gauge(quota, limit, use) {
  const { field, format, taken } = limit;
  const share = shareOf(quota, limit, use);
  const isMoney = field === "usd";
  const tone = isMoney && use.is_spent ? "bad" : share >= NEARLY ? "wary" : "accent";
  return [
    h("span", format(taken(use)), h("span.muted", ` of ${format(quota[field])}`)),
    meter(share, tone),
    isMoney && use.lost_usd > 0 && h("small", `≈ ${dollars(use.lost_usd)} of that is for calls lost with a worker.`),
    isMoney && use.reserved_usd > 0 && h("small", `Calls under way have reserved ${dollars(use.reserved_usd)}.`),
  ];
}
