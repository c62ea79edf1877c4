// What was spent, from the ledger: by tenant or any other label, by agent, by model or by day.

import { may, me } from "./account.js";
import { get } from "./api.js";
import { meter } from "./chart.js";
import { keepFresh } from "./connection.js";
import { button, field, h, refill, select, setTitle } from "./dom.js";
import { agentFilter, filterForm, labelFilter } from "./filters.js";
import { compact, cost, count, plural, tokensOf } from "./format.js";
import { empty, failure, loading } from "./notices.js";
import { href } from "./router.js";
import { addedUp, costFigure, periodsOf } from "./usage.js";
import { revealed } from "./values.js";

const FIRST_ROWS = 50;
const DAY_MS = 86_400_000;
const OTHER_LABEL = "label:";
const NOT_LABELS = ["agent", "model", "ending", "day", "hour"];
const RANGES = [
  ["month", "This month"],
  ["last-month", "Last month"],
  ["today", "Today"],
  ["30d", "Last 30 days"],
  ["all", "Any time"],
  ["between", "Between…"],
];

export const maySeeCosts = () => may("read") && may("inspect");

export function costsScreen({ query }, signal) {
  setTitle("Costs");
  if (!maySeeCosts()) return empty("This token can't see costs", "That takes the right to inspect.");
  const choice = query.get("by") ?? (me.tenant_label in me.labels ? "agent" : me.tenant_label);
  const by = choice === OTHER_LABEL ? query.get("name")?.trim() : choice;
  const range = query.get("range") ?? (query.has("from") || query.has("to") ? "between" : "month");
  const filter = { agent: query.get("agent"), label: query.getAll("label"), ...timesOf(range, query) };
  const view = { by, filter, query, shown: FIRST_ROWS };
  const results = h("div.stack", loading());

  async function load() {
    const periods = periodsOf(filter);
    const ask = (group) => get("usage", { ...filter, by: group }, signal);
    const [{ rows }, overTime] = await Promise.all([ask(by), ask(periods.by)]);
    view.draw = () => {
      if (!rows.length) return refill(results, empty("Nothing was spent", "Try a longer period, or fewer filters."));
      const total = addedUp(rows);
      const figure = costFigure(total, periods.bars(overTime.rows), periods.by, "Group by day for the figures.");
      refill(results, h("section.panel.usage", { "aria-label": "Total" }, figure), table(rows, view), notes(rows, by));
    };
    view.draw();
  }

  const onError = (error) => refill(results, failure("The costs can't be read", error, refresh));
  let refresh;
  if (!by) refill(results, empty("Which label?", "Give its name, such as plan or customer, and press Apply."));
  else if (by === "model" && !me.has_database) refill(results, empty("Cost by model needs a database"));
  else refresh = keepFresh(signal, load, { seconds: 15, onError });
  return h(
    "div.page",
    h("header.heading", h("h1", { tabindex: -1 }, "Costs")),
    filters(query, choice, range, signal),
    !me.has_database && withoutLedger(),
    results,
  );
}

function withoutLedger() {
  return h(
    "p.panel.caution",
    h("strong", "This server has no database, so there is no ledger. "),
    "These sums are what runs have told Temporal. They lack deleted runs, runs that Temporal has let go, and runs " +
      "that reach outside the period. Set ENDSTOP_DATABASE_URL before you invoice from them.",
  );
}

/** Days and months are those of UTC, as in the ledger, so that everyone gets the same invoice. */
function timesOf(range, query) {
  const now = new Date();
  const month = (offset) => Date.UTC(now.getUTCFullYear(), now.getUTCMonth() + offset);
  const today = now - (now % DAY_MS);
  const [since, until] =
    new Map([
      ["month", [month(0)]],
      ["last-month", [month(-1), month(0)]],
      ["today", [today]],
      ["30d", [today - 29 * DAY_MS]],
      ["between", [Date.parse(query.get("from")), Date.parse(query.get("to")) + DAY_MS]],
    ]).get(range) ?? [];
  const written = (time) => (time ? new Date(time).toISOString() : null);
  return { since: written(since), until: written(until) };
}

function filters(query, choice, range, signal) {
  const groups = [...new Set([me.tenant_label, "agent", "model", "day"])].map((name) => [name, titleOf(name)]);
  const name = h("input", { name: "name", value: query.get("name"), autocomplete: "off", spellcheck: "false" });
  const day = (label, name) => field(label, h("input", { name, type: "date", value: query.get(name) }));
  return filterForm(
    "costs",
    field("Group by", select({ name: "by" }, [...groups, [OTHER_LABEL, "Another label…"]], choice)),
    choice === OTHER_LABEL && field("Its name", name),
    field("Period (UTC)", select({ name: "range" }, RANGES, range)),
    range === "between" && [day("First day", "from"), day("Last day", "to")],
    agentFilter(query, signal),
    labelFilter(query),
  );
}

const titleOf = (by) => by[0].toUpperCase() + by.slice(1);
const spent = (row) => Number(row.usage.cost_usd);

