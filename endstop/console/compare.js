// A fork beside its original, step by step.

import { get, runPath } from "./api.js";
import { keepFresh } from "./connection.js";
import { button, fill, folded, h, setTitle } from "./dom.js";
import { compact, cost, count, duration, plural, tokensOf } from "./format.js";
import { markdown } from "./markdown.js";
import { empty, failure, loading } from "./notices.js";
import { callLine, resultBadge } from "./parts.js";
import { subjectLink } from "./relatives.js";
import { badge, data, prose } from "./values.js";

const PAGE = 50;
const PARTS_IN = {
  calls: "they make different calls",
  results: "the same calls get different results",
  text: "they say different things",
  length: "only one of them goes on",
};

/** Returns the diff of a retry or a fork with its origin, with each round's `number` as the run's own page has it. */
async function readDiff(subject, { origin, steps_before: before }, signal) {
  const query = { message: origin.message_id, other: subject.run_id, other_message: subject.message_id };
  const diff = await get(runPath(origin.run_id, "/diff"), query, signal);
  const isOf = (side, round) => round.run_id === side.run_id && round.message_id === side.message_id;
  for (const round of [...diff.left.rounds, ...diff.right.rounds]) {
    round.isOwn = isOf(diff.right, round);
    if (round.isOwn) round.number = round.step + before;
    else if (isOf(diff.left, round)) round.number = round.step + (origin.step ? before - origin.step + 1 : 0);
  }
  return { ...diff, kept: diff.right.rounds.filter((round) => !round.isOwn) };
}

/** What a retry or a fork began with. It is read when it is opened, since that takes both whole journals. */
export function keptSteps(subject, relatives, signal) {
  const { origin, steps_before: before } = relatives;
  if (!origin || origin.relation === "undo" || (origin.relation === "fork" && !before)) return null;
  const which = origin.relation === "retry" ? "The steps" : before === 1 ? "Step 1," : `Steps 1 to ${count(before)},`;
  return folded(`${which} kept from the original`, () => {
    const body = h("div.kept", loading());
    const read = () =>
      readDiff(subject, relatives, signal).then(
        ({ kept }) => fill(body, kept.length ? paged(kept, roundOf) : h("p.muted", "It had made no step.")),
        (error) => fill(body, failure("They can't be read", error, read)),
      );
    read();
    return body;
  });
}

export function compareScreen(subject, signal) {
  const body = h("div.compare", loading());
  let relatives;
  let shown;
  let isFinal = false;

  async function load() {
    if (isFinal) return;
    relatives ??= await get(runPath(subject.run_id, "/relatives"), { message: subject.message_id }, signal);
    isFinal = relatives.origin?.relation !== "fork";
    if (isFinal) return fill(body, empty("This run is no fork", subjectLink(subject, "Go to the run")));
    const diff = await readDiff(subject, relatives, signal);
    isFinal = Boolean(diff.left.ending && diff.right.ending);
    // What a reader has opened stays open until there is news.
    if (shown !== (shown = JSON.stringify(diff))) fill(body, comparison(diff, isFinal));
  }

  const onError = (error) => {
    if (!shown) fill(body, failure("The two can't be compared", error, refresh));
  };
  const refresh = keepFresh(signal, load, { seconds: 3, onError });
  setTitle(`Compare ${subject.run_id}`);
  return h("div.page", h("header.heading", h("h1", { tabindex: -1 }, "A fork beside its original")), body);
}

function comparison(diff, isFinal) {
  const { left, right, kept, setup } = diff;
  const both = (draw) => [left, right].map(draw);
  const length = Math.max(left.rounds.length, right.rounds.length) - kept.length;
  const later = Array.from({ length }, (_, index) => both((side) => side.rounds[kept.length + index]));
  return [
    h("p.verdict", { role: "status" }, verdict(diff, isFinal)),
    h(
      "div.panel",
      pair(
        null,
        both((side) => h("div", subjectLink(side), " ", badge(side.ending ?? "running"))),
        "heads",
      ),
      setup.map((name) =>
        pair(
          [name[0].toUpperCase() + name.slice(1), differs()],
          both((side) => setting(side[name])),
          "differs",
        ),
      ),
      kept.length > 0 &&
        h(
          "div.pair.same",
          h(
            "div.whole",
            folded(`${plural(kept.length, "step")} kept from the original`, () => paged(kept, roundOf)),
          ),
        ),
      paged(later, (rounds) => stepPair(rounds, [left, right])),
      pair("Outcome", both(outcomeOf)),
    ),
  ];
}

