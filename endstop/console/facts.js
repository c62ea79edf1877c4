// What stands beside a run's steps: its facts, its budgets and its sub-agents.

import { me } from "./account.js";
import { h } from "./dom.js";
import { compact, cost, count, dateTime, dollars, duration, secondsBetween, tokensOf } from "./format.js";
import { runLink } from "./router.js";
import { stepNumber } from "./steps.js";

const MOST_SUB_AGENTS = 100;

/** `summary.started_at` is that of the latest execution, so a long run's start has to come from elsewhere. */
export function startOf({ summary, result }, firstEvent) {
  if (firstEvent) return firstEvent.time;
  if (!result?.duration_ms || summary.kind === "conversation") return summary.started_at;
  return new Date(Date.parse(summary.ended_at) - result.duration_ms).toISOString();
}

export function facts({ summary, status }, start) {
  const temporal = /^https?:\/\//.test(me.temporal_ui ?? "") && me.temporal_ui + encodeURIComponent(summary.id);
  const rows = [
    ["Agent", status.agent || summary.agent],
    ["Model", status.model],
    ["Conversation", summary.kind === "turn" && runLink(summary.id)],
    ["Parent", summary.parent_id && runLink(summary.parent_id)],
    ["Started", dateTime(start)],
    ["Took", summary.ended_at && duration(secondsBetween(start, summary.ended_at))],
    ["History", temporal && h("a", { href: temporal, target: "_blank", rel: "noopener" }, "Temporal UI")],
  ];
  return [
    h("h2", "About"),
    h(
      "dl.pairs",
      rows.map(([name, value]) => value && [h("dt", name), h("dd", value)]),
    ),
  ];
}

export function budgets({ summary, status }, start) {
  const { usage } = status;
  // Budgets are for each turn of a conversation, and between turns the usage is that of them all.
  const isTotal = summary.kind === "conversation" && ["idle", "ended"].includes(status.state);
  const budget = (!isTotal && status.budget) || {};
  const elapsed = secondsBetween(start, summary.ended_at);
  return [
    h("h2", isTotal ? "Spent in all turns" : "Budgets"),
    meter("Model calls", isTotal ? usage.llm_calls : status.step, budget.max_llm_calls, count),
    meter("Tool calls", usage.tool_calls, budget.max_tool_calls, count),
    meter("Tokens", tokensOf(usage), budget.max_tokens, compact),
    meter("Cost", usage.cost_usd, budget.max_cost_usd, dollars, cost(usage)),
    budget.deadline && summary.kind !== "conversation" && meter("Deadline", elapsed, budget.deadline, duration),
    budget.max_duration &&
      h("div.meter", h("span", "Working time"), h("span", `at most ${duration(budget.max_duration)}`)),
  ];
}

function meter(name, used, limit, format, text = format(used)) {
  const bar =
    limit &&
    used !== null &&
    h("meter", { "aria-label": name, value: used, max: limit, high: limit * 0.8, optimum: 0 });
  return h("div.meter", h("span", name), h("span", h("b", text), limit ? ` of ${format(limit)}` : ""), bar);
}

/** Those that the latest events name. Earlier ones have their links among the steps. */
export class SubAgents {
  #list = h("ul.plain");
  element = h("section", { hidden: true }, h("h2", "Sub-agents"), this.#list);

  constructor(known) {
    this.known = known;
  }

  take(event) {
    if (event.type !== "sub_agent_started") return;
    this.element.hidden = false;
    this.#list.append(
      h("li", runLink(event.run_id, event.agent), h("span.muted", " from step ", stepNumber(event.step, this.known))),
    );
    if (this.#list.childElementCount > MOST_SUB_AGENTS) this.#list.firstChild.remove();
  }
}