/** Its lines always add up to its total: those that aren't shown are summed in a line of their own. */
function table(rows, view) {
  const { by } = view;
  const sorted = ["day", "hour"].includes(by) ? rows.toReversed() : rows.toSorted((a, b) => spent(b) - spent(a));
  const [shown, rest] = [sorted.slice(0, view.shown), sorted.slice(view.shown)];
  const total = addedUp(rows);
  // The same digits in every line, and enough of them that small amounts can be seen to add up.
  const digits = spent(total) < 100 ? 4 : 2;
  const hasRuns = by !== "model";
  const line = (name, row, runs = count(row.runs)) =>
    h(
      "tr",
      h("th", { scope: "row" }, name, marks(row)),
      h("td.share.wide", row !== total && meter(spent(row) / spent(total), "accent")),
      hasRuns && h("td.number", runs),
      h("td.number.wide", count(row.usage.llm_calls)),
      h("td.number.wide", compact(tokensOf(row.usage))),
      h("td.number", cost(row.usage, row.is_partial, digits)),
    );
  const showAll = ({ target }) => {
    const around = target.closest(".stack");
    view.shown = Infinity;
    view.draw();
    Object.assign(around.querySelector("tbody").rows[shown.length], { tabIndex: -1 }).focus();
  };
  const head = h(
    "tr",
    h("th", titleOf(by)),
    h("th.share.wide", "Share"),
    hasRuns && h("th.number", "Runs begun"),
    h("th.number.wide", "Model calls"),
    h("th.number.wide", "Tokens"),
    h("th.number", "Cost"),
  );
  return h(
    "table.panel.figures",
    { "aria-label": `Cost by ${by}` },
    h("thead", head),
    h(
      "tbody",
      shown.map((row) => line(nameOf(row, view), row, runsOf(row, view))),
      rest.length > 0 && line(button(`${count(rest.length)} more`, showAll, "link"), addedUp(rest)),
    ),
    h("tfoot", line("Total", total)),
  );
}

/** The filters that leave only this row, or null if there are none such. */
function narrowedTo({ group }, { by, filter }) {
  if (group === null) return null;
  if (by === "agent") return { agent: group, label: filter.label };
  if (NOT_LABELS.includes(by)) return null;
  return { agent: filter.agent, label: [...new Set([...filter.label, `${by}=${group}`])] };
}

/** A label's value leads to its cost by agent, and an agent to its cost by model. */
function nameOf(row, view) {
  const { by, query } = view;
  if (row.group === null) return h("span.muted", `No ${by}`);
  const narrowed = narrowedTo(row, view);
  if (!narrowed || (by === "agent" && !me.has_database)) return revealed(row.group);
  const closer = { ...Object.fromEntries(query), ...narrowed, by: by === "agent" ? "model" : "agent", name: null };
  return h("a", { href: href("costs", "", closer) }, revealed(row.group));
}

function runsOf(row, view) {
  const narrowed = row.runs > 0 && narrowedTo(row, view);
  if (!narrowed) return count(row.runs);
  const { since, until } = view.filter;
  const address = href("runs", "", { ...narrowed, since, until, range: since || until ? "between" : "all" });
  return h("a", { href: address, "aria-label": `${plural(row.runs, "run")} of ${row.group}` }, count(row.runs));
}

function marks({ usage, is_partial: isPartial }) {
  return [
    usage.estimated_calls > 0 && h("span.badge.calm", `${count(usage.estimated_calls)} estimated`),
    usage.unpriced_calls > 0 && h("span.badge.wary", `${count(usage.unpriced_calls)} unpriced`),
    isPartial && h("span.badge.wary", "partial"),
  ].map((badge) => badge && [" ", badge]);
}

function notes(rows, by) {
  const { usage, is_partial: isPartial } = addedUp(rows);
  const note = (isSo, title, text) => isSo && h("li", title && h("strong", `${title} `), text);
  const calls = (number) => plural(number, "model call");
  const whyPartial = me.has_database
    ? "More may have been spent, by runs that the database has yet to take in, or that another database keeps."
    : "More may have been spent, by runs that these sums lack.";
  return h(
    "ul.plain.footnotes",
    note(isPartial, "Partial (≥).", `${whyPartial} Don't invoice from this total.`),
    note(
      usage.unpriced_calls > 0,
      "Unpriced (≥).",
      `The cost leaves out ${calls(usage.unpriced_calls)} with no known price.`,
    ),
    note(
      usage.estimated_calls > 0,
      "Estimated (≈).",
      `The cost has an estimate for ${calls(usage.estimated_calls)}: still under way, cut short, or not counted by the provider.`,
    ),
    note(
      me.has_database,
      "",
      "A call counts when it was sent, for the agent that made it. A run counts when it began, for its first agent.",
    ),
    note(
      me.has_database &&
        !["model", "day", "hour", me.tenant_label].includes(by) &&
        rows.some((row) => row.group === null),
      "",
      `“No ${by}” includes the calls of deleted runs, which keep only their ${me.tenant_label} and model.`,
    ),
  );
}
