// The list of runs, under its filters and their totals.

import { may, me } from "./account.js";
import { get } from "./api.js";
import { keepFresh, sleep } from "./connection.js";
import { field, h, refill, select, setTitle } from "./dom.js";
import { agentFilter, filterForm, labelFilter } from "./filters.js";
import { ago, compact, cost, dateTime, duration, plural, secondsBetween, tokensOf } from "./format.js";
import { empty, failure, loading } from "./notices.js";
import { href, runLink } from "./router.js";
import { usagePanel } from "./usage.js";
import { badge, labels } from "./values.js";
import { ENDINGS, STATES } from "./words.js";

const PAGE = 25;
// New runs push the others down, which must not happen under a pointer that is on its way to one.
const AIMING_MS = 1500;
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
const ANY_FAILURE = "failure";
const OF_A_TURN = "turn:";
const PART_OF_A_RUN = /\/(call_\d|undo)/;

export function runsScreen({ query }, signal) {
  const id = query.get("id")?.trim() || null;
  const range = query.get("range") ?? (query.has("since") || query.has("until") ? "between" : id ? "all" : "7d");
  // A cursor belongs to one query, so the later pages keep the first one's time.
  const now = Number(query.get("at")) || Date.now();
  const times = HOURS.has(range) ? { since: new Date(now - HOURS.get(range) * HOUR_MS).toISOString() } : {};
  const named = ["agent", "state", ...(range === "between" ? ["since", "until"] : [])];
  const filter = {
    ...Object.fromEntries(named.map((name) => [name, query.get(name)])),
    label: query.getAll("label"),
    ...endingFilter(query.get("ending")),
    ...times,
    id_prefix: id,
    // One who gives the id of a sub-agent's run or of an undo wants to find it.
    top_level: !(query.has("sub_agents") || (may("inspect") && PART_OF_A_RUN.test(id ?? ""))),
  };
  const cursor = query.get("cursor");
  const results = h("div", loading());
  let movedAt = -Infinity;
  results.addEventListener("pointermove", ({ target }) => target.closest("table") && (movedAt = performance.now()));
  const pageAt = (next) =>
    href("runs", "", { ...Object.fromEntries(query), label: filter.label, cursor: next, at: next && now });
  const totals = may("inspect") && usagePanel(filter, signal);
  let listed = null;

  async function load() {
    const { runs, next } = await get("runs", { ...filter, limit: PAGE, cursor }, signal);
    // The totals are read less often than the rows, and would otherwise disagree with them for a while.
    if (totals && listed && listed !== JSON.stringify(runs)) totals.refresh();
    listed = JSON.stringify(runs);
    // A pointer that never rests delays the list once, and no longer.
    await sleep(movedAt + AIMING_MS - performance.now(), signal);
    const focused = results.contains(document.activeElement) && document.activeElement;
    const links = [
      cursor && h("a.button", { href: pageAt(null) }, "Newest"),
      next && h("a.button", { href: pageAt(next) }, "Older"),
    ];
    const none = empty(
      "No runs here",
      next
        ? "None on this page matches, but older ones may."
        : id
          ? "No run has an id that begins so and matches the other filters. Capital letters count."
          : "No run matches these filters. Try a longer time, or fewer of them.",
    );
    refill(results, runs.length ? table(runs) : none, h("nav.buttons.pages", { "aria-label": "Pages" }, links));
    if (focused && !focused.isConnected)
      [...results.querySelectorAll("a")].find((link) => link.text === focused.text)?.focus({ preventScroll: true });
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
    totals,
    results,
  );
}

function endingFilter(choice) {
  if (choice === ANY_FAILURE) return { failed: true };
  return choice?.startsWith(OF_A_TURN) ? { turn_ending: choice.slice(OF_A_TURN.length) } : { ending: choice };
}

function filters(query, range, signal) {
  const choice = (label, name, choices) =>
    field(label, select({ name }, [["", "Any"], ...choices], query.get(name) ?? ""));
  const worded = (word) => [word, word.replaceAll("_", " ")];
  const endings = [
    [ANY_FAILURE, "Any failure"],
    ...ENDINGS.map(worded),
    ...(me.has_database ? ENDINGS : []).map(worded).map(([word, text]) => [OF_A_TURN + word, `a turn: ${text}`]),
  ];
  const started = select({ name: "range" }, RANGES, range);
  const id = h("input", {
    name: "id",
    type: "search",
    value: query.get("id"),
    placeholder: "order-10",
    autocomplete: "off",
    spellcheck: "false",
  });
  // The run that someone looks for may be of any age.
  if (!query.has("id"))
    id.addEventListener("input", () => range !== "between" && (started.value = "all"), { once: true });
  const time = (label, name) =>
    field(label, h("input", { name, type: "datetime-local", value: localTime(query.get(name)) }));
  return filterForm(
    "runs",
    field("Id, or its start", id),
    agentFilter(query, signal),
    choice("State", "state", STATES.map(worded)),
    choice("Ending", "ending", endings),
    field("Started", started),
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

/** A listing doesn't tell retries and forks from other runs, so their ids have to. */
function kindOf({ id, kind, parent_id: parent, is_rehearsal: isRehearsal }) {
  const [, copy] = id.match(/\/(retry|fork)(?:-[0-9a-f~]+)?$/) ?? [];
  const words = [parent ? "sub-agent" : kind === "run" ? copy : kind, isRehearsal && "rehearsal"];
  return words.filter(Boolean).join(", ");
}

function row(run) {
  const kind = kindOf(run);
  // An undo succeeds whatever it left standing, and only its page can tell.
  const state = run.kind === "undo" && run.ending === "success" ? "ended" : (run.ending ?? run.state);
  const failed = run.failed_turns > 0 && [" ", h("span.badge.bad", plural(run.failed_turns, "failed turn"))];
  return h(
    "tr",
    h("td.name", runLink(run.id), kind && h("span.muted", ` ${kind}`)),
    h("td", run.is_readable ? run.agent : `${run.agent} (encrypted)`),
    h("td.state", badge(state), failed),
    h("td.labels", labels(run.labels)),
    h("td.muted.when", { title: dateTime(run.started_at) }, ago(run.started_at)),
    h("td.number.wide", run.ended_at && duration(secondsBetween(run.started_at, run.ended_at))),
    may("inspect") && [h("td.number.wide", run.usage && compact(tokensOf(run.usage))), h("td.number", cost(run.usage))],
  );
}
