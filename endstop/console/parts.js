// The pieces of events that a run's steps and a chat both show.

import { runPath } from "./api.js";
import { folded, h } from "./dom.js";
import { bytes, count, dateTime, duration, plural } from "./format.js";
import { verdict } from "./item.js";
import { isObject, parseOrKeep } from "./json.js";
import { markdown, sources } from "./markdown.js";
import { runLink } from "./router.js";
import { badge, data, prose, revealed, toneOf } from "./values.js";

const GLIMPSE = 160;
const MOST_CALLS = 2000;
// How the journal begins to tell of a model call that a quota held back. No provider heard of it.
const NOT_SENT = "The call wasn't sent. ";

export function files(runId, refs = []) {
  const link = (file) => {
    const url = `v1/${runPath(runId, `/files/${encodeURIComponent(file.id)}`)}`;
    const isImage = file.media_type.startsWith("image/");
    const kind = file.media_type === "application/pdf" ? `PDF, ${plural(file.pages, "page")}` : "as text";
    const facts = isImage ? bytes(file.size) : `${kind}, ${bytes(file.size)}`;
    const picture = isImage && h("img", { src: url, alt: file.name, loading: "lazy" });
    return h(
      "a.file",
      { href: url, target: "_blank", rel: "noopener" },
      picture,
      h("span", revealed(file.name), h("small", ` ${facts}`)),
    );
  };
  return refs.length > 0 && h("div.files", refs.map(link));
}

/** A message's text has a label where each file stands, which the file itself makes needless. */
export function withoutLabels(text, refs) {
  return refs.reduce((left, file) => left.replace(`[file: ${file.name}]`, ""), text).trim();
}

export function message(runId, text, refs = []) {
  const rest = withoutLabels(text, refs);
  return [rest !== "" && prose(rest), files(runId, refs)];
}

export function callLine({ name, arguments: text }) {
  const given = parseOrKeep(text);
  const glimpse = isObject(given)
    ? Object.entries(given)
        .map(([key, value]) => `${key}: ${JSON.stringify(value)}`)
        .join(", ")
    : text;
  return [h("code", revealed(name)), h("span.glimpse", revealed(glimpse.slice(0, GLIMPSE)))];
}

/** A call that a fork only pretended to make must never look as if it had worked. */
export function resultBadge(status, isRehearsed) {
  if (!isRehearsed) return badge(status);
  const words = { ok: "rehearsed", not_run: "rehearsed, no result" }[status];
  return h("span.badge.rehearsed", words ?? `rehearsed, ${status.replaceAll("_", " ")}`);
}

/** Remembers calls, since a result doesn't repeat its arguments. */
export class Calls {
  #calls = new Map();
  #answers = new Set();

