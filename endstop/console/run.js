// One run, live, or one turn of a conversation.

import { may } from "./account.js";
import { journal } from "./api.js";
import { compareScreen, keptSteps } from "./compare.js";
import { Composer } from "./composer.js";
import { controls } from "./controls.js";
import { announce, fill, h, refill, setText, setTitle } from "./dom.js";
import { Effects } from "./effects.js";
import { budgets, facts, startOf, SubAgents } from "./facts.js";
import { dateTime } from "./format.js";
import { empty, failure, loading, problemLine } from "./notices.js";
import { heldBack, outcome, waitText } from "./parts.js";
import { Relatives } from "./relatives.js";
import { remedies } from "./remedies.js";
import { runLink } from "./router.js";
import { send } from "./sending.js";
import { correct, stepDrawer, stepRow, unfinished } from "./steps.js";
import { FailedTurns, watchTurn } from "./turns.js";
import { undoBadge, undoPanel } from "./undo.js";
import { badge, labels, revealed } from "./values.js";
import { watch } from "./watch.js";

export function runScreen({ id, query }, signal) {
  const message = query.get("message") || undefined;
  const subject = { run_id: id, message_id: message };
  if (query.get("view") === "compare") return compareScreen(subject, signal);
  const [state, tags, about, spent, waits, result] = ["span", "div.origin", "section", "section", "div", "div"].map(
    (name) => h(name),
  );
  const problem = problemLine();
  const notice = h("div", loading());
  const known = { stepsBefore: 0, isUndo: false, undone: new Map() };
  const subAgents = new SubAgents(known);
  const failedTurns = new FailedTurns(id, signal);
  const relatives = new Relatives(subject, signal, () => showAftermath());
  const effects = new Effects(signal, () => showAftermath());
  const actions = controls(id, () => stop());
  const mending = remedies(subject, signal);
  const steer = (draft) => {
    send({ kind: "steer", run: id, ...draft });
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

  /** All that depends on the run's relatives or effects, which are read apart from it. */
  function showAftermath() {
    const { status } = detail;
    const undoable = known.isUndo ? relatives.found?.origin : subject;
    if (may("inspect") && undoable) effects.update(undoable, status);
    known.stepsBefore = relatives.stepsBefore;
    if (relatives.found && !timeline.head.firstChild)
      refill(timeline.head, keptSteps(subject, relatives.found, signal));
    if (known.isUndo) showUndo(undoable);
    else refill(state, badge(status.ending ?? status.state));
    correct(body, known);
    mending.show({ detail, relatives: relatives.found, undoable, effects: effects.list });
  }

  let undoShown;
  function showUndo(undone) {
    const own = (effects.list ?? []).filter((effect) => effect.run_id === undone.run_id);
    const final = effects.isFinal ? effects.list : null;
    known.undone = new Map(own.map((effect) => [effect.call_id, effect]));
    refill(state, undoBadge(detail.status, final));
    // What a reader has opened stays open until there is news.
    if (detail.result && undoShown !== (undoShown = JSON.stringify(final)))
      fill(result, undoPanel(detail, final, undone?.run_id));
  }

  function onDetail(latest) {
    const { summary, status } = latest;
    if (detail && detail.status.state !== status.state)
      announce(`The run is now: ${(status.ending ?? status.state).replaceAll("_", " ")}.`);
    detail = latest;
    refill(notice);
    setText(problem, "");
    body.hidden = false;
    known.isUndo = summary.kind === "undo";
    refill(tags, labels(summary.labels));
    refill(about, facts(detail, startOf(detail, firstEvent)));
    if (may("inspect") && !known.isUndo) refill(spent, budgets(detail, startOf(detail, firstEvent)));
    if (firstEvent === undefined && timeline.latest && !detail.result && !message) readFirstEvent();
    refill(waits, waitsOf(status, timeline.latest));
    // A conversation's results are in its steps, one for each turn.
    if (detail.result && !result.firstChild && summary.kind !== "conversation" && !known.isUndo)
      result.append(resultPanel(detail.result));
    const takesSteering = may("control") && !["ended", "idle"].includes(status.state) && !known.isUndo && !message;
    composer.element.hidden = !takesSteering && composer.isEmpty;
    if (may("inspect")) {
      relatives.update(status);
      failedTurns.update(detail);
    }
    // A running turn is steered and stopped on its conversation's page.
    if (!message) actions.show(detail);
    showAftermath();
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
    if (isNew) for (const each of [effects, failedTurns]) each.take(event);
  }

  function onError(error, hasBegun) {
    const noun = message ? "turn" : "run";
    const title = error.status === 404 ? `There is no such ${noun}` : `The ${noun} can't be read`;
    if (!hasBegun) refill(notice, failure(title, error, refresh));
    else if (!error.isPassing) setText(problem, error.message);
  }

  function onNotBegun() {
    refill(notice, empty("This turn hasn't begun yet", "It will appear here. Its conversation is ", runLink(id), "."));
  }

  const liveRow = (...content) => stepRow(null, ...content);
  const { timeline, refresh, stop, presence } = (message ? watchTurn : watch)(
    {
      id,
      message,
      signal,
      label: "Steps",
      makeDrawer: () => stepDrawer(id, known, Boolean(message)),
      liveRow,
      onDetail,
      onEvent,
      onError,
      onNotBegun,
      drawsItself: [],
      onEdit: (sent) => composer.restore(sent),
    },
    waits,
    result,
  );
  const side = h(
    "aside.side",
    { "aria-label": "About the run", tabindex: 0 },
    about,
    may("inspect") && [failedTurns.element, relatives.element, spent, subAgents.element, effects.element],
  );
  const body = h("div.columns", { hidden: true }, h("div.panel.steps", timeline.element, composer.element), side);
  const name = message ? `${id}, turn ${message}` : id;
  setTitle(name);
  return h(
    "div.page.run",
    h("header.heading", h("h1.id", { tabindex: -1 }, revealed(name)), state, tags, actions.element, mending.element),
    problem,
    relatives.banner,
    // A turn may await a worker before it has any steps for this to stand below.
    message && presence.element,
    notice,
    body,
  );
}

function waitsOf(status, latest) {
  const quota = heldBack(status.waiting_for);
  const awaited = quota ? `The next model call is held back. ${quota}` : `Waiting for ${status.waiting_for}`;
  return [
    latest === 0 && status.state !== "ended" && h("p.notice", "No worker has taken this run yet."),
    status.waiting_for &&
      h(
        "p.waiting",
        awaited.replace(/\.?$/, "."),
        status.retry_at && ` The next try is at ${dateTime(status.retry_at)}.`,
      ),
    (status.waits ?? []).map((wait) => h("p.waiting", waitText(wait))),
  ];
}

function resultPanel(result) {
  const title = h(
    "header",
    h("h2", result.error ? "Error" : result.cut_short ? "Result, which may be incomplete" : "Result"),
    result.error ? badge(result.error.category) : result.terminal && h("code.muted", result.terminal),
  );
  const scores = Object.entries(result.scores ?? {}).map(([name, score]) => h("span.label", `${name}: ${score}`));
  return h(
    `section.result.${result.error ? "bad" : result.cut_short ? "wary" : "good"}`,
    { "aria-label": "Result" },
    title,
    outcome(result),
    unfinished(result),
    scores.length > 0 && h("div.origin", scores),
  );
}
