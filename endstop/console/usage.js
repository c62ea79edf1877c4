// Endings and cost over time, for the runs that match the filters.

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

export function usagePanel(filter, signal) {
  const until = Date.parse(filter.until) || Date.now();
  const by = until - Date.parse(filter.since) < 3 * PERIOD_MS.day ? "hour" : "day";
  const charts = h("div.charts", loading());
  const figures = h("div");
  const details = folded("These figures as a table", () => figures);
  const element = h("section.panel.usage", { "aria-label": "Totals" }, charts, details);

  async function load() {
    const { rows } = await get("totals", { ...filter, by }, signal);
    element.hidden = !rows.length;
    if (!rows.length) return;
    const bars = barsOf(rows, by, Date.parse(filter.since), until);
    refill(charts, endingsFigure(rows, bars, by), costFigure(rows, bars, by));
    refill(figures, table(rows, by));
  }

  const onError = (error) => {
    element.hidden = error.status === 422; // The list says what is wrong with the filters.
    if (!charts.querySelector("figure")) refill(charts, failure("The totals can't be read", error, refresh));
  };
  const refresh = keepFresh(signal, load, { seconds: 20, onError });
  return element;
}

/** The server's days are those of UTC. Hours are shown in local time. */
function nameOf(time, by) {
  const parts = by === "day" ? { timeZone: "UTC" } : { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
  return new Date(time).toLocaleString(undefined, { month: "short", day: "numeric", ...parts });
}

/** One for each period, with those in which nothing ran. */
function barsOf(rows, by, since, until) {
  const period = PERIOD_MS[by];
  const found = new Map(rows.map((row) => [Date.parse(row.group), row]));
  const last = Math.max(Math.floor(until / period) * period, ...found.keys());
  const first = Math.min(Math.floor((since || last) / period) * period, ...found.keys());
  const length = Math.min(Math.max((last - first) / period + 1, FEWEST_BARS), MOST_BARS);
  const times = Array.from({ length }, (_, index) => last - (length - 1 - index) * period);
  return times.map((time) => ({ name: nameOf(time, by), row: found.get(time) }));
}

function endingsFigure(rows, bars, by) {
  const total = sum(rows, (row) => row.runs);
  const key = KINDS.map((kind) =>
    h(`span.key.${kind.tone}`, `${count(sum(rows, kind.of))} ${kind.name.toLowerCase()}`),
  );
  const describe = (row) => KINDS.map((kind) => `${count(kind.of(row))} ${kind.name.toLowerCase()}`).join(", ");
  const chart = barChart({
    label: `Runs by ending for each ${by}`,
    bars,
    series: KINDS,
    format: compact,
    describe,
    least: 2,
  });
  return h(
    "figure",
    h("figcaption", h("strong", count(total)), h("span", total === 1 ? "run" : "runs"), h("span.keys", key)),
    chart,
  );
}

function costFigure(rows, bars, by) {
  const total = (name) => sum(rows, (row) => Number(row.usage[name]));
  const isKnown = rows.some((row) => row.usage.cost_usd !== null);
  const usage = {
    cost_usd: isKnown ? total("cost_usd") : null,
    llm_calls: total("llm_calls"),
    unpriced_calls: total("unpriced_calls"),
    estimated_calls: sum(rows, (row) => row.usage.estimated_calls ?? 0),
  };
  const isUnsure = (row) => row.is_partial || row.usage.unpriced_calls > 0 || costOf(row) === "unknown";
  const notes = [
    h("span", `${compact(sum(rows, (row) => tokensOf(row.usage)))} tokens`),
    rows.some(isUnsure) && h("span", "? not all is known"),
  ];
  const mark = (row) => isUnsure(row) && "?";
  const chart = barChart({
    label: `Cost for each ${by}`,
    bars,
    series: COST,
    format: dollars,
    describe: costOf,
    least: 0.002,
    mark,
  });
  const caption = h(
    "figcaption",
    h(
      "strong",
      cost(
        usage,
        rows.some((row) => row.is_partial),
      ),
    ),
    h("span", "cost"),
    h("span.keys", notes),
  );
  return h("figure", caption, chart);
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