  take(event) {
    const made = event.turn?.calls ?? (event.call ? [event.call] : []);
    for (const call of made) this.#calls.set(call.id, call);
    if (event.type === "model_replied")
      this.#answers = new Set(event.kind === "answer" ? made.map((call) => call.id) : []);
    while (this.#calls.size > MOST_CALLS) this.#calls.delete(this.#calls.keys().next().value);
  }

  /** Whether this result only tells the model that its answer was taken. */
  isReceipt(result) {
    return result.status === "ok" && this.#answers.has(result.call_id);
  }

  /** A call and its result, as a line that opens. */
  draw(runId, { result, rewritten, duration_ms: took, is_rehearsed: isRehearsed }) {
    const call = this.#calls.get(result.call_id);
    const text = rewritten ? JSON.stringify(rewritten) : call?.arguments;
    const line = h(
      "span.call",
      callLine({ name: result.tool, arguments: text ?? "" }),
      took > 0 && h("span.took", duration(took / 1000)),
      resultBadge(result.status, isRehearsed),
    );
    const whole = result.artifact && `v1/${runPath(runId, `/artifacts/${encodeURIComponent(result.artifact)}`)}`;
    const body = () => [
      text !== undefined && [
        h("h3", rewritten ? "Arguments, as the policy rewrote them" : "Arguments"),
        data(parseOrKeep(text)),
      ],
      isRehearsed && h("p.note.wary", "This call wasn't made. The model was given this result in its place."),
      h("h3", result.partial ? "Result, in part" : "Result"),
      prose(result.content || "(no output)", "pre.output"),
      whole && h("a", { href: whole, target: "_blank", rel: "noopener" }, "The whole result"),
    ];
    const fault = toneOf(result.status) === "bad" && h("div.glimpse.fault", result.content.slice(0, GLIMPSE));
    const found =
      result.found &&
      h("small.found", `Found ${plural(result.found.length, "tool")}: `, revealed(result.found.join(", ")));
    return [folded(line, body), fault, found, files(runId, result.files)];
  }
}

/** A tool that the provider ran by itself, such as a search. */
export function providerCall({ tool, arguments: text, status, sources: pages, output }) {
  const line = h(
    "span.call",
    callLine({ name: tool, arguments: text }),
    h("span.label", "by the provider"),
    badge(status),
  );
  return folded(line, () => [
    h("h3", "Arguments"),
    data(parseOrKeep(text)),
    pages.length > 0 && [h("h3", "Pages that it found or read"), sources(pages)],
    output !== "" && [h("h3", "The start of its result"), prose(output, "pre.output")],
  ]);
}

/** The typed answer or the error of an `AgentResult`. */
export function outcome(result) {
  const { parsed, error, citations, undone = [], undelivered = [], warnings = [], cut_short: cut = [] } = result;
  const { category, message: why, ...details } = error ?? {};
  const list = (title, texts) =>
    texts.length > 0 && [
      h("h3", title),
      h(
        "ul",
        texts.map((text) => h("li", prose(text))),
      ),
    ];
  return [
    error
      ? [why && prose(why), Object.keys(details).length > 0 && folded("Details", () => data(details))]
      : typeof parsed === "string"
        ? markdown(parsed, citations)
        : [data(parsed), sources(citations)],
    cut.map(({ run_id: id, agent, limit }) =>
      h(
        "p.note.wary",
        `Cut short: ${agent} wanted more tool calls than the ${count(limit)} that it was allowed, and went on without them`,
        id !== result.run_id && [" in ", runLink(id)],
        ".",
      ),
    ),
    list("Undone", undone),
    list("Messages that no model read", undelivered),
    list("Warnings", warnings),
  ];
}

export function waitText({ tool, key, until }) {
  return key === null
    ? `${tool} sleeps until ${dateTime(until)}`
    : `${tool} waits for “${key}”, until ${dateTime(until)}`;
}

/** Why a quota held a model call back, if this text tells of that. */
export const heldBack = (text) => text?.split(NOT_SENT)[1];

function modelFailed({ model, kind, message: why, retry_in: delay }) {
  if (why.startsWith(NOT_SENT)) return ["quota", kind === "permanent" ? "bad" : "wary", why];
  const again = delay === null ? "" : ` It is tried again in ${duration(delay)}.`;
  return ["model", kind === "cancelled" ? "calm" : "bad", `${model}: ${why || kind}${again}`];
}

/** For events that take a sentence: a kind, a tone and the sentence. From the outside, some have nothing to say. */
export const NOTES = {
  model_failed: (e) => e.model && modelFailed(e),
  fell_back: (e) => ["model", "wary", `${e.model} takes over`],
  sub_agent_started: (e) => ["agent", "", [`${e.agent} starts as `, runLink(e.run_id)]],
  handed_off: (e) => ["agent", "", `${e.previous} hands over to ${e.agent}`],
  wait_started: (e) => ["wait", "", e.wait ? waitText(e.wait) : "Waiting"],
  delivered: (e) => [
    "wait",
    "",
    `“${e.key}” was delivered${e.is_repeat ? " again, and the first delivery stands" : ""}`,
  ],
  decided: (e) => ["person", "", [verdict(e), e.text && `: ${e.text}`, e.arguments && data(e.arguments)]],
  paused: () => ["person", "wary", "Paused"],
  resumed: () => ["person", "", "Resumed"],
  answer_rejected: (e) => ["answer", "wary", `The answer was sent back: ${e.reason}`],
  warned: (e) => ["warning", "wary", e.message],
};
