// All that a person sends, and what has become of it. Each thing has an id that is made once, and one of four states:
//
//   sending    The server may not have it. The browser keeps it, with its files, and tries until there is an answer.
//   accepted   The server has it, and no worker has acted on it. From here on the server is the source.
//   done       The run's journal has it, so it is no longer listed here.
//   refused    The server said no. It is kept, with the reason, until its sender dismisses it.
//
// The things for one run go one at a time, in order, from whichever tab gets to them.

import { ApiError, post, randomId, runPath } from "./api.js";
import { backoff, isSignedIn, report, sleep } from "./connection.js";
import { h } from "./dom.js";
import { allKept, keep, kept, keptOnDisk, onKept } from "./storage.js";

/**
 * @typedef {object} Sent
 * @property {string} id
 * @property {string} kind "message", "steer", "decision", "cancel", "pause", "resume", "close", "retry", "fork", …
 * @property {string} run The run that it is for, or "" if it is for none.
 * @property {"sending" | "accepted" | "refused"} state
 * @property {string} [text] Of a message or of steering.
 * @property {{name: string, file?: string}[]} [files] `file` is a data URI, which only the sender's browser has.
 * @property {string} [when_busy] Of a message.
 * @property {string} [turn] The message whose turn it is for.
 * @property {string} [item] The id of the item that a decision is on, and `decision` is what was decided.
 * @property {string} [problem] Why it was refused, or why the last try failed.
 * @property {object} [reply] The server's answer, in the browser that sent it.
 */

const PREFIX = "sent/";
const WITH_TEXT = ["message", "steer"];
// The server may say that a message has been taken a moment before the stream brings its event.
const EVENT_LAG_MS = 3000;
const WORD_LAG_MS = 250;

const lanesAtWork = new Set();
const unanswered = () => allKept(PREFIX).sort((a, b) => a.order - b.order);
const never = new AbortController().signal;

/**
 * Sends something, and returns it as a `Sent`. It is posted to `/runs/RUN/KIND` unless a `path` is given, with `body`
 * and `query`. A message or steering has `text` and `files`, and gets its `input` and `id` here. A cancel in a
 * conversation names its `turn`. Giving the `id` of something that is still being sent adds nothing.
 *
 *     send({ kind: "message", run, text, files, when_busy, body: { agent, context } });
 */
export function send({ id = randomId(), run = "", ...rest }) {
  if (kept(PREFIX + id)?.state === "sending") return kept(PREFIX + id);
  const order = Math.max(Date.now(), (unanswered().at(-1)?.order ?? 0) + 1);
  const sent = { ...rest, id, run, order, state: "sending", problem: "" };
  keep(PREFIX + id, sent);
  return sent;
}

/** For a dialog: it sends as `send` does, and gives the server's answer, or throws its refusal and keeps nothing. */
export function deliver(what) {
  const { id } = send(what);
  const answered = new AbortController();
  return new Promise((resolve, reject) => {
    const hear = (sent) => {
      if (sent?.state === "sending") return;
      answered.abort();
      if (sent?.state === "accepted") return resolve(sent.reply);
      if (sent) queueMicrotask(() => dismiss(id));
      reject(new ApiError(sent?.problem ?? "It was taken back.", sent?.status ?? 409));
    };
    onKept(PREFIX + id, hear, answered.signal);
  });
}

/** Forgets something that was refused, or stops trying to send it. */
export const dismiss = (id) => keep(PREFIX + id, null);

/** What this user has sent, to any run, and the server has not accepted. */
export const notAccepted = () => unanswered().filter((sent) => sent.state !== "accepted");

/** Calls `listener(sent)` whenever anything from this browser changes its state, and with null when one is forgotten. */
export const onSent = (listener, signal) => onKept(PREFIX, listener, signal);

/** Goes on with what an earlier page left unsent. */
export function resumeSending() {
  for (const sent of unanswered()) {
    if (sent.state === "accepted") dismiss(sent.id);
    else if (sent.state === "sending") work(laneOf(sent));
  }
}

/** Text and files as the API takes them. */
export function inputOf({ text = "", files = [] }) {
  return files.length ? [...(text.trim() ? [text] : []), ...files.map(({ file, name }) => ({ file, name }))] : text;
}

/** The draft that was last kept under this key, in any tab. */
export const draftOf = (key) => ({ text: kept(`draft/${key}/text`) ?? "", files: kept(`draft/${key}/files`) ?? [] });

/** Cheap enough for each keystroke: the files are written only if they are another list than before. */
export function keepDraft(key, { text = "", files = [] }) {
  const before = draftOf(key);
  if (text !== before.text) keep(`draft/${key}/text`, text || null);
  if (files !== before.files && files.length + before.files.length) keep(`draft/${key}/files`, files.length ? files : null);
}

/** Calls `listener(draft)` when another tab changes or sends this draft. */
export function onDraft(key, listener, signal) {
  onKept(`draft/${key}/`, (_, isFromOtherTab) => isFromOtherTab && listener(draftOf(key)), signal);
}

/** The state of a `Sent`, in the words that every screen uses. */
export function stateLine({ state, problem }) {
  if (state === "refused") return h("p.problem", { role: "alert" }, `Refused. ${problem}`);
  if (state === "accepted") return h("small.state", "Accepted");
  return h("small.state", problem ? `Not sent yet, and being tried again. ${problem}` : "Sending…");
}

