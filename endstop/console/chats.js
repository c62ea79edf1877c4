// The recent conversations, beside a chat.

import { isCustomer } from "./account.js";
import { forRequest } from "./apologies.js";
import { get, runPath } from "./api.js";
import { keepFresh } from "./connection.js";
import { h, setText } from "./dom.js";
import { ago } from "./format.js";
import { href } from "./router.js";
import { notAccepted, onSent } from "./sending.js";

const MOST = 30;
const LONGEST_TITLE = 80;

// Both outlast a change of screen, so that the list stays as one goes from chat to chat. The browser stores neither.
let listed = null;
const titles = new Map();

// The id of a deleted chat may be used again.
const keyOf = (run) => JSON.stringify([run.id, run.started_at]);

/**
 * A chat's title is the start of its first message, as its journal has it. So it is the same in any browser, and there
 * is no copy of it that encryption or a deletion could miss. There is none until a worker has taken that message.
 */
async function readTitle(run, signal) {
  const [first] = (await get(runPath(run.id, "/journal"), { limit: 1 }, signal)).events;
  if (first) titles.set(keyOf(run), shortened(first.type === "message_received" ? first.text : ""));
}

function shortened(text) {
  const files = /\[file: ([^\]\n]*)\]/g;
  const words = text.replace(files, "").trim() || text.replace(files, "$1 ");
  const letters = [...new Intl.Segmenter().segment(words.slice(0, 2000).replace(/\s+/g, " ").trim())];
  const start = letters.slice(0, LONGEST_TITLE).map((each) => each.segment);
  return start.join("") + (letters.length > LONGEST_TITLE ? "…" : "");
}

export class RecentChats {
  #list = h("ul.plain");
  #notice = h("p.muted", { role: "status" }, "Loading…");
  #rows = new Map();
  #current = null;
  #hasScrolled = false;
  #reading = Promise.resolve();

  /** `onTitle` is given the title of the open chat, once that is known. */
  constructor(currentId, signal, onTitle) {
    Object.assign(this, { currentId, signal, onTitle });
    const begin = h("a.button", { href: "#/chat" }, "New chat");
    this.element = h("nav.chats", { "aria-label": "Recent chats" }, begin, this.#notice, this.#list);
    // A title takes a request, so only those that are in view are read.
    this.observer = new IntersectionObserver((all) => {
      for (const { target, isIntersecting } of all) if (isIntersecting) this.#name(target.run);
    });
    onSent(() => this.#show(), signal);
    signal.addEventListener("abort", () => this.observer.disconnect());
    const onError = (error) => listed ?? setText(this.#notice, isCustomer() ? forRequest(error) : error.message);
    keepFresh(signal, () => this.#load(), { seconds: 30, onError });
    this.#show();
  }

  /** Adds the open chat, which a listing may not have yet. */
  include(summary) {
    if (summary.kind !== "conversation") return;
    this.#current = summary;
    this.currentId = summary.id;
    listed &&= [...listed.filter((run) => run.id !== summary.id), summary];
    this.#show();
    this.#name(summary);
  }

  forget(id) {
    this.#current = null;
    listed &&= listed.filter((run) => run.id !== id);
    this.#show();
  }

  // Runs can't be filtered by kind. But only a conversation is ever idle, and a busy one is likely to be recent.
  async #load() {
    const queries = [
      { state: "idle", limit: MOST },
      { top_level: true, limit: 100 },
    ];
    const pages = await Promise.all(queries.map((query) => get("runs", query, this.signal)));
    listed = pages.flatMap((page) => page.runs).filter((run) => run.kind === "conversation");
    this.#show();
    // To observe a row anew asks once more for a title that couldn't be read.
    this.observer.disconnect();
    for (const { element } of this.#rows.values()) this.observer.observe(element);
  }

  /** A row is kept and changed in place, so that it keeps the focus. */
  #show() {
    const all = new Map([unsentChats(), listed ?? [], this.#current ?? []].flat().map((run) => [run.id, run]));
    const byAge = [...all.values()].sort((a, b) => Date.parse(b.started_at) - Date.parse(a.started_at));
    const shown = byAge.filter((run, index) => index < MOST || run === this.#current);
    for (const [id, { element }] of this.#rows) {
      if (shown.some((run) => run.id === id)) continue;
      element.remove();
      this.#rows.delete(id);
    }
    shown.forEach((run, index) => {
      const { element } = this.#rowOf(run);
      if (this.#list.children[index] !== element) this.#list.insertBefore(element, this.#list.children[index] ?? null);
    });
    if (listed) setText(this.#notice, "No chats yet.");
    this.#notice.hidden = shown.length > 0;
    if (listed && !this.#hasScrolled) this.#scrollToOpenChat();
  }

  /** Only once, since the list is then the reader's to scroll. A phone has room for just two of its rows. */
  #scrollToOpenChat() {
    const { element } = this.#rows.get(this.currentId) ?? {};
    if (!element?.isConnected || !titles.has(keyOf(element.run))) return;
    this.#hasScrolled = true;
    element.scrollIntoView({ block: "nearest", inline: "start" });
  }

  #rowOf(run) {
    if (!this.#rows.has(run.id)) {
      const [title, facts] = [h("b", { dir: "auto" }), h("small")];
      const link = h("a", title, facts);
      this.#rows.set(run.id, { title, facts, link, element: h("li", link) });
      this.observer.observe(link.parentElement);
    }
    const row = this.#rows.get(run.id);
    const title = run.unsent?.title || titles.get(keyOf(run)) || untitled(run);
    row.element.run = run;
    row.link.href = href("chat", run.id, run.unsent && { agent: run.agent });
    setText(row.title, (row.link.title = title));
    if (run === this.#current) this.onTitle(title);
    const when = run.unsent?.state ?? (run.state === "ended" ? "closed" : ago(run.started_at));
    const failed = !isCustomer() && run.failed_turns > 0 && "a turn failed";
    setText(row.facts, [!isCustomer() && run.agent, when, failed].filter(Boolean).join(" · "));
    row.link.ariaCurrent = run.id === this.currentId ? "page" : null;
    return row;
  }

  /** One at a time, since a browser has few connections, and the open chat needs them. */
  #name(run) {
    this.#reading = this.#reading.then(async () => {
      if (run.unsent || titles.has(keyOf(run)) || this.signal.aborted) return;
      await readTitle(run, this.signal).catch(() => null); // The next listing asks again.
      if (!this.signal.aborted) this.#show();
    });
  }
}

/** The chats whose first messages the server hasn't accepted. Only this list leads back to them. */
function unsentChats() {
  const firsts = notAccepted().filter((sent) => sent.isFirst);
  return firsts.reverse().map(({ run, body, text, files, order, state }) => ({
    id: run,
    agent: body.agent,
    started_at: new Date(order).toISOString(),
    unsent: { title: shortened(text.trim() || files[0].name), state: state === "refused" ? "not sent" : "sending" },
  }));
}

const untitled = (run) => (isCustomer() ? "Chat" : `Chat with ${run.agent}`);
