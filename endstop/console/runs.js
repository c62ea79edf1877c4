// The list of runs, under its filters and their totals.

import { may } from "./account.js";
import { get } from "./api.js";
import { keepFresh } from "./connection.js";
import { field, h, refill, select, setTitle } from "./dom.js";
import { agentFilter, filterForm, labelFilter } from "./filters.js";
import { ago, compact, cost, dateTime, duration, secondsBetween, tokensOf } from "./format.js";
import { empty, failure, loading } from "./notices.js";
import { href, runLink } from "./router.js";
import { usagePanel } from "./usage.js";
import { badge, labels } from "./values.js";
import { ENDINGS, STATES } from "./words.js";

const PAGE = 25;
const HOUR_MS = 3_600_000;
const HOURS = new Map([
  ["1h", 1],
  ["24h", 24],
  ["7d", 7 * 24],
  ["30d", 30 * 24],
]);
const RANGES = [
  ["1h", "Last hour"],
  ["24h", "Last 24 hours"],
  ["7d", "Last 7 days"],
  ["30d", "Last 30 days"],
  ["all", "Any time"],
  ["between", "Between…"],
];
const SUB_AGENTS = [
  ["", "Not listed"],
  ["listed", "Listed"],
];

export function runsScreen({ query }, signal) {
  const range = query.get("range") ?? (query.has("since") || query.has("until") ? "between" : "7d");
  // A cursor belongs to one query, so the later pages keep the first one's time.
  const now = Number(query.get("at")) || Date.now();
  const times = HOURS.has(range) ? { since: new Date(now - HOURS.get(range) * HOUR_MS).toISOString() } : {};
  const named = ["agent", "state", "ending", ...(range === "between" ? ["since", "until"] : [])];
  const filter = {
    ...Object.fromEntries(named.map((name) => [name, query.get(name)])),
    label: query.getAll("label"),
    ...times,
  };
  const cursor = query.get("cursor");
  const results = h("div", loading());
  const pageAt = (next) =>
    href("runs", "", { ...Object.fromEntries(query), label: filter.label, cursor: next, at: next && now });

  async function load() {
    const { runs, next } = await get(
      "runs",
      { ...filter, top_level: !query.has("sub_agents"), limit: PAGE, cursor },
      signal,
    );
    // New runs push the others down, which must not happen to one who is about to choose.
    if (results.querySelector("table:hover, a:focus")) return;
    const links = [
      cursor && h("a.button", { href: pageAt(null) }, "Newest"),
      next && h("a.button", { href: pageAt(next) }, "Older"),
    ];
    const none = empty(
      "No runs here",
      next
        ? "None on this page matches, but older ones may."
        : "No run matches these filters. Try a longer time, or fewer of them.",
    );
    refill(results, runs.length ? table(runs) : none, h("nav.buttons.pages", { "aria-label": "Pages" }, links));
  }

  const onError = (error) => {
    if (!results.querySelector("table") || !error.isPassing)
      refill(results, failure("The runs can't be listed", error, refresh));
  };
  const refresh = keepFresh(signal, load, { seconds: 4, onError });
  setTitle("Runs");
  return h(
    "div.page",
    h("header.heading", h("h1", { tabindex: -1 }, "Runs")),
    filters(query, range, signal),
    may("inspect") && usagePanel(filter, signal),
    results,
  );
}

function filters(query, range, signal) {
  const choice = (label, name, words) =>
    field(
      label,
      select({ name }, [["", "Any"], ...words.map((word) => [word, word.replaceAll("_", " ")])], query.get(name) ?? ""),
    );
  const time = (label, name) =>
    field(label, h("input", { name, type: "datetime-local", value: localTime(query.get(name)) }));
  return filterForm(
    "runs",
    agentFilter(query, signal),
    choice("State", "state", STATES),
    choice("Ending", "ending", ENDINGS),
    field("Started", select({ name: "range" }, RANGES, range)),
    range === "between" && [time("From", "since"), time("Until", "until")],
    may("inspect") && field("Sub-agents", select({ name: "sub_agents" }, SUB_AGENTS, query.get("sub_agents") ?? "")),
    labelFilter(query),
  );
}

function localTime(iso) {
  const date = new Date(iso ?? NaN);
  return Number.isNaN(date.getTime())
    ? ""
    : new Date(date - date.getTimezoneOffset() * 60_000).toISOString().slice(0, 16);
}

function table(runs) {
  const head = [
    ["Run", "Agent", "State", "Labels", "Started"].map((name) => h("th", name)),
    ["Took", ...(may("inspect") ? ["Tokens", "Cost"] : [])].map((name) => h("th.number", name)),
  ];
  return h("table.panel.runs", { "aria-label": "Runs" }, h("thead", h("tr", head)), h("tbody", runs.map(row)));
}

function row(run) {
  const kind = run.parent_id ? "sub-agent" : run.kind !== "run" && run.kind;
  return h(
    "tr",
    h("td.name", runLink(run.id), kind && h("span.muted", ` ${kind}`)),
    h("td", run.is_readable ? run.agent : `${run.agent} (encrypted)`),
    h("td.state", badge(run.ending ?? run.state)),
    h("td.labels", labels(run.labels)),
    h("td.muted.when", { title: dateTime(run.started_at) }, ago(run.started_at)),
    h("td.number.wide", run.ended_at && duration(secondsBetween(run.started_at, run.ended_at))),
    may("inspect") && [h("td.number.wide", run.usage && compact(tokensOf(run.usage))), h("td.number", cost(run.usage))],
  );
}
