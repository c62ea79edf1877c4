// What can be done about a run that has ended: a retry, a fork or an undo.

import { may, me } from "./account.js";
import { post, randomId, runPath } from "./api.js";
import { ask } from "./dialog.js";
import { button, field, h } from "./dom.js";
import { count } from "./format.js";
import { href } from "./router.js";

export function remedies(id) {
  let detail;
  const send = (verb, body) => post(runPath(id, `/${verb}`), body);
  const open = ({ id: other }) => (location.hash = href("runs", other));
  const askUndo = () =>
    ask({
      title: "Undo this run's effects?",
      body: h("p", "Each call whose tool has an undo is undone, newest first, with no approval. This can't be taken back."),
      verb: "Undo the effects",
      act: () => send("undo").then(({ undo_id }) => open({ id: undo_id })),
      isGrave: true,
    });
  const all = {
    retry: button("Retry…", () => askRetry(detail, (body) => send("retry", body).then(open))),
    fork: button("Fork…", () => askFork(detail, (body) => send("fork", body).then(open))),
    undo: button("Undo…", askUndo),
  };
  const element = h("div.buttons.controls.remedies", Object.values(all));
  for (const each of element.children) each.hidden = true;

  function show(latest, effects) {
    const { summary, status } = (detail = latest);
    const isOver = may("control") && status.state === "ended" && summary.kind === "run";
    const canRestart = isOver && may("start") && !summary.parent_id;
    const applies = {
      retry: canRestart && (status.ending !== "success" || Boolean(detail.result?.cut_short)),
      fork: canRestart && may("inspect") && status.step > 0,
      undo: isOver && may("inspect") && !effects.undone.length && effects.list?.length !== 0,
    };
    for (const [name, each] of Object.entries(all)) each.hidden = !applies[name];
  }

  return { element, show };
}

/** Fields for another model and budget. Only a caller who isn't confined may change those. */
function changes({ status }) {
  if (me.is_confined || !status.budget) return { fields: null, read: () => ({}) };
  const model = h("input", { placeholder: status.model, autocomplete: "off", spellcheck: "false" });
  const names = {
    max_llm_calls: "Model calls",
    max_tool_calls: "Tool calls",
    max_tokens: "Tokens",
    max_cost_usd: "Cost in dollars",
  };
  const limits = Object.keys(names).map((name) =>
    h("input", {
      name,
      type: "number",
      min: name === "max_cost_usd" ? 0 : 1,
      step: name === "max_cost_usd" ? "any" : 1,
      placeholder: status.budget[name] ?? "no limit",
    }),
  );
  const read = () => {
    const given = limits.filter((input) => input.value).map((input) => [input.name, input.valueAsNumber]);
    return {
      model: model.value.trim() || undefined,
      budget: given.length ? { ...status.budget, ...Object.fromEntries(given) } : undefined,
    };
  };
  return {
    fields: [
      field("Model", model),
      h(
        "fieldset",
        h("legend", "Budget"),
        limits.map((input) => field(names[input.name], input)),
      ),
    ],
    read,
  };
}

function askRetry(detail, start) {
  const { fields, read } = changes(detail);
  const text = h(
    "p",
    "A new run goes on from where this one ended, with fresh budgets. A run is retried once, so asking again opens the same retry.",
  );
  return ask({ title: "Retry this run", body: [text, fields], verb: "Retry", act: () => start(read()) });
}

function askFork(detail, start) {
  const { fields, read } = changes(detail);
  const last = detail.status.step;
  const step = h("input", { type: "number", min: 1, max: last, value: 1, required: true });
  const instructions = h("textarea", { rows: 2, placeholder: "As they were" });
  const isLive = h("input", { type: "checkbox" });
  // Chosen once, so that a second try after a lost answer starts no second fork.
  const id = `${detail.summary.id.slice(0, 150)}/fork-${randomId().slice(0, 8)}`;
  const body = [
    h(
      "p",
      "A new run keeps all that came before a step, and makes that model call anew. It is a rehearsal: only read-only tools run.",
    ),
    field(`Step, from 1 to ${count(last)}`, step),
    fields && [field("Instructions", instructions), fields],
    h("label.check", isLive, h("span", "Run all tools for real. ", h("b", "Their effects happen again."))),
  ];
  const act = () =>
    start({
      id,
      step: step.valueAsNumber,
      instructions: instructions.value || undefined,
      live_tools: isLive.checked,
      ...read(),
    });
  return ask({ title: "Fork this run", body, verb: "Fork", act });
}
