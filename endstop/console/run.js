// One run, live.

import { may } from "./account.js";
import { journal, post, runPath } from "./api.js";
import { Composer, inputOf } from "./composer.js";
import { controls } from "./controls.js";
import { announce, h, refill, setText, setTitle } from "./dom.js";
import { Effects } from "./effects.js";
import { budgets, facts, startOf, SubAgents } from "./facts.js";
import { dateTime } from "./format.js";
import { failure, loading, problemLine } from "./notices.js";
import { outcome, waitText } from "./parts.js";
import { remedies } from "./remedies.js";
import { stepDrawer, stepRow } from "./steps.js";
import { badge, labels, revealed } from "./values.js";
import { watch } from "./watch.js";

export function runScreen({ id }, signal) {
  const [state, tags, about, spent, waits, result] = ["span", "div.origin", "section", "section", "div", "div"].map(
    (name) => h(name),
  );
  const problem = problemLine();
  const notice = h("div", loading());
  const subAgents = new SubAgents();
  const effects = new Effects(id, signal, () => showControls());
  const actions = controls(id, problem, () => refresh());
  const mending = remedies(id);
  const steer = async (draft) => {
    await post(runPath(id, "/steer"), { input: inputOf(draft) });
    timeline.scrollToEnd();
  };
  const composer = new Composer({
    key: `run/${id}`,
    label: "Tell the model something",
    verb: "Steer",
    send: steer,
    signal,
  });
  let detail;
  let firstEvent;

  const showControls = () => detail && mending.show(detail, effects);

  function onDetail(latest) {
    const { summary, status } = latest;
    if (detail && detail.status.state !== status.state)
      announce(`The run is now: ${(status.ending ?? status.state).replaceAll("_", " ")}.`);
    detail = latest;
    refill(notice);
    body.hidden = false;
    refill(state, badge(status.ending ?? status.state));
    refill(tags, labels(summary.labels));
    refill(about, facts(detail, startOf(detail, firstEvent)));
    if (may("inspect")) refill(spent, budgets(detail, startOf(detail, firstEvent)));
    if (firstEvent === undefined && timeline.latest && !detail.result) readFirstEvent();
    refill(waits, waitsOf(status, timeline.latest));
    // A conversation's results are in its steps, one for each turn.
    if (detail.result && !result.firstChild && summary.kind !== "conversation")
      result.append(resultPanel(detail.result));
    const takesSteering = may("control") && !["ended", "idle"].includes(status.state) && summary.kind !== "undo";
    composer.element.hidden = !takesSteering && composer.isEmpty;
    if (may("inspect")) effects.update(status);
    actions.show(detail);
    showControls();
  }

  /** It only corrects the time of the start, so a failure is let go. */
  async function readFirstEvent() {
    firstEvent = null;
    [firstEvent = null] = await journal(id, 0, 1, signal).catch(() => []);
    refresh();
  }

  function onEvent(event, isNew) {
    if (event.cursor === 1) firstEvent = event;
    subAgents.take(event);
    if (isNew) effects.take(event);
  }

  function onError(error, hasBegun) {
    if (!hasBegun)
      refill(notice, failure(error.status === 404 ? "There is no such run" : "The run can't be read", error, refresh));
    else if (!error.isPassing) setText(problem, error.message);
  }

  const liveRow = (...content) => stepRow(null, ...content);
  const { timeline, refresh } = watch(
    { id, signal, label: "Steps", makeDrawer: () => stepDrawer(id), liveRow, onDetail, onEvent, onError },
    waits,
    result,
  );
  const side = h(
    "aside.side",
    { "aria-label": "About the run", tabindex: 0 },
    about,
    may("inspect") && [spent, subAgents.element, effects.element],
  );
  const body = h("div.columns", { hidden: true }, h("div.panel.steps", timeline.element, composer.element), side);
  setTitle(id);
  return h(
    "div.page.run",
    h("header.heading", h("h1.id", { tabindex: -1 }, revealed(id)), state, tags, actions.element, mending.element),
    problem,
    notice,
    body,
  );
}

function waitsOf(status, latest) {
  return [
    latest === 0 && status.state !== "ended" && h("p.notice", "No worker has taken this run yet."),
    status.retry_at &&
      h("p.waiting", `Waiting for ${status.waiting_for}. The next try is at ${dateTime(status.retry_at)}.`),
    status.waiting_for && !status.retry_at && h("p.waiting", `Waiting for ${status.waiting_for}`),
    (status.waits ?? []).map((wait) => h("p.waiting", waitText(wait))),
  ];
}

function resultPanel(result) {
  const title = h(
    "header",
    h("h2", result.error ? "Error" : "Result"),
    result.error ? badge(result.error.category) : result.terminal && h("code.muted", result.terminal),
  );
  const scores = Object.entries(result.scores ?? {}).map(([name, score]) => h("span.label", `${name}: ${score}`));
  return h(
    `section.result.${result.error ? "bad" : "good"}`,
    { "aria-label": "Result" },
    title,
    outcome(result),
    scores.length > 0 && h("div.origin", scores),
  );
}
