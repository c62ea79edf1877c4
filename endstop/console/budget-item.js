// The parts of a card by which a run asks for more budget.

import { field, h } from "./dom.js";
import { count, dollars } from "./format.js";

const LIMITS = {
  max_llm_calls: ["Model calls", count],
  max_tool_calls: ["Tool calls", count],
  max_tokens: ["Tokens", count],
  max_cost_usd: ["Cost in dollars", dollars],
  max_duration: ["Working time in seconds", count],
};

const nameOf = (limit) => LIMITS[limit]?.[0] ?? limit;
const amount = (limit, value) => ((value ?? null) === null ? "–" : (LIMITS[limit]?.[1] ?? String)(value));

/** Each limit that has run out: what is used of it, what it is, and what an approval makes it. */
export function budgetTable({ arguments: proposed, spending }) {
  const row = ([limit, raised]) =>
    h(
      "tr",
      h("th", { scope: "row" }, nameOf(limit)),
      [spending?.ran_out[limit], spending?.budget[limit], raised].map((value) => h("td", amount(limit, value))),
    );
  const heads = ["Limit", "Used", "Now", "If approved"].map((text) => h("th", { scope: "col" }, text));
  return h("table.limits", h("thead", h("tr", heads)), h("tbody", Object.entries(proposed).map(row)));
}

/** Fields for other limits than those proposed, and a function that reads them. */
export function budgetFields({ arguments: proposed }) {
  const inputs = Object.entries(proposed).map(([name, value]) =>
    h("input", { name, type: "number", min: 0, step: "any", required: true, value: Number(value) }),
  );
  return {
    fields: inputs.map((input) => field(nameOf(input.name), input)),
    read: () => Object.fromEntries(inputs.map((input) => [input.name, input.valueAsNumber])),
  };
}