/** What has been sent to one run and isn't done, by anyone. It sends "change". `watch` keeps it up to date. */
export class Underway extends EventTarget {
  // By id, each with the time at which it was last known to be waiting.
  #accepted = new Map();
  #done = new Set();

  constructor(run, signal) {
    super();
    this.run = run;
    const hear = (sent) => {
      if (sent?.state === "accepted" && this.#isOurs(sent)) {
        this.#accepted.set(sent.id, { sent, knownAt: performance.now() });
        this.dispatchEvent(new CustomEvent("accepted", { detail: sent }));
      }
      this.#tell();
    };
    onSent(hear, signal);
  }

  /** @returns {Sent[]} In the order in which the run gets them. */
  get all() {
    const own = notAccepted().filter((sent) => this.#isOurs(sent) && !this.#accepted.has(sent.id));
    return [...[...this.#accepted.values()].map(({ sent }) => sent), ...own].filter(({ id }) => !this.#done.has(id));
  }

  /** Takes an event of the journal. It may come before the answer to the request, or in place of one that was lost. */
  take({ type, id }) {
    if (!id || !["message_received", "steered", "decided"].includes(type)) return;
    if (type !== "decided") this.#done.add(id);
    const own = type === "decided" ? idOf(this.run, { kind: "decision", item: id }) : id;
    const wasListed = this.#accepted.delete(own) || kept(PREFIX + own);
    if (wasListed) this.#tell();
  }

  /** Takes the server's own list, from a request that began at `askedAt`. */
  takeAccepted(listed, askedAt) {
    const known = listed.map((each) => ({ ...each, id: idOf(this.run, each), run: this.run, state: "accepted" }));
    const stays = ({ sent, knownAt }) => knownAt > askedAt - (WITH_TEXT.includes(sent.kind) ? EVENT_LAG_MS : 0);
    const others = [...this.#accepted].filter(([id, each]) => stays(each) && !known.some((sent) => sent.id === id));
    this.#accepted = new Map([...known.map((sent) => [sent.id, { sent, knownAt: askedAt }]), ...others]);
    this.#tell();
  }

  /** A confined caller's run gets a longer id than the one that its first message was sent to. */
  #isOurs({ run }) {
    return run === this.run || run === withoutEnding(this.run);
  }

  #tell() {
    this.dispatchEvent(new Event("change"));
  }
}

/** The id of a control or a decision follows from what it is for, so that a second click is the same one. */
export function idOf(run, { kind, id, item, turn }) {
  return WITH_TEXT.includes(kind) ? id : JSON.stringify([kind, run, item || turn || ""]);
}

/** Sends a "cancel", "pause", "resume" or "close". In a conversation, a cancel names the `turn` that it is to stop. */
export function control(run, kind, turn) {
  return send({ kind, run, turn, id: idOf(run, { kind, turn }) });
}

const withoutEnding = (run) => run.replace(/~[0-9a-f]{16}$/, "");
const laneOf = (sent) => withoutEnding(sent.run);
const nextIn = (lane) => unanswered().find((sent) => sent.state === "sending" && laneOf(sent) === lane);

// Every tab offers to send, so nothing is stranded when the one that it was typed in closes.
onSent((sent) => sent?.state === "sending" && work(laneOf(sent)));

async function work(lane) {
  if (lanesAtWork.has(lane)) return;
  lanesAtWork.add(lane);
  let failures = 0;
  while (nextIn(lane)) {
    await isSignedIn();
    failures = (await alone(lane, () => tryNext(lane))) ? 0 : failures + 1;
    report(`sending ${lane}`, !failures);
    if (failures) await sleep(backoff(failures), never);
  }
  report(`sending ${lane}`, true);
  lanesAtWork.delete(lane);
}

/** Over plain HTTP a browser has no locks. Two tabs may then send the same thing, which its id makes harmless. */
function alone(lane, task) {
  return navigator.locks ? navigator.locks.request(`endstop:${location.pathname}:${lane}`, task) : task();
}

/** Returns false if it should be tried again after a pause. */
async function tryNext(lane) {
  const sent = nextIn(lane);
  if (!sent) return true;
  const key = PREFIX + sent.id;
  const isCurrent = () => kept(key)?.order === sent.order;
  // Another tab may have had the answer, and its word of that is then on its way.
  if ((await keptOnDisk(key))?.state !== "sending") await sleep(WORD_LAG_MS, never);
  if (!isCurrent() || kept(key).state !== "sending") return true;
  try {
    const reply = await request(sent);
    const files = sent.files?.map(({ name }) => ({ name }));
    if (isCurrent()) await Promise.all([keep(key, { ...sent, files, reply, state: "accepted" }), keep(key, null)]);
  } catch ({ isPassing, message: problem, status }) {
    const isNews = isCurrent() && !(isPassing && problem === sent.problem);
    if (isNews) await keep(key, { ...sent, problem, status, state: isPassing ? "sending" : "refused" });
    return !isPassing;
  }
  return true;
}

function request(sent) {
  const { kind, run, id, turn, when_busy, path, query, body } = sent;
  const usual = kind === "message" ? `conversations/${encodeURIComponent(run)}/messages` : runPath(run, `/${kind}`);
  const content = WITH_TEXT.includes(kind) && { id, input: inputOf(sent), when_busy };
  return post(path ?? usual, { ...body, ...content }, { message: turn, ...query });
}
