// Endings and cost over time. Above the list of runs, they are the sum of its rows on all of its pages.

import { get } from "./api.js";
import { barChart } from "./chart.js";
import { keepFresh } from "./connection.js";
import { folded, h, refill } from "./dom.js";
import { compact, cost, count, dollars, tokensOf } from "./format.js";
import { failure, loading } from "./notices.js";
import { badge } from "./values.js";

const PERIOD_MS = { hour: 3_600_000, day: 86_400_000 };
const MOST_BARS = 400;
const FEWEST_BARS = 7;
// Totals that take longer than this to add up keep their own pace, and don't follow each change of the list.
const QUICK_MS = 1000;
const IN_THE_TABLE = "The table below has the figures.";
const COUNTS = ["llm_calls", "input_tokens", "output_tokens", "unpriced_calls", "estimated_calls"];

const KINDS = [
  { name: "Succeeded", tone: "good", of: (row) => row.endings.success ?? 0 },
  { name: "Failed", tone: "bad", of: (row) => ended(row) - (row.endings.success ?? 0) - (row.endings.cancelled ?? 0) },
  { name: "Cancelled", tone: "calm", of: (row) => row.endings.cancelled ?? 0 },
  { name: "Open", tone: "busy", of: (row) => row.runs - ended(row) },
];
const COST = [{ name: "Cost", tone: "accent", of: (row) => Number(row.usage.cost_usd) }];

const sum = (rows, of) => rows.reduce((total, row) => total + of(row), 0);
const ended = (row) => sum(Object.values(row.endings), Number);
const costOf = (row) => cost(row.usage, row.is_partial);

/** Call the element's `refresh` when the list has changed. */
export function usagePanel(filter, signal) {
  const charts = h("div.charts", loading());
  const figures = h("div");
  const details = folded("These figures as a table", () => figures);
  const element = h("section.panel.usage.of-runs", { "aria-label": "Totals" }, charts, details);
  let isQuick = true;

  async function load() {
    const periods = periodsOf(filter);
    const { by } = periods;
    const began = performance.now();
    const { rows, more } = await get("totals", { ...filter, by }, signal);
    isQuick = performance.now() - began < QUICK_MS;
    element.hidden = !rows.length;
    if (!rows.length) return;
    const [bars, total] = [periods.bars(rows), addedUp(rows)];
    total.is_partial ||= more;
    refill(charts, endingsFigure(rows, bars, by, more), costFigure(total, bars, by, IN_THE_TABLE));
    refill(figures, table(rows, by));
  }

  const onError = (error) => {
    element.hidden = error.status === 422; // The list says what is wrong with the filters.
    refill(charts, failure("The totals can't be read", error, refresh));
    refill(figures);
  };
  const refresh = keepFresh(signal, load, { seconds: 20, onError });
  return Object.assign(element, { refresh: () => isQuick && refresh() });
}

/** Rows of usage as one. Its cost is unknown only if that of each is. */
export function addedUp(rows) {
  const total = (name) => sum(rows, (row) => Number(row.usage[name] ?? 0));
  const usage = Object.fromEntries(COUNTS.map((name) => [name, total(name)]));
  usage.cost_usd = rows.some((row) => row.usage.cost_usd !== null) ? total("cost_usd") : null;
  return { runs: sum(rows, (row) => row.runs), usage, is_partial: rows.some((row) => row.is_partial) };
}

/** Whether a chart of this time goes `by` the hour or the day, and how to make its `bars` from such rows. */
export function periodsOf(filter) {
  const since = Date.parse(filter.since);
  const through = Date.parse(filter.until) - 1 || Date.now();
  const by = through - since < 3 * PERIOD_MS.day ? "hour" : "day";
  return { by, bars: (rows) => barsOf(rows, by, since, through) };
}

/** The server's days are those of UTC. Hours are shown in local time. */
function nameOf(time, by) {
  const parts = by === "day" ? { timeZone: "UTC" } : { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
  return new Date(time).toLocaleString(undefined, { month: "short", day: "numeric", ...parts });
}

/** One for each period, with those in which nothing ran. */
function barsOf(rows, by, since, through) {
  const period = PERIOD_MS[by];
  const found = new Map(rows.filter((row) => row.group).map((row) => [Date.parse(row.group), row]));
  const last = Math.max(Math.floor(through / period) * period, ...found.keys());
  const first = Math.min(Math.floor((since || last) / period) * period, ...found.keys());
  const length = Math.min(Math.max((last - first) / period + 1, FEWEST_BARS), MOST_BARS);
  const times = Array.from({ length }, (_, index) => last - (length - 1 - index) * period);
  return times.map((time) => ({ name: nameOf(time, by), row: found.get(time) }));
}

function endingsFigure(rows, bars, by, hasMore) {
  const total = sum(rows, (row) => row.runs);
  const key = KINDS.map((kind) =>
    h(`span.key.${kind.tone}`, `${count(sum(rows, kind.of))} ${kind.name.toLowerCase()}`),
  );
  const describe = (row) => KINDS.map((kind) => `${count(kind.of(row))} ${kind.name.toLowerCase()}`).join(", ");
  const chart = barChart({
    label: `Runs by ending for each ${by}. ${IN_THE_TABLE}`,
    bars,
    series: KINDS,
    format: compact,
    describe,
    least: 2,
  });
  const noun = hasMore ? "latest runs, of more" : total === 1 ? "run" : "runs";
  return h("figure", h("figcaption", h("strong", count(total)), h("span", noun), h("span.keys", key)), chart);
}

/** `whereToRead` tells those who can't see the chart where its figures are. */
export function costFigure(total, bars, by, whereToRead) {
  const isUnsure = (row) => row.is_partial || row.usage.unpriced_calls > 0 || costOf(row) === "unknown";
  const notes = [
    // Those of an encrypted run aren't known, which is not the same as none.
    tokensOf(total.usage) > 0 && h("span", `${compact(tokensOf(total.usage))} tokens`),
    total.usage.estimated_calls > 0 && h("span", "≈ partly estimated"),
    bars.some(({ row }) => row && isUnsure(row)) && h("span", "? not all is known"),
  ];
  const chart = barChart({
    label: `Cost for each ${by}. ${whereToRead}`,
    bars,
    series: COST,
    format: dollars,
    describe: costOf,
    least: 0.002,
    mark: (row) => isUnsure(row) && "?",
  });
  return h("figure", h("figcaption", h("strong", costOf(total)), h("span", "cost"), h("span.keys", notes)), chart);
}

function table(rows, by) {
  const head = h(
    "tr",
    h("th", by === "day" ? "Day (UTC)" : "Hour"),
    h("th", "Endings"),
    h("th.number", "Runs"),
    h("th.number", "Cost"),
  );
  const endings = (row) =>
    Object.entries(row.endings).map(([ending, runs]) => h("span.tally", `${count(runs)} `, badge(ending)));
  const body = rows.map((row) =>
    h(
      "tr",
      h("td", nameOf(row.group, by)),
      h("td", endings(row)),
      h("td.number", count(row.runs)),
      h("td.number", costOf(row)),
    ),
  );
  return h("table", h("thead", head), h("tbody", body));
}