function verdict({ parts_at: at, parts_in: what, left, right }, isFinal) {
  if (!isFinal && (!at || what === "length" || what === "results")) return "One of them is still running.";
  if (!at) return "They made the same calls, got the same results and gave the same answer.";
  const { number } = right.rounds[at - 1] ?? left.rounds[at - 1];
  return `They part ${number ? `at step ${count(number)}` : "in a kept step"}, where ${PARTS_IN[what]}.`;
}

const differs = () => h("span.badge.wary", "differs");
const setting = (value) => (value.length ? [value].flat().map((text) => prose(text)) : h("span.muted", "None"));

function pair(title, [one, other], look = "plain") {
  const side = (name, content) => h("div.half", h("small.whose", name), content);
  return h(`section.pair.${look}`, title && h("h2.whole", title), side("Original", one), side("Fork", other));
}

function stepPair([one, other], runs) {
  // As for the server, words that come beside calls don't count, and nor does it that a call was rehearsed.
  const essence = (round) =>
    round?.calls.length
      ? JSON.stringify(round.calls.map((call) => [call.tool, sorted(call.arguments), call.status, call.result]))
      : round?.text.trim();
  const isSame = essence(one) === essence(other);
  const numbers = new Set([one, other].map((round) => round?.number).filter(Boolean));
  const title = [`Step ${[...numbers].map(count).join(" and ")}`, isSame ? h("span.badge.calm", "same") : differs()];
  // A model call that failed is a step on the run's own page, but it has no round.
  const absent = ({ ending }) => h("span.muted", ending ? "It ended with no reply at this step." : "No reply yet.");
  const sides = [one, other].map((round, index) => (round ? contentOf(round) : absent(runs[index])));
  return pair(title, sides, isSame ? "same" : "differs");
}

function sorted(value) {
  if (Array.isArray(value)) return value.map(sorted);
  if (value?.constructor !== Object) return value;
  return Object.fromEntries(
    Object.keys(value)
      .sort()
      .map((key) => [key, sorted(value[key])]),
  );
}

function roundOf(round) {
  const title = round.number ? `Step ${count(round.number)}` : ["From ", subjectLink(round)];
  return h("div.round", h("h3", title), contentOf(round));
}

function contentOf({ text, calls }) {
  const draw = ({ tool, arguments: given, status, result, is_rehearsed: isRehearsed }) =>
    folded(
      h(
        "span.call",
        callLine({ name: tool, arguments: JSON.stringify(given) }),
        status && resultBadge(status, isRehearsed),
      ),
      () => [
        h("h3", "Arguments"),
        data(given),
        status && [h("h3", "Result"), prose(result || "(no output)", "pre.output")],
      ],
    );
  return [text !== "" && markdown(text), calls.map(draw)];
}

function outcomeOf({ ending, answer, rounds, scores, usage, inherited_usage: inherited, duration_ms: took }) {
  if (!ending) return h("span.muted", "It hasn't ended.");
  const facts = [
    plural(usage.llm_calls, "model call"),
    `${compact(tokensOf(usage))} tokens`,
    `cost ${cost(usage)}${inherited.cost_usd ? `, after ${cost(inherited)} in the kept steps` : ""}`,
    duration(took / 1000),
    ...Object.entries(scores).map(([name, score]) => `${name}: ${score}`),
  ];
  const isText = typeof answer === "string";
  return [
    h("div", badge(ending)),
    answer !== null && !isText && data(answer),
    isText && answer.trim() !== rounds.at(-1)?.text.trim() && markdown(answer),
    h("small", facts.join(" · ")),
  ];
}

/** The first few of many, with a button for the next. */
function paged(all, draw, from = 0) {
  const rest = all.length - from - PAGE;
  const showMore = () => {
    const next = paged(all, draw, from + PAGE).filter(Boolean);
    more.replaceWith(...next);
    next[0].tabIndex = -1;
    next[0].focus({ preventScroll: true });
  };
  const more = rest > 0 && h("div.buttons.more", button(`Show later steps (${count(rest)})`, showMore));
  return [...all.slice(from, from + PAGE).map((each) => draw(each)), more];
}
